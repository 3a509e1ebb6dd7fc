"""Fine-tuning refuses a validation split that the model or an ancestor was trained on."""

import random
import shlex
import shutil
import string

import numpy as np
import pytest

import minigpt
from minigpt import UserError
from minigpt.cli import app
from minigpt.data import Dataset, overlap
from minigpt.train import lineage
from tests.train.planning.test_init_from import finetune

SKETCH = "model/training_ngrams.npz"
SEEN = r"About (9\d|100)% of the validation split"


def generate_text(seed, word_count):
    generator = random.Random(seed)
    return " ".join("".join(generator.choices(string.ascii_lowercase, k=5)) for _ in range(word_count))


@pytest.fixture
def write_text(tmp_path):
    def write_file(seed, word_count):
        path = tmp_path / f"{seed}-{word_count}.txt"
        path.write_text(generate_text(seed, word_count))
        return path

    return write_file


@pytest.mark.parametrize("deleted", ["data", SKETCH])
def test_a_grandchild_is_checked_against_every_ancestor(tmp_path, small, write_text, capsys, deleted):
    parent = minigpt.fit(write_text(0, 8000), **small("parent")).folder
    child = finetune(parent, write_text(1, 8000), tmp_path / "child").folder
    for run in (parent, child):
        (shutil.rmtree if deleted == "data" else type(run).unlink)(run / deleted)
    for seed in (0, 1):
        with pytest.raises(UserError, match=SEEN):
            finetune(child, write_text(seed, 4000), tmp_path / "grandchild")
    assert finetune(child, write_text(2, 4000), tmp_path / "grandchild").steps == 16
    assert "Cannot check" not in capsys.readouterr().err


def test_unknown_training_text_is_reported_to_all_descendants(tmp_path, small, write_text, capsys):
    source = minigpt.fit(write_text(0, 4000), **small("parent")).folder
    shutil.rmtree(source / "data")
    (source / SKETCH).write_bytes(b"damaged")
    for seed in (1, 2):
        source = finetune(source, write_text(seed, 4000), tmp_path / str(seed)).folder
        assert "Cannot check the validation split" in capsys.readouterr().err


def test_a_shared_template_is_not_seen_text(tmp_path, small):
    def generate_records(seeds):
        return [f"{generate_text('prompt', 60)} {generate_text(seed, 12)}" for seed in seeds]

    unfiltered = {"dedup": "none", "leak_words": 0}
    parent = minigpt.fit(texts=generate_records(range(400)), **small("parent", **unfiltered)).folder

    def check_records(seeds):
        minigpt.prepare(texts=generate_records(seeds), **small("child", split_seed=1, **unfiltered))
        lineage.require_unseen_validation(str(parent), Dataset.open(tmp_path / "child/data"), 20)

    check_records(range(1000, 1400))
    with pytest.raises(UserError, match="of the validation split"):
        check_records([*range(200), *range(1000, 1200)])


def test_a_sketch_is_bounded_and_estimates_the_overlap(tmp_path, small, write_text, monkeypatch):
    monkeypatch.setattr(overlap, "MAX_SKETCH_HASHES", 1000)
    monkeypatch.setattr(overlap, "_CHUNK_TOKENS", 5000)
    minigpt.prepare(write_text(0, 20_000), **small("parent"))
    mixed = " ".join([generate_text(1, 12_000), generate_text(0, 4000)])
    minigpt.prepare(texts=[mixed], **small("child", val_fraction=0.5))
    sketch = overlap.build_sketch(Dataset.open(tmp_path / "parent/data"), 121)
    child = Dataset.open(tmp_path / "child/data")
    assert 900 < len(sketch.hashes) <= 1000
    assert overlap.estimate_overlap(sketch, child, 121).fraction == pytest.approx(0.5, abs=0.03)
    assert overlap.estimate_overlap(sketch, child, 30_000).fraction == 0
    ancestors = [overlap.NgramSketch(str(index), 121, 8, np.arange(1000)) for index in range(20)]
    merged = overlap.merge_sketches(ancestors)
    assert len(merged) == 20 and sum(len(each.hashes) for each in merged) <= 4000


def test_the_offered_command_goes_on_with_a_grown_mixture(tmp_path, small, write_text, metrics):
    paths = [write_text(seed, 1500) for seed in range(3)]
    options = small(weights={"0-*": 3, "*": 1}, test_fraction=0.1)
    minigpt.fit(paths, **options)
    assert [list(losses) for losses in metrics(options, "val_loss_by_source")] == [["*", "0-*"]] * 2
    assert "Validation loss by source" in minigpt.write_report(options["out"]).read_text("utf-8")
    test_tokens = Dataset.open(tmp_path / "run/data").manifest.tokens.test
    assert minigpt.evaluate_model(options["out"], split="test").tokens == test_tokens - 1

    expected_losses = metrics(options, "loss")
    max(options["out"].glob("checkpoints/step-*")).unlink()
    minigpt.fit(paths, **options)
    assert metrics(options, "loss") == expected_losses

    with pytest.raises(UserError, match="To go on from its model") as error:
        minigpt.fit([*paths, write_text(3, 4000)], **options)
    arguments = shlex.split(str(error.value).rpartition(": minigpt ")[2])
    app([*arguments, "-s", "train.device=cpu"], standalone_mode=False)
    assert metrics({"out": tmp_path / "run-2"}, "step")[-1] == 12
