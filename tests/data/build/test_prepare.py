import json
import os
import subprocess
import sys
import tarfile
import tracemalloc
from itertools import count
from pathlib import Path

import pytest

from minigpt import hub
from minigpt.config import DataConfig, TokenizerConfig
from minigpt.data import Dataset, find_prepared_dataset, summarize_dataset
from minigpt.data.build import corpus, spool
from minigpt.data.filters import clean
from minigpt.data.ingest import decode
from minigpt.errors import UserError
from minigpt.tokenizer import parallel

PNG = b"\x89PNG\r\n\x1a\n" + bytes(range(256))
BPE = {"kind": "bpe", "vocab_size": 400}


def get_mtimes(directory):
    return {path: path.stat().st_mtime_ns for path in [directory, *directory.rglob("*")]}


def test_a_directory_is_read_without_its_binary_hidden_and_excluded_files(prepare, write, words):
    for name in ("a.txt", "deep/b.py", "README", ".git/config", ".env", "notes.log"):
        write(f"text/{name}", words(100))
    result = prepare(write("text/logo.png", PNG).parent, exclude=["*.log"])
    skipped = {reason: len(names) for reason, names in result.manifest.files.skipped.items()}
    assert (result.manifest.documents.kept, skipped) == (3, {"hidden": 2, "excluded": 1, "binary": 1})
    assert "1 binary" in summarize_dataset(result.dataset).text


@pytest.mark.parametrize("source", ["text", "text/**/*"])
def test_output_is_never_read_as_input(prepare, write, words, tmp_path, source):
    write("text/a.txt", words(100))
    first = prepare(tmp_path / source, directory=tmp_path / "text/one")
    second = prepare(tmp_path / source, directory=tmp_path / "text/two")
    assert second.manifest.fingerprint == first.manifest.fingerprint


@pytest.mark.parametrize(
    ("source", "message"),
    [("typo", "no file or directory"), ("*.md", "No file matches"), ("empty", "no files")],
)
def test_a_source_without_files_is_refused(prepare, tmp_path, source, message):
    (tmp_path / "empty").mkdir()
    with pytest.raises(UserError, match=message):
        prepare(tmp_path / source)


def test_the_end_of_text_string_in_a_document_stays_text(prepare, words):
    result = prepare(texts=[f"{words(30)}<|endoftext|>{words(30)}" for _ in range(10)], tokenizer=BPE)
    assert result.read_ids("train").count(result.dataset.tokenizer.eot_id) == 8


def test_the_real_size_of_a_vocabulary_is_reported(prepare):
    summary = summarize_dataset(prepare(texts=["abcdefghij"], tokenizer={"kind": "bpe"}).dataset)
    assert summary.data["vocab_size"] == 256 + 8 + 1
    assert "265 ids (8,192 were asked for" in summary.text


def test_splitting_a_long_text_into_blocks_changes_no_token(prepare, prose, monkeypatch):
    monkeypatch.setattr(spool, "BLOCK_BYTES", 100)
    result = prepare(prose, tokenizer=BPE, leak_words=0)
    assert result.read_ids("train") == result.dataset.tokenizer.encode(result.read_split_text("train"))


def test_shards_are_the_same_in_any_order_locale_and_worker_count(
    prepare, write, words, tmp_path, monkeypatch
):
    paths = [write(f"text/{name}.txt", f"{words(400)} é") for name in ("a", "B", "c", "_d", "e10", "e2")]
    with tarfile.open(tmp_path / "text.tar", "w") as archive:
        for path in reversed(paths):
            archive.add(path, path.name)
    expected = prepare(tmp_path / "text", tokenizer=BPE).manifest.fingerprint
    assert prepare(*reversed(paths), tokenizer=BPE).manifest.fingerprint == expected
    assert prepare(tmp_path / "text.tar", tokenizer=BPE).manifest.fingerprint == expected

    script = (
        "import sys; from minigpt.cli import main\ntry: main()\nfinally: assert 'torch' not in sys.modules"
    )
    line = ["prepare", tmp_path / "text", "-o", tmp_path / "run", "-s", "tokenizer.vocab_size=400", "--json"]
    ascii_locale = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    stdout = subprocess.check_output([sys.executable, "-c", script, *line], env=ascii_locale)
    assert json.loads(stdout)["fingerprint"] == expected

    monkeypatch.setattr(spool, "BLOCK_BYTES", 1000)
    for workers in (1, 2):  # a quality rule enables worker processes
        monkeypatch.setattr(parallel, "get_worker_count", lambda workers=workers: workers)
        assert prepare(*paths, tokenizer=BPE, quality=["length"]).manifest.fingerprint == expected


