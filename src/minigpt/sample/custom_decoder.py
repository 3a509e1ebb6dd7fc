"""Decoding with a user's own model: its modules run as they are, in fp32, with no packed copy."""

from contextlib import suppress
from functools import cached_property

import torch

from minigpt.errors import UserError
from minigpt.model import GPT, KVCache
from minigpt.model.cache import RaggedKVCache, allocate_kv_buffer
from minigpt.model.custom import compute_logits, generate_test_ids, has_fusable_head, use_eval_mode
from minigpt.model.ops.cpu.quantized import Vector
from minigpt.model.verify import INCOMPATIBILITY_ERRORS, is_close
from minigpt.sample.decoder import Decoder, compute_cached_states

_MAX_TEST_LENGTH = 2048


def require_custom_precision(precision: str) -> None:
    if precision not in ("auto", "fp32"):
        raise UserError(
            f"A model from model_factory samples in fp32, since {precision} would replace its layers with "
            "minigpt's packed ones. Leave precision at auto."
        )


class CustomDecoder(Decoder):
    """It uses the KV cache, and batches of unequal lengths, only where they agree with `forward`."""

    def __init__(self, model: GPT) -> None:
        super().__init__(model, "fp32")
        self.uses_graphs = False  # a replayed graph would skip the model's Python

    def _select_paths(self, model: GPT) -> tuple[bool, bool]:
        return has_fusable_head(model) and _verify_cache(model, is_ragged=False), False

    def update_weights(self, model: GPT) -> None:
        self.model, self.step = model, None

    @cached_property
    def can_batch(self) -> bool:
        return self.has_kv_cache and _verify_cache(self.model, is_ragged=True)

    def compute_logits(self, rows: list[list[int]], cache: KVCache, *, all_positions: bool = False) -> Vector:
        positions = slice(0 if all_positions else -1, None)
        with self.lock, use_eval_mode(self.model):
            ids = self._pad_rows(rows)
            if self.has_kv_cache:
                logits = self.model.head(compute_cached_states(self.model, ids, cache)[:, positions])
            else:
                logits = compute_logits(self.model, ids)[:, positions]
        return logits.cpu().numpy()


def _verify_cache(model: GPT, *, is_ragged: bool) -> bool:
    """Whether two sequences that continue from a KV cache get the hidden states of an uncached pass.

    One is short and the other fills the context. They alternate, to detect state outside the cache.
    """
    with use_eval_mode(model), suppress(*INCOMPATIBILITY_ERRORS):
        ids = generate_test_ids(model, 2, _MAX_TEST_LENGTH)
        length = ids.size(1)
        expected = model.compute_hidden_states(ids)
        buffer = allocate_kv_buffer(model.config, 2, length, ids.device)
        starts = [length // 4, length - 3]
        caches = [KVCache(buffer[:, :, row, None]) for row in range(2)]

        def verify_chunk(row: int, start: int, end: int) -> bool:
            actual = compute_cached_states(model, ids[row, None, start:end], caches[row])
            return is_close(actual[0], expected[row, start:end])

        if length < 8 or not all(verify_chunk(row, 0, start) for row, start in enumerate(starts)):
            return False
        if not is_ragged:
            return all(
                verify_chunk(row, start + first, start + last)
                for first, last in ((0, 1), (1, 3))
                for row, start in enumerate(starts)
            )
        index = torch.tensor([[0, 1], [starts[0], starts[1] + 1]], device=ids.device)
        new_ids = torch.stack([ids[0, [starts[0]] * 2], ids[1, starts[1] : starts[1] + 2]])
        actual = compute_cached_states(model, new_ids, RaggedKVCache(buffer, starts, [1, 2]))
        return is_close(actual[:, -1], expected[index[0], index[1]])
    return False
