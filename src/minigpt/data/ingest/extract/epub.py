"""The chapters of an EPUB book, in spine order."""

import codecs
import posixpath
import re
from urllib.parse import unquote

from minigpt.data.ingest.extract.errors import ExtractionError
from minigpt.data.ingest.extract.html import parse_html, render_text
from minigpt.data.ingest.extract.package import open_package, parse_part

_ENCRYPTION_PART = "META-INF/encryption.xml"
_DECLARED_ENCODING = re.compile(rb"""<\?xml[^>]*encoding=["']([\w-]+)""")


def extract_epub(content: bytes) -> str:
    with open_package(content) as package:
        root_path = parse_part(package, "META-INF/container.xml").find(".//{*}rootfile").get("full-path")
        root = parse_part(package, root_path)
        items = {item.get("id"): item for item in root.iterfind("{*}manifest/{*}item")}
        spine = [items[reference.get("idref")] for reference in root.iterfind("{*}spine/{*}itemref")]
        paths = [
            posixpath.normpath(posixpath.join(posixpath.dirname(root_path), unquote(item.get("href"))))
            for item in spine
            if not item.get("media-type", "").startswith("image/")
        ]
        if _ENCRYPTION_PART in package.namelist():  # it also lists obfuscated fonts
            references = parse_part(package, _ENCRYPTION_PART).iter("{*}CipherReference")
            if any(unquote(reference.get("URI")) in paths for reference in references):
                raise ExtractionError("encrypted")
        return "\n\n".join(filter(None, (_extract_chapter(package.read(path)) for path in paths)))


def _extract_chapter(content: bytes) -> str:
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    else:
        declaration = _DECLARED_ENCODING.match(content)
        encoding = declaration[1].decode() if declaration else "utf-8-sig"
    root = parse_html(content.decode(encoding))
    for element in root.xpath("//nav | //*[@*[name()='epub:type']='pagebreak']"):
        if element.tag == "nav" or len("".join(element.itertext())) < 10:
            element.clear(keep_tail=True)
    return render_text(root)
