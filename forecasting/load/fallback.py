"""Fallback forecasts, and the range constraints applied to every forecast."""

import numpy as np

from forecasting.load.dimensions import HORIZON_STEPS, ContextWindows, Flags, Floats, Ints, LoadPrediction
from forecasting.load.jit import compile_exact

LOOKBACK_STEPS = 256  # context length of the fallback models
MIN_SMOOTHING_STEPS = 3  # shorter series use the last value
PRIOR_VOLATILITY = 0.06  # prior for the change per step, as a share of the metric's range
NORMAL_P90 = 1.6  # in mean absolute deviations
PEAK_MARGIN = 4.0


class ExponentialSmoother:
    """Simple exponential smoothing. The constructor imports statsforecast, which takes seconds."""

    def __init__(self) -> None:
        from statsforecast.models import SimpleExponentialSmoothingOptimized

        self._model = SimpleExponentialSmoothingOptimized()

    def fit_alphas(self, windows: ContextWindows) -> Floats:
        """Return the fitted smoothing parameter of each of `windows`."""
        contexts = (windows.get_context(row, LOOKBACK_STEPS).astype(np.float64) for row in range(len(windows.end)))
        return np.array([self._model.fit(context).model_["alpha"] for context in contexts], np.float32)


def compute_smoothed_levels(windows: ContextWindows, alphas: Floats) -> Floats:
    """Return the exponentially smoothed level of each of `windows`, with smoothing parameters `alphas`."""
    levels = np.empty(len(alphas), np.float32)
    _smooth_levels(windows.values, np.maximum(windows.start, windows.end - LOOKBACK_STEPS), windows.end, alphas, levels)
    return levels


@compile_exact
def _smooth_levels(values: Floats, start: Ints, end: Ints, alphas: Floats, levels: Floats) -> None:
    for row in range(len(alphas)):
        level = values[start[row]]
        for value in values[start[row] : end[row]]:
            level += alphas[row] * (value - level)
        levels[row] = level


def build_flat_forecast(windows: ContextWindows, level: Floats) -> LoadPrediction:
    """Return a constant forecast at `level`, with an interval and peak scaled by the recent volatility of `windows`."""
    recent = _get_recent_values(windows, 64)
    known_steps = np.minimum(windows.end - windows.start, 64)
    unit = np.where(windows.fraction, 1, 2 * np.abs(recent).max(1))
    volatility = ((np.abs(np.diff(recent)).sum(1) + PRIOR_VOLATILITY * unit) / known_steps).astype(np.float32)
    band = level[:, None] + volatility[:, None] * np.array([-NORMAL_P90, 0, NORMAL_P90], np.float32)
    peak = np.maximum(recent.max(1), level + NORMAL_P90 * volatility) + PEAK_MARGIN * volatility
    return LoadPrediction(np.repeat(band[:, None], HORIZON_STEPS, 1), band[:, 2], peak)


def clip_to_range(windows: ContextWindows, quantiles: Floats, peak: Floats) -> tuple[Floats, Floats]:
    """Clip `quantiles` and `peak`: fractions to 0..1, non-negative series at 0, and `peak` to at least p90."""
    low = np.where(windows.fraction | (_get_recent_values(windows, LOOKBACK_STEPS).min(1) >= 0), 0, -np.inf).astype(
        np.float32
    )
    high = np.where(windows.fraction, 1, np.inf).astype(np.float32)
    quantiles = np.clip(quantiles, low[:, None, None], high[:, None, None])
    return quantiles, np.clip(peak, quantiles[..., 2].max(1), high)


def is_constant(windows: ContextWindows) -> Flags:
    """Return a mask of the constant `windows`, which are excluded from peak calibration."""
    return np.asarray(np.ptp(_get_recent_values(windows, LOOKBACK_STEPS), 1) == 0)


def _get_recent_values(windows: ContextWindows, steps: int) -> Floats:
    indices: Ints = np.maximum(windows.end[:, None] - np.arange(steps, 0, -1), windows.start[:, None])
    return windows.values[indices]
