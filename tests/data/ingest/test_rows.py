"""Field paths, templates, groups, and files that hold many documents."""

import io
import json
import re
import shlex

import pyarrow
import pyarrow.ipc
import pyarrow.parquet
import pytest

from minigpt.config import DataConfig
from minigpt.data import read_documents
from minigpt.data.ingest.archives import iterate_members
from minigpt.data.ingest.records import is_table, read_table_rows
from minigpt.data.ingest.sources import Source, SourceFinder
from minigpt.errors import UserError

TEXTS = ["The miller, who was old, sold flour.", "Then a ferry crossed the forêt.", "No one saw it go by."]
ROWS = [{"id": index, "text": text} for index, text in enumerate(TEXTS)]
TURNS = [{"role": "user", "content": TEXTS[0]}, {"role": "bot", "content": TEXTS[1]}]
MARKER = "<|endoftext|>"


def read_source(path, **settings):
    return list(read_documents([str(path)], DataConfig(**settings)))


def build_jsonl(rows, **options):
    return "".join(json.dumps(row, **options) + "\n" for row in rows)


def build_columnar(rows, open_writer=pyarrow.parquet.ParquetWriter):
    buffer, table = io.BytesIO(), pyarrow.Table.from_pylist(rows)
    with open_writer(buffer, table.schema) as writer:
        writer.write_table(table, 700)
    return buffer.getvalue()


def build_csv(rows):
    return "".join(",".join(map(str, cells)) + "\n" for cells in [rows[0], *map(dict.values, rows)])


BUILDERS = {
    "a.jsonl": build_jsonl,
    "a.json": json.dumps,
    "a.parquet": build_columnar,
    "a.arrow": lambda rows: build_columnar(rows, pyarrow.ipc.new_stream),
    "a.csv": build_csv,
}
NESTED_FORMATS = [name for name in BUILDERS if name != "a.csv"]
LAYOUTS = {
    "wiki_00": build_jsonl(ROWS),
    "utf16": build_jsonl(ROWS).encode("utf-16"),
    "rows.txt": build_jsonl(ROWS),
    "rows.jsonl.1": build_jsonl(ROWS),
    "list": json.dumps(ROWS, indent=1),
    "indented.json": build_jsonl(ROWS, indent=1),
    "indented.jsonl": build_jsonl(ROWS, indent=1),
    "adjacent.json": "".join(map(json.dumps, ROWS)),
    "adjacent.jsonl": "".join(map(json.dumps, ROWS)),
    "pages.json": json.dumps(ROWS[:2]) + json.dumps(ROWS[2:]),
    "list.jsonl": json.dumps(ROWS),
    "two-lists.json": json.dumps({"people": [{"name": "A"}], "posts": ROWS}),
    "by-id.json": json.dumps({row["id"]: row for row in ROWS}),
    "tags": "".join(f'<doc id="1" title="a > b">\r\n{text}\r\n\r\n</doc>\r\n' for text in TEXTS),
    "tags.txt": "".join(f"<DOC>\n{text}\n</DOC>\n" for text in TEXTS),
    "marker-lines.txt": "".join(f"{text}\n{MARKER}\n" for text in TEXTS),
    "marker-first.txt": "".join(f"{MARKER}\n{text}\n" for text in TEXTS),
    "marker-last.txt": "".join(f"{text}{MARKER}\n" for text in TEXTS),
    "marker-inline.txt": MARKER.join(TEXTS),
    "file.arrow": build_columnar(ROWS, pyarrow.ipc.new_file),
    "stream.ARROW": build_columnar(ROWS, pyarrow.ipc.new_stream),
    "a.parquet.gz": build_columnar(ROWS),
    "a.parquet.gzip": build_columnar(ROWS),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts_that_need_no_settings(write, name):
    assert read_source(write(name, LAYOUTS[name])) == TEXTS


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", f"The token {MARKER} ends a text. We write `{MARKER}` or '{MARKER}'.\n"),
        ("a.txt", f"The token is\n{MARKER}\nand it ends a text.\n"),
        ("a.txt", f"{MARKER} is a token.\n{MARKER} ends a text.\n"),
        ("a.md", f"Example.\n{MARKER}\nExample.\n{MARKER}\n"),
        ("a.txt", "An element:\n<doc>\ntext\n</doc>\n"),
        ("post", '{"text": "front matter"}\n\nThe post.\n'),
        ("log.txt", '{"level": 1}\n{"level": 2}\n'),
    ],
)
def test_text_that_only_mentions_a_layout_is_one_document(write, name, text):
    assert read_source(write(name, text)) == [text]


