"""The denominator of bits per byte: the bytes of the original text, attributed to token ids."""

import numpy as np
from numpy.typing import NDArray

from minigpt.console import log_info
from minigpt.evaluate.text import Stream
from minigpt.tokenizer import Tokenizer

_CHUNK_TOKENS = 2**22


def calibrate_byte_lengths(tokenizer: Tokenizer, stream: Stream, text_bytes: int) -> NDArray[np.float64]:
    """Bytes per id, scaled to sum to `text_bytes` over `stream`. Logs what a lossy tokenizer discards.

    The scale is exactly 1 if the tokens decode to the text.
    """
    counts = np.zeros(tokenizer.vocab_size, np.int64)
    for start in range(0, len(stream), _CHUNK_TOKENS):
        ids = stream.read(start, min(start + _CHUNK_TOKENS, len(stream)))
        counts += np.bincount(ids, minlength=len(counts))[: len(counts)]
    lengths, unknown_count = tokenizer.get_byte_lengths(), 0
    decoded_bytes = int(counts @ lengths)
    if tokenizer.unknown_id not in (None, tokenizer.eot_id):
        unknown_count = int(counts[tokenizer.unknown_id])
        lengths[tokenizer.unknown_id] = 1  # nonzero, since the text may have no other token
    if unknown_count or tokenizer.is_lossy:
        log_info(
            f"The tokenizer is lossy: {text_bytes:,} bytes of text decode to {decoded_bytes:,}, and "
            f"{unknown_count:,} of {len(stream):,} tokens are the unknown token. The loss omits the "
            "discarded characters, case and white space, so bits per byte is a lower bound."
        )
    return lengths * (text_bytes / max(int(counts @ lengths), 1))
