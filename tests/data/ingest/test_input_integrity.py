"""Corrupt and ambiguous input is read correctly or rejected with a remedy that works."""

import csv
import io
import json
import tarfile
import zipfile

import pytest
from xopen import xopen

from minigpt import hub
from minigpt.config import DataConfig
from minigpt.data import read_documents
from minigpt.errors import UserError

LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 123456\n"
ENGLISH = "The miller walked to the market in the morning, and there he sold what he had carried.\n"


def read_sources(*paths, **settings):
    return list(read_documents(list(map(str, paths)), DataConfig(**settings)))


def build_tar(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in files.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return buffer.getvalue()


def build_zip(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content)
    return buffer.getvalue()


def compress_bytes(content, compression):
    buffer = io.BytesIO()
    with xopen(buffer, "wb", format=compression, threads=0) as stream:
        stream.write(content)
    return buffer.getvalue()


def flip_byte(content, offset):
    return content[:offset] + bytes([content[offset] ^ 0xFF]) + content[offset + 1 :]


@pytest.mark.parametrize(
    "text",
    [
        "Über die Brücke fährt müde Müller. ",
        "В больничном дворе стоит флигель. ",
        "吾輩は猫である。",
        "एक गाँव में ",
    ],
)
@pytest.mark.parametrize("invalid_byte", [b"\xff", b"\x92", b"\xe9"])
def test_an_invalid_utf8_byte_is_reported_with_its_offset(write, text, invalid_byte):
    half = text.encode() * 30
    content = half + invalid_byte + half
    with pytest.raises(UserError, match=f"not valid utf-8 at byte {len(half):,}"):
        read_sources(write("a.txt", content))
    assert read_sources(write("a.txt", content.decode(errors="ignore"))) == [text * 60]


@pytest.mark.parametrize("character", "½¼¾¤£é€")
@pytest.mark.parametrize("line_count", [3, 300])
def test_sparse_cp1252(write, character, line_count):
    text = f"{ENGLISH * line_count}It was a{character} or so.\n{ENGLISH}"
    assert read_sources(write("a.txt", text.encode("cp1252"))) == [text]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Grüße aus München", "cp1252"),
        ("café", "cp1252"),
        ("В больничном дворе стоит небольшой флигель", "cp866"),
        ("Zażółć gęślą jaźń, powiedział, śpiewając piosenkę o źródle.", "iso8859-2"),
    ],
)
def test_short_legacy_files(write, text, encoding):
    assert read_sources(write("a.txt", text.encode(encoding))) == [text]


def test_a_truncated_or_corrupt_tar_is_rejected(write):
    content = build_tar({f"{index}.txt": ENGLISH.encode() for index in range(3)})
    truncated = [content[:offset] for offset in range(0, 3 * 1024 + 1, 64)]
    corrupt = [flip_byte(content, offset + 5) for offset in (0, 1024, 2048)]
    zeroed = [content[:offset] + bytes(512) + content[offset + 512 :] for offset in (0, 1024, 2048)]
    for variant in truncated + corrupt + zeroed:
        for path in write("a.tar", variant), write("a.tgz", compress_bytes(variant, "gz")):
            with pytest.raises(UserError, match="Cannot read"):
                read_sources(path)
    assert read_sources(write("a.tar", content)) == [ENGLISH] * 3


@pytest.mark.parametrize("suffix", ["zip", "tar.gz", "tar.bz2", "txt.gz", "txt.bz2", "txt.xz", "txt.zst"])
def test_corruption_at_any_offset_loses_no_text_silently(write, suffix):
    files = {"a.txt": b"one text\n", "b.txt": b"another\n"}
    inner, _, compression = suffix.partition(".")
    if inner == "zip":
        streams = [build_zip({**files, "c.zip": build_zip({"d.txt": b"nested\n"})})]
    else:
        parts = [build_tar(files)] if inner == "tar" else files.values()
        streams = [compress_bytes(part, compression) for part in parts]
    content = b"".join(streams)
    directory = write(f"corpus/a.{suffix}", content).parent
    expected = read_sources(directory)
    variants = [content[:offset] for offset in range(len(content)) if offset != len(streams[0])]
    # These zstd frames have no checksum, so only their magic numbers can be verified.
    offsets = [0, len(streams[0])] if compression == "zst" else range(len(content))
    for index, variant in enumerate(variants + [flip_byte(content, offset) for offset in offsets]):
        write(f"corpus/a.{suffix}", variant)
        try:
            documents = read_sources(directory)
        except UserError:
            continue
        assert documents == expected, index


def test_a_corrupt_archive_can_be_excluded(write):
    write("corpus/a.tar", build_tar({"a.txt": b"text"})[:1024])
    directory = write("corpus/b.txt", ENGLISH).parent
    with pytest.raises(UserError, match=r"data\.exclude"):
        read_sources(directory)
    assert read_sources(directory, exclude=["a.tar"]) == [ENGLISH]


