"""The test split, texts with end matter, and a corpus that grows."""

import json
import random
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from minigpt.data.build.spool import intersect_spans, merge_spans, subtract_spans
from minigpt.data.manifest import SPLITS
from minigpt.errors import UserError
from tests.data.build.test_split import get_val_share, list_ngrams
from tests.data.filters.test_leaks import canonicalize_text, generate_corpus
from tests.data.test_manifest import downgrade_to_version_1


def read_ngrams(result, split):
    return set().union(*map(list_ngrams, result.read_documents(split)))


def assert_same_splits(old, new):
    assert not read_ngrams(old, "train") & (read_ngrams(new, "val") | read_ngrams(new, "test"))
    for split in ("val", "test"):
        assert read_ngrams(old, split) <= read_ngrams(new, split)


@pytest.mark.parametrize("seed", range(10))
def test_no_record_or_context_is_in_two_of_three_splits(prepare, seed):
    texts, contexts, dedup = generate_corpus(seed)
    result = prepare(texts=texts, dedup=dedup, test_fraction=0.15)
    splits = [set(map(canonicalize_text, result.read_documents(split))) for split in SPLITS]
    assert sorted(text for split in splits for text in split) == sorted(set(map(canonicalize_text, texts)))
    for context in contexts:
        assert sum(any(context in text for text in split) for split in splits) == 1
    assert 0.08 < len(splits[2]) / sum(map(len, splits)) < 0.22
    assert result.read_ids("val") == prepare(texts=texts, dedup=dedup).read_ids("val")


def test_a_passage_of_the_test_split_that_training_has_moves_to_training(prepare, words):
    shared = words(50)
    result = prepare(texts=[f"{words(500)} {shared} {words(8000)} {shared} {words(1500)}"], test_fraction=0.1)
    assert result.read_split_text("train").count(shared) == 2
    assert result.manifest.test_leakage.passages == 1
    assert result.read_log("leaks.jsonl")[0]["removed_from"] == "test"


@pytest.mark.parametrize("val_files", [[], ["b.txt"]])
def test_named_test_files_stay_whole_and_leak_into_no_other_split(prepare, write, words, val_files):
    shared = words(50)
    for name in "abcdefghijklmnopqrst":
        directory = write(f"text/{name}.txt", f"{words(200)} {shared * (name < 'c')} {words(20)}").parent
    path = write("test.txt", f"{words(300)} {shared}")
    result = prepare(directory, test_files=[str(path)], val_files=val_files)
    assert result.read_split_text("test") == path.read_text()
    assert not read_ngrams(result, "test") & (read_ngrams(result, "train") | read_ngrams(result, "val"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"test_files": ["typo.txt"]}, "data.test_files names typo.txt"),
        ({"test_files": ["*.txt"]}, "no text for training"),
        ({"test_files": ["a.txt"], "val_files": ["a.*"]}, "in both"),
        ({"test_fraction": 0.95}, "lower data.test_fraction"),
    ],
)
def test_an_invalid_test_split_is_refused(prepare, write, words, settings, message):
    with pytest.raises(UserError, match=message):
        prepare(write("a.txt", words(500)), **settings)


def test_version_1_data_is_rebuilt_for_a_test_split(prepare, write, words):
    path = write("a.txt", words(500))
    downgrade_to_version_1(directory := prepare(path).directory)
    assert prepare(path, directory=directory, test_fraction=0.1).manifest.tokens.test


def test_end_matter_is_not_the_whole_validation_split(prepare, write, words):
    notes = "".join(f"[{index}] {words(2).title()}, p. {index * 7}.\n" for index in range(400))
    path = write("book.txt", words(15_000) + "\n" + notes)
    result = prepare(path)
    val = result.read_split_text("val")
    assert 0.05 < sum(len(line) for line in val.splitlines() if line.startswith("[")) / len(val) < 0.15
    assert get_val_share(result) == pytest.approx(0.1, rel=0.05)
    assert sorted(val + result.read_split_text("train")) == sorted(path.read_text())

    # A run of format version 1 held out the end, and its data is rebuilt as it was.
    old = prepare(path, split="contiguous")
    assert path.read_text().endswith(old.read_split_text("val"))
    downgrade_to_version_1(old.directory)
    options = {"expected_fingerprint": old.manifest.fingerprint}
    moved = shutil.copy(path, path.with_name("moved.txt"))
    assert prepare(moved, directory=old.directory, options=options).read_ids("val") == old.read_ids("val")


