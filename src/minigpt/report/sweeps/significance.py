"""Two-sided t-tests of the difference between two groups' mean scores over seeds."""

import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass

import mpmath

SIGNIFICANCE_LEVEL = 0.05
MIN_SEEDS = 3  # with two, the variance estimate has one degree of freedom
_BISECTION_STEPS = 50


@dataclass(frozen=True)
class TTest:
    paired: bool
    p_value: float
    confidence_interval: tuple[float, float]  # of the difference; it excludes 0 if `p_value` is significant


def run_t_test(
    scores: Mapping[int, float], baseline: Mapping[int, float], *, paired: bool, comparison_count: int
) -> TTest:
    """The paired t-test, or else Welch's, with the Bonferroni correction for `comparison_count` tests.

    Both arguments map seeds to scores. If `paired`, they must have the same seeds.
    """
    if paired:
        samples = [[scores[seed] - baseline[seed] for seed in scores]]
    else:
        samples = [list(scores.values()), list(baseline.values())]
    difference = statistics.mean(scores.values()) - statistics.mean(baseline.values())
    variances = [statistics.variance(sample) / len(sample) for sample in samples]
    if not (standard_error := math.sqrt(sum(variances))):
        return TTest(paired, float(difference == 0), (difference, difference))
    # The Welch-Satterthwaite equation, which is n - 1 for a single sample.
    degrees_of_freedom = 1 / sum(
        (variance / sum(variances)) ** 2 / (len(sample) - 1)
        for variance, sample in zip(variances, samples, strict=True)
    )
    p_value = compute_p_value(difference / standard_error, degrees_of_freedom)
    margin = standard_error * find_critical_value(SIGNIFICANCE_LEVEL / comparison_count, degrees_of_freedom)
    return TTest(paired, min(1.0, p_value * comparison_count), (difference - margin, difference + margin))


def compute_p_value(t_statistic: float, degrees_of_freedom: float) -> float:
    """P(|T| >= |t_statistic|) under Student's t-distribution."""
    upper_limit = degrees_of_freedom / (degrees_of_freedom + t_statistic**2)
    return float(mpmath.betainc(degrees_of_freedom / 2, 0.5, 0, upper_limit, regularized=True))


def find_critical_value(p_value: float, degrees_of_freedom: float) -> float:
    """The inverse of `compute_p_value`, by bisection of arctan(t), which is bounded."""
    low, high = 0.0, math.pi / 2
    for _ in range(_BISECTION_STEPS):
        middle = (low + high) / 2
        is_too_small = compute_p_value(math.tan(middle), degrees_of_freedom) > p_value
        low, high = (middle, high) if is_too_small else (low, middle)
    return math.tan(low)
