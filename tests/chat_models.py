"""Small chat tokenizers and a small tuned model, shared by the tests of chat, import and export."""

import functools
import json

import tokenizers
import torch

from minigpt.model.store import save_model
from minigpt.tokenizer import Tokenizer, TokenizerSettings
from tests.small_models import build_random_model, get_tokenizer

# It starts with BOS and trims each message, as Llama 3's does.
TRIMMING_TEMPLATE = """\
{{- bos_token }}
{%- for message in messages %}
    {{- '<|header|>' + message.role + '<|/header|>\\n\\n' + message.content | trim + '<|turn|>' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|header|>assistant<|/header|>\\n\\n' }}{% endif %}"""
# It keeps a reasoning block in the last reply only, as Qwen3's does.
REASONING_TEMPLATE = """\
{%- for message in messages %}
    {%- set text = message.content.split('</think>')[-1].lstrip('\\n') %}
    {%- if message.role == 'assistant' and loop.last %}
        {%- set text = '<think>\\n\\n</think>\\n\\n' + text %}
    {%- endif %}
    {{- '<|header|>' ~ message.role ~ '\\n' ~ text ~ '<|turn|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|header|>assistant\\n' }}{% endif %}"""


def build_messages(*texts, system=None):
    turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    return ([{"role": "system", "content": system}] if system else []) + turns


CONVERSATION = build_messages("The", "a value", "Why", "it is set")


def build_chat_tokenizer(template=TRIMMING_TEMPLATE):
    """A tokenizer with BOS and three end ids."""
    backend = tokenizers.Tokenizer.from_str(get_tokenizer().backend.to_str())
    backend.add_special_tokens(["<|bos|>", "<|header|>", "<|/header|>", "<|turn|>", "<|tool|>"])
    bos_id, *stop_ids = map(backend.token_to_id, ["<|bos|>", "<|turn|>", "<|tool|>"])
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "<|bos|> $A", None, [("<|bos|>", bos_id)]
    )
    special_tokens = {"bos_token": "<|bos|>", "eos_token": "<|endoftext|>"}
    return Tokenizer(backend, TokenizerSettings(template, special_tokens, bos_id, tuple(stop_ids)))


def convert_to_transformers(tokenizer):
    from transformers import PreTrainedTokenizerFast  # the import takes seconds, and few tests need it

    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(tokenizer.backend.to_str()),
        chat_template=tokenizer.chat_template,
        **tokenizer.settings.special_tokens,
    )


@functools.cache
def get_chat_model(kind="bpe"):
    """A model that has memorized CONVERSATION, and its tokenizer. They are shared: do not change them."""
    tokenizer = build_chat_tokenizer() if kind == "bos" else get_tokenizer(kind).add_chat_template()[0]
    model = build_random_model("llama", vocab_size=tokenizer.vocab_size).train()
    ids, is_target = map(torch.tensor, tokenizer.encode_chat_for_training(CONVERSATION))
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3, fused=True)
    for _ in range(40):
        model(ids[None, :-1], ids.where(is_target, -100)[None, 1:])[1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval(), tokenizer


def save_chat_model(directory, kind="bpe"):
    model, tokenizer = get_chat_model(kind)
    save_model(directory, model.config, model.state_dict(), tokenizer, {})
    return directory


WORDS = [
    "value",
    "object",
    "class",
    "name",
    "type",
    "list",
    "string",
    "method",
    "error",
    "block",
    "key",
    "item",
]


def write_conversations(path, count=48):
    """A JSONL file in which each reply repeats the first word of its prompt. Some rows have two turns."""
    rows = []
    for index in range(count):
        word = WORDS[index % len(WORDS)]
        texts = [f"{word} and {'the ' * (index % 3)}{index}", f"It is {word}.", "Why", "It is set."]
        rows.append({"messages": build_messages(*texts[: 2 if index % 4 else 4], system="Be exact.")})
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def build_finetune_options(out, **settings):
    """Keyword arguments of a short fp32 fine-tune. Each keyword is a key of the `train` section."""
    train = {"max_steps": 8, "lr": 3e-3, "warmup_steps": 2, "eval_interval": 4, "precision": "fp32"}
    train |= {"device": "cpu", "batch_size": 8} | settings
    return {"out": out, "settings": {f"train.{name}": value for name, value in train.items()}}


def write_preferences(path, count=48):
    """Replies that end in "value" are preferred to those that end in "error"."""
    rows = [
        {
            "prompt": f"{WORDS[index % len(WORDS)]} {index}",
            "chosen": f"{start} value",
            "rejected": f"{start} an error",
        }
        for index in range(count)
        for start in ["It is" + " the" * (index % 3)]
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
