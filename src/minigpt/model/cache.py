"""The KV cache: the keys and values of earlier tokens, so that a new token costs one position's compute.

Shapes: L layers, B rows, K key-value heads of size D, and room for S positions.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from minigpt.config import GPTConfig


def allocate_kv_buffer(
    config: GPTConfig, row_count: int, capacity: int, device: torch.device, dtype: torch.dtype = torch.float32
) -> Tensor:
    """(L, 2, B, K, S, D) zeros. Masked positions must be finite, since zero times NaN is NaN."""
    return torch.zeros(
        config.n_layer, 2, row_count, config.n_kv_head, capacity, config.head_dim, device=device, dtype=dtype
    )


class KVCache:
    """Rows of one `length` in `buffer`, for `GPT.compute_hidden_states`. Lowering `length` truncates them."""

    def __init__(self, buffer: Tensor, length: int = 0) -> None:
        self.buffer, self.length = buffer, length

    def update_layer(self, layer_index: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Append a layer's new keys and values, (B, K, T, D), and return those of all positions."""
        keys, values = self.buffer[layer_index, :, :, :, : self.length + v.size(2)]
        keys[:, :, self.length :] = k
        values[:, :, self.length :] = v
        return keys, values

    @cached_property
    def arrays(self) -> list[NDArray[Any]]:
        """A NumPy view of each layer of a CPU buffer."""
        return list(self.buffer.numpy())


class RaggedKVCache(KVCache):
    """For one forward pass in which row b has `lengths[b]` cached tokens and `counts[b]` new ones.

    A row with fewer new tokens than the others is padded on the left with copies of its first new token, at
    that token's position. The copies write the same keys and values, and every row ends in the last column.
    """

    def __init__(self, buffer: Tensor, lengths: Sequence[int], counts: Sequence[int]) -> None:
        end = max(map(sum, zip(lengths, counts, strict=True)))
        super().__init__(buffer[:, :, :, :, :end])
        starts, new_counts = torch.tensor([lengths, counts], device=buffer.device)[:, :, None]
        offsets = torch.arange(-max(counts), 0, device=buffer.device) + new_counts
        self.positions = starts + offsets.clamp_min(0)  # (B, T)
        self.mask = (
            torch.arange(end, device=buffer.device) <= self.positions[:, None, :, None]
        )  # (B, 1, T, S)
        self._index = self.positions[:, None, :, None].expand(-1, buffer.size(3), -1, buffer.size(5))

    def update_layer(self, layer_index: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = self.buffer[layer_index]
        return keys.scatter_(2, self._index, k), values.scatter_(2, self._index, v)
