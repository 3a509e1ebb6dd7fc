"""Cleaning that is safe for any text: line endings, Unicode NFC, mojibake, and boilerplate."""

__lazy_modules__ = ["regex"]

import io
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import islice, zip_longest

import regex

from minigpt.errors import UserError

# A document is cleaned in parts of about this many characters, which bounds memory.
PART_CHARS = 2**22

# Project Gutenberg's header, and its licence, each lie within this many characters of their marker.
_MAX_BOILERPLATE_CHARS = 30_000
# A header that ends at a START marker does not contain the licence.
_MAX_SHORT_HEADER_CHARS = 4000
_MARKER = re.compile(
    r"^\ufeff? *(?:(?P<start>\*{3} ?START OF TH(?:E|IS) (?:COPYRIGHTED )?PROJECT GUTENBERG"
    r"(?:[^*\n]*(?:\n[^*\n]+){0,3}\*{3})?)"
    r"|(?P<small_print>\*END[* ]+THE SMALL PRINT)"
    r"|(?:End of (?:th(?:e|is) )?Project Gutenberg(?:.*\n){1,2}\s*)?"
    r"\*{3} ?END OF TH(?:E|IS) (?:COPYRIGHTED )?PROJECT GUTENBERG(?:[^*\n]*(?:\n[^*\n]+){0,3}\*{3})?"
    r"|End of (?:th(?:e|is) )?Project Gutenberg(?:'s|’s| E-?(?:book|text))).*",
    re.MULTILINE | re.IGNORECASE,
)
# The title line, then a standard notice, a metadata field or the marker.
_HEADER_START = re.compile(
    r"^\ufeff?[ *]*(?:The |This is the )?Project Gutenberg(?:'s|’s| E-?(?:book|text)).*\n(?:.+\n){0,3}?\s*"
    r"(?:This e-?book is for the use of|Copyright laws are changing|Please take a look at the important"
    r"|\** ?This is a COPYRIGHTED|Title:|\*{3} ?START OF)",
    re.MULTILINE | re.IGNORECASE,
)
_LICENSE_START = re.compile(
    r"[\s*]*(?:This file should be named|Updated editions will replace|START: FULL LICENSE"
    r"|THE FULL PROJECT GUTENBERG|This and all associated files)",
    re.IGNORECASE,
)
_LICENSE_END = re.compile(
    r"hear\s+about\s+new\s+eBooks\.|^ *\*END[* ]+THE SMALL PRINT.*|^\*{3} END: FULL LICENSE \*{3}",
    re.MULTILINE | re.IGNORECASE,
)
_CREDITS = re.compile(
    r"\s*\n(?: *(?:Produced by|(?:This )?E-?(?:text|book) (?:was )?(?:prepared|produced) by"
    r"|Note: Project Gutenberg)(?:.+\n){1,8}(?:\s*\n))*",
    re.IGNORECASE,
)
_NFC_BOUNDARY = re.compile(r"[\n !-~一-龥]")  # NFC never joins these to what comes before
_LINE_START = re.compile(r"(?<=\n)")
# Text in which every non-ASCII character is part of a UTF-8 sequence that was decoded as Latin-1 or cp1252.
_CP1252_CHARACTERS = bytes(range(0x80, 0xA0)).decode("cp1252", errors="ignore")
_MOJIBAKE = re.compile(rf"(?:[\0-\x7f]*+[\xc2-\xf4][\x80-\xbf{_CP1252_CHARACTERS}]{{1,3}}+)++[\0-\x7f]*+")
_NON_ASCII = re.compile(r"[^\0-\x7f]+")
_CP1252_TO_LATIN1 = str.maketrans(_CP1252_CHARACTERS, _CP1252_CHARACTERS.encode("cp1252").decode("latin-1"))
# The timeout of one of data.remove_patterns on one document. A linear search takes under 1% of it.
_PATTERN_TIMEOUT_SECONDS, _PATTERN_TIMEOUT_SECONDS_PER_CHAR = 2.0, 5e-6


def normalize_text(text: str) -> str:
    """Line ends to \\n and Unicode to NFC, without NUL or a byte-order mark. Nothing else changes."""
    if "\r" in text:
        text = io.IncrementalNewlineDecoder(None, translate=True).decode(text, final=True)
    if text.isascii() and "\0" not in text:
        return text
    return unicodedata.normalize("NFC", text.replace("\0", "").removeprefix("\ufeff"))


