"""95% confidence intervals."""

import math

from policies.state.canary_records import SampleSums

Interval = tuple[float, float]
Z_SCORE_95 = 1.959964


def compute_mean(sample: SampleSums) -> float | None:
    return sample.total / sample.size if sample.size else None


def compute_mean_interval(sample: SampleSums) -> Interval | None:
    """Return Student's t interval for the mean of `sample`, or None if it has fewer than 2 values."""
    if sample.size < 2:
        return None
    return _compute_t_interval(sample.total / sample.size, _compute_squared_standard_error(sample), sample.size - 1)


def compute_difference_interval(first: SampleSums, second: SampleSums) -> Interval | None:
    """Return Welch's interval for the mean of `first` minus that of `second`, or None if a size is below 2."""
    if min(first.size, second.size) < 2:
        return None
    first_variance, second_variance = _compute_squared_standard_error(first), _compute_squared_standard_error(second)
    variance = first_variance + second_variance
    denominator = first_variance**2 / (first.size - 1) + second_variance**2 / (second.size - 1)
    difference = first.total / first.size - second.total / second.size
    return _compute_t_interval(difference, variance, variance**2 / (denominator or 1) or 1)


def compute_proportion_difference_interval(first: SampleSums, second: SampleSums) -> Interval | None:
    """Return Newcombe's interval for the proportion of 1s in `first` minus that in `second`, or None if one is empty.

    Unlike Welch's interval, it is valid for a sample that has no 1s.
    """
    if not (first.size and second.size):
        return None
    (first_value, first_below, first_above), (second_value, second_below, second_above) = (
        _compute_wilson_interval(first),
        _compute_wilson_interval(second),
    )
    return first_value - second_value - math.hypot(first_below, second_above), first_value - second_value + math.hypot(
        first_above, second_below
    )


def _compute_wilson_interval(sample: SampleSums) -> tuple[float, float, float]:
    """Return the proportion of 1s in `sample`, and its distances to the lower and upper bounds of the interval."""
    size, proportion = sample.size, sample.total / sample.size
    centre = (sample.total + Z_SCORE_95 * Z_SCORE_95 / 2) / (size + Z_SCORE_95 * Z_SCORE_95)
    half_width = (
        Z_SCORE_95
        * math.sqrt(size * proportion * (1 - proportion) + Z_SCORE_95 * Z_SCORE_95 / 4)
        / (size + Z_SCORE_95 * Z_SCORE_95)
    )
    return proportion, proportion - centre + half_width, centre + half_width - proportion


def _compute_squared_standard_error(sample: SampleSums) -> float:
    return max(sample.squares - sample.total**2 / sample.size, 0.0) / (sample.size - 1) / sample.size


def _compute_t_interval(centre: float, squared_error: float, degrees_of_freedom: float) -> Interval:
    from scipy.special import stdtrit  # slow to import, and only reports need it

    half_width = float(stdtrit(degrees_of_freedom, 0.975)) * math.sqrt(squared_error)
    return centre - half_width, centre + half_width
