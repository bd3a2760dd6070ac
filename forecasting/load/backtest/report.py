"""Backtests every metric, scoring the network and the baselines on the same windows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from forecasting.errors import ForecastError
from forecasting.load.backtest.baselines import BaselineForecaster
from forecasting.load.backtest.scoring import Backtest, BacktestScore
from forecasting.load.dimensions import HYBRID, MODEL_NAMES
from forecasting.load.model import Model
from forecasting.load.series import LoadSeries

NETWORK_NAME = MODEL_NAMES[HYBRID]


@dataclass(frozen=True, slots=True)
class MetricReport:
    metric: str
    series: int
    models: dict[str, BacktestScore]  # all on the same windows
    all_windows: BacktestScore  # network only; the baselines' sample is too small to measure a 1% rate


def backtest_metrics(
    series: Sequence[LoadSeries],
    model: Model,
    baselines: Mapping[str, BaselineForecaster],
    windows: int,
    compared_series: int,
) -> list[MetricReport]:
    """Return a report per metric of `series`, skipping those that are too short. Raise ForecastError if all are."""
    by_metric: dict[str, list[LoadSeries]] = {}
    for load_series in series:
        by_metric.setdefault(load_series.metric, []).append(load_series)
    reports, errors = [], []
    for metric, metric_series in by_metric.items():
        try:
            backtest = Backtest(metric_series, compared_series)
        except ForecastError as error:
            errors.append(error)
            continue
        network, rows = backtest.predict_network(model), backtest.compared_rows[:windows]
        scores = {NETWORK_NAME: backtest.score_prediction(rows, network.select_rows(rows))}
        scores |= {
            name: backtest.score_prediction(*backtest.predict_baseline(baseline, windows))
            for name, baseline in baselines.items()
        }
        reports.append(
            MetricReport(
                metric, len(metric_series), scores, backtest.score_prediction(np.arange(len(backtest.index)), network)
            )
        )
    if not reports:
        raise errors[0]
    return reports
