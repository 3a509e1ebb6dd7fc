"""From a row in any supported layout to its messages: a conversation, a pair of them, or a prompt."""

import json
import math
import re
from itertools import batched
from typing import Any

from minigpt.data.filters.clean import normalize_text
from minigpt.errors import UserError
from minigpt.tokenizer.chat_template import count_common_prefix

type Message = dict[str, str]

_ROLES = {"system": "system", "user": "user", "assistant": "assistant", "human": "user", "gpt": "assistant"}
_MESSAGE_LIST_FIELDS = ("messages", "conversations")
_PROMPT_AND_REPLY_FIELDS = (
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("question", "answer"),
)
_PROMPT_FIELDS = ("instruction", "prompt", "question")
_SPEAKER = re.compile(r"(?:\A|\n\n)(Human|Assistant):")
LAYOUT_NAMES = "; ".join([*_MESSAGE_LIST_FIELDS, *(" and ".join(pair) for pair in _PROMPT_AND_REPLY_FIELDS)])


def get_fields(row: Any) -> dict[str, Any]:
    """The row's values by lower-case field name, without surrounding white space."""
    return {str(key).strip().lower(): value for key, value in row.items()} if isinstance(row, dict) else {}


def find_layout(row: Any) -> tuple[str, ...] | None:
    """The names of the fields that hold the row's conversation, if it has one."""
    fields = get_fields(row)
    layouts = [*((name,) for name in _MESSAGE_LIST_FIELDS), *_PROMPT_AND_REPLY_FIELDS]
    present = [layout for layout in layouts if all(name in fields for name in layout)]
    # In Parquet and CSV, every row has the columns of every layout in its file.
    return max(
        present,
        key=lambda layout: [not _is_missing(fields[name]) for name in layout].count(True) / len(layout),
        default=None,
    )


def is_single_conversation(content: Any) -> bool:
    """Whether a JSON file's object is one conversation, and not a wrapper around a list of rows."""
    turns = next((value for name, value in get_fields(content).items() if name in _MESSAGE_LIST_FIELDS), None)
    return isinstance(turns, list) and any(map(is_message, turns[:1]))


def is_message(row: Any) -> bool:
    return any(keys <= get_fields(row).keys() for keys in ({"role", "content"}, {"from", "value"}))


def _is_missing(value: Any) -> bool:
    """pandas writes a missing value as NaN."""
    return value in (None, "") or (isinstance(value, float) and math.isnan(value))


def parse_conversation(row: Any) -> list[Message]:
    """The row's messages. The UserError for a bad row does not name its location."""
    fields = get_fields(row)
    if (layout := find_layout(row)) is None:
        names = format_field_names(fields)
        raise UserError(
            f"the row is not a conversation. Its fields are: {names}. Expected one of: {LAYOUT_NAMES}"
        )
    if len(layout) == 1:
        messages = _parse_messages(fields[layout[0]], layout[0])
    else:
        messages = _parse_prompt_field(fields, layout[0]) + _parse_turns(
            fields[layout[1]], "assistant", layout[1]
        )
    return _add_system_prompt(fields, messages)


def has_preference(row: Any) -> bool:
    return {"chosen", "rejected"} <= get_fields(row).keys()


def parse_preference(row: Any) -> tuple[list[Message], list[Message]]:
    """The chosen and the rejected conversation. They have the same messages before their replies."""
    fields = get_fields(row)
    if not has_preference(row):
        raise UserError(
            f"the row needs `chosen` and `rejected`. Its fields are: {format_field_names(fields)}"
        )
    prompt, names = _find_prompt(fields)[0], ("chosen", "rejected")
    replies = [_parse_turns(fields[name], "assistant", name) for name in names]
    if all(any(turn["role"] == "user" for turn in turns) for turns in replies):  # each includes the prompt
        prompt = []
    elif not prompt and len(replies[0]) == len(replies[1]) == 1:
        prompt, replies = _split_shared_beginning([turns[0]["content"] for turns in replies])
    chosen, rejected = (_add_system_prompt(fields, prompt + turns) for turns in replies)
    difference = next((pair for pair in zip(chosen, rejected, strict=False) if pair[0] != pair[1]), ())
    if not any(turn["role"] == "user" for turn in chosen) or any(
        turn["role"] != "assistant" for turn in difference
    ):
        raise UserError(
            "chosen and rejected need the same prompt, in a field of its own or as their beginning"
        )
    return chosen, rejected


