"""Recognizing, from its first characters, a text file that holds many documents."""

import json
import re
from itertools import islice

from minigpt.tokenizer import END_OF_TEXT

# Source code and markup quote markers and tags, so only files with these extensions, or none, are inspected.
_CORPUS_SUFFIX = re.compile(r"|\.(?:te?xt|raw|data?|train|val|valid|dev|test|.*\d)")
_JSON_START = re.compile(r'\s*(?:\[\s*)?\{\s*"')
_JSON_CONTINUATION = re.compile(r"\s*(?:[{\[]|\Z)")
_MARKER = re.compile(re.escape(END_OF_TEXT))
_SENTENCE_END = r"[.!?…。！？][\"'”’)」]?"
# A marker that delimits documents follows the end of a text, and no sentence continues after it.
_BEFORE_DELIMITER = re.compile(rf"(?:\A|\n|\w|{_SENTENCE_END}) *\Z(?<!\w )")
_AFTER_DELIMITER = re.compile(r" *(?:\n|\Z)|\w| ?[\"'“‘]?[^\W_a-z]")
DOC_START_TAG = re.compile(r"^\ufeff?<doc(?: .*)?> *(?:\n|\Z)", re.IGNORECASE | re.MULTILINE)


def is_corpus_suffix(suffix: str) -> bool:
    return bool(_CORPUS_SUFFIX.fullmatch(suffix))


def starts_with_json(head: str) -> bool:
    """Whether `head` starts with a JSON object or a list of them, which only more JSON follows."""
    if not _JSON_START.match(head):
        return False
    try:
        _, end = json.JSONDecoder(strict=False).raw_decode(head, len(head) - len(head.lstrip()))
    except json.JSONDecodeError as error:  # `head` may end inside the value
        return error.msg.startswith("Unterminated string") or error.pos > len(head) - len(r"\u0000")
    except (ValueError, RecursionError):
        return False
    return bool(_JSON_CONTINUATION.match(head, end))


def detect_doc_end_tag(head: str) -> str | None:
    """The end tag, if `head` is a sequence of <doc> elements whose tags are on their own lines."""
    if not (start := DOC_START_TAG.match(head[:10_000].lstrip())):
        return None
    end_tag = f"\n</{start[0].partition('<')[2][:3]}>"
    return end_tag if end_tag in head else None


def detect_end_of_text_separator(head: str) -> str | None:
    """The separator, if most <|endoftext|> markers in `head` delimit documents rather than being quoted."""
    if "|" not in head:  # a search for one character is much faster
        return None
    spans = [match.span() for match in islice(_MARKER.finditer(head), 1000)]
    contexts = [(head[max(start - 20, 0) : start], head[end : end + 20]) for start, end in spans]
    delimiters = [
        before
        for before, after in contexts
        if _BEFORE_DELIMITER.search(before) and _AFTER_DELIMITER.match(after)
    ]
    if 2 * len(delimiters) <= len(spans):
        return None
    if len(spans) == 1 and not re.search(rf"{_SENTENCE_END}\s*\Z", delimiters[0]):
        return None
    # Where the delimiters start lines, a marker inside a line is text.
    return "\n" + END_OF_TEXT if all(before[-1:] in ("", "\n") for before in delimiters) else END_OF_TEXT