def test_unbalanced_quotes_in_a_tsv_file_are_text(write):
    texts = ['"I was going to say', "something else", 'and he left"', '"Whole"', "last"]
    rows = "".join(f"{index}\t{text}\n" for index, text in enumerate(texts))
    assert read_sources(write("a.tsv", "id\ttext\n" + rows)) == texts

    with pytest.raises(UserError, match="line 1002: a quoted cell spans 3 lines"):
        read_sources(write("a.tsv", "id\ttext\n" + "0\tplain\n" * 1000 + rows))
    buffer = io.StringIO()
    csv.writer(buffer, delimiter="\t").writerows([("id", "text"), *enumerate(["plain"] * 1000 + texts)])
    assert read_sources(write("a.tsv", buffer.getvalue()))[1000:] == texts


@pytest.mark.parametrize("header", ["text\n", "Text\n", "text\n\n"])
@pytest.mark.parametrize("delimiter", ",;")
def test_a_single_column_csv_has_whole_rows(write, header, delimiter):
    rows = [
        row.replace(",", delimiter) for row in ["Call, text, or email", "We are open, all week, from nine"]
    ]
    assert read_sources(write("a.csv", header + "\n".join(rows))) == rows


@pytest.mark.parametrize(
    ("content", "repaired", "field", "expected"),
    [
        ("text\ncall,text\na,b\n", 'text\n"call,text"\n"a,b"\n', "text", ["call,text", "a,b"]),
        ("Text\nid,text\n1,a\n", "id,text\n1,a\n", "text", ["a"]),
        ("body\nCall, text, or go\na, b, c\n", None, "body", ["Call, text, or go", "a, b, c"]),
        ("type,body\ntext,a\nimage,b\n", None, "body", ["a", "b"]),
    ],
)
def test_a_data_row_is_not_taken_as_the_header(write, content, repaired, field, expected):
    with pytest.raises(UserError, match=r"line 2: .* could be the header or data"):
        read_sources(write("a.csv", content))
    assert read_sources(write("a.csv", repaired or content), text_field=field) == expected


@pytest.mark.parametrize(
    ("collection", "field"),
    [
        ([{"text": "a"}, {"text": "b"}], "data.text"),
        ({"1": {"text": "a"}, "2": {"text": "b"}}, "data.text"),
        ({"count": 2, "rows": [{"Text": "a"}, {"Text": "b"}]}, "data.rows.text"),
    ],
)
def test_a_json_title_does_not_hide_the_rows(write, collection, field):
    path = write("a.json", json.dumps({"text": "title", "data": collection}))
    with pytest.raises(UserError, match=rf"text_field={field} .* data\.text_field=\.text "):
        read_sources(path)
    assert read_sources(path, text_field=field) == ["a", "b"]
    assert read_sources(path, text_field=".text") == ["title"]


@pytest.mark.parametrize("suffix", ["txt", "jsonl", "csv", "parquet", "txt.gz", "tar", "zip", "bin", "npy"])
def test_an_lfs_pointer_is_rejected(prepare, write, suffix):
    name, content = f"train.{suffix}", LFS_POINTER.encode()
    path = write(f"clone/{name}", content)
    archives = write("a.zip", build_zip({name: content})), write("a.tar", build_tar({name: content}))
    for source in path, path.parent, *archives:
        with pytest.raises(UserError, match=f"{name} is a Git LFS pointer.*git lfs pull"):
            prepare(source)


def test_an_lfs_pointer_in_a_model_directory_is_rejected(write):
    directory = write("model/model.safetensors", LFS_POINTER.replace("\n", "\r\n")).parent
    with pytest.raises(UserError, match="git lfs pull"):
        hub.fetch_file(str(directory), "model.safetensors")


def test_text_that_quotes_an_lfs_pointer_is_read(write):
    assert read_sources(write("a.txt", LFS_POINTER + ENGLISH)) == [LFS_POINTER + ENGLISH]


@pytest.mark.parametrize("second_source", ["a.txt", ".", "*.txt"])
def test_a_repeated_source_is_reported_once(prepare, write, words, capsys, second_source):
    path = write("corpus/a.txt", words(100))
    first = prepare(path)
    assert "more than once" not in capsys.readouterr().err
    assert prepare(path, path.parent / second_source, directory=first.directory).manifest.files.read == 1
    assert capsys.readouterr().err.count("a.txt is named more than once") == 1


def test_mostly_ascii_utf8_with_an_invalid_byte_is_not_read_as_a_code_page(write):
    head = f"{ENGLISH * 100}It’s the café.\n".encode()
    with pytest.raises(UserError, match=f"not valid utf-8 at byte {len(head):,}"):
        read_sources(write("a.txt", head + b"\x92" + ENGLISH.encode()))
