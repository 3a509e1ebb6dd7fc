"""Task accuracy and speed on a CPU, beside lm-evaluation-harness on the same prompts."""

import argparse
import functools
import json
import os
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
from common import create_process_pool, get_corpus_path, has_peer, print_hardware, print_header, print_row

from minigpt.device import DTYPES, create_autocast, select_device
from minigpt.evaluate.tasks import TaskOptions, TaskRunner, read_tasks
from minigpt.model.store import StoredModel, load_model

MODELS = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"]
# By task: its file, the rows to use, and the harness's batch sizes to try.
TASKS = {
    "arc_easy": ("tasks/arc_easy_400.jsonl", 40, [4, 16, 32]),
    "blimp": ("tasks/blimp_2010.jsonl", 134, [16, 32, 64]),
    "last_word": ("hellaswag_200.jsonl", 25, [2, 4, 8]),
    "gsm8k": ("tasks/gsm8k_300.jsonl", 32, [16, 32]),
}


class Result(NamedTuple):
    seconds: float
    outcomes: dict[str, list[bool]]
    """By metric, whether each row is correct."""
    outputs: list[Any]
    """Each row's generated text, or its sorted log-likelihoods."""


def read_clock() -> float:
    """With OMP_NUM_THREADS=1 it is CPU time, which excludes the time that other processes run."""
    return time.process_time() if torch.get_num_threads() == 1 else time.perf_counter()