def parse_prompt(row: Any) -> tuple[list[Message], bool]:
    """The messages before the reply, and whether the row gave the prompt as a string."""
    fields = get_fields(row)
    messages, is_plain_text = _find_prompt(fields)
    if not messages:
        raise UserError(
            f"the row has no prompt. Its fields are: {format_field_names(fields)}. "
            f"Expected one of: {', '.join(_MESSAGE_LIST_FIELDS + _PROMPT_FIELDS)}"
        )
    return _add_system_prompt(fields, messages), is_plain_text


def format_field_names(fields: dict[str, Any]) -> str:
    return ", ".join(repr(name[:40]) for name in list(fields)[:30]) or "none"


def _find_prompt(fields: dict[str, Any]) -> tuple[list[Message], bool]:
    name = next(
        (name for name in _PROMPT_FIELDS + _MESSAGE_LIST_FIELDS if not _is_missing(fields.get(name))), None
    )
    if name is None:
        return [], False
    is_list = name in _MESSAGE_LIST_FIELDS
    messages = _parse_messages(fields[name], name) if is_list else _parse_prompt_field(fields, name)
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    return messages, not (is_list or isinstance(fields[name], list))


def _parse_prompt_field(fields: dict[str, Any], name: str) -> list[Message]:
    prompt = fields[name]
    if not isinstance(prompt, list):
        parts = [prompt, fields.get("input") if name == "instruction" else None, fields.get("context")]
        prompt = "\n\n".join(filter(str.strip, map(_parse_content, parts)))
    return _parse_turns(prompt, "user", name)


def _split_shared_beginning(texts: list[str]) -> tuple[list[Message], list[list[Message]]]:
    """Two transcripts with `Human:` and `Assistant:` lines, or else texts that begin with the prompt."""
    if all(_SPEAKER.match(text.lstrip()) for text in texts):
        transcripts = (batched(_SPEAKER.split(text.strip())[1:], 2) for text in texts)
        return [], [
            [{"role": _ROLES[name.lower()], "content": text.strip()} for name, text in turns]
            for turns in transcripts
        ]
    shared = texts[0][: count_common_prefix(*texts)]
    shared = shared[: max(shared.rfind(" "), shared.rfind("\n")) + 1]
    prompt = [{"role": "user", "content": shared.strip()}] if shared.strip() else []
    return prompt, [[{"role": "assistant", "content": text[len(shared) :]}] for text in texts]


def _add_system_prompt(fields: dict[str, Any], messages: list[Message]) -> list[Message]:
    system_prompt = _parse_content(fields.get("system"))
    if system_prompt.strip() and not any(message["role"] == "system" for message in messages):
        messages.insert(0, {"role": "system", "content": system_prompt})
    return messages


def _parse_turns(value: Any, role: str, field: str) -> list[Message]:
    if isinstance(value, list) or is_message(value):
        return _parse_messages(value if isinstance(value, list) else [value], field)
    return [{"role": role, "content": _parse_content(value)}]


def _parse_messages(value: Any, field: str) -> list[Message]:
    if isinstance(value, str):  # a CSV cell holds the list as JSON
        try:
            value = json.loads(value, strict=False)
        except (ValueError, RecursionError) as error:
            raise UserError(f"{field} is text that is not a JSON list of messages ({error})") from error
    if not isinstance(value, list):
        raise UserError(f"{field} must be a list of messages, not {type(value).__name__}")
    messages = []
    for number, fields in enumerate(map(get_fields, value), 1):
        role_key, content_key = ("from", "value") if "from" in fields else ("role", "content")
        if role_key not in fields or content_key not in fields:
            raise UserError(f"message {number} of {field} needs `role` and `content`, or `from` and `value`")
        if (role := _ROLES.get(str(fields[role_key]).strip().lower())) is None:
            name = str(fields[role_key])[:40]
            raise UserError(f"message {number} has the role {name!r}. Use one of: {', '.join(_ROLES)}")
        if fields.get("tool_calls") or fields.get("function_call"):
            raise UserError(f"message {number} has a tool call, which finetune does not support")
        messages.append({"role": role, "content": _parse_content(fields[content_key])})
    return messages


def _parse_content(value: Any) -> str:
    if _is_missing(value):
        return ""
    if isinstance(value, list) and all(isinstance(get_fields(part).get("text"), str) for part in value):
        value = "".join(get_fields(part)["text"] for part in value)
    if not isinstance(value, str | int | float):
        raise UserError(f"expected text, found {type(value).__name__} {repr(value)[:60]}")
    return normalize_text(value if isinstance(value, str) else json.dumps(value))
