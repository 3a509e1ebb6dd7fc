"""Time `prepare` on mixed documents beside serial scripts around the same extractors, and markitdown.

    MINIGPT_CORPORA=path/to/corpora python scripts/bench/documents.py [--count 1000] [--directory DOCUMENTS]

Every time is that of a whole process, start-up included. markitdown is installed into an environment of its
own, unless MARKITDOWN_PYTHON names a Python that has it.
"""

import argparse
import json
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
import textwrap
import time
import zipfile
import zlib
from pathlib import Path

from common import get_corpus_path, measure_peak_memory, print_hardware, print_header, print_row

VOCAB_SIZE = 8192
EXTRACTION = """
import sys
from pathlib import Path
from minigpt.data.ingest.extract.formats import MARKUP_FORMATS, detect_document_format, extract_text
texts = []
for path in sorted(Path(sys.argv[1]).iterdir()):
    format = detect_document_format(path.suffix.lower(), b"")
    texts.append(extract_text(format, path.read_text() if format in MARKUP_FORMATS else path.read_bytes()))
"""
# The least that yields tokens: no deduplication, split or leak check. `tokenizers` uses every core.
TOKENIZATION = f"""
import numpy as np, tokenizers
tokenizer = tokenizers.ByteLevelBPETokenizer()
tokenizer.train_from_iterator(texts, vocab_size={VOCAB_SIZE}, show_progress=False)
with open(sys.argv[2], "wb") as file:
    for encoding in tokenizer._tokenizer.encode_batch_fast(texts):
        file.write(np.array(encoding.ids, dtype=np.uint16).data)
"""
MARKITDOWN = """
import sys
from pathlib import Path
from markitdown import MarkItDown
converter = MarkItDown()
for path in sorted(Path(sys.argv[1]).iterdir())[: int(sys.argv[3])]:
    assert converter.convert(path).markdown
"""


def write_html(path: Path, paragraphs: list[str]) -> None:
    links = "".join(f'<li><a href="/page/{index}">Page {index}</a></li>' for index in range(40))
    path.write_text(
        f"<!DOCTYPE html><html><head><title>Site</title><style>{'p { margin: 0 }' * 200}</style></head><body>"
        f"<nav><ul>{links}</ul></nav><main>{format_paragraphs(paragraphs)}</main><footer>{links}</footer>"
        "</body></html>"
    )


def format_paragraphs(paragraphs: list[str]) -> str:
    return "".join(f"<p><em>{text.replace(' ', '</em> ', 1)}</p>" for text in paragraphs)


def write_pdf(path: Path, paragraphs: list[str]) -> None:
    lines = [line for text in paragraphs for line in (*textwrap.wrap(text, 90), "")]
    pages = [lines[start : start + 46] for start in range(0, len(lines), 46)]
    kids = " ".join(f"{4 + 2 * index} 0 R" for index in range(len(pages)))
    objects = [
        b"<</Type/Catalog/Pages 2 0 R>>",
        f"<</Type/Pages/Kids[{kids}]/Count {len(pages)}>>".encode(),
        b"<</Type/Font/Subtype/Type1/BaseFont/Times-Roman>>",
    ]
    for page in pages:
        operators = " ".join(f"({line}) Tj T*" for line in page)
        stream = zlib.compress(f"BT /F 12 Tf 14 TL 72 720 Td {operators} ET".encode())
        objects += [
            b"<</Type/Page/Parent 2 0 R/MediaBox[0 0 612 792]/Resources<</Font<</F 3 0 R>>>>"
            b"/Contents %d 0 R>>" % (len(objects) + 2),
            b"<</Filter/FlateDecode/Length %d>>\nstream\n%b\nendstream" % (len(stream), stream),
        ]
    content, table = b"%PDF-1.4\n", b"xref\n0 %d\n0000000000 65535 f \n" % (len(objects) + 1)
    for number, body in enumerate(objects, 1):
        table += b"%010d 00000 n \n" % len(content)
        content += b"%d 0 obj\n%b\nendobj\n" % (number, body)
    trailer = b"trailer\n<</Root 1 0 R/Size %d>>\nstartxref\n%d\n%%%%EOF\n" % (len(objects) + 1, len(content))
    path.write_bytes(content + table + trailer)


def write_zip(path: Path, members: dict[str, str]) -> None:
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def write_docx(path: Path, paragraphs: list[str]) -> None:
    schemas = "http://schemas.openxmlformats.org"
    run = '<w:r><w:rPr><w:sz w:val="24"/></w:rPr><w:t xml:space="preserve">{} </w:t></w:r>'
    body = "".join(f"<w:p>{''.join(map(run.format, textwrap.wrap(text, 150)))}</w:p>" for text in paragraphs)
    members = {
        "[Content_Types].xml": f'<Types xmlns="{schemas}/package/2006/content-types"/>',
        "_rels/.rels": f'<Relationships xmlns="{schemas}/package/2006/relationships"><Relationship Id="a" '
        f'Type="{schemas}/officeDocument/2006/relationships/officeDocument" Target="word/document.xml"/>'
        "</Relationships>",
        "word/document.xml": f'<w:document xmlns:w="{schemas}/wordprocessingml/2006/main">'
        f"<w:body>{body}</w:body></w:document>",
    }
    write_zip(path, members)


