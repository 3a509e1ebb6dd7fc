"""Which files are documents, and the extractor of each format."""

import importlib
import re

from minigpt.data.ingest.extract.errors import ExtractionError

MARKUP_FORMATS = ("html", "notebook", "subtitles")
"""Their extractors take decoded text. The others take bytes."""
UNSUPPORTED = "unsupported"

_SUFFIXES = {
    "html": ".html .htm .xhtml .shtml",
    "notebook": ".ipynb",
    "subtitles": ".srt .vtt .ass .ssa",
    "pdf": ".pdf",
    "docx": ".docx .docm .dotx",
    "epub": ".epub",
    UNSUPPORTED: ".doc .rtf .odt .fodt .wpd .pages .ppt .pptx .odp .fodp .xls .xlsx .xlsm .ods .fods "
    ".mht .mhtml .mobi .azw3 .djvu",
}
_FORMATS = {suffix: format for format, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
_PDF_SIGNATURE = re.compile(rb"%PDF-\d\.\d\s*[\r\n]\s*(?:%|\d+ \d+ obj)")
_HTML_SIGNATURE = re.compile(rb"(?:\xef\xbb\xbf)?\s*<(?:!doctype html|html[\s>])", re.IGNORECASE)


def detect_document_format(suffix: str, head: bytes) -> str | None:
    """The format of a file with the lower-case extension `suffix` and the leading bytes `head`."""
    if _PDF_SIGNATURE.match(head):
        return "pdf"
    if head.startswith(rb"{\rtf1"):
        return UNSUPPORTED
    # A saved page often has no extension. With one, such as .php or .jinja, it is source code.
    if not suffix[1:2].isalpha() and _HTML_SIGNATURE.match(head):
        return "html"
    return _FORMATS.get(suffix)


def extract_text(format: str, content: str | bytes) -> str:
    """Run the extractor of `format` in this process. Only the libraries of that format are imported."""
    extractor = getattr(importlib.import_module(f"{__package__}.{format}"), f"extract_{format}")
    try:
        text: str = extractor(content)
    except ExtractionError:
        raise
    except MemoryError:
        raise ExtractionError("out of memory") from None
    except Exception as error:  # parsers raise exceptions of many types on malformed input
        raise ExtractionError("damaged", f"{type(error).__name__}: {str(error)[:200]}") from error
    if not text.strip():
        raise ExtractionError("no text")
    return text.strip("\n") + "\n"
