"""Builders of minimal PDF, DOCX and EPUB files."""

import io
import zipfile

import pytest

_RELATIONSHIP = '<Relationships><Relationship Type="http://example.org/{}" Target="{}"/></Relationships>'
_WORD_NAMESPACE = 'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main"'


@pytest.fixture
def build_zip():
    def build(members):
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in members.items():
                archive.writestr(name, content)
        return buffer.getvalue()

    return build


@pytest.fixture
def build_pdf():
    def build(*pages, trailer=""):
        """Each page is a list of lines in 12-point Courier, 14 points apart. Byte 1 is the fi ligature."""
        font = "<</Type/Font/Subtype/Type1/BaseFont/Courier/Encoding<</Differences[1/fi]>>>>"
        kids = " ".join(f"{4 + 2 * index} 0 R" for index in range(len(pages)))
        objects = ["<</Type/Catalog/Pages 2 0 R>>", f"<</Type/Pages/Kids[{kids}]/Count {len(pages)}>>", font]
        for lines in pages:
            stream = "BT /F 12 Tf 14 TL 72 720 Td " + " ".join(f"({line})'" for line in lines) + " ET"
            objects += [
                "<</Type/Page/Parent 2 0 R/MediaBox[0 0 612 792]/Resources<</Font<</F 3 0 R>>>>"
                f"/Contents {len(objects) + 2} 0 R>>",
                f"<</Length {len(stream)}>>\nstream\n{stream}\nendstream",
            ]
        content, table = "%PDF-1.4\n", f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
        for number, body in enumerate(objects, 1):
            table += f"{len(content):010} 00000 n \n"
            content += f"{number} 0 obj\n{body}\nendobj\n"
        table += f"trailer\n<</Root 1 0 R/Size {len(objects) + 1}{trailer}>>\n"
        return f"{content}{table}startxref\n{len(content)}\n%%EOF\n".encode()

    return build


@pytest.fixture
def build_docx(build_zip):
    def build(body, footnotes=""):
        return build_zip(
            {
                "_rels/.rels": _RELATIONSHIP.format("officeDocument", "word/document.xml"),
                "word/_rels/document.xml.rels": _RELATIONSHIP.format("footnotes", "footnotes.xml"),
                "word/document.xml": f"<w:document {_WORD_NAMESPACE}><w:body>{body}</w:body></w:document>",
                "word/footnotes.xml": f"<w:footnotes {_WORD_NAMESPACE}>{footnotes}</w:footnotes>",
            }
        )

    return build


@pytest.fixture
def build_epub(build_zip):
    def build(*chapters, extra_members=None):
        """The archive and the manifest list `chapters` in the reverse of their spine order."""
        indices = range(len(chapters))
        manifest = "".join(f'<item id="c{i}" href="text/part%20{i}.xhtml"/>' for i in reversed(indices))
        spine = "".join(f'<itemref idref="c{i}"/>' for i in indices)
        head = '<?xml version="1.0" encoding="UTF-8"?><html><head><title/><script src="a.js"/></head>'
        return build_zip(
            {
                "META-INF/container.xml": '<container><rootfile full-path="book/a.opf"/></container>',
                "book/a.opf": f"<package><manifest>{manifest}</manifest><spine>{spine}</spine></package>",
                **{
                    f"book/text/part {i}.xhtml": f"{head}<body>{chapters[i]}</body></html>"
                    for i in reversed(indices)
                },
                **(extra_members or {}),
            }
        )

    return build
