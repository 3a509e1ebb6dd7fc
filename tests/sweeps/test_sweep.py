import json
import shutil
import statistics

import pytest
from typer.testing import CliRunner

import minigpt
from minigpt import Interrupted, UserError
from minigpt.cli import app
from minigpt.report.sweeps.table import format_sweep
from minigpt.sweeps import runs
from minigpt.train.evaluator import Evaluator
from tests.chat_models import build_finetune_options, save_chat_model, write_preferences
from tests.processes import start_cli, wait_for_exit

SETTINGS = {
    **{"auto": False, "tokenizer.kind": "char", "data.val_fraction": 0.02},
    **{"model.n_layer": 1, "model.n_head": 2, "model.n_embd": 16, "model.block_size": 16},
    **{"train.max_steps": 6, "train.batch_size": 4, "train.warmup_steps": 1, "train.eval_interval": 6},
    **{
        "train.checkpoint_interval": 2,
        "train.eval_tokens": 64,
        "train.device": "cpu",
        "train.precision": "fp32",
    },
}
VARY = {"train.lr": [1e-4, 3e-2]}


@pytest.fixture(scope="module")
def finished(prose, tmp_path_factory):
    return minigpt.sweep(prose, vary=VARY, out=tmp_path_factory.mktemp("sweep") / "out", settings=SETTINGS)


@pytest.fixture
def out(finished, tmp_path):
    """A copy of the finished sweep."""
    return shutil.copytree(finished.path, tmp_path / "out")


@pytest.fixture
def resume(prose, out):
    return lambda **changes: minigpt.sweep(
        **{"sources": prose, "vary": VARY, "out": out, "settings": SETTINGS} | changes
    )


def read_modification_times(directory):
    return {path: path.stat().st_mtime_ns for path in directory.glob("*/seed-*/metrics.jsonl")}


def list_scores(result):
    return [[run.val_bits_per_byte for run in group.results] for group in result.groups]


def test_a_run_equals_the_same_run_alone(finished, prose, tmp_path):
    alone = minigpt.fit(prose, out=tmp_path, settings=SETTINGS | {"train.lr": 3e-2, "seed": 1338})
    assert list_scores(finished)[1][1] == alone.val_bits_per_byte


def test_the_figures_and_the_paired_test(finished):
    for group, scores in zip(finished.groups, list_scores(finished), strict=True):
        assert len(set(scores)) == 3 and all((path / "report.html").is_file() for path in group.runs)
        assert group.mean_bits_per_byte == statistics.mean(scores)
        assert group.std_bits_per_byte == statistics.stdev(scores)
    difference = finished.groups[1].difference
    assert (difference.verdict, difference.paired, finished.best) == ("better", True, "lr=0.03")
    assert "lr=0.03 is better than lr=0.0001 by more than seed noise" in format_sweep(finished)
    assert len(list(finished.path.rglob("manifest.json"))) == 1


@pytest.mark.slow
def test_sigkill_repeats_no_finished_run_and_changes_no_score(finished, prose, tmp_path, command, wait_until):
    out = tmp_path / "out"
    line = command(
        "sweep", prose, {"out": out, "settings": SETTINGS}, "--vary=train.lr=1e-4,3e-2", "--seeds=2"
    )
    process = start_cli(line, tmp_path / "log")
    wait_until((out / "lr=0.0001/seed-1338/metrics.jsonl").exists)
    process.kill()
    wait_for_exit(process)
    times = {path: time for path, time in read_modification_times(out).items() if "1337" in path.parent.name}
    result = CliRunner().invoke(app, [*line[3:], "--json"], catch_exceptions=False)
    assert len(times) == 2 and times.items() <= read_modification_times(out).items()
    groups = json.loads(result.stdout)["groups"]
    assert [group["mean_bits_per_byte"] for group in groups] == [
        statistics.mean(scores[:2]) for scores in list_scores(finished)
    ]
    assert groups[1]["difference"]["verdict"] == "too_few_seeds"


def test_a_run_that_stops_before_its_final_evaluation_is_resumed(finished, out, resume, monkeypatch):
    def interrupt_evaluation(*arguments):
        raise Interrupted("Stopped.", 2)

    shutil.rmtree(out / "lr=0.03/seed-1339")
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(Evaluator, "finalize_best_model", interrupt_evaluation)
        resume()
    partial = minigpt.compare_runs(out)
    assert partial.groups[1].finished == 2 and "too few seeds to tell" in format_sweep(partial)
    assert "5 of 6 runs done" in minigpt.write_report(out).read_text("utf-8")
    assert list_scores(resume()) == list_scores(finished)


def test_a_diverged_baseline_is_survived_and_not_repeated(out, resume):
    times = read_modification_times(out)
    result = resume(vary={"train.lr": [1e25, 3e-2]}, seeds=1)
    assert [(group.diverged, group.finished) for group in result.groups] == [(1, 0), (0, 1)]
    assert result.baseline == "lr=0.03" and result.groups[0].mean is None and not result.errors
    assert times.items() < (times := read_modification_times(out)).items()
    resume(vary={"train.lr": [1e-4, 1e25]}, seeds=1)
    assert read_modification_times(out) == times


