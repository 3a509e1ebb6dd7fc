"""The loss of a model over a stream of tokens, in fixed windows that do not overlap."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from minigpt.console import create_progress_bar
from minigpt.model import GPT
from minigpt.model.custom import compute_logits, has_fusable_head
from minigpt.model.ops import compute_log_probs, get_matmul_dtype
from minigpt.model.quantize import center_head


class Stream(Protocol):
    """Token ids that can be read a slice at a time."""

    def __len__(self) -> int: ...

    def read(self, start: int, stop: int) -> NDArray[Any]: ...


@dataclass(frozen=True)
class LossTotals:
    """Sums over the predicted tokens. They add up across texts and ranks; the averages do not."""

    nats: float = 0.0
    tokens: int = 0
    bytes: float = 0.0  # fractional under a lossy tokenizer

    def __add__(self, other: "LossTotals") -> "LossTotals":
        return LossTotals(self.nats + other.nats, self.tokens + other.tokens, self.bytes + other.bytes)

    @property
    def loss(self) -> float:
        return self.nats / self.tokens if self.tokens else math.nan

    @property
    def perplexity(self) -> float:
        return math.inf if self.loss > 709 else math.exp(self.loss)  # exp overflows a float above 709

    @property
    def bits_per_byte(self) -> float:
        return self.nats / math.log(2) / self.bytes if self.bytes else math.nan


def get_eval_batch_tokens(device: torch.device) -> int:
    """Tokens in one forward pass: few enough to stay in a CPU's cache, or enough to fill a GPU."""
    return 1024 if device.type == "cpu" else 16384


def select_window_starts(length: int, block_size: int, max_tokens: int | None = None) -> list[int]:
    """Windows that predict every token but the first once; or, under a limit, an evenly spaced subset."""
    starts = range(0, length - 1, block_size)
    window_count = len(starts) if max_tokens is None else min(len(starts), max(1, max_tokens // block_size))
    return [starts[i * len(starts) // window_count] for i in range(window_count)]


def _iterate_batches(
    stream: Stream, starts: list[int], block_size: int, rows: int
) -> Iterator[NDArray[np.int64]]:
    """Windows of `block_size + 1` tokens. The stream's last one may be shorter, and is then its own batch."""
    full_starts = [start for start in starts if start + block_size < len(stream)]
    for i in range(0, len(full_starts), rows):
        windows = [stream.read(start, start + block_size + 1) for start in full_starts[i : i + rows]]
        yield np.stack(windows).astype(np.int64)
    for start in starts[len(full_starts) :]:
        yield stream.read(start, len(stream))[None].astype(np.int64)


@torch.no_grad()
def score_stream(
    model: GPT,
    stream: Stream,
    byte_lengths: NDArray[Any],
    *,
    max_tokens: int | None = None,
    rank: int = 0,
    world_size: int = 1,
) -> LossTotals:
    """This rank's share of the totals, on the model's device and under the caller's autocast."""
    device, block_size = model.head.weight.device, model.config.block_size
    starts = select_window_starts(len(stream), block_size, max_tokens)[rank::world_size]
    head = center_head(model.head.weight).to(get_matmul_dtype(model.head.weight))
    nats, tokens, text_bytes = [], 0, 0.0
    with create_progress_bar("evaluating", len(starts), unit="window", delay=2) as bar:
        for batch in _iterate_batches(
            stream, starts, block_size, max(1, get_eval_batch_tokens(device) // block_size)
        ):
            ids = torch.from_numpy(batch).to(device)
            inputs, targets = ids[:, :-1], ids[:, 1:].flatten()
            if has_fusable_head(model):
                x = model.compute_hidden_states(inputs)
                nats.append(-compute_log_probs(x.flatten(0, 1), head, targets).sum())
            else:
                nats.append(
                    F.cross_entropy(compute_logits(model, inputs).flatten(0, 1), targets, reduction="sum")
                )
            tokens += batch[:, 1:].size
            text_bytes += float(byte_lengths[batch[:, 1:]].sum())
            bar.update(len(batch))
    # Reading a sum synchronizes with a GPU, so all are read after the last batch.
    return LossTotals(math.fsum(float(part) for part in nats), tokens, text_bytes)
