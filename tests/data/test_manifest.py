import json

import numpy as np
import pytest

from minigpt.data import Dataset
from minigpt.errors import UserError


def edit_manifest(directory, *, remove=(), **changes):
    path = directory / "manifest.json"
    content = json.loads(path.read_bytes()) | changes
    path.write_text(json.dumps({key: value for key, value in content.items() if key not in remove}))


def downgrade_to_version_1(directory):
    leakage = {"passages": 0, "bytes": 0, "removed_from": "val"}
    recipe = json.loads((directory / "manifest.json").read_bytes())["recipe"]
    for key in ("data.test_fraction", "data.test_files", "data.weights"):
        del recipe["settings"][key]
    new_keys = ["checksums", "has_sources", "test_method", "test_leakage"]
    edit_manifest(directory, remove=new_keys, format_version=1, leakage=leakage, recipe=recipe)
    for name in ("sources.jsonl", "splits.npz"):
        (directory / name).unlink()


def get_mtimes(directory):
    return {path: path.stat().st_mtime_ns for path in directory.glob("[!.]*")}


@pytest.mark.parametrize("from_file", [True, False])
def test_version_1_data_is_reused_without_rewriting(prepare, write, words, from_file):
    prompt = words(30)
    texts = [f"{prompt} {words(10)}" for _ in range(50)]
    sources, texts = ([write("a.json", json.dumps(texts))], None) if from_file else ([], texts)
    first = prepare(*sources, texts=texts)
    assert json.loads((first.directory / "manifest.json").read_bytes())["format_version"] == 2
    downgrade_to_version_1(first.directory)
    mtimes = get_mtimes(first.directory)
    second = prepare(*sources, texts=texts, directory=first.directory)
    assert second.read_ids("train") == first.read_ids("train")
    assert second.manifest.checksums == {"train-00000.npy": [], "val-00000.npy": []}
    assert get_mtimes(first.directory) == mtimes


def test_version_1_data_is_checked_for_out_of_range_ids(prepare, words):
    directory = prepare(texts=[words(500)]).directory
    downgrade_to_version_1(directory)
    np.load(directory / "train-00000.npy", mmap_mode="r+")[100] = 60_000
    with pytest.raises(UserError, match="holds the id 60000"):
        Dataset.open(directory)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"remove": ["checksums"]}, "damaged"),
        ({"checksums": {"train-00000.npy": [], "val-00000.npy": []}}, "lacks a checksum"),
        ({"remove": ["format_version"]}, "format_version"),
        ({"format_version": 3}, "Upgrade minigpt"),
    ],
)
def test_an_incomplete_or_newer_manifest_is_rejected(prepare, words, changes, message):
    directory = prepare(texts=[words(500)]).directory
    edit_manifest(directory, **changes)
    with pytest.raises(UserError, match=message):
        Dataset.open(directory)
