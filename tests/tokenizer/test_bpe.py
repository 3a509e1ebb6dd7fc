from collections import Counter
from itertools import count, islice, pairwise

import pytest
import regex
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from minigpt.tokenizer import PATTERNS, parallel, pretokenize, train_bpe, train_hf
from minigpt.tokenizer.bpe import learn_merges
from minigpt.tokenizer.bytelevel import build_byte_level_tokenizer, bytes_to_unicode


def apply_merge(word, left, right):
    result = []
    for symbol in word:
        if result and (result[-1], symbol) == (left, right):
            result[-1] = left + right
        else:
            result.append(symbol)
    return tuple(result)


def learn_merges_naively(words):
    """Recount every pair for each merge."""
    while True:
        counts = Counter()
        for word, weight in words.items():
            for pair in pairwise(word):
                counts[pair] += weight
        if not counts:
            return
        left, right = min(counts, key=lambda pair: (-counts[pair], pair))
        yield left, right, counts[left, right]
        words = {apply_merge(word, left, right): weight for word, weight in words.items()}


def learn_merges_of_words(words):
    symbols = sorted({symbol for word in words for symbol in word})
    coded = {"".join(chr(symbols.index(symbol)) for symbol in word): n for word, n in words.items()}
    return learn_merges(coded, symbols)


def list_pretokens(text):
    return [
        tuple(bytes_to_unicode(pretoken.encode())) for pretoken in regex.findall(PATTERNS["qwen35"], text)
    ]


def test_the_textbook_example():
    counts = {"low": 5, "lower": 2, "newest": 6, "widest": 3}
    words = {(*word, "</w>"): n for word, n in counts.items()}
    merges = list(learn_merges_of_words(words))
    assert merges[:3] == [("e", "s", 9), ("es", "t", 9), ("est", "</w>", 9)]
    assert merges == list(learn_merges_naively(words))


@settings(max_examples=200)
@given(st.dictionaries(st.text("aab c", min_size=1, max_size=20).map(tuple), st.integers(1, 40), max_size=12))
def test_merges_equal_the_naive_ones(words):
    assert list(learn_merges_of_words(words)) == list(learn_merges_naively(words))


def test_training_and_encoding_equal_the_naive_ones_on_prose(prose):
    text = prose.read_text(encoding="utf-8")
    tokenizer = train_bpe([text[:8000].encode()], 357)
    merges = [merge[:2] for merge in islice(learn_merges_naively(Counter(list_pretokens(text[:8000]))), 100)]
    assert list(map(tuple, tokenizer.spec["model"]["merges"])) == merges
    words = list_pretokens(text[-2000:])
    for merge in merges:
        words = [apply_merge(word, *merge) for word in words]
    tokens = [tokenizer.backend.id_to_token(id) for id in tokenizer.encode(text[-2000:])]
    assert tokens == [token for word in words for token in word]


@pytest.mark.parametrize("pattern", PATTERNS)
@settings(max_examples=150)
@given(st.lists(st.text("   \n\n\t\r\0ab's1.é“\u00a0\u2003\u3000\x85\x1cकि中"), max_size=3))
def test_chunked_counting_equals_the_pattern(pattern, texts):
    expected = Counter(
        pretoken.encode() for text in texts for pretoken in regex.findall(PATTERNS[pattern], text)
    )
    assert pretokenize.count_pretokens(map(str.encode, texts), pattern) == expected


@given(st.lists(st.binary(min_size=1, max_size=10).map(lambda chunk: chunk.replace(b" ", b"\0")), min_size=1))
def test_chunk_counts_equal_a_counter(chunks):
    text = b" ".join(chunks + chunks[::2])
    assert sorted(pretokenize._count_chunks(text)) == sorted(Counter(text.split(b" ")).items())


def test_hf_learns_from_counted_pretokens_what_the_library_learns_from_text(prose):
    text = prose.read_text(encoding="utf-8")
    backend = build_byte_level_tokenizer(tokenizers.models.BPE(), "gpt2")
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=599, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([text], trainer)
    assert train_hf([text.encode()], 600).encode(text) == backend.encode(text).ids


@pytest.mark.parametrize("train", [train_bpe, train_hf])
def test_training_stops_when_pairs_run_out(train):
    tokenizer = train([b"abcd"], 8192)
    assert tokenizer.vocab_size == 256 + 3 + 1
    assert tokenizer.eot_id == 259


def test_worker_processes_count_what_one_does(prose, monkeypatch):
    lines = prose.read_bytes().splitlines()
    expected = pretokenize.count_pretokens(lines, "qwen35")
    monkeypatch.setattr(pretokenize, "_TASK_BYTES", 5000)
    monkeypatch.setattr(parallel, "get_worker_count", lambda: 2)
    assert pretokenize.count_pretokens(lines, "qwen35") == expected


def test_counting_endless_text_stops_at_the_bound(monkeypatch):
    monkeypatch.setattr(pretokenize, "MAX_DISTINCT_BYTES", 10_000)
    monkeypatch.setattr(pretokenize, "_TASK_BYTES", 3000)
    letters = str.maketrans("0123456789", "abcdefghij")
    endless = (f"a {number}".translate(letters).encode() for number in count())
    assert 10_000 <= sum(map(len, pretokenize.count_pretokens(endless, "qwen35"))) < 13_000


def test_the_default_pattern_saves_30_percent_on_hindi(corpora):
    text = (corpora / "languages/hi_pud_sentences.txt").read_text(encoding="utf-8")
    train, held_out = text[:-10_000].encode(), text[-10_000:]
    ours, gpt2 = train_bpe([train], 1500), train_bpe([train], 1500, "gpt2")
    assert ours.vocab_size == gpt2.vocab_size == 1500
    assert len(ours.encode(held_out)) < 0.7 * len(gpt2.encode(held_out))


def test_only_the_default_pattern_can_learn_a_word_with_vowel_signs():
    text = ("किसान " * 10).encode()
    assert len(train_bpe([text], 400).encode(" किसान")) == 1
    assert len(train_hf([text], 400, "qwen35").encode(" किसान")) == 1
    assert len(train_hf([text], 400).encode(" किसान")) == 5
