"""Replying to a conversation, with the KV cache of the previous reply reused."""

from bisect import bisect_left
from collections.abc import Iterator
from typing import Any

import numpy as np

from minigpt.console import log_info
from minigpt.errors import UserError
from minigpt.sample.engine import Engine
from minigpt.sample.params import validate_sampling_params
from minigpt.sample.sequence import Sample, SequenceState
from minigpt.tokenizer import Messages, Tokenizer

DEFAULT_MAX_TOKENS = 512


def encode_recent_turns(
    tokenizer: Tokenizer, messages: Messages, block_size: int, max_tokens: int
) -> tuple[list[int], int]:
    """A generation prompt, and the number of oldest messages that were dropped to leave room for a reply.

    The system message and the last user turn are kept, even if they are longer.
    """
    max_length = block_size - max(1, min(max_tokens, block_size // 4))
    ids = tokenizer.encode_chat(messages, add_generation_prompt=True)
    if len(ids) <= max_length:
        return ids, 0
    system = [message for message in messages[:1] if message["role"] == "system"]
    starts = [index for index, message in enumerate(messages) if message["role"] == "user"] or [len(system)]

    def encode_from(start: int) -> list[int]:
        return tokenizer.encode_chat([*system, *messages[start:]], add_generation_prompt=True)

    start = starts[bisect_left(starts[:-1], True, key=lambda start: len(encode_from(start)) <= max_length)]
    return encode_from(start), start - len(system)


class ChatSession:
    """Generates one reply at a time. Only the tokens that differ from the last call's are prefilled."""

    def __init__(self, engine: Engine) -> None:
        self.reply = Sample("")  # the latest reply, which grows while it is streamed
        self._engine = engine
        self._dropped_count = 0

    def stream_reply(self, messages: Messages, **options: Any) -> Iterator[str]:
        """The assistant's next turn, incrementally. It ends at the end of the context at the latest."""
        params = validate_sampling_params(**{"max_tokens": DEFAULT_MAX_TOKENS} | options)
        block_size = self._engine.block_size
        ids, dropped_count = encode_recent_turns(
            self._engine.tokenizer, messages, block_size, params.max_tokens
        )
        if not 0 < len(ids) < block_size:
            raise UserError(
                f"The system message and the last turn have {len(ids):,} tokens, and a reply needs "
                f"1 to {block_size - 1:,} in this model's context. Shorten the message."
            )
        if dropped_count and not self._dropped_count:
            log_info(f"The context of {block_size:,} tokens is full, so the oldest turns are dropped.")
        self._dropped_count = dropped_count
        params = params.model_copy(update={"max_tokens": min(params.max_tokens, block_size - len(ids))})
        sequence = SequenceState("", ids, params, np.random.default_rng(params.seed))
        self.reply = sequence.sample
        return (event.text for event in self._engine.generate_tokens([sequence]) if event.text)
