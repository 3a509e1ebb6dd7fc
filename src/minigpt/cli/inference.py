"""The commands that use a trained model: sample, eval and export."""

__lazy_modules__ = ["minigpt.evaluate", "minigpt.export", "minigpt.sample", "minigpt.sample.params"]

import contextlib
import importlib
import sys
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import minigpt
from minigpt.cli.output import JsonOption, print_result
from minigpt.console import escape_control_characters, log_info
from minigpt.errors import UserError
from minigpt.evaluate import TaskScore, evaluate_model
from minigpt.export import export_model
from minigpt.sample import LanguageModel, load
from minigpt.sample.params import check_sample_count, validate_sampling_params

ModelArgument = Annotated[
    str, Argument(help="A run directory, a model directory, or a Hugging Face checkpoint's directory or id.")
]
PrecisionOption = Annotated[str, Option(help="auto, fp32, bf16, fp16 or int8.")]
DeviceOption = Annotated[str, Option(help="auto, cpu, mps, cuda or cuda:N.")]


def sample(
    model: ModelArgument,
    prompt: Annotated[
        list[str] | None, Option("--prompt", "-p", help="Text to continue; repeatable.")
    ] = None,
    max_tokens: Annotated[int | None, Option(help="New tokens at most.", show_default="200")] = None,
    temperature: Annotated[float | None, Option(help="0 is greedy.", show_default="0.8")] = None,
    top_k: Annotated[int | None, Option(help="Sample from the K most probable tokens.")] = None,
    top_p: Annotated[float | None, Option(help="Nucleus sampling: keep a probability mass of P.")] = None,
    min_p: Annotated[float | None, Option(help="Drop tokens less likely than P times the best.")] = None,
    repetition_penalty: Annotated[float | None, Option(help="Above 1, discourages recent tokens.")] = None,
    stop: Annotated[list[str] | None, Option(help="End before this string; repeatable.")] = None,
    samples: Annotated[int, Option("--samples", "-n", min=1, help="Samples of each prompt.")] = 1,
    seed: Annotated[int | None, Option(help="Makes the samples repeatable.")] = None,
    ignore_eot: Annotated[bool, Option("--ignore-eot", help="Continue past end of text.")] = False,
    stride: Annotated[int | None, Option(help="Tokens evicted when full.", show_default="half")] = None,
    next_tokens: Annotated[
        int | None, Option(min=1, help="List the N likeliest next tokens instead.")
    ] = None,
    interactive: Annotated[bool, Option("--interactive", "-i", help="Read prompts, one a line.")] = False,
    precision: PrecisionOption = "auto",
    device: DeviceOption = "auto",
    as_json: JsonOption = False,
) -> None:
    """Generate text."""
    if interactive and (prompt or as_json):
        raise UserError("--interactive reads its prompts from the terminal. Leave out --prompt and --json.")
    if next_tokens and len(prompt or []) > 1:
        raise UserError("--next-tokens takes one --prompt.")

    arguments = {
        "max_tokens": max_tokens,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "repetition_penalty": repetition_penalty,
        "stop": stop,
        "seed": seed,
        "ignore_eot": ignore_eot,
        "stride": stride,
    }
    options = {name: value for name, value in arguments.items() if value is not None}
    # Validate before `load`, which may download the model.
    check_sample_count(prompt or [""], samples, validate_sampling_params(**options))
    lm = load(model, precision=precision, device=device)

    def print_completions(prompts: list[str]) -> None:
        if next_tokens:
            _print_next_tokens(lm, prompts[0], next_tokens, options, as_json)
        else:
            _print_samples(lm, prompts, samples, options, as_json)

    if not interactive:
        return print_completions(prompt or [""])
    for line in read_prompts():
        try:
            print_completions([line])
        except UserError as error:
            log_info(str(error))
        except KeyboardInterrupt:
            print()


def _print_samples(
    lm: LanguageModel, prompts: list[str], n: int, options: dict[str, Any], as_json: bool
) -> None:
    if as_json or n * len(prompts) > 1:
        result = lm.sample(prompts, n=n, **options)
        print_result(
            asdict(result), "\n---\n".join(each.prompt + each.text for each in result.samples), as_json
        )
        return
    chunks = lm.stream(prompts[0], **options)
    print(escape_control_characters(prompts[0]), end="", flush=True)
    for chunk in chunks:
        print(escape_control_characters(chunk), end="", flush=True)
    print()


def _print_next_tokens(
    lm: LanguageModel, prompt: str, count: int, options: dict[str, Any], as_json: bool
) -> None:
    candidates = lm.next_tokens(prompt, count, **options)
    lines = [f"{each.probability:8.2%}  {each.id:>6}  {each.text!r}" for each in candidates]
    print_result({"next_tokens": [asdict(each) for each in candidates]}, "\n".join(lines), as_json)


def read_prompts() -> Iterator[str]:
    if is_terminal := sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # enables line editing and history in input()
        log_info("Type a prompt and press Enter. Ctrl-C stops a sample, and at the prompt it quits.")
    try:
        while True:
            yield input("> " if is_terminal else "")
    except (EOFError, KeyboardInterrupt):
        return


