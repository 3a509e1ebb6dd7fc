import gzip

import psutil
import pytest

from minigpt.config import DataConfig
from minigpt.data import read_documents
from minigpt.data.ingest import reader
from minigpt.data.ingest.extract import pool
from minigpt.data.ingest.sources import SourceFinder
from minigpt.errors import UserError

RUSSIAN = "Мельник перенёс семь корзин через мост, пока паром не отошёл от берега."
FRENCH = "Le garçon a traversé la forêt près du château, où il était déjà allé l’été passé."


def read_directory(directory, **settings):
    """The texts, and the skipped files' names by reason."""
    finder = SourceFinder()
    batches = reader.read_batches(finder.list_local_files([str(directory)]), DataConfig(**settings), finder)
    texts = [text.strip() for batch in batches for _, text in batch.records]
    return texts, {
        reason: [name.rpartition("/")[2] for name in names] for reason, names in finder.report.skipped.items()
    }


def test_documents_and_text_keep_their_order_inside_archives(
    tmp_path, write, build_zip, build_pdf, build_docx, build_epub, monkeypatch
):
    monkeypatch.setattr(reader, "_QUEUED_ITEMS_PER_WORKER", 1)
    members = {
        "a.PDF": build_pdf(["one"]),
        "b.txt": "two",
        "c.Docx": build_docx("<w:p><w:r><w:t>three</w:t></w:r></w:p>"),
        "d.epub": build_epub("four"),
        "e.HTM.gz": gzip.compress(b"<p>five"),
        "f.SRT": "1\r\n00:00:01,000 --> 00:00:02,000\r\nsix\r\n".encode("utf-16"),
        "g.txt": "seven",
    }
    for name, content in {**members, "h.zip": build_zip(members)}.items():
        write(name, content)
    assert read_directory(tmp_path) == (["one", "two", "three", "four", "five", "six", "seven"] * 2, {})


def test_html_is_decoded_from_its_encoding(tmp_path, write):
    cases = [(RUSSIAN, "koi8-r"), (RUSSIAN, "windows-1251"), (FRENCH, "windows-1252"), (FRENCH, "utf-16")]
    for index, (text, encoding) in enumerate(cases):
        write(f"{index}a.html", f'<meta charset="{encoding}"><p>{text}'.encode(encoding))
        write(f"{index}b.html", f"<p>{text}".encode(encoding))
    write("4.html", f'<meta charset="iso-8859-1"><p>{FRENCH}'.encode("cp1252"))
    write("5.html", f'<meta charset="iso-8859-1"><p>{FRENCH}'.encode())
    assert read_directory(tmp_path)[0] == [text for text, _ in cases for _ in "ab"] + [FRENCH] * 2


def test_unreadable_files_are_counted_by_reason(tmp_path, write, build_pdf, build_epub, capsys):
    key = "00" * 32
    encryption = f"/Encrypt<</Filter/Standard/V 1/R 2/P -4/O<{key}>/U<{key}>>>/ID[<00><00>]"
    drm = {"META-INF/encryption.xml": '<a><CipherReference URI="book/text/part%200.xhtml"/></a>'}
    files = {
        "damaged": {"a.docx": b"PK\3\4", "b.ipynb": "{", "c.pdf": build_pdf(["text"])[:40], "d.srt": "text"},
        "encrypted": {
            "e.docx": b"\xd0\xcf\x11\xe0" + "EncryptedPackage".encode("utf-16-le"),
            "f.epub": build_epub("text", extra_members=drm),
            "g.pdf": build_pdf(["text"], trailer=encryption),
        },
        "no text": {"h.html": "<script>x()</script>", "i.pdf": build_pdf([])},
        "invalid encoding": {"j.html": RUSSIAN.encode() + b"\xff."},
        "unsupported format": dict.fromkeys(["k.doc", "k.odt", "k.pptx", "k.RTF", "k.xlsx"], "text"),
    }
    for group in files.values():
        for name, content in group.items():
            write(name, content)
    write("z.pdf", build_pdf(["intact"]))
    assert read_directory(tmp_path) == (["intact"], {reason: sorted(files[reason]) for reason in files})
    assert "a.docx: damaged" in capsys.readouterr().err


def test_the_error_for_an_only_file_gives_the_cause_and_remedy(prepare, write, build_pdf):
    with pytest.raises(UserError, match=r"scan.pdf: no text.*OCR"):
        prepare(write("scan.pdf", build_pdf([])))


@pytest.mark.parametrize(
    ("module", "limit", "value", "reason"),
    [
        (pool, "MAX_CPU_SECONDS", 0.5, "timeout"),
        (pool, "MAX_MEMORY_BYTES", 200 * 2**20, "out of memory"),
        (reader, "MAX_FILE_BYTES", 1000, "too large"),
    ],
)
def test_a_file_over_a_limit_does_not_stop_the_rest(
    tmp_path, write, build_docx, monkeypatch, module, limit, value, reason
):
    monkeypatch.setattr(pool, "get_worker_count", lambda: 1)
    monkeypatch.setattr(module, limit, value)
    write("a.docx", build_docx("<w:p/>" * 3_000_000))
    write("b.html", "<p>intact")
    assert read_directory(tmp_path) == (["intact"], {reason: ["a.docx"]})


def test_a_crashed_worker_is_replaced_and_workers_end_with_the_pool():
    extraction_pool = pool.ExtractionPool()
    assert extraction_pool.submit_document("html", "one").result() == "one\n"
    extraction_pool._idle_workers[0]._usage.kill()
    assert extraction_pool.submit_document("html", "two").exception().reason == "damaged"
    assert extraction_pool.submit_document("html", "three").result() == "three\n"
    pid = extraction_pool._idle_workers[0]._usage.pid
    extraction_pool.close()
    assert not psutil.pid_exists(pid)


def test_plain_text_and_markup_read_as_text_start_no_worker(write, monkeypatch):
    monkeypatch.delattr(pool, "_Worker")
    assert list(read_documents([str(write("a.txt", "text"))], DataConfig())) == ["text"]
    assert list(read_documents([str(write("a.html", "<p>a"))], DataConfig(format="text"))) == ["<p>a"]


def test_skip_rules_apply_to_archive_members(tmp_path, write, build_zip):
    members = {
        "a.js": "x=1;\n" * 3 + "y=2;" * 2000,
        "node_modules/b.txt": "x",
        "c.lock": "x",
        "d.txt": "text",
    }
    write("source.zip", build_zip(members))
    expected = {"minified": ["a.js"], "dependencies": ["b.txt"], "lock file": ["c.lock"]}
    assert read_directory(tmp_path) == (["text"], expected)
