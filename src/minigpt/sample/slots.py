"""The rows of the engine's KV cache, and prefix caching: a row keeps its tokens after its sequence ends."""

from dataclasses import dataclass, field

from torch import Tensor

from minigpt.config import GPTConfig
from minigpt.model.cache import KVCache, allocate_kv_buffer
from minigpt.sample.sequence import SequenceState
from minigpt.tokenizer.chat_template import count_common_prefix

_CAPACITY_STEP = 128
_MAX_SPARE_TOKENS = 4096  # one long prompt must not allocate many long rows


def get_window_start(length: int, block_size: int, stride: int | None) -> int:
    """The index of the first of `length` tokens that is in the context window.

    Moving the window changes every position and invalidates the KV cache, so it moves by `stride` tokens.
    """
    if length <= block_size:
        return 0
    stride = min(stride or max(1, block_size // 2), block_size)
    return -(-(length - block_size) // stride) * stride


@dataclass(eq=False)
class Slot:
    """An active row, which holds the keys and values of `sequence.ids[start:end]`."""

    sequence: SequenceState
    start: int = 0
    end: int = 0

    @property
    def cached_count(self) -> int:
        return self.end - self.start

    @property
    def pending_count(self) -> int:
        return len(self.sequence.ids) - self.end

    @property
    def cached_ids(self) -> list[int]:
        return self.sequence.ids[self.start : self.end]


@dataclass
class _IdleRow:
    """`ids` never covers the row's last position, which a CUDA graph overwrites when the row is padding."""

    ids: list[int] = field(default_factory=list)
    release_index: int = 0


class SlotTable:
    """The first rows of the buffer are the `active` slots, so that a batch is a view. The others are idle."""

    def __init__(self, config: GPTConfig, buffer: Tensor, min_row_count: int) -> None:
        """`buffer` has no rows yet. It gives the device and the dtype."""
        self.config, self.min_row_count = config, min_row_count
        self.buffer, self.capacity = buffer, 0
        self.active: list[Slot] = []
        self._idle: list[_IdleRow] = []
        self._row_caches: dict[int, KVCache] = {}
        self._release_count = 0

    def get_row_cache(self, row: int) -> KVCache:
        if row not in self._row_caches:
            self._row_caches[row] = KVCache(self.buffer[:, :, row : row + 1])
        cache = self._row_caches[row]
        cache.length = self.active[row].cached_count
        return cache

    def reserve_space(self, row_count: int, length: int, max_row_count: int) -> None:
        """Reallocate unless `row_count` rows of `length` positions fit. `length` covers every active slot."""
        old = self.buffer
        if row_count <= old.size(2) and length <= old.size(4):
            return
        capacity = min(-(-(length * 5 // 4) // _CAPACITY_STEP) * _CAPACITY_STEP, self.config.block_size)
        preferred_count = max(
            min(self.min_row_count, _MAX_SPARE_TOKENS // capacity), 1 << (row_count - 1).bit_length()
        )
        row_count = max(row_count, min(preferred_count, max_row_count))
        self.buffer = allocate_kv_buffer(self.config, row_count, capacity, old.device, old.dtype)
        self.capacity, self._row_caches = capacity, {}
        rows, positions = slice(min(row_count, old.size(2))), slice(min(capacity, old.size(4)))
        self.buffer[:, :, rows, :, positions] = old[:, :, rows, :, positions]
        idle = [_IdleRow(row.ids[: capacity - 1], row.release_index) for row in self._idle]
        self._idle = (idle + [_IdleRow() for _ in range(row_count)])[: row_count - len(self.active)]

    def acquire_slot(self, sequence: SequenceState) -> None:
        """Take the idle row that `sequence` continues, or else the least recently used one."""
        prefix = _get_reusable_ids(sequence)
        counts = [count_common_prefix(row.ids, prefix) for row in self._idle]

        def rank_row(index: int) -> tuple[int, int]:
            is_continued = 4 * counts[index] > 3 * len(self._idle[index].ids)
            return counts[index] * is_continued, -self._idle[index].release_index

        index, first = max(range(len(counts)), key=rank_row), len(self.active)
        self._swap_rows(first + index, first, counts[index], len(self._idle[0].ids))
        self._idle[index] = self._idle[0]
        del self._idle[0]
        self.active.append(Slot(sequence, end=counts[index]))

    def release_slot(self, slot: Slot) -> None:
        row, last = self.active.index(slot), self.active[-1]
        self._swap_rows(row, len(self.active) - 1, slot.cached_count, last.cached_count)
        self.active[row] = last
        self.active.pop()
        self._release_count += 1
        self._idle.insert(0, _IdleRow(slot.cached_ids[: self.capacity - 1], self._release_count))

    def reuse_prefix(self, row: int) -> None:
        """Copy the longest prefix of the slot's prompt that any other row holds."""
        slot = self.active[row]
        if len(prefix := _get_reusable_ids(slot.sequence)) <= slot.end:
            return
        candidates = [other.cached_ids for other in self.active] + [other.ids for other in self._idle]
        count, source = max((count_common_prefix(ids, prefix), index) for index, ids in enumerate(candidates))
        if count > slot.end:
            self.buffer[:, :, row, :, slot.end : count] = self.buffer[:, :, source, :, slot.end : count]
            slot.end = count

    def _swap_rows(self, first: int, second: int, first_length: int, second_length: int) -> None:
        if first != second:
            saved = self.buffer[:, :, first, :, :first_length].clone()
            self.buffer[:, :, first, :, :second_length] = self.buffer[:, :, second, :, :second_length]
            self.buffer[:, :, second, :, :first_length] = saved


def _get_reusable_ids(sequence: SequenceState) -> list[int]:
    """Logits are not cached, so every token whose logits are needed has to be computed."""
    is_reusable = sequence.params.cache and not (sequence.scores_prompt or sequence.sample.ids)
    return sequence.ids[:-1] if is_reusable else []
