"""The model card: the architecture, the training data and the recorded metrics."""

import math
import re
from contextlib import suppress
from typing import Any

from minigpt.console import escape_control_characters
from minigpt.errors import UserError
from minigpt.model.store import StoredModel
from minigpt.source_names import redact_source_name
from minigpt.urls import redact_urls

_MAX_LISTED_SOURCES = 20
_BASE_DESCRIPTION = """\
A GPT exported by minigpt. It continues text in the manner of its training text, may repeat that text
word for word, and has not been tuned to follow instructions."""
_CHAT_DESCRIPTION = """\
A GPT exported by minigpt. It replies to conversations through its chat template. Its replies can be wrong,
and may repeat its training data word for word."""
_BASE_INPUTS = 'inputs = tokenizer({prompt!r}, return_tensors="pt")'
_CHAT_INPUTS = """\
messages = [{{"role": "user", "content": {prompt!r}}}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")"""
_CARD_TEMPLATE = """\
---
library_name: transformers
pipeline_tag: text-generation
tags:
- minigpt
---

# {title}

{description}

```python
from transformers import AutoModelForCausalLM, AutoTokenizer

path = "."  # this directory, or its id on Hugging Face
tokenizer = AutoTokenizer.from_pretrained(path)
model = AutoModelForCausalLM.from_pretrained(path)
{inputs}
ids = model.generate(**inputs, max_new_tokens={new_tokens})
print(tokenizer.decode(ids[0]))
```

## Model

{model}

## Training

{training}
"""
_ADAPTER_CARD_TEMPLATE = """\
---
library_name: peft
pipeline_tag: text-generation
tags:
- minigpt
- lora
---

# {title}

A LoRA adapter exported by minigpt. If its base model is a minigpt run, export that with `--to hf` first.

```python
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

path = "."  # this directory, or its id on Hugging Face
tokenizer = AutoTokenizer.from_pretrained(path)
base = AutoModelForCausalLM.from_pretrained({base!r})
{resize}model = PeftModel.from_pretrained(base, path)
```

## Training

{training}
"""


def render_adapter_card(stored: StoredModel, title: str, *, has_new_tokens: bool) -> str:
    return _ADAPTER_CARD_TEMPLATE.format(
        title=_escape_markdown(title),
        base=stored.facts["init_from"],
        resize="base.resize_token_embeddings(len(tokenizer))\n" if has_new_tokens else "",
        training=_render_table(_format_training_rows(stored.facts)),
    )


def render_model_card(stored: StoredModel, family: str, title: str, prompt: str) -> str:
    config = stored.model.config
    model = {
        "Architecture": family,
        "Parameters": f"{sum(parameter.numel() for parameter in stored.model.parameters()):,}",
        "Layers": config.n_layer,
        "Heads (key and value heads)": f"{config.n_head} ({config.n_kv_head})",
        "Width": config.n_embd,
        "Context": f"{config.block_size:,} tokens",
        "Tokenizer": f"{stored.tokenizer.kind}, {config.vocab_size:,} ids",
    }
    training = _format_training_rows(stored.facts)
    description, inputs = _BASE_DESCRIPTION, _BASE_INPUTS
    prompt_ids = stored.tokenizer.encode_with_bos(prompt)
    if stored.tokenizer.chat_template:
        description, inputs = _CHAT_DESCRIPTION, _CHAT_INPUTS
        messages = [{"role": "user", "content": prompt}]
        with suppress(UserError):  # a template that minigpt cannot render is still exported
            prompt_ids = stored.tokenizer.encode_chat(messages, add_generation_prompt=True)
    return _CARD_TEMPLATE.format(
        title=_escape_markdown(title),
        description=description,
        inputs=inputs.format(prompt=prompt),
        new_tokens=max(1, min(50, config.block_size - len(prompt_ids))),
        model=_render_table(model),
        training=_render_table(training) if training else "No metrics were saved with this model.",
    )


def _format_training_rows(facts: dict[str, Any]) -> dict[str, Any]:
    facts = {key: value for key, value in facts.items() if value is not None}
    if not facts.get("lora_rank"):
        facts.pop("lora_rank", None)
    if "val_reward" in facts:
        del facts["val_loss"]
    if "val_loss" in facts and "val_accuracy" not in facts:
        facts["perplexity"] = math.exp(min(facts["val_loss"], 700))
    if sources := facts.pop("sources", None):
        omitted_count = len(sources) - _MAX_LISTED_SOURCES
        names = map(redact_source_name, sources[:_MAX_LISTED_SOURCES])
        facts["sources"] = ", ".join(names) + (f" and {omitted_count:,} more" if omitted_count > 0 else "")
    if factory_name := facts.get("optimizer_factory"):
        facts["optimizer"] = factory_name
    rows = {
        "imported_from": ("Imported from", ""),
        "init_from": ("Started from", ""),
        "sources": ("Text", ""),
        "method": ("Method", ""),
        "lora_rank": ("LoRA rank", ""),
        "optimizer": ("Optimizer", ""),
        "step": ("Steps", ","),
        "tokens_seen": ("Tokens seen", ","),
        "train_seconds": ("Seconds of training", ",.0f"),
        "val_loss": ("Validation loss", ".4f"),
        "val_accuracy": ("Validation accuracy", ".3f"),
        "val_reward": ("Validation reward", ".4f"),
        "perplexity": ("Validation perplexity", ",.2f"),
        "val_bits_per_byte": ("Validation bits per byte", ".4f"),
    }
    return {label: format(facts[key], style) for key, (label, style) in rows.items() if key in facts}


def _render_table(rows: dict[str, Any]) -> str:
    lines = [f"| {label} | {_escape_markdown(redact_urls(str(value)))} |" for label, value in rows.items()]
    return "\n".join(["| | |", "| --- | --- |", *lines])


def _escape_markdown(text: str) -> str:
    """Escape `text`, so that a file name cannot become a tag, link or table cell."""
    return re.sub(
        r"[\\`*_\[\]<>|&#~$!:@]",
        lambda match: f"&#{ord(match[0])};",
        escape_control_characters(" ".join(text.split())),
    )
