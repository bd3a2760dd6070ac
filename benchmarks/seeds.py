"""Confidence intervals over several seeds."""

from collections.abc import Sequence

import numpy as np
from scipy import stats


def compute_half_width(values: Sequence[float]) -> float:
    """Return the half-width of the 95% Student's t interval of the mean of `values`."""
    return stats.sem(values) * stats.t.ppf(0.975, len(values) - 1) if len(values) > 1 else np.nan


def format_percent_interval(shares: Sequence[float]) -> str:
    return f"{100 * np.mean(shares):+.2f} ± {100 * compute_half_width(shares):.2f}"
