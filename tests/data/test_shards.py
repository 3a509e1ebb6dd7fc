import numpy as np
import pytest

from minigpt.data import Dataset, dataset, shards
from minigpt.errors import UserError


def overwrite_tokens(directory, start, value):
    tokens = np.load(directory / "train-00000.npy", mmap_mode="r+")
    tokens[start : start + 20] = value
    tokens.flush()


def test_a_zeroed_block_is_refused_and_then_rebuilt(prepare, write, words):
    path = write("a.txt", words(500))
    first = prepare(path)
    expected = first.read_split_text("train")
    overwrite_tokens(first.directory, 100, 0)
    with pytest.raises(UserError, match=r"train-00000\.npy is damaged.*checksum"):
        Dataset.open(first.directory)
    assert prepare(path, directory=first.directory).read_split_text("train") == expected


def test_a_large_shard_is_verified_block_by_block_as_it_is_read(prepare, words, monkeypatch):
    monkeypatch.setattr(shards, "CHECKSUM_TOKENS", 500)
    monkeypatch.setattr(dataset, "_VERIFY_ON_OPEN_TOKENS", 0)
    directory = prepare(texts=[words(500)]).directory
    overwrite_tokens(directory, 1200, 0)
    stream = Dataset.open(directory).split("train")
    assert len(stream.read(0, 1000)) == 1000
    with pytest.raises(UserError, match="block at token 1,000"):
        stream.read(990, 1010)
