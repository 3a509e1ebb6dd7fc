"""Distinguishing a lightly edited copy of a record from a similar record with content of its own."""

from collections.abc import Sequence

import numpy as np

from minigpt.data.filters.ngrams import find_words

MAX_EDIT_SHARE = 0.025
_PADDING = np.zeros(1, dtype=np.uint64)


class EditedText:
    """A record's words, compared with another's by the bigrams that they are part of."""

    def __init__(self, text: bytes) -> None:
        words = find_words(text, keep_punctuation=True)
        padded = np.concatenate([_PADDING, words.hashes, _PADDING])
        self.words = words.hashes
        self.bigrams = padded[:-1] * np.uint64(3) + padded[1:]
        line_breaks = np.flatnonzero(np.frombuffer(text, np.uint8) == ord("\n"))
        self.line_indices = line_breaks.searchsorted(words.starts)

    def mask_edited_words(self, other: "EditedText") -> np.ndarray:
        """A mask of the words that occur in `other` next to neither of their neighbours."""
        is_new = ~np.isin(self.bigrams, other.bigrams)
        is_edited: np.ndarray = is_new[:-1] & is_new[1:]
        return is_edited

    def is_copy_of(self, original: "EditedText", siblings: Sequence["EditedText"]) -> bool:
        """Whether the differences from `original` are a few isolated words, such as typos.

        `siblings` are further similar records. A position at which they also differ is a template's field.
        """
        is_edited = self.mask_edited_words(original)
        if is_edited.sum() > MAX_EDIT_SHARE * len(is_edited):
            return False
        is_novel = is_edited & ~np.isin(self.words, original.words)
        # A phrase is four edited words or three novel ones. At the edge of the record, one fewer is enough.
        if _has_run(is_edited, 4) or _has_run(is_novel, 3):
            return False
        line_lengths = np.bincount(self.line_indices)[self.line_indices[is_edited]]
        if (
            2 * np.bincount(self.line_indices, is_edited)[self.line_indices[is_edited]] >= line_lengths
        ).any():
            return False
        replaced = original.mask_edited_words(self)
        return not any((replaced & original.mask_edited_words(sibling)).any() for sibling in siblings)


def _has_run(mask: np.ndarray, length: int) -> bool:
    return b"\1" * length in b"\1" + mask.tobytes() + b"\1"
