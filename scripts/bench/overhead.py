"""How well `plan` and `--minutes` predict a real run, and what loading and checkpoints add to it."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

from common import (
    get_corpus_path,
    measure_peak_memory,
    print_hardware,
    print_header,
    print_row,
    train_quietly,
)

from minigpt.data.batches import WindowBatchSource
from minigpt.train.checkpoint import Checkpointer

# Runs are cut to their first steps, with evaluations as frequent as in the whole.
CASES = {
    "tiny": ("tinyshakespeare.txt", []),
    "shakespeare-cpu": ("tinyshakespeare.txt", []),
    "tales-fast": ("tales", []),
    "tales": ("tales", ["-s", "train.max_steps=50"]),
}


def run_command(*arguments: object) -> tuple[dict[str, Any], float, int]:
    """The command's JSON output, wall-clock seconds and peak memory."""
    line, start_time = [sys.executable, "-m", "minigpt", *map(str, arguments), "--json"], time.perf_counter()
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(subprocess.run, line, capture_output=True, check=True)
        memory = measure_peak_memory(job.done)
    return json.loads(job.result().stdout), time.perf_counter() - start_time, memory


def compare_plans(scratch_directory: Path) -> None:
    print_header("preset", "planned", "real", "whole process", "planned memory", "real")
    for preset, (text, more) in CASES.items():
        arguments = [get_corpus_path(text), "-c", preset, "-o", scratch_directory / preset, *more]
        run_command("prepare", *arguments)
        plan, (run, whole, memory) = run_command("plan", *arguments)[0], run_command("train", *arguments)
        times = [f"{seconds:.1f} s" for seconds in (plan["seconds"], run["seconds"], whole)]
        print_row([preset, *times, *(f"{size / 1e6:,.0f} MB" for size in (plan["memory_bytes"], memory))])


def measure_overhead(scratch_directory: Path) -> None:
    durations: dict[str, list[float]] = {"get_batch": [], "save_checkpoint": []}

    def patch_with_timer(owner: type, name: str) -> Any:
        function = getattr(owner, name)

        def call_timed(*arguments: Any) -> Any:
            start_time, result = time.perf_counter(), function(*arguments)
            durations[name].append(time.perf_counter() - start_time)
            return result

        return mock.patch.object(owner, name, call_timed)

    settings = {"train.max_steps": 20, "train.checkpoint_interval": 10}
    with patch_with_timer(WindowBatchSource, "get_batch"), patch_with_timer(Checkpointer, "save_checkpoint"):
        run = train_quietly(
            get_corpus_path("tales"),
            {"config": "tales", "out": scratch_directory / "tales", "settings": settings},
        )
    step, (load, save) = run.train_seconds / run.steps, (sum(each) / len(each) for each in durations.values())
    print_header("a step of `tales`", "loading its batch", "a checkpoint, every 250", "share of the run")
    print_row(
        [*(f"{1000 * each:,.1f} ms" for each in (step, load, save)), f"{(load + save / 250) / step:.2%}"]
    )


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    print_hardware()
    with tempfile.TemporaryDirectory() as directory:
        compare_plans(Path(directory))
        print()
        measure_overhead(Path(directory))
