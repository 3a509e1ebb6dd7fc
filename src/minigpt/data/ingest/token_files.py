"""Pre-tokenized input: nanoGPT's train.bin and val.bin, llm.c's shards, and .npy arrays."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

import numpy as np

from minigpt.data.ingest.sources import Source
from minigpt.data.shards import get_token_dtype
from minigpt.errors import UserError

_SPLIT_WORD = re.compile(r"(?<![a-z])(?:(?P<val>val|valid|validation|dev)|train)(?![a-z])")
# An llm.c .bin file has a header of 256 int32s, whose magic number identifies the token dtype.
_LLM_C_TYPES, _LLM_C_HEADER = {20240520: "<u2", 20240801: "<u4"}, 1024
_BLOCK_TOKENS = 2**22


def is_token_file(file: Source) -> bool:
    """In a directory, a .bin file counts only if its name contains a split, since .bin is generic."""
    path = PurePosixPath(file.name.lower())
    return path.suffix == ".npy" or (
        path.suffix == ".bin" and (file.named or bool(_SPLIT_WORD.search(path.stem)))
    )


def is_named_val(file: Source) -> bool:
    return any(word["val"] for word in _SPLIT_WORD.finditer(PurePosixPath(file.name.lower()).stem))


@dataclass
class TokenFile:
    file: Source
    dtype: np.dtype
    offset: int
    length: int

    @classmethod
    def read_header(cls, file: Source, vocab_size: int) -> "TokenFile":
        if file.name.lower().endswith(".npy"):
            try:
                array = np.load(file.path, mmap_mode="r")
                if array.dtype.kind not in "iu" or not array.flags.c_contiguous:
                    raise ValueError(f"it holds {array.dtype} in shape {array.shape}")
            except (ValueError, EOFError, AttributeError) as error:
                raise UserError(
                    f"{file.name} is not an array of token ids ({error}). Exclude it with data.exclude."
                ) from error
            return cls(file, array.dtype, array.offset, array.size)
        with file.path.open("rb") as stream:
            llm_c = _LLM_C_TYPES.get(int.from_bytes(stream.read(4), "little"))
        dtype, offset = (np.dtype(llm_c), _LLM_C_HEADER) if llm_c else (get_token_dtype(vocab_size), 0)
        length, extra = divmod(file.path.stat().st_size - offset, dtype.itemsize)
        if extra or length < 0:
            raise UserError(f"{file.name} is not a whole number of {dtype.name} tokens. Write it again.")
        return cls(file, dtype, offset, length)


def read_tokens(files: Sequence[TokenFile], start: int, stop: int, vocab_size: int) -> Iterator[np.ndarray]:
    """Tokens `start` to `stop` of the files taken as one sequence."""
    for file in files:
        for first in range(max(start, 0), min(stop, file.length), _BLOCK_TOKENS):
            count = min(_BLOCK_TOKENS, stop - first, file.length - first)
            ids = np.fromfile(
                file.file.path, file.dtype, count, offset=file.offset + first * file.dtype.itemsize
            )
            if ids.min() < 0 or ids.max() >= vocab_size:
                raise UserError(
                    f"{file.file.name} holds ids from {ids.min()} to {ids.max()}, but the tokenizer has "
                    f"{vocab_size:,}. Name the one that made it, with tokenizer.kind and tokenizer.path."
                )
            if ids.itemsize == 2 and len(ids) > 100 and ids.any() and not ids[1::2].any():
                raise UserError(f"{file.file.name} seems to hold wider ids than uint16. Save it as .npy.")
            yield ids
        start, stop = start - file.length, stop - file.length
