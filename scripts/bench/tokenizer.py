"""Time minigpt's BPE trainer beside the `tokenizers` trainer, under one split pattern.

    MINIGPT_CORPORA=path/to/corpora python scripts/bench/tokenizer.py [novels] [short] [hindi]

The text is in memory when the clock starts. Compression is always measured on the whole corpus.
"""

import random
import sys
import time
from collections.abc import Callable

from common import get_corpus_path, print_hardware, print_header, print_row
from prepare import decode_text, read_novels, split_short_documents
from tokenizers import models, pre_tokenizers, trainers

from minigpt.tokenizer import END_OF_TEXT, Tokenizer, encode_blocks, train_bpe
from minigpt.tokenizer.bytelevel import build_byte_level_tokenizer
from minigpt.tokenizer.training import get_sample_byte_count

VOCAB_SIZE = 8192

CountTokens = Callable[[list[str]], int]


def build_token_counter(tokenizer: Tokenizer) -> CountTokens:
    return lambda texts: sum(map(len, encode_blocks(tokenizer, map(str.encode, texts))))


def train_with_tokenizers(texts: list[str]) -> CountTokens:
    backend = build_byte_level_tokenizer(models.BPE(), "qwen35")
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE, initial_alphabet=alphabet, special_tokens=[END_OF_TEXT], show_progress=False
    )
    backend.train_from_iterator(texts, trainer)
    return build_token_counter(Tokenizer(backend))


def train_with_minigpt(texts: list[str]) -> CountTokens:
    return build_token_counter(train_bpe(map(str.encode, texts), VOCAB_SIZE))


def run_comparison(label: str, texts: list[str]) -> None:
    size = sum(len(text.encode()) for text in texts)
    # As `prepare` samples: shuffled parts of 16 KB.
    parts = list(split_short_documents(texts, 2**14))
    sample = random.Random(0).sample(
        parts, min(len(parts), len(parts) * get_sample_byte_count(VOCAB_SIZE) // size)
    )
    results = []
    for name, train, given in [
        ("`tokenizers`", train_with_tokenizers, texts),
        ("minigpt", train_with_minigpt, texts),
        ("minigpt, on the sample that `prepare` takes", train_with_minigpt, sample),
    ]:
        start = time.perf_counter()
        count_tokens = train(given)
        results.append((time.perf_counter() - start, count_tokens(texts)))
        (seconds, tokens), (peer_seconds, peer_tokens) = results[-1], results[0]
        read = f"{sum(len(text.encode()) for text in given) / 1e6:.0f} MB"
        speed = [f"{seconds:.2f} s", f"{peer_seconds / seconds:.1f}x"]
        print_row([label, name, read, *speed, f"{size / tokens:.3f}", f"{tokens / peer_tokens - 1:+.2%}"])


def compare_hindi_patterns() -> None:
    text = (get_corpus_path("languages") / "hi_pud_sentences.txt").read_text(encoding="utf-8")
    train, held_out = text[: len(text) * 9 // 10], text[len(text) * 9 // 10 :]
    gpt2 = train_bpe([train.encode()], VOCAB_SIZE, "gpt2")  # it runs out of pairs, which sets both sizes
    ours = train_bpe([train.encode()], gpt2.vocab_size)
    mine, theirs = len(ours.encode(held_out)), len(gpt2.encode(held_out))
    print_header("ids", "held-out Hindi tokens, `qwen35`", "`gpt2`", "saved")
    print_row([f"{ours.vocab_size:,}", f"{mine:,}", f"{theirs:,}", f"{1 - mine / theirs:.0%}"])


if __name__ == "__main__":
    selected = sys.argv[1:] or ["novels", "short", "hindi"]
    print_hardware()
    if "novels" in selected or "short" in selected:
        books = [decode_text(file) for file in read_novels().values()]
        print_header("corpus", "trainer", "text read", "time", "speed", "bytes a token", "tokens")
        if "novels" in selected:
            run_comparison("novels", books)
        if "short" in selected:
            run_comparison("short documents", list(split_short_documents(books)))
        print()
    if "hindi" in selected:
        compare_hindi_patterns()
