"""Group-aware splitting: records that share content, other than a template, stay in one split."""

import numpy as np

from minigpt.data.build.split import TOLERANCE, choose_validation
from minigpt.data.build.spool import Spans, count_span_bytes, get_span_lengths
from minigpt.data.filters.components import label_by_shared_key
from minigpt.data.filters.ngrams import HashSet
from minigpt.data.filters.scanner import LeakScanner, Unit

# Openings are ignored if they connect most of a corpus, as they do in text with a small vocabulary.
_LINK_UNITS = ((Unit.PASSAGE, Unit.OPENING, Unit.RECORD), (Unit.PASSAGE, Unit.RECORD))
# The index over a whole corpus samples its keys down to about this many.
_MAX_KEYS, _BYTES_PER_KEY = 2**23, 6
# A validation split of this size needs no replacement for the records that return to training.
_SUFFICIENT_BYTES = 10**7
_MAX_GROUP_SHARE = 0.25


def separate_groups(
    scanner: LeakScanner, spans: Spans, digests: np.ndarray, is_val: np.ndarray, seed: int
) -> tuple[np.ndarray, HashSet]:
    """Revise `is_val` so that no group straddles the split. Also returns the hashes still in both splits.

    Usually few validation records are related to training, and they return to it. Otherwise the whole corpus
    is grouped and split by group. `is_val` stays as it is if the corpus is one connected group.
    """
    target = count_span_bytes(spans[is_val])
    shared = scanner.find_shared(spans[is_val], spans[~is_val])
    revised, still_shared = move_related_to_train(scanner, spans, is_val, shared)
    if count_span_bytes(spans[revised]) >= min((1 - TOLERANCE) * target, _SUFFICIENT_BYTES):
        return revised, still_shared
    for units in _LINK_UNITS:
        if (chosen := choose_groups(scanner, spans, digests, units, target, seed)) is not None:
            in_both = scanner.find_shared(spans[chosen], spans[~chosen])
            revised, still_shared = move_related_to_train(scanner, spans, chosen, in_both, units)
            if count_span_bytes(spans[revised]) >= min(target, _SUFFICIENT_BYTES) / 10:
                return revised, still_shared
    return is_val, shared


def choose_groups(
    scanner: LeakScanner, spans: Spans, digests: np.ndarray, units: tuple[Unit, ...], target: float, seed: int
) -> np.ndarray | None:
    """A validation mask of whole groups of about `target` bytes, or None if too few groups are small."""
    stride = count_span_bytes(spans) // (_MAX_KEYS * _BYTES_PER_KEY) + 1
    labels = label_by_shared_key(len(spans), *scanner.list_keys(spans, units, stride))
    _, groups = np.unique(labels, return_inverse=True)
    group_bytes = np.bincount(groups, get_span_lengths(spans)).astype(np.int64)
    group_digests = np.full(len(group_bytes), 2**64 - 1, dtype=np.uint64)
    np.minimum.at(group_digests, groups, digests)
    limit = max((1 + TOLERANCE) * target, _MAX_GROUP_SHARE * count_span_bytes(spans))
    if len(group_bytes) < 2 or group_bytes[group_bytes <= limit].sum() < (1 - TOLERANCE) * target:
        return None
    is_val: np.ndarray = choose_validation(group_bytes, group_digests, target, seed)[groups]
    return is_val


def move_related_to_train(
    scanner: LeakScanner,
    spans: Spans,
    is_val: np.ndarray,
    shared: HashSet,
    units: tuple[Unit, ...] = _LINK_UNITS[0],
) -> tuple[np.ndarray, HashSet]:
    """Return to training the validation records that are connected to it, directly or through each other.

    A long document counts as a record if most of it is shared. Otherwise its passages are left in `shared`.
    """
    if not len(shared.hashes):
        return is_val, shared
    val = spans[is_val]
    span_indices, hashes = scanner.list_keys(val, units)
    hit_counts = np.bincount(span_indices[shared.find_members(hashes)], minlength=len(val))
    is_movable = scanner.select_records(val) | (
        2 * hit_counts > np.bincount(span_indices, minlength=len(val))
    )
    if not hit_counts[is_movable].any():
        return is_val, shared
    labels = label_by_shared_key(
        len(val), span_indices[is_movable[span_indices]], hashes[is_movable[span_indices]]
    )
    is_moved = np.isin(labels, labels[is_movable & (hit_counts > 0)])
    revised = is_val.copy()
    revised[is_val] = ~is_moved
    return revised, HashSet([shared.hashes, hashes[is_moved[span_indices]]])