def write_subset(name: str, row_count: int, directory: Path) -> Path:
    """Evenly spaced rows. The last-word task is made from HellaSwag's contexts."""
    rows = list(map(json.loads, get_corpus_path(TASKS[name][0]).read_bytes().splitlines()))
    row_count = min(row_count, len(rows))
    rows = [rows[index * len(rows) // row_count] for index in range(row_count)]
    if name == "last_word":
        pairs = (row["ctx"].rstrip(" .").rsplit(" ", 1) for row in rows)
        rows = [{"context": context, "continuation": word} for context, word in pairs]
    (path := directory / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def build_harness_config(path: Path, max_tokens: int) -> dict[str, Any]:
    """BLiMP and GSM8K use the harness's own definitions: zero-shot, and GSM8K with flexible extraction."""
    import lm_eval
    import yaml

    def read_definition(name: str) -> dict[str, Any]:
        return dict(yaml.safe_load((Path(lm_eval.__file__).parent / "tasks" / name).read_text()))

    if path.stem == "blimp":
        config = read_definition("blimp/_template_yaml")
    elif path.stem == "gsm8k":
        config = read_definition("gsm8k/gsm8k.yaml")
        config["filter_list"] = config["filter_list"][1:]
        config["generation_kwargs"]["max_gen_toks"] = max_tokens
    elif path.stem == "arc_easy":
        config = {"output_type": "multiple_choice", "doc_to_text": "query", "doc_to_choice": "choices"}
        config["doc_to_target"] = "gold"
    else:
        config = {"output_type": "loglikelihood", "doc_to_text": "context"}
        config["doc_to_target"] = "{{' ' + continuation}}"
    return config | {
        **dict.fromkeys(["dataset_name", "training_split", "validation_split", "fewshot_split"]),
        "task": path.stem,
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(path)}, "cache_dir": str(path.parent / "cache")},
        "test_split": "test",
        "num_fewshot": 0,
    }


@functools.lru_cache(maxsize=1)
def load_harness_model(model: str, precision: str) -> Any:
    from lm_eval.models.huggingface import HFLM

    harness_model = HFLM(model, device="cpu", dtype=DTYPES[precision])
    harness_model._model_call(torch.zeros(4, 32, dtype=torch.long))  # page the weights in
    return harness_model


def run_harness(model: str, precision: str, path: Path, max_tokens: int, batch_size: int) -> Result:
    harness_model = load_harness_model(model, precision)
    from lm_eval import evaluate
    from lm_eval.tasks import TaskManager

    harness_model.batch_size_per_gpu = batch_size
    tasks = TaskManager(include_defaults=False).load([build_harness_config(path, max_tokens)])
    start_time = read_clock()
    samples = evaluate(harness_model, tasks, bootstrap_iters=0, log_samples=True)["samples"][path.stem]
    seconds = read_clock() - start_time
    names = {"acc": "acc", "exact_match": "acc", "acc_norm": "acc_norm"}
    outcomes = {names[key]: [bool(each[key]) for each in samples] for key in names if key in samples[0]}
    if path.stem == "gsm8k":
        return Result(seconds, outcomes, [each["resps"][0][0] for each in samples])
    return Result(seconds, outcomes, [sorted(reply[0][0] for reply in each["resps"]) for each in samples])


def run_minigpt(stored: StoredModel, precision: str, path: Path, max_tokens: int) -> Result:
    start_time, options = read_clock(), TaskOptions(max_tokens=max_tokens, chat=False)
    runner = TaskRunner(read_tasks([path])[0], stored.tokenizer, stored.model.config.block_size, options)
    with create_autocast(select_device("cpu"), DTYPES[precision]):
        rows = runner.predict_rows(stored.model)
    seconds = read_clock() - start_time
    outcomes = {"acc": [row.correct for row in rows], "acc_norm": [bool(row.correct_norm) for row in rows]}
    return Result(
        seconds, outcomes, [sorted(row.log_likelihoods) if row.text is None else row.text for row in rows]
    )


def describe_agreement(actual: Result, expected: Result) -> list[str]:
    """The counts of correct rows, the rows whose outcome differs, and the difference of the outputs."""
    counts = [
        " / ".join(str(sum(each.outcomes[name])) for name in expected.outcomes) for each in (expected, actual)
    ]
    differing = {
        index
        for name, outcomes in expected.outcomes.items()
        for index, outcome in enumerate(outcomes)
        if outcome != actual.outcomes[name][index]
    }
    pairs = list(zip(actual.outputs, expected.outputs, strict=True))
    if isinstance(pairs[0][0], str):
        return [*counts, str(len(differing)), f"{sum(a == b for a, b in pairs)} equal texts"]
    error = max(abs(a - b) for pair in pairs for a, b in zip(*pair, strict=True))
    return [*counts, str(len(differing)), f"within {error:.1g} nats"]


def compare_model(model: str, arguments: argparse.Namespace, directory: Path) -> None:
    stored = load_model(model)
    with create_process_pool() as pool, torch.no_grad():
        stored.model(torch.zeros(4, 32, dtype=torch.long))  # page the weights in
        for name in arguments.tasks:
            path = write_subset(name, arguments.rows or TASKS[name][1], directory)
            results = {
                size: pool.submit(
                    run_harness, model, arguments.harness_precision, path, arguments.max_tokens, size
                ).result()
                for size in arguments.batch_sizes or TASKS[name][2]
            }
            expected = min(results.values())
            times = ", ".join(f"{result.seconds:.1f} ({size})" for size, result in results.items())
            for precision in arguments.precisions:
                actual = run_minigpt(stored, precision, path, arguments.max_tokens)
                speed = [times, f"{actual.seconds:.2f}", f"{expected.seconds / actual.seconds:.1f}x"]
                print_row(
                    [
                        model,
                        name,
                        str(len(actual.outputs)),
                        precision,
                        *speed,
                        *describe_agreement(actual, expected),
                    ]
                )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help="Hugging Face ids or directories")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--rows", type=int, help="rows of each task at most")
    parser.add_argument("--max-tokens", type=int, default=32, help="of a generated answer")
    parser.add_argument("--batch-sizes", nargs="+", type=int, help="the harness's; the fastest counts")
    parser.add_argument("--precisions", nargs="+", choices=["fp32", "bf16"], default=["fp32", "bf16"])
    parser.add_argument("--harness-precision", choices=["fp32", "bf16"], default="fp32")
    arguments = parser.parse_args()
    os.environ |= {"TQDM_DISABLE": "1", "HF_DATASETS_OFFLINE": "1"}  # for the harness's process
    print_hardware()
    if has_peer("lm_eval"):
        print_header(
            *("model", "task", "rows", "precision", "harness seconds (batch size)", "seconds", "speed"),
            *("harness correct", "correct", "rows that differ", "outputs"),
        )
        for model in arguments.models:
            with tempfile.TemporaryDirectory() as directory:
                compare_model(model, arguments, Path(directory))
