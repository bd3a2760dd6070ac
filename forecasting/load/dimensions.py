"""Dimensions, array types and constants shared by the load forecaster's modules."""

from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Times = NDArray[np.float64]
Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]

HORIZON_SECONDS = 900
HORIZON_STEPS = 15  # at the minimum step of one minute
CONTEXT_STEPS = 4416  # three days at a one-minute step, or two weeks at five minutes
MIN_HISTORY_STEPS = 8  # shorter series use a fallback model
QUANTILE_LEVELS = (0.1, 0.5, 0.9)
PEAK_RISK = 0.01

BASE_CPU = "cpu_base"
FRACTIONS = frozenset({"cpu", "memory", "gpu", BASE_CPU})

MODEL_NAMES = ("hybrid", "ses", "last-value")
HYBRID, SES, LAST_VALUE = range(3)


class ContextWindows(NamedTuple):
    """Context windows of many series. Each is `values[start:end]`, evenly spaced and forward-filled."""

    values: Floats
    start: Ints
    end: Ints
    step_seconds: Times
    fraction: Flags  # the metric lies between 0 and 1

    def select_rows(self, rows: slice | Ints | Flags) -> "ContextWindows":
        return ContextWindows(self.values, *(column[rows] for column in self[1:]))  # type: ignore[arg-type]

    def get_context(self, row: int, steps: int) -> Floats:
        """Return the last `steps` values of the window at `row`."""
        return self.values[max(self.start[row], self.end[row] - steps) : self.end[row]]

    @property
    def last(self) -> Floats:
        return self.values[self.end - 1]


class LoadPrediction(NamedTuple):
    """Forecasts at the sampling step of each series. Steps beyond a series' horizon are undefined."""

    quantiles: Floats  # [series, HORIZON, LEVELS]
    median_peak: Floats  # median of the maximum over the horizon
    peak: Floats

    def select_rows(self, rows: slice | Ints) -> "LoadPrediction":
        return LoadPrediction(*(column[rows] for column in self))


class LoadModel(Protocol):
    """A trained network, or a proxy for one in another process."""

    version: str

    def warm_up(self) -> None: ...

    def predict(self, windows: ContextWindows) -> LoadPrediction: ...


def get_horizon_steps(step_seconds: Times) -> Ints:
    """Return the number of steps in the 15-minute horizon for each of `step_seconds`."""
    return np.clip(HORIZON_SECONDS // step_seconds, 1, HORIZON_STEPS).astype(np.int64)


def compute_pinball_loss(error: NDArray[Any], level: float | Times) -> NDArray[Any]:
    """Return the quantile loss at `level`, where `error` is actual minus predicted."""
    return np.asarray(np.maximum(level * error, (level - 1) * error))
