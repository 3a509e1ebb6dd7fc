"""GRPO's time to the held-out reward that TRL reaches in a few steps, at equal settings."""

import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from common import print_hardware, print_header, print_row, run_in_subprocess
from finetune import MODEL, build_trl_arguments
from post_training import GROUP_SIZE, NEW_TOKENS, PROMPT_BATCH_SIZE, read_rows

import minigpt

STEP_COUNT, HELD_OUT_COUNT, LEARNING_RATE = 8, 48, 4e-4


def score_brevity(completions: list[list[dict[str, str]]], **_: Any) -> list[float]:
    return [max(0, 1 - len(messages[-1]["content"].split()) / 25) for messages in completions]


def train_with_minigpt(directory: Path, rows: list[dict[str, Any]]) -> float:
    for split, part in (("train", rows[:-1]), ("val", rows[-1:])):
        (directory / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))
    settings = {"train.max_steps": STEP_COUNT, "train.eval_interval": STEP_COUNT, "train.lr": LEARNING_RATE}
    settings |= {"train.decay_fraction": 1, "data.val_files": [directory / "val.jsonl"]}  # linear, as in TRL
    options = {"reward": score_brevity, "lora_rank": 16, "out": directory / "minigpt", "settings": settings}
    return minigpt.finetune(MODEL, directory / "train.jsonl", **options).train_seconds


def train_with_trl(directory: Path, rows: list[dict[str, Any]]) -> float:
    import transformers
    import trl

    fields, arguments = build_trl_arguments(directory, rows[:-1], 16)
    fields |= {"learning_rate": LEARNING_RATE, "max_steps": STEP_COUNT, "max_completion_length": NEW_TOKENS}
    fields |= {"per_device_train_batch_size": PROMPT_BATCH_SIZE * GROUP_SIZE, "num_generations": GROUP_SIZE}
    arguments["processing_class"].padding_side = "left"
    trainer = trl.GRPOTrainer(MODEL, score_brevity, trl.GRPOConfig(**fields), **arguments)
    trainer.remove_callback(transformers.PrinterCallback)
    start_time = time.perf_counter()
    trainer.train()
    seconds = time.perf_counter() - start_time
    trainer.model.merge_and_unload().save_pretrained(directory / "trl")
    trainer.processing_class.save_pretrained(directory / "trl")
    return seconds


def format_held_out_reward(model: str | Path, rows: list[dict[str, Any]]) -> str:
    """The mean and its standard error. minigpt samples every model, with the same seeds."""
    language_model, options = minigpt.load(model), {"temperature": 1, "max_tokens": NEW_TOKENS}
    replies = [language_model.chat(row["prompt"], seed=seed, **options) for seed, row in enumerate(rows)]
    rewards = score_brevity([[{"content": reply}] for reply in replies])
    return f"{statistics.mean(rewards):.2f} ± {statistics.stdev(rewards) / len(rewards) ** 0.5:.2f}"


if __name__ == "__main__":
    print_hardware()
    print_header("trainer", "seconds", "held-out reward")
    rows = read_rows("grpo", HELD_OUT_COUNT + STEP_COUNT * PROMPT_BATCH_SIZE)
    held_out, training = rows[:HELD_OUT_COUNT], rows[HELD_OUT_COUNT:]
    print_row(["none", "", format_held_out_reward(MODEL, held_out)])
    with tempfile.TemporaryDirectory() as directory:
        for name, train in (("minigpt", train_with_minigpt), ("trl", train_with_trl)):
            seconds = run_in_subprocess(train, Path(directory), training)
            print_row([name, f"{seconds:.1f}", format_held_out_reward(Path(directory, name), held_out)])
