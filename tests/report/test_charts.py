import numpy as np
import pytest

from minigpt.report.charts import Axis, Chart, Line, downsample_points
from minigpt.report.formatting import format_compact
from minigpt.source_names import get_source_name


def test_downsampling_keeps_endpoints_and_extremes():
    points = np.column_stack([np.arange(50_000), np.random.default_rng(0).random(50_000)])
    points[[123, 40_001], 1] = 9, -9
    kept = downsample_points(points)[:, 0].tolist()
    assert len(kept) <= 802 and kept == sorted(kept)
    assert {0, 123, 40_001, 49_999} <= set(kept)


def test_ticks_are_round_and_distinct():
    assert [label for _, label in Axis.build_linear(0, 1000).labels] == [
        "0",
        "200",
        "400",
        "600",
        "800",
        "1k",
    ]
    assert [label for _, label in Axis.build_linear(1.3005, 1.3042).labels] == [
        "1.301",
        "1.302",
        "1.303",
        "1.304",
    ]
    assert Axis.build_logarithmic(0.2, 70).get_position(1) == pytest.approx(100 / 3)


@pytest.mark.parametrize("values", [[0.0], [2.0, 2.0], [None, 1e-9, 1e30], [1.0, float("nan"), 3.0]])
@pytest.mark.parametrize("options", [{}, {"allow_log_scale": False, "from_zero": True}, {"level": (1.5, "")}])
def test_any_values_stay_inside_the_plot(values, options):
    line = Line.from_rows("", "", [{"step": step, "y": y} for step, y in enumerate(values)], "y")
    path = Chart("", "step", [line], **options).format_polyline(line)
    points = [tuple(map(float, point.split(","))) for point in path.split()]
    finite_values = [value for value in values if value is not None and np.isfinite(value)]
    assert len(points) == len(finite_values) > 0
    assert all(0 <= coordinate <= 100 for point in points for coordinate in point)
    # SVG's y axis points down, so a larger value has a smaller y.
    assert np.sign(points[0][1] - points[-1][1]) == np.sign(finite_values[-1] - finite_values[0])


def test_number_and_source_formatting():
    assert [format_compact(n) for n in (999_999, 8_966_144, 4.6149, 3e-5)] == ["1M", "8.97M", "4.61", "3e-05"]
    names = ["/home/me/a.txt", "C:\\me\\a.txt", "https://me:key@example.org/a.txt?key=b/c"]
    assert {get_source_name(name) for name in names} == {"a.txt"}
