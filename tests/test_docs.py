import math
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from minigpt.cli import app
from tests.chat_models import save_chat_model, write_preferences

ROOT = Path(__file__).parents[1]


def extract_code_blocks(page, language):
    """A page's examples, with a minimal time budget."""
    code_blocks = re.findall(
        rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.DOTALL
    )
    assert code_blocks
    return re.sub(r"(minutes[ =])\d+", r"\g<1>0.005", "".join(code_blocks))


@pytest.fixture
def books(prose, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("minigpt.data.build.summary._GPT2_TIMEOUT_SECONDS", 0)
    Path("books").mkdir()
    shutil.copy(prose, "books")


def test_the_tutorial(books):
    Path("support.csv").write_text(
        "question,answer\n" + "".join(f"Is it {n}?,It is {n}.\n" for n in range(20))
    )
    for line in extract_code_blocks("tutorial.md", "sh").splitlines():
        result = CliRunner().invoke(app, shlex.split(line)[1:], catch_exceptions=False)
        assert result.exit_code == 0, (line, result.output)
    assert Path("books.gguf").exists() and Path("comparison.html").exists()


def test_the_python_examples(books):
    names = {}
    exec(extract_code_blocks("python.md", "python") + extract_code_blocks("sampling.md", "python"), names)
    assert names["loss"] < math.log(names["config"].vocab_size)


def test_the_custom_model_examples(books):
    names = {}
    exec(extract_code_blocks("custom-models.md", "python").replace("seeds=2", "seeds=1"), names)
    assert [group.settings["model_factory"] for group in names["sweep"].groups] == [None, "MyGPT"]
    assert "MyGPT" in Path("runs/mine/report.html").read_text("utf-8")


def test_the_reference_is_current():
    for name, page in runpy.run_path(str(ROOT / "scripts" / "reference.py"))["PAGES"].items():
        assert (ROOT / "docs" / name).read_text("utf-8") == page(), "run: python scripts/reference.py"


def test_links_resolve():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], page


@pytest.mark.slow
def test_the_post_training_commands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_chat_model(tmp_path / "runs/support")
    write_preferences(tmp_path / "pairs.jsonl")
    Path("sums.jsonl").write_text("".join(f'{{"question": "{n}+1", "answer": {n + 1}}}\n' for n in range(9)))
    for line in filter(None, extract_code_blocks("post-training.md", "sh").splitlines()):
        result = CliRunner().invoke(app, shlex.split(line)[1:], catch_exceptions=False)
        assert result.exit_code == 0, (line, result.output)
    assert Path("runs/ppo/report.html").exists()


@pytest.mark.slow
def test_the_sweep_examples(books):
    save_chat_model(Path("runs/books"))
    Path("support.csv").write_text("question,answer\n" + "".join(f"Is it {n}?,Yes.\n" for n in range(9)))
    for line in extract_code_blocks("sweeps.md", "sh").splitlines():
        result = CliRunner().invoke(app, shlex.split(line)[1:], catch_exceptions=False)
        assert result.exit_code == 0, (line, result.output)
    exec(extract_code_blocks("sweeps.md", "python"), names := {})
    assert [group.finished for group in names["result"].groups] == [3, 3]
