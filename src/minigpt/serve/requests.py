"""The request bodies, their limits, and their conversion to sequences."""

import json
from bisect import bisect_right
from itertools import accumulate
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from minigpt.errors import UserError
from minigpt.sample.chat import encode_recent_turns
from minigpt.sample.language_model import get_start_id
from minigpt.sample.params import SamplingParams
from minigpt.sample.sequence import SequenceState
from minigpt.serve.errors import ApiError
from minigpt.tokenizer import Tokenizer

MAX_BODY_BYTES = 2**22
MAX_CHOICES = 64  # prompts times n
MAX_NEW_TOKENS = 32_768
DEFAULT_CHAT_TOKENS = 2048
_MAX_CHARS_PER_TOKEN = (
    64  # a text beyond this many per position of the context is refused without encoding it
)

# These fields of OpenAI's API cannot change a result.
_IGNORED_FIELDS = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "parallel_tool_calls", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
}
# These are unsupported, except with the values that turn them off.
_NEUTRAL_VALUES: dict[str, list[Any]] = {
    "best_of": [1],
    "suffix": [""],
    "logit_bias": [{}],
    "tools": [[]],
    "functions": [[]],
    "tool_choice": ["none", "auto"],
    "function_call": ["none", "auto"],
    "modalities": [["text"]],
    "response_format": [{"type": "text"}],
    "reasoning_effort": ["none"],
    "verbosity": ["medium"],
}

type _StopString = Annotated[str, Field(min_length=1, max_length=256)]
type _TokenCount = Annotated[int, Field(ge=0, le=MAX_NEW_TOKENS)]
type _AlternativeCount = Annotated[int, Field(ge=0, le=20)]


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class _StreamOptions(_Body):
    include_usage: bool = False
    include_obfuscation: bool = False


class GenerationRequest(_Body):
    """`SamplingParams` validates the ranges of the fields that it shares."""

    model: str | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: _StopString | Annotated[list[_StopString], Field(max_length=16)] = []
    temperature: float = 1.0
    top_p: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    # Extensions, under the names that other servers use.
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    ignore_eos: bool = False

    def create_sequences(self, tokenizer: Tokenizer, block_size: int) -> list[SequenceState]:
        """`n` for each prompt, in the order of the response's choices."""
        raise NotImplementedError

    def _replicate_prompts(
        self, prompts: list[tuple[str, list[int]]], max_tokens: int, **options: Any
    ) -> list[SequenceState]:
        fields = self.model_dump(include=set(SamplingParams.model_fields) - {"seed", "stop", "max_tokens"})
        stop = [self.stop] if isinstance(self.stop, str) else self.stop
        try:
            params = SamplingParams(**fields, stop=stop, max_tokens=max_tokens, ignore_eot=self.ignore_eos)
        except ValidationError as error:
            raise _convert_validation_error(error) from None
        seed = None if self.seed is None else self.seed % 2**64
        return [
            SequenceState(text, ids, params, rng, **options)
            for text, ids in prompts
            for rng in np.random.default_rng(seed).spawn(self.n)
        ]


class CompletionRequest(GenerationRequest):
    prompt: str | list[str] | list[int] | list[list[int]] = ""
    max_tokens: _TokenCount = 16
    echo: bool = False
    logprobs: _AlternativeCount | None = None

    def create_sequences(self, tokenizer: Tokenizer, block_size: int) -> list[SequenceState]:
        is_single = isinstance(self.prompt, str) or all(isinstance(item, int) for item in self.prompt)
        prompts: list[Any] = [self.prompt] if is_single else list(self.prompt)
        if len(prompts) * self.n > MAX_CHOICES:
            raise ApiError(400, f"The number of prompts times n must be at most {MAX_CHOICES}.", "n")
        return self._replicate_prompts(
            [_encode_prompt(prompt, tokenizer, block_size) for prompt in prompts],
            self.max_tokens,
            alternative_count=self.logprobs,
            scores_prompt=self.echo and self.logprobs is not None,
        )


class _TextPart(BaseModel):
    type: Literal["text"]
    text: str


