"""Logging a run's metrics to metrics.jsonl, the progress bar and the trackers."""

import json
import math
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

from minigpt import storage
from minigpt.config import ResolvedConfig
from minigpt.console import create_progress_bar
from minigpt.run_directory import Row, RunDirectory
from minigpt.train.distributed.context import DistributedContext
from minigpt.train.monitoring.trackers import Tracker, open_trackers
from minigpt.train.state import TrainState
from minigpt.train.trainer import StepResult


class MetricsLogger:
    """Keeps one row a step on every rank. Only rank 0 writes the file and has trackers."""

    def __init__(
        self,
        path: Path,
        rows: list[Row],
        trackers: list[Tracker],
        state: TrainState,
        context: DistributedContext,
        tokens_per_step: int,
    ) -> None:
        self.path, self.rows, self.trackers, self.state, self.context = path, rows, trackers, state, context
        self.tokens_per_step = tokens_per_step
        self.progress_bar = create_progress_bar(
            "Training", state.total_steps, initial=state.step, unit="step"
        )
        # Reading a loss synchronizes with a GPU, so short steps there are read several at a time.
        self._flush_interval = 1 if context.device.type == "cpu" else min(10, -(-(2**17) // tokens_per_step))
        self._written_count = len(rows)
        self._pending: list[StepResult] = []
        self._is_first_flush = True
        self._timer_start = time.perf_counter()

    def record_step(self, result: StepResult) -> None:
        """Queue a step's metrics without synchronizing with the device."""
        self._pending.append(result)

    def is_flush_due(self) -> bool:
        return self._is_first_flush or self.state.step % self._flush_interval == 0

    def flush_metrics(self) -> Row:
        """Wait for the queued steps, append a row for each, and return the last."""
        state, pending = self.state, self._pending
        totals = iter(
            self.context.all_reduce_sum(torch.cat([each.metric_values for each in pending]).tolist())
        )
        step_seconds = (time.perf_counter() - self._timer_start) / len(pending)
        throughput = round(sum(each.target_count for each in pending) / len(pending) / step_seconds, 1)
        for step, result in enumerate(pending, state.step - len(pending) + 1):
            state.train_seconds += step_seconds
            earlier_tokens = self.rows[-1]["tokens"] if self.rows else (step - 1) * self.tokens_per_step
            metrics = {name: next(totals) / self.context.world_size for name in result.metric_names}
            row = {"step": step, **metrics, "lr": result.lr, "tokens": earlier_tokens + result.target_count}
            row["seconds"] = round(state.train_seconds, 4)
            # The first step compiles and allocates, so its throughput is not representative.
            self.rows.append(
                _replace_nonfinite(row) | {"tokens_per_second": None if self._is_first_flush else throughput}
            )
        self.progress_bar.total = state.total_steps
        self.progress_bar.set_postfix_str(
            f"loss {metrics['loss']:.3f}, {throughput:,.0f} tokens/s", refresh=False
        )
        self.progress_bar.update(len(pending))
        self._pending, self._is_first_flush, self._timer_start = [], False, time.perf_counter()
        return self.rows[-1]

    def write_rows(self, *, sync: bool = False) -> None:
        """Append the new rows. Use `sync` before a checkpoint, after which they cannot be produced again."""
        new_rows, self._written_count = self.rows[self._written_count :], len(self.rows)
        if self.context.is_rank_zero:
            with self.path.open("a", encoding="utf-8", newline="\n") as file:
                file.write(_format_rows(new_rows))
                if sync:
                    file.flush()
                    os.fsync(file.fileno())
        for row in new_rows:
            for track in self.trackers:
                track(row)

    def lacks_evaluation(self) -> bool:
        """Whether the current step has a row without an evaluation, as after a signal."""
        return any(row["step"] == self.state.step and "val_loss" not in row for row in self.rows[-1:])

    def update_last_row(self, values: Row) -> None:
        """Add `values` to the last row, whether or not it has been written."""
        self.rows[-1] |= values
        self._written_count = min(self._written_count, len(self.rows) - 1)
        if self.context.is_rank_zero:
            storage.write_text(self.path, _format_rows(self.rows))
        for row in self.rows[self._written_count :]:
            for track in self.trackers:
                track(row)
        self._written_count = len(self.rows)

    @contextmanager
    def pause_timer(self) -> Iterator[None]:
        """Exclude evaluation and saving from the training time."""
        start_time = time.perf_counter()
        yield
        self._timer_start += time.perf_counter() - start_time


@contextmanager
def open_metrics_logger(
    directory: RunDirectory, config: ResolvedConfig, state: TrainState, context: DistributedContext
) -> Iterator[MetricsLogger]:
    """Continue after `state.step`. Later rows are from steps that no checkpoint saved, and are removed."""

    def truncate_rows() -> list[Row]:
        rows = [row for row in directory.read_metrics() if row["step"] <= state.step] if state.step else []
        if config.train.init_from and not state.step:  # the starting model is evaluated as step 0
            rows = [{"step": 0, "tokens": 0, "seconds": 0.0}]
        storage.write_text(directory.metrics, _format_rows(rows))
        return rows

    rows = context.run_on_rank_zero(truncate_rows)
    state.train_seconds += rows[-1]["seconds"] if rows else 0.0
    with ExitStack() as stack:
        trackers = (
            open_trackers(stack, directory.path, config.settings, state.step) if context.is_rank_zero else []
        )
        logger = MetricsLogger(directory.metrics, rows, trackers, state, context, config.tokens_per_step)
        stack.callback(logger.progress_bar.close)
        yield logger


def _replace_nonfinite(row: Row) -> Row:
    """JSON has no NaN or infinity."""
    return {
        key: None if isinstance(value, float) and not math.isfinite(value) else value
        for key, value in row.items()
    }


def _format_rows(rows: list[Row]) -> str:
    return "".join(json.dumps(_replace_nonfinite(row)) + "\n" for row in rows)
