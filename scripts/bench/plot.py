"""Draw docs/benchmarks/curves.png from the points in curves.csv beside it."""

import csv
from collections import defaultdict
from pathlib import Path

import matplotlib.pyplot as plt

POINTS = Path(__file__).parents[2] / "docs" / "benchmarks" / "curves.csv"
COLOURS = {"minigpt": "#0b6bcb", "nanochat": "#d9730d"}

if __name__ == "__main__":
    panels: dict[tuple[str, str], dict[str, list[tuple[float, float]]]] = defaultdict(
        lambda: defaultdict(list)
    )
    with POINTS.open(newline="") as file:
        for row in csv.DictReader(file):
            panels[row["corpus"], row["measure"]][row["program"]].append(
                (float(row["seconds"]), float(row["value"]))
            )
    figure, grid = plt.subplots(-(-len(panels) // 2), 2, figsize=(9, 6), layout="constrained")
    for axes, ((title, measure), programs) in zip(grid.flat, panels.items(), strict=False):
        for name, points in programs.items():
            axes.plot(*zip(*sorted(points), strict=True), "o-", label=name, color=COLOURS.get(name, "#777"))
        axes.set(title=title, xscale="log", xlabel="seconds of training", ylabel=f"validation {measure}")
        axes.xaxis.set_major_formatter("{x:g}")
        if measure != "loss":  # these span less than a decade
            axes.set_xticks([60, 120, 300, 600])
            axes.minorticks_off()
        axes.grid(alpha=0.25)
    lines = {line.get_label(): line for axes in grid.flat for line in axes.lines}
    figure.legend(handles=list(lines.values()), loc="outside upper center", ncols=len(lines), frameon=False)
    figure.savefig(POINTS.with_suffix(".png"), dpi=110)
