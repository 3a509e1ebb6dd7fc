import pytest

from minigpt.config import DataConfig
from minigpt.data import summarize_dataset, summarize_tokenizer
from minigpt.data.build import spool
from minigpt.data.build.split import get_val_fraction
from minigpt.errors import UserError


def get_val_share(result):
    sizes = result.manifest.text_bytes
    return sizes.val / (sizes.train + sizes.val)


def list_ngrams(text, n=20):
    units = text.split()
    return {" ".join(units[start : start + n]) for start in range(len(units) - n + 1)}


def test_one_text_is_split_at_nine_tenths_of_its_characters(prepare, words, monkeypatch):
    monkeypatch.setattr(spool, "BLOCK_BYTES", 1000)
    text = (words(2000).replace("a", "山") + words(9000))[:40_000]
    result = prepare(texts=[text])
    assert (result.read_split_text("train"), result.read_split_text("val")) == (text[:36_000], text[36_000:])
    assert result.dataset.tokenizer.eot_id is None


def test_tiny_shakespeare(prepare, corpora):
    result = prepare(corpora / "tinyshakespeare.txt")
    assert (result.manifest.tokens.train, result.manifest.tokens.val) == (1_003_854, 111_540)
    assert (result.manifest.vocab_size, result.dataset.tokenizer.encode("\n")) == (65, [0])


def test_the_tokenizer_of_the_tales(prepare, corpora):
    result = prepare(corpora / "tales", val_files=["pg38488.txt"], tokenizer={"kind": "hf"})
    tokenizer = result.dataset.tokenizer
    assert (tokenizer.vocab_size, len(tokenizer.spec["model"]["merges"])) == (8192, 7935)
    assert [len(tokenizer.encode(word)) for word in (" Rajah", " Brahman", " jackal")] == [1, 1, 1]
    assert result.manifest.vocab_used == pytest.approx(0.97, abs=0.015)


def test_gpt2_on_the_tales(prepare, corpora, gpt2):
    result = prepare(corpora / "tales", tokenizer={"kind": "gpt2"})
    assert result.manifest.vocab_used == pytest.approx(0.38, abs=0.015)


def test_the_summary_compares_frequent_words_with_gpt2(prepare, words, gpt2):
    texts = [f"{words(3)} the Rajah" for _ in range(100)]
    result = prepare(texts=texts, tokenizer={"kind": "bpe", "vocab_size": 300})
    fit, ids = summarize_tokenizer(result.dataset).data, result.read_ids("train") + result.read_ids("val")
    assert fit["frequent_words"][0] == {"word": " Rajah", "tokens": [" Rajah"], "gpt2": [" Raj", "ah"]}
    assert fit["bytes_per_token"] == len("".join(texts)) / len(ids)
    assert fit["vocab_used"] == len(set(ids)) / 300


@pytest.mark.parametrize("fraction", [0.02, 0.1, 0.3])
@pytest.mark.parametrize(
    "sizes", [[9000], [20_000, 3000, 100], [3000, 3000], [30] * 500, [20_000] + [10] * 20], ids=len
)
def test_the_validation_share_is_close_to_val_fraction(prepare, words, sizes, fraction):
    texts = list(map(words, sizes))
    result = prepare(texts=texts, val_fraction=fraction)
    assert get_val_share(result) == pytest.approx(fraction, rel=0.2)
    assert sorted("".join(result.read_documents("train") + result.read_documents("val"))) == sorted(
        "".join(texts)
    )


@pytest.mark.parametrize(("size", "held_out"), [(1e6, 1e5), (5e7, 1e6), (1e9, 5e6), (4e10, 1e8)])
def test_the_automatic_share_is_capped(size, held_out):
    assert get_val_fraction(DataConfig(), size) * size == pytest.approx(held_out)


def test_documents_stay_whole_and_only_the_split_seed_moves_them(prepare, words):
    texts = [words(30) for _ in range(100)]
    result = prepare(texts=texts)
    assert sorted(result.read_documents("train") + result.read_documents("val")) == sorted(texts)
    assert prepare(texts=texts, tokenizer={"kind": "hf"}).read_split_text("val") == result.read_split_text(
        "val"
    )
    assert prepare(texts=texts, split_seed=1).read_split_text("val") != result.read_split_text("val")
    assert prepare(texts=texts, split="contiguous").read_documents("val")[-5:] == texts[-5:]


def test_merges_are_learned_from_the_training_split_alone(prepare, write, words):
    train, val = write("a.txt", words(200)), write("b.txt", "ZQ " * 500)
    tokenizer = prepare(train, val_files=[str(val)], tokenizer={"kind": "bpe"}).dataset.tokenizer
    assert len(tokenizer.encode("ZQ")) == 2


def test_named_validation_files_stay_whole_and_leaks_are_removed_from_training(prepare, write, words):
    shared = words(100)
    val = f"{words(200)} {shared} {words(200)}"
    write("text/a-copy.txt", val)
    write("text/b.txt", f"{words(500)} {shared} {words(500)}")
    result = prepare(write("text/held.txt", val).parent, val_files=["held.*"])
    assert result.read_split_text("val") == val
    assert not list_ngrams(result.read_split_text("train")) & list_ngrams(val)
    assert result.read_log()[0]["source"].endswith("a-copy.txt")
    leakage = result.manifest.leakage
    assert (leakage.passages, leakage.bytes, leakage.removed_from) == (1, len(shared), "train")


@pytest.mark.parametrize("block_bytes", [5000, 2**19])
def test_a_passage_of_a_book_in_both_splits_moves_to_training(prepare, words, monkeypatch, block_bytes):
    monkeypatch.setattr(spool, "BLOCK_BYTES", block_bytes)
    shared = words(60)
    texts = [f"{words(3000)} {shared} {words(3000)}" for _ in range(10)]
    result = prepare(texts=texts)
    assert result.read_split_text("train").count(shared) == 10
    assert not list_ngrams(result.read_split_text("train")) & list_ngrams(result.read_split_text("val"))
    (row,) = result.read_log("leaks.jsonl")
    assert texts[row["line"] - 1][row["offset"] :][: row["bytes"]] == shared
    assert f"({len(shared)} bytes) occurred in both splits" in summarize_dataset(result.dataset).text
    assert shared in prepare(texts=texts, leak_words=0).read_split_text("val")


def test_two_tales_books_that_share_passages(prepare, corpora):
    books = corpora / "tales/pg31209.txt", corpora / "tales/pg7128.txt"
    result = prepare(*books, split="document")
    assert result.manifest.documents.kept == 2
    assert result.manifest.leakage.bytes > 40_000
    assert not list_ngrams(result.read_split_text("train"), 25) & list_ngrams(
        result.read_split_text("val"), 25
    )


@pytest.mark.parametrize(
    ("repeats", "settings", "message"),
    [
        (1, {"split": "document"}, "needs two documents"),
        (1, {"val_files": ["typo.txt"]}, "typo.txt, which is no path"),
        (1, {"val_files": ["a.txt"]}, "no text for training"),
        (50, {}, "hold the same text"),
    ],
)
def test_an_invalid_split_is_refused(prepare, write, words, repeats, settings, message):
    with pytest.raises(UserError, match=message):
        prepare(write("a.txt", (words(100) + "\n") * repeats), **settings)
