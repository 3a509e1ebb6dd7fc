"""The commands that prepare data and train a model."""

__lazy_modules__ = ["minigpt.config.assignments", "minigpt.config.schema"]

import inspect
import math
import shlex
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

import minigpt
from minigpt.cli.output import JsonOption, print_result
from minigpt.config.assignments import parse_assignments
from minigpt.config.schema import set_once
from minigpt.console import format_duration
from minigpt.results import FinetuneResult, TrainResult

if TYPE_CHECKING:
    from minigpt.pipeline import Options

OverwriteOption = Annotated[
    bool, Option("--overwrite", help="Discard the training that is in the run directory.")
]
DevicesOption = Annotated[int, Option(min=1, help="Ranks to start on this machine.")]
ExtendOption = Annotated[bool, Option("--extend", help="Resume with another length or learning rate.")]
MethodOption = Annotated[
    str | None, Option(help="text, sft, dpo, reward, grpo or ppo.", show_default="by the rows")
]
RewardOption = Annotated[
    str | None, Option(help="exact_match, numeric_match, a reward model, or FILE.py:FUNCTION.")
]
LoraRankOption = Annotated[int | None, Option(help="0 trains every weight.", show_default="by the model")]


def _parse_shared_options(
    text: Annotated[
        list[str] | None, Argument(help="Files, directories, globs or URLs.", show_default="data.sources")
    ] = None,
    config: Annotated[
        str | None,
        Option("--config", "-c", help="A YAML file or a preset.", show_default="RUN/config.yaml, else auto"),
    ] = None,
    out: Annotated[
        Path | None, Option("--out", "-o", metavar="RUN", help="The run directory.", show_default="runs/NAME")
    ] = None,
    assignments: Annotated[
        list[str] | None,
        Option(
            "--set", "-s", metavar="KEY=VALUE", help="Change a setting; repeatable. A list key accumulates."
        ),
    ] = None,
    minutes: Annotated[float | None, Option(help="The time for compiling, steps and evaluation.")] = None,
    yes: Annotated[
        bool, Option("--yes", "-y", help="Do not ask before a large download or a long run.")
    ] = False,
) -> tuple[list[str], "Options"]:
    """The sources and keyword arguments for a function of `minigpt.pipeline`."""
    settings = parse_assignments(assignments or [], text or ())
    if text:
        set_once(settings, "data.sources", text)
    if minutes is not None:
        set_once(settings, "train.minutes", minutes)
    return text or [], {"config": config, "out": out, "settings": settings, "minutes": minutes, "yes": yes}


def add_shared_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replace `sources, options` in the signature that typer reads by `_parse_shared_options`' parameters."""
    shared = inspect.signature(_parse_shared_options).parameters
    _, _, *own = inspect.signature(command).parameters.values()

    def run_command(**arguments: Any) -> None:
        command(*_parse_shared_options(**{name: arguments.pop(name) for name in shared}), **arguments)

    run_command.__name__, run_command.__doc__ = command.__name__, command.__doc__
    # A required argument, such as MODEL, comes before TEXT.
    parameters = sorted(
        [*shared.values(), *own], key=lambda parameter: parameter.default is not parameter.empty
    )
    run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return run_command


def _build_training_command(function_name: str, name: str, description: str) -> Callable[..., None]:
    def run_training(
        sources: list[str],
        options: "Options",
        devices: DevicesOption = 1,
        extend: ExtendOption = False,
        overwrite: OverwriteOption = False,
        as_json: JsonOption = False,
    ) -> None:
        function = getattr(minigpt, function_name)
        result = function(sources, devices=devices, extend=extend, overwrite=overwrite, **options)
        print_result(asdict(result), _format_train_result(result), as_json)

    run_training.__name__, run_training.__doc__ = name, description
    return add_shared_options(run_training)


def _format_train_result(result: TrainResult) -> str:
    utilisation = f" ({result.utilisation:.0%} of peak)" if result.utilisation else ""
    rate = f"{result.tokens_per_second:,.0f} tokens/s{utilisation}"
    if isinstance(result, FinetuneResult) and result.method != "text":
        rate = f"{result.examples_per_second:,.1f} examples/s"
    lines = [
        f"Trained {result.steps:,} steps in {format_duration(result.train_seconds)}, at {rate}.",
        f"{_format_validation_scores(result)}, from step {result.best_step:,}.",
        *result.diagnosis.values(),
        f"The run is in {result.folder}" + (f"; its report is {result.report}" if result.report else "."),
    ]
    return "\n".join(lines + (["", result.sample] if result.sample is not None else []))


def _format_validation_scores(result: TrainResult) -> str:
    if isinstance(result, FinetuneResult) and result.val_reward is not None:
        return f"Validation reward {result.val_reward:.4f} (KL {result.kl:.2f} nats a reply)"
    if isinstance(result, FinetuneResult) and result.val_accuracy is not None:
        return f"Validation loss {result.val_loss:.4f} (accuracy {result.val_accuracy:.1%})"
    perplexity = math.exp(min(result.val_loss, 700))
    details = f"perplexity {perplexity:,.1f}, {result.val_bits_per_byte:.4f} bits per byte"
    return f"Validation loss {result.val_loss:.4f} ({details})"