def test_a_quoted_marker_between_marker_lines_is_text(write):
    texts = [*TEXTS, f"Say {MARKER} aloud."]
    path = write("a.txt", f"\n{MARKER}\n".join(texts))
    assert read_source(path) == texts
    assert len(read_source(path, format="text")) == 1


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", "".join(f"news;{text}\n" for text in TEXTS), TEXTS),
        ("a.csv", "".join(f'"2","{text}"\n' for text in TEXTS), TEXTS),
        ("a.csv", "\n".join(TEXTS), TEXTS),
        ("a.tsv", "".join(f"{text}\t1\n" for text in TEXTS), TEXTS),
        ("a.csv", "Export\n\nid|the body\n" + "".join(f"1|{text}\n" for text in TEXTS), TEXTS),
        ("a.jsonl", build_jsonl([[1, text] for text in TEXTS]), TEXTS),
        ("a.json", json.dumps([{"turns": TURNS}] * 2), ["\n".join(TEXTS[:2])] * 2),
        ("a.parquet", build_columnar([{"turns": TURNS}]), ["\n".join(TEXTS[:2])]),
        ("a.json", json.dumps({"people": [{"name": "A"}], "posts": [{"photo": "a"}, *TURNS]}), TEXTS[:2]),
        ("a.json", json.dumps([{"q": TEXTS[0], "a": TEXTS[1]}]), ["\n".join(TEXTS[:2])]),
    ],
)
def test_the_suggested_setting_works(write, name, content, expected):
    path = write(name, content)
    with pytest.raises(UserError, match="has no field 'text'") as error:
        read_source(path)
    key, value = re.findall(r"data\.(text_field|template)=('.*?'|\S+)", str(error.value))[-1]
    assert read_source(path, **{key: shlex.split(value)[0]}) == expected


@pytest.mark.parametrize("name", NESTED_FORMATS)
def test_paths_through_lists_and_nulls(write, name):
    path = write(name, BUILDERS[name]([{"chat": None}, {"chat": {"turns": []}}, {"chat": {"turns": TURNS}}]))
    assert read_source(path, text_field="chat.turns.content") == ["\n".join(TEXTS[:2])]
    assert read_source(path, text_field="chat.turns.2.content") == [TEXTS[1]]
    template = "{chat.turns.role}: {chat.turns.content}"
    assert read_source(path, template=template) == [f"user: {TEXTS[0]}\nbot: {TEXTS[1]}"]
    with pytest.raises(UserError, match=r"no field 'chat\.turns\.body'"):
        read_source(path, text_field="chat.turns.body")


def test_rich_text_spans_are_joined(write):
    rows = [{"text": ["See ", {"type": "link", "text": "a.org"}, "."]}, {"text": ["One", "Two"]}]
    assert read_source(write("a.json", json.dumps({"messages": rows}))) == ["See a.org.", "One\nTwo"]


def test_rows_without_text_are_counted(prepare, write, words):
    rows = [{"by": "A", **({"body": words(30)} if index % 4 else {"photo": "a.jpg"})} for index in range(20)]
    path = write("a.json", json.dumps({"people": [{"name": "A"}], "posts": rows}))
    for field in "body", "posts.body":
        documents = prepare(path, text_field=field).manifest.documents
        assert (documents.kept, documents.dropped) == (15, {"empty": 5})


def test_text_under_another_name_is_not_dropped_silently(write):
    path = write("a.jsonl", build_jsonl([ROWS[0], {"id": 1, "body": TEXTS[1]}]))
    with pytest.raises(UserError, match=r"line 2 has no field 'text'.*template='\{text\}\{body\}'"):
        read_source(path)
    assert read_source(path, template="{text}{body}") == TEXTS[:2]


@pytest.mark.parametrize("name", BUILDERS)
def test_a_template_does_not_interpret_text(write, name):
    path = write(name, BUILDERS[name]([{"q": r"{a} %s \1 \n", "a": "{q.__class__}", "n": 5}]))
    assert read_source(path, template=r"{{{n}}} {Q}\n{a}") == ["{5} {a} %s \\1 \\n\n{q.__class__}"]
    for field in "q.__class__", "q!r", "q:>9", "q[0]":
        with pytest.raises(UserError, match=f"no field '{re.escape(field)}'.*data.template"):
            read_source(path, template=f"{{a}}{{{field}}}")
    with pytest.raises(UserError, match="names no field"):
        read_source(path, template="q")


