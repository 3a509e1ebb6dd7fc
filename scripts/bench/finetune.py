"""SFT throughput, validation loss and peak memory beside TRL's SFTTrainer, on the same rows and split.

Each run is a process of its own. TRL is run with several settings.
"""

import argparse
import json
import resource
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from common import get_corpus_path, print_hardware, print_header, print_row, run_in_subprocess

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# By name: the file, the LoRA rank, and the rows of an epoch.
CASES = {
    "lora-politeness": ("politeness.jsonl", 16, 64),
    "lora-dolly": ("dolly.jsonl", 16, 16),
    "full-politeness": ("politeness.jsonl", 0, 64),
}


class Measurement(NamedTuple):
    rows_per_second: float
    val_loss: float
    peak_bytes: int


def read_rows(name: str) -> list[dict[str, Any]]:
    """The rows as prompts and completions, for which TRL trains on the completion alone. One per prompt."""
    rows = {}
    for row in map(json.loads, get_corpus_path(f"chat/{name}").read_bytes().splitlines()):
        prompt = "\n\n".join(filter(str.strip, (row["instruction"], row["input"])))
        rows[prompt.casefold()] = {
            "prompt": [{"role": "user", "content": prompt}],
            "completion": [{"role": "assistant", "content": row["output"]}],
        }
    return list(rows.values())


def get_peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def run_minigpt(directory: Path, lora_rank: int) -> Measurement:
    import minigpt

    settings = {"train.epochs": 1, "finetune.max_length": 1024, "data.val_files": [directory / "val.jsonl"]}
    result = minigpt.finetune(
        MODEL,
        directory / "train.jsonl",
        lora_rank=lora_rank,
        out=directory / "run",
        settings=settings,
        overwrite=True,
    )
    return Measurement(result.examples_per_second, result.val_loss, get_peak_bytes())


def build_trl_arguments(
    directory: Path, rows: list[dict[str, Any]], lora_rank: int
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The fields of any TRL config at their fastest on this CPU, and the trainer's other arguments."""
    import datasets
    import peft
    import torch
    import transformers

    from minigpt.device import has_native_bf16

    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    has_bf16 = has_native_bf16(torch.device("cpu"))
    fields = {
        "output_dir": directory / "trl",
        "learning_rate": 2e-4 if lora_rank else 2e-5,
        "model_init_kwargs": {"dtype": "bfloat16" if has_bf16 and lora_rank else "float32"},
        **{"bf16": has_bf16, "activation_checkpointing": False, "use_cpu": True, "num_train_epochs": 1},
        **{"save_strategy": "no", "report_to": [], "disable_tqdm": True},
    }
    lora = {"r": lora_rank, "lora_alpha": 2 * lora_rank, "target_modules": "all-linear"}
    return fields, {
        "train_dataset": datasets.Dataset.from_list(rows),
        # AutoTokenizer would drop the rule for digits in SmolLM2's tokenizer.json.
        "processing_class": transformers.PreTrainedTokenizerFast.from_pretrained(MODEL),
        "peft_config": peft.LoraConfig(**lora) if lora_rank else None,
    }


def run_trl(directory: Path, lora_rank: int, options: dict[str, Any]) -> Measurement:
    """The loss is measured by minigpt on the saved model, so that both cover the same tokens."""
    import transformers
    import trl

    from minigpt.device import select_device

    if options.pop("allocator", False):
        select_device("cpu")  # applies minigpt's settings to glibc's allocator
    rows = list(map(json.loads, (directory / "train.jsonl").read_bytes().splitlines()))
    fields, arguments = build_trl_arguments(directory, rows, lora_rank)
    trainer = trl.SFTTrainer(MODEL, trl.SFTConfig(**fields | options, max_length=1024), **arguments)
    trainer.remove_callback(transformers.PrinterCallback)
    start_time = time.perf_counter()
    trainer.train()
    seconds, peak_bytes = time.perf_counter() - start_time, get_peak_bytes()
    model = trainer.model.merge_and_unload() if lora_rank else trainer.model
    model.save_pretrained(directory / "trl")
    trainer.processing_class.save_pretrained(directory / "trl")
    return Measurement(len(rows) / seconds, score_on_validation(directory), peak_bytes)


def score_on_validation(directory: Path) -> float:
    import torch

    from minigpt.data.conversations.dataset import open_conversations
    from minigpt.device import create_autocast, select_dtype
    from minigpt.evaluate.conversations import score_examples
    from minigpt.model.store import load_model, read_facts

    dataset = open_conversations(directory / "run/data", read_facts(directory / "run")["data_fingerprint"])
    stored, cpu = load_model(directory / "trl"), torch.device("cpu")
    with create_autocast(cpu, select_dtype(cpu)):
        examples = dataset.splits["val"]
        return score_examples(stored.model, examples, stored.tokenizer.get_byte_lengths()).loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--rows", type=int, help="training rows, in place of each case's own number")
    parser.add_argument(
        "--trl", action="append", type=json.loads, help="SFTConfig fields as JSON; repeatable"
    )
    arguments = parser.parse_args()
    print_hardware()
    print_header("case", "trainer", "rows a second", "minigpt's ratio", "validation loss", "peak memory")
    for case in arguments.cases:
        name, lora_rank, row_count = CASES[case]
        rows, row_count = read_rows(name), arguments.rows or row_count
        small, large = (
            {"per_device_train_batch_size": size} for size in ((1, 2) if "dolly" in case else (8, 16))
        )
        settings = [
            small,
            large | {"train_sampling_strategy": "group_by_length"},
            small | {"allocator": True},
        ]
        with tempfile.TemporaryDirectory() as temporary:
            directory = Path(temporary)
            for split, part in (("train", rows[:row_count]), ("val", rows[-max(8, row_count // 4) :])):
                (directory / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))
            own = run_in_subprocess(run_minigpt, directory, lora_rank)
            results = {"minigpt": own}
            for options in arguments.trl or settings:
                results[f"TRL {json.dumps(options)}"] = run_in_subprocess(
                    run_trl, directory, lora_rank, options
                )
        for trainer, (rate, loss, peak_bytes) in results.items():
            ratio = f"{own.rows_per_second / rate:.1f}x"
            print_row([case, trainer, f"{rate:.2f}", ratio, f"{loss:.4f}", f"{peak_bytes / 1e9:.2f} GB"])


if __name__ == "__main__":
    main()
