"""The speed of dpo, reward and grpo beside TRL's trainers, with LoRA of rank 16 on the same rows."""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

from common import get_corpus_path, print_hardware, print_header, print_row, run_in_subprocess
from finetune import MODEL, build_trl_arguments

PAIR_COUNT, PAIR_BATCH_SIZE = 24, 8
PROMPT_COUNT, PROMPT_BATCH_SIZE, GROUP_SIZE, NEW_TOKENS = 6, 2, 8, 32


def score_length(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [-len(set(ids)) / NEW_TOKENS for ids in completion_ids]


def read_rows(method: str, row_count: int = 0) -> list[dict[str, Any]]:
    """The training rows, and then one for validation."""
    rows = []
    for row in map(json.loads, get_corpus_path("chat/politeness.jsonl").read_bytes().splitlines()):
        prompt = [{"role": "user", "content": "\n\n".join(filter(None, (row["instruction"], row["input"])))}]
        replies = {name: [{"role": "assistant", "content": row[name]}] for name in ("chosen", "rejected")}
        if row["chosen"] != row["rejected"]:
            rows.append({"prompt": prompt} | ({} if method == "grpo" else replies))
    return rows[: (row_count or (PROMPT_COUNT if method == "grpo" else PAIR_COUNT)) + 1]


def measure_minigpt_rate(method: str, directory: Path) -> float:
    import minigpt

    rows = [json.dumps(row) + "\n" for row in read_rows(method)]
    (directory / "train.jsonl").write_text("".join(rows[:-1]))
    (directory / "val.jsonl").write_text(rows[-1])
    settings = {
        "train.epochs": 1,
        "train.lr": 2e-4,
        "data.val_files": [directory / "val.jsonl"],
        "train.batch_size": PAIR_BATCH_SIZE,
    }
    options: dict[str, Any] = {"method": method, "lora_rank": 16, "out": directory / method}
    if method == "grpo":
        settings |= {"train.batch_size": PROMPT_BATCH_SIZE, "finetune.max_new_tokens": NEW_TOKENS}
        options["reward"] = score_length
    return minigpt.finetune(
        MODEL, directory / "train.jsonl", settings=settings, **options
    ).examples_per_second


def measure_trl_rate(method: str, directory: Path) -> float:
    import transformers
    import trl

    rows, options = read_rows(method)[:-1], {"per_device_train_batch_size": PAIR_BATCH_SIZE}
    fields, arguments = build_trl_arguments(directory, rows, 16)
    if method == "grpo":
        options = {
            "per_device_train_batch_size": PROMPT_BATCH_SIZE * GROUP_SIZE,
            "num_generations": GROUP_SIZE,
        }
        config = trl.GRPOConfig(**fields, **options, max_completion_length=NEW_TOKENS)
        arguments["processing_class"].padding_side = "left"
        trainer = trl.GRPOTrainer(MODEL, score_length, config, **arguments)
    elif method == "dpo":
        trainer = trl.DPOTrainer(MODEL, args=trl.DPOConfig(**fields, **options), **arguments)
    else:
        arguments["peft_config"].task_type = "SEQ_CLS"
        trainer = trl.RewardTrainer(MODEL, trl.RewardConfig(**fields, **options), **arguments)
    trainer.remove_callback(transformers.PrinterCallback)
    start_time = time.perf_counter()
    trainer.train()
    return len(rows) / (time.perf_counter() - start_time)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("methods", nargs="*", default=["dpo", "reward", "grpo"])
    methods = parser.parse_args().methods
    print_hardware()
    print_header("method", "rows a second", "TRL", "ratio")
    for method in methods:
        with tempfile.TemporaryDirectory() as directory:
            own, peer = (
                run_in_subprocess(measure, method, Path(directory))
                for measure in (measure_minigpt_rate, measure_trl_rate)
            )
        print_row([method, f"{own:.3f}", f"{peer:.3f}", f"{own / peer:.1f}x"])
