"""Comparing a generated answer with the expected one."""

import re
from collections.abc import Sequence
from decimal import Decimal

_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d+(?:,\d{3}(?!\d))*(?:\.\d+)?|(?<![\w.])\.\d+)")
_FINAL_ANSWER_MARKER = "####"  # as in GSM8K, where it follows the reasoning


def find_last_number(text: str) -> Decimal | None:
    matches = _NUMBER.findall(text)
    return Decimal(matches[-1].replace(",", "")) if matches else None


def _extract_final_answer(text: str) -> str:
    """The text after the last marker, without letter case, repeated white space and a final period."""
    return " ".join(text.rpartition(_FINAL_ANSWER_MARKER)[2].casefold().split()).removesuffix(".")


def _is_numeric(answer: str) -> bool:
    return bool(_NUMBER.fullmatch(_extract_final_answer(answer)))


def expects_single_line(answers: Sequence[str]) -> bool:
    """Whether generation can stop at a line break. A number may come after lines of reasoning."""
    return not any(
        _is_numeric(answer) or _FINAL_ANSWER_MARKER in answer or "\n" in answer.strip() for answer in answers
    )


def matches_answer(text: str, answer: str) -> bool:
    """A numeric answer must equal the last number in `text`, and any other the whole final answer."""
    if _is_numeric(answer):
        return find_last_number(text) == find_last_number(answer)
    return _extract_final_answer(text) == _extract_final_answer(answer)
