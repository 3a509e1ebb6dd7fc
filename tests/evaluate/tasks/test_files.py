import gzip
import json

import pyarrow
import pyarrow.parquet
import pytest

from minigpt.errors import UserError
from minigpt.evaluate.tasks import read_tasks
from minigpt.evaluate.tasks.layouts import Question

CHOICE = {"query": "A man\u2028sits", "choices": ["a", "b", "c"], "gold": 2}
HELLASWAG = {"ctx": "A man", "endings": ["a", "b", "c", ""], "label": "2"}


@pytest.mark.parametrize(
    ("row", "kind", "expected"),
    [
        (HELLASWAG, "hellaswag", Question("A man", ("a", "b", "c", ""), 2)),
        (
            {"question": "Q", "choices": [1, 2.5], "answer": "B"},
            "multiple_choice",
            Question("Question: Q\nAnswer:", ("1", "2.5"), 1),
        ),
        ({"sentence_good": "a", "sentence_bad": "b"}, "minimal_pairs", Question("", ("b", "a"), 1)),
        ({"Context": "a", "Continuation": "b"}, "last_word", Question("a", ("b",))),
        ({"question": "Q", "answer": 1e-7}, "generation", Question("Q", ("0.0000001",))),
        ({"context": "C", "question": "Q", "answer": ["a", "b"]}, "generation", Question("C\nQ", ("a", "b"))),
    ],
)
def test_the_first_row_determines_the_layout(write_task, row, kind, expected):
    (task,) = read_tasks([write_task([row])])
    assert (task.kind, task.rows[0].question) == (kind, expected)


def test_a_directory_gives_a_task_for_each_file_of_rows(tmp_path):
    line = json.dumps(CHOICE, ensure_ascii=False) + "\r\n\r\n"
    (tmp_path / "a.v2.jsonl").write_bytes(line.encode("utf-8-sig"))
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress(line.encode()))
    (tmp_path / "c.json").write_text(json.dumps([CHOICE], indent=2))
    (tmp_path / "d.csv").write_text(
        'query,choices,gold\nA man\u2028sits,"[""a"", ""b"", ""c""]",2\n', "utf-8"
    )
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([CHOICE]), tmp_path / "e.parquet")
    (tmp_path / "README.md").write_text("Five tasks.")
    tasks = read_tasks([tmp_path, tmp_path / "c.json"])
    assert [task.name for task in tasks] == ["a.v2", "b", "c", "d", "e"]
    assert {row.question for task in tasks for row in task.rows} == {
        Question(CHOICE["query"], ("a", "b", "c"), 2)
    }


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], " is empty"),
        ([[1]], ", line 1: not a task's row"),
        ([{"text": "a"}], ", line 1: .* fields are: text. .* query, choices, gold"),
        ([CHOICE, HELLASWAG], ", line 2: the row lacks `query`, `choices`, `gold`"),
        ([CHOICE, CHOICE | {"gold": 3}], ", line 2: `gold` must be an index from 0 to 2, but is 3"),
        ([CHOICE | {"gold": True}], ", line 1: `gold` must be an index"),
        ([CHOICE | {"choices": "a"}], ", line 1: `choices` must be a JSON list"),
        ([CHOICE | {"choices": ["a", " "]}], r", line 1: `choices\[1\]` must be non-empty text"),
        ([CHOICE | {"query": "\ud800"}], ", line 1: `query` has an unpaired surrogate"),
        ([{"question": "Q", "answer": []}], ", line 1: `answer` must be non-empty text"),
        ([HELLASWAG | {"endings": ["a", "b"]}], ", line 1: `endings` must have 4 items"),
        ([HELLASWAG | {"label": ""}], ", line 1: .*validation split"),
    ],
)
def test_a_bad_row_is_named_by_file_and_line(write_task, rows, message):
    with pytest.raises(UserError, match=f"task.jsonl{message}"):
        read_tasks([write_task(rows)])


def test_bad_arguments_are_explained(write_task, tmp_path):
    path = write_task([CHOICE])
    with pytest.raises(UserError, match="would both be the task 'task'"):
        read_tasks([path, write_task([CHOICE], "other/task.jsonl")])
    with pytest.raises(UserError, match="no task file"):
        read_tasks([tmp_path / "missing.jsonl"])
    with pytest.raises(UserError, match="lacks `ctx`"):
        read_tasks([], hellaswag=path)
    with pytest.raises(UserError, match="No task has the field 'topic'"):
        read_tasks([path], subset_field="topic")
