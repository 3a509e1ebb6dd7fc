"""Generating text."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from minigpt.config.factories import ModelFactory
from minigpt.model import GPT
from minigpt.model.quantize import select_inference_device
from minigpt.model.store import load_model
from minigpt.sample.chat import ChatSession
from minigpt.sample.language_model import Candidate, Generation, LanguageModel
from minigpt.sample.params import SamplingParams, check_sample_count, validate_sampling_params
from minigpt.sample.sequence import Sample
from minigpt.tokenizer import Messages, Tokenizer

__all__ = [
    "Candidate",
    "ChatSession",
    "Generation",
    "LanguageModel",
    "Sample",
    "SamplingParams",
    "generate",
    "generate_preview",
    "generate_preview_reply",
    "load",
]


def load(
    model: str | Path,
    *,
    precision: str = "auto",
    device: str = "auto",
    model_factory: ModelFactory | None = None,
) -> LanguageModel:
    """Load any MODEL for sampling: a run or model directory, or a checkpoint's directory or id.

    A model that was trained with a `model_factory` needs it again.
    """
    torch_device = select_inference_device(device, precision)
    stored = load_model(model, model_factory=model_factory)
    return LanguageModel(stored.model.to(torch_device), stored.tokenizer, precision=precision)


def generate(
    model: str | Path,
    prompt: str | Sequence[str] = "",
    *,
    n: int = 1,
    precision: str = "auto",
    device: str = "auto",
    model_factory: ModelFactory | None = None,
    on_text: Callable[[str], object] | None = None,
    **options: Any,
) -> Generation:
    """Load a MODEL and generate `n` samples of each prompt. `options` are fields of `SamplingParams`."""
    check_sample_count(prompt, n, validate_sampling_params(**options))  # before a download, not after
    language_model = load(model, precision=precision, device=device, model_factory=model_factory)
    return language_model.sample(prompt, n=n, on_text=on_text, **options)


def generate_preview(model: GPT, tokenizer: Tokenizer, prompt: str = "", **options: Any) -> str:
    """A sample from a model in training. It copies no weights, and changes neither mode nor RNG state."""
    return LanguageModel(model, tokenizer, precision="fp32").generate(prompt, **options)


def generate_preview_reply(model: GPT, tokenizer: Tokenizer, messages: Messages) -> str:
    """Like `generate_preview`, for the start of the assistant's greedy reply to `messages`."""
    return LanguageModel(model, tokenizer, precision="fp32").chat(messages, max_tokens=48, temperature=0)
