import json
import math
import random
import shutil
import socket
import subprocess
import sys

import pytest
from typer.testing import CliRunner

import minigpt
from minigpt import UserError, hub
from minigpt.cli import app
from minigpt.model.store import read_facts
from minigpt.run_directory import RunDirectory
from minigpt.tokenizer import train_bpe
from minigpt.tokenizer.pretrained import GPT2


def test_a_finished_run_shows_its_metrics(run, report):
    page, rows, facts = report(run), RunDirectory(run).read_metrics(), read_facts(run)
    assert (run / "report.html").is_file()
    assert " ".join(page.sections) == "learning samples predictions attention tokens data parameters settings"
    assert "Finished" in page.text
    assert f"{facts['val_bits_per_byte']:.3f}" in page.text
    assert f"best: step {facts['step']}" in page.text
    assert f"ln V = {math.log(280):.2f}" in page.text
    assert f"has {sum(p.numel() for p in minigpt.load(run).model.parameters()):,} of them" in page.text
    assert "copy.txt: exact duplicate (0.txt)" in page.text
    for label, column in {"each batch": "loss", "validation text": "val_loss", "learning rate": "lr"}.items():
        expected = {row["step"]: row[column] for row in rows if column in row}
        assert dict(page.get_line_points(label)[0]) == pytest.approx(expected, rel=1e-4)


def test_no_directory_of_the_machine_is_named(run, trained):
    html = minigpt.write_report(run).read_text(encoding="utf-8")
    assert trained.parent.name not in html and run.parent.name not in html


def test_a_run_in_training_is_read_without_its_lock(run, report, edit_metrics):
    edit_metrics(run, lambda rows: rows[:6])
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "lo')
    with RunDirectory(run).hold_lock():
        assert "At step 6 of 12" in report(run).text


def test_before_the_first_evaluation(run, report, edit_metrics):
    edit_metrics(run, lambda rows: rows[:1])
    shutil.rmtree(run / "model")
    page = report(run)
    assert page.sections == ["learning", "tokens", "data", "parameters", "settings"]
    assert "first evaluation, at step 4" in page.text
    with pytest.raises(UserError, match="no model yet"):
        report(run, prompt="Hello")


def test_a_run_that_is_only_prepared(prose, tmp_path, report):
    minigpt.prepare(prose, out=tmp_path / "run", settings={"tokenizer.kind": "char"})
    page = report(tmp_path / "run")
    assert "Not trained yet" in page.text
    assert page.sections == ["learning", "tokens", "data", "settings"]  # auto has not chosen a shape


def test_a_diverged_run(prose, small, report):
    options = small(lr=1e12, grad_clip=0, max_steps=40, eval_interval=40)
    with pytest.raises(UserError, match="diverged"):
        minigpt.fit(prose, **options)
    page = report(options["out"])
    assert "Diverged at step" in page.text and "Lower train.lr" in page.text


def test_a_fine_tuned_run_starts_with_an_evaluation(run, report, edit_metrics):
    first = {"step": 0, "tokens": 0, "seconds": 0.0, "train_loss": 6, "val_loss": 6, "val_bits_per_byte": 7}
    edit_metrics(run, lambda rows: [first, *rows])
    assert [step for step, _ in report(run).get_line_points("validation text")[0]] == [0, 4, 8, 12]


@pytest.mark.parametrize("data_state", ["deleted", "replaced"])
def test_without_its_data_the_model_reads_its_own_sample(run, report, prose, tmp_path, data_state):
    shutil.rmtree(run / "data")
    shutil.rmtree(run / "checkpoints")
    if data_state == "replaced":
        minigpt.prepare(prose, out=tmp_path / "other", settings={"tokenizer.kind": "char"})
        shutil.copytree(tmp_path / "other" / "data", run / "data")
    page = report(run)
    assert "is missing, damaged, or holds other data" in page.text
    assert "reads its own last sample" in page.text


@pytest.mark.parametrize(("prompt", "words"), [("a", "reads your prompt"), ("q" * 500, "first 160 tokens")])
def test_prompts_of_any_length(run, report, prompt, words):
    assert words in report(run, prompt=prompt).text


