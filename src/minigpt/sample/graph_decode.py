"""The decode step on a GPU: the forward pass and sampling as one CUDA graph.

A graph has fixed shapes, so the rows and the attended positions are rounded up to powers of two, and each
such shape is captured when it first occurs. Only the tokens and their log-probabilities leave the device.
"""

import functools
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from minigpt.device import create_autocast
from minigpt.model import GPT, KVCache
from minigpt.model.ops.cuda_graph import CudaGraph
from minigpt.sample.device_sampler import (
    apply_batch_penalties,
    encode_penalties,
    encode_settings,
    has_rank_filter,
    sample_tokens,
)
from minigpt.sample.sampler import require_finite_logit
from minigpt.sample.sequence import TokenLogProb
from minigpt.sample.slots import Slot

_MIN_BUCKET_LENGTH = 256


class _StepShape(NamedTuple):
    """Everything that a graph captures as a constant."""

    row_count: int
    length: int
    should_sort: bool
    penalty_count: int
    alternative_count: int | None


class _StaticKVCache(KVCache):
    """Row b writes one token at `positions[b]`, and the first `length` positions are returned."""

    def __init__(self, buffer: Tensor, positions: Tensor, length: int) -> None:
        super().__init__(buffer)
        self._index = positions[:, None, :, None].expand(-1, buffer.size(3), -1, buffer.size(5))
        self._end = length

    def update_layer(self, layer_index: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = self.buffer[layer_index]
        keys.scatter_(2, self._index, k)
        values.scatter_(2, self._index, v)
        return keys[:, :, : self._end], values[:, :, : self._end]


class GraphDecodeStep:
    """Holds the addresses of the weights of `model` and of the KV `buffer`: replace it with either."""

    def __init__(self, model: GPT, buffer: Tensor, vocab_size: int) -> None:
        self.model, self.buffer, self.vocab_size = model, buffer, vocab_size
        self._graphs: dict[_StepShape, CudaGraph] = {}
        self._pool = torch.cuda.graph_pool_handle() if buffer.is_cuda else None

    def decode_slots(self, slots: list[Slot]) -> list[TokenLogProb | None]:
        """Advance the first rows of the buffer by one token. A slot that is still prefilling gets None.

        The log-probability is zero for a sequence that did not ask for it.
        """
        sequences = [slot.sequence for slot in slots]
        penalties = [encode_penalties(each, self.model.config.block_size) for each in sequences]
        alternative_counts = [
            each.alternative_count for each in sequences if each.alternative_count is not None
        ]
        shape = _StepShape(
            min(_round_up(len(slots)), self.buffer.size(2)),
            min(
                _round_up(max(slot.cached_count for slot in slots) + 1, _MIN_BUCKET_LENGTH),
                self.buffer.size(4),
            ),
            any(has_rank_filter(each.params) for each in sequences),
            max(0 if each is None else _round_up(each.shape[1], _MIN_BUCKET_LENGTH) for each in penalties),
            min(max(alternative_counts), self.vocab_size) if alternative_counts else None,
        )
        inputs = [self._encode_rows(slots, shape.row_count)]
        if shape.penalty_count:
            inputs.append(_stack_penalties(penalties, shape))
        if shape not in self._graphs:
            self._graphs[shape] = CudaGraph(self.buffer.device, self._pool)
        with torch.no_grad():
            outputs = self._graphs[shape].run_function(
                functools.partial(self._compute_outputs, shape), list(map(torch.from_numpy, inputs))
            )
        return list(map(_decode_output, slots, outputs.tolist()))

    def _encode_rows(self, slots: list[Slot], row_count: int) -> NDArray[np.float64]:
        """For each row: its token id, its position, and its sampler settings."""
        rows = []
        for slot in slots:
            sequence = slot.sequence
            uniforms = (sequence.rng.random(), sequence.rng.random()) if slot.pending_count == 1 else (0, 0)
            rows.append(
                (sequence.ids[slot.end], slot.cached_count, *encode_settings(sequence.params, uniforms))
            )
        # A padding row is an idle row of the cache, whose last position `SlotTable` never reuses.
        padding = [(0, self.buffer.size(4) - 1, *rows[0][2:])] * (row_count - len(rows))
        return np.array(rows + padding, np.float64)

    def _compute_outputs(self, shape: _StepShape, rows: Tensor, penalties: Tensor | None = None) -> Tensor:
        """For each row: the token, the largest logit, and any log-probabilities followed by their ids."""
        ids, positions = rows[:, :2].long().split(1, dim=1)
        cache = _StaticKVCache(self.buffer[:, :, : shape.row_count], positions, shape.length)
        mask = torch.arange(shape.length, device=rows.device) <= positions[:, None, :, None]
        with create_autocast(rows.device, torch.float32):  # disables a caller's autocast
            states = self.model.compute_hidden_states(ids, cache, positions=positions, mask=mask)
            logits = self.model.head(states)[:, 0, : self.vocab_size]
        penalized = logits if penalties is None else apply_batch_penalties(logits, penalties)
        tokens, max_logits = sample_tokens(penalized, rows[:, 2:], should_sort=shape.should_sort)
        outputs = [tokens, max_logits]
        if shape.alternative_count is not None:
            log_probs = logits.log_softmax(1)
            outputs += [log_probs.gather(1, tokens), *log_probs.topk(shape.alternative_count)]
        return torch.cat([output.double() for output in outputs], dim=1)


def _stack_penalties(penalties: list[NDArray[np.float64] | None], shape: _StepShape) -> NDArray[np.float64]:
    """(B, 3, P). A short row is padded with its first entry, and a row without penalties changes nothing."""
    stacked = np.zeros((shape.row_count, 3, shape.penalty_count))
    stacked[:, 1] = 1
    for row, entries in zip(stacked, penalties, strict=False):
        if entries is not None:
            row[:] = entries[:, :1]
            row[:, : entries.shape[1]] = entries
    return stacked


def _decode_output(slot: Slot, output: list[float]) -> TokenLogProb | None:
    if slot.pending_count > 1:
        return None
    token, max_logit, *values = output
    require_finite_logit(max_logit)
    if slot.sequence.alternative_count is None:
        return TokenLogProb(int(token), 0.0, [])
    count = len(values) // 2
    alternatives = list(zip(map(int, values[1 + count :]), values[1 : 1 + count], strict=True))
    return TokenLogProb(int(token), values[0], alternatives[: slot.sequence.alternative_count])


def _round_up(count: int, minimum: int = 1) -> int:
    """To a power of two."""
    return max(1 << (count - 1).bit_length(), minimum)
