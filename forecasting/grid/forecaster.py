"""Public interface of the grid model: input validation, resampling and refitting."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from forecasting.errors import ForecastError
from forecasting.grid.model import SignalModel
from forecasting.grid.series import DAY_HOURS, HOUR_SECONDS, Floats, get_known_length, resample_hourly

QUANTILES = (0.1, 0.5, 0.9)
MAX_HOURS = 60 * DAY_HOURS
_REFIT_HOURS = 30 * DAY_HOURS
_REFIT_GROWTH = 1.1


@dataclass
class _FittedSignal:
    model: SignalModel
    last_hour: int
    sample_counts: tuple[int, ...]
    has_recent_inputs: tuple[bool, ...]
    center: float
    spread: float


class GridForecaster:
    """Forecasts carbon intensity and price, and caches each region's fitted model.

    All arrays of a call begin at `start` (Unix seconds), have one value per `step_seconds`, and use NaN for missing
    values. The result has rows p10, p50 and p90, and one column for each of the `steps` after `history`.
    """

    def __init__(self, step_seconds: float = HOUR_SECONDS) -> None:
        if not 1 <= step_seconds <= DAY_HOURS * HOUR_SECONDS:
            raise ForecastError(f"A grid step of {step_seconds} s is not between 1 s and a day.")
        self._step_seconds = step_seconds
        self._fits: dict[tuple[str, bool], _FittedSignal] = {}

    def carbon(
        self,
        region: str,
        start: float,
        history: ArrayLike,
        steps: int,
        prices: ArrayLike | None = None,
        provider: ArrayLike | None = None,
    ) -> Floats:
        """Return carbon intensity quantiles for `region`.

        `prices` and the `provider` forecasts may extend beyond `history`.
        """
        return np.maximum(self._forecast_signal(region, False, start, history, steps, prices, provider), 0)

    def price(self, region: str, start: float, history: ArrayLike, steps: int) -> Floats:
        """Return price quantiles for `region`. `history` should include day-ahead prices that are already published."""
        return self._forecast_signal(region, True, start, history, steps, None, None)

    def _forecast_signal(
        self,
        region: str,
        is_price: bool,
        start: float,
        history: ArrayLike,
        steps: int,
        prices: ArrayLike | None,
        provider: ArrayLike | None,
    ) -> Floats:
        series = _validate_series(history, "history")
        values = resample_hourly(series, start, self._step_seconds)
        covariates = [
            None if covariate is None else resample_hourly(_validate_series(covariate, name), start, self._step_seconds)
            for name, covariate in (("prices", prices), ("provider", provider))
        ]
        known_hours, first_hour = get_known_length(values), int(start // HOUR_SECONDS)
        if not known_hours:
            raise ForecastError(f"The grid history of {region} holds no value to forecast from.")
        if steps < 1 or self._step_seconds * (len(series) + steps) / HOUR_SECONDS - known_hours > MAX_HOURS:
            raise ForecastError(
                f"A grid forecast for {region} must be at least one step long, and end within "
                f"{MAX_HOURS // DAY_HOURS} days of the last known value."
            )
        midpoints = start % HOUR_SECONDS + self._step_seconds * (len(series) + np.arange(steps) + 0.5)
        leads = midpoints / HOUR_SECONDS - known_hours - 0.5
        fitted = self._get_fitted_signal((region, is_price), first_hour, values[:known_hours], covariates)
        hours = max(int(np.ceil(leads[-1])), 0) + 1
        if is_price:
            values = np.arcsinh((values - fitted.center) / fitted.spread)
        quantiles = fitted.model.forecast_quantiles(first_hour, values, covariates[0], covariates[1], hours)
        if is_price:
            quantiles = fitted.center + fitted.spread * np.sinh(np.clip(quantiles, -12, 12))
        return np.array([np.interp(leads, np.arange(hours), row) for row in quantiles])

    def _get_fitted_signal(
        self, key: tuple[str, bool], first_hour: int, values: Floats, covariates: list[Floats | None]
    ) -> _FittedSignal:
        """Return the cached model for `key`. Refit it after `_REFIT_HOURS`, or if its inputs have changed or grown."""
        last_hour, fitted = first_hour + len(values), self._fits.get(key)
        finite_masks = [np.isfinite(signal if signal is not None else np.empty(0)) for signal in (values, *covariates)]
        sample_counts = tuple(int(np.count_nonzero(mask)) for mask in finite_masks)
        has_recent_inputs = tuple(bool(mask[max(len(values) - DAY_HOURS, 0) :].any()) for mask in finite_masks)
        if (
            fitted
            and 0 <= last_hour - fitted.last_hour < _REFIT_HOURS
            and has_recent_inputs == fitted.has_recent_inputs
            and all(new <= _REFIT_GROWTH * old for new, old in zip(sample_counts, fitted.sample_counts, strict=True))
        ):
            return fitted
        recent = values[finite_masks[0]][-60 * DAY_HOURS :]
        center = float(np.median(recent))
        spread = float(2 * np.median(np.abs(recent - center)) + 0.1 * np.abs(recent).mean() + 1e-6)
        if key[1]:
            values = np.arcsinh((values - center) / spread)
        model = SignalModel(first_hour, values, covariates[0], covariates[1])
        self._fits[key] = _FittedSignal(model, last_hour, sample_counts, has_recent_inputs, center, spread)
        return self._fits[key]


def _validate_series(values: ArrayLike, name: str) -> Floats:
    try:
        series = np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise ForecastError(f"The grid {name} must hold only numbers, with NaN for gaps.") from error
    if series.ndim != 1:
        raise ForecastError(f"The grid {name} must be one series, not of shape {series.shape}.")
    return np.where(np.abs(series) < 1e12, series, np.nan)
