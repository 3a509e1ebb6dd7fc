"""The leak check: validation must not repeat training text, which dropping duplicates cannot ensure.

Related records are moved to one split, whole (`groups.py`). In continuous text, and wherever no grouping is
possible, the shared passages are removed from one split. A template (`templates.py`) is never a leak.
"""

from pathlib import Path

import numpy as np
import xxhash

from minigpt.config import DataConfig
from minigpt.data.build.corpus import Corpus, format_log_line
from minigpt.data.build.split import SplitSpans
from minigpt.data.build.spool import (
    RECORD_BYTES,
    Spans,
    Spool,
    count_span_bytes,
    find_containing_spans,
    get_span_lengths,
    merge_spans,
    subtract_spans,
)
from minigpt.data.filters.groups import choose_groups, move_related_to_train, separate_groups
from minigpt.data.filters.ngrams import HashSet
from minigpt.data.filters.scanner import LeakScanner, Unit
from minigpt.data.filters.templates import find_template
from minigpt.data.manifest import LEAKS, SPLIT_NAMES, Leakage, Split
from minigpt.errors import UserError

# The n-grams of the validation split are held in memory.
MAX_VAL_BYTES = 2 * 10**9
# A gap of fewer bytes between two shared passages, or between one and its document's boundary, is removed
# with them: it is the edited part of one passage, or too short to evaluate on.
_GAP_BYTES = 200
# If validation would lose more than this share, and training a smaller one, remove from training.
_MAX_REMOVED_SHARE = 1 / 3
# A split with less than this share remaining is not representative of the text.
_MIN_REMAINING_SHARE = 0.05
# Repeated lines of at least _MIN_LINE_WORDS words are a leak when they are over this share of validation.
_MAX_LINE_SHARE, _MIN_LINE_WORDS = 0.05, 6


def remove_leaks(
    corpus: Corpus, spans: Spans, splits: SplitSpans, held_out: Split, data: DataConfig, workspace: Path
) -> Leakage:
    """Revise `splits` of `spans` to share nothing but a template, and log each removed passage.

    `splits.val` becomes the split `held_out`. The test split gets the same check as validation.
    """
    if count_span_bytes(splits.val) > MAX_VAL_BYTES:
        raise UserError(
            f"The {SPLIT_NAMES[held_out]} split is over {MAX_VAL_BYTES // 10**9} GB, too much to check for "
            f"leaks. Lower data.{held_out}_fraction, name fewer data.{held_out}_files, or set "
            "data.leak_words=0."
        )
    documents = corpus.find_documents(spans)
    is_continuous = splits.method in ("tails", "passages") or not np.ptp(documents)
    template = find_template(corpus.spool, spans, is_continuous=is_continuous)
    scanner = LeakScanner(corpus.spool, data.leak_words, template, is_continuous)
    leakage = Leakage(template_share=template.word_share, removed_from=held_out)
    is_final = splits.method in ("inherited", "stratified")  # no training text may become held out
    if splits.method == "document" or is_final:
        was_val = np.isin(spans[:, 0], splits.val[:, 0])
        if is_final:
            shared = scanner.find_shared(splits.val, splits.train)
            is_val, still_shared = move_related_to_train(scanner, spans, was_val, shared)
            is_val, shared = (is_val, still_shared) if is_val.any() else (was_val, shared)
        else:
            is_val, shared = separate_groups(
                scanner, spans, corpus.digests[documents], was_val, data.split_seed
            )
        splits.train, splits.val = spans[~is_val], spans[is_val]
        is_moved = was_val & ~is_val
        is_whole = (spans[is_moved] == corpus.spans[documents[is_moved]]).all(axis=1)
        leakage.regrouped_documents = int(is_whole.sum())
    else:
        shared = scanner.find_shared(splits.val, splits.train)
    if not len(shared.hashes):
        return leakage

    shared, is_line_list = _select_leaks(scanner, splits, shared)
    in_val = _locate_leaks(scanner, splits.val, shared)
    if not len(in_val):
        return leakage
    removals: dict[Split, Spans] = {"val": _absorb_short_gaps(in_val, splits.val)}
    removed_share: dict[Split, float] = {
        "val": count_span_bytes(removals["val"]) / count_span_bytes(splits.val)
    }
    split: Split = "val"
    if splits.method == "files" or removed_share["val"] > _MAX_REMOVED_SHARE:
        removals["train"] = _locate_leaks(scanner, splits.train, shared)
        removed_share["train"] = count_span_bytes(removals["train"]) / count_span_bytes(splits.train)
        split = (
            "train" if splits.method == "files" or removed_share["train"] < removed_share["val"] else "val"
        )
    may_regroup = is_line_list and data.split == "auto" and splits.method != "files" and not is_final
    if (
        removed_share[split] > _MAX_REMOVED_SHARE
        and may_regroup
        and _split_by_line(scanner, spans, splits, data.split_seed)
    ):
        return leakage
    if removed_share[split] > 1 - _MIN_REMAINING_SHARE:
        raise UserError(
            f"The training and {SPLIT_NAMES[held_out]} splits hold the same text: {removed_share[split]:.0%} "
            f"of it is in lines or passages of {data.leak_words} words that are in both, so the loss would "
            "measure memorization. Add text that does not repeat, or set data.leak_words=0 to allow it."
        )
    setattr(splits, split, subtract_spans(getattr(splits, split), removals[split]))
    if split == "val":  # the gaps between its passages exist nowhere else
        splits.train = np.concatenate([splits.train, removals["val"]])
    leakage.passages, leakage.bytes = len(removals[split]), count_span_bytes(removals[split])
    leakage.removed_from = held_out if split == "val" else "train"
    _write_leak_log(corpus, removals[split], leakage.removed_from, workspace / LEAKS)
    return leakage


