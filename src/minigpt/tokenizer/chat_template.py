"""Conversations to token ids, through a model's chat template."""

__lazy_modules__ = ["minigpt.tokenizer.sandbox"]

import re
import secrets
from collections.abc import Callable, Mapping, Sequence, Set
from functools import lru_cache
from itertools import chain

from tokenizers import AddedToken

from minigpt.errors import UserError
from minigpt.tokenizer.sandbox import SandboxedTemplate

type Messages = Sequence[Mapping[str, str]]

TURN_START, TURN_END = "<|im_start|>", "<|im_end|>"
ROLES = ("system", "user", "assistant")
CHATML_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
# Precedes control-token text in a message while it is rendered. It is random, so no message contains it.
_ESCAPE = f"\ufdd0{secrets.randbits(64)}\ufdd0"


class ChatEncoder:
    """Renders messages, splits the result at the template's own control tokens, and encodes the rest as text.

    `encode_segment(text, is_first)` encodes the text between two control tokens.
    """

    def __init__(
        self,
        source: str,
        variables: Mapping[str, str],
        control_tokens: Mapping[int, AddedToken],
        encode_segment: Callable[[str, bool], list[int]],
    ) -> None:
        self._template = SandboxedTemplate(source)
        self._variables = dict(variables)
        self._control_tokens = control_tokens
        self._control_ids = {token.content: id for id, token in control_tokens.items()}
        names = "|".join(map(re.escape, sorted(self._control_ids, key=len, reverse=True))) or "(?!)"
        self._control_pattern = re.compile(f"(?:{names})")
        self._escape_pattern = re.compile(f"(?={names})")
        self._encode_segment = lru_cache(maxsize=256)(encode_segment)  # role names and system messages recur

    def encode_messages(self, messages: Messages, add_generation_prompt: bool) -> list[int]:
        return [*chain(*self._encode_parts(self._escape_messages(messages), add_generation_prompt))]

    def encode_with_targets(self, messages: Messages, stop_ids: Set[int]) -> tuple[list[int], list[bool]]:
        """A reply starts where the generation prompt of the messages before it ends.

        A template may rewrite earlier turns, as Qwen3's removes their reasoning, so the prompt is aligned
        with the conversation by part index and not by token index.
        """
        escaped = self._escape_messages(messages)
        parts = self._encode_parts(escaped, False)
        ids = [*chain(*parts)]
        is_target, end = [False] * len(ids), 0
        for index, message in enumerate(escaped):
            if message["role"] != "assistant":
                continue
            if index == 0:
                raise UserError("The conversation starts with an assistant message. Add a prompt before it.")
            prompt = self._encode_parts(escaped[:index], True)
            last = len(prompt) - 1
            is_aligned = last < len(parts) and prompt[1::2] == parts[1:last:2]
            start = sum(map(len, parts[:last]))
            start += count_common_prefix(prompt[-1], parts[last]) if is_aligned else 0
            stop = next((i for i in range(start, len(ids)) if ids[i] in stop_ids), None)
            if not is_aligned or start < end or stop is None:
                raise UserError(
                    f"The chat template does not render message {index + 1} as its generation prompt, a "
                    "reply and an end-of-turn token. Correct the order of the roles, or the model's template."
                )
            end = stop + 1
            is_target[start:end] = [True] * (end - start)
        return ids, is_target

    def find_end_of_turn_id(self) -> int | None:
        """The control token that follows a reply, if the template has one."""
        messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
        index = len(self._encode_parts(messages[:1], True))
        parts = self._encode_parts(messages, False)
        return parts[index][0] if index < len(parts) else None

    def _escape_messages(self, messages: Messages) -> list[dict[str, str]]:
        if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
            raise UserError("messages must be a non-empty list of {'role': ..., 'content': ...}.")
        for number, message in enumerate(messages, 1):
            if not isinstance(message, Mapping) or not all(
                isinstance(message.get(key), str) for key in ("role", "content")
            ):
                raise UserError(f"Message {number} needs a 'role' and a 'content', both strings.")
        return [{key: self._escape_text(message[key]) for key in ("role", "content")} for message in messages]

    def _escape_text(self, text: str) -> str:
        return self._escape_pattern.sub(_ESCAPE, text) if self._control_pattern.search(text) else text

    def _encode_parts(self, messages: Messages, add_generation_prompt: bool) -> list[list[int]]:
        """The ids of alternating parts: text, one control token, text, and so on. The last part is text."""
        variables = {"messages": messages, "add_generation_prompt": add_generation_prompt}
        text = self._template.render_text({"tools": None, "documents": None} | self._variables | variables)
        parts: list[list[int]] = []
        start, is_start_stripped = 0, False

        def append_segment(end: int, is_end_stripped: bool) -> None:
            segment = text[start:end].replace(_ESCAPE, "")
            segment = segment.lstrip() if is_start_stripped else segment
            parts.append(self._encode_segment(segment.rstrip() if is_end_stripped else segment, not parts))

        for match in self._control_pattern.finditer(text):
            if not text.endswith(_ESCAPE, 0, match.start()):
                id = self._control_ids[match[0]]
                append_segment(match.start(), self._control_tokens[id].lstrip)
                parts.append([id])
                start, is_start_stripped = match.end(), self._control_tokens[id].rstrip
        append_segment(len(text), False)
        return parts


def count_common_prefix(first: Sequence[object], second: Sequence[object]) -> int:
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
