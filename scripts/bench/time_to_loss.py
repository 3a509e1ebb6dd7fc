"""A fast preset's time to its baseline preset's loss, beside the plain loop's time for the baseline's steps.

The plain loop's time is its measured step time multiplied by the step count. With --curves, the baseline is
trained too, and its losses are written against that extrapolated time, as rows for plot.py.
"""

import argparse
import csv
import statistics
import tempfile
from pathlib import Path

from common import get_corpus_path, print_hardware, print_header, print_row, run_in_subprocess, train_quietly
from training import measure_baseline_step_seconds

from minigpt.config.merge import load_config
from minigpt.run_directory import RunDirectory

# A preset, its baseline, their text, the loss to reach, and the plain loop's steps to time.
CASES = {
    "shakespeare-fast": ("shakespeare-cpu", "tinyshakespeare.txt", 1.88, 100),
    "tales-fast": ("tales", "tales", 4.61, 4),
}
SEEDS = (101, 102, 103)  # none was used in tuning


def run_comparison(preset: str, scratch_directory: Path, curves: Path | None) -> None:
    baseline_preset, text, target, timed_steps = CASES[preset]
    config, runs, steps = load_config(baseline_preset, scratch_directory, {}), [], []
    for seed in SEEDS:
        options = {"config": preset, "out": scratch_directory / "fast", "settings": {"seed": seed}}
        runs.append(run_in_subprocess(train_quietly, get_corpus_path(text), options))
        steps.append(run_in_subprocess(measure_baseline_step_seconds, config, timed_steps))
    ours, step = statistics.median(run.train_seconds for run in runs), statistics.median(steps)
    losses = ", ".join(f"{loss:.3f}" for loss in sorted(run.val_loss for run in runs))
    plain = step * config.train.max_steps
    print_row(
        [f"`{preset}`", f"{target}", losses, f"{ours:.1f} s", f"{plain:,.0f} s", f"{plain / ours:.0f}x"]
    )
    if curves:
        train_quietly(
            get_corpus_path(text), {"config": baseline_preset, "out": scratch_directory / "baseline"}
        )
        fast, classic = (
            [row for row in RunDirectory(scratch_directory / name).read_metrics() if "val_loss" in row]
            for name in ("fast", "baseline")
        )
        points = [("minigpt", row["seconds"], row["val_loss"]) for row in fast]
        points += [("classic recipe, plain loop", step * row["step"], row["val_loss"]) for row in classic]
        with curves.open("a", newline="") as file:
            rows = [(text, "loss", name, f"{x:.2f}", f"{y:.4f}") for name, x, y in points]
            csv.writer(file, lineterminator="\n").writerows(rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--curves", type=Path, help="a CSV file to add the curves to")
    arguments = parser.parse_args()
    print_hardware()
    print_header("preset", "target", "losses", "median time", "plain loop", "ratio")
    for name in arguments.presets:
        with tempfile.TemporaryDirectory() as directory:
            run_comparison(name, Path(directory), arguments.curves)