def test_gpt2_is_shown_only_if_cached(run, report, monkeypatch, tmp_path):
    attempts = []
    monkeypatch.setattr(socket, "getaddrinfo", lambda *address, **_: attempts.append(address))
    assert "GPT-2" not in report(run).text
    train_bpe([b"abab"], 257).save(tmp_path / "bytes.json")
    others = hub.find_cached_file
    monkeypatch.setattr(
        hub, "find_cached_file", lambda n, f: tmp_path / "bytes.json" if n == GPT2 else others(n, f)
    )
    assert "GPT-29 tokens" in report(run, prompt="春天的").text
    assert not attempts


def test_100000_steps_stay_small_and_keep_a_spike(run, report, edit_metrics):
    rng = random.Random(0)

    def generate_rows(rows):
        for step in range(1, 100_001):
            row = rows[-1] if step % 20 == 0 else rows[1]
            noise = {key: 3 + rng.random() for key in row.keys() - {"sample", "diagnosis"}}
            yield row | noise | {"step": step} | ({"loss": 7.5} if step == 54_321 else {})

    edit_metrics(run, generate_rows)
    page = report(run)
    assert (run / "report.html").stat().st_size < 1_000_000
    assert [54_321, 7.5] in page.get_line_points("each batch")[0]
    assert "Step 20 " in page.text and "Step 100,000 " in page.text


def test_a_comparison(run, prose, small, report, tmp_path, monkeypatch):
    options = small("other/run")
    other = minigpt.fit(prose, **options)
    monkeypatch.chdir(tmp_path)
    page = report(run, other.folder, run, prompt="the")
    assert (tmp_path / "comparison.html").is_file()
    assert "2 runs compared" in page.text and "validated on different texts" in page.text
    assert "tokenizer.kindbpechar" in page.text and "model.n_layer" not in page.text
    last = RunDirectory(other.folder).read_metrics()[-1]
    by_time, by_tokens = page.get_line_points("other/run")
    assert by_time[-1] == pytest.approx([last["seconds"], last["val_bits_per_byte"]], abs=1e-3)
    assert by_tokens[-1][0] == 12 * 8 * 16
    assert sum("pieces" in each for each in page.data) == 2


def test_runs_on_one_text_are_ranked_whatever_their_tokenizers(prose, small, report, tmp_path):
    results = [minigpt.fit(prose, **small(kind, kind=kind, vocab_size=300)) for kind in ("char", "bpe")]
    best_result = min(results, key=lambda result: result.val_bits_per_byte)
    page = report(*(result.folder for result in results), out=tmp_path / "both.html")
    assert f"{best_result.folder.name} is lowest, at {best_result.val_bits_per_byte:.3f}" in page.text


def test_invalid_arguments_raise_user_errors(run, report):
    for runs, options, words in [
        ([], {}, "Name a run directory"),
        ([run / "typo"], {}, "There is no directory"),
        ([run / "model"], {}, "not a run directory"),
        ([run], {"prompt": " "}, "prompt is empty"),
        ([run], {"prompt": "a\udcff"}, "not valid Unicode"),
        ([run], {"out": run / "config.yaml"}, "not a name for an HTML file"),
        ([run], {"out": run / "config.yaml" / "a.html"}, "Cannot write"),
    ]:
        with pytest.raises(UserError, match=words):
            report(*runs, **options)
    (run / "metrics.jsonl").write_text('{"epoch": 1}\n')
    with pytest.raises(UserError, match="did not write"):
        report(run)


def test_the_command(run, tmp_path):
    out = tmp_path / "new" / "page.html"
    result = CliRunner().invoke(app, ["report", str(run), "-o", str(out), "--prompt", "Hi", "--json"])
    assert json.loads(result.stdout) == {"path": str(out), "bytes": out.stat().st_size}
    assert not (run / "report.html").exists()


def test_heavy_imports_are_lazy():
    code = (
        "import sys, minigpt.cli; assert not {'jinja2', 'numpy'} & set(sys.modules);"
        "import minigpt.report; assert 'torch' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
