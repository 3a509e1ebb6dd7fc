"""The log-likelihood of continuations, with every shared prefix computed once.

All sequences form one prefix tree, which runs through the model in depth-first order, a chunk at a time and
without padding. Between chunks, the KV cache keeps only the ancestors of the next token.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from minigpt.console import create_progress_bar
from minigpt.data.conversations.packing import Example, PackedRow
from minigpt.model import GPT, KVCache
from minigpt.model.cache import allocate_kv_buffer
from minigpt.model.custom import compute_logits, has_fusable_head
from minigpt.model.ops import IGNORE_INDEX
from minigpt.model.ops.linear import get_matmul_dtype, matmul
from minigpt.model.quantize import cast_head
from minigpt.model.verify import INCOMPATIBILITY_ERRORS, generate_probe_ids, is_close, open_probe

# Attention scores all pairs in a chunk, most of them masked, while a smaller chunk slows the matmuls.
_CPU_CHUNK_TOKENS, _GPU_CHUNK_TOKENS = 256, 4096
_HEAD_ROWS = 512
_CPU_SOFTMAX_ROWS = 16  # their fp32 logits fit a CPU's cache


class Request(NamedTuple):
    """`ids` has at most `block_size + 1` tokens. The last `target_count` are scored, but never the first."""

    ids: list[int]
    target_count: int


class Likelihoods(NamedTuple):
    """One item per request."""

    log_likelihoods: np.ndarray
    is_greedy: np.ndarray
    """Whether every target is the most probable token at its position."""


@torch.no_grad()
def compute_likelihoods(model: GPT, requests: Sequence[Request], description: str = "Scoring") -> Likelihoods:
    """It runs on the model's device, under the caller's autocast."""
    if not requests:
        return Likelihoods(np.zeros(0), np.zeros(0, bool))
    device = model.head.weight.device
    is_fused = has_fusable_head(model)
    if is_fused and _verify_prefix_sharing(model, max(len(request.ids) for request in requests)):
        tree, nodes = _build_prefix_tree(requests)
        chunks = _iterate_tree_states(
            model, tree, _CPU_CHUNK_TOKENS if device.type == "cpu" else _GPU_CHUNK_TOKENS
        )
        node_count = len(tree.input_ids)
    else:
        ends = np.cumsum([len(request.ids) - 1 for request in requests])
        nodes = np.concatenate(
            [np.arange(end - count, end) for end, (_, count) in zip(ends, requests, strict=True)]
        )
        chunks = (_compute_plain_states(model, request) for request in requests)
        node_count = int(ends[-1])

    # Target i is the token `labels[i]`, which the hidden state of `nodes[i]` predicts.
    labels = np.concatenate([request.ids[-request.target_count :] for request in requests])
    log_probs, is_greedy = np.empty(len(labels)), np.empty(len(labels), bool)
    order, start = nodes.argsort(), 0
    sorted_nodes = nodes[order]
    head = cast_head(model.head.weight, get_matmul_dtype(model.head.weight)) if is_fused else None
    with create_progress_bar(description, node_count, unit="token", delay=2) as bar:
        for states in chunks:
            for offset in range(0, len(states), _HEAD_ROWS):
                part = states[offset : offset + _HEAD_ROWS]
                targets = order[slice(*sorted_nodes.searchsorted([start, start + len(part)]))]
                if len(targets):
                    log_probs[targets], is_greedy[targets] = _score_targets(
                        part, head, nodes[targets] - start, labels[targets]
                    )
                start += len(part)
            bar.update(len(states))
    starts = np.cumsum([0, *(request.target_count for request in requests[:-1])])
    return Likelihoods(np.add.reduceat(log_probs, starts), np.logical_and.reduceat(is_greedy, starts))


def _build_prefix_tree(requests: Sequence[Request]) -> tuple[PackedRow, np.ndarray]:
    """The tree of the inputs, and for each target in request order, the index of the node before it."""
    tree, nodes = PackedRow(), {}
    for index, (ids, target_count) in sorted(enumerate(requests), key=lambda item: item[1].ids):
        tree.add_example(Example(np.array(ids[:-1]), np.full(len(ids) - 1, IGNORE_INDEX)))
        nodes[index] = tree.path[-target_count:]
    return tree, np.concatenate([nodes[index] for index in range(len(requests))])


def _iterate_tree_states(model: GPT, tree: PackedRow, chunk_size: int) -> Iterator[Tensor]:
    """The hidden states of the nodes in order, (chunk_size, C) at a time."""
    device = model.head.weight.device
    ids, positions, ends = torch.tensor(
        [tree.input_ids, tree.position_ids, tree.attention_ends], device=device
    )
    buffer = allocate_kv_buffer(model.config, 1, max(tree.position_ids) + min(chunk_size, len(ids)), device)
    cache = KVCache(buffer.to(get_matmul_dtype(model.head.weight)))
    cached_nodes = ids.new_empty(0)
    for queries in torch.arange(len(ids), device=device).split(chunk_size):
        keys = torch.cat([cached_nodes, queries])
        mask = (keys <= queries[:, None]) & (queries[:, None] < ends[keys])
        yield model.compute_hidden_states(ids[None, queries], cache, positions=positions[queries], mask=mask)[
            0
        ]
        kept = (ends[keys] > queries[-1] + 1).nonzero()[:, 0]
        cache.buffer[:, :, :, :, : len(kept)] = cache.buffer[:, :, :, :, kept]
        cached_nodes, cache.length = keys[kept], len(kept)


def _compute_plain_states(model: GPT, request: Request) -> Tensor:
    """The input of the head, or the logits if the model computes those in its own way."""
    ids = torch.tensor([request.ids[:-1]], device=model.head.weight.device)
    return (model.compute_hidden_states(ids) if has_fusable_head(model) else compute_logits(model, ids))[0]


def _score_targets(
    states: Tensor, head: Tensor | None, indices: np.ndarray, labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The log-probability of each label after `states[index]`, and whether it is the argmax."""
    unique_indices, rows = (
        torch.tensor(each, device=states.device) for each in np.unique(indices, return_inverse=True)
    )
    logits = states[unique_indices]
    if head is not None:
        logits = matmul(logits.to(head.dtype), head.T)
    maxima = logits.amax(1).float()
    shifted = logits[rows, torch.tensor(labels, device=states.device)] - maxima[rows]
    block_size = _CPU_SOFTMAX_ROWS if logits.is_cpu else len(logits)
    blocks = zip(logits.split(block_size), maxima[:, None].split(block_size), strict=True)
    log_sums = torch.cat([block.float().sub_(maximum).exp_().sum(1) for block, maximum in blocks]).log()
    return (shifted - log_sums[rows]).cpu().numpy(), (shifted == 0).cpu().numpy()


def _verify_prefix_sharing(model: GPT, max_length: int) -> bool:
    """Whether a tree gives the states that its sequences have alone. An edit to `gpt.py` can break that."""
    with open_probe(model, max_layers=4) as probe, suppress(*INCOMPATIBILITY_ERRORS):
        first = generate_probe_ids(probe, max_length)[0].tolist()
        second = first[: len(first) // 2] + [
            (id + 1) % probe.config.vocab_size for id in first[len(first) // 2 :]
        ]
        requests = [Request([*ids, 0], len(ids)) for ids in (first, second)]
        tree, nodes = _build_prefix_tree(requests)
        actual = torch.cat(list(_iterate_tree_states(probe, tree, 1 + len(first) // 3)))[nodes]
        return is_close(actual, torch.cat([_compute_plain_states(probe, request) for request in requests]))
    return False
