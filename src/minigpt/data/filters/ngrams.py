"""Vectorized word and n-gram hashing, for deduplication, decontamination and the leak check.

A word is delimited by white space and the punctuation of prose, with its letters case-folded, so
that rewrapping a text or changing its quotation marks changes nothing. Symbols, which carry the meaning in
code and formulas, are part of words. In scripts without spaces, each character is a word.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

_SPACE = ord(" ")
_SEPARATORS = bytes(range(33)) + b"!\"'(),-.:;?[]_"
_FOLD = bytes(_SPACE if byte in _SEPARATORS else byte for byte in bytes(range(256)).lower())
_FOLD_CASE_AND_SPACE = bytes(max(byte, _SPACE) for byte in bytes(range(256)).lower())
_CASED_LIMIT = 0x2000  # Latin, Greek, Cyrillic, Armenian and Georgian lie below this code point

# The class of each non-ASCII code point; the last entry represents all above U+FFFF.
_WORD_PART, _SEPARATOR, _WORD_START = 0, 1, 2
_CHARACTER_CLASS = np.zeros(0x10001, dtype=np.uint8)
for _first, _last, _step, _character_class in [
    (0x00A0, 0x00A1, 1, _SEPARATOR),  # no-break space, inverted exclamation mark
    (0x00AB, 0x00BB, 16, _SEPARATOR),  # guillemets
    (0x0964, 0x0965, 1, _SEPARATOR),  # dandas
    (0x0E00, 0x109F, 4, _WORD_START),  # Thai to Myanmar: alphabets, so every fourth letter starts a "word"
    (0x1780, 0x17FF, 4, _WORD_START),  # Khmer
    (0x2000, 0x200B, 1, _SEPARATOR),  # spaces
    (0x2010, 0x202F, 1, _SEPARATOR),  # dashes, quotation marks, ellipsis
    (0x3000, 0x3000, 1, _SEPARATOR),  # ideographic space
    (0x3001, 0x9FFF, 1, _WORD_START),  # Chinese and Japanese
    (0xF900, 0x10000, 1, _WORD_START),  # rarer ideographs, full-width forms, emoji
]:
    _CHARACTER_CLASS[_first : _last + 1 : _step] = _character_class
_CHARACTER_CLASS[0xFB00:0xFF00] = _WORD_PART  # ligatures and Arabic letter forms

_LOW_BYTE_MASKS = np.array([256**count - 1 for count in range(9)], dtype=np.uint64)
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)


def mix_bits(values: np.ndarray) -> np.ndarray:
    """A bijective bit mixer on uint64. The batch order depends on it, so it must never change."""
    values = values * _GOLDEN_RATIO
    values ^= values >> 32
    values *= _GOLDEN_RATIO
    values ^= values >> 29
    return values


@cache
def _get_powers(bits: int) -> tuple[np.ndarray, np.ndarray]:
    """The first 2**bits powers of the polynomial hash's base, and their inverses modulo 2**64."""
    bases = np.array([[_GOLDEN_RATIO], [pow(int(_GOLDEN_RATIO), -1, 2**64)]], dtype=np.uint64)
    powers, inverses = np.broadcast_to(bases, (2, 2**bits)).cumprod(axis=1)
    return powers, inverses


@dataclass
class Words:
    hashes: np.ndarray
    starts: np.ndarray
    """The byte offset of each word."""
    stops: np.ndarray

    def select_words(self, mask: np.ndarray) -> "Words":
        return Words(self.hashes[mask], self.starts[mask], self.stops[mask])

    def hash_ranges(self, firsts: np.ndarray | slice, ends: np.ndarray | slice) -> np.ndarray:
        """The polynomial rolling hash of the words from each of `firsts` up to, and excluding, its end."""
        sums, inverses = self._prefix_sums
        hashes: np.ndarray = sums[ends] - sums[firsts]
        hashes *= inverses[firsts]
        return hashes

    @cached_property
    def _prefix_sums(self) -> tuple[np.ndarray, np.ndarray]:
        count = len(self.hashes)
        powers, inverses = _get_powers(count.bit_length())
        sums = np.zeros(count + 1, dtype=np.uint64)
        np.cumsum(self.hashes * powers[:count], out=sums[1:])
        return sums, inverses


def find_words(text: bytes, *, keep_punctuation: bool = False) -> Words:
    """With `keep_punctuation`, ASCII punctuation is part of a word, so that -1 differs from 1."""
    table = _FOLD_CASE_AND_SPACE if keep_punctuation else _FOLD
    # The padding gives every word two boundaries, and allows an 8-byte load at its last byte.
    folded = np.frombuffer(bytearray().join([b" ", text.translate(table), b" " * 8]), dtype=np.uint8)
    unspaced = _classify_non_ascii(folded) if not text.isascii() else np.empty(0, dtype=np.intp)
    inside = folded != _SPACE
    edges = np.flatnonzero(inside[1:] != inside[:-1])
    if len(unspaced):
        unspaced = unspaced[inside[unspaced - 1]] - 1
        edges = np.sort(np.concatenate([edges, unspaced, unspaced]), kind="stable")
    starts, stops = edges[::2].copy(), edges[1::2].copy()
    return Words(_hash_words(folded[1:], starts, stops - starts), starts, stops)


