"""Reading and running the code of docs/course/. Each `python` block has a `text` block of its output."""

import io
import re
import tempfile
from contextlib import chdir, redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

COURSE_DIRECTORY = Path(__file__).resolve().parents[2] / "docs" / "course"
CHAPTERS = sorted(COURSE_DIRECTORY.glob("[0-9]*.md"))
CELL_PATTERN = re.compile(r"```python\n(?P<code>.*?)```\n```text\n(?P<output>.*?)```", re.DOTALL)


class Cell(NamedTuple):
    code: str
    output: str


def read_cells(chapter: Path) -> tuple[list[Cell], Cell]:
    """The worked example's cells, which share their variables, and the experiment, which stands alone."""
    *example, experiment = map(Cell._make, CELL_PATTERN.findall(chapter.read_text("utf-8")))
    return example, experiment


def run_code(code: str, variables: dict[str, Any]) -> str:
    """Run `code` in an empty directory, and return what it prints."""
    with (
        tempfile.TemporaryDirectory() as directory,
        chdir(directory),
        redirect_stdout(io.StringIO()) as output,
    ):
        exec(code, variables)
    return output.getvalue()


def run_example(chapter: Path) -> tuple[list[str], dict[str, Any]]:
    """Each cell's output, and the variables after the last."""
    variables: dict[str, Any] = {}
    return [run_code(cell.code, variables) for cell in read_cells(chapter)[0]], variables
