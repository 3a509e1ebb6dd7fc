"""The settings of sampling, with their defaults."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt, PositiveInt, ValidationError

from minigpt.config.limits import MAX_GENERATED_TOKENS, MAX_SAMPLE_TOKENS, MAX_SAMPLES, Seed
from minigpt.config.section import Section
from minigpt.errors import UserError


class SamplingParams(Section):
    max_tokens: Annotated[int, Field(ge=0, le=MAX_SAMPLE_TOKENS)] = 200
    """The most new tokens in a sample."""
    temperature: Annotated[float, Field(ge=0, le=1_000_000)] = 0.8
    """What the logits are divided by. 0 always takes the likeliest token."""
    top_k: NonNegativeInt | None = None
    """Draw from the k likeliest tokens only. 0 is off."""
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    """Draw from the fewest tokens whose probabilities add up to p."""
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    """Draw from the tokens that are at least this share as likely as the likeliest."""
    repetition_penalty: Annotated[float, Field(ge=0.001, le=1000)] = 1.0
    """Above 1, makes the tokens of the last context's length less likely. 1 is off."""
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] = 0.0
    """Subtracted from a token's logit for each time that it has been generated."""
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] = 0.0
    """Subtracted from a token's logit if it has been generated."""
    stop: Sequence[Annotated[str, Field(min_length=1)]] = ()
    """End a sample before the first of these strings."""
    ignore_eot: bool = False
    """Continue past the end-of-text token."""
    seed: Seed | None = None
    """Makes the samples repeatable. By default each call draws a new one."""
    stride: PositiveInt | None = None
    """How many of the oldest tokens a full context drops at once. By default half of it."""
    cache: bool = True
    """Use the KV cache. Without it, the result is the same and takes longer."""


def validate_sampling_params(**settings: Any) -> SamplingParams:
    """`SamplingParams` from keyword arguments. One message reports every invalid value."""
    if isinstance(stop := settings.get("stop"), str) or stop is None:
        settings["stop"] = [] if stop is None else [stop]
    try:
        return SamplingParams(**settings)
    except ValidationError as error:
        problems = [
            f"there is no option {each['loc'][0]} (use {', '.join(SamplingParams.model_fields)})"
            if each["type"] == "extra_forbidden"
            else f"{each['loc'][0]} is {each['input']!r}, but {each['msg'].lower().removeprefix('input ')}"
            for each in error.errors()
        ]
        raise UserError(f"Cannot sample: {'; '.join(problems)}.") from None


def check_sample_count(prompts: str | Sequence[str], n: int, params: SamplingParams) -> None:
    """Reject `n` samples of each of `prompts` if they exceed the limits of one call."""
    sample_count = n * (1 if isinstance(prompts, str) else len(prompts))
    if n < 1 or sample_count > MAX_SAMPLES:
        raise UserError(f"Cannot make {sample_count:,} samples. Ask for 1 to {MAX_SAMPLES:,} in one call.")
    if sample_count * params.max_tokens > MAX_GENERATED_TOKENS:
        raise UserError(
            f"Cannot make {sample_count:,} samples of {params.max_tokens:,} tokens: one call generates at "
            f"most {MAX_GENERATED_TOKENS:,} tokens. Lower n or max_tokens."
        )
