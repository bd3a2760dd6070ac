"""Measures the effect of other metrics, derived features and calendar features on load forecast accuracy.

For each trace, a small network learns to correct the shipped model's median and peak from one group of
extra inputs. It is fitted on that very fleet, which favours the inputs, and is evaluated on later windows.
Only the first four fifths of each trace are read, so the choice of inputs never sees a test origin.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy.special import entr
from torch import nn

from forecasting.load.backtest.origins import sample_rolling_origins
from forecasting.load.backtest.scoring import TESTED_SHARE
from forecasting.load.dimensions import PEAK_RISK
from forecasting.load.model import Model
from forecasting.load.series import LoadSeries, SeriesPanel
from forecasting.load.training.loop import compute_pinball_loss
from streams.history import read_history

WINDOW_COUNT, RECENT_STEPS, TRAINING_FRACTION, TRAINING_STEPS = 12_000, 64, 0.7, 200
METRICS = ("mem", "net_in", "net_out")


def get_recent_values(series_list: list[LoadSeries], index: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Return the last RECENT_STEPS values of each series in `index`, up to the corresponding one of `times`."""
    panel, ends = SeriesPanel(series_list), np.array([series.end for series in series_list])
    known = panel.lengths[index] - np.round((ends[index] - times) / panel.step_seconds[index]).astype(int)
    return panel.filled[panel.starts[index, None] + (known[:, None] - np.arange(RECENT_STEPS, 0, -1)).clip(0)]


def compute_change_features(history: np.ndarray) -> list[np.ndarray]:
    scale = np.abs(np.diff(history)).mean(1) + 1e-6
    earlier = (history[:, -2], history[:, -4], history[:, -16:].mean(1), history.mean(1))
    return [np.arcsinh((history[:, -1] - level) / scale) for level in earlier]


def build_feature_groups(
    target: np.ndarray, others: dict[str, np.ndarray], times: np.ndarray
) -> dict[str, list[np.ndarray]]:
    mean, spread, memory = target.mean(1) + 1e-6, target.std(1), others["mem"]
    traffic = [others[name] + 1e-9 for name in METRICS[1:] if name in others]
    derived = [
        np.arcsinh(spread / mean),
        (spread - mean) / (spread + mean),  # burstiness
        memory[:, -1],
        np.arcsinh((memory[:, -1] - memory[:, -16]) / (1.01 - memory[:, -1])),  # memory pressure
        *(entr(rates / rates.sum(1, keepdims=True)).sum(1) for rates in traffic),
    ]
    day, weekday = 2 * np.pi * times / 86_400, pd.to_datetime(times, unit="s").dayofweek.to_numpy()
    return {
        "nothing": [],
        "other metrics": [column for history in others.values() for column in compute_change_features(history)],
        "derived": derived,
        "calendar": [wave(day * turns) for wave in (np.sin, np.cos) for turns in (1, 2)] + [weekday >= 5],
    }


def compute_corrected_errors(columns: list[np.ndarray], residuals: np.ndarray, margin: np.ndarray) -> np.ndarray:
    """Return the held-out MAE and peak loss. `residuals` has a column per step's median, then one for the peak."""
    inputs, targets = torch.tensor(np.stack(columns, 1), dtype=torch.float32), torch.tensor(residuals)
    inputs, scale = (inputs - inputs.mean(0)) / (inputs.std(0) + 1e-6), torch.tensor(margin)[:, None]
    levels = torch.tensor([0.5] * (residuals.shape[1] - 1) + [1 - PEAK_RISK])
    training_count = int(TRAINING_FRACTION * len(residuals))
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(len(columns), 16), nn.GELU(), nn.Linear(16, len(levels)))
    nn.init.zeros_(network[-1].weight)
    nn.init.zeros_(network[-1].bias)

    def compute_losses(rows: torch.Tensor | slice) -> torch.Tensor:
        column_losses = compute_pinball_loss(targets[rows] - scale[rows] * network(inputs[rows]), levels).mean(0)
        return torch.stack([column_losses[:-1].mean(), column_losses[-1]])

    optimiser = torch.optim.Adam(network.parameters())
    for step in range(TRAINING_STEPS):
        optimiser.param_groups[0]["lr"] = 3e-3 * (1 - step / TRAINING_STEPS)
        optimiser.zero_grad()
        compute_losses(torch.randint(training_count, (512,))).sum().backward()
        optimiser.step()
    return compute_losses(slice(training_count, None)).detach().numpy()


def evaluate_trace(path: Path, model: Model) -> dict[str, np.ndarray]:
    recorded = {(series.name, series.metric): series for series in read_history(path).series}
    metrics = {metric for _, metric in recorded}
    target, others = "cpu" if "cpu" in metrics else "gpu", [name for name in METRICS if name in metrics]
    nodes = [node for node, metric in recorded if metric == target and all((node, name) in recorded for name in others)]
    panel = SeriesPanel([recorded[node, target].take_prefix(1 - TESTED_SHARE) for node in nodes])
    index, known = sample_rolling_origins(panel, 0.9, WINDOW_COUNT)
    order = np.argsort(panel.get_origin_times(index, known), kind="stable")
    index, known = index[order], known[order]
    times, future = panel.get_origin_times(index, known), panel.get_targets(index, known)[:, : panel.horizons[0]]
    quantiles, _, peak = model.predict(panel.build_windows(index, known))
    residuals = np.c_[future - quantiles[:, : future.shape[1], 1], future.max(1) - peak]
    band = quantiles[:, 0, 2] - quantiles[:, 0, 0]
    history, *other_histories = (
        get_recent_values([recorded[node, name] for node in nodes], index, times) for name in (target, *others)
    )
    groups = build_feature_groups(history, dict(zip(others, other_histories, strict=True)), times)
    errors = {
        name: compute_corrected_errors(compute_change_features(history) + extra, residuals, band)
        for name, extra in groups.items()
    }
    return {name: error / errors["nothing"] for name, error in errors.items() if name != "nothing"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", default=Path("../shared"))
    parser.add_argument("--model", type=Path, help="weights other than those shipped")
    options = parser.parse_args()
    torch.set_num_threads(1)
    paths = sorted((options.data / "data" / "load").glob("*.parquet"))
    ratios = {
        (name, path.stem): ratio
        for path in paths
        for name, ratio in evaluate_trace(path, Model.load(options.model)).items()
    }
    table = pd.DataFrame(ratios, ["MAE", "peak loss"]).T.sort_index()
    print("Ratios to the same correction without extra inputs", table.round(3).to_string(), sep="\n")
    print("\nGeometric means", np.exp(np.log(table).groupby(level=0).mean()).round(3).to_string(), sep="\n")


if __name__ == "__main__":
    main()
