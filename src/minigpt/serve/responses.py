"""Response bodies. A whole response is one update that spans all tokens, so it equals the streamed one."""

import secrets
import time
from abc import ABC, abstractmethod
from typing import Any

from minigpt.sample.sequence import SequenceState, TokenLogProb
from minigpt.serve.requests import ChatRequest, CompletionRequest, GenerationRequest
from minigpt.serve.worker import Update
from minigpt.tokenizer import Tokenizer

type Json = dict[str, Any]

_FINISH_REASONS = {"eot": "stop", "stop": "stop", "length": "length", None: None}


class ResponseBuilder(ABC):
    def __init__(
        self,
        request: GenerationRequest,
        model_name: str,
        tokenizer: Tokenizer,
        sequences: list[SequenceState],
    ) -> None:
        self.request, self.tokenizer, self.sequences = request, tokenizer, sequences
        is_chat = isinstance(request, ChatRequest)
        kind = f"chat.completion{'.chunk' * request.stream}" if is_chat else "text_completion"
        self.header: Json = {"id": f"{'chat' * is_chat}cmpl-{secrets.token_hex(12)}", "object": kind}
        self.header |= {"created": int(time.time()), "model": model_name}
        self._sent_counts: dict[int, int] = {}  # by choice, its log-probabilities so far

    def build_whole_body(self) -> Json:
        """Call this once every sequence has finished."""
        choices = [
            self._build_choice(Update(index, each.sample.text, len(each.log_probs), each.sample.finish))
            for index, each in enumerate(self.sequences)
        ]
        return self.build_usage_body() | {"choices": choices}

    def build_chunk(self, update: Update) -> Json:
        return self.header | {"choices": [self._build_choice(update)]}

    def build_usage_body(self) -> Json:
        prompt_count = sum(sequence.prompt_length for sequence in self.sequences[:: self.request.n])
        new_count = sum(len(each.sample.ids) + (each.end_id is not None) for each in self.sequences)
        usage = {"prompt_tokens": prompt_count, "completion_tokens": new_count}
        return self.header | {"choices": [], "usage": usage | {"total_tokens": prompt_count + new_count}}

    def _build_choice(self, update: Update) -> Json:
        index, sequence = update.choice_index, self.sequences[update.choice_index]
        entries = sequence.log_probs[self._sent_counts.get(index, 0) : update.log_prob_count]
        is_first, self._sent_counts[index] = index not in self._sent_counts, update.log_prob_count
        choice = {"index": index, "finish_reason": _FINISH_REASONS[update.finish], "logprobs": None}
        return choice | self._build_content(sequence, update, entries, is_first)

    @abstractmethod
    def _build_content(
        self, sequence: SequenceState, update: Update, entries: list[TokenLogProb], is_first: bool
    ) -> Json: ...

    def _format_token(self, id: int) -> str:
        """A token that is not whole characters is written as its bytes, as OpenAI does."""
        data = self.tokenizer.get_token_bytes(id)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class ChatResponseBuilder(ResponseBuilder):
    def _build_content(
        self, sequence: SequenceState, update: Update, entries: list[TokenLogProb], is_first: bool
    ) -> Json:
        message = {"content": update.text} | ({"role": "assistant"} if is_first else {})
        content: Json = {"delta" if self.request.stream else "message": message}
        if sequence.alternative_count is not None:
            tokens = [
                self._describe_token(id, log_prob)
                | {"top_logprobs": [self._describe_token(*pair) for pair in alternatives]}
                for id, log_prob, alternatives in (entries[:-1] if update.finish == "eot" else entries)
            ]
            content["logprobs"] = {"content": tokens, "refusal": None}
        return content

    def _describe_token(self, id: int, log_prob: float) -> Json:
        data = self.tokenizer.get_token_bytes(id)
        return {"token": self._format_token(id), "logprob": log_prob, "bytes": list(data)}


class CompletionResponseBuilder(ResponseBuilder):
    """An end token has an entry in `logprobs`: evaluation harnesses drop the last entry of an echo."""

    request: CompletionRequest

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._offsets = [0 if self.request.echo else len(each.sample.prompt) for each in self.sequences]

    def _build_content(
        self, sequence: SequenceState, update: Update, entries: list[TokenLogProb], is_first: bool
    ) -> Json:
        echoes_prompt = is_first and self.request.echo
        content: Json = {"text": sequence.sample.prompt + update.text if echoes_prompt else update.text}
        if sequence.alternative_count is None:
            return content
        ids = [entry.id for entry in entries]
        log_probs: list[float | None] = [entry.log_prob for entry in entries]
        alternatives: list[Json | None] = [
            {self._format_token(id): value for id, value in (*entry.alternatives, entry[:2])}
            for entry in entries
        ]
        if echoes_prompt:  # nothing predicts the first token
            ids, log_probs, alternatives = [sequence.ids[0], *ids], [None, *log_probs], [None, *alternatives]
        logprobs = {"tokens": list(map(self._format_token, ids)), "token_logprobs": log_probs}
        offsets = self._advance_offsets(update.choice_index, ids, echoes_prompt)
        return content | {"logprobs": logprobs | {"top_logprobs": alternatives, "text_offset": offsets}}

    def _advance_offsets(self, index: int, ids: list[int], echoes_prompt: bool) -> list[int]:
        """Each token's offset in characters, counted by the bytes that begin one. An added BOS has none."""
        offsets, prompt = [], self.sequences[index].sample.prompt
        for position, data in enumerate(map(self.tokenizer.get_token_bytes, ids)):
            offsets.append(self._offsets[index])
            if position or not echoes_prompt or prompt.encode().startswith(data):
                self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in data)
        return offsets
