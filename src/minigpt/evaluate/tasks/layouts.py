"""The layouts of a task's rows, and their conversion to questions."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from string import ascii_uppercase
from typing import Any, Literal, NamedTuple

from minigpt.errors import UserError

type TaskKind = Literal["multiple_choice", "hellaswag", "minimal_pairs", "last_word", "generation"]
type Fields = dict[str, Any]

QUESTION_LABEL = "Question:"


@dataclass(frozen=True)
class Question:
    """`choices[label]` is correct. For a generated answer, every item of `choices` is."""

    context: str
    choices: tuple[str, ...]
    label: int = 0


class Layout(NamedTuple):
    kind: TaskKind
    field_names: tuple[str, ...]
    parse_fields: Callable[[Fields], Question]


def format_question_prompt(question: str) -> str:
    return f"{QUESTION_LABEL} {question}\nAnswer:"


def join_continuation(context: str, continuation: str) -> str:
    """Insert a space unless there already is white space at the junction."""
    has_space = context[-1:].isspace() or continuation[:1].isspace()
    return context + ("" if has_space else " ") + continuation


def _convert_text(value: Any, name: str, *, allows_empty: bool = False) -> str:
    if type(value) in (int, float):
        return format(Decimal(str(value)), "f")
    if not isinstance(value, str) or not (allows_empty or value.strip()):
        raise UserError(f"`{name}` must be non-empty text, but is {value!r:.60}.")
    if not value.isascii() and any("\ud800" <= character <= "\udfff" for character in value):
        raise UserError(f"`{name}` has an unpaired surrogate, which is not valid Unicode.")
    return value


def _get_text(fields: Fields, name: str) -> str:
    return _convert_text(fields[name], name)


def _get_choices(fields: Fields, name: str, *, allows_empty: bool = False) -> tuple[str, ...]:
    value = fields[name]
    if isinstance(value, str):  # a CSV cell
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    if not isinstance(value, list) or len(value) < 2:
        raise UserError(f"`{name}` must be a JSON list of 2 or more texts, but is {value!r:.60}.")
    return tuple(
        _convert_text(item, f"{name}[{index}]", allows_empty=allows_empty) for index, item in enumerate(value)
    )


def _get_label(fields: Fields, name: str, choice_count: int) -> int:
    """An index from 0, as a number or a string, or a capital letter."""
    for labels in ([str(index) for index in range(choice_count)], list(ascii_uppercase[:choice_count])):
        if str(fields[name]) in labels:
            return labels.index(str(fields[name]))
    raise UserError(
        f"`{name}` must be an index from 0 to {choice_count - 1}, but is {fields[name]!r:.60}. "
        "If this is a test split without labels, use the validation split."
    )


def _get_question(fields: Fields) -> str:
    """The question, after its passage if the row has one."""
    passage = f"{_get_text(fields, 'context')}\n" if fields.get("context") else ""
    return passage + _get_text(fields, "question")


def _parse_multiple_choice(fields: Fields) -> Question:
    choices = _get_choices(fields, "choices")
    return Question(_get_text(fields, "query"), choices, _get_label(fields, "gold", len(choices)))


def _parse_question_with_choices(fields: Fields) -> Question:
    context, choices = format_question_prompt(_get_question(fields)), _get_choices(fields, "choices")
    return Question(context, choices, _get_label(fields, "answer", len(choices)))


def _parse_hellaswag(fields: Fields) -> Question:
    if len(endings := _get_choices(fields, "endings", allows_empty=True)) != 4:
        raise UserError(f"`endings` must have 4 items, but has {len(endings)}.")
    return Question(_get_text(fields, "ctx"), endings, _get_label(fields, "label", len(endings)))


def _parse_minimal_pair(fields: Fields) -> Question:
    """Argmax resolves a tie to the first choice. It is the bad sentence, so a uniform model gains nothing."""
    good, bad = _get_text(fields, "sentence_good"), _get_text(fields, "sentence_bad")
    return Question("", (bad, good), label=int(good != bad))


def _parse_last_word(fields: Fields) -> Question:
    return Question(_get_text(fields, "context"), (_get_text(fields, "continuation"),))


def _parse_generation(fields: Fields) -> Question:
    answers = fields["answer"] if isinstance(fields["answer"], list) else [fields["answer"]]
    answers = [str(answer) if isinstance(answer, bool) else answer for answer in answers or [[]]]
    return Question(_get_question(fields), tuple(_convert_text(answer, "answer") for answer in answers))


HELLASWAG_LAYOUT = Layout("hellaswag", ("ctx", "endings", "label"), _parse_hellaswag)
LAYOUTS = (  # in order of precedence
    Layout("multiple_choice", ("query", "choices", "gold"), _parse_multiple_choice),
    Layout("multiple_choice", ("question", "choices", "answer"), _parse_question_with_choices),
    HELLASWAG_LAYOUT,
    Layout("minimal_pairs", ("sentence_good", "sentence_bad"), _parse_minimal_pair),
    Layout("last_word", ("context", "continuation"), _parse_last_word),
    Layout("generation", ("question", "answer"), _parse_generation),
)


def detect_layout(fields: Fields) -> Layout:
    for layout in LAYOUTS:
        if fields.keys() >= set(layout.field_names):
            return layout
    expected = "; ".join(", ".join(layout.field_names) for layout in LAYOUTS)
    raise UserError(
        f"not a task's row. Its fields are: {', '.join(fields) or 'none':.300}. "
        f"Name them as in one of: {expected}."
    )


def parse_question(fields: Fields, layout: Layout) -> Question:
    if missing := [f"`{name}`" for name in layout.field_names if name not in fields]:
        raise UserError(f"the row lacks {', '.join(missing)}. It needs: {', '.join(layout.field_names)}.")
    return layout.parse_fields(fields)
