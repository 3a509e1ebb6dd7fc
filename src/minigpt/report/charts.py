"""The geometry of a line chart. Positions are percentages of the plot, so a chart fits any width."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from minigpt.report.formatting import format_compact
from minigpt.run_directory import Row

_BUCKET_COUNT = 400  # of two points each: about a point a pixel in the widest chart


def downsample_points(points: np.ndarray, bucket_count: int = _BUCKET_COUNT) -> np.ndarray:
    """Min-max downsampling of (N, 2) points, which keeps the endpoints and any one-step spike."""
    if len(points) <= 2 * bucket_count:
        return points
    indices = {0, len(points) - 1}
    for bucket in np.array_split(np.arange(len(points)), bucket_count):
        y_values = points[bucket, 1]
        indices |= {bucket[y_values.argmin()], bucket[y_values.argmax()]}
    return points[sorted(indices)]


@dataclass
class Line:
    label: str
    style: str  # CSS classes
    points: np.ndarray

    @classmethod
    def from_rows(cls, label: str, style: str, rows: Sequence[Row], y: str, x: str = "step") -> "Line":
        pairs = [(row[x], row[y]) for row in rows if row.get(y) is not None]
        points = np.array(pairs, dtype=float).reshape(-1, 2)
        return cls(label, style, downsample_points(points[np.isfinite(points[:, 1])]))


@dataclass
class Axis:
    low: float
    high: float
    ticks: list[float]
    log: bool = False

    @classmethod
    def build_linear(cls, low: float, high: float, *, integer_ticks: bool = False) -> "Axis":
        """From `low` to `high`, with up to seven ticks at round numbers."""
        if high <= low:
            high = low + (abs(low) or 1)
        power = 10 ** math.floor(math.log10((high - low) / 6))
        step = next(power * m for m in (1, 2, 5, 10, 20) if power * m * 6 >= high - low)
        step = max(step, 1) if integer_ticks else step
        first, last = math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9)
        return cls(low, high, [n * step for n in range(first, last + 1)])

    @classmethod
    def build_logarithmic(cls, low: float, high: float) -> "Axis":
        first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
        powers = range(first, last + 1, math.ceil((last - first) / 5))
        return cls(10.0**first, 10.0**last, [10.0**power for power in powers], log=True)

    def get_position(self, value: float) -> float:
        """The position of `value` on the axis, from 0 to 100."""
        scale = math.log if self.log else float
        return 100 * (scale(value) - scale(self.low)) / (scale(self.high) - scale(self.low))

    @property
    def labels(self) -> list[tuple[float, str]]:
        short = [format_compact(tick) for tick in self.ticks]
        names = short if len(set(short)) == len(short) else [f"{tick:.6g}" for tick in self.ticks]
        return list(zip(self.ticks, names, strict=True))


@dataclass
class Chart:
    title: str
    x_name: str
    lines: list[Line]
    level: tuple[float, str] | None = None  # the y value of a reference line, and its label
    mark: tuple[float, float, str] | None = None  # a point to highlight, and its label
    from_zero: bool = False
    allow_log_scale: bool = True  # if a diverging curve would flatten all the rest

    def __post_init__(self) -> None:
        self.lines = [line for line in self.lines if len(line.points)]

    @cached_property
    def x_axis(self) -> Axis:
        end = max(line.points[-1, 0] for line in self.lines)
        return Axis.build_linear(0, end, integer_ticks=self.x_name in ("step", "tokens"))

    @cached_property
    def y_axis(self) -> Axis:
        y_values = np.concatenate([*(line.points[:, 1] for line in self.lines), (self.level or ())[:1]])
        low, high = float(y_values.min()), float(y_values.max())
        if self.allow_log_scale and 0 < 30 * low < high:
            return Axis.build_logarithmic(low, high)
        margin = 0.08 * (high - low if high > low else abs(high))
        if low < 0:  # a reward model's scores have either sign
            return Axis.build_linear(low - margin, high + margin)
        return Axis.build_linear(0 if self.from_zero else max(0, low - margin), high + margin)

    def scale_x(self, value: float) -> float:
        return round(self.x_axis.get_position(value), 2)

    def scale_y(self, value: float) -> float:
        return round(100 - self.y_axis.get_position(value), 2)

    def format_polyline(self, line: Line) -> str:
        return " ".join(f"{self.scale_x(x):g},{self.scale_y(y):g}" for x, y in line.points.tolist())

    def get_tooltip_data(self) -> dict[str, Any]:
        """The data for the tooltip in charts.js."""
        lines = [
            {
                "label": line.label,
                "style": line.style,
                "points": [[round(x, 3), float(f"{y:.5g}")] for x, y in line.points.tolist()],
            }
            for line in self.lines
        ]
        return {"name": self.x_name, "end": self.x_axis.high, "lines": lines}
