"""Evaluation speed and loss on a CPU, beside a batched fp32 loop over `transformers`' model."""

import math
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from common import (
    build_model_parser,
    get_corpus_path,
    has_peer,
    iterate_models,
    load_transformers_model,
    print_hardware,
    print_header,
    print_row,
    run_in_subprocess,
)

from minigpt.config import DataConfig
from minigpt.data import read_documents
from minigpt.evaluate import evaluate_model
from minigpt.export import export_model
from minigpt.model.store import read_config, read_tokenizer


@torch.inference_mode()
def evaluate_with_transformers(directory: Path, ids: list[int], block_size: int) -> tuple[float, float]:
    """Tokens a second at the better of two batch sizes, and the loss."""
    model, rates = load_transformers_model(directory), []
    windows = torch.tensor(ids).unfold(0, block_size + 1, block_size)
    for tokens in (4096, 1024):
        start_time, total = time.perf_counter(), 0.0
        for batch in windows.split(max(1, tokens // block_size)):
            logits = model(batch[:, :-1], use_cache=False).logits
            total += F.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten(), reduction="sum").item()
        rates.append((len(ids) - 1) / (time.perf_counter() - start_time))
    return max(rates), total / (len(ids) - 1)


def run_comparison(
    name: str, model: str, scratch_directory: Path, tokens: int | None, with_peer: bool
) -> None:
    tokenizer, config, text = read_tokenizer(model), read_config(model), scratch_directory / "text.txt"
    book = next(read_documents([str(get_corpus_path("tales") / "pg38488.txt")], DataConfig()))
    prose = book[book.index("\n\n", len(book) // 4) :].lstrip()  # past the table of contents
    windows = max(1, (tokens or (2048 if config.n_embd > 512 else 16384)) // config.block_size)
    ids = tokenizer.encode(prose)[: windows * config.block_size + 1]
    text.write_text(tokenizer.decode(ids), encoding="utf-8")

    results = {}  # the others are compared with the first
    if with_peer:
        export_model(model, to="hf", out=scratch_directory / "hf")
        results["`transformers` fp32"] = run_in_subprocess(
            evaluate_with_transformers, scratch_directory / "hf", ids, config.block_size
        )
    for precision in ("fp32", "auto", "auto", "int8"):
        run = evaluate_model(model, text, precision=precision, device="cpu")
        label = f"minigpt {run.precision}"
        results[label] = max(results.get(label, (0, 0)), (run.tokens_per_second, run.loss))
    first_rate, first_loss = next(iter(results.values()))
    for label, (rate, loss) in results.items():
        speed = [f"{rate:,.0f}", f"{rate / first_rate:.2f}x"]
        quality = [f"{loss:.4f}", f"{math.expm1(loss - first_loss):+z.2%}"]
        print_row([name, f"{len(ids) - 1:,}", label, *speed, *quality])


if __name__ == "__main__":
    parser = build_model_parser(__doc__)
    parser.add_argument("--tokens", type=int, help="how much of the text to score")
    arguments = parser.parse_args()
    print_hardware()
    with_peer = has_peer("transformers")
    print_header("model", "tokens", "program", "tokens/s", "speed", "loss", "perplexity")
    for found in iterate_models(arguments.models):
        run_comparison(*found, arguments.tokens, with_peer)
