"""Opt-in filters for web text. The rules follow Gopher's and C4's, restated for any script."""

from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import regex

from minigpt.data.filters.ngrams import find_words, hash_ngrams, sort_unique
from minigpt.errors import UserError, import_extra

MIN_WORDS = 50
MIN_LETTER_SHARE = 0.6
MAX_REPEATED_SHARE = 0.3

_NOT_LETTERS = regex.compile(r"[^\p{L}\p{M}]+")
_BOILERPLATE = regex.compile(
    r"(?:enable|requires?) javascript|javascript (?:is|must be) (?:disabled|enabled|required)"
    r"|(?:uses?|use of|accept(?: all)?) cookies|(?:cookie|privacy) policy|terms of (?:use|service)"
    r"|all rights reserved|skip to (?:main )?content|lorem ipsum",
    regex.IGNORECASE,
)
# A longer line is a paragraph about such things rather than a notice.
_BOILERPLATE_CHARS = 300


def strip_boilerplate(text: str) -> str:
    """Remove the lines that are cookie notices, legal footers and the like."""
    if not _BOILERPLATE.search(text):
        return text
    lines = text.split("\n")
    return "\n".join(
        line for line in lines if len(line) > _BOILERPLATE_CHARS or not _BOILERPLATE.search(line)
    )


def find_violation(text: str, rules: Sequence[str], languages: Sequence[str]) -> tuple[str, str] | None:
    """The first rule that a document violates, and the measured value."""
    if "length" in rules or "repetition" in rules:
        words = find_words(text.encode())
    if "length" in rules and len(words.hashes) < MIN_WORDS:
        return "length", f"{len(words.hashes)} words"
    if "symbols" in rules:
        letter_share = len(_NOT_LETTERS.sub("", text)) / len("".join(text.split()))
        if letter_share < MIN_LETTER_SHARE:
            return "symbols", f"{letter_share:.0%} of the characters are letters"
    if "repetition" in rules:
        lines = Counter(filter(None, map(str.strip, text.split("\n"))))
        ngrams, _ = hash_ngrams(words, 10, np.zeros(1))
        for unit, share in {
            "lines": sum(len(line) * (count - 1) for line, count in lines.items()) / len(text),
            "runs of ten words": 1 - len(sort_unique(ngrams)) / len(ngrams) if len(ngrams) else 0,
        }.items():
            if share > MAX_REPEATED_SHARE:
                return "repetition", f"{share:.0%} is repeated {unit}"
    if languages and (language := _identify_language(text)) not in languages:
        return "language", language
    return None


def require_languages(languages: Sequence[str]) -> None:
    if languages and (unknown := set(languages) - set(_load_language_identifier().nb_classes)):
        known = ", ".join(sorted(set(_load_language_identifier().nb_classes)))
        raise UserError(f"data.languages: unknown code {', '.join(sorted(unknown))}. The codes are: {known}.")


def _identify_language(text: str, sample_chars: int = 2000) -> str:
    """Classify the middle of `text`, because its start may be a menu or a title page."""
    start = max(0, (len(text) - sample_chars) // 2)
    return str(_load_language_identifier().classify(text[start : start + sample_chars])[0])


@cache
def _load_language_identifier() -> Any:
    langid = import_extra("py3langid.langid", "language")
    return langid.LanguageIdentifier.from_model_file(langid.MODEL_FILE)
