"""Rolling-origin backtests of one metric."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from forecasting.errors import ForecastError
from forecasting.load.backtest.baselines import BaselineForecaster
from forecasting.load.backtest.origins import sample_rolling_origins
from forecasting.load.calibration import PeakCalibration
from forecasting.load.dimensions import HORIZON_SECONDS, PEAK_RISK, Floats, Ints, LoadPrediction, compute_pinball_loss
from forecasting.load.fallback import clip_to_range, is_constant
from forecasting.load.model import Model
from forecasting.load.series import LoadSeries, SeriesPanel

TESTED_SHARE = 0.2
MAX_WINDOWS = 40_000
IDLE_THRESHOLD = 0.01  # share of the metric's range below which values are excluded from MAPE


@dataclass(frozen=True, slots=True)
class BacktestScore:
    """Error statistics of a backtest. `mape` is None if every value is below `IDLE_THRESHOLD`."""

    windows: int
    mae: float
    mape: float | None
    peak_loss: float
    in_band: float
    above_peak: float


class Backtest:
    """Test windows from the last `TESTED_SHARE` of `series`. Baselines run on a prefix of `compared_rows`."""

    def __init__(self, series: Sequence[LoadSeries], compared_series: int = 64) -> None:
        self.panel = SeriesPanel(series)
        self.index, self.known_steps = sample_rolling_origins(self.panel, TESTED_SHARE, MAX_WINDOWS)
        if not len(self.index):
            raise ForecastError(
                f"The last fifth of {series[0].metric} has no 15 minutes without a gap to test on. Give more history."
            )
        self.windows = self.panel.build_windows(self.index, self.known_steps)
        self.future = self.panel.get_targets(self.index, self.known_steps)
        self.times = self.panel.get_origin_times(self.index, self.known_steps)
        sampled_series = np.random.default_rng(0).permutation(np.unique(self.index))[:compared_series]
        self.compared_rows: Ints = np.flatnonzero(np.isin(self.index, sampled_series))

    def predict_network(self, model: Model) -> LoadPrediction:
        """Return the prediction of `model` for every window, with the peak calibrated online as in production."""
        prediction = model.predict(self.windows)
        return prediction._replace(peak=self._calibrate_peaks(prediction))

    def predict_baseline(self, baseline: BaselineForecaster, count: int) -> tuple[Ints, LoadPrediction]:
        rows = self.compared_rows[:count]
        return rows, baseline(self.windows.select_rows(rows))

    def score_prediction(self, rows: Ints, prediction: LoadPrediction) -> BacktestScore:
        """Return the errors of `prediction`, which covers the windows at `rows`."""
        windows, future = self.windows.select_rows(rows), self.future[rows].astype(np.float64)
        quantiles, peak = clip_to_range(windows, prediction.quantiles, prediction.peak)
        is_observed, observed_peak = ~np.isnan(future), np.nanmax(future, 1)
        errors = np.abs(future - quantiles[..., 1])
        unit = 1 if windows.fraction.all() else np.abs(observed_peak).max()
        is_active = np.abs(future) > IDLE_THRESHOLD * unit
        return BacktestScore(
            windows=len(rows),
            mae=float(errors[is_observed].mean()),
            mape=float((errors[is_active] / np.abs(future[is_active])).mean()) if is_active.any() else None,
            peak_loss=float(compute_pinball_loss(observed_peak - peak, 1 - PEAK_RISK).mean()),
            in_band=float(((quantiles[..., 0] <= future) & (future <= quantiles[..., 2]))[is_observed].mean()),
            above_peak=float((observed_peak > peak).mean()),
        )

    def _calibrate_peaks(self, prediction: LoadPrediction) -> Floats:
        calibration, peak = PeakCalibration(), prediction.peak.copy()
        ceiling = np.where(self.windows.fraction, 1, np.inf)
        observed_peak = np.minimum(np.nanmax(self.future, 1), ceiling)
        # Overlapping windows are down-weighted to the number of disjoint windows.
        disjoint_count = (TESTED_SHARE * self.panel.lengths / self.panel.horizons).sum()
        weights = min(disjoint_count / len(peak), 1) * ~is_constant(self.windows)
        order = np.argsort(self.times, kind="stable")
        minutes, scored_count = self.times[order] // 60 * 60, 0
        for start, end in zip(*_find_run_bounds(minutes), strict=True):
            due = order[
                scored_count : (
                    scored_count := int(np.searchsorted(minutes, minutes[start] - HORIZON_SECONDS, "right"))
                )
            ]
            calibration.update_margin(minutes[start])
            calibration.record_outcomes(weights[due].sum(), weights[due] @ (observed_peak[due] > peak[due]))
            rows = order[start:end]
            peak[rows] = calibration.calibrate_peak(prediction.median_peak[rows], peak[rows])
        return peak


def _find_run_bounds(values: np.typing.NDArray[np.float64]) -> tuple[list[int], list[int]]:
    edges = (np.flatnonzero(np.diff(values)) + 1).tolist()
    return [0, *edges], [*edges, len(values)]
