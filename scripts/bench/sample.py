"""Sampling speed on a CPU, beside `transformers`' generate and llama.cpp (if it is on PATH)."""

import functools
import json
import statistics
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from common import (
    build_model_parser,
    compute_paired_ratio,
    create_process_pool,
    has_peer,
    iterate_models,
    load_transformers_model,
    measure_interleaved,
    measure_seconds,
    print_hardware,
    print_header,
    print_row,
)

from minigpt.config import GPTConfig
from minigpt.export import export_model
from minigpt.model.store import read_config
from minigpt.sample import LanguageModel, load

CASES = ["stream", "prompt", "batch", "long"]
PROGRAMS = ["default", "int8", "`transformers`", "F16", "Q8_0"]
RATIOS = [("default", "`transformers`"), ("default", "F16"), ("int8", "Q8_0")]

load_cached_model = functools.cache(load_transformers_model)


@dataclass(frozen=True)
class Case:
    label: str
    prompt: int  # tokens read
    new: int  # tokens written in each sample
    samples: int = 1
    rounds: int = 1

    @property
    def tokens(self) -> int:
        return max(self.prompt, self.new * self.samples)


def make_case(name: str, config: GPTConfig) -> Case:
    """Large models get less to do, as the slowest peer would take minutes."""
    large, context = config.n_embd > 512, config.block_size
    new, prompt = min(60 if large else 120, context - 1), min(512, context - 8)
    each = 8 if large else new // 2
    return {
        "stream": Case(f"one stream of {new}", 1, new, rounds=5 if large else 7),
        "prompt": Case(f"a prompt of {prompt}", prompt, 1, rounds=2 if large else 4),
        "batch": Case(f"16 samples of {each}", 1, each, 16, rounds=1 if large else 2),
        "long": Case(f"one stream of {3 * context:,}", 1, 3 * context, rounds=1 if large else 4),
    }[name]


def measure_minigpt_rate(lm: LanguageModel, case: Case) -> float:
    prompt = lm.tokenizer.decode(lm.tokenizer.encode(" the" * case.prompt)[: case.prompt])
    lm.sample(max_tokens=1)  # llama-bench warms up with a token too
    return case.tokens / measure_seconds(
        lm.sample, prompt, n=case.samples, max_tokens=case.new, ignore_eot=True
    )


def measure_transformers_rate(directory: Path, case: Case) -> float:
    model, ids = load_cached_model(directory), torch.ones(case.samples, case.prompt, dtype=torch.long)
    options = {"do_sample": True, "temperature": 0.8, "top_k": 0, "attention_mask": ids, "eos_token_id": None}
    model(ids[:1, :1])
    return case.tokens / measure_seconds(model.generate, ids, max_new_tokens=case.new, **options)


def measure_llama_rate(path: Path, case: Case) -> float:
    """The better of with and without flash attention. Its benchmarks leave out the choice of a token."""

    def run_program(program: str, options: str) -> str:
        command = [program, "-m", str(path), "-t", str(torch.get_num_threads()), *options.split()]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    if case.samples > 1:
        sizes = f"-c {256 * case.samples} -npp 1 -ntg {case.new} -npl {case.samples}"
        outputs = [
            run_program("llama-batched-bench", f"{sizes} --output-format jsonl -fa {on}") for on in (0, 1)
        ]
        return max(json.loads(output[output.index("{") :])["speed_tg"] for output in outputs)
    sizes = f"-p {case.prompt} -n 0" if case.new == 1 else f"-p 0 -n {case.new}"
    return max(
        row["avg_ts"] for row in json.loads(run_program("llama-bench", f"{sizes} -fa 0,1 -r 1 -o json"))
    )


def run_comparison(
    name: str, model: str, scratch_directory: Path, cases: list[str], installed: set[str]
) -> None:
    config, warm_up = read_config(model), Case("", 2, 2)
    ours: dict[str, Callable[[Case], float]] = {}
    peers: dict[str, Callable[[Case], float]] = {}
    with create_process_pool() as pool:
        for label, precision in (("default", "auto"), ("int8", "int8")):
            ours[label] = functools.partial(
                measure_minigpt_rate, load(model, precision=precision, device="cpu")
            )
            ours[label](warm_up)
        if "transformers" in installed:
            export_model(model, to="hf", out=scratch_directory / "hf")
            peers["`transformers`"] = lambda c: pool.submit(
                measure_transformers_rate, scratch_directory / "hf", c
            ).result()
            peers["`transformers`"](warm_up)
        for dtype in ("F16", "Q8_0") if "llama-bench" in installed else ():
            export_model(model, to="gguf", out=scratch_directory / f"{dtype}.gguf", dtype=dtype)
            peers[dtype] = functools.partial(measure_llama_rate, scratch_directory / f"{dtype}.gguf")
        for case in (make_case(each, config) for each in cases):
            # The peers' benchmarks stay inside the context.
            programs = ours | peers if case.prompt + case.new <= config.block_size else ours
            measures = {label: functools.partial(rate, case) for label, rate in programs.items()}
            rounds = measure_interleaved(measures, case.rounds)
            rates = [
                f"{statistics.median(rounds[label]):,.0f}" if label in rounds else "" for label in PROGRAMS
            ]
            ratios = [
                f"{compute_paired_ratio(rounds[a], rounds[b]):.2f}x" if b in rounds else "" for a, b in RATIOS
            ]
            print_row([name, case.label, *rates, *ratios])


if __name__ == "__main__":
    parser = build_model_parser(__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    arguments = parser.parse_args()
    print_hardware()
    installed = set(filter(has_peer, ["transformers", "llama-bench"]))
    print("Tokens a second. F16 and Q8_0 are llama.cpp.\n")
    print_header("model", "case", *PROGRAMS, *(" / ".join(pair) for pair in RATIOS))
    for found in iterate_models(arguments.models):
        run_comparison(*found, arguments.cases, installed)
