"""Token ids on disk: a split is a sequence of .npy shards, written once and then memory-mapped."""

import os
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO

import numpy as np
import xxhash

from minigpt.errors import UserError

SHARD_TOKENS = 2**28
CHECKSUM_TOKENS = 2**20


def get_token_dtype(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size <= 2**16 else "<u4")


def compute_checksum(tokens: np.ndarray, block_index: int) -> int:
    return xxhash.xxh3_64_intdigest(tokens[block_index * CHECKSUM_TOKENS :][:CHECKSUM_TOKENS].data)


def count_blocks(token_count: int) -> int:
    return -(-token_count // CHECKSUM_TOKENS)


class Shard:
    """A memory-mapped token file. Each block is verified when it is first read, so opening costs nothing."""

    def __init__(self, path: Path, vocab_size: int, checksums: Sequence[int]) -> None:
        self.path, self.vocab_size, self.checksums = path, vocab_size, checksums
        self.tokens = np.asarray(np.load(path, mmap_mode="r"))  # slicing an np.memmap is slower
        self._unverified = set(range(count_blocks(self.tokens.size)))

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, token_slice: slice) -> np.ndarray:
        if self._unverified:
            self.verify_blocks(
                range(token_slice.start // CHECKSUM_TOKENS, count_blocks(min(token_slice.stop, len(self))))
            )
        return self.tokens[token_slice]

    def verify_blocks(self, indices: Iterable[int]) -> None:
        for index in self._unverified.intersection(indices):
            start = index * CHECKSUM_TOKENS
            if (max_id := self.tokens[start:][:CHECKSUM_TOKENS].max()) >= self.vocab_size:
                problem = f"it holds the id {max_id}, and the vocabulary has {self.vocab_size:,} ids"
            elif (
                self.checksums and [compute_checksum(self.tokens, index)] != self.checksums[index : index + 1]
            ):
                problem = f"the block at token {start:,} does not match its checksum"
            else:
                self._unverified.discard(index)
                continue
            raise UserError(
                f"The shard {self.path} is damaged: {problem}. Delete it, and prepare the data again."
            )


class TokenStream:
    """The tokens of one split, as one sequence over its shards."""

    def __init__(self, name: str, shards: "Sequence[Shard | np.ndarray | _TokenRange]") -> None:
        self.name = name
        self._shards = shards
        self._starts = [0, *accumulate(len(shard) for shard in shards)]

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, start: int, stop: int) -> np.ndarray:
        """Tokens `start` to `stop` in their stored type, read-only. Like a slice, it stops at the end."""
        if not 0 <= start <= min(stop, len(self)):
            raise IndexError(f"tokens {start} to {stop} of a split of {len(self)}")
        if not self._shards:
            return np.empty(0, dtype=np.uint16)
        index = min(bisect_right(self._starts, start), len(self._shards)) - 1
        parts = [self._shards[index][start - self._starts[index] : stop - self._starts[index]]]
        while self._starts[index := index + 1] < min(stop, len(self)):
            parts.append(self._shards[index][0 : stop - self._starts[index]])
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def select_ranges(self, ranges: Iterable[tuple[int, int]]) -> "TokenStream":
        """A view of the concatenated (start, stop) `ranges`."""
        return TokenStream(self.name, [_TokenRange(self, *extent) for extent in ranges])


@dataclass(frozen=True, slots=True)
class _TokenRange:
    stream: TokenStream
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    def __getitem__(self, token_slice: slice) -> np.ndarray:
        return self.stream.read(self.start + token_slice.start, min(self.start + token_slice.stop, self.stop))


class ShardWriter:
    """Writes the splits of one dataset, and computes their fingerprint and checksums."""

    def __init__(self, directory: Path, vocab_size: int) -> None:
        self.directory = directory
        self.dtype = get_token_dtype(vocab_size)
        self.vocab_size = vocab_size
        self.digest = xxhash.xxh3_128()
        self.checksums: dict[str, list[int]] = {}

    def write_split(self, split: str, blocks: Iterable[np.ndarray]) -> tuple[dict[str, int], np.ndarray]:
        """Write a split's ids. Returns each shard's length by name, and the occurrence count of each id."""
        shards: dict[str, int] = {}
        counts = np.zeros(self.vocab_size, dtype=np.int64)
        self.digest.update(split.encode())
        remaining = (block for block in blocks if len(block))
        ids = next(remaining, None)
        while ids is not None:
            name, length = f"{split}-{len(shards):05d}.npy", 0
            with (self.directory / name).open("wb") as file:
                self._write_header(file, 0)
                while ids is not None and (capacity := SHARD_TOKENS - length):
                    stored = ids[:capacity].astype(self.dtype)
                    file.write(stored.data)
                    self.digest.update(stored.data)
                    counts += np.bincount(stored, minlength=self.vocab_size)
                    length += len(stored)
                    ids = ids[capacity:] if len(ids) > capacity else next(remaining, None)
                self._write_header(file, length)
                file.flush()
                os.fsync(file.fileno())
            shards[name] = length
            # The file is mapped again for each block, which bounds resident memory.
            self.checksums[name] = [
                compute_checksum(np.load(self.directory / name, mmap_mode="r"), index)
                for index in range(count_blocks(length))
            ]
        return shards, counts

    def _write_header(self, file: BinaryIO, length: int) -> None:
        """numpy pads a header so that it keeps its size when the length grows."""
        file.seek(0)
        header = {"descr": self.dtype.str, "fortran_order": False, "shape": (length,)}
        np.lib.format.write_array_header_1_0(file, header)
