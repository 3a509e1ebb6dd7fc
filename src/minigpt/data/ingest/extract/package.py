"""The ZIP container of XML parts that DOCX and EPUB share."""

import io
import zipfile

from lxml import etree

from minigpt.data.ingest.extract.errors import ExtractionError

_OLE_SIGNATURE = b"\xd0\xcf\x11\xe0"


def open_package(content: bytes) -> zipfile.ZipFile:
    if content.startswith(_OLE_SIGNATURE):
        if "EncryptedPackage".encode("utf-16-le") in content:
            raise ExtractionError("encrypted")
        raise ExtractionError("unsupported format", "a binary Office file")
    return zipfile.ZipFile(io.BytesIO(content))


def parse_part(package: zipfile.ZipFile, name: str) -> etree._Element:
    parser = etree.XMLParser(resolve_entities=False, remove_comments=True, remove_pis=True, huge_tree=True)
    return etree.fromstring(package.read(name), parser)
