import numpy as np
import pytest

from minigpt.errors import UserError
from minigpt.tokenizer import train_char

IDS = np.arange(1000) % 300


@pytest.fixture
def vocabulary(tmp_path):
    def build_settings(size=300):
        characters = map(chr, range(0x20000, 0x20000 + size))
        train_char(characters, end_of_text=False).save(tmp_path / "vocabulary.json")
        return {"kind": "file", "path": str(tmp_path / "vocabulary.json")}

    return build_settings


def test_nanogpts_directory_is_taken_as_it_is(prepare, write, vocabulary):
    write("nano/train.bin", IDS.astype("<u2").tobytes())
    write("nano/val.bin", IDS[:70].astype("<u2").tobytes())
    result = prepare(write("nano/prepare.py", "import os").parent, tokenizer=vocabulary())
    assert (result.read_ids("train"), result.read_ids("val")) == (IDS.tolist(), IDS[:70].tolist())


def test_the_header_of_an_llm_c_shard_is_not_tokens(prepare, write, vocabulary):
    header = np.array([20240520, 1, len(IDS)] + [0] * 253, dtype="<i4")
    result = prepare(write("a.bin", header.tobytes() + IDS.astype("<u2").tobytes()), tokenizer=vocabulary())
    assert (result.read_ids("train"), result.read_ids("val")) == (IDS[:900].tolist(), IDS[900:].tolist())


@pytest.mark.parametrize(("size", "dtype"), [(65_536, np.uint16), (65_537, np.uint32)])
def test_the_largest_id_is_stored(prepare, tmp_path, vocabulary, size, dtype):
    np.save(tmp_path / "ids.npy", size - 1 - IDS)
    from_ids = prepare(tmp_path / "ids.npy", tokenizer=vocabulary(size))
    from_text = prepare(texts=[chr(0x20000 + size - 1) * 10], tokenizer=vocabulary(size))
    for result in (from_ids, from_text):
        shard = np.load(result.directory / "train-00000.npy")
        assert (shard.dtype, shard[0]) == (dtype, size - 1)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.bin", (IDS + 1).astype("<u2").tobytes(), "ids from 1 to 300, but the tokenizer has 300"),
        ("a.bin", IDS.astype("<u4").tobytes(), "wider ids"),
        ("a.bin", b"abc", "not a whole number"),
        ("a.npy", b"abc", "not an array of token ids"),
    ],
    ids=["range", "width", "length", "array"],
)
def test_bad_token_files_are_refused(prepare, write, vocabulary, name, content, message):
    with pytest.raises(UserError, match=message):
        prepare(write(name, content), tokenizer=vocabulary())


def test_token_files_need_their_tokenizer(prepare, write):
    with pytest.raises(UserError, match="the tokenizer that made them"):
        prepare(write("train.bin", IDS.astype("<u2").tobytes()))
