"""The mean throughput of a run, from its metrics."""

import statistics
from collections.abc import Sequence

from minigpt.run_directory import Row


def compute_mean_throughput(rows: Sequence[Row]) -> float | None:
    """Tokens a second over the steps that were timed, which excludes the first after each start."""
    rates = [row["tokens_per_second"] for row in rows if row.get("tokens_per_second")]
    return statistics.harmonic_mean(rates) if rates else None
