"""The text layer of a PDF. PDFium returns printed lines, which are joined into paragraphs by position."""

import ctypes
import math
import re
import statistics
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import accumulate, pairwise
from typing import NamedTuple

import pypdfium2
from pypdfium2 import raw

from minigpt.data.ingest.extract.errors import ExtractionError

# PDFium's replacement for a hyphen at the end of a line and the line break after it.
_LINE_END_HYPHEN = "\ufffe"
_HYPHENS = "-\u2010\xad"
_LINE = re.compile(r"[^\s\ufffe](?:[^\r\n\ufffe]*[^\s\ufffe])?\ufffe?")
_HYPHENATED_WORD = re.compile(r"\ufffe(\w*)")
_ASTRAL_CHARACTER = re.compile("[\U00010000-\U0010ffff]")
_LIGATURE = re.compile("[\ufb00-\ufb06]")
_CONTROL_CHARACTER = re.compile("[\0-\x08\x0b-\x1f\xad\uffff]")
_UNSPACED_SCRIPT = re.compile("[\u0e00-\u0e7f\u3000-\u30ff\u3400-\u9fff\uff00-\uffef]")
# Word processors draw bullets with symbol fonts, whose characters are in the Private Use Area.
_BULLET = re.compile("[•◦▪‣\uf000-\uf0ff]\\s*")
_LIST_NUMBER = re.compile(r"\d{1,2}[.)]\s")
_PAGE_NUMBER = re.compile(r"(?:page )?[-– ]*\d{1,4}(?: ?(?:/|of) ?\d+)?[-– ]*", re.IGNORECASE)


class _Line(NamedTuple):
    text: str
    left: float
    right: float
    baseline: float
    font_size: float
    page_width: float


def extract_pdf(content: bytes) -> str:
    try:
        document = pypdfium2.PdfDocument(content)
    except pypdfium2.PdfiumError as error:
        if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
            raise ExtractionError("encrypted") from error
        raise
    with closing(document):
        pages = [lines for page in document if (lines := list(_read_lines(page)))]
    text = "".join(_join_lines(_remove_running_lines(pages)))
    text = _LIGATURE.sub(lambda match: unicodedata.normalize("NFKC", match[0]), text)
    text, control_count = _CONTROL_CHARACTER.subn("", _resolve_hyphens(text))
    if 5 * control_count > len(text):
        raise ExtractionError("no text", "its fonts have no Unicode mapping")
    return text


def _read_lines(page: pypdfium2.PdfPage) -> Iterator[_Line]:
    with closing(page), closing(page.get_textpage()) as text_page:
        text, page_width = text_page.get_text_range(errors="surrogatepass"), page.get_width()
        # PDFium's offsets count UTF-16 code units.
        offsets: Sequence[int] = range(len(text))
        if _ASTRAL_CHARACTER.search(text):
            offsets = list(accumulate((1 + (ord(character) > 0xFFFF) for character in text), initial=0))
        for match in _LINE.finditer(text):
            first, last = (
                _measure_character(text_page, offsets[i]) for i in (match.start(), match.end() - 1)
            )
            font_size, baseline = max(first[:2], last[:2])  # the smaller may be a superscript
            line = match[0].encode(errors="ignore").decode()  # without unpaired surrogates
            if line:
                yield _Line(line, first[2], last[2] + font_size / 2, baseline, font_size, page_width)


def _measure_character(text_page: pypdfium2.PdfTextPage, offset: int) -> tuple[float, float, float]:
    """The font size, and the y and x of the origin, in points."""
    index = raw.FPDFText_GetCharIndexFromTextIndex(text_page.raw, offset)
    x, y, matrix = ctypes.c_double(), ctypes.c_double(), raw.FS_MATRIX()
    raw.FPDFText_GetCharOrigin(text_page.raw, index, x, y)
    raw.FPDFText_GetMatrix(text_page.raw, index, matrix)
    return raw.FPDFText_GetFontSize(text_page.raw, index) * math.hypot(matrix.c, matrix.d), y.value, x.value