def _build_data_command(name: str, description: str) -> Callable[..., None]:
    def run_data_stage(
        sources: list[str],
        options: "Options",
        overwrite: OverwriteOption = False,
        as_json: JsonOption = False,
    ) -> None:
        result = getattr(minigpt, name)(sources, overwrite=overwrite, **options)
        print_result(result.data, result.text, as_json)

    run_data_stage.__name__, run_data_stage.__doc__ = name, description
    return add_shared_options(run_data_stage)


run = _build_training_command("run", "run", "Do everything, from text to a model, a sample and a report.")
train = _build_training_command("fit", "train", "Train, or resume.")
tokenize = _build_data_command("tokenize", "Train or fetch the tokenizer, and report its compression.")
prepare = _build_data_command("prepare", "Clean, deduplicate, split and tokenize the text, and write shards.")


@add_shared_options
def inspect_data(sources: list[str], options: "Options", as_json: JsonOption = False) -> None:
    """Show a run's or a text's tokens by source and split, what was dropped, and examples. Writes nothing."""
    result = minigpt.inspect(sources, **options)
    print_result(result.data, result.text, as_json)


@add_shared_options
def finetune(
    sources: list[str],
    options: "Options",
    model: Annotated[str, Argument(help="A run directory, a model directory, or a Hugging Face id.")],
    method: MethodOption = None,
    reward: RewardOption = None,
    lora_rank: LoraRankOption = None,
    devices: DevicesOption = 1,
    extend: ExtendOption = False,
    overwrite: OverwriteOption = False,
    as_json: JsonOption = False,
) -> None:
    """Train a model further: on text, conversations, preferences or a reward."""
    options = options | {"extend": extend, "overwrite": overwrite}
    result = minigpt.finetune(
        model, sources, method=method, lora_rank=lora_rank, reward=reward, devices=devices, **options
    )
    lines = [_format_train_result(result)]
    if result.initial_val_reward is not None:
        lines.insert(0, f"Before training, the validation reward was {result.initial_val_reward:.4f}.")
    elif result.initial_val_loss:
        lines.insert(0, f"Before training, the validation loss was {result.initial_val_loss:.4f}.")
    if result.method not in ("text", "reward"):
        lines.append(f"To talk to the model: {shlex.join(['minigpt', 'chat', str(result.folder)])}")
    print_result(asdict(result), "\n".join(lines), as_json)


@add_shared_options
def plan(
    sources: list[str],
    options: "Options",
    gpu: Annotated[str | None, Option(help="Plan for this GPU, such as h100, not for this machine.")] = None,
    gpus: Annotated[int, Option(help="The number of GPUs.")] = 1,
    mfu: Annotated[float, Option(help="Model FLOPs utilisation: the fraction of peak FLOPs.")] = 0.4,
    as_json: JsonOption = False,
) -> None:
    """Estimate parameters, tokens, FLOPs, memory and time. Writes nothing."""
    estimate = minigpt.plan(sources, gpu=gpu, gpus=gpus, mfu=mfu, **options)
    rows = {
        "parameters": f"{estimate.parameters:,}",
        **{
            f"  {name.replace('_', ' ')}": f"{count:,}"
            for name, count in estimate.components.items()
            if count
        },
        "tokens": f"{estimate.tokens:,} ({estimate.steps:,} steps of {estimate.tokens_per_step:,})",
        "epochs": f"{estimate.epochs:,.2f}" if estimate.epochs else "not known until the text is prepared",
        "tokens a parameter": f"{estimate.tokens_per_parameter:,.1f} (about 20 is compute-optimal)",
        "FLOPs": f"{estimate.flops:.3g}",
        "memory": f"{estimate.memory_bytes / 1e9:.2f} GB a device",
        "time": f"{format_duration(estimate.seconds)} on {estimate.hardware}",
    }
    print_result(asdict(estimate), "\n".join(f"{name:<22}{value}" for name, value in rows.items()), as_json)


@add_shared_options
def check(sources: list[str], options: "Options", as_json: JsonOption = False) -> None:
    """Test data, model and optimizer together. Exits 1 if a check fails."""
    checks = minigpt.check(sources, **options)
    passed = all(each.passed for each in checks)
    lines = [f"{'ok' if each.passed else 'FAILED':<8}{each.name}: {each.detail}" for each in checks]
    print_result({"passed": passed, "checks": [asdict(each) for each in checks]}, "\n".join(lines), as_json)
    raise Exit(0 if passed else 1)


def init(preset: Annotated[str, Argument(help="The preset to start from.")] = "auto") -> None:
    """Print a commented config."""
    print(minigpt.init(preset))
