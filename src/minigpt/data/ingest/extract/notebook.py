"""The cell sources of a Jupyter notebook, without outputs, attachments or metadata."""

import json
import re

_DATA_URI = r"data:[\w/+.-]+;base64,[\w+/=]*"
_EMBEDDED_IMAGE = re.compile(
    rf"!\[[^\]\n]*\]\((?:attachment:|data:)[^)]*\)|<img\b[^<>]*{_DATA_URI}[^<>]*>|{_DATA_URI}[\w+/=]{{200}}"
)


def extract_notebook(markup: str) -> str:
    notebook = json.loads(markup)
    # In nbformat 3, cells are in worksheets, and a code cell's source is its "input".
    cells = [cell for sheet in notebook.get("worksheets", [notebook]) for cell in sheet["cells"]]
    sources = (_EMBEDDED_IMAGE.sub("", "".join(cell.get("source", cell.get("input", "")))) for cell in cells)
    return "\n\n".join(source.strip("\n") for source in sources if source.strip())