def evaluate(
    model: ModelArgument,
    text: Annotated[
        list[str] | None,
        Argument(help="Files, directories, globs or URLs.", show_default="the validation split"),
    ] = None,
    split: Annotated[str, Option(help="Without text, the split to score: val or test.")] = "val",
    task: Annotated[
        list[str] | None, Option(help="Task files, directories, globs or URLs; repeatable.")
    ] = None,
    hellaswag: Annotated[Path | None, Option(help="HellaSwag rows, as JSONL or Parquet.")] = None,
    limit: Annotated[int | None, Option(help="Score at most N evenly spaced rows of each task.")] = None,
    shots: Annotated[int, Option(help="Use each task's first N rows as few-shot examples.")] = 0,
    max_tokens: Annotated[int, Option(help="Tokens of a generated answer at most.")] = 256,
    no_chat: Annotated[bool, Option("--no-chat", help="Generate answers without the chat template.")] = False,
    subset_field: Annotated[
        str | None, Option(help="The field that groups a task's rows into subsets.")
    ] = None,
    predictions: Annotated[
        Path | None, Option(help="A new JSONL file for the result of each task row.")
    ] = None,
    text_field: Annotated[str, Option(help="The field with the text in JSONL, JSON, CSV, Parquet.")] = "text",
    encoding: Annotated[str, Option(help="The encoding of text files.")] = "auto",
    yes: Annotated[bool, Option("--yes", "-y", help="Agree to a large download.")] = False,
    precision: PrecisionOption = "auto",
    device: DeviceOption = "auto",
    as_json: JsonOption = False,
) -> None:
    """Measure loss, perplexity, bits per byte and task accuracy."""
    result = evaluate_model(
        model,
        text or (),
        split=split,
        tasks=task or (),
        hellaswag=hellaswag,
        limit=limit,
        shots=shots,
        max_tokens=max_tokens,
        chat=not no_chat,
        subset_field=subset_field,
        predictions=predictions,
        precision=precision,
        device=device,
        text_field=text_field,
        encoding=encoding,
        yes=yes,
    )
    lines = []
    if result.loss is not None:
        lines += [
            f"loss           {result.loss:.4f}",
            f"perplexity     {result.perplexity:,.2f}",
            f"bits per byte  {result.bits_per_byte:.4f}",
            f"predicted      {result.tokens:,} tokens, {result.bytes:,} bytes",
        ]
    lines.append(f"precision      {result.precision}")
    if result.tasks:
        lines += ["", *_format_task_table(result.tasks)]
    print_result(asdict(result), "\n".join(lines), as_json)


def _format_task_table(tasks: dict[str, TaskScore]) -> list[str]:
    """A row for each task, followed by its subsets. Empty columns are omitted."""

    def format_accuracy(accuracy: float | None, error: float | None = None) -> str:
        return "" if accuracy is None else f"{accuracy:.2%}" + ("" if error is None else f" ± {error:6.2%}")

    def format_cells(name: str, score: TaskScore) -> list[str]:
        return [
            escape_control_characters(" ".join(name.splitlines())),
            f"{score.n:,}",
            format_accuracy(score.acc, score.acc_stderr),
            format_accuracy(score.acc_norm, score.acc_norm_stderr),
            format_accuracy(score.chance),
            "" if score.perplexity is None else f"{score.perplexity:,.2f}",
            f"{score.cropped:,}" if score.cropped else "",
        ]

    rows = [["task", "rows", "acc", "acc_norm", "chance", "perplexity", "cropped"]]
    for name, score in tasks.items():
        rows += [
            format_cells(name, score),
            *(format_cells(f"  {key}", each) for key, each in score.subsets.items()),
        ]
    columns = [
        [(cell.rjust if index else cell.ljust)(max(map(len, column))) for cell in column]
        for index, column in enumerate(zip(*rows, strict=True))
        if any(column[1:])
    ]
    return ["   ".join(cells).rstrip() for cells in zip(*columns, strict=True)]


def score(
    model: ModelArgument,
    replies: Annotated[list[str], Argument(help="The replies to score.")],
    prompt: Annotated[str, Option("--prompt", "-p", help="The user's message that they reply to.")],
    device: DeviceOption = "auto",
    as_json: JsonOption = False,
) -> None:
    """Score replies with a reward model."""
    scores = minigpt.RewardModel(model, device=device).score_replies(prompt, replies)
    print_result({"scores": scores}, "\n".join(f"{value:.4f}" for value in scores), as_json)


def export(
    model: ModelArgument,
    to: Annotated[str, Option(help="hf for transformers, gguf for llama.cpp, or peft for a LoRA adapter.")],
    out: Annotated[Path, Option("--out", "-o", help="The directory or file to write.")],
    dtype: Annotated[
        str, Option(help="For hf and peft: f32 (auto), f16, bf16. For gguf: f16 (auto), q8_0, f32.")
    ] = "auto",
    as_json: JsonOption = False,
) -> None:
    """Write a model for transformers or llama.cpp, or its adapter for peft."""
    result = export_model(model, to=to, out=out, dtype=dtype)
    print_result(
        asdict(result), f"Wrote {result.path} ({result.dtype}, {result.bytes / 1e6:,.1f} MB)", as_json
    )
