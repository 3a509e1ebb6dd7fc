import math

import numpy as np
import pytest

from minigpt.report.sweeps.significance import compute_p_value, find_critical_value, run_t_test

# Student's sleep data, for which R's t.test gives the expected values below.
FIRST = dict(enumerate([0.7, -1.6, -0.2, -1.2, -0.1, 3.4, 3.7, 0.8, 0.0, 2.0]))
SECOND = dict(enumerate([1.9, 0.8, 1.1, 0.1, -0.1, 4.4, 5.5, 1.6, 4.6, 3.4]))


@pytest.mark.parametrize(
    ("paired", "p_value", "interval"),
    [(True, 0.002833, (-2.4598858, -0.7001142)), (False, 0.07939, (-3.3654832, 0.2054832))],
)
def test_p_values_and_intervals_match_r(paired, p_value, interval):
    result = run_t_test(FIRST, SECOND, paired=paired, comparison_count=1)
    assert result.p_value == pytest.approx(p_value, rel=1e-3)
    assert result.confidence_interval == pytest.approx(interval, rel=1e-6)


def test_the_distribution_matches_its_closed_form_for_two_degrees_of_freedom():
    for t_statistic in (0, 0.5, 4.3, 1000):
        assert compute_p_value(t_statistic, 2) == pytest.approx(
            1 - t_statistic / math.hypot(t_statistic, 2**0.5)
        )
    assert find_critical_value(0.05, 2) == pytest.approx(4.302653)


def test_the_corrected_interval_excludes_zero_exactly_if_the_corrected_p_value_is_significant():
    outcomes = set()
    for shift in np.linspace(0, 1.5, 8).tolist():
        scores = {seed: score + shift for seed, score in FIRST.items()}
        result = run_t_test(scores, SECOND, paired=True, comparison_count=5)
        uncorrected = run_t_test(scores, SECOND, paired=True, comparison_count=1)
        assert result.p_value == pytest.approx(min(1, 5 * uncorrected.p_value))
        assert (result.confidence_interval[1] < 0) == (result.p_value < 0.05)
        outcomes.add(result.p_value < 0.05)
    assert outcomes == {True, False}


def test_identical_scores_are_not_significant():
    assert run_t_test(FIRST, FIRST, paired=True, comparison_count=1).p_value == 1
