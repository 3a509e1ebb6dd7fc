"""Running a model on packed conversations, for the log-probabilities or scores of their labelled tokens."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import batched
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from minigpt.console import create_progress_bar
from minigpt.data.batches import Batch
from minigpt.data.conversations.packing import Example, allocate_token_values, pack_groups
from minigpt.errors import UserError
from minigpt.evaluate.text import LossTotals
from minigpt.model import GPT
from minigpt.model.custom import generate_test_ids, has_fusable_head, is_custom_model, use_eval_mode
from minigpt.model.ops import IGNORE_INDEX, compute_log_probs
from minigpt.model.ops.linear import get_matmul_dtype
from minigpt.model.quantize import cast_head
from minigpt.model.score_head import compute_scores
from minigpt.model.verify import INCOMPATIBILITY_ERRORS, is_close

_PACKING_GROUP_SIZE, _MAX_STACKED_EXAMPLES = 64, 4096


def get_packed_row_tokens(device: torch.device) -> int:
    """The token limit of a packed row. Attention scores all pairs in a row, also across its examples."""
    return 512 if device.type == "cpu" else 4096


def compute_batch_states(model: GPT, batch: Batch[Tensor]) -> Tensor:
    """The hidden states (B·T, C) of a micro-batch, packed or not."""
    if batch.position_ids is None or batch.attention_ends is None:
        return model.compute_hidden_states(batch.input_ids).flatten(0, 1)
    indices = torch.arange(batch.input_ids.size(1), device=batch.input_ids.device)
    mask = None  # a long row is usually a single example, for which the causal kernels suffice
    if len(indices) <= get_packed_row_tokens(indices.device) or batch.position_ids[0, -1] < len(indices) - 1:
        mask = (indices <= indices[:, None]) & (indices[:, None] < batch.attention_ends)
    return model.compute_hidden_states(batch.input_ids, positions=batch.position_ids[0], mask=mask)[0]


def require_packing_support(model: GPT) -> None:
    """Refuse a user's model that computes something else for the examples of a packed row than for each."""
    if not is_custom_model(model):
        return
    if not has_fusable_head(model):
        raise UserError(
            "Conversations are scored by compute_hidden_states and head.weight, which would bypass the "
            "forward or the head of this model_factory. It supports only plain text."
        )
    with use_eval_mode(model), suppress(*INCOMPATIBILITY_ERRORS):
        ids = generate_test_ids(model, 2, get_packed_row_tokens(torch.device("cpu")) // 2)
        indices = torch.arange(ids.numel(), device=ids.device)
        rows, positions = indices // ids.size(1), indices % ids.size(1)
        mask = (rows == rows[:, None]) & (positions <= positions[:, None])
        packed = model.compute_hidden_states(ids.view(1, -1), positions=positions, mask=mask)
        if is_close(packed[0], model.compute_hidden_states(ids).flatten(0, 1)):
            return
    raise UserError(
        "Conversations are packed into shared rows, and this model_factory lets one affect the next. "
        "Its layers must respect `mask` and `positions`. As it is, it supports only plain text."
    )


class Targets(NamedTuple):
    """The N labelled tokens of a micro-batch."""

    states: Tensor
    head: Tensor
    labels: Tensor
    examples: Tensor
    positions: Tensor

    def compute_log_probs(self) -> Tensor:
        return compute_log_probs(self.states, self.head, self.labels)


def select_targets(model: GPT, batch: Batch[Tensor]) -> Targets:
    """Run the model. In a batch that is not packed, `examples` and `positions` are the flat indices."""
    indices = (batch.labels.flatten() != IGNORE_INDEX).nonzero()[:, 0]
    examples, positions = (
        indices if field is None else field[0, indices]
        for field in (batch.example_indices, batch.position_ids)
    )
    states = compute_batch_states(model, batch)[indices]
    return Targets(states, model.head.weight, batch.labels.flatten()[indices], examples, positions)


@torch.no_grad()
def compute_token_values(model: GPT, examples: Sequence[Example], *, scores: bool = False) -> np.ndarray:
    """(examples, positions): each label's log-probability, or the score head's output there; else zero.

    It runs on the model's device, under the caller's autocast.
    """
    head = model.head.weight if scores else cast_head(model.head.weight, get_matmul_dtype(model.head.weight))
    values = allocate_token_values(examples)
    for start in create_progress_bar(
        "Evaluating", iterable=range(0, len(examples), _PACKING_GROUP_SIZE), delay=2
    ):
        groups = [
            [examples[index]] for index in range(start, min(start + _PACKING_GROUP_SIZE, len(examples)))
        ]
        batch = pack_groups(groups, get_packed_row_tokens(head.device), len(groups))
        for row in batch.map_arrays(
            lambda array: torch.from_numpy(array).to(head.device)
        ).split_micro_batches(1):
            targets = select_targets(model, row)._replace(head=head)
            outputs = compute_scores(model, targets.states) if scores else targets.compute_log_probs()
            values[start + targets.examples.cpu().numpy(), targets.positions.cpu().numpy()] = (
                outputs.cpu().numpy()
            )
    return values


def score_examples(model: GPT, examples: Sequence[Example], byte_lengths: np.ndarray) -> LossTotals:
    """The totals over the labelled tokens."""
    nats, token_count, byte_count = 0.0, 0, 0
    for chunk in batched(examples, _MAX_STACKED_EXAMPLES):
        nats -= compute_token_values(model, chunk).sum(dtype=np.float64)
        targets = np.concatenate([example.labels[example.labels != IGNORE_INDEX] for example in chunk])
        token_count, byte_count = token_count + len(targets), byte_count + int(byte_lengths[targets].sum())
    return LossTotals(float(nats), token_count, byte_count)