def _select_leaks(scanner: LeakScanner, splits: SplitSpans, shared: HashSet) -> tuple[HashSet, bool]:
    """The `shared` hashes that require a removal, and whether most of validation is repeated lines."""
    val, val_bytes = splits.val, count_span_bytes(splits.val)
    lines = scanner.find_matches(val, Unit.LINE, shared)
    is_long, in_text = lines.word_counts >= _MIN_LINE_WORDS, ~scanner.select_records(val)[lines.span_indices]

    def exceeds_share(mask: np.ndarray, share: float) -> bool:
        return count_span_bytes(lines.extents[mask]) > share * val_bytes

    # Short lines repeat in any structured text, so they count only when there is almost nothing else.
    candidates = [(in_text, 0.9), (is_long, 0.5), (is_long & in_text, _MAX_LINE_SHARE)]
    is_leak = next((mask for mask, share in candidates if exceeds_share(mask, share)), is_long & False)
    is_line_list = exceeds_share(is_leak, 0.5)
    passages = scanner.find_matches(val, Unit.PASSAGE, shared)
    return HashSet(
        [passages.hashes, lines.hashes[is_leak], _verify_copies(scanner, splits, shared)]
    ), is_line_list


def _verify_copies(scanner: LeakScanner, splits: SplitSpans, shared: HashSet) -> np.ndarray:
    """The record hashes in `shared` whose training records are all copies of a validation record.

    The hashes ignore punctuation, which can be all that distinguishes two records, as in -1 + 2 and 1 + -2.
    """

    def list_records(spans: Spans) -> list[tuple[int, str]]:
        matches = scanner.find_matches(spans, Unit.RECORD, shared)
        texts = (scanner.spool.read(*extent).decode() for extent in matches.extents.tolist())
        canonical = (" ".join(text.casefold().split()).rstrip(".!?") for text in texts)
        return list(zip(matches.hashes.tolist(), canonical, strict=True))

    in_val = set(list_records(splits.val))
    in_train = list_records(splits.train) if in_val else []
    return np.array([record[0] for record in in_train if record in in_val], dtype=np.uint64)


def _locate_leaks(scanner: LeakScanner, spans: Spans, leaks: HashSet) -> Spans:
    units = (Unit.PASSAGE, Unit.LINE, Unit.RECORD) if len(leaks.hashes) else ()
    matches = [scanner.find_matches(spans, unit, leaks).extents for unit in units]
    return merge_spans(np.concatenate([np.empty((0, 2), dtype=np.int64), *matches]))


def _split_by_line(scanner: LeakScanner, spans: Spans, splits: SplitSpans, seed: int) -> bool:
    """Treat each line as a record, and hold out all copies of some. Returns whether that was possible."""
    lines, digests = _list_lines(scanner.spool, spans)
    by_record = LeakScanner(scanner.spool, scanner.passage_words, scanner.template, is_continuous=False)
    units = (Unit.PASSAGE, Unit.RECORD)
    is_val = choose_groups(by_record, lines, digests, units, count_span_bytes(splits.val), seed)
    if is_val is not None:
        splits.train, splits.val, splits.method = (
            merge_spans(lines[~is_val]),
            merge_spans(lines[is_val]),
            "lines",
        )
    return is_val is not None


def _list_lines(spool: Spool, spans: Spans) -> tuple[Spans, np.ndarray]:
    """The extent of each line with the blank lines after it, and its digest."""
    starts, digests = [spans[:, 0]], []
    for block in spool.iterate_blocks(spans):
        is_newline = np.frombuffer(block.text, np.uint8) == ord("\n")
        starts.append(block.to_spool_offsets(np.flatnonzero(is_newline[:-1] & ~is_newline[1:]) + 1))
    edges = np.unique(np.concatenate([*starts, spans[:, 1]]))
    lines = np.stack([edges[:-1], edges[1:]], axis=1)
    lines = lines[lines[:, 0] < spans[find_containing_spans(spans, lines), 1]]
    digests = [
        xxhash.xxh3_64_intdigest(spool.read(start, min(stop, start + RECORD_BYTES))) for start, stop in lines
    ]
    return lines, np.array(digests, dtype=np.uint64)


def _absorb_short_gaps(passages: Spans, spans: Spans) -> Spans:
    """Extend `passages` by the fragments under _GAP_BYTES that removing them would leave."""
    passages = merge_spans(passages)
    remainder = subtract_spans(spans[np.unique(find_containing_spans(spans, passages))], passages)
    return merge_spans(np.concatenate([passages, remainder[get_span_lengths(remainder) < _GAP_BYTES]]))


def _write_leak_log(corpus: Corpus, removals: Spans, split: Split, path: Path) -> None:
    with path.open("a", encoding="utf-8", newline="\n") as log:
        for document, (start, stop) in zip(
            find_containing_spans(corpus.spans, removals), removals.tolist(), strict=True
        ):
            extent = {"offset": start - int(corpus.spans[document, 0]), "bytes": stop - start}
            excerpt = corpus.spool.read_excerpt(start, stop)
            log.write(
                format_log_line(
                    {**corpus.get_location(document), **extent, "removed_from": split, "excerpt": excerpt}
                )
            )
