"""Evenly spaced load series, and extraction of context windows and targets."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from forecasting.load.dimensions import HORIZON_STEPS, ContextWindows, Flags, Floats, Ints, Times, get_horizon_steps


@dataclass(frozen=True, slots=True)
class LoadSeries:
    name: str
    metric: str
    values: Floats  # NaN marks missing values; the first value is finite
    step_seconds: float
    fraction: bool  # values are in 0..1
    end: float = 0.0  # the time of the last value

    def take_prefix(self, share: float) -> "LoadSeries":
        """Return the first `share` of the series."""
        count = max(int(share * len(self.values)), 1)
        dropped_seconds = (len(self.values) - count) * self.step_seconds
        return replace(self, values=self.values[:count], end=self.end - dropped_seconds)


def forward_fill(values: Floats) -> Floats:
    """Return `values` with each NaN replaced by the preceding finite value."""
    return values[np.maximum.accumulate(np.arange(len(values)) * ~np.isnan(values))]


class SeriesPanel:
    """Concatenated series. A window is identified by a series `index` and its number of `known_steps`."""

    def __init__(self, series: Sequence[LoadSeries]) -> None:
        self.series = series
        self.lengths = np.array([len(load_series.values) for load_series in series], np.int64)
        self.starts = self.lengths.cumsum() - self.lengths
        self.raw = np.concatenate([load_series.values for load_series in series], dtype=np.float32)
        self.filled = forward_fill(self.raw)
        self.step_seconds = np.array([load_series.step_seconds for load_series in series], np.float64)
        self.fraction = np.array([load_series.fraction for load_series in series])
        self.horizons = get_horizon_steps(self.step_seconds)

    def build_windows(self, index: Ints, known_steps: Ints) -> ContextWindows:
        start = self.starts[index]
        return ContextWindows(self.filled, start, start + known_steps, self.step_seconds[index], self.fraction[index])

    def get_origin_times(self, index: Ints, known_steps: Ints) -> Times:
        """Return the timestamp of the last observed step of each window (`index`, `known_steps`)."""
        ends: Times = np.array([load_series.end for load_series in self.series])
        return ends[index] - (self.lengths[index] - known_steps) * self.step_seconds[index]

    def get_targets(self, index: Ints, known_steps: Ints) -> Floats:
        """Return the values after each window (`index`, `known_steps`) as [window, HORIZON_STEPS].

        A value is NaN if it is missing or beyond the window's horizon.
        """
        leads = np.arange(HORIZON_STEPS)
        in_horizon = leads < np.minimum(self.horizons[index], self.lengths[index] - known_steps)[:, None]
        positions = np.minimum((self.starts[index] + known_steps)[:, None] + leads, len(self.raw) - 1)
        return np.where(in_horizon, self.raw[positions], np.float32("nan"))

    def is_complete(self, index: Ints, known_steps: Ints) -> Flags:
        """Return a mask of windows (`index`, `known_steps`) whose last context value and targets are observed."""
        steps = (~np.isnan(self.get_targets(index, known_steps))).sum(1)
        return np.asarray((steps == self.horizons[index]) & ~np.isnan(self.raw[self.starts[index] + known_steps - 1]))
