import math

import numpy as np
import pytest

from policies.planner.canary.sequential_tests import compute_lateness_log_evalue, compute_wait_log_evalue
from policies.queries import confidence_intervals
from policies.state.canary_records import SampleSums

REJECTION_THRESHOLD = math.log(1 / 0.025)


def build_sums(values: np.ndarray) -> SampleSums:
    return SampleSums(len(values), float(values.sum()), float((values**2).sum()))


def run_sequential_tests(seed: int, share: float, wait_factor: float) -> tuple[bool, bool]:
    """Return whether each test rejects in 50 evaluations of 2,000 jobs with heavy-tailed, bursty wait times.

    A job is in the canary arm with probability `share`, which multiplies its wait time by `wait_factor`.
    """
    random = np.random.default_rng(seed)
    is_canary = random.random(2_000) < share
    waits = (
        random.lognormal(5, 1, 2_000) * np.repeat(random.lognormal(0, 1, 20), 100) * np.where(is_canary, wait_factor, 1)
    )
    late = waits > 2_000
    prefixes = [(is_canary[:count], waits[:count], late[:count]) for count in range(40, 2_001, 40)]
    return (
        any(
            compute_lateness_log_evalue(share, is_late[arm].sum(), is_late[~arm].sum()) >= REJECTION_THRESHOLD
            for arm, _, is_late in prefixes
        ),
        any(
            compute_wait_log_evalue(share, build_sums(wait[arm]), build_sums(wait[~arm])) >= REJECTION_THRESHOLD
            for arm, wait, _ in prefixes
        ),
    )


@pytest.mark.parametrize("share", [0.02, 0.5])
def test_repeated_testing_bounds_false_positive_rate(share: float) -> None:
    assert np.mean([run_sequential_tests(seed, share, 1) for seed in range(200)], axis=0).max() <= 0.025


def test_regression_is_detected() -> None:
    assert np.mean([run_sequential_tests(seed, 0.2, 5) for seed in range(30)], axis=0).min() >= 0.8


def test_intervals_match_published_examples() -> None:
    """The expected values are from Newcombe (1998), example (a), and from SciPy's Welch test."""
    assert confidence_intervals.compute_proportion_difference_interval(
        SampleSums(70, 56, 56), SampleSums(80, 48, 48)
    ) == pytest.approx((0.0524, 0.3339), abs=1e-4)
    first, second = np.array([1.0, 5, 9, 20]), np.array([2.0, 3, 3.5])
    expected = (-7.00922, 18.84255)
    assert confidence_intervals.compute_difference_interval(build_sums(first), build_sums(second)) == pytest.approx(
        expected, abs=1e-5
    )
    assert confidence_intervals.compute_difference_interval(build_sums(np.ones(3)), build_sums(np.ones(2))) == (0, 0)