def test_a_failed_run_is_reported_and_retried(out, resume, monkeypatch):
    def raise_memory_error(*arguments, **keywords):
        raise UserError("Out of memory.")

    shutil.rmtree(out / "lr=0.03/seed-1337")
    with monkeypatch.context() as patch:
        patch.setattr(runs, "run_training", raise_memory_error)
        assert resume().errors == {"lr=0.03/seed-1337": "Out of memory."}
        with pytest.raises(UserError, match=r"Every run failed\. Out of memory"):
            resume(vary={"train.lr": [3e-2]}, seeds=1)
    assert resume().groups[1].finished == 3


def test_changes_are_refused_and_nothing_is_lost(prose, out, resume, tmp_path):
    times, index = read_modification_times(out), (out / "sweep.json").read_bytes()
    (other_text := tmp_path / "other.txt").write_text(prose.read_text("utf-8")[:30_000], "utf-8")
    for changes, message in [
        ({"settings": SETTINGS | {"model.n_layer": 2}}, "model.n_layer: 1 -> 2"),
        ({"settings": SETTINGS | {"model.n_layer": 2}, "vary": {"train.lr": [0.5]}}, "model.n_layer: 1 -> 2"),
        ({"vary": {"train.grad_clip": [1, 2]}}, "varies train.lr"),
        ({"sources": other_text}, "on other data"),
        ({"vary": {"train.lr": [1e-3, -1]}, "overwrite": True}, "train.lr: should be greater than 0"),
        ({"vary": {"train.rl": [1, 2]}}, "did you mean train.lr"),
        ({"sources": tmp_path / "missing.txt", "overwrite": True}, "missing.txt"),
        ({"equal_time": True}, "needs the length in --minutes"),
        ({"vary": {"finetune.method": ["sft", "dpo"]}}, "no metric in common"),
        ({"out": out / "lr=0.03/seed-1337"}, "holds a run"),
    ]:
        with pytest.raises(UserError, match=message):
            resume(**changes)
    assert (read_modification_times(out), (out / "sweep.json").read_bytes()) == (times, index)


def test_an_extended_run_is_refused(prose, out, resume):
    minigpt.fit(prose, out=out / "lr=0.03/seed-1338", settings={"train.max_steps": 7}, extend=True)
    with pytest.raises(UserError, match=r"seed-1338 holds a run with other settings:\s+train\.max_steps"):
        resume()


def test_overwrite_removes_only_what_the_sweep_wrote(out, resume):
    (notes := out / "lr=0.03/seed-1339/notes.txt").write_text("mine")
    result = resume(vary={}, seeds=1, overwrite=True)
    assert list(read_modification_times(out)) == [result.groups[0].runs[0] / "metrics.jsonl"]
    assert list(notes.parent.iterdir()) == [notes] and not (out / "lr=0.0001").exists()


def test_groups_with_different_validation_text_are_not_ranked(prose, tmp_path):
    settings = {key: value for key, value in SETTINGS.items() if key != "data.val_fraction"}
    result = minigpt.sweep(
        prose, vary={"data.val_fraction": [0.01, 0.02]}, seeds=1, out=tmp_path, settings=settings
    )
    assert result.groups[1].difference.verdict == "not_comparable" and result.best is None


def test_preference_and_policy_runs_are_compared_by_their_own_metrics(tmp_path):
    def run_sweep(name, vary, **keywords):
        options = build_finetune_options(tmp_path / name, max_steps=2, batch_size=2)
        return minigpt.sweep(rows, model=model, vary=vary, seeds=1, **options, **keywords)

    def score_length(completions):
        return [-1.0 - len(text) for text in completions]

    model, rows = save_chat_model(tmp_path / "base"), write_preferences(tmp_path / "rows.jsonl", 24)
    pairs = run_sweep("pairs", {"finetune.method": ["dpo", "reward"]})
    vary = {"finetune.method": ["grpo", "ppo"], "finetune.max_new_tokens": [3]}
    policies = run_sweep("policies", vary, reward=score_length)
    for result, metric in ((pairs, "val_accuracy"), (policies, "val_reward")):
        assert (result.metric, result.groups[0].mean_bits_per_byte) == (metric, None)
        comparison = minigpt.compare_runs([group.runs[0] for group in result.groups])
        scores = {run.name: getattr(run, metric) for run in comparison.runs}
        assert list(scores.values()) == [group.mean for group in result.groups]
        assert scores[comparison.ranking[0]] == max(scores.values())
    paths = [str(group.runs[0]) for group in (*pairs.groups, *policies.groups)]
    page = tmp_path / "comparison.html"
    figures = json.loads(CliRunner().invoke(app, ["report", *paths, "-o", str(page), "--json"]).stdout)
    assert (figures["metric"], figures["ranking"]) == (None, [])
    assert figures["differences"]["finetune.method"] == ["dpo", "reward", "grpo", "ppo"]
    for text in ("no metric in common", "Accuracy by tokens seen", "Reward by training time"):
        assert text in page.read_text("utf-8")


def test_the_page_fits_a_phone_and_links_to_each_run(finished, browser):
    with browser.new_page(viewport={"width": 360, "height": 740}) as page:
        page.goto(finished.report.as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        assert page.locator(".strips .dot").count() == page.locator("#runs a").count() == 6
        page.locator("#runs a").last.click()
        assert page.title() == "seed-1339 · minigpt"


@pytest.mark.slow
def test_two_workers_give_the_scores_of_one(finished, prose, tmp_path):
    result = minigpt.sweep(prose, vary=VARY, out=tmp_path, settings=SETTINGS, devices=2)
    assert list_scores(result) == list_scores(finished)
    assert "validation" in (result.groups[0].runs[0] / "train.log").read_text("utf-8")
