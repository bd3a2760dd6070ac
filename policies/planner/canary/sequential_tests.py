"""Anytime-valid tests of whether the canary arm's outcomes are worse than the control arm's.

Each returns the log of an e-value. Under the null hypothesis, the probability that it ever exceeds log(1 / a) is at
most a. The tests rely only on the random assignment of jobs to arms, so bursts and heavy tails do not affect validity.
"""

import math

import numpy as np

from policies.state.canary_records import SampleSums

ALTERNATIVE_SHARES = np.linspace(0.05, 0.95, 10)  # the canary's share of late jobs: 0 is `share`, 1 is all
MIXTURE_RATES_PER_SECOND = 0.5 ** np.arange(2, 28)  # a geometric grid that covers any scale of waits


def compute_lateness_log_evalue(share: float, canary: float, control: float) -> float:
    """Return a mixture likelihood ratio on the late-job counts `canary` and `control`, against `share`."""
    shares = share + (1 - share) * ALTERNATIVE_SHARES
    return _compute_log_mean(canary * np.log(shares / share) + control * np.log((1 - shares) / (1 - share)))


def compute_wait_log_evalue(share: float, canary: SampleSums, control: SampleSums) -> float:
    """Return a self-normalized mixture statistic on the difference of the arms' scaled total waits."""
    difference = canary.total / share - control.total / (1 - share)
    variance = canary.squares / share**2 + control.squares / (1 - share) ** 2
    return _compute_log_mean(MIXTURE_RATES_PER_SECOND * difference - MIXTURE_RATES_PER_SECOND**2 * variance / 2)


def _compute_log_mean(logs: np.ndarray) -> float:
    return float(np.logaddexp.reduce(logs)) - math.log(len(logs))
