"""From a row to the token sequences that a method trains on."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
from pydantic_core import to_jsonable_python

from minigpt.config.finetune import PREFERENCE_METHODS, RL_METHODS
from minigpt.data.conversations.layouts import Message, parse_conversation, parse_preference, parse_prompt
from minigpt.tokenizer import Tokenizer
from minigpt.tokenizer.chat_template import count_common_prefix


class TokenSequence(NamedTuple):
    ids: np.ndarray
    is_target: np.ndarray


@dataclass
class EncodedRow:
    sequences: list[TokenSequence]
    """A conversation; a pair's chosen and rejected conversations; or a generation prompt."""
    preview: list[Message]
    """A prompt and its reply, for the report. It has the first user message, which decides the split."""
    is_truncated: bool = False
    columns: dict[str, Any] = field(default_factory=dict)
    """What a reward function receives."""


class UnusableRowError(Exception):
    """The row is dropped, and counted under the reason that is this error's argument."""


def encode_row(row: Any, method: str, tokenizer: Tokenizer, max_length: int) -> EncodedRow:
    if method in RL_METHODS:
        return _encode_prompt(row, tokenizer, max_length)
    if method in PREFERENCE_METHODS:
        return _encode_pair(row, tokenizer, max_length)
    messages = parse_conversation(row)
    sequence, is_truncated = _encode_replies(messages, 0, tokenizer, max_length)
    return EncodedRow([sequence], _select_preview(messages, 0), is_truncated)


def _encode_pair(row: Any, tokenizer: Tokenizer, max_length: int) -> EncodedRow:
    pair = parse_preference(row)
    shared_count = count_common_prefix(*pair)
    if pair[0] == pair[1]:
        raise UnusableRowError("identical_replies")
    # A reward model reads the last token too, so that token also has to fit the context.
    chosen, rejected = (
        _encode_replies(messages, shared_count, tokenizer, max_length - 1) for messages in pair
    )
    if np.array_equal(chosen[0].ids, rejected[0].ids):
        raise UnusableRowError("identical_replies")
    preview = _select_preview(pair[0], shared_count)
    return EncodedRow([chosen[0], rejected[0]], preview, chosen[1] or rejected[1])


def _encode_prompt(row: Any, tokenizer: Tokenizer, max_length: int) -> EncodedRow:
    messages, is_plain_text = parse_prompt(row)
    ids = np.array(tokenizer.encode_chat(messages, add_generation_prompt=True), np.uint32)
    if len(ids) >= max_length - 1:
        raise UnusableRowError("reply_beyond_max_length")
    columns = to_jsonable_python(row, fallback=str, bytes_mode="base64")
    columns["prompt"] = messages[-1]["content"] if is_plain_text else messages
    preview = [*messages, {"role": "assistant", "content": ""}]
    return EncodedRow([TokenSequence(ids, np.zeros(len(ids), bool))], preview, columns=columns)


def _encode_replies(
    messages: list[Message], start: int, tokenizer: Tokenizer, max_length: int
) -> tuple[TokenSequence, bool]:
    """The sequence whose targets are the replies from message `start` on, and whether it was truncated."""
    if not (replies := _list_reply_indices(messages, start)):
        raise UnusableRowError("no_reply")
    ids, flags = tokenizer.encode_chat_for_training(messages[: replies[-1] + 1])
    is_target = np.array(flags, bool)
    earlier_count = sum(message["role"] == "assistant" for message in messages[:start])
    is_target &= np.cumsum(np.diff(is_target, prepend=False) & is_target) > earlier_count
    if not (length := len(np.trim_zeros(is_target[1 : max_length + 1], "b"))):
        raise UnusableRowError("reply_beyond_max_length")
    sequence = TokenSequence(np.array(ids[: length + 1], np.uint32), is_target[: length + 1])
    return sequence, bool(is_target[max_length + 1 :].any())


def _select_preview(messages: list[Message], start: int) -> list[Message]:
    """Through the first reply from message `start` on, not counting a greeting before any user message."""
    replies = _list_reply_indices(messages, start)
    first_user = next((index for index, message in enumerate(messages) if message["role"] == "user"), 0)
    return messages[: next((index for index in replies if index > first_user), replies[0]) + 1]


def _list_reply_indices(messages: Sequence[Message], start: int) -> list[int]:
    """Up to the first empty reply, which would teach the model to stop at once."""
    indices = (index for index in range(start, len(messages)) if messages[index]["role"] == "assistant")
    return list(takewhile(lambda index: messages[index]["content"].strip(), indices))
