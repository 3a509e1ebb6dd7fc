"""A run, a comparison of runs or a sweep, as one HTML file that needs nothing but a browser."""

__lazy_modules__ = ["minigpt.report.sweeps.page", "minigpt.report.sweeps.summary"]

from collections.abc import Iterable
from pathlib import Path

from minigpt import storage
from minigpt.config.factories import ModelFactory
from minigpt.errors import UserError
from minigpt.report.comparison import Comparison, build_comparison
from minigpt.report.pages import render_comparison_page, render_run_page
from minigpt.report.run import read_runs
from minigpt.report.sweeps.index import is_sweep_directory
from minigpt.report.sweeps.page import render_sweep_page
from minigpt.report.sweeps.summary import SweepResult, read_sweep, summarize_sweep
from minigpt.run_directory import RunDirectory, is_report

__all__ = ["compare_runs", "write_report"]

type _Figures = Comparison | SweepResult  # evaluated lazily


def compare_runs(runs: str | Path | Iterable[str | Path]) -> _Figures:
    """The figures in the report of run directories, or of one sweep directory. Writes nothing."""
    directories = _list_directories(runs)
    if is_sweep_directory(directories[0]):
        return summarize_sweep(read_sweep(directories[0]))
    return build_comparison(read_runs(directories))


def write_report(
    runs: str | Path | Iterable[str | Path],
    *,
    out: str | Path | None = None,
    prompt: str | None = None,
    model_factory: ModelFactory | None = None,
) -> Path:
    """Write the report of a run or sweep directory, or a comparison of several runs, and return its path.

    That is `out`, or else report.html in the directory, or comparison.html for several. `prompt` is the text
    whose per-token predictions are shown, instead of a validation passage. A run may still be training.
    Predictions from a run with a `model_factory` need it again; the rest of the page does not.
    """
    directories = _list_directories(runs)
    if prompt is not None and not prompt.strip():
        raise UserError("The prompt is empty. Give a few words, or leave it out for a validation passage.")
    if out is not None and (Path(out).suffix.lower() not in (".html", ".htm") or Path(out).is_dir()):
        raise UserError(f"{out} is not a name for an HTML file. Give one such as report.html.")

    is_single = len({directory.resolve() for directory in directories}) == 1
    default_path = RunDirectory(directories[0]).report if is_single else Path("comparison.html")
    path = default_path if out is None else Path(out).expanduser()
    if is_sweep_directory(directories[0]):
        if prompt is not None:
            raise UserError("A sweep's report takes no prompt. Name its run directories instead.")
        sweep = read_sweep(directories[0])
        page = render_sweep_page(sweep, summarize_sweep(sweep), path)
    elif is_single:
        page = render_run_page(read_runs(directories, model_factory)[0], prompt)
    else:
        page = render_comparison_page(read_runs(directories, model_factory), prompt)
    if out is None and path.exists() and not is_report(path):
        raise UserError(f"{path} was not written by minigpt. Move it, or name another file with -o.")
    try:
        storage.write_text(path, page)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Name another file with -o.") from error
    return path


def _list_directories(runs: str | Path | Iterable[str | Path]) -> list[Path]:
    directories = [Path(run).expanduser() for run in ([runs] if isinstance(runs, str | Path) else runs)]
    if not directories:
        raise UserError("Name a run directory, as in: minigpt report runs/my_text")
    if len(directories) > 1 and (sweep_directory := next(filter(is_sweep_directory, directories), None)):
        raise UserError(
            f"{sweep_directory} is a sweep directory. Report it alone, or name run directories inside it."
        )
    return directories
