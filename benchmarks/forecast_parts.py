"""Ablation of the LSTM and the attention: removed from the shipped model, and omitted from a short training run."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.forecast import load_backtests
from forecasting.load.backtest.scoring import Backtest
from forecasting.load.model import Model
from forecasting.load.network import HybridNetwork
from forecasting.load.training.trainer import train_model
from streams.history import read_history

OPEN_TRACES = ("google2011_jobs", "google2019_cluster", "smd")
WINDOWS_PER_TRACE = 4000
VARIANTS = {"no LSTM": partial(HybridNetwork, lstm=False), "no attention": partial(HybridNetwork, attention=False)}


def build_ablated_model(new_network: Callable[[], HybridNetwork]) -> Model:
    network = new_network()
    network.load_state_dict(Model.load().network.state_dict(), strict=False)
    return Model.from_network(network)


def compute_errors(model: Model, backtests: list[Backtest]) -> np.ndarray:
    """Return the MAE and peak loss of `model`, as geometric means over `backtests`."""
    rows = [np.arange(min(len(backtest.index), WINDOWS_PER_TRACE)) for backtest in backtests]
    scores = [
        backtest.score_prediction(selected_rows, model.predict(backtest.windows.select_rows(selected_rows)))
        for backtest, selected_rows in zip(backtests, rows, strict=True)
    ]
    return np.exp(np.log([(score.mae, score.peak_loss) for score in scores]).mean(0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", default=Path("../shared"))
    parser.add_argument("--steps", type=int, default=400, help="of training, for each variant")
    options = parser.parse_args()
    torch.set_num_threads(1)
    directory = options.data / "data" / "load"
    series = [
        trace_series for name in OPEN_TRACES for trace_series in read_history(directory / f"{name}.parquet").series
    ]
    backtests = [backtest for _, backtest in load_backtests(options.data, 1)]
    methods = {
        "cut out of shipped": build_ablated_model,
        "trained without": lambda new_network: train_model(series, None, steps=options.steps, new_network=new_network),
    }
    print(f"{'ratio to whole':36}{'MAE':>8}{'peak loss':>11}")
    for method, build_model in methods.items():
        full_errors = compute_errors(build_model(HybridNetwork), backtests)
        for name, new_network in VARIANTS.items():
            mae, peak_loss = compute_errors(build_model(new_network), backtests) / full_errors
            print(f"{method:20}{name:16}{mae:8.3f}{peak_loss:11.3f}", flush=True)


if __name__ == "__main__":
    main()
