"""The chapters of docs/course/ print what they show, and their pictures and links match the source."""

import importlib
import re
import sys
from pathlib import Path
from pydoc_data import topics

import pytest

sys.path.append(str(Path(__file__).parents[1] / "scripts" / "course"))
chapters, pictures = map(importlib.import_module, ("chapters", "pictures"))

REMEDY = "run: python scripts/course/update.py, and reread the chapter"
DECIMAL = re.compile(r"\d+\.\d+")
REDUCED_SIZES = {"STEPS": 2, "SEEDS": 2, "TEST_COUNT": 2}
each_chapter = pytest.mark.parametrize("chapter", chapters.CHAPTERS, ids=lambda path: path.stem)


@each_chapter
def test_the_example_gives_the_shown_output_and_pictures(chapter):
    outputs, variables = chapters.run_example(chapter)
    assert outputs == [cell.output for cell in chapters.read_cells(chapter)[0]], REMEDY
    drawn = pictures.draw_pictures(chapter, variables)
    assert drawn and drawn == {name: (chapter.parent / name).read_text("utf-8") for name in drawn}, REMEDY


@each_chapter
def test_the_prose_has_no_unchecked_code_or_decimal(chapter):
    text = chapter.read_text("utf-8")
    prose, cells = (
        chapters.CELL_PATTERN.sub("", text),
        "".join(map("".join, chapters.CELL_PATTERN.findall(text))),
    )
    assert "```" not in prose
    assert set(DECIMAL.findall(re.sub("`.*?`", "", prose))) <= set(DECIMAL.findall(cells))


def test_a_link_to_a_function_names_its_file():
    for page in chapters.COURSE_DIRECTORY.glob("*.md"):
        for name, path in re.findall(r"\[`(\w+)`\]\((\S+?\.py)\)", page.read_text("utf-8")):
            assert re.search(rf"(def|class) {name}\b", (page.parent / path).read_text("utf-8")), (page, name)


@each_chapter
def test_the_experiment_runs_at_a_reduced_size(chapter, monkeypatch):
    monkeypatch.setattr(topics, "topics", {name: page[:500] for name, page in topics.topics.items()})
    monkeypatch.setattr("minigpt.data.build.summary._GPT2_TIMEOUT_SECONDS", 0)
    code, expected = chapters.read_cells(chapter)[1]
    for name, value in REDUCED_SIZES.items():
        code = re.sub(rf"(?m)^{name} = \d+$", f"{name} = {value}", code)
    assert DECIMAL.sub("#", chapters.run_code(code, {})) == DECIMAL.sub("#", expected)


@pytest.mark.slow
@each_chapter
def test_the_experiment_gives_the_shown_figures(chapter):
    code, output = chapters.read_cells(chapter)[1]
    actual, expected = (
        [*map(float, DECIMAL.findall(text))] for text in (chapters.run_code(code, {}), output)
    )
    assert actual == pytest.approx(expected, rel=0.15, abs=0.1), REMEDY
