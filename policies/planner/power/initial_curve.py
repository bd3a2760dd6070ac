"""The effect of a GPU power limit on a workload that has not been measured under one.

The tables summarize the A40 measurements of You, Chung and Chowdhury, "Zeus: Understanding and Optimizing GPU Energy
Consumption of DNN Training", NSDI 2023, for the configurations that drew at least 120 W. They are indexed by the limit
divided by the GPU's mean draw without one. An A40 draws about 90 W when nearly idle, so it slows steeply.
"""

from typing import NamedTuple

_FIRST_RATIO, _RATIO_STEP = 0.4, 0.1
_MEDIAN_SPEEDS = (0.27, 0.40, 0.58, 0.83, 0.94, 0.97, 0.98, 0.99)
_MIN_SPEEDS = (0.23, 0.30, 0.31, 0.47, 0.68, 0.74, 0.85, 0.92)
_MEDIAN_DRAW_RATIOS = (0.41, 0.51, 0.59, 0.67, 0.75, 0.83, 0.90, 0.94)


class InitialEstimate(NamedTuple):
    """Fractions of the speed and of the GPU's own draw without a limit."""

    speed: float
    min_speed: float
    gpu_draw_ratio: float


def get_initial_estimate(limit_ratio: float) -> InitialEstimate:
    """Interpolate the tables at `limit_ratio`. Below their first entry, every value is proportional to it."""
    tables = _MEDIAN_SPEEDS, _MIN_SPEEDS, _MEDIAN_DRAW_RATIOS
    if limit_ratio <= _FIRST_RATIO:
        return InitialEstimate(*(table[0] * limit_ratio / _FIRST_RATIO for table in tables))
    position = min((limit_ratio - _FIRST_RATIO) / _RATIO_STEP, len(_MEDIAN_SPEEDS) - 1)
    index = min(int(position), len(_MEDIAN_SPEEDS) - 2)
    weight = position - index
    return InitialEstimate(*((1 - weight) * table[index] + weight * table[index + 1] for table in tables))
