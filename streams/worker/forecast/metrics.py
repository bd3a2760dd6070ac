"""The forecast agent's Prometheus metrics."""

from collections.abc import Mapping
from typing import Any

from prometheus_client import Counter, Gauge, Info

from forecasting.load.dimensions import FRACTIONS

EXPORTED_METRICS = FRACTIONS | {"watts"}  # user-defined metric names would give unbounded label cardinality

dropped = Counter("lowtide_samples_dropped", "Samples dropped from forecast history.", ["cause"])
checkpoints = Counter("lowtide_history_checkpoints", "Checkpoints written of a shard's load history.")
model = Info("lowtide_model", "The version of the active load model.")
_error = Gauge("lowtide_forecast_error", "Mean absolute error over about a day.", ["metric", "model"])
_in_band = Gauge("lowtide_forecast_in_band_ratio", "Share of values between p10 and p90.", ["metric"])
_above_peak = Gauge("lowtide_forecast_above_peak_ratio", "Share of forecasts whose peak was exceeded.", ["metric"])
_series = Gauge("lowtide_forecast_series", "Series: all, and those in each state.", ["metric", "state"])


def update_accuracy_gauges(reports: Mapping[str, Mapping[str, Any]]) -> None:
    for gauge in (_error, _in_band, _above_peak, _series):
        gauge.clear()
    for metric in reports.keys() & EXPORTED_METRICS:
        report = reports[metric]
        _series.labels(metric, "all").set(report["series"])
        for state in ("served_by_baseline", "drifting", "anomalous"):
            _series.labels(metric, state).set(report[state])
        if report["windows"]:
            _in_band.labels(metric).set(report["in_band"])
            _above_peak.labels(metric).set(report["above_peak"])
            for name, error in report["mae"].items():
                _error.labels(metric, name).set(error)