def write_epub(path: Path, paragraphs: list[str]) -> None:
    manifest = "".join(f'<item id="c{index}" href="{index}.xhtml"/>' for index in range(3))
    spine = "".join(f'<itemref idref="c{index}"/>' for index in range(3))
    members = {
        "mimetype": "application/epub+zip",
        "META-INF/container.xml": '<container><rootfile full-path="book.opf"/></container>',
        "book.opf": f"<package><manifest>{manifest}</manifest><spine>{spine}</spine></package>",
    }
    for index in range(3):
        members[f"{index}.xhtml"] = f"<html><body>{format_paragraphs(paragraphs[index::3])}</body></html>"
    write_zip(path, members)


def write_notebook(path: Path, paragraphs: list[str]) -> None:
    plot = {"cell_type": "code", "source": ["plot()"], "outputs": [{"data": {"image/png": "AAAA" * 20_000}}]}
    cells = [{"cell_type": "markdown", "source": [text]} for text in paragraphs]
    path.write_text(json.dumps({"nbformat": 4, "nbformat_minor": 5, "cells": [*cells, plot]}))


def write_subtitles(path: Path, paragraphs: list[str]) -> None:
    lines = enumerate(textwrap.wrap(" ".join(paragraphs), 70), 1)
    cue = "{0}\n00:{1:02}:{2:02},000 --> 00:{1:02}:{2:02},900\n{3}\n\n"
    path.write_text("".join(cue.format(number, *divmod(number, 60), line) for number, line in lines))


def generate_documents(directory: Path, count: int) -> None:
    """Of about 2,500 words: 30% PDF, 30% HTML, 10% each of DOCX, EPUB, notebooks and subtitles."""
    writers = 3 * [("pdf", write_pdf), ("html", write_html)]
    writers += [
        ("docx", write_docx),
        ("epub", write_epub),
        ("ipynb", write_notebook),
        ("srt", write_subtitles),
    ]
    words = re.findall(r"[A-Za-z]+[,.]?", get_corpus_path("tinyshakespeare.txt").read_text())
    rng = random.Random(0)
    directory.mkdir()
    for index in range(count):
        suffix, write_document = writers[index % len(writers)]
        paragraphs = [
            " ".join(rng.choices(words, k=rng.randint(40, 160))) for _ in range(rng.randint(10, 40))
        ]
        write_document(directory / f"{index:06}.{suffix}", paragraphs)


def find_markitdown_python(scratch_directory: Path) -> str:
    if python := os.environ.get("MARKITDOWN_PYTHON"):
        return python
    # markitdown needs onnxruntime, which has no wheels for Python 3.15.
    subprocess.run(
        [shutil.which("python3.14") or sys.executable, "-m", "venv", scratch_directory / "venv"], check=True
    )
    python = str(scratch_directory / "venv/bin/python")
    subprocess.run([python, "-m", "pip", "install", "--quiet", "markitdown[pdf,docx]>=0.1"], check=True)
    return python


def measure_command(command: list[str | Path]) -> tuple[float, float, int]:
    """Wall-clock seconds, CPU seconds, and the peak memory of all its processes in bytes."""
    start_time, start_cpu = time.perf_counter(), sum(os.times()[2:4])
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log)
        peak_memory = measure_peak_memory(lambda: process.poll() is not None)
        if process.returncode:
            log.seek(0)
            raise SystemExit(log.read())
    return time.perf_counter() - start_time, sum(os.times()[2:4]) - start_cpu, peak_memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=1000, help="the number of documents to generate")
    parser.add_argument("--directory", type=Path, help="a directory of only documents, to use instead")
    parser.add_argument("--markitdown-count", type=int, help="give markitdown only the first N documents")
    parser.add_argument("--no-peers", action="store_true", help="time only prepare")
    arguments = parser.parse_args()
    print_hardware()
    with tempfile.TemporaryDirectory() as scratch_name:
        scratch_directory = Path(scratch_name)
        directory = arguments.directory or scratch_directory / "documents"
        if not arguments.directory:
            generate_documents(directory, arguments.count)
        options = ["-o", scratch_directory / "data", "-s", f"tokenizer.vocab_size={VOCAB_SIZE}"]
        commands = {"minigpt prepare": [sys.executable, "-m", "minigpt", "prepare", directory, *options]}
        count = len(list(directory.iterdir()))
        markitdown_count = min(count, arguments.markitdown_count or count)
        if not arguments.no_peers:
            scripts = {
                "serial extraction, then `tokenizers`": (sys.executable, EXTRACTION + TOKENIZATION),
                "serial extraction alone": (sys.executable, EXTRACTION),
                f"markitdown alone, {markitdown_count:,} documents": (
                    find_markitdown_python(scratch_directory),
                    MARKITDOWN,
                ),
            }
            for name, (python, script) in scripts.items():
                commands[name] = [
                    python,
                    "-c",
                    script,
                    directory,
                    scratch_directory / "tokens.bin",
                    str(markitdown_count),
                ]
        print_header(f"{count:,} documents", "seconds", "CPU seconds", "peak MB")
        for name, command in commands.items():
            seconds, cpu_seconds, peak_memory = measure_command(command)
            print_row([name, f"{seconds:.1f}", f"{cpu_seconds:.1f}", f"{peak_memory / 1e6:,.0f}"])


if __name__ == "__main__":
    main()
