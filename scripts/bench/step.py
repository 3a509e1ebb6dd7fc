"""The time of a pretraining step on one core and on all, beside a busy process, and beside a second run."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import numpy as np
import torch
from common import (
    compute_paired_ratio,
    create_process_pool,
    measure_interleaved,
    print_hardware,
    print_header,
    print_row,
)

from minigpt.config.merge import load_config
from minigpt.config.resolved import build_model_config, finalize_config
from minigpt.data.batches import build_next_token_batch
from minigpt.model.ops import linear
from minigpt.model.ops.cpu.spinning import adapt_openmp_spinning
from minigpt.train.distributed.context import init_distributed
from minigpt.train.planning.auto import TrainingResources, choose_recipe
from minigpt.train.planning.budget import _build_timing_trainer
from minigpt.train.planning.machine import choose_machine_settings
from minigpt.train.state import TrainState

VOCAB_SIZE, WIDTHS, ROUND_COUNT, ROUND_SECONDS = 32768, (128, 192), 3, 1.5


@cache
def build_step(width: int) -> Callable[[], object]:
    config = load_config(
        "auto", Path(), {"model.n_embd": width, "train.max_steps": 16 * width, "train.eval_tokens": 1}
    )
    config = choose_recipe(config, TrainingResources(VOCAB_SIZE, 10**8, 10**6, True, 1, lambda _: 0))
    with init_distributed(config.train) as context:
        config = choose_machine_settings(config, build_model_config(config, VOCAB_SIZE), context)
        trainer = _build_timing_trainer(resolved := finalize_config(config, VOCAB_SIZE), context)
    rng, state = np.random.default_rng(0), TrainState(10**6)
    shape = resolved.train.batch_size, resolved.model.block_size + 1
    return lambda: trainer.run_train_step(build_next_token_batch(rng.zipf(1.1, shape) % VOCAB_SIZE), state)


@cache
def build_matmul() -> Callable[[], object]:
    x = torch.randn(512, 512)
    return lambda: linear.matmul(x, x)


def measure_call_seconds(width: int | None, thread_count: int) -> float:
    """The mean time of a step, or without `width` of a matmul, once the load monitor has reacted."""
    torch.set_num_threads(thread_count)
    function = build_step(width) if width else build_matmul()
    with adapt_openmp_spinning():
        for duration in (0.6, ROUND_SECONDS):
            start_time, call_count = time.perf_counter(), 0
            while (elapsed := time.perf_counter() - start_time) < duration:
                function()
                call_count += 1
    return elapsed / call_count


def compare_loads(width: int, pools: list[Executor], thread_count: int) -> None:
    def measure_alone(width: int | None = width, thread_count: int = thread_count) -> float:
        return pools[0].submit(measure_call_seconds, width, thread_count).result()

    def measure_beside_process() -> float:
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process, ExitStack() as stack:
            stack.callback(process.kill)
            return measure_alone()

    def measure_two_runs() -> float:
        futures = [pool.submit(measure_call_seconds, width, thread_count) for pool in pools]
        return max(future.result() for future in futures)

    measure_two_runs()  # both processes compile
    measures = {"two": measure_two_runs, "one": lambda: measure_alone(width, 1), "all": measure_alone}
    measures |= {"busy": measure_beside_process}
    measures |= {"matmul one": lambda: measure_alone(None, 1), "matmul all": lambda: measure_alone(None)}
    rounds = measure_interleaved(measures, ROUND_COUNT)
    gains = [compute_paired_ratio(rounds[f"{kind}one"], rounds[f"{kind}all"]) for kind in ("", "matmul ")]
    shares = [compute_paired_ratio(rounds["all"], rounds[load]) for load in ("busy", "two")]
    milliseconds = f"{1000 * statistics.median(rounds['all']):.0f}"
    print_row(
        [str(width), milliseconds, *(f"{gain:.2f}x" for gain in gains), *(f"{share:.0%}" for share in shares)]
    )


if __name__ == "__main__":
    print_hardware()
    print_header(
        "width",
        "ms a step",
        "against one core",
        "matmul",
        "speed beside a busy process",
        "beside a second run",
    )
    with create_process_pool() as first, create_process_pool() as second:
        for width in WIDTHS:
            compare_loads(width, [first, second], torch.get_num_threads())
