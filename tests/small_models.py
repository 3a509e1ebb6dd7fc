"""Small trained models, shared by the tests of storing, sampling, evaluating and exporting."""

import functools
from pydoc_data.topics import topics

import pytest
import tokenizers
import torch

from minigpt import hub
from minigpt.config import GPTConfig
from minigpt.errors import UserError
from minigpt.model import GPT
from minigpt.model.store import save_model
from minigpt.tokenizer import Tokenizer, train_bpe, train_char, train_hf

SCRIPTS = {
    "english": "The jackal's cubs DON'T sleep;  they've 1234 reasons.\n\n\tNone\\are good. ",
    "hindi": "एक गाँव में एक बूढ़ा किसान रहता था। उसके चार बेटे थे, पर वे क्षमा नहीं करते थे। ",
    "chinese": "从前有一座山，山里有一座庙。老和尚每天给小和尚讲故事。",
    "emoji": "🙂👩‍👩‍👧 ok 🇮🇳❤️ ",
    "control": "Say <|endoftext|> aloud. ",
}
# Without the rows of asterisks: the top two logits at their end differ by less than rounding error.
ENGLISH = " ".join("\n".join(topics.values()).replace("*", "").split())[:20_000]
TEXT = ENGLISH + "".join(SCRIPTS.values()) * 5

# Eight heads with two for keys and values, since square shapes hide a wrong permutation.
SHAPES = {
    "gpt2": {"arch": "gpt2"},
    "gpt2-untied-unbiased": {"arch": "gpt2", "tie_weights": False, "bias": False, "n_hidden": 72},
    "modern": {"arch": "modern", "n_kv_head": 2},
    "modern-untied": {"arch": "modern", "tie_weights": False, "norm_eps": 1e-3},
}
# The other architectures that can be exported. The RoPE settings change the logits within CONTEXT.
_LLAMA3_ROPE = {"rope_scaling": "llama3", "rope_theta": 500.0, "rope_original_context": 64}
FAMILY_SHAPES = {
    "llama": {"arch": "modern", "n_kv_head": 2, "qk_norm": False, "head_dim": 16, **_LLAMA3_ROPE},
    "qwen2": {"arch": "modern", "n_kv_head": 2, "qk_norm": False, "qkv_bias": True, "rope_scaling": "linear"},
    "qwen3": {"arch": "modern", "n_kv_head": 2, "head_dim": 16, "rope_theta": 1e6},
}
CONTEXT = 96
LOSSY_KINDS = ["unigram", "wordpiece"]


def train_lossy_tokenizer(kind):
    """A small equivalent of T5's or BERT's tokenizer, with an English vocabulary."""
    options = {"vocab_size": 300, "special_tokens": ["<unk>", "</s>"], "show_progress": False}
    if kind == "unigram":
        backend = tokenizers.SentencePieceUnigramTokenizer()
        backend.train_from_iterator([ENGLISH + " <>/"], unk_token="<unk>", **options)
    else:
        backend = tokenizers.BertWordPieceTokenizer(unk_token="<unk>")
        backend.train_from_iterator([ENGLISH + " <>/"], **options)
    return Tokenizer(tokenizers.Tokenizer.from_str(backend.to_str()))


@functools.cache
def get_tokenizer(kind="bpe"):
    if kind in LOSSY_KINDS:
        return train_lossy_tokenizer(kind)
    if kind.startswith("char"):
        return train_char(TEXT, end_of_text=kind == "char-documents")
    trainer, size = {"bpe": (train_bpe, 600), "hf": (train_hf, 600), "bytes": (train_bpe, 257)}[kind]
    return trainer([TEXT.encode()], size)


def build_random_model(shape="gpt2", kind="bpe", **changes):
    """Random weights, with gains and biases that differ from their neutral values."""
    sizes = {"vocab_size": get_tokenizer(kind).vocab_size, "n_layer": 2, "n_embd": 64, "block_size": CONTEXT}
    torch.manual_seed(0)
    model = GPT(GPTConfig(**sizes | (SHAPES | FAMILY_SHAPES)[shape] | changes))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) * (0.2 if parameter.ndim == 1 else 0.03)
    return model.eval()


@functools.cache
def get_trained_model(shape="gpt2", kind="bpe"):
    """A model that is partly fitted to the start of ENGLISH. It is shared: do not change it."""
    model = build_random_model(shape, kind).train()
    windows = torch.tensor(get_tokenizer(kind).encode(ENGLISH)[: 2 * CONTEXT + 1]).unfold(
        0, CONTEXT + 1, CONTEXT
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3, fused=True)
    for _ in range(40):
        model(windows[:, :-1], windows[:, 1:])[1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


def require_openai_gpt2():
    """The model id. Skips the test if the model cannot be downloaded."""
    try:
        hub.fetch_file("openai-community/gpt2", "model.safetensors")
    except UserError as error:
        pytest.skip(str(error))
    return "openai-community/gpt2"


def save_small_model(directory, model, kind="bpe", **facts):
    save_model(directory, model.config, model.state_dict(), get_tokenizer(kind), facts)
    return directory


@torch.no_grad()
def compute_logits(model, ids):
    return model(torch.tensor([ids]))[0][0]


def generate_greedy_ids(model, ids, count):
    """Reference greedy decoding: no cache, and a window that moves one token at a time."""
    ids = list(ids)
    for _ in range(count):
        ids.append(int(compute_logits(model, ids[-model.config.block_size :])[-1].argmax()))
    return ids[-count:]
