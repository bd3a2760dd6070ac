"""The offline forecasting API. A `history` is a DataFrame, a file path or a `LoadHistory`."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from forecasting.load.backtest.baselines import BASELINES
from forecasting.load.backtest.report import MetricReport, backtest_metrics
from forecasting.load.dimensions import HORIZON_STEPS, MIN_HISTORY_STEPS, MODEL_NAMES, get_horizon_steps
from forecasting.load.explain import AttributionComponent, compute_attribution
from forecasting.load.export import export_onnx
from forecasting.load.model import Model
from forecasting.load.offline import forecast_series
from forecasting.load.series import LoadSeries
from forecasting.load.training import trainer
from forecasting.load.training.promotion import PromotionResult, evaluate_candidate
from streams.history.reading import HistoryInput, LoadHistory, read_history


@dataclass(frozen=True, slots=True)
class TrainingResult:
    model: Model
    verdict: PromotionResult  # comparison with the base model


def _load_series(history: HistoryInput | LoadHistory) -> list[LoadSeries]:
    return (history if isinstance(history, LoadHistory) else read_history(history)).series


def forecast(history: HistoryInput | LoadHistory, model: Model | None = None) -> pd.DataFrame:
    """Forecast the 15 minutes after the end of each series in `history`, and return one row per step."""
    all_series = _load_series(history)
    quantiles, peak, models = forecast_series(all_series, model or Model.load())
    steps = np.array([series.step_seconds for series in all_series])
    row, step = np.nonzero(np.arange(HORIZON_STEPS) < get_horizon_steps(steps)[:, None])
    times = np.array([series.end for series in all_series])[row] + (step + 1) * steps[row]
    return pd.DataFrame(
        {
            "unique_id": np.array([series.name for series in all_series], object)[row],
            "metric": np.array([series.metric for series in all_series], object)[row],
            "ds": pd.to_datetime((times * 1000).round().astype(np.int64), unit="ms", utc=True),
            **dict(zip(("p10", "p50", "p90"), quantiles[row, step].T, strict=True)),
            "peak": peak[row],
            "model": np.array(MODEL_NAMES, object)[models[row]],
        }
    )


def explain(
    history: HistoryInput | LoadHistory, model: Model | None = None
) -> dict[tuple[str, str], list[AttributionComponent]]:
    """Return the most influential history segments per (unique_id, metric) with enough samples for the network."""
    eligible = (series for series in _load_series(history) if np.isfinite(series.values).sum() >= MIN_HISTORY_STEPS)
    return {(series.name, series.metric): compute_attribution(model or Model.load(), series) for series in eligible}


def backtest(
    history: HistoryInput | LoadHistory, model: Model | None = None, *, windows: int = 500, series: int = 16
) -> list[MetricReport]:
    """Evaluate `model` on the last 20% of `history`, and return a report per metric.

    The baselines run on a sample of at most `windows` windows from `series` series.
    """
    return backtest_metrics(_load_series(history), model or Model.load(), BASELINES, windows, series)


def train(
    *histories: HistoryInput | LoadHistory,
    base: Model | None = None,
    from_scratch: bool = False,
    steps: int | None = None,
    seed: int = 0,
    progress: trainer.StepCallback = lambda done, total: None,
) -> TrainingResult:
    """Fine-tune `base` (default: the bundled model) on `histories`, or train a new model if `from_scratch`.

    Return the model and its comparison with `base` on the held-out last 20%.
    """
    all_series, base = [series for history in histories for series in _load_series(history)], base or Model.load()
    model = trainer.train_model(all_series, None if from_scratch else base, steps=steps, seed=seed, progress=progress)
    return TrainingResult(model, evaluate_candidate(model, base, all_series))


def export(path: Path | str, model: Model | None = None) -> None:
    """Write `model` (default: the bundled model) to `path` in ONNX format."""
    Path(path).write_bytes(export_onnx(model or Model.load()))
