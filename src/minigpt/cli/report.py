"""The report command."""

__lazy_modules__ = ["minigpt.report.sweeps.index"]

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import minigpt
from minigpt.cli.output import JsonOption, print_result
from minigpt.report.sweeps.index import is_sweep_directory


def report(
    runs: Annotated[
        list[Path], Argument(metavar="RUN...", help="A run or sweep directory, or several runs to compare.")
    ],
    out: Annotated[
        Path | None,
        Option("--out", "-o", help="The file to write.", show_default="RUN/report.html, or comparison.html"),
    ] = None,
    prompt: Annotated[
        str | None,
        Option("--prompt", "-p", help="Text for the model to score.", show_default="a validation passage"),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Write the HTML report of a run or a sweep, or compare several runs."""
    path = minigpt.write_report(runs, out=out, prompt=prompt)
    size = path.stat().st_size
    is_comparison = len(runs) > 1 or is_sweep_directory(runs[0].expanduser())
    figures = asdict(minigpt.compare_runs(runs)) if as_json and is_comparison else {}
    print_result(figures | {"path": path, "bytes": size}, f"Wrote {path} ({size / 1e3:,.0f} KB)", as_json)
