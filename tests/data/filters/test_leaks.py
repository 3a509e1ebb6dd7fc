"""Corpora of records that share a template, a context or a question, and of repeated lines."""

import json
import random
import string

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from minigpt.data import summarize_dataset
from minigpt.data.filters import groups, templates
from minigpt.data.filters.components import label_components
from minigpt.data.filters.ngrams import find_words, hash_ngrams

COPY_VARIANTS = [
    str,
    str.upper,
    str.title,
    lambda text: text + "\n",
    lambda text: text.replace(" ", "  ") + "!",
]


def canonicalize_text(text):
    return " ".join(text.casefold().split()).rstrip("!")


def read_splits(result):
    return [set(map(canonicalize_text, result.read_documents(split))) for split in ("train", "val")]


def assert_whole_and_disjoint(result, texts):
    train, val = read_splits(result)
    assert train | val == set(map(canonicalize_text, texts))
    assert not train & val


def assert_in_one_split(result, passages):
    train, val = (canonicalize_text(result.read_split_text(split)) for split in ("train", "val"))
    assert not [
        passage for passage in map(canonicalize_text, passages) if passage in train and passage in val
    ]


def generate_corpus(seed):
    """Records of a prefix, a context, their own text and a suffix, some of them repeated."""
    rng = random.Random(seed)
    alphabet = rng.choice([string.ascii_lowercase, "абвгдежзиклмнопрстуфхцчшэюя"])

    def generate_text(word_count):
        return " ".join("".join(rng.choices(alphabet, k=rng.randint(3, 8))) for _ in range(word_count))

    prefixes = [generate_text(rng.choice([0, 3, 12, 30, 150])) for _ in range(rng.choice([1, 1, 2]))]
    suffix, separator = generate_text(rng.choice([0, 0, 4, 25, 100])), rng.choice([" ", "\n"])
    context_words, content_words = rng.choice([0, 0, 14, 30, 120]), rng.choice([3, 5, 12, 40])
    contexts = [generate_text(context_words) for _ in range(rng.choice([30, 60, 120]))]
    largest_group, copy_share = rng.choice([1, 2, 3, 6]), rng.choice([0, 0.1, 1])
    texts = [
        separator.join(filter(None, [rng.choice(prefixes), context, generate_text(content_words), suffix]))
        for context in contexts
        for _ in range(rng.randint(1, largest_group))
    ]
    texts += [rng.choice(COPY_VARIANTS)(text) for text in texts if rng.random() < copy_share]
    rng.shuffle(texts)
    return texts, contexts if context_words >= 20 else [], rng.choice(["near", "near", "exact", "none"])


@pytest.mark.parametrize("seed", range(40))
def test_no_record_is_lost_or_in_both_splits(prepare, seed):
    texts, contexts, dedup = generate_corpus(seed)
    result = prepare(texts=texts, dedup=dedup)
    assert_whole_and_disjoint(result, texts)
    assert_in_one_split(result, contexts)
    assert 0.05 < len(result.read_split_text("val")) / len(result.read_split_text("train")) < 0.2


def test_signs_distinguish_records(prepare):
    for prompt in ("", "Add the two numbers below and give the result. " * 8):
        texts = [f"{prompt}{a} + {b} = {a + b}" for a in range(-9, 10) for b in range(-9, 10)]
        assert_whole_and_disjoint(prepare(texts=texts), texts)


def test_records_of_punctuation_alone_are_kept_whole(prepare):
    texts = [f"{number:012b}".translate({48: "(", 49: ")"}) for number in range(500)]
    assert_whole_and_disjoint(prepare(texts=texts), texts)


@pytest.mark.parametrize("ending", ["\nLabel: {}", " Q: {0}? A: {0}", " Q: which? A: {0} then {0}"])
def test_two_short_questions_on_one_context_are_both_kept(prepare, words, ending):
    contexts = [words(200) for _ in range(30)]
    texts = [context + ending.format(answer) for context in contexts for answer in ("aaa1", "bbb2")]
    result = prepare(texts=texts)
    assert_whole_and_disjoint(result, texts)
    assert_in_one_split(result, contexts)


def test_one_word_in_a_field_of_a_form_letter_is_content(prepare, words):
    letters = [f"{words(100)} NAME {words(100)}" for _ in range(20)]
    texts = [letter.replace("NAME", f"name{index}") for letter in letters for index in range(4)]
    assert_whole_and_disjoint(prepare(texts=texts), texts)


def test_long_rows_with_one_context_are_kept_together(prepare, words):
    contexts = [words(7000) for _ in range(10)]
    texts = [f"{context}\nQ: {words(8)}" for context in contexts for _ in range(3)]
    result = prepare(texts=texts)
    assert_whole_and_disjoint(result, texts)
    assert_in_one_split(result, contexts)


@pytest.mark.parametrize("layout", ["Q {question}? A {answer}", "#{index}\n{question}\n{answer}"])
@pytest.mark.parametrize(("question_words", "answer_words"), [(14, 10), (8, 150)])
def test_rows_with_one_question_are_in_one_split(prepare, words, layout, question_words, answer_words):
    questions = [words(question_words) for _ in range(60)]
    texts = [
        layout.format(index=index, question=question, answer=words(answer_words))
        for index, question in enumerate(questions * 4)
    ]
    result = prepare(texts=texts)
    assert_whole_and_disjoint(result, texts)
    assert_in_one_split(result, questions)


