"""The body, footnotes and endnotes of a Word document, with tracked changes accepted."""

import posixpath
import zipfile
from collections.abc import Iterator

from lxml import etree

from minigpt.data.ingest.extract.layout import CELL, LINE, PARAGRAPH, SPACE, TextBuilder
from minigpt.data.ingest.extract.package import open_package, parse_part

# Properties, deleted text, ruby glosses, and the copy of a text box that is stored for old readers.
_SKIPPED_TAGS = {"pPr", "rPr", "tblPr", "tcPr", "del", "moveFrom", "rt", "Fallback"}
_CHARACTERS = {"tab": "\t", "ptab": "\t", "noBreakHyphen": "-"}
_SEPARATORS = {"tbl": PARAGRAPH, "tr": LINE, "tc": CELL}


def extract_docx(content: bytes) -> str:
    builder = TextBuilder()
    with open_package(content) as package:
        (document,) = _find_related_parts(package, "", "officeDocument")
        notes = [
            part
            for kind in ("footnotes", "endnotes")
            for part in _find_related_parts(package, document, kind)
        ]
        for part in (document, *notes):
            _render_element(parse_part(package, part), builder, in_cell=False)
            builder.add_separator(PARAGRAPH)
    return builder.get_text()


def _find_related_parts(package: zipfile.ZipFile, source: str, kind: str) -> Iterator[str]:
    directory, name = posixpath.split(source)
    relationships = posixpath.join(directory, "_rels", f"{name}.rels")
    if not source or relationships in package.namelist():
        for relationship in parse_part(package, relationships):
            if relationship.get("Type").endswith(f"/{kind}"):
                yield posixpath.normpath(posixpath.join(directory, relationship.get("Target"))).lstrip("/")


def _render_element(parent: etree._Element, builder: TextBuilder, in_cell: bool) -> None:
    for element in parent:
        tag = element.tag.rpartition("}")[2]  # the Strict and Transitional namespaces differ
        if tag == "t":
            builder.add_text(element.text)
        elif tag in _CHARACTERS:
            builder.add_text(_CHARACTERS[tag])
        elif tag in ("br", "cr"):
            builder.add_line_break()
        elif tag == "p":
            is_list_item = element.find("{*}pPr/{*}numPr") is not None
            builder.add_separator(SPACE if in_cell else LINE if is_list_item else PARAGRAPH)
            _render_element(element, builder, in_cell)
            builder.add_separator(SPACE if in_cell else LINE)
        elif tag in _SEPARATORS:
            builder.add_separator(_SEPARATORS[tag])
            _render_element(element, builder, in_cell=True)
        elif tag not in _SKIPPED_TAGS and not _is_omitted(element, tag):
            _render_element(element, builder, in_cell)


def _is_omitted(element: etree._Element, tag: str) -> bool:
    """Whether `element` is a hidden run or a generated table of contents."""
    if tag == "sdt":
        return any(
            "Table of Contents" in part.values() for part in element.iterfind("{*}sdtPr//{*}docPartGallery")
        )
    flags = element.iterfind("{*}rPr/{*}vanish") if tag == "r" else ()
    return any({"0", "false", "off"}.isdisjoint(flag.values()) for flag in flags)
