"""Byte-pair encoding (BPE) training in plain Python.

Start from the 256 bytes, merge the most frequent adjacent pair of symbols into a new symbol, and repeat. Two
things make that fast: each distinct pre-token is stored once, with its count, and a merge revisits only the
pre-tokens that contain its pair, to update the counts of the neighbouring pairs.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple


class Merge(NamedTuple):
    left: str
    right: str
    frequency: int


def learn_merges(pretoken_counts: Mapping[str, int], symbols: Sequence[str]) -> Iterator[Merge]:
    """Yield merges until no pair is left: by descending frequency, with ties broken alphabetically.

    A pre-token is a string in which `chr(i)` encodes `symbols[i]`. A pair is therefore a string of two
    characters, which the methods of `str` can find and replace.
    """
    symbol_names = {chr(index): name for index, name in enumerate(symbols)}
    words, weights = list(pretoken_counts), list(pretoken_counts.values())
    counts: defaultdict[str, int] = defaultdict(int)  # pair -> number of occurrences
    word_indices: defaultdict[str, list[int]] = defaultdict(list)  # by pair; may be stale
    for index, (word, weight) in enumerate(pretoken_counts.items()):
        for pair in map(str.__add__, word, word[1:]):
            counts[pair] += weight
            word_indices[pair].append(index)

    def build_heap_entry(pair: str) -> tuple[int, str, str, str]:
        return -counts[pair], symbol_names[pair[0]], symbol_names[pair[1]], pair

    # Most pairs are too rare ever to be merged, so only those that reach `min_count` enter the heap.
    heap: list[tuple[int, str, str, str]] = []
    while True:
        while not heap:
            if not (max_count := max(counts.values(), default=0)):
                return
            min_count = max_count // 16 + 1
            heap = sorted(build_heap_entry(pair) for pair, count in counts.items() if count >= min_count)
        negative_count, left, right, pair = heapq.heappop(heap)
        # Lazy update: a count only decreases after it is pushed, so a stale entry is corrected when popped.
        if -negative_count != counts[pair]:
            if counts[pair] >= min_count:
                heapq.heappush(heap, build_heap_entry(pair))
            continue
        yield Merge(left, right, counts[pair])

        first, second, merged = pair[0], pair[1], chr(len(symbol_names))
        symbol_names[merged] = left + right
        # For each symbol, the words in which it precedes, or follows, the merged symbol.
        before: defaultdict[str, list[int]] = defaultdict(list)
        after: defaultdict[str, list[int]] = defaultdict(list)
        for index in word_indices.pop(pair):
            word = words[index]
            if pair not in word:
                continue
            words[index] = word.replace(pair, merged)
            head, _, tail = word.partition(pair)
            while True:  # once per occurrence of the pair
                if head:
                    before[head[-1]].append(index)
                if pair not in tail:
                    if tail:
                        after[tail[0]].append(index)
                    break
                head, _, tail = tail.partition(pair)
                if head:
                    after[head[0]].append(index)
                head = head or merged

        # Where `x first second y` became `x merged y`, two new pairs replace two old ones.
        changes = [
            ((second if x == merged else x) + first, x + merged, indices) for x, indices in before.items()
        ]
        changes += [(second + y, merged + y, indices) for y, indices in after.items()]
        for old, new, indices in changes:
            counts[new] = count = sum(map(weights.__getitem__, indices))
            counts[old] -= count
            word_indices[new] = indices
            if count >= min_count:
                heapq.heappush(heap, build_heap_entry(new))
        del counts[pair]
