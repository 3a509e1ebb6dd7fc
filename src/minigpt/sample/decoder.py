"""Prefill and decode: the next token's logits, by the fastest path that agrees with `GPT.forward`."""

import threading
from contextlib import ExitStack, suppress
from functools import cached_property

import torch
from torch import Tensor

from minigpt.config import GPTConfig
from minigpt.console import log_info
from minigpt.device import create_autocast, get_total_memory
from minigpt.model import GPT, KVCache
from minigpt.model.cache import RaggedKVCache, allocate_kv_buffer
from minigpt.model.ops.cpu.quantized import DenseLinear, DisableTorchFunction, Vector
from minigpt.model.quantize import center_head, create_inference_copy, pack_model
from minigpt.model.verify import INCOMPATIBILITY_ERRORS, create_probe, generate_probe_ids, is_close
from minigpt.sample.cpu_decode import NumpyDecodeStep

_MAX_BATCH_SIZE = 64
_MAX_CACHE_MEMORY_SHARE = 0.15
_PROBE_LENGTH = 8
_GRAPH_DEVICE_TYPES = {"cuda"}


class Decoder:
    """An inference copy of a model. Without a valid KV cache it calls `GPT.forward` for every token."""

    def __init__(self, model: GPT, precision: str) -> None:
        self.device = model.head.weight.device
        self.has_kv_cache, self._is_step_valid = self._select_paths(model)
        if not self.has_kv_cache:
            log_info(
                "Cached decoding differs from GPT.forward, so sampling calls it in fp32, with no KV cache."
            )
        self.precision = precision if self.has_kv_cache else "fp32"
        self.uses_graphs = self.device.type in _GRAPH_DEVICE_TYPES and self.has_kv_cache
        # In a graph each cast is a kernel, so the activations and the KV cache stay in bf16.
        self.dtype = torch.bfloat16 if self.uses_graphs and precision == "bf16" else torch.float32
        self.lock = threading.Lock()  # packed layers have scratch buffers
        config = model.config
        cache_bytes = _MAX_CACHE_MEMORY_SHARE * get_total_memory(self.device)
        self._max_cached_tokens = int(
            cache_bytes / (config.n_layer * 2 * config.n_kv_head * config.head_dim * 4)
        )
        self.update_weights(model)

    def _select_paths(self, model: GPT) -> tuple[bool, bool]:
        return _verify_fast_paths(model.config)

    def update_weights(self, model: GPT) -> None:
        """Pack the current weights of `model`, which has the config of the earlier one."""
        if self.dtype != torch.float32:
            self.model = _cast_model(model, self.dtype)
        else:
            self.model = (
                pack_model(model, self.precision) if self.has_kv_cache else create_inference_copy(model)
            )
        has_step = self._is_step_valid and self.device.type == "cpu" and not self.uses_graphs
        self.step = NumpyDecodeStep(self.model) if has_step else None

    def allocate_buffer(self, row_count: int, capacity: int) -> Tensor:
        """A KV buffer for this model."""
        return allocate_kv_buffer(self.model.config, row_count, capacity, self.device, self.dtype)

    def get_max_rows(self, length: int) -> int:
        """How many rows of `length` positions the KV cache may have."""
        return max(
            1, min(_MAX_BATCH_SIZE, self._max_cached_tokens // min(length, self.model.config.block_size))
        )

    def get_max_batch_size(self, length: int) -> int:
        """How many sequences of up to `length` tokens to decode at once."""
        return self.get_max_rows(length) if self.can_batch else 1

    @cached_property
    def can_batch(self) -> bool:
        return self.has_kv_cache and _verify_ragged_batch(self.model.config)

    def compute_logits(self, rows: list[list[int]], cache: KVCache, *, all_positions: bool = False) -> Vector:
        """The logits after each row's last token, (B, 1, V), or after every token. `rows` follow `cache`."""
        with self.lock, DisableTorchFunction(), torch.inference_mode():
            is_single_token = len(rows) == len(rows[0]) == 1
            if self.step and is_single_token and not torch.is_autocast_enabled("cpu"):
                return self.step(rows[0][0], cache)[None, None]
            ids = self._pad_rows(rows)
            with create_autocast(self.device, torch.float32):  # disables a caller's autocast
                if self.has_kv_cache:
                    logits = _compute_cached_logits(self.model, ids, cache, all_positions)
                else:
                    logits = self.model(ids)[0][:, 0 if all_positions else -1 :]
            return logits.cpu().numpy()

    def _pad_rows(self, rows: list[list[int]]) -> Tensor:
        width = max(map(len, rows))
        return torch.tensor([row[:1] * (width - len(row)) + row for row in rows], device=self.device)


def _cast_model(model: GPT, dtype: torch.dtype) -> GPT:
    """An inference copy with all weights and activations in `dtype`, and fp32 logits."""
    copy = create_inference_copy(model)
    copy.set_submodule("head", DenseLinear(center_head(copy.head.weight), None, dtype))
    return copy.to(dtype)


def compute_cached_states(model: GPT, ids: Tensor, cache: KVCache) -> Tensor:
    ragged = {"positions": cache.positions, "mask": cache.mask} if isinstance(cache, RaggedKVCache) else {}
    return model.compute_hidden_states(ids, cache, **ragged)


def _compute_cached_logits(model: GPT, ids: Tensor, cache: KVCache, all_positions: bool = False) -> Tensor:
    with ExitStack() as hooks:
        # After the last block's attention the positions are independent, and only the last one is sampled.
        for name in () if all_positions or ids.size(1) == 1 else ("attention.out", "mlp"):
            module = model.blocks[-1].get_submodule(name)
            hooks.enter_context(module.register_forward_pre_hook(lambda _, inputs: inputs[0][:, -1:]))
        states = compute_cached_states(model, ids, cache)
    return model.head(states if all_positions else states[:, -1:])


def _verify_fast_paths(config: GPTConfig) -> tuple[bool, bool]:
    """Whether the packed model with its KV cache, and then the NumPy step, agree with `GPT.forward`."""
    is_cache_valid = is_step_valid = False
    with create_probe(config) as probe, suppress(*INCOMPATIBILITY_ERRORS):
        packed, ids = pack_model(probe, "fp32"), generate_probe_ids(probe, _PROBE_LENGTH)
        cache = KVCache(allocate_kv_buffer(probe.config, 1, probe.config.block_size, ids.device))
        for chunk in ids.split(_PROBE_LENGTH - 1, dim=1):  # prefill, then decode
            logits = _compute_cached_logits(packed, chunk, cache)
        is_cache_valid = is_close(logits, probe(ids)[0][:, -1:])
        is_step_valid = is_cache_valid and _verify_numpy_step(packed, cache)
    return is_cache_valid, is_step_valid


def _verify_numpy_step(packed: GPT, cache: KVCache) -> bool:
    """Decode the last position of the context, after random keys and values, to detect long-range edits."""
    _fill_randomly(cache.buffer)
    cache.length = length = packed.config.block_size - 1
    actual = torch.from_numpy(NumpyDecodeStep(packed)(1, cache))
    cache.length = length
    return is_close(actual, _compute_cached_logits(packed, torch.tensor([[1]]), cache)[0, 0])


def _verify_ragged_batch(config: GPTConfig) -> bool:
    """Whether a short and a long row get the logits in one batch that each gets alone."""
    with create_probe(config, max_layers=4) as probe, suppress(*INCOMPATIBILITY_ERRORS):
        packed, block_size = pack_model(probe, "fp32"), probe.config.block_size
        ids, lengths = torch.tensor([[1, 1], [2, 3]]), [block_size // 4, max(0, block_size - 2)]
        buffer = _fill_randomly(allocate_kv_buffer(probe.config, 2, block_size, ids.device))
        actual = _compute_cached_logits(packed, ids, RaggedKVCache(buffer, lengths, [1, 2]))
        expected = [
            _compute_cached_logits(
                packed, ids[row, None, 1 - row :], KVCache(buffer[:, :, row, None], length)
            )
            for row, length in enumerate(lengths)
        ]
        return is_close(actual, torch.cat(expected))
    return False


def _fill_randomly(buffer: Tensor) -> Tensor:
    """Every layer gets the same values, since drawing them takes longer than copying."""
    return buffer.copy_(torch.rand_like(buffer[0]) * 4 - 2)