def repair_mojibake(text: str) -> str:
    """Reverse a decoding of UTF-8 as Latin-1 or cp1252, such as forÃªt for forêt.

    It must apply to the whole text without loss, and ftfy must find the text implausible as it is.
    """
    while not text.isascii() and _MOJIBAKE.fullmatch(text):
        from ftfy.badness import is_bad

        try:
            repaired = text.translate(_CP1252_TO_LATIN1).encode("latin-1").decode()
        except UnicodeDecodeError:
            break
        # ftfy's heuristic is local and slow, so it sees only the first sequences, with their context.
        spans = (match.span() for match in islice(_NON_ASCII.finditer(text), 1000))
        if not any(is_bad(text[max(start - 8, 0) : end + 8]) for start, end in spans):
            break
        text = repaired
    return text


def remove_matches(text: str, patterns: Sequence[str], location: str) -> str:
    """Remove the matches of each of data.remove_patterns in turn. `location` is for the timeout's error."""
    timeout = _PATTERN_TIMEOUT_SECONDS + _PATTERN_TIMEOUT_SECONDS_PER_CHAR * len(text)
    for pattern in patterns:
        try:
            text = _compile_pattern(pattern).sub("", text, timeout=timeout)
        except (TimeoutError, MemoryError) as error:
            raise UserError(
                f"{location}: {pattern!r} in data.remove_patterns exceeded the timeout of {timeout:.0f} s. "
                "Rewrite it without nested or overlapping repetition, such as (a|aa)+, which backtracks."
            ) from error
    return text


@cache
def _compile_pattern(pattern: str) -> "regex.Pattern[str]":
    return regex.compile(pattern, regex.MULTILINE)


def strip_gutenberg(text: str) -> str:
    """Remove Project Gutenberg's headers and licences, old and new, from one book or from many in a row."""
    if not _mentions_gutenberg(text) or not (spans := list(_find_boilerplate_spans(text))):
        return text
    starts, stops = zip(*spans, strict=True)
    kept = (text[start:stop] for start, stop in zip((0, *stops), (*starts, len(text)), strict=True))
    return "\n".join(part.lstrip("\n").rstrip() + "\n" for part in kept if part.strip())


def _find_boilerplate_spans(text: str) -> Iterator[tuple[int, int]]:
    """A span extends beyond its marker only as far as the standard first or last words of the boilerplate."""
    markers = list(_MARKER.finditer(text))
    position, in_book = 0, False
    for marker, next_marker in zip_longest(markers, markers[1:]):
        start, stop = marker.span()
        if start < position:
            continue
        if marker["start"] or marker["small_print"]:
            header_start = _find_header_start(text, marker, position)
            opens_text = not text[position:start].strip()
            opens_book = next_marker and not next_marker["start"] and _is_paragraph(text, marker)
            if header_start is None and not opens_text and not opens_book:
                continue  # a quoted marker
            credits = _CREDITS.match(text, stop)
            start, stop = start if header_start is None else header_start, credits.end() if credits else stop
            in_book = True
        else:
            limit = min(
                stop + _MAX_BOILERPLATE_CHARS,
                next_marker.start() if next_marker and next_marker["start"] else len(text),
            )
            if _LICENSE_START.match(text, stop) and (ending := _LICENSE_END.search(text, stop, limit)):
                stop = ending.end()
            elif not in_book and text[stop : stop + _MAX_BOILERPLATE_CHARS].strip():
                continue  # a quoted marker
            in_book = False
        yield start, stop
        position = stop


def _find_header_start(text: str, marker: re.Match[str], position: int) -> int | None:
    max_chars = _MAX_SHORT_HEADER_CHARS if marker["start"] else _MAX_BOILERPLATE_CHARS
    matches = _HEADER_START.finditer(text, max(position, marker.start() - max_chars), marker.end())
    return max((match.start() for match in matches), default=None)


def _is_paragraph(text: str, marker: re.Match[str]) -> bool:
    return text.endswith("\n\n", 0, marker.start()) or text.startswith("\n\n", marker.end())


def _mentions_gutenberg(text: str) -> bool:
    return "Gutenberg" in text or "GUTENBERG" in text


def split_into_parts(chunks: Iterable[str], *, at_line_ends: bool = False) -> Iterator[str]:
    """Regroup one document's text into parts that can be cleaned one by one. There is always at least one."""
    text = ""
    for chunk in chunks:
        text += chunk
        while len(text) > 2 * PART_CHARS:
            split_index = PART_CHARS
            while split_index < 1.5 * PART_CHARS and _mentions_gutenberg(
                text[split_index - _MAX_BOILERPLATE_CHARS : split_index + 2 * _MAX_BOILERPLATE_CHARS]
            ):
                split_index += _MAX_BOILERPLATE_CHARS
            window = text, split_index, split_index + _MAX_BOILERPLATE_CHARS
            boundary = (at_line_ends and _LINE_START.search(*window)) or _NFC_BOUNDARY.search(*window)
            split_index = boundary.start() if boundary else split_index
            split_index -= text[split_index - 1] == "\r"
            yield text[:split_index]
            text = text[split_index:]
    yield text
