"""Bulk encoding of a corpus: the ids of `Tokenizer.encode`, from the fastest compatible encoder."""

import importlib.util
import sys
from collections.abc import Iterable, Iterator
from itertools import batched, chain, islice

import numpy as np
from pydantic_core import to_json

from minigpt.tokenizer.bytelevel import bytes_to_unicode
from minigpt.tokenizer.tokenizer import Tokenizer

DOCUMENT_SEPARATOR = b"\0"
"""In the text given to `encode_blocks`, the end of a document. Cleaned text never holds this byte."""

_BLOCKS_PER_BATCH = 32
# gigatoken caches every distinct pre-token. Recreating the encoder periodically bounds its memory.
_TOKENS_PER_ENCODER = 20_000_000


def encode_blocks(tokenizer: Tokenizer, blocks: Iterable[bytes]) -> Iterator[np.ndarray]:
    """Encode each UTF-8 block. DOCUMENT_SEPARATOR becomes `eot_id`, or is dropped if that is None."""
    if tokenizer.is_char:
        return _encode_with_table(tokenizer, blocks)
    if _is_gigatoken_compatible(tokenizer):
        return _encode_with_gigatoken(tokenizer, blocks)
    return _encode_with_tokenizers(tokenizer, blocks)


def to_code_points(text: bytes) -> np.ndarray:
    return np.frombuffer(text.decode().encode("utf-32-le"), dtype="<u4")


def _encode_with_table(tokenizer: Tokenizer, blocks: Iterable[bytes]) -> Iterator[np.ndarray]:
    table = np.full(sys.maxunicode + 1, -1, dtype=np.int32)
    for token, id in tokenizer.backend.get_vocab().items():
        if len(token) == 1:
            table[ord(token)] = id
    table[ord(DOCUMENT_SEPARATOR)] = -1 if tokenizer.eot_id is None else tokenizer.eot_id
    for block in blocks:
        ids = table[to_code_points(block)]
        if (ids < 0).any():
            tokenizer.require_covered(block.replace(DOCUMENT_SEPARATOR, b"").decode())
        yield ids[ids >= 0]


def _is_gigatoken_compatible(tokenizer: Tokenizer) -> bool:
    """Whether this is plain byte-level BPE, for which the tests compare gigatoken with `tokenizers`."""
    spec = tokenizer.spec
    return (
        tokenizer.pattern is not None
        and tokenizer.eot_id is not None
        and tokenizer.encoder is tokenizer.backend
        and all(token["special"] for token in spec["added_tokens"])
        and all(bytes_to_unicode(bytes([byte])) in spec["model"]["vocab"] for byte in range(256))
        and importlib.util.find_spec("gigatoken") is not None
    )


def _encode_with_gigatoken(tokenizer: Tokenizer, blocks: Iterable[bytes]) -> Iterator[np.ndarray]:
    import gigatoken  # not installed on every platform, so the import cannot be at the top level

    # With DOCUMENT_SEPARATOR as the only added token, a control token's string is encoded as ordinary text.
    end = {"id": tokenizer.eot_id, "content": DOCUMENT_SEPARATOR.decode(), "special": True}
    spec = to_json({**tokenizer.spec, "added_tokens": [end]}).decode()
    encoder, token_count, is_parallel = gigatoken.Tokenizer.from_json(spec), 0, False
    for batch in batched(blocks, _BLOCKS_PER_BATCH):
        if token_count > _TOKENS_PER_ENCODER:
            # The batch API is slow to import, so it is used only for a corpus this large.
            encoder, token_count, is_parallel = gigatoken.Tokenizer.from_json(spec), 0, True
        for ids in map(
            np.asarray, encoder.encode_batch(list(batch)) if is_parallel else map(encoder.encode, batch)
        ):
            token_count += len(ids)
            yield ids


def _encode_with_tokenizers(tokenizer: Tokenizer, blocks: Iterable[bytes]) -> Iterator[np.ndarray]:
    end = [] if tokenizer.eot_id is None else [tokenizer.eot_id]
    for batch in batched(blocks, _BLOCKS_PER_BATCH):
        documents = [block.decode().split(DOCUMENT_SEPARATOR.decode()) for block in batch]
        encodings = iter(tokenizer.encoder.encode_batch_fast([*chain(*documents)], add_special_tokens=False))
        for texts in documents:
            ids = next(encodings).ids
            for encoding in islice(encodings, len(texts) - 1):
                ids += end + encoding.ids
            yield np.array(ids, dtype=np.uint32)