@pytest.mark.parametrize("is_parent", [False, True])
@pytest.mark.parametrize("book_count", [1, 3, 12])
def test_books_keep_their_split_as_others_are_added(prepare, write, words, tmp_path, book_count, is_parent):
    rng, old = random.Random(book_count), None
    for index in range(book_count + 4):
        directory = write(f"books/{rng.random()}.txt", words(rng.randint(600, 3000))).parent
        if index + 1 >= book_count:
            options = {"parent": old.dataset if old and is_parent else None}
            output_directory = tmp_path / str(index if is_parent else "data")
            new = prepare(directory, directory=output_directory, options=options, test_fraction=0.1)
            assert 0.07 < get_val_share(new) < 0.15
            if old:
                assert_same_splits(old, new)
            old = new
    # Rebuilding the same text needs neither the parent nor the earlier data.
    next(directory.iterdir()).touch()
    options = {"expected_fingerprint": old.manifest.fingerprint} if is_parent else {}
    rebuilt = prepare(directory, directory=old.directory, options=options, test_fraction=0.1)
    assert rebuilt.manifest.fingerprint == old.manifest.fingerprint


@pytest.mark.parametrize("version", [1, 2])
def test_rows_keep_their_split_when_new_rows_share_their_contexts(prepare, write, words, version):
    rows = [words(40) for _ in range(200)]
    old = prepare(write("rows.json", json.dumps(rows)))
    if version == 1:
        downgrade_to_version_1(old.directory)
    train = old.read_documents("train")
    rows += [f"{row[:200]} {words(30)}" for row in train] + [words(40) for _ in range(300)]
    parent = type(old.dataset).open(old.directory)
    new = prepare(write("rows.json", json.dumps(rows)), options={"parent": parent})
    assert_same_splits(old, new)
    assert not read_ngrams(new, "train") & read_ngrams(new, "val")
    assert 0.06 < get_val_share(new) < 0.12


def test_a_file_keeps_its_split_when_text_is_appended(prepare, write, words):
    text = words(3000) + "\n"
    old = prepare(write("log.txt", text))
    new = prepare(write("log.txt", f"{text} {words(2000)}"), options={"parent": old.dataset})
    assert_same_splits(old, new)
    assert get_val_share(new) == pytest.approx(0.1, rel=0.05)


def test_an_edited_document_of_an_ancestor_is_not_held_out(prepare, write, words):
    text = words(3000)
    grandparent = prepare(write("a.txt", text))
    parent = prepare(write("b.txt", words(1000)), options={"parent": grandparent.dataset})
    paths = write("a.txt", "Edited " + text), write("c.txt", words(3000))
    child = prepare(*paths, options={"parent": parent.dataset})
    assert not read_ngrams(child, "val") & list_ngrams(text)


@given(*[st.lists(st.tuples(st.integers(0, 40), st.integers(1, 8)), max_size=6)] * 2)
def test_span_operations_match_sets(first, second):
    def list_offsets(spans):
        return [offset for start, stop in spans for offset in range(start, stop)]

    a, b = (
        merge_spans(np.array(pairs, dtype=int).reshape(-1, 2).cumsum(axis=1)) for pairs in (first, second)
    )
    assert list_offsets(intersect_spans(a, b)) == sorted({*list_offsets(a)} & {*list_offsets(b)})
    assert list_offsets(subtract_spans(a, b)) == sorted({*list_offsets(a)} - {*list_offsets(b)})
