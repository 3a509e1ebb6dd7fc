"""The thread that runs the engines, and its interface to the event loop."""

import asyncio
import queue
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from minigpt.errors import UserError
from minigpt.sample.engine import Engine
from minigpt.sample.sequence import SequenceState
from minigpt.serve.errors import ApiError

MAX_SEQUENCES = 256  # running and queued, over all models
_DELIVERY_INTERVAL_SECONDS = 0.015  # waking the event loop takes longer than a small model's token


class Update(NamedTuple):
    """A snapshot of a choice after one token, since the worker goes on changing the sequence."""

    choice_index: int
    text: str
    log_prob_count: int
    finish: str | None


@dataclass(eq=False)
class Job:
    engine: Engine
    sequences: list[SequenceState]
    updates: asyncio.Queue[Update | Exception] = field(default_factory=asyncio.Queue)


class EngineWorker:
    """One thread steps all engines in turn, since each step uses every core. Call it from the event loop."""

    def __init__(self) -> None:
        self.sequence_count = 0
        self._loop = asyncio.get_running_loop()
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._owners: dict[SequenceState, tuple[Job, int]] = {}  # only the thread uses these three
        self._engines: set[Engine] = set()
        self._outbox: list[tuple[Job, Update | Exception]] = []
        self._thread = threading.Thread(target=self._run_engines, name="engine", daemon=True)
        self._thread.start()

    def submit_job(self, job: Job) -> None:
        if self.sequence_count + len(job.sequences) > MAX_SEQUENCES:
            raise ApiError(429, f"The queue of {MAX_SEQUENCES} sequences is full. Try again later.")
        self.sequence_count += len(job.sequences)
        self._commands.put(lambda: self._add_job(job))

    def release_job(self, job: Job) -> None:
        """Call this once for every submitted job. Unfinished sequences leave before the next step."""
        self.sequence_count -= len(job.sequences)
        self._commands.put(lambda: self._remove_job(job))

    def stop_thread(self) -> None:
        self._commands.put(None)
        self._thread.join()

    def _add_job(self, job: Job) -> None:
        self._engines.add(job.engine)
        for index, sequence in enumerate(job.sequences):
            self._owners[sequence] = job, index
            job.engine.add_sequence(sequence)
            if sequence.sample.finish:  # max_tokens is 0
                self._loop.call_soon_threadsafe(job.updates.put_nowait, Update(index, "", 0, "length"))

    def _remove_job(self, job: Job) -> None:
        job.engine.remove_sequences(job.sequences)
        for sequence in job.sequences:
            del self._owners[sequence]

    def _run_engines(self) -> None:
        delivery_time = 0.0
        while True:
            while not (self._commands.empty() and any(engine.sequence_count for engine in self._engines)):
                if (command := self._commands.get()) is None:
                    return
                command()
            urgent_count = sum(self._step_engine(engine) for engine in self._engines if engine.sequence_count)
            if self._outbox and (urgent_count or time.monotonic() > delivery_time):
                self._loop.call_soon_threadsafe(_deliver_updates, self._outbox)
                self._outbox, delivery_time = [], time.monotonic() + _DELIVERY_INTERVAL_SECONDS

    def _step_engine(self, engine: Engine) -> bool:
        """Add the step's updates to the outbox. Returns whether one is a choice's first or last."""
        try:
            events = engine.run_step()
        except Exception as error:  # such as non-finite logits, or no memory: the server must go on
            traceback.print_exception(error)
            engine.reset_state()
            message = (
                str(error) if isinstance(error, UserError) else f"Generation failed: {type(error).__name__}."
            )
            jobs = {job for job, _ in self._owners.values() if job.engine is engine}
            self._outbox += [(job, ApiError(500, message)) for job in jobs]
            return True
        for sequence, text in events:
            job, index = self._owners[sequence]
            self._outbox.append((job, Update(index, text, len(sequence.log_probs), sequence.sample.finish)))
        return any(sequence.sample.finish or len(sequence.sample.ids) == 1 for sequence, _ in events)


def _deliver_updates(updates: list[tuple[Job, Update | Exception]]) -> None:
    for job, update in updates:
        job.updates.put_nowait(update)