@pytest.mark.parametrize("name", BUILDERS)
def test_group_by_is_suggested_and_joins_rows_in_order(write, capsys, name):
    rows = [{"song": index // 100, "verse": index % 2, "text": f"line {index}"} for index in range(1500)]
    path, lines = write(name, BUILDERS[name](rows)), [row["text"] for row in rows]
    assert read_source(path) == lines
    assert "data.group_by=song " in capsys.readouterr().err
    assert read_source(path, group_by="song") == ["\n".join(lines[i : i + 100]) for i in range(0, 1500, 100)]
    assert not capsys.readouterr().err
    with pytest.raises(UserError, match=r"no field 'album'.*data\.group_by"):
        read_source(path, group_by="album")


def test_a_json_object_of_columns_has_whole_rows(write):
    path = write("a.json", json.dumps({"q": {"0": "a", "1": "b"}, "a": {"0": "c", "1": "d"}}))
    assert read_source(path, template="{q}{a}") == ["ac", "bd"]


def test_columns_by_number(write):
    assert read_source(write("a.csv", "1,a,b\n1,c,d\n2,e,f\n"), template="{3}{2}", group_by="1") == [
        "ba\ndc",
        "fe",
    ]
    assert read_source(write("a.csv", ",0,1\n0,a,b\n"), text_field="1") == ["b"]
    assert read_source(write("a.parquet", build_columnar(ROWS)), text_field="2") == TEXTS
    with pytest.raises(UserError, match="by number, from 1 to 2"):
        read_source(write("a.csv", "a,b\n"), text_field="0")


def test_a_truncated_arrow_file_is_rejected(write):
    for name in "file.arrow", "stream.ARROW":
        with pytest.raises(UserError, match="Cannot read"):
            read_source(write(name, LAYOUTS[name][:-30]))


TABLE = [{"q": "Well, why?", "a": "So"}, {"q": "Où est-il passé?", "a": "No"}]


@pytest.mark.parametrize(
    ("name", "content", "lines"),
    [
        ("a.csv", 'q,a\n"Well, why?",So\nOù est-il passé?,No\n', [2, 3]),
        ("a.csv", 'My export, March\n\nq,a\n"Well, why?",So\nOù est-il passé?,No\n', [4, 5]),
        ("a.csv", "Title;\r\nq;a\r\nWell, why?;So\r\nOù est-il passé?;No\r\n".encode("utf-16"), [3, 4]),
        ("a.csv", "sep=;\nq;a\nWell, why?;So\nOù est-il passé?;No\n", [3, 4]),
        ("a.tsv", "q\ta\nWell, why?\tSo\n\nOù est-il passé?\tNo\n", [2, 4]),
        ("rows", build_jsonl(TABLE), [1, 2]),
        ("a.json", build_jsonl(TABLE, indent=1), [1, 5]),
        *((name, BUILDERS[name](TABLE), [1, 2]) for name in NESTED_FORMATS),
        ("a.txt", "q,a\n1,2\n", []),
    ],
)
def test_read_table_rows(write, name, content, lines):
    path, finder = write(name, content), SourceFinder()
    with path.open("rb") as stream:
        member = next(iterate_members(Source(name, path, named=True), stream, finder))
        assert is_table(member, DataConfig()) == bool(lines)
        if lines:
            assert list(read_table_rows(member, DataConfig(), finder)) == list(zip(lines, TABLE, strict=True))


def test_files_without_the_text_field_are_skipped_only_beside_other_text(prepare, write, words):
    files = {
        "package.json": '{"name": "app", "files": ["a.js"]}',
        "sizes.json": "[1, 2]",
        "table.csv": "x,y\n1,2\n",
        "tsconfig.json": '{\n// comment\n"strict": true}',
    }
    paths = [write(f"repository/{name}", content) for name, content in files.items()]
    with pytest.raises(UserError, match=r"package\.json.* has no field 'text'"):
        prepare(paths[0].parent)
    text_path = write("repository/usage.md", words(200))
    report = prepare(text_path.parent).manifest.files
    assert (report.read, report.skipped) == (1, {"no text field": [path.as_posix() for path in paths]})
    with pytest.raises(UserError, match="has no field 'text'"):
        prepare(text_path, paths[0])
    write("repository/train.jsonl", build_jsonl(TURNS))
    with pytest.raises(UserError, match=r"data\.text_field=content"):
        prepare(text_path.parent)
    for index in range(10):
        write(f"repository/{index}.md", words(1000))
    assert len(prepare(text_path.parent).manifest.files.skipped["no text field"]) == 5


def test_a_recipe_without_the_row_settings_has_their_defaults(prepare, write, words):
    path = write("a.txt", words(200))
    directory = prepare(path).directory
    manifest = json.loads((directory / "manifest.json").read_text())
    for key in "template", "group_by", "remove_patterns", "weights":
        del manifest["recipe"]["settings"][f"data.{key}"]
    (directory / "manifest.json").write_text(json.dumps(manifest))
    assert "data.template" not in prepare(path, directory=directory).manifest.recipe.settings
    assert "e" not in prepare(path, directory=directory, remove_patterns=["e"]).read_split_text("train")
