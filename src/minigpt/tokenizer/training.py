"""Training a tokenizer on text: tokenizer.kind=char, bpe and hf."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from minigpt.console import create_progress_bar
from minigpt.tokenizer.bpe import learn_merges
from minigpt.tokenizer.bytelevel import END_OF_TEXT, build_byte_level_tokenizer, bytes_to_unicode
from minigpt.tokenizer.pretokenize import count_pretokens
from minigpt.tokenizer.tokenizer import Tokenizer


def get_sample_byte_count(vocab_size: int) -> int:
    """The size of the tokenizer's training sample. A larger one changes compression by well under 1%."""
    return min(max(3000 * vocab_size, 16_000_000), 300_000_000)


def train_char(characters: Iterable[str], *, end_of_text: bool) -> Tokenizer:
    """One id for each distinct character, in sorted order. As a file, that is BPE with no merges."""
    vocab = {character: id for id, character in enumerate(sorted(set(characters)))}
    backend = tokenizers.Tokenizer(models.BPE(vocab, []))
    backend.decoder = decoders.Fuse()
    if end_of_text:
        backend.add_special_tokens([END_OF_TEXT])
    return Tokenizer(backend)


def train_bpe(texts: Iterable[bytes], vocab_size: int, pattern: str = "qwen35") -> Tokenizer:
    """Train byte-level BPE with `learn_merges`. The vocabulary is smaller if `texts` has too few pairs."""
    pretokens = {
        pretoken.decode("latin-1"): count for pretoken, count in count_pretokens(texts, pattern).items()
    }
    tokens = [bytes_to_unicode(bytes([byte])) for byte in range(256)]
    merge_count = vocab_size - len(tokens) - 1
    learned_merges = create_progress_bar(
        "Learning merges", merge_count, iterable=islice(learn_merges(pretokens, tokens), merge_count)
    )
    merges = [(merge.left, merge.right) for merge in learned_merges]
    tokens += [left + right for left, right in merges]
    return _build_tokenizer(models.BPE({token: id for id, token in enumerate(tokens)}, merges), pattern)


def train_hf(texts: Iterable[bytes], vocab_size: int, pattern: str = "gpt2") -> Tokenizer:
    """Train byte-level BPE with the `tokenizers` library's trainer.

    The trainer receives counted pre-tokens instead of text, which gives the same merges in bounded time and
    memory.
    """
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=vocab_size - 1, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(_repeat_pretokens(count_pretokens(texts, pattern)), trainer)
    return _build_tokenizer(backend.model, pattern)


def _repeat_pretokens(pretokens: Counter[bytes], batch_size: int = 1000) -> Iterator[str]:
    for pretoken, count in pretokens.items():
        for start in range(0, count, batch_size):
            yield f"{bytes_to_unicode(pretoken)} " * min(batch_size, count - start)


def _build_tokenizer(model: models.BPE, pattern: str) -> Tokenizer:
    backend = build_byte_level_tokenizer(model, pattern)
    backend.add_special_tokens([END_OF_TEXT])
    return Tokenizer(backend)
