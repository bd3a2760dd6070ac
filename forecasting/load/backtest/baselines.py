"""Statistical baseline forecasters."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from forecasting.load.dimensions import (
    HORIZON_STEPS,
    PEAK_RISK,
    QUANTILE_LEVELS,
    ContextWindows,
    Floats,
    LoadPrediction,
    Times,
    get_horizon_steps,
)

BaselineForecaster = Callable[[ContextWindows], LoadPrediction]

FIT_STEPS = 512  # context length of the statsforecast models
FIT_COUNT = 48  # total over all series, with at least one per series
ERROR_STEPS = 288
DIVERGENCE_RATIO = 100  # multiple of the series' maximum; multiplicative models can diverge near zero
Z90 = 1.2815516


def forecast_last_value(windows: ContextWindows) -> LoadPrediction:
    """Return the naive forecast of each of `windows`, with empirical quantiles of its recent errors."""
    quantiles, peaks = (
        np.empty((len(windows.end), HORIZON_STEPS, 3), np.float32),
        np.empty((len(windows.end), 2), np.float32),
    )
    for row, horizon in enumerate(get_horizon_steps(windows.step_seconds).tolist()):
        past = windows.get_context(row, ERROR_STEPS + horizon)
        padded = np.pad(past, (max(horizon + 1 - len(past), 0), 0), "edge")
        segments = np.lib.stride_tricks.sliding_window_view(padded, horizon + 1)
        errors = segments[:, 1:] - segments[:, :1]
        band = np.sort(errors, 0)[(np.array(QUANTILE_LEVELS) * len(errors)).astype(int)].T
        quantiles[row] = past[-1] + (band - band[:, 1:2])[np.minimum(np.arange(HORIZON_STEPS), horizon - 1)]
        peaks[row] = past[-1] + np.quantile(errors.max(1), (0.5, 1 - PEAK_RISK))
    return LoadPrediction(quantiles, peaks[:, 0], peaks[:, 1])


def forecast_statistical(name: str, windows: ContextWindows) -> LoadPrediction:
    """Forecast `windows` with the statsforecast model `name`, refitted periodically and reused between fits."""
    from statsforecast import models

    mean, spread = np.empty((2, len(windows.end), HORIZON_STEPS))
    starts = np.unique(windows.start)
    for start in starts:
        rows = np.flatnonzero(windows.start == start)
        rows = rows[np.argsort(windows.end[rows])]
        for fit_rows in np.array_split(rows, min(max(FIT_COUNT // len(starts), 1), len(rows) // 24 + 1)):
            model = getattr(models, name)()
            for row in fit_rows.tolist():
                mean[row], spread[row] = _apply_model(model, windows.get_context(row, FIT_STEPS).astype(np.float64))
    horizons = get_horizon_steps(windows.step_seconds)
    peaks = np.array(
        [_simulate_peaks(m[:h], s[:h]) for m, s, h in zip(mean, spread, horizons, strict=True)], np.float32
    )
    quantiles = (mean[..., None] + spread[..., None] * np.array([-Z90, 0, Z90])).astype(np.float32)
    return LoadPrediction(quantiles, peaks[:, 0], peaks[:, 1])


def _apply_model(model: Any, past: Times) -> tuple[Times, Times]:
    try:
        with warnings.catch_warnings(action="ignore"):
            if not hasattr(model, "model_"):
                model.fit(past)
            forecast = model.forward(past, HORIZON_STEPS, level=[80])
        mean, spread = np.asarray(forecast["mean"]), np.asarray(forecast["hi-80"] - forecast["lo-80"]) / (2 * Z90)
        if (np.abs(mean) + np.abs(spread) <= DIVERGENCE_RATIO * np.abs(past).max()).all():
            return mean, spread
    except Exception:  # these models raise many exception types on constant or very short input
        pass
    return np.full(HORIZON_STEPS, past[-1]), np.diff(past).std() * np.sqrt(np.arange(1, HORIZON_STEPS + 1))


_SHOCKS = np.random.default_rng(0).standard_normal((HORIZON_STEPS, 2000))


def _simulate_peaks(mean: Times, spread: Times) -> Floats:
    """Return the median and 99% quantile of the maximum of simulated paths.

    The impulse response is derived from the growth of `spread`.
    """
    impulse_response = np.sqrt(np.maximum(np.diff(spread**2, prepend=0), 0))
    steps = np.arange(len(mean))
    paths = mean[:, None] + np.tril(impulse_response[steps[:, None] - steps]) @ _SHOCKS[: len(mean)]
    return np.quantile(paths.max(0), (0.5, 1 - PEAK_RISK)).astype(np.float32)


BASELINES: dict[str, BaselineForecaster] = {
    "AutoARIMA": partial(forecast_statistical, "AutoARIMA"),
    "AutoETS": partial(forecast_statistical, "AutoETS"),
    "last-value": forecast_last_value,
}