def _remove_running_lines(pages: list[list[_Line]]) -> list[_Line]:
    """Remove page numbers, and the headers and footers that recur at one height on many pages."""

    def get_key(line: _Line) -> tuple[str, int]:
        return re.sub(r"\d+", "0", line.text), round(line.baseline)

    def find_outer_lines(page: list[_Line]) -> list[_Line]:
        """The top and the bottom line, if a gap separates them from the rest."""
        lines = sorted(page, key=lambda line: line.baseline)
        pairs = [(lines[0], lines[1]), (lines[-1], lines[-2])] if len(lines) > 1 else []
        return [line for line, other in pairs if abs(line.baseline - other.baseline) > 1.8 * line.font_size]

    outer_lines = [find_outer_lines(page) for page in pages]
    counts = Counter(get_key(line) for lines in outer_lines for line in lines)
    min_count = max(3, len(pages) / 3)
    running_lines = {
        line
        for lines in outer_lines
        for line in lines
        if counts[get_key(line)] >= min_count or _is_page_number(line, len(pages))
    }
    return [line for page in pages for line in page if line not in running_lines]


def _is_page_number(line: _Line, page_count: int) -> bool:
    return bool(_PAGE_NUMBER.fullmatch(line.text)) and int(re.findall(r"\d+", line.text)[0]) <= page_count


def _join_lines(lines: list[_Line]) -> Iterator[str]:
    # The line spacing, relative to the font size, is the lower quartile: the rest may be paragraph gaps.
    spacings = [
        (a.baseline - b.baseline) / b.font_size
        for a, b in pairwise(lines)
        if a.baseline > b.baseline and b.font_size > 0
    ]
    spacing = statistics.quantiles(spacings)[0] if len(spacings) > 3 else 1.2
    for index, line in enumerate(lines):
        bullet = _BULLET.match(line.text)
        yield line.text[bullet.end() :] if bullet else line.text
        if index + 1 == len(lines) or line.text.endswith(_LINE_END_HYPHEN):
            continue
        next_line = lines[index + 1]
        has_gap = line.baseline - next_line.baseline > 1.2 * spacing * next_line.font_size
        if has_gap or not 0.85 * line.font_size <= next_line.font_size <= 1.18 * line.font_size:
            yield "\n\n"
        elif not _is_wrapped(line, next_line, lines[max(0, index - 4) : index + 5]):
            yield "\n"
        elif line.text[-1] in _HYPHENS and line.text[-2:-1].isalpha():  # PDFium marks only some
            yield _LINE_END_HYPHEN
        elif not (_UNSPACED_SCRIPT.match(line.text[-1]) and _UNSPACED_SCRIPT.match(next_line.text)):
            yield " "


def _is_wrapped(line: _Line, next_line: _Line, neighbors: list[_Line]) -> bool:
    """Whether `line` ends only because the first word of `next_line` did not fit into its column."""
    if _BULLET.match(next_line.text) or _LIST_NUMBER.match(next_line.text):
        return False
    width = line.right - line.left
    is_unspaced = _UNSPACED_SCRIPT.match(next_line.text)
    if width < line.page_width / 5:
        return False
    if not is_unspaced and width / len(line.text) > 0.9 * line.font_size:  # the gaps between table cells
        return False
    edges = [other.right for other in neighbors if other.left < line.right]
    margin = max(edges, default=line.right)
    is_justified = sum(abs(edge - line.right) < line.font_size / 2 for edge in edges) >= 4
    # Verse and code are as narrow as a column, but are not justified and seldom continue in lower case.
    if width < line.page_width / 2 and not (is_justified or is_unspaced or next_line.text[0].islower()):
        return False
    word_length = 1 if is_unspaced else len(next_line.text.split(maxsplit=1)[0])
    return line.right + 1.3 * (word_length + 2) * width / len(line.text) > margin


def _resolve_hyphens(text: str) -> str:
    """Join "exam-ple" but not "well-known", judging by the words of the rest of the document."""
    if _LINE_END_HYPHEN not in text:
        return text
    text = re.sub(f"[{_HYPHENS}]{_LINE_END_HYPHEN}", _LINE_END_HYPHEN, text)
    words = set(re.findall(r"[\w\ufffe-]+", text.lower()))

    def resolve_hyphen(match: re.Match[str]) -> str:
        before = re.split(r"\W", text[max(0, match.start() - 40) : match.start()])[-1]
        head, tail = before.lower(), match[1].lower()
        is_compound = head + tail not in words and (
            f"{head}-{tail}" in words
            or (head in words and tail in words)
            or not (before.isupper() or match[1].islower())
        )
        return "-" * is_compound + match[1]

    return _HYPHENATED_WORD.sub(resolve_hyphen, text)
