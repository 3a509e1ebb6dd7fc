"""The experiments behind Muon's rates and the rules of `auto`, and the overhead of `minigpt sweep`.

GRIDS run through `minigpt sweep`. TRIALS measure `auto` itself, which chooses anew for each row.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from common import get_corpus_path, print_hardware, print_header, print_row, train_quietly

from minigpt.config.merge import load_config
from minigpt.model.store import read_config

Trial = tuple[str, float, dict[str, Any]]  # corpus, minutes, settings

NOVELS, SHAKESPEARE, SMALL = "novels.tar.bz2", "tinyshakespeare.txt", "50 KB"
GRIDS = {
    "rates": (
        SHAKESPEARE,
        "--vary model.n_embd=64,128,256 --vary train.lr=5e-4,1e-3,2e-3,4e-3,8e-3 --seeds 1 "
        "-s tokenizer.kind=char -s model.n_layer=2 -s model.block_size=32 -s train.batch_size=32 "
        "-s train.max_steps=120 -s train.weight_decay=0",
    ),
    "optimizers": ("tales", "--vary train.optimizer=adamw,muon --seeds 3 --minutes 0.5"),
}
NO_BIGRAM_INIT: dict[str, Any] = {"train.prime_tokens": None}
LENGTHS = [*((minutes, seed) for minutes in (0.2, 1) for seed in (11, 12, 13)), (5, 11)]
TRIALS: dict[str, list[Trial]] = {
    "ingredients": [
        (NOVELS, 0.4, NO_BIGRAM_INIT | {"model.n_embd": 64} | change)
        for change in (
            {},
            {"train.optimizer": "adamw", "train.lr": 1e-2, "train.warmup_steps": 30},
            {"train.optimizer": "adamw", "train.lr": 3e-3, "train.warmup_steps": 30},
            {"train.optimizer": "adamw", "train.lr": 2e-2, "train.warmup_steps": 30},
            {"train.shortlist": None},
            {"train.prime_tokens": 2**24},
            {"model.arch": "gpt2"},
            {"model.tie_weights": True},
            {"train.schedule": "cosine"},
            {"train.precision": "fp32"},
        )
    ],
    "size": [(NOVELS, 0.4, NO_BIGRAM_INIT | {"model.n_embd": width}) for width in (32, 128)],
    "vocabulary": [
        (NOVELS, 0.4, NO_BIGRAM_INIT | {"model.n_embd": 64, "tokenizer.vocab_size": n}) for n in (2048, 32768)
    ],
    "50KB": [(SMALL, minutes, {"seed": seed}) for minutes, seed in LENGTHS],
    "1MB": [(SHAKESPEARE, minutes, {"seed": seed}) for minutes, seed in LENGTHS],
    "66MB": [(NOVELS, minutes, {"seed": seed}) for minutes, seed in LENGTHS if minutes >= 1],
}


def run_grid(corpus: str, flags: str, scratch_directory: Path) -> None:
    command = [sys.executable, "-m", "minigpt", "sweep", str(get_corpus_path(corpus)), *flags.split()]
    start_time = time.perf_counter()
    process = subprocess.run(
        [*command, "-o", scratch_directory, "--json"], capture_output=True, text=True, check=True
    )
    wall_seconds, result = time.perf_counter() - start_time, json.loads(process.stdout)
    print_header("group", "bits per byte", "std", "p")
    for group in result["groups"]:
        figures = group["mean"], group["std"], (group["difference"] or {}).get("p_value")
        print_row([group["name"], *("" if each is None else f"{each:.4g}" for each in figures)])
    run_seconds = sum(map(float, re.findall(r"took ([\d.]+) seconds", process.stderr)))
    print(
        f"\nThe command took {wall_seconds:.1f} s, its runs {run_seconds:.1f} s, "
        f"and their steps {result['train_seconds']:.1f} s.\n"
    )


def run_trial(name: str, minutes: float, settings: dict[str, Any], scratch_directory: Path) -> list[str]:
    text = scratch_directory / "small.txt" if name == SMALL else get_corpus_path(name)
    if name == SMALL:
        text.write_bytes(get_corpus_path("tales/pg36696.txt").read_bytes()[50_000:100_000])
    out = scratch_directory / "run"
    run = train_quietly(text, {"config": "auto", "out": out, "minutes": minutes, "settings": settings})
    config = load_config(None, out, {})
    return [
        f"{config.model.n_layer} x {config.model.n_embd}, {read_config(out).vocab_size:,} ids",
        f"{run.steps:,} x {config.train.batch_size * config.model.block_size:,}",
        f"{run.seconds:.0f}",
        f"{run.val_bits_per_byte:.3f}",
        f"{run.best_step:,}",
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    names = [*GRIDS, *TRIALS]
    parser.add_argument("sweeps", nargs="*", default=names, help=", ".join(names))
    print_hardware()
    for sweep in parser.parse_args().sweeps:
        with tempfile.TemporaryDirectory() as directory:
            if sweep in GRIDS:
                run_grid(*GRIDS[sweep], Path(directory))
                continue
            print_header(
                "corpus", "minutes", "set", "model", "steps", "seconds", "bits per byte", "best step"
            )
            for name, minutes, settings in TRIALS[sweep]:
                changed = ", ".join(f"{key} {value}" for key, value in settings.items())
                print_row(
                    [name, f"{minutes:g}", changed, *run_trial(name, minutes, settings, Path(directory))]
                )
            print()