def _classify_non_ascii(folded: np.ndarray) -> np.ndarray:
    """Fold case and blank separators outside ASCII. Returns the offsets of characters that start a word."""
    lead_offsets = np.flatnonzero(folded >= 0xC0)
    first, second, third = (folded[lead_offsets + index].astype(np.int32) for index in range(3))
    two_byte_points = (first & 0x1F) << 6 | second & 0x3F
    code_points = np.where(
        first < 0xE0, two_byte_points, np.where(first < 0xF0, two_byte_points << 6 | third & 0x3F, 0x10000)
    )
    classes, (is_cased, lower) = _CHARACTER_CLASS[code_points], _get_case_table()
    cased = np.flatnonzero(is_cased[code_points])
    offsets, encoded = lead_offsets[cased], lower[code_points[cased]]
    folded[offsets], folded[offsets + 1] = encoded[:, 0], encoded[:, 1]
    folded[offsets[encoded[:, 2] > 0] + 2] = encoded[encoded[:, 2] > 0, 2]
    separators = lead_offsets[classes == _SEPARATOR]
    folded[separators[folded[separators] >= 0xE0] + 2] = _SPACE
    folded[separators] = folded[separators + 1] = _SPACE
    word_starts: np.ndarray = lead_offsets[classes == _WORD_START]
    return word_starts


@cache
def _get_case_table() -> tuple[np.ndarray, np.ndarray]:
    """By code point: whether case folding changes it and keeps its UTF-8 length, and the folded bytes."""
    lower = np.zeros((len(_CHARACTER_CLASS), 3), dtype=np.uint8)
    for character in map(chr, range(0x80, _CASED_LIMIT)):
        encoded = character.casefold().encode()
        if encoded != character.encode() and len(encoded) == len(character.encode()):
            lower[ord(character), : len(encoded)] = list(encoded)
    return lower[:, 0] > 0, lower


def _hash_words(text: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Most words fit in one uint64. The rest of a longer one is added in, eight bytes at a time."""
    unaligned_uint64: np.ndarray = np.ndarray(len(text) - 7, dtype="<u8", buffer=text, strides=(1,))
    hashes: np.ndarray = unaligned_uint64[starts] & _LOW_BYTE_MASKS.take(lengths, mode="clip")
    long_words = np.flatnonzero(lengths > 8)
    counts = (lengths[long_words] - 1) // 8
    firsts = counts.cumsum() - counts
    word_indices = long_words.repeat(counts)
    offsets = 8 * (np.arange(len(word_indices)) - firsts.repeat(counts) + 1)
    parts = unaligned_uint64[starts[word_indices] + offsets] & _LOW_BYTE_MASKS.take(
        lengths[word_indices] - offsets, mode="clip"
    )
    hashes[long_words] += np.add.reduceat(mix_bits(parts + offsets.astype(np.uint64) * _GOLDEN_RATIO), firsts)
    return mix_bits(hashes)


def hash_ngrams(words: Words, n: int, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Hash each word n-gram that lies within one document. `starts` has the documents' byte offsets.

    Returns the hashes, and for each the index of its first word.
    """
    count = len(words.hashes) - n + 1
    if count <= 0:
        return np.empty(0, dtype=np.uint64), np.empty(0, dtype=np.intp)
    hashes = words.hash_ranges(slice(count), slice(n, None))
    if len(starts) <= 1:
        return hashes, np.arange(count)
    is_within_document = np.ones(len(words.hashes) + n, dtype=bool)
    crossing = np.searchsorted(words.starts, starts[1:])[:, None] - np.arange(1, n)
    is_within_document[crossing] = False  # negative indices address the padding
    firsts = np.flatnonzero(is_within_document[:count])
    return hashes[firsts], firsts


def sort_unique(hashes: np.ndarray) -> np.ndarray:
    """The sorted distinct values, several times as fast as np.unique. It sorts `hashes` in place."""
    hashes.sort()
    return np.concatenate([hashes[:1], hashes[1:][hashes[1:] != hashes[:-1]]])


class HashSet:
    """A set of n-gram hashes, optimized for lookups that nearly always miss."""

    def __init__(self, parts: Iterable[np.ndarray]) -> None:
        self.hashes = sort_unique(np.concatenate([np.empty(0, dtype=np.uint64), *parts]))
        # A Bloom filter with two probes rejects nearly all lookups before the binary search.
        bits = min(max(len(self.hashes), 1).bit_length() + 3, 27)
        self._shift, self._mask = 64 - bits, 2**bits - 1
        self._bloom_filter = np.zeros(2**bits, dtype=bool)
        self._bloom_filter[self._get_slots(self.hashes, 0)] = self._bloom_filter[
            self._get_slots(self.hashes, 1)
        ] = True

    def find_members(self, hashes: np.ndarray) -> np.ndarray:
        """The indices of those `hashes` that are in the set, in ascending order."""
        candidates = np.flatnonzero(self._bloom_filter.take(self._get_slots(hashes, 0)))
        candidates = candidates[self._bloom_filter.take(self._get_slots(hashes[candidates], 1))]
        candidates = candidates[hashes[candidates].argsort()]  # binary search is far faster on sorted queries
        queries = hashes[candidates]
        return np.sort(
            candidates[self.hashes.take(self.hashes.searchsorted(queries), mode="clip") == queries]
        )

    def _get_slots(self, hashes: np.ndarray, probe: int) -> np.ndarray:
        slots: np.ndarray = hashes >> 8 & self._mask if probe else hashes >> self._shift
        return slots.view(np.int64)
