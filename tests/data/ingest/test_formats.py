import csv
import gzip
import io
import json
import tarfile
import unicodedata
import zipfile

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st
from xopen import xopen

from minigpt.config import DataConfig
from minigpt.data import read_documents, read_rows
from minigpt.data.ingest import decode
from minigpt.errors import UserError

TEXTS = ['She said, "wait; then go".', "def f():\n\n    return 1", "Un café très sucré", "एक गाँव | 山"]
ROWS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS)
FRENCH = (
    "Il était une fois, près de la forêt, un garçon très rêveur qui aimait les châteaux.\n"
    "À Noël, sa mère lui offrit un gâteau doré; il le goûta et déclara qu'il était délicieux.\n"
)
RUSSIAN = "В больничном дворе стоит небольшой флигель,\nокруженный целым лесом репейника и крапивы.\n"


def read_source(path, **settings):
    return list(read_documents([str(path)], DataConfig(**settings)))


def build_table(header="text", **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, **dialect).writerows([("id", header), *enumerate(TEXTS)])
    return buffer.getvalue()


def build_parquet(rows):
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), buffer, row_group_size=3)
    return buffer.getvalue()


SAVED = {
    "plain.jsonl": JSONL,
    "WINDOWS.JSONL": "\ufeff" + JSONL.replace("\n", "\r\n\r\n"),
    "capital.ndjson": JSONL.replace('"text"', '"Text"').rstrip(),
    "null.jsonl": JSONL + '{"text": null}',
    "lines.json": JSONL,
    "list.json": json.dumps(ROWS, indent=2),
    "strings.json": json.dumps(TEXTS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "columns.json": json.dumps({"text": dict(enumerate(TEXTS))}),
    "plain.csv": build_table(),
    "semicolons.csv": build_table(delimiter=";") + ";\r\n\r\n",
    "hint.csv": "sep=;\r\n" + build_table(delimiter=";"),
    "title.csv": "My export, March\n\n" + build_table(" TEXT "),
    "title-with-the-word.csv": "Text\n\n" + build_table(),
    "quoted.csv": build_table(quoting=csv.QUOTE_ALL),
    "joined.csv": "id,text\n" + build_table(),
    "tabs.csv": build_table(delimiter="\t"),
    "excel.tsv": build_table(delimiter="\t").encode("utf-16"),
    "plain.parquet": build_parquet(ROWS),
    "capital.parquet": build_parquet([{"Text": text} for text in TEXTS]),
}


@pytest.mark.parametrize("name", SAVED)
def test_common_dialects_of_each_format(write, name):
    assert read_source(write(name, SAVED[name])) == TEXTS


def test_a_tsv_file_need_not_quote(write):
    assert read_source(write("a.tsv", 'id\ttext\n1\t"Go," she said\n2\tno\n')) == ['"Go," she said', "no"]


def test_a_nested_field(write):
    rows = [{"meta": {"body": text}} for text in TEXTS]
    assert read_source(write("a.json", json.dumps(rows)), text_field="meta.body") == TEXTS
    assert read_source(write("a.parquet", build_parquet(rows)), text_field="meta.body") == TEXTS


@pytest.mark.parametrize("compression", ["gz", "bz2", "xz", "zst"])
@pytest.mark.parametrize("name", ["plain.jsonl", "plain.parquet"])
def test_compressed_files(write, tmp_path, name, compression):
    with xopen(tmp_path / f"{name}.{compression}", "wb", threads=0) as file:
        file.write(write(name, SAVED[name]).read_bytes())
    assert read_source(tmp_path / f"{name}.{compression}") == TEXTS


def test_archives_within_archives(write, tmp_path):
    with zipfile.ZipFile(tmp_path / "inner.zip", "w") as archive:
        archive.writestr("a/rows.jsonl.gz", gzip.compress(JSONL.encode()))
        archive.writestr("__MACOSX/a/._rows", "resource fork")
        archive.writestr("b.parquet", SAVED["plain.parquet"])
    with tarfile.open(tmp_path / "outer.tgz", "w:gz") as archive:
        archive.add(tmp_path / "inner.zip", "inner.zip")
        archive.add(write("note.md", "# Note"), "note.md")
    assert read_source(tmp_path / "outer.tgz") == [*TEXTS, *TEXTS, "# Note"]


@pytest.mark.parametrize(
    ("between", "separator"), [("\n<|endoftext|>\n", "<|endoftext|>"), ("\r\n---\r\n", "\\n---\\n")]
)
def test_a_separator_divides_a_file(write, between, separator):
    assert read_source(write("stories.txt", between.join([*TEXTS, ""])), separator=separator) == TEXTS


@given(st.lists(st.text("ab"), max_size=6), st.text("ab", min_size=1, max_size=3))
def test_a_separator_is_found_across_chunks(chunks, separator):
    assert list(decode.split_chunks("file", chunks, separator)) == "".join(chunks).split(separator)


BROKEN = {
    "cut.jsonl": ('{"text": "a"}\n\n{"text": "b', r"cut.jsonl, line 3: not valid JSON"),
    "field.jsonl": ('{"id": 1, "body": "a"}', r"line 1 has no field 'text'. Its fields are: 'id', 'body'"),
    "number.jsonl": ('{"text": "a"}\n{"text": 5}', r"line 2: expected text, found int"),
    "half.jsonl": ('{"text": "a \\ud83d"}', r"line 1: .* lone surrogate"),
    "comma.json": ('[\n{"text": "a"}\n{"text": "b"}]', r"comma.json, line 3: not valid JSON"),
    "field.csv": ("id;body\n1;a\n", r"Its fields are: 'id', 'body'"),
    "wide.csv": ('id,text\n1,"a\nb"\n2,c,d\n', r"wide.csv, line 4: broken row \(3 fields"),
    "quote.csv": ('id,text\n1,"a\n2,b\n', r"quote.csv, line 2: broken row"),
    "field.parquet": (build_parquet([{"body": "a"}]), r"Its fields are: 'body'"),
    "cut.parquet": (build_parquet(ROWS)[:-9], r"Cannot read .*cut.parquet"),
    "cut.txt.gz": (gzip.compress(JSONL.encode())[:-20], r"Cannot read .*cut.txt.gz"),
    "not.txt.zst": (JSONL, r"Cannot read .*not.txt.zst"),
    "not.zip": (JSONL, r"Cannot read .*not.zip"),
    "packed.txt": (gzip.compress(JSONL.encode()), r"binary file.*give it its extension"),
    "paper.pdf": ("%PDF-1.4 and so on", r"paper.pdf: damaged"),
    "blank.txt": (" \n\n", r"no text to train on.*1 dropped \(empty\)"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_named_with_the_cause(prepare, write, name):
    content, message = BROKEN[name]
    with pytest.raises(UserError, match=message):
        prepare(write(name, content))


@pytest.mark.parametrize(
    ("text", "encodings"),
    [
        (FRENCH, ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "latin-1"]),
        (FRENCH + "“Un cœur” — 5 €…\n", ["cp1252"]),
        (RUSSIAN, ["cp1251", "koi8-r", "utf-16-le"]),
    ],
    ids=["french", "windows", "russian"],
)
def test_every_encoding_and_line_end_gives_the_same_shards(prepare, write, text, encodings):
    def get_fingerprint(content):
        directory = prepare(write("text.txt", content)).directory
        return [
            (directory / name).read_bytes() for name in ("train-00000.npy", "val-00000.npy", "tokenizer.json")
        ]

    clean = get_fingerprint(text)
    assert get_fingerprint(unicodedata.normalize("NFD", text)) == clean
    for encoding in encodings:
        for end in ("\n", "\r\n", "\r"):
            assert get_fingerprint(text.replace("\n", end).encode(encoding)) == clean, (encoding, end)


@pytest.mark.parametrize(
    ("name", "encoding"),
    [("fr_candide_4650-8", "cp1252"), ("ru_chekhov_ward6", "cp1251"), ("zh_luxun_nahan_27166-0", "gb18030")],
)
def test_whole_books_in_their_code_pages(corpora, write, name, encoding):
    (text,) = read_source(corpora / "languages" / f"{name}.txt")
    content = text.encode(encoding, errors="ignore")
    assert read_source(write("book.txt", content)) == [content.decode(encoding)]


def test_files_that_were_not_utf8_are_listed(prepare, write):
    path = write("a.txt", FRENCH.encode("cp850"))
    result = prepare(path, encoding="cp850")
    assert result.read_split_text("train") + result.read_split_text("val") == FRENCH
    assert result.manifest.files.not_utf8 == {path.as_posix(): "cp850"}


def test_a_bad_byte_past_the_sample_names_the_setting(write, monkeypatch):
    monkeypatch.setattr(decode, "SAMPLE_BYTES", 100)
    with pytest.raises(UserError, match=r"not valid utf-8 at byte 150\. Set data\.encoding"):
        read_source(write("a.txt", b"word " * 30 + b"\xe9 more"))


def test_a_record_too_large_to_hold_is_refused(write, monkeypatch):
    monkeypatch.setattr(decode, "MAX_RECORD_CHARS", 50)
    with pytest.raises(UserError, match="over 50 characters"):
        read_source(write("a.jsonl", json.dumps({"text": "word " * 30})))


def test_read_rows_yields_whole_rows_with_their_line(write):
    rows = [{"text": "a", "label": 1}, {"text": "b", "label": 2}]
    jsonl = "\n\n".join(map(json.dumps, rows))
    for name in ("a.jsonl", "a.txt"):
        assert list(read_rows(write(name, jsonl))) == [(1, rows[0]), (3, rows[1])]
    assert list(read_rows(write("a.parquet", build_parquet(rows)))) == [(1, rows[0]), (2, rows[1])]
    assert list(read_rows(write("a.csv", "text,label\na,1\n"))) == [(2, {"text": "a", "label": "1"})]
