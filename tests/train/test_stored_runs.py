"""Runs stored by commit 5ff5a8f give the values that it computed: see fixtures/create_stored_runs.py."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers

import minigpt

FIXTURES = Path(__file__).parents[1] / "fixtures" / "stored_runs"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())
CPU = {"device": "cpu", "precision": "fp32"}
pytestmark = pytest.mark.parametrize("name", ["classic-adamw", "classic-muon", "modern-adamw", "modern-muon"])


@pytest.fixture
def run_directory(name, tmp_path):
    shutil.unpack_archive(FIXTURES / f"{name}.zip", tmp_path / "run")
    return tmp_path / "run"


def test_a_stored_run_scores_and_samples_the_same(name, run_directory):
    expected, model = EXPECTED[name], minigpt.load(run_directory, **CPU)
    assert minigpt.evaluate_model(run_directory, **CPU).loss == pytest.approx(expected["loss"], abs=1e-4)
    assert model.probabilities("the ").tolist() == pytest.approx(expected["probabilities"], abs=1e-5)
    # With a character tokenizer, equal text means equal ids.
    assert model.generate("the ", max_tokens=24, temperature=0) == expected["greedy"]
    assert model.generate("the ", max_tokens=24, seed=1) == expected["seeded"]


def test_a_stored_run_exports_the_same_probabilities(name, run_directory, tmp_path):
    minigpt.export_model(run_directory, to="hf", out=tmp_path / "export")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export")
    input_ids = torch.tensor([minigpt.load(run_directory, **CPU).tokenizer.encode("the ")])
    probabilities = model(input_ids).logits[0, -1].softmax(0).tolist()
    assert probabilities == pytest.approx(EXPECTED[name]["probabilities"], abs=1e-5)


def test_a_stored_run_resumes_with_the_same_metrics(name, run_directory, metrics):
    stored_rows = metrics({"out": run_directory})
    minigpt.fit(FIXTURES / "text.txt", out=run_directory, extend=True, settings={"train.max_steps": 66})
    rows = metrics({"out": run_directory})
    assert rows[:60] == stored_rows
    for column, expected in EXPECTED[name]["resumed"].items():
        actual = [row[column] for row in rows[60:] if column in row]
        assert actual == pytest.approx(expected, rel=2e-4), column
