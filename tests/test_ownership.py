"""minigpt changes only files that it wrote."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import minigpt
from minigpt import UserError, pipeline, storage
from minigpt.config.files import init
from minigpt.data import Dataset
from minigpt.model.store import load_model, read_facts
from minigpt.run_directory import RunDirectory
from tests.processes import run_on_two_ranks


def write_files(directory, contents):
    for name, text in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture
def reversed_prose(prose, tmp_path):
    (tmp_path / "reversed.txt").write_text(prose.read_text("utf-8")[::-1], "utf-8")
    return tmp_path / "reversed.txt"


@pytest.mark.parametrize("stage", [minigpt.prepare, minigpt.check, minigpt.fit])
def test_unrelated_files_survive_every_stage(prose, small, stage):
    options = small(trackers=["tensorboard"]) | {"overwrite": True}
    names = ["tensorboard/events.out.tfevents.1.host", "checkpoints/.notes", "checkpoints/.tmpbackup"]
    write_files(options["out"], dict.fromkeys([*names, "checkpoints/step-best.safetensors"], "user data"))
    expected = read_files(options["out"])
    for _ in range(2):
        stage(prose, **options)
    assert expected.items() <= read_files(options["out"]).items()
    assert len(list(options["out"].glob("tensorboard/*"))) == 1 + (stage is minigpt.fit)


@pytest.mark.parametrize("config_text", [init(), "format_version: 1\nseed: 5  # user comment\n"])
def test_a_user_config_is_not_rewritten(prose, small, config_text):
    directory = small()["out"]
    write_files(directory, {"config.yaml": config_text})
    expected = read_files(directory)
    with pytest.raises(UserError, match=r"config\.yaml was not written"):
        minigpt.prepare(prose, **small())
    assert read_files(directory) == expected


@pytest.mark.parametrize(
    "name", ["report.html", "metrics.jsonl", "model/model.safetensors", "checkpoints/run.json"]
)
def test_overwrite_keeps_a_user_file_that_has_a_reserved_name(prose, small, name):
    minigpt.prepare(prose, **small())
    write_files(small()["out"], {name: '{"epoch": 1}\n'})
    expected = read_files(small()["out"])
    with pytest.raises(UserError, match="was not written"):
        minigpt.fit(prose, overwrite=True, **small())
    assert read_files(small()["out"]) == expected


def test_report_replaces_only_its_own_page(prose, small):
    minigpt.prepare(prose, **small())
    path = minigpt.write_report(small()["out"])
    assert minigpt.write_report(small()["out"]) == path
    path.write_text("user page")
    with pytest.raises(UserError, match="was not written"):
        minigpt.write_report(small()["out"])
    assert path.read_text() == "user page"


def test_copies_of_checkpoints_are_ignored_and_kept(prose, small, metrics):
    run = RunDirectory(minigpt.fit(prose, **small()).folder)
    copies = [run.checkpoints / f"step-{name}.safetensors" for name in ("best", "000000016", "000000099")]
    expected = run.get_checkpoint_path(8).read_bytes()
    for path in copies:
        path.write_bytes(expected)
    for step_count in (16, 20):
        minigpt.fit(prose, extend=True, **small(max_steps=step_count))
        assert [path.name[5:14] for path in run.list_checkpoints()] == [
            f"{step:09d}" for step in (step_count, step_count - 4)
        ]
    assert metrics(small(), "step") == list(range(1, 21))
    minigpt.fit(prose, overwrite=True, **small())
    assert [path.read_bytes() for path in copies] == [expected] * 3


def test_an_export_in_the_run_directory_does_not_hide_the_model(prose, small, tmp_path):
    directory = minigpt.fit(prose, **small()).folder
    minigpt.export_model(directory, to="hf", out=tmp_path / "export")
    shutil.copytree(tmp_path / "export", directory, dirs_exist_ok=True)
    assert load_model(directory).directory == directory / "model"


@pytest.mark.parametrize("is_inside_run", [False, True])
def test_shared_data_is_never_replaced(prose, small, tmp_path, is_inside_run):
    shared = tmp_path / "owner" / "data" if is_inside_run else tmp_path / "shared"
    owner = small("owner", dir=None if is_inside_run else shared)
    minigpt.prepare(prose, **owner)
    first = minigpt.fit(prose, **small("first", dir=shared))
    expected = read_files(shared)
    owner["settings"] |= {"tokenizer.kind": "bpe", "tokenizer.vocab_size": 300}
    second = minigpt.fit(prose, **owner)
    assert expected.items() <= read_files(shared).items()
    for result in (first, second):
        assert minigpt.fit(out=result.folder).val_loss == result.val_loss
        assert minigpt.evaluate_model(result.folder, precision="fp32").loss == pytest.approx(result.val_loss)
    assert len(list(shared.glob("variant-*"))) == 1


@pytest.mark.parametrize("devices", [1, 2])
def test_a_run_trains_on_the_data_it_prepared(prose, reversed_prose, small, tmp_path, monkeypatch, devices):
    shared, train, fingerprints = tmp_path / "shared", pipeline._train_model, []

    def train_after_concurrent_prepare(job, *arguments):
        fingerprints.append(job.dataset.fingerprint)
        minigpt.prepare(reversed_prose, **small("other", dir=shared))
        return train(job, *arguments)

    monkeypatch.setattr(pipeline, "_train_model", train_after_concurrent_prepare)
    monkeypatch.setattr(pipeline, "launch_ranks", lambda function, _: run_on_two_ranks(function))
    result = minigpt.fit(prose, devices=devices, **small(dir=shared))
    assert [read_facts(result.folder)["data_fingerprint"]] == fingerprints


def test_runs_without_sources_keep_their_own_shared_data(prose, reversed_prose, small, tmp_path):
    shared, fingerprints = tmp_path / "shared", {}
    for path in (prose, reversed_prose):
        summary = minigpt.prepare(texts=[path.read_text("utf-8")], **small(path.stem, dir=shared))
        fingerprints[path.stem] = summary.data["fingerprint"]
    for name, expected in fingerprints.items():
        assert read_facts(minigpt.fit(out=tmp_path / name).folder)["data_fingerprint"] == expected
    with pytest.raises(UserError, match="holds 2 datasets"):
        minigpt.fit(**small("third", dir=shared))


def test_equal_shards_in_a_shared_directory_are_stored_once(prose, small, tmp_path):
    for source in (prose, shutil.copy(prose, tmp_path / "copy.txt")):
        minigpt.prepare(source, **small(dir=tmp_path / "shared"))
    (variant,) = tmp_path.glob("shared/variant-*")
    assert (Dataset.open(variant).directory / "train-00000.npy").samefile(tmp_path / "shared/train-00000.npy")


@pytest.mark.parametrize("data_directory", [None, "new/shared"])
@pytest.mark.parametrize("run_directory", ["a/b/run", "."])
def test_a_failed_prepare_leaves_nothing(small, tmp_path, run_directory, data_directory):
    options = small(run_directory, dir=data_directory and tmp_path / data_directory)
    with pytest.raises(UserError):
        minigpt.prepare(texts=[""], **options)
    assert list(tmp_path.iterdir()) == []


def test_removing_the_lock_file_keeps_holders_exclusive(tmp_path):
    critical_section, results = threading.Lock(), []

    def fail_under_lock(_):
        with pytest.raises(KeyError), storage.hold_lock(tmp_path / "a/b/.lock", lambda: None):
            results.append(critical_section.acquire(blocking=False))
            threading.Event().wait(0.001)
            critical_section.release()
            raise KeyError

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(fail_under_lock, range(200)))
    assert results == [True] * 200


def test_stored_json_of_the_wrong_type_is_a_user_error(prose, small):
    run = RunDirectory(minigpt.fit(prose, **small()).folder)
    metadata_path, row = run.checkpoints / "run.json", {"step": 1, "tokens": 1, "seconds": 1}
    valid_metadata = json.loads(metadata_path.read_text())
    invalid_metadata = [
        {"format_version": 1},
        [],
        valid_metadata | {"config": 5},
        valid_metadata | {"config": {"seed": []}},
    ]
    rows = [5, {}, row | {"step": "1"}, row | {"loss": 1}, row | {"diagnosis": 1}, row | {"val_loss": []}]
    cases = [
        (metadata_path, json.dumps(value))
        for value in [*invalid_metadata, valid_metadata | {"format_version": 1e999}]
    ]
    cases += [(run.metrics, run.metrics.read_text() + json.dumps(value) + "\n") for value in rows]
    cases.append((run.metrics, run.metrics.read_text() + "[" * 100_000 + "\n"))
    for path, text in cases:
        original = path.read_bytes()
        path.write_text(text)
        with pytest.raises(UserError, match=path.name):
            minigpt.fit(prose, **small())
        assert path.read_text() == text
        path.write_bytes(original)
