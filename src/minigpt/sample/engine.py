"""The generation engine: continuous batching with chunked prefill, behind `sample`, `chat` and `serve`."""

import copy
from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from minigpt.model import GPT
from minigpt.model.cache import RaggedKVCache
from minigpt.sample.decoder import Decoder
from minigpt.sample.graph_decode import GraphDecodeStep
from minigpt.sample.sequence import SequenceState
from minigpt.sample.slots import Slot, SlotTable, get_window_start
from minigpt.tokenizer import Tokenizer
from minigpt.tokenizer.chat_template import count_common_prefix

_PREFILL_TOKENS = 512  # per forward pass, which bounds its memory and the delay of the other sequences
_MAX_PADDING_RATIO = 1.5
_MIN_SHARED_TOKENS = 16  # a shorter common prefix does not repay a separate forward pass


class TokenEvent(NamedTuple):
    """`sequence` has sampled a token or finished."""

    sequence: SequenceState
    text: str
    """The text that has become final, which may be empty."""


class Engine:
    """Sequences join and leave between steps. A prompt must fit the context. Use it from one thread.

    Up to `min_row_count` rows of KV cache are allocated even for fewer sequences, to keep earlier prompts.
    """

    def __init__(self, decoder: Decoder, tokenizer: Tokenizer, *, min_row_count: int = 1) -> None:
        self.decoder, self.tokenizer, self.block_size = decoder, tokenizer, decoder.model.config.block_size
        self._slots = SlotTable(decoder.model.config, decoder.allocate_buffer(0, 0), min_row_count)
        self._graph_step: GraphDecodeStep | None = None
        self._waiting: deque[SequenceState] = deque()
        self._was_prefill = False

    @property
    def sequence_count(self) -> int:
        """Waiting and active."""
        return len(self._waiting) + len(self._slots.active)

    def add_sequence(self, sequence: SequenceState) -> None:
        if sequence.sample.finish is None:
            self._waiting.append(sequence)

    def remove_sequences(self, sequences: Iterable[SequenceState]) -> None:
        """Free their slots. Those that are not in the engine are ignored."""
        removed = set(sequences)
        self._waiting = deque(sequence for sequence in self._waiting if sequence not in removed)
        for slot in [slot for slot in reversed(self._slots.active) if slot.sequence in removed]:
            self._slots.release_slot(slot)

    def reset_state(self) -> None:
        """Discard every sequence and the KV cache."""
        self._waiting.clear()
        self._slots = SlotTable(
            self._slots.config, self.decoder.allocate_buffer(0, 0), self._slots.min_row_count
        )
        self._graph_step = None

    def update_weights(self, model: GPT) -> None:
        """Sample from `model` from now on. Unfinished sequences are prefilled again."""
        sequences = [*(slot.sequence for slot in self._slots.active), *self._waiting]
        for slot in filter(_is_scoring, self._slots.active):
            slot.sequence.log_probs.clear()
        self.decoder = copy.copy(self.decoder)  # other engines keep the weights that filled their caches
        self.decoder.update_weights(model)
        self.reset_state()
        self._waiting.extend(sequences)

    def generate_tokens(self, sequences: list[SequenceState]) -> Iterator[TokenEvent]:
        """Run until `sequences` are finished. Any unfinished earlier sequences are removed first."""
        self.remove_sequences([*self._waiting, *(slot.sequence for slot in self._slots.active)])
        for sequence in sequences:
            self.add_sequence(sequence)
        while self.sequence_count:
            yield from self.run_step()

    def run_step(self) -> list[TokenEvent]:
        """One forward pass. While some sequences prefill and others decode, the two kinds alternate."""
        self._admit_sequences()
        if not (active := self._slots.active):
            return []
        decoding_count = max_length = 0
        for slot in active:
            length = len(slot.sequence.ids)
            if (
                start := get_window_start(length, self.block_size, slot.sequence.params.stride)
            ) != slot.start:
                slot.start = slot.end = start
            decoding_count, max_length = (
                decoding_count + (length - slot.end == 1),
                max(max_length, length - start),
            )
        if max_length > self._slots.capacity:
            self._reserve_space(len(active))
        if not self.decoder.has_kv_cache:
            return self._run_rows(0, [active[0].pending_count])
        should_decode = decoding_count == len(active) or (decoding_count and self._was_prefill)
        first_row, counts = (0, []) if should_decode else self._plan_prefill()
        self._was_prefill = bool(counts)
        # In a decode step, a sequence that is still prefilling advances by one token of its prompt.
        if (
            not counts
            and self.decoder.uses_graphs
            and self.decoder.can_batch
            and not any(map(_is_scoring, active))
        ):
            return self._run_graph_step()
        return self._run_rows(first_row, counts or [1] * len(active))

    def _admit_sequences(self) -> None:
        active = self._slots.active
        if not self._waiting:
            return
        sequences = [slot.sequence for slot in active]
        max_length = max((each.prompt_length + each.params.max_tokens for each in sequences), default=0)
        for sequence in self._waiting:
            max_length = max(max_length, sequence.prompt_length + sequence.params.max_tokens)
            if sequences and len(sequences) >= self.decoder.get_max_batch_size(max_length):
                break
            sequences.append(sequence)
        admitted = [self._waiting.popleft() for _ in sequences[len(active) :]]
        self._reserve_space(len(sequences), admitted)
        for sequence in admitted:
            self._slots.acquire_slot(sequence)

    def _reserve_space(self, row_count: int, admitted: Iterable[SequenceState] = ()) -> None:
        sequences = (*(slot.sequence for slot in self._slots.active), *admitted)
        if self.decoder.uses_graphs:  # reserve the final length, since a new buffer needs new graphs
            length = min(
                max(each.prompt_length + each.params.max_tokens for each in sequences), self.block_size
            )
        else:
            length = min(max(len(sequence.ids) for sequence in sequences), self.block_size)
        self._slots.reserve_space(row_count, length, self.decoder.get_max_rows(length))

    def _plan_prefill(self) -> tuple[int, list[int]]:
        """The first of some adjacent rows, and the number of tokens that each is to prefill."""
        first_row, counts, active = 0, list[int](), self._slots.active
        for row, slot in enumerate(active):
            if slot.pending_count > 1:
                self._slots.reuse_prefix(row)
            count = min(slot.pending_count, _PREFILL_TOKENS)
            if not counts:
                first_row, counts = row, [count] if count > 1 else []
                continue
            padded_count = (len(counts) + 1) * max(count, *counts)
            if (
                count == 1
                or padded_count > min(_PREFILL_TOKENS, _MAX_PADDING_RATIO * (sum(counts) + count))
                or any(_should_prefill_apart(other, slot) for other in active[first_row:row])
            ):
                break
            counts.append(count)
        return first_row if counts else 0, counts

    def _run_rows(self, first_row: int, counts: list[int]) -> list[TokenEvent]:
        slots, events = self._slots.active[first_row : first_row + len(counts)], []
        rows = [
            slot.sequence.ids[slot.end : slot.end + count] for slot, count in zip(slots, counts, strict=True)
        ]
        if len(slots) == 1:
            cache = self._slots.get_row_cache(first_row)
        else:
            buffer = self._slots.buffer[:, :, first_row : first_row + len(slots)]
            cache = RaggedKVCache(buffer, [slot.cached_count for slot in slots], counts)
        logits = self.decoder.compute_logits(rows, cache, all_positions=_is_scoring(slots[0]))
        for slot, count, row_logits in zip(slots, counts, logits, strict=True):
            sequence = slot.sequence
            if _is_scoring(slot):
                targets = sequence.ids[slot.end + 1 : slot.end + count + 1]
                for position_logits, target in zip(row_logits, targets, strict=False):
                    sequence.record_log_prob(position_logits[: self.tokenizer.vocab_size], target)
            slot.end += count
            if not slot.pending_count:
                text = sequence.append_token(row_logits[-1], self.tokenizer, self.block_size)
                events.append(TokenEvent(sequence, text))
        self._finish_step(slots, events)
        return events

    def _run_graph_step(self) -> list[TokenEvent]:
        slots, buffer, events = list(self._slots.active), self._slots.buffer, []
        if self._graph_step is None or self._graph_step.buffer is not buffer:
            self._graph_step = GraphDecodeStep(self.decoder.model, buffer, self.tokenizer.vocab_size)
        with self.decoder.lock:
            tokens = self._graph_step.decode_slots(slots)
        for slot, token in zip(slots, tokens, strict=True):
            slot.end += 1
            if token:
                events.append(
                    TokenEvent(slot.sequence, slot.sequence.append_sampled_token(token, self.tokenizer))
                )
        self._finish_step(slots, events)
        return events

    def _finish_step(self, slots: list[Slot], events: list[TokenEvent]) -> None:
        for slot in reversed(slots):
            sequence = slot.sequence
            is_cached = sequence.params.cache and self.decoder.has_kv_cache
            if not is_cached and any(event.sequence is sequence for event in events):
                slot.end = slot.start
            if sequence.sample.finish:
                self._slots.release_slot(slot)


def _is_scoring(slot: Slot) -> bool:
    """Whether the logits of every pending token are needed."""
    return slot.sequence.scores_prompt and not slot.sequence.sample.ids


def _should_prefill_apart(earlier: Slot, slot: Slot) -> bool:
    """A prompt is scored alone, and waits for an earlier prompt whose prefix it can then copy."""
    if _is_scoring(earlier) or _is_scoring(slot):
        return True
    if slot.sequence.sample.ids or not slot.sequence.params.cache:
        return False
    shared_count = count_common_prefix(earlier.sequence.ids, slot.sequence.ids) - slot.end
    return shared_count >= min(_MIN_SHARED_TOKENS, slot.pending_count)
