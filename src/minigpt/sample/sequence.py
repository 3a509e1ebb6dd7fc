"""One sequence in generation: its tokens, its text, its log-probabilities and its own random numbers."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from minigpt.model.ops.cpu.quantized import Vector
from minigpt.sample.detokenizer import IncrementalDetokenizer
from minigpt.sample.params import SamplingParams
from minigpt.sample.sampler import apply_penalties, compute_token_weights, sample_token
from minigpt.tokenizer import Tokenizer


@dataclass
class Sample:
    """`text` and `ids` are the new tokens only. `finish` says what ended them: length, eot or stop."""

    prompt: str
    text: str = ""
    ids: list[int] = field(default_factory=list)
    finish: str | None = None


class TokenLogProb(NamedTuple):
    """Under the model's own distribution, before penalties, temperature and filters."""

    id: int
    log_prob: float
    alternatives: list[tuple[int, float]]
    """The likeliest ids at this position, with their log-probabilities."""


class SequenceState:
    """A sample in progress. It has its own RNG, so its tokens do not depend on its batch.

    With `alternative_count`, `log_probs` gets an entry for each sampled token, an end token included. With
    `scores_prompt`, the entries start at the prompt's second token.
    """

    def __init__(
        self,
        prompt: str,
        ids: list[int],
        params: SamplingParams,
        rng: np.random.Generator,
        *,
        alternative_count: int | None = None,
        scores_prompt: bool = False,
    ) -> None:
        self.sample = Sample(prompt, finish=None if params.max_tokens or scores_prompt else "length")
        self.ids, self.prompt_length = list(ids), len(ids)  # the prompt's ids, and then the new ones
        self.params, self.rng = params, rng
        self.alternative_count, self.scores_prompt = alternative_count, scores_prompt
        self.log_probs: list[TokenLogProb] = []
        self.end_id: int | None = None
        self.detokenizer = IncrementalDetokenizer(params.stop)

    def append_token(self, logits: Vector, tokenizer: Tokenizer, block_size: int) -> str:
        """Sample a token, and return the text that has become final."""
        sample, params, logits = self.sample, self.params, logits[: tokenizer.vocab_size]
        if not params.max_tokens:
            sample.finish = "length"
            return ""
        penalized = apply_penalties(logits, self.ids, block_size, sample.ids, params)
        token = sample_token(compute_token_weights(penalized, params), self.rng)
        if self.alternative_count is not None:
            self.record_log_prob(logits, token)
        return self._append_id(token, tokenizer)

    def append_sampled_token(self, token: TokenLogProb, tokenizer: Tokenizer) -> str:
        """Like `append_token`, for a token that was sampled on the device."""
        if self.alternative_count is not None:
            self.log_probs.append(token)
        return self._append_id(token.id, tokenizer)

    def _append_id(self, token: int, tokenizer: Tokenizer) -> str:
        sample, params = self.sample, self.params
        if token in tokenizer.stop_ids and not params.ignore_eot:
            sample.finish, self.end_id, data = "eot", token, b""
        else:
            self.ids.append(token)
            sample.ids.append(token)
            sample.finish = "length" if len(sample.ids) == params.max_tokens else None
            data = tokenizer.get_token_bytes(token)
        text_delta = self.detokenizer.decode_token(data, is_last=sample.finish is not None)
        if self.detokenizer.is_stopped:
            sample.finish = "stop"
        sample.text += text_delta
        return text_delta

    def record_log_prob(self, logits: Vector, token: int) -> None:
        log_probs = logits - logits.max()
        log_probs -= np.log(np.exp(log_probs).sum())
        count = min(self.alternative_count or 0, len(logits))
        ids = np.argpartition(log_probs, -count)[-count:].tolist() if count else []
        alternatives = sorted(((id, float(log_probs[id])) for id in ids), key=lambda pair: -pair[1])
        self.log_probs.append(TokenLogProb(token, float(log_probs[token]), alternatives))
