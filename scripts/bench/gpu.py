"""Pretraining, fine-tuning and sampling on one GPU, beside `transformers`. It downloads nothing.

Speed does not depend on the weights or the text, so both are generated. Only the `shakespeare` part needs a
corpus: tinyshakespeare.txt in MINIGPT_CORPORA.
"""

import argparse
import functools
import io
import json
import os
import statistics
import tempfile
import time
from contextlib import redirect_stderr
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
from common import (
    get_corpus_path,
    measure_interleaved,
    measure_seconds,
    print_header,
    print_row,
    run_in_subprocess,
    train_quietly,
)
from training import measure_baseline_step_seconds, run_minigpt_training

import minigpt
from minigpt.config import GPTConfig
from minigpt.config.merge import load_config
from minigpt.device import get_device_name, select_device
from minigpt.model import GPT
from minigpt.model.store import save_model
from minigpt.run_directory import RunDirectory
from minigpt.sample import LanguageModel
from minigpt.tokenizer import Tokenizer, train_char, train_hf

TARGET_LOSS = 1.47  # nanoGPT's on Tiny Shakespeare
SEED = 101  # not used in tuning
FINETUNING_BATCH_SIZE = 16


def import_transformers() -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    return transformers


def measure_pretraining(directory: Path, dry_run: bool) -> None:
    """At batch 16 the plain loop fits a card in one pass. minigpt takes the preset's own batch."""
    small = {"model.n_layer": 1, "model.block_size": 16, "train.batch_size": 1} if dry_run else {}
    config = load_config("gpt2", Path(), {"train.batch_size": 16} | small)
    plain_rate = config.train.batch_size * config.model.block_size / measure_baseline_step_seconds(config, 5)
    torch.cuda.empty_cache()
    print_header("preset", "tokens a second", "MFU", "against the plain loop", "first step")
    for preset in ("gpt2", "gpt2-fast"):
        step_count = 1 if dry_run else 10
        run = run_in_subprocess(
            run_minigpt_training, preset, {"train.compile": not dry_run} | small, step_count
        )
        rate, shape = run.tokens_per_second, load_config(preset, Path(), small)
        step_tokens = shape.train.batch_size * shape.model.block_size
        first_step_seconds = run.train_seconds - step_count * step_tokens / rate
        cells = f"{rate:,.0f}", f"{run.utilisation or 0:.1%}", f"{rate / plain_rate:.1f}x"
        print_row([preset, *cells, f"{first_step_seconds:.0f} s"])


def measure_shakespeare(directory: Path, dry_run: bool) -> None:
    """Each run has a process of its own, so its seconds include starting CUDA's libraries."""
    if "MINIGPT_CORPORA" not in os.environ:
        print("Tiny Shakespeare is left out, since MINIGPT_CORPORA is not set.")
        return
    small = {"train.max_steps": 2, "train.batch_size": 1, "model.n_layer": 1} if dry_run else {}
    print_header("preset", "validation loss", "seconds", f"seconds to {TARGET_LOSS}")
    for preset in ("shakespeare", "shakespeare-gpu-fast"):
        options = {"config": preset, "out": directory / preset, "settings": {"seed": SEED} | small}
        run = run_in_subprocess(train_quietly, get_corpus_path("tinyshakespeare.txt"), options)
        rows = [
            row for row in RunDirectory(run.folder).read_metrics() if row.get("val_loss", 9) <= TARGET_LOSS
        ]
        reached = f"{rows[0]['seconds']:.1f}" if rows else "never"
        print_row([preset, f"{run.val_loss:.4f}", f"{run.train_seconds:.1f}", reached])


def generate_conversations(count: int) -> list[list[dict[str, str]]]:
    """Prompts and replies of 10 to 150 words each, from Python's help pages."""
    words, rng = " ".join(topics.values()).split(), np.random.default_rng(0)

    def generate_message(role: str) -> dict[str, str]:
        return {"role": role, "content": " ".join(rng.choice(words[:5000], rng.integers(10, 150)))}

    return [[generate_message("user"), generate_message("assistant")] for _ in range(count)]


