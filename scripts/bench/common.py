"""Shared benchmark helpers: corpora, models, timing and Markdown tables."""

import argparse
import importlib.util
import io
import multiprocessing
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, suppress
from pathlib import Path
from typing import Any

import psutil
import torch

import minigpt
from minigpt.config import DataConfig, GPTConfig
from minigpt.data import read_documents
from minigpt.device import get_device_name, has_native_bf16
from minigpt.model import GPT
from minigpt.model.store import save_model
from minigpt.results import TrainResult
from minigpt.tokenizer import train_hf

SHAPES = ["tales", "gpt2"]


def get_corpus_path(name: str) -> Path:
    if not (path := Path(os.environ.get("MINIGPT_CORPORA", ""), name)).exists():
        raise SystemExit(
            f"Set MINIGPT_CORPORA to a directory that has {name}; see docs/benchmarks/README.md."
        )
    return path


def find_model(name: str, scratch_directory: Path) -> str:
    """A MODEL for a shape's name. Speed does not depend on the weights, so those of tales are random."""
    if name == "auto":
        settings = {"train.max_steps": 100, "train.batch_size": 16, "model.n_embd": 128}
        text = get_corpus_path("tinyshakespeare.txt")  # ASCII: llama-server fails on a partial character
        return str(train_quietly(text, {"out": scratch_directory / name, "settings": settings}).folder)
    if name != "tales":
        return "openai-community/gpt2" if name == "gpt2" else name
    tokenizer = train_hf(
        (text.encode() for text in read_documents([str(get_corpus_path("tales"))], DataConfig())), 8192
    )
    config = GPTConfig(vocab_size=8192, n_layer=6, n_head=8, n_embd=256, block_size=128, tie_weights=False)
    torch.manual_seed(0)
    save_model(scratch_directory / name, config, GPT(config).state_dict(), tokenizer, {})
    return str(scratch_directory / name)


def measure_best_rate(work: Callable[[], object], tokens: int, repeats: int) -> float:
    """Tokens a second in the fastest of several runs, which is the least disturbed by other programs."""
    return tokens / min(measure_seconds(work) for _ in range(repeats))


def measure_interleaved(measures: dict[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Each function's results. Calls are interleaved, so that drift in machine speed affects all equally."""
    measurements: dict[str, list[float]] = {name: [] for name in measures}
    for _ in range(rounds):
        for name, measure in measures.items():
            measurements[name].append(measure())
    return measurements


def compute_paired_ratio(numerators: Sequence[float], denominators: Sequence[float]) -> float:
    """The median of the ratios within each round."""
    return statistics.median(a / b for a, b in zip(numerators, denominators, strict=True))


def measure_seconds(work: Callable[..., object], *arguments: Any, **keywords: Any) -> float:
    start_time = time.perf_counter()
    work(*arguments, **keywords)
    return time.perf_counter() - start_time


def create_process_pool() -> ProcessPoolExecutor:
    """For a peer to run as its users would, without the settings that minigpt gives the memory allocator."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def run_in_subprocess(function: Callable[..., Any], *arguments: Any) -> Any:
    with create_process_pool() as pool:
        return pool.submit(function, *arguments).result()


def measure_peak_memory(finished: Callable[[], bool]) -> int:
    """The most resident memory that this process's descendants hold together."""
    peak = 0
    while not finished():
        with suppress(psutil.Error):
            descendants = psutil.Process().children(recursive=True)
            peak = max(peak, sum(process.memory_info().rss for process in descendants))
        time.sleep(0.05)
    return peak


def train_quietly(text: Path | list[Path], options: dict[str, Any]) -> TrainResult:
    with redirect_stderr(io.StringIO()):
        return minigpt.fit(text, overwrite=True, yes=True, **options)


def has_peer(name: str) -> bool:
    """Whether a Python package or a program of that name is here. If not, a note says so."""
    if not (found := bool(shutil.which(name) or importlib.util.find_spec(name))):
        print(f"`{name}` is not installed, and is left out.\n")
    return found


def load_transformers_model(directory: Path) -> Any:
    import transformers

    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    return transformers.AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)


def build_model_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("models", nargs="*", default=SHAPES, help="tales, gpt2, auto, or any MODEL")
    return parser


def iterate_models(names: Sequence[str]) -> Iterator[tuple[str, str, Path]]:
    """Each name with its MODEL and a scratch directory."""
    for name in names:
        with tempfile.TemporaryDirectory() as scratch_directory:
            yield name, find_model(name, Path(scratch_directory)), Path(scratch_directory)


def print_hardware() -> None:
    print(
        f"{get_device_name(torch.device('cpu'))}, "
        f"{'with' if has_native_bf16(torch.device('cpu')) else 'without'} bf16, "
        f"{torch.get_num_threads()} threads, torch {torch.__version__.partition('+')[0]}:\n"
    )


def print_header(*columns: str) -> None:
    print_row(columns)
    print_row(["---"] * len(columns))


def print_row(cells: Sequence[str]) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)
