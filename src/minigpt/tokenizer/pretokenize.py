"""Pre-tokenization: counting the pre-tokens of a split pattern. BPE training needs only these counts."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np
import regex

from minigpt.tokenizer.bytelevel import PATTERNS
from minigpt.tokenizer.parallel import parallel_map

# Counting stops when the distinct pre-tokens reach this size, which bounds training time and memory.
MAX_DISTINCT_BYTES = 4_000_000
# A longer pre-token is split: it adds no information, and each merge would have to copy it.
MAX_PRETOKEN_BYTES = 256
# The size of the batch that one worker process counts.
_TASK_BYTES = 4_000_000

# Marker bytes, which never occur in UTF-8: the start of a text, and a space that starts no chunk.
_TEXT_START, _ESCAPED_SPACE = b"\xfe", b"\xff"
# A space at the end of a text, or before a byte that may start more white space.
_INNER_SPACE = re.compile(rb" (?![^\x00- \xc2\xe1-\xe3\xfe])")
_SPACES = np.frombuffer(b" " * 8, dtype="<u8")[0]
_LOW_BYTE_MASKS = np.array([256**count - 1 for count in range(9)], dtype=np.uint64)


def count_pretokens(texts: Iterable[bytes], pattern: str) -> Counter[bytes]:
    """Count the pre-tokens in the UTF-8 `texts`, stopping early at MAX_DISTINCT_BYTES."""
    pretokens: Counter[bytes] = Counter()
    for counts in parallel_map(partial(_count_batch, pattern), _batch_texts(texts), processes=True):
        pretokens.update(counts)
        if sum(map(len, pretokens)) >= MAX_DISTINCT_BYTES:
            break
    return pretokens


def _batch_texts(texts: Iterable[bytes]) -> Iterator[list[bytes]]:
    batch, byte_count = [], 0
    for text in texts:
        batch.append(text)
        byte_count += len(text)
        if byte_count >= _TASK_BYTES:
            yield batch
            batch, byte_count = [], 0
    if batch:
        yield batch


def _count_batch(pattern: str, texts: list[bytes]) -> Counter[bytes]:
    """Count pre-tokens, running the slow regular expression only once on each distinct chunk.

    A space before a word always starts a pre-token, so the text can first be split into chunks at those
    spaces.
    """
    find_all = regex.compile(PATTERNS[pattern]).findall

    def find_pretokens(text: bytes) -> list[str]:
        matches: list[str] = find_all(text.replace(_ESCAPED_SPACE, b" ").decode(), concurrent=False)
        return matches

    escaped = _INNER_SPACE.sub(_ESCAPED_SPACE, _TEXT_START + _TEXT_START.join(texts))
    pretokens: defaultdict[str, int] = defaultdict(int)
    chunks_by_count: defaultdict[int, list[bytes]] = defaultdict(list)
    for chunk, count in _count_chunks(escaped.replace(_TEXT_START, b" " + _TEXT_START)[1:]):
        if chunk[0] == _TEXT_START[0]:  # no space precedes it, so it cannot be joined to other chunks
            for pretoken in find_pretokens(chunk[1:]):
                pretokens[pretoken] += count
        else:
            chunks_by_count[count].append(chunk)
    for count, chunks in chunks_by_count.items():
        for pretoken in find_pretokens(b" " + b" ".join(chunks)):
            pretokens[pretoken] += count

    bounded = Counter(dict(zip(map(str.encode, pretokens), pretokens.values(), strict=True)))
    for long_pretoken in [pretoken for pretoken in bounded if len(pretoken) > MAX_PRETOKEN_BYTES]:
        count = bounded.pop(long_pretoken)
        for start in range(0, len(long_pretoken), MAX_PRETOKEN_BYTES):
            bounded[long_pretoken[start : start + MAX_PRETOKEN_BYTES]] += count
    return bounded


def _count_chunks(text: bytes) -> Iterator[tuple[bytes, int]]:
    """A faster `Counter(text.split(b" ")).items()`, for text with no empty chunk.

    Most chunks fit in a space-padded uint64, and sorting those is several times as fast as hashing objects.
    """
    data = np.frombuffer(text + b" " * 8, dtype=np.uint8)
    stops = np.flatnonzero(data[: len(text) + 1] == ord(" "))
    lengths = np.diff(stops, prepend=-1) - 1
    is_short = lengths <= 8
    unaligned_uint64: np.ndarray = np.ndarray(len(text), dtype="<u8", buffer=data, strides=(1,))
    keys = (unaligned_uint64[(stops - lengths)[is_short]] ^ _SPACES) & _LOW_BYTE_MASKS[lengths[is_short]]
    keys, counts = np.unique(keys, return_counts=True)
    padded_chunks = (keys ^ _SPACES).astype("<u8").view("V8").tolist()
    yield from zip([chunk.rstrip(b" ") for chunk in padded_chunks], counts.tolist(), strict=True)
    long_chunks = data[: len(text) + 1][np.repeat(~is_short, lengths + 1)].tobytes().split(b" ")[:-1]
    yield from Counter(long_chunks).items()
