"""Load forecast accuracy against AutoARIMA, AutoETS, last value and Chronos, on public traces.

Origins lie in the last fifth of each trace. Errors are ratios to AutoARIMA on the same windows.
"""

import argparse
import time
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from forecasting.load.backtest.baselines import BASELINES, FIT_STEPS, BaselineForecaster
from forecasting.load.backtest.scoring import Backtest
from forecasting.load.dimensions import (
    HORIZON_STEPS,
    QUANTILE_LEVELS,
    ContextWindows,
    LoadPrediction,
    get_horizon_steps,
)
from forecasting.load.model import Model
from streams.history import read_history

CHRONOS_MODELS = ("chronos-bolt-small", "chronos-2")


def load_backtests(data_directory: Path, series_count: int) -> Iterator[tuple[str, Backtest]]:
    """Yield each trace's name and a backtest of its CPU load, or of its GPU load if it has no CPU series."""
    for path in sorted((data_directory / "data" / "load").glob("*.parquet")):
        recorded = read_history(path).series
        metric = "cpu" if any(series.metric == "cpu" for series in recorded) else "gpu"
        yield path.stem, Backtest([series for series in recorded if series.metric == metric], series_count)


@cache
def load_chronos_pipeline(name: str):
    from chronos import BaseChronosPipeline

    return BaseChronosPipeline.from_pretrained(f"amazon/{name}", device_map="cpu")


def predict_with_chronos(name: str, windows: ContextWindows) -> LoadPrediction:
    """Forecast `windows` with model `name`. The peak is the maximum p99, or NaN for Bolt, which stops at p90."""
    horizon, has_tail = int(get_horizon_steps(windows.step_seconds)[0]), name == "chronos-2"
    levels, parts = [*QUANTILE_LEVELS, 0.99] if has_tail else list(QUANTILE_LEVELS), []
    for rows in np.array_split(np.arange(len(windows.end)), len(windows.end) // 32 + 1):
        contexts = [torch.tensor(windows.get_context(row, FIT_STEPS)) for row in rows]
        quantiles, _ = load_chronos_pipeline(name).predict_quantiles(
            contexts, prediction_length=horizon, quantile_levels=levels
        )
        parts += [row_quantiles.reshape(horizon, -1).numpy() for row_quantiles in quantiles]
    paths = np.sort(parts)[:, np.minimum(np.arange(HORIZON_STEPS), horizon - 1)]
    peak = paths[..., -1].max(1) if has_tail else np.full(len(paths), np.nan, np.float32)
    return LoadPrediction(paths[..., :3], paths[..., 1].max(1), peak)


def run_baseline(
    backtest: Backtest, baseline: BaselineForecaster, count: int, cache_path: Path | None
) -> tuple[LoadPrediction, float]:
    """Return the forecasts and CPU seconds of `baseline`, from `cache_path` if it exists."""
    if cache_path and cache_path.exists():
        *arrays, seconds = np.load(cache_path).values()
        return LoadPrediction(*arrays), float(seconds)
    start_time = time.process_time()
    _, prediction = backtest.predict_baseline(baseline, count)
    seconds = time.process_time() - start_time
    if cache_path:
        cache_path.parent.mkdir(parents=True, exist_ok=True)
        np.savez(cache_path, *prediction, seconds)
    return prediction, seconds


def evaluate_trace(trace: str, backtest: Backtest, options: argparse.Namespace) -> Iterator[dict]:
    baselines = {name: (baseline, options.windows) for name, baseline in BASELINES.items()}
    chronos_count = min(options.chronos, options.windows)
    if chronos_count:
        baselines |= {name: (partial(predict_with_chronos, name), chronos_count) for name in CHRONOS_MODELS}
    predictions = {}
    for name, (baseline, count) in baselines.items():
        cache_path = options.cache and options.cache / f"{trace}-{name}-{count}-{options.series}.npz"
        predictions[name] = run_baseline(backtest, baseline, count, cache_path)
    network = backtest.predict_network(Model.load(options.model))
    predictions["hybrid"] = network.select_rows(backtest.compared_rows[: options.windows]), np.nan
    if chronos_count:
        predictions["hybrid, Chronos' windows"] = network.select_rows(backtest.compared_rows[:chronos_count]), np.nan
    for name, (prediction, seconds) in predictions.items():
        rows = backtest.compared_rows[: len(prediction.peak)]
        score = backtest.score_prediction(rows, prediction)
        arima = backtest.score_prediction(rows, predictions["AutoARIMA"][0].select_rows(slice(len(rows))))
        ratios = {"MAE": score.mae / arima.mae, "peak loss": score.peak_loss / arima.peak_loss}
        yield {"trace": trace, "model": name, **ratios, "MAPE %": 100 * score.mape, "series/s": len(rows) / seconds}
    overall_score = backtest.score_prediction(np.arange(len(backtest.index)), network)
    yield {"trace": trace, "model": "hybrid", "above peak %": 100 * overall_score.above_peak}
    yield {"trace": trace, "model": "hybrid", "in band %": 100 * overall_score.in_band}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", default=Path("../shared"))
    parser.add_argument("--windows", type=int, default=2000, help="compared on each trace")
    parser.add_argument("--series", type=int, default=24, help="of each trace that the windows come from")
    parser.add_argument("--chronos", type=int, default=0, metavar="WINDOWS", help="needs chronos-forecasting")
    parser.add_argument("--model", type=Path, help="weights other than those shipped")
    parser.add_argument("--cache", type=Path, help="a directory that caches baseline forecasts between runs")
    options = parser.parse_args()
    torch.set_num_threads(1)
    rows = [
        row
        for trace, backtest in load_backtests(options.data, options.series)
        for row in evaluate_trace(trace, backtest, options)
    ]
    table = pd.DataFrame(rows).groupby(["model", "trace"], sort=False).first()
    means = np.exp(np.log(table[["MAE", "peak loss", "MAPE %", "series/s"]]).groupby("model", sort=False).mean())
    print("Geometric means over the traces", means.round(3).to_string(na_rep="-"), sep="\n")
    print("\nThe network on each trace", table.loc["hybrid"].drop(columns="series/s").round(3).to_string(), sep="\n")


if __name__ == "__main__":
    main()