def test_a_sampled_index_and_template_still_separate_the_groups(prepare, words, monkeypatch):
    monkeypatch.setattr(groups, "_MAX_KEYS", 2000)
    monkeypatch.setattr(templates, "_SAMPLE_BYTES", 40_000)
    prompt, contexts = words(40), [words(60) for _ in range(200)]
    texts = [f"{prompt}\n{context}\n{words(8)}" for context in contexts for _ in range(3)]
    result = prepare(texts=texts)
    assert_whole_and_disjoint(result, texts)
    assert_in_one_split(result, contexts)


def test_a_prompt_stays_in_both_splits_and_is_reported(prepare, words):
    prompt = words(30)
    result = prepare(texts=[f"{prompt}\n{words(10)}" for _ in range(200)])
    assert all(text.startswith(prompt) for split in ("train", "val") for text in result.read_documents(split))
    assert "75% of the words recur" in summarize_dataset(result.dataset).text


def test_named_validation_rows_remove_only_their_copies_from_training(prepare, write, words):
    prompt = words(30)
    train, val = ([f"{prompt} {words(4)}" for _ in range(count)] for count in (100, 10))
    val_path = write("val.json", json.dumps([*val, "1 + -2", "A short row"]))
    train_path = write("train.json", json.dumps([*train, "-1 + 2", "a short row.", val[0].upper()]))
    assert prepare(train_path, val_files=[str(val_path)]).read_documents("train") == [*train, "-1 + 2"]


@pytest.mark.parametrize("as_rows", [False, True])
@pytest.mark.parametrize("line_count", [60, 3000])
def test_a_templated_log_is_neither_refused_nor_cut(prepare, words, line_count, as_rows):
    rng, messages = random.Random(0), [words(28) for _ in range(2)]
    lines = [
        f"12:{index // 60}:{index % 60} {rng.choice(messages)} user{index % 7}\n"
        for index in range(line_count)
    ]
    result = prepare(texts=lines if as_rows else ["".join(lines)])
    text = "".join(result.read_documents("train") + result.read_documents("val"))
    assert sorted(text.splitlines(keepends=True)) == sorted(lines)


@pytest.mark.parametrize(
    ("distinct_count", "repeat_count", "word_count", "unique_count"),
    [(500, 4, 12, 0), (100, 15, 12, 0), (40, 50, 12, 0), (500, 4, 2, 0), (300, 4, 30, 0), (100, 4, 9, 1500)],
)
def test_validation_does_not_repeat_lines_of_training(
    prepare, words, distinct_count, repeat_count, word_count, unique_count
):
    lines = [words(word_count) for _ in range(distinct_count)] * repeat_count
    lines += [words(word_count) for _ in range(unique_count)]
    random.Random(0).shuffle(lines)
    result = prepare(texts=["\n".join(lines) + "\n"])
    train, val = (result.read_split_text(split).splitlines() for split in ("train", "val"))
    in_train = set(train)
    assert sum(line in in_train for line in val) < 0.05 * len(val)
    assert len(in_train) > 0.6 * len(set(lines))
    assert len(set(lines) - in_train - set(val)) <= 2  # the split by position can fall inside a line


@pytest.mark.parametrize("as_rows", [False, True])
def test_a_listing_with_short_recurring_lines_is_not_cut(prepare, as_rows):
    texts = [f"id: {index}\nstatus: state{index % 7}\nowner: group{index % 11}\n" for index in range(300)]
    result = prepare(texts=texts if as_rows else ["".join(texts)])
    assert result.manifest.split_method == ("document" if as_rows else "contiguous")
    assert not result.manifest.leakage.passages


def test_overlapping_chunks_of_one_text_do_not_leak(prepare, words):
    units = words(6000).split()
    result = prepare(texts=[" ".join(units[start : start + 100]) for start in range(0, 5900, 70)])
    assert_in_one_split(result, [" ".join(units[start : start + 20]) for start in range(0, 5900, 5)])
    assert set(units[:5900]) <= {
        word for split in ("train", "val") for text in result.read_documents(split) for word in text.split()
    }


@pytest.mark.parametrize("text", ["Straße Über ÉTÉ", "шепот Ёлки", "οδυσσευς", "tiếng việt", "Հայերեն"])
def test_words_are_hashed_without_their_case(text):
    assert find_words(text.upper().encode()).hashes.tolist() == find_words(text.encode()).hashes.tolist()


@given(st.lists(st.sampled_from("01"), min_size=8, max_size=200))
def test_ngram_hashes_are_equal_only_for_equal_ngrams(digits):
    hashes, _ = hash_ngrams(find_words(" ".join(digits).encode()), 8, np.zeros(1))
    ngrams = [tuple(digits[start : start + 8]) for start in range(len(hashes))]
    assert (
        len(set(zip(hashes.tolist(), ngrams, strict=True))) == len(set(ngrams)) == len(set(hashes.tolist()))
    )


@given(st.lists(st.tuples(st.integers(0, 19), st.integers(0, 19)), max_size=25))
def test_components_match_a_naive_union(edges):
    expected = list(range(20))
    for source, target in edges:
        low, high = sorted((expected[source], expected[target]))
        expected = [low if label == high else label for label in expected]
    assert label_components(20, *np.array(edges, dtype=int).reshape(-1, 2).T).tolist() == expected
