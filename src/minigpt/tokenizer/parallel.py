"""Mapping a function over a stream on all cores, in order and in bounded memory."""

__lazy_modules__ = ["loky"]

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice

from loky import ProcessPoolExecutor

from minigpt.resources import get_cpu_count

# Above this count the producer thread is the bottleneck, and more workers only use memory.
_MAX_WORKERS = 32


def get_worker_count() -> int:
    return min(get_cpu_count(), _MAX_WORKERS)


def parallel_map[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], *, processes: bool = False
) -> Iterator[Result]:
    """Like `map`. Threads suit work done in numpy; work done in Python needs `processes`."""
    remaining = iter(items)
    initial_items = list(islice(remaining, max(get_worker_count(), 3)))
    worker_count = min(get_worker_count(), len(initial_items))
    if worker_count == 1 or len(initial_items) < 3:
        yield from map(function, chain(initial_items, remaining))
        return
    # Unlike multiprocessing, loky neither forks nor runs the caller's script again in each worker.
    pending: deque[Future[Result]] = deque()
    with ProcessPoolExecutor(worker_count) if processes else ThreadPoolExecutor(worker_count) as pool:
        for item in chain(initial_items, remaining):
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * worker_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