class _Message(_Body):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_TextPart]
    # A client may send a response's message back, with these empty.
    name: None = None
    refusal: None = None
    audio: None = None
    function_call: None = None
    tool_calls: Annotated[list[Any], Field(max_length=0)] | None = None
    annotations: list[Any] | None = None

    def convert_to_dict(self) -> dict[str, str]:
        content = (
            self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)
        )
        return {"role": "system" if self.role == "developer" else self.role, "content": content}


class ChatRequest(GenerationRequest):
    messages: Annotated[list[_Message], Field(min_length=1, max_length=4096)]
    max_completion_tokens: _TokenCount | None = None
    max_tokens: _TokenCount = DEFAULT_CHAT_TOKENS
    logprobs: bool = False
    top_logprobs: _AlternativeCount = 0
    truncation: Literal["auto", "disabled"] = "disabled"
    """auto drops the oldest turns that do not fit."""

    def create_sequences(self, tokenizer: Tokenizer, block_size: int) -> list[SequenceState]:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs=true.", "top_logprobs")
        messages = [message.convert_to_dict() for message in self.messages]
        max_tokens = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        sizes = accumulate(len(message["content"]) for message in reversed(messages))
        if (count := bisect_right(list(sizes), _MAX_CHARS_PER_TOKEN * block_size)) < len(messages):
            if self.truncation == "disabled" or not count:
                raise _build_length_error("messages", block_size - 1)
            messages = [message for message in messages[:1] if message["role"] == "system"] + messages[
                -count:
            ]
        try:
            if self.truncation == "auto":
                ids, _ = encode_recent_turns(tokenizer, messages, block_size, max_tokens)
            else:
                ids = tokenizer.encode_chat(messages, add_generation_prompt=True)
        except UserError as error:
            raise ApiError(400, str(error), "messages") from error
        if not 0 < len(ids) < block_size:
            raise _build_length_error("messages", block_size - 1)
        return self._replicate_prompts(
            [("", ids)],
            min(max_tokens, block_size - len(ids)),
            alternative_count=self.top_logprobs if self.logprobs else None,
        )


def parse_request[Request: GenerationRequest](body: bytes, request_class: type[Request]) -> Request:
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"The body is not valid JSON: {error}") from error
    if not isinstance(fields, dict):
        raise ApiError(400, "The body must be a JSON object.")
    fields = {
        name: value
        for name, value in fields.items()
        if not (value is None or name in _IGNORED_FIELDS or value in _NEUTRAL_VALUES.get(name, ()))
    }
    try:
        return request_class.model_validate(fields)
    except ValidationError as error:
        raise _convert_validation_error(error) from None


def _convert_validation_error(error: ValidationError) -> ApiError:
    """For a union, the member that matched furthest gives the most specific message."""
    problem = max(error.errors(include_input=False)[:8], key=lambda problem: len(problem["loc"]))
    # A location also names union members, such as `str` and `list[int]`.
    parts = [str(part) for part in problem["loc"] if part != "str" and not set(str(part)) & set("[-")]
    param = ".".join(parts)[:100]
    if problem["type"] == "extra_forbidden":
        return ApiError(400, f"{param} is not supported.", param, "unsupported_parameter")
    return ApiError(400, f"{param}: {problem['msg']}.", param)


def _encode_prompt(prompt: str | list[int], tokenizer: Tokenizer, block_size: int) -> tuple[str, list[int]]:
    if len(prompt) > block_size * (_MAX_CHARS_PER_TOKEN if isinstance(prompt, str) else 1):
        raise _build_length_error("prompt", block_size)
    if not isinstance(prompt, str):
        if not all(0 <= id < tokenizer.vocab_size for id in prompt):
            raise ApiError(400, f"Token ids must be from 0 to {tokenizer.vocab_size - 1}.", "prompt")
        return tokenizer.decode(prompt), prompt or [get_start_id(tokenizer)]
    try:
        ids = tokenizer.encode_with_bos(prompt)
    except UserError as error:
        raise ApiError(400, str(error), "prompt") from error
    if len(ids) > block_size:
        raise _build_length_error("prompt", block_size)
    return prompt, ids or [get_start_id(tokenizer)]


def _build_length_error(param: str, limit: int) -> ApiError:
    message = f"{param} must have at most {limit:,} tokens, to fit the model's context."
    return ApiError(400, message, param, "context_length_exceeded")
