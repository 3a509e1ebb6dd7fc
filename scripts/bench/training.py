"""Training throughput beside the plain loop: `transformers`' GPT-2 in fp32, eager, with default AdamW.

minigpt's figure is the `tokens_per_second` of a real run, so it includes loading, logging and clipping.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import print_hardware, print_header, print_row, run_in_subprocess, train_quietly

from minigpt.config import Config
from minigpt.config.merge import load_config
from minigpt.results import TrainResult

# A name, its preset, what differs from the preset, and the steps to time on a CPU.
CASES: dict[str, tuple[str, dict[str, Any], int]] = {
    "tales": ("tales", {}, 6),
    "shakespeare": ("shakespeare", {"train.batch_size": 16, "model.dropout": 0.0}, 4),
    "shakespeare-cpu": ("shakespeare-cpu", {}, 100),
    "gpt2": ("gpt2", {"train.batch_size": 2}, 2),
}


def measure_baseline_step_seconds(config: Config, steps: int) -> float:
    """The mean time of a step of the plain loop, after a first one."""
    from transformers import GPT2Config, GPT2LMHeadModel, logging

    logging.set_verbosity_error()

    shape, vocab_size = config.model, config.known.vocab_size or 0
    dropouts = dict.fromkeys(("resid_pdrop", "attn_pdrop"), shape.dropout)
    sizes = {
        "n_positions": shape.block_size,
        "n_embd": shape.n_embd,
        "n_layer": shape.n_layer,
        "n_head": shape.n_head,
    }
    rest = {
        "tie_word_embeddings": shape.tie_weights,
        "use_cache": False,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = GPT2LMHeadModel(GPT2Config(vocab_size=vocab_size, embd_pdrop=0, **sizes, **dropouts, **rest)).to(
        device
    )
    optimizer, times = torch.optim.AdamW(model.parameters(), lr=config.train.lr), []
    for _ in range(steps + 1):
        started = time.perf_counter()
        ids = torch.randint(vocab_size, (config.train.batch_size, shape.block_size), device=device)
        loss = model(ids, labels=ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        times.append(time.perf_counter() - started)
    return statistics.mean(times[1:])


def run_minigpt_training(preset: str, settings: dict[str, Any], steps: int) -> TrainResult:
    """Speed does not depend on the text, so this makes one up, with a character for each id."""
    config = load_config(preset, Path(), settings)
    alphabet = np.arange(config.known.vocab_size or 0) + 0x20000  # ideographs, which NFC leaves alone
    ids = np.random.default_rng(0).permutation(np.resize(alphabet, len(alphabet) + 100_000))
    settings = settings | {"tokenizer.kind": "char", "data.val_files": [], "data.val_fraction": 0.015}
    with tempfile.TemporaryDirectory() as out:
        settings |= {"train.max_steps": steps + 1, "train.eval_tokens": 1, "train.eval_interval": steps + 1}
        options = {"texts": ["".join(map(chr, ids))], "config": preset, "out": out, "settings": settings}
        return train_quietly([], options)


def run_benchmark() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--precision", default="auto", help="minigpt's; the plain loop is always fp32")
    arguments = parser.parse_args()
    print_hardware()
    print_header("shape", "tokens a step", "plain loop", "minigpt", "ratio")
    for name in arguments.cases:
        preset, settings, steps = CASES[name]
        steps = 100 if torch.cuda.is_available() else steps
        config = load_config(preset, Path(), settings)
        tokens = config.train.batch_size * config.model.block_size
        plain = tokens / run_in_subprocess(measure_baseline_step_seconds, config, steps)
        ours = run_in_subprocess(
            run_minigpt_training, preset, settings | {"train.precision": arguments.precision}, steps
        ).tokens_per_second
        print_row([name, f"{tokens:,}", f"{plain:,.0f}", f"{ours:,.0f}", f"{ours / plain:.2f}x"])


if __name__ == "__main__":
    run_benchmark()