@pytest.mark.parametrize("separator", [None, "\n"])
def test_the_text_is_never_held_in_memory(prepare, write, words, monkeypatch, separator):
    monkeypatch.setattr(decode, "SAMPLE_BYTES", 2**16)
    monkeypatch.setattr(clean, "PART_CHARS", 2**18)
    monkeypatch.setattr(parallel, "get_worker_count", lambda: 1)
    line = words(2000)

    def measure_peak_memory(lines):
        path = write("a.txt", "".join(f"{number} {line}\n" for number in range(lines)))
        tracemalloc.start()
        prepare(path, separator=separator, dedup="exact", leak_words=0)
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak_bytes

    assert measure_peak_memory(1500) - measure_peak_memory(300) < 0.1 * 1200 * len(line)


def test_too_many_documents_are_refused(prepare, monkeypatch):
    monkeypatch.setattr(corpus, "MAX_DOCUMENTS", 1000)
    with pytest.raises(UserError, match="over 1,000 documents"):
        prepare(texts=map(str, count()))


def test_unchanged_data_is_found_and_reused_without_writing(prepare, write, words, tmp_path):
    path, directory, char = write("a.txt", words(100)), tmp_path / "data", TokenizerConfig(kind="char")
    config = DataConfig(sources=[str(path)])
    assert find_prepared_dataset(config, char, directory) is None
    assert not directory.exists()
    fingerprint = prepare(path, directory=directory).manifest.fingerprint
    before = get_mtimes(directory)
    assert find_prepared_dataset(config, char, directory).fingerprint == fingerprint
    assert find_prepared_dataset(config, TokenizerConfig(), directory) is None
    assert find_prepared_dataset(config, char, directory, texts=["more"]) is None
    assert prepare(path, directory=directory, sampling="random").manifest.fingerprint == fingerprint
    path.unlink()
    assert find_prepared_dataset(config, char, directory) is None
    assert (
        prepare(path, directory=directory, options={"expected_fingerprint": fingerprint}).manifest.fingerprint
        == fingerprint
    )
    assert get_mtimes(directory) == before


def test_a_changed_file_is_detected_though_size_and_mtime_are_the_same(prepare, write, words, wait_until):
    text = words(100)
    path = write("a.txt", text)
    stat, first = path.stat(), prepare(path)

    def edit_file():
        os.utime(write("a.txt", text.upper()), ns=(stat.st_atime_ns, stat.st_mtime_ns))
        return path.stat().st_ctime_ns != stat.st_ctime_ns

    wait_until(edit_file)
    with pytest.raises(UserError, match=r"trained on other data.*a\.txt changed"):
        prepare(path, directory=first.directory, options={"expected_fingerprint": first.manifest.fingerprint})
    assert Dataset.open(first.directory).fingerprint == first.manifest.fingerprint
    assert prepare(path, directory=first.directory).read_split_text("train").isupper()


def test_an_interruption_while_building_leaves_no_data(prepare, words, tmp_path):
    def generate_then_interrupt():
        yield words(100)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        prepare(texts=generate_then_interrupt(), directory=tmp_path / "data")
    with pytest.raises(UserError, match="no prepared data"):
        Dataset.open(tmp_path / "data")


@pytest.mark.parametrize("move_count", range(7))
def test_an_interruption_while_replacing_never_mixes_old_and_new(prepare, words, monkeypatch, move_count):
    old, text = prepare(texts=[words(100)]), words(100)
    replace, call_counter = Path.replace, count()

    def replace_or_interrupt(source, target):
        if old.directory in (source.parent, Path(target).parent) and next(call_counter) == move_count:
            raise KeyboardInterrupt
        return replace(source, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", replace_or_interrupt)
        prepare(texts=[text], directory=old.directory)
    if move_count:
        assert not (old.directory / "manifest.json").exists()
    recovered = prepare(directory=old.directory)
    assert recovered.read_split_text("train") + recovered.read_split_text("val") == text


@pytest.mark.parametrize("name", ["train-00000.npy", "tokenizer.json"])
def test_damaged_data_is_refused_and_then_rebuilt(prepare, write, words, name):
    path = write("a.txt", words(100))
    directory = prepare(path).directory
    (directory / name).write_bytes((directory / name).read_bytes()[:-10])
    with pytest.raises(UserError, match="damaged"):
        Dataset.open(directory)
    assert path.read_text().startswith(prepare(path, directory=directory).read_split_text("train"))


def test_a_user_file_is_never_overwritten(prepare, write, words):
    user_file = write("data/tokenizer.json", "mine")
    with pytest.raises(UserError, match="would be overwritten"):
        prepare(texts=[words(100)], directory=user_file.parent)
    assert user_file.read_text() == "mine"


def test_gpt2_comes_from_the_data_directory_when_there_is_no_network(prepare, gpt2, monkeypatch):
    directory = prepare(texts=["Some text to begin with."], tokenizer={"kind": "gpt2"}).directory
    monkeypatch.setattr(hub, "fetch_file", lambda *_: pytest.fail("went to the Hub"))
    result = prepare(texts=["Hello world, again and again"], tokenizer={"kind": "gpt2"}, directory=directory)
    assert result.read_ids("train")[:2] == [15496, 995]
