"""The sweep command."""

__lazy_modules__ = ["minigpt.config.assignments", "minigpt.report.sweeps.table"]

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

import minigpt
from minigpt.cli.build import LoraRankOption, MethodOption, RewardOption, add_shared_options
from minigpt.cli.output import JsonOption, print_result
from minigpt.config.assignments import parse_variations
from minigpt.report.sweeps.table import format_sweep

if TYPE_CHECKING:
    from minigpt.job.options import Options


@add_shared_options
def sweep(
    sources: list[str],
    options: "Options",
    vary: Annotated[
        list[str] | None,
        Option(
            metavar="KEY=A,B", help="A setting's values; repeatable, for a grid. The first is the baseline."
        ),
    ] = None,
    seeds: Annotated[int, Option(min=1, help="The runs of each combination.")] = 3,
    equal_time: Annotated[
        bool, Option("--equal-time", help="Give each combination the steps that fit in --minutes.")
    ] = False,
    model: Annotated[
        str | None, Option("--model", metavar="MODEL", help="Fine-tune this model in each run.")
    ] = None,
    method: MethodOption = None,
    reward: RewardOption = None,
    lora_rank: LoraRankOption = None,
    devices: Annotated[
        int | None, Option(min=1, help="Runs at a time.", show_default="the number of GPUs, or 1")
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Discard the sweep in the directory.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Train a grid of settings with several seeds, and compare them. Exits 1 if a run fails."""
    result = minigpt.sweep(
        sources,
        vary=parse_variations(vary or []),
        seeds=seeds,
        model=model,
        method=method,
        lora_rank=lora_rank,
        reward=reward,
        equal_time=equal_time,
        devices=devices,
        **options | {"overwrite": overwrite},
    )
    print_result(asdict(result), format_sweep(result), as_json)
    raise Exit(1 if result.errors else 0)