def measure_plain_finetuning(
    directory: Path, tokenizer: Tokenizer, conversations: list[Any], lora_rank: int
) -> float:
    """Rows a second of `transformers` and `peft` in bf16 with fused AdamW, on batches sorted by length."""
    import peft

    device, dtype = select_device(), torch.bfloat16 if lora_rank else torch.float32
    model = import_transformers().AutoModelForCausalLM.from_pretrained(directory, dtype=dtype).to(device)
    if lora_rank:
        model = peft.get_peft_model(model, peft.LoraConfig(r=lora_rank, target_modules="all-linear"))
    weights = [weight for weight in model.train().parameters() if weight.requires_grad]
    optimizer, step_seconds = torch.optim.AdamW(weights, lr=1e-5, fused=True), []
    rows = sorted(map(tokenizer.encode_chat_for_training, conversations), key=lambda row: -len(row[0]))
    torch.backends.cuda.enable_cudnn_sdp(False)  # it would build a plan for every new length
    for start in range(0, len(rows), FINETUNING_BATCH_SIZE):
        start_time = time.perf_counter()
        ids, is_target = (
            torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, column)), batch_first=True).to(device)
            for column in zip(*rows[start : start + FINETUNING_BATCH_SIZE], strict=True)
        )
        with torch.autocast(device.type, torch.bfloat16):
            loss = model(ids, labels=ids.where(is_target, -100), use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        step_seconds.append(time.perf_counter() - start_time)
    return FINETUNING_BATCH_SIZE / statistics.median(step_seconds[1:])


def measure_finetuning(directory: Path, dry_run: bool) -> None:
    """SFT of random weights in the shape of SmolLM2-135M. Both rates are those of the median step."""
    tokenizer = train_hf([" ".join(topics.values()).encode()], 4096).add_chat_template()[0]
    shape = {"n_layer": 30, "n_embd": 576, "n_head": 9, "n_kv_head": 3, "n_hidden": 1536, "vocab_size": 49152}
    if dry_run:
        shape |= {"n_layer": 1, "n_embd": 36, "vocab_size": tokenizer.vocab_size}
    config = GPTConfig(arch="modern", qk_norm=False, block_size=2048, **shape)
    save_model(directory / "base", config, GPT(config).state_dict(), tokenizer, {})
    conversations = generate_conversations(FINETUNING_BATCH_SIZE * (2 if dry_run else 40))
    rows_path = directory / "rows.jsonl"
    rows_path.write_text("".join(json.dumps({"messages": each}) + "\n" for each in conversations))
    with redirect_stderr(io.StringIO()):
        minigpt.export_model(directory / "base", to="hf", out=directory / "hf")
    settings = {"train.epochs": 1, "train.batch_size": FINETUNING_BATCH_SIZE, "train.eval_interval": 1000}
    print_header("SFT", "minigpt, rows a second", "`transformers` and `peft`", "ratio")
    for lora_rank in (16, 0):
        out = directory / f"rank-{lora_rank}"
        with redirect_stderr(io.StringIO()):
            minigpt.finetune(directory / "base", rows_path, lora_rank=lora_rank, out=out, settings=settings)
            plain_rate = measure_plain_finetuning(directory / "hf", tokenizer, conversations, lora_rank)
        step_seconds = np.diff([row["seconds"] for row in RunDirectory(out).read_metrics()])
        rate = FINETUNING_BATCH_SIZE / np.median(step_seconds[1:])
        name = f"LoRA, rank {lora_rank}" if lora_rank else "all weights"
        print_row([name, f"{rate:,.0f}", f"{plain_rate:,.0f}", f"{rate / plain_rate:.1f}x"])


def measure_sampling(directory: Path, dry_run: bool) -> None:
    """Random weights in GPT-2's shape, in bf16. Each call includes its prefill and its graph capture."""
    transformers, device = import_transformers(), select_device()
    shape = {"n_layer": 1 if dry_run else 12, "n_embd": 48 if dry_run else 768, "n_head": 12}
    tokenizer = train_char("".join(map(chr, range(0x20000, 0x20000 + 50257))), end_of_text=False)
    model = GPT(GPTConfig(vocab_size=tokenizer.vocab_size, block_size=1024, **shape)).to(device)
    lm, token_count = LanguageModel(model, tokenizer, precision="bf16"), 4 if dry_run else 200
    peer = transformers.GPT2LMHeadModel(transformers.GPT2Config(**shape)).to(device, torch.bfloat16).eval()
    torch.backends.cuda.enable_cudnn_sdp(False)  # it would build a plan for every new length

    def generate_with_peer(stream_count: int, options: dict[str, Any]) -> None:
        ids = torch.ones(stream_count, 16, dtype=torch.long, device=device)
        options = {"do_sample": True, "top_k": 0, "attention_mask": ids, "eos_token_id": None} | options
        peer.generate(ids, max_new_tokens=token_count, **options).tolist()

    print_header("streams", "sampler", "minigpt, tokens a second", "`transformers`", "ratio")
    for stream_count, sampler in ((1, {}), (1, {"top_k": 50, "top_p": 0.9}), (16, {}), (64, {})):
        options = {"temperature": 0.8} | sampler
        own_options = options | {"n": stream_count, "max_tokens": token_count, "ignore_eot": True}
        measures = {
            "own": functools.partial(measure_seconds, lm.sample, chr(0x20000) * 16, **own_options),
            "peer": functools.partial(measure_seconds, generate_with_peer, stream_count, options),
        }
        seconds = measure_interleaved(measures, rounds=2 if dry_run else 4)  # the first is a warmup
        rate, peer_rate = (
            stream_count * token_count / statistics.median(each[1:]) for each in seconds.values()
        )
        name = ", ".join(f"{key} {value}" for key, value in options.items())
        print_row([str(stream_count), name, f"{rate:,.0f}", f"{peer_rate:,.0f}", f"{rate / peer_rate:.1f}x"])


PARTS = {
    "pretraining": measure_pretraining,
    "shakespeare": measure_shakespeare,
    "finetuning": measure_finetuning,
    "sampling": measure_sampling,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=list(PARTS))
    parser.add_argument("--dry-run", action="store_true", help="run at a toy size, on any device")
    arguments, start_time = parser.parse_args(), time.perf_counter()
    if not (torch.cuda.is_available() or arguments.dry_run):
        raise SystemExit("There is no CUDA device.")
    print(f"{get_device_name(select_device())}, torch {torch.__version__}")
    for part in arguments.parts or PARTS:
        print(flush=True)
        with tempfile.TemporaryDirectory() as scratch_directory:
            PARTS[part](Path(scratch_directory), arguments.dry_run)
        torch.cuda.empty_cache()
    print(f"\nTotal: {time.perf_counter() - start_time:.0f} s")
