"""Scores each live forecast, and those of two baselines, against the observed values."""

from typing import Any, NamedTuple

import numpy as np

from forecasting.load.dimensions import HORIZON_STEPS, HYBRID, MODEL_NAMES, Flags, Floats, Ints, Times
from forecasting.load.history import SampleStore, grow_array
from forecasting.load.jit import compile_exact

PENDING_SLOT_COUNT = HORIZON_STEPS + 1  # unscored forecasts per series
DECAY_WINDOWS = 96.0  # decay constant: one day of 15-minute windows
SHORT_DECAY_WINDOWS = 6.0
MIN_SCORED_WINDOWS = 12.0  # three hours; required for baseline selection and drift detection
BASELINE_ERROR_RATIO = 0.9  # a baseline is selected if its error is below this share of the network's
DRIFT_RATIO = 2.5
ERROR_TOLERANCE = 0.005  # share of the metric's range below which errors set no flag

# Columns of `scores`: exponentially decayed sums. The first three are the errors of the models in MODEL_NAMES.
SERVED_ERROR, IN_BAND, ABOVE_PEAK, WINDOWS, SHORT_ERROR, SHORT_WINDOWS, ANOMALY_MINUTE = range(3, 10)
SCORE_COLUMN_COUNT = 10

PENDING_DTYPE = np.dtype(
    [
        ("origin", np.int64),  # newest minute of the series at forecast time; 0 marks a free slot
        ("stride", np.int64),
        ("weight", np.float32),  # share of the horizon that does not overlap the previous forecast
        ("is_calibration_sample", np.bool_),
        ("network", np.float32, HORIZON_STEPS),
        ("levels", np.float32, 2),  # of the baselines
        ("served", np.float32, (HORIZON_STEPS, 3)),
        ("peak", np.float32),
        ("tolerance", np.float32),
    ]
)


class PendingForecasts(NamedTuple):
    """The forecasts of one batch, with one row per series."""

    origin: Ints
    stride: Ints
    is_calibration_sample: Flags
    network: Floats
    levels: Floats
    served: Floats
    peak: Floats
    unit: Floats


class AccuracyTracker:
    """Tracks forecast errors per series. Row indices are those of `history`."""

    def __init__(self, history: SampleStore) -> None:
        self.history = history
        self.scores: Times = np.zeros((0, SCORE_COLUMN_COUNT))
        self._pending = np.zeros((0, PENDING_SLOT_COUNT), PENDING_DTYPE)

    def resize_to_history(self) -> None:
        if len(self.scores) < (rows := len(self.history.newest)):
            self.scores, self._pending = grow_array(self.scores, rows), grow_array(self._pending, rows)

    def clear_rows(self, rows: list[int] | slice) -> None:
        self.resize_to_history()
        self.scores[rows] = 0
        self._pending["origin"][rows] = 0

    def score_due_forecasts(self, rows: Ints) -> Times:
        """Score forecasts of `rows` whose horizon has elapsed.

        Return weighted window and peak exceedance counts per row.
        """
        self.resize_to_history()
        counts = np.zeros((len(rows), 2))
        _score_due_forecasts(self._pending, self.scores, self.history.bins, self.history.newest, rows, counts)
        return counts

    def record_forecasts(self, rows: Ints, entries: PendingForecasts) -> None:
        """Store `entries` for scoring, except those with the same origin as the row's latest forecast."""
        elapsed_minutes = entries.origin - self._pending["origin"][rows].max(1)
        is_new = elapsed_minutes != 0
        forecast = np.zeros(len(rows), PENDING_DTYPE)
        for name in PendingForecasts._fields[:-1]:
            forecast[name] = getattr(entries, name)
        forecast["weight"], forecast["tolerance"] = (
            np.minimum(np.abs(elapsed_minutes) / HORIZON_STEPS, 1),
            ERROR_TOLERANCE * entries.unit,
        )
        self._pending[rows[is_new], entries.origin[is_new] % PENDING_SLOT_COUNT] = forecast[is_new]

    def select_models(self, rows: Ints) -> Ints:
        """Return the index in `MODEL_NAMES` of the model that should serve each of `rows`."""
        errors = self.scores[rows, : len(MODEL_NAMES)]
        errors[:, HYBRID] *= BASELINE_ERROR_RATIO
        return np.where(self.scores[rows, WINDOWS] >= MIN_SCORED_WINDOWS, errors.argmin(1), HYBRID)

    def compute_flags(self, rows: Ints) -> tuple[Flags, Flags]:
        """Return two masks over `rows`: drifting and anomalous (an outlier).

        A row is drifting if its recent error exceeds `DRIFT_RATIO` times its mean error, plus a tolerance.
        """
        scores = self.scores[rows]
        long_term_error = scores[:, HYBRID] / np.maximum(scores[:, WINDOWS], 1e-9)
        recent_error = scores[:, SHORT_ERROR] / np.maximum(scores[:, SHORT_WINDOWS], 1e-9)
        tolerance = self._pending["tolerance"][rows].max(1, initial=0)
        drifting = (scores[:, WINDOWS] >= MIN_SCORED_WINDOWS) & (
            recent_error > DRIFT_RATIO * long_term_error + tolerance
        )
        anomaly = scores[:, ANOMALY_MINUTE]
        return drifting, (anomaly > 0) & (self.history.newest[rows] - anomaly < HORIZON_STEPS)

    def build_report(self, rows: Ints) -> dict[str, Any]:
        """Return accuracy statistics of `rows` with decay constant `DECAY_WINDOWS`.

        Means are None until a forecast has been scored.
        """
        self.resize_to_history()
        sums = self.scores[rows].sum(0).tolist()
        means = [total / sums[WINDOWS] if sums[WINDOWS] else None for total in sums]
        drifting, anomalous = self.compute_flags(rows)
        return {
            "series": len(rows),
            "windows": sums[WINDOWS],
            "mae": dict(zip((*MODEL_NAMES, "served"), means, strict=False)),
            "in_band": means[IN_BAND],
            "above_peak": means[ABOVE_PEAK],
            "served_by_baseline": int((self.select_models(rows) != HYBRID).sum()),
            "drifting": int(drifting.sum()),
            "anomalous": int(anomalous.sum()),
        }


