"""A model with its tokenizer: text in, text out."""

import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from minigpt.console import log_info
from minigpt.errors import UserError
from minigpt.model import GPT, KVCache
from minigpt.model.custom import is_custom_model
from minigpt.model.ops.cpu.quantized import Vector
from minigpt.model.quantize import select_fastest_precision, select_inference_device
from minigpt.sample.chat import ChatSession
from minigpt.sample.custom_decoder import CustomDecoder, require_custom_precision
from minigpt.sample.decoder import Decoder
from minigpt.sample.engine import Engine
from minigpt.sample.params import SamplingParams, check_sample_count, validate_sampling_params
from minigpt.sample.sampler import apply_penalties, compute_token_weights
from minigpt.sample.sequence import Sample, SequenceState
from minigpt.tokenizer import Messages, Tokenizer


@dataclass(frozen=True)
class Generation:
    samples: list[Sample]
    tokens_per_second: float  # new tokens of all samples, over the time including prefill
    seed: int
    precision: str


@dataclass(frozen=True)
class Candidate:
    id: int
    text: str
    probability: float


class LanguageModel:
    """Samples from `model` with its current weights, on its device, and does not modify it.

    The `options` of the methods are the fields of `SamplingParams`.
    """

    def __init__(self, model: GPT, tokenizer: Tokenizer, *, precision: str = "auto") -> None:
        if tokenizer.vocab_size > model.config.vocab_size:
            raise UserError(
                f"The tokenizer has {tokenizer.vocab_size:,} ids, but the model only "
                f"{model.config.vocab_size:,}. Use the tokenizer that it was trained with."
            )
        device = select_inference_device(str(model.head.weight.device.type), precision)
        self.model = model
        self.tokenizer = tokenizer
        self._decoder: Decoder
        if is_custom_model(model):
            require_custom_precision(precision)
            self._decoder = CustomDecoder(model)
        else:
            self._decoder = Decoder(
                model, select_fastest_precision(device) if precision == "auto" else precision
            )
        self.precision = self._decoder.precision

    def generate(self, prompt: str = "", **options: Any) -> str:
        """The text that follows `prompt`."""
        return "".join(self.stream(prompt, **options))

    def stream(self, prompt: str = "", **options: Any) -> Iterator[str]:
        """The text that follows `prompt`, incrementally."""
        params = validate_sampling_params(**options)
        sequences, _ = self._create_sequences([prompt], 1, params)
        return (event.text for event in self.create_engine().generate_tokens(sequences) if event.text)

    def sample(
        self,
        prompts: str | Sequence[str] = "",
        *,
        n: int = 1,
        on_text: Callable[[str], object] | None = None,
        **options: Any,
    ) -> Generation:
        """`n` samples of each prompt, generated in batches. `on_text` streams the text of a single sample."""
        params, start_time = validate_sampling_params(**options), time.perf_counter()
        sequences, seed = self._create_sequences(
            [prompts] if isinstance(prompts, str) else prompts, n, params
        )
        if on_text and len(sequences) > 1:
            raise UserError("on_text streams one sample. Give one prompt and n=1, or omit on_text.")
        by_length = sorted(sequences, key=lambda sequence: len(sequence.ids))  # less padding in a batch
        for event in self.create_engine().generate_tokens(by_length):
            if on_text and event.text:
                on_text(event.text)
        samples = [sequence.sample for sequence in sequences]
        tokens_per_second = sum(len(sample.ids) for sample in samples) / (time.perf_counter() - start_time)
        return Generation(samples, tokens_per_second, seed, self.precision)

    def chat(self, messages: Messages, **options: Any) -> str:
        """The assistant's reply to `messages`, each a dict with a `role` and a `content`."""
        return "".join(self.create_chat_session().stream_reply(messages, **options))

    def create_chat_session(self) -> ChatSession:
        """A session streams replies, and reuses its KV cache between the turns of one conversation."""
        return ChatSession(self.create_engine())

    def create_engine(self, *, min_row_count: int = 1) -> Engine:
        """An engine with a KV cache of its own. It shares the packed weights."""
        return Engine(self._decoder, self.tokenizer, min_row_count=min_row_count)

    def probabilities(self, prompt: str = "", **options: Any) -> Vector:
        """The probability of each id to follow `prompt`: the model's own, unless `options` reshape it."""
        params, ids = validate_sampling_params(**{"temperature": 1.0, **options}), self._encode_prompt(prompt)
        cache = KVCache(self._decoder.allocate_buffer(1, len(ids)))
        logits = self._decoder.compute_logits([ids], cache)[0, 0, : self.tokenizer.vocab_size]
        weights = compute_token_weights(apply_penalties(logits, ids, len(ids), [], params), params)
        return weights / weights.sum()

    def next_tokens(self, prompt: str = "", count: int = 10, **options: Any) -> list[Candidate]:
        """The `count` likeliest tokens to follow `prompt`."""
        if count < 1:
            raise UserError(f"Cannot list {count} tokens. Ask for 1 or more.")
        probabilities = self.probabilities(prompt, **options)
        ids = np.argsort(-probabilities, kind="stable")[:count].tolist()
        texts = [self.tokenizer.get_token_bytes(id).decode(errors="backslashreplace") for id in ids]
        return [Candidate(id, text, float(probabilities[id])) for id, text in zip(ids, texts, strict=True)]

    def _create_sequences(
        self, prompts: Sequence[str], n: int, params: SamplingParams
    ) -> tuple[list[SequenceState], int]:
        check_sample_count(prompts, n, params)
        seed = secrets.randbits(32) if params.seed is None else params.seed
        starts = [start for prompt in prompts for start in [(prompt, self._encode_prompt(prompt))] * n]
        rngs = np.random.default_rng(seed).spawn(len(starts))
        return [SequenceState(*start, params, rng) for start, rng in zip(starts, rngs, strict=True)], seed

    def _encode_prompt(self, prompt: str) -> list[int]:
        ids, block_size = self.tokenizer.encode_with_bos(prompt), self.model.config.block_size
        if len(ids) > block_size:
            log_info(
                f"The prompt has {len(ids):,} tokens and the context {block_size:,}; its start is cropped."
            )
        return ids[-block_size:] or [get_start_id(self.tokenizer)]


def get_start_id(tokenizer: Tokenizer) -> int:
    """The context for an empty prompt: the start of a document, or else of a line."""
    if tokenizer.eot_id is not None:
        return tokenizer.eot_id
    try:
        return (tokenizer.encode("\n") or [0])[-1]
    except UserError:
        return 0