@compile_exact
def _score_due_forecasts(pending: Any, scores: Times, bins: Floats, newest: Ints, rows: Ints, counts: Times) -> None:
    for index in range(len(rows)):
        row = rows[index]
        for slot in range(PENDING_SLOT_COUNT):
            forecast = pending[row, slot]
            age, steps = newest[row] - forecast.origin, max(HORIZON_STEPS // max(forecast.stride, 1), 1)
            if forecast.origin == 0 or age == 0:
                continue
            if 0 < age <= steps * forecast.stride and _is_anomaly(
                forecast, bins[row, newest[row] % bins.shape[1]], age
            ):
                scores[row, ANOMALY_MINUTE] = newest[row]
            # With a one-minute stride, the newest bin may be incomplete.
            if age < 0 or age >= steps * forecast.stride + (forecast.stride == 1):
                if 0 < age < bins.shape[1]:
                    _score_forecast(forecast, steps, bins[row], newest[row], scores[row], counts[index])
                forecast.origin = 0


@compile_exact
def _is_anomaly(forecast: Any, value: float, age: int) -> bool:
    step = (age - 1) // forecast.stride
    median = forecast.served[step, 1]
    threshold = 2 * (forecast.peak - median) + 10 * forecast.tolerance
    return bool(abs(value - median) > max(threshold, 4 * (median - forecast.served[step, 0])))


@compile_exact
def _score_forecast(forecast: Any, steps: int, ring: Floats, newest: int, scores: Times, counts: Times) -> None:
    sums, scored_steps, peak_exceeded = np.zeros(IN_BAND + 1), 0, False
    for step in range(steps):
        total, count = 0.0, 0
        last_minute = forecast.origin + (step + 1) * forecast.stride + forecast.stride // 2
        for minute in range(last_minute - forecast.stride + 1, min(last_minute, newest) + 1):
            if not np.isnan(ring[minute % len(ring)]):
                total, count = total + ring[minute % len(ring)], count + 1
        if count:
            actual, scored_steps = total / count, scored_steps + 1
            sums[0] += abs(actual - forecast.network[step])
            sums[1] += abs(actual - forecast.levels[0])
            sums[2] += abs(actual - forecast.levels[1])
            sums[SERVED_ERROR] += abs(actual - forecast.served[step, 1])
            sums[IN_BAND] += forecast.served[step, 0] <= actual <= forecast.served[step, 2]
            peak_exceeded |= actual > forecast.peak
    if not scored_steps:
        return
    weight = forecast.weight * scored_steps / steps
    for column in range(WINDOWS + 1):
        scores[column] *= 1 - weight / DECAY_WINDOWS
    for column in range(len(sums)):
        scores[column] += weight * sums[column] / scored_steps
    scores[ABOVE_PEAK] += weight * peak_exceeded
    scores[WINDOWS] += weight
    decay = 1 - weight / SHORT_DECAY_WINDOWS
    scores[SHORT_ERROR] = decay * scores[SHORT_ERROR] + weight * sums[0] / scored_steps
    scores[SHORT_WINDOWS] = decay * scores[SHORT_WINDOWS] + weight
    if forecast.is_calibration_sample:
        counts[0] += weight
        counts[1] += weight * peak_exceeded
