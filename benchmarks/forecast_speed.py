"""Single-core cost of the load forecaster: inference only, and with a fleet that reports every 10 s."""

import argparse
import resource
import sys
import time
from collections.abc import Callable

import numpy as np
import orjson
import torch

from forecasting.load.dimensions import CONTEXT_STEPS
from forecasting.load.fleet import FleetForecaster, build_forecast_documents, summarize_cpu_forecasts
from forecasting.load.model import Model
from forecasting.load.series import LoadSeries, SeriesPanel
from forecasting.load.training.synthetic import generate_synthetic_series

METRICS = ("cpu", "memory", "gpu")
START_TIME = 1_800_000_000.0


def measure_cpu_seconds(function: Callable[[], object]) -> float:
    start_cpu_seconds = time.process_time()
    function()
    return time.process_time() - start_cpu_seconds


def measure_inference_rate(loads: np.ndarray, step_seconds: float) -> float:
    panel = SeriesPanel([LoadSeries("", "cpu", load, step_seconds, True) for load in loads])
    index = np.arange(10_000) % len(loads)
    windows = panel.build_windows(index, panel.lengths[index] - np.arange(len(index)) % 100)
    return len(index) / min(measure_cpu_seconds(lambda: Model.load().predict(windows)) for _ in range(3))


def simulate_minute(fleet: FleetForecaster, nodes: list[str], values: np.ndarray, start_time: float) -> None:
    for sample_time in start_time + np.arange(0, 60, 10):
        for metric in METRICS:
            fleet.observe(metric, nodes, np.full(len(nodes), sample_time), values)
    for offset in range(0, len(nodes), 256):
        batch = fleet.forecast(start_time + 60, nodes[offset : offset + 256])
        summarize_cpu_forecasts(batch)
        for document in build_forecast_documents(batch):
            orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=10_000)
    options = parser.parse_args()
    torch.set_num_threads(1)
    rng = np.random.default_rng(0)
    loads = np.stack([generate_synthetic_series(rng, CONTEXT_STEPS, 60) for _ in range(200)])
    fleet = FleetForecaster()
    fleet.warm_up()
    for minutes in (1, 5):
        print(
            f"series/s at {minutes}-minute steps, features included: {measure_inference_rate(loads, 60 * minutes):,.0f}"
        )

    nodes, load_indexes = [f"node-{index}" for index in range(options.nodes)], np.arange(options.nodes) % len(loads)
    day, start_cpu_seconds = 1440, time.process_time()
    for minute in range(day):
        for metric in METRICS:
            fleet.observe(metric, nodes, np.full(len(nodes), START_TIME + 60 * minute), loads[load_indexes, minute])
    print(f"samples/s into history: {day * len(METRICS) * len(nodes) / (time.process_time() - start_cpu_seconds):,.0f}")
    rounds = [
        measure_cpu_seconds(
            lambda minute=minute: simulate_minute(fleet, nodes, loads[load_indexes, minute], START_TIME + 60 * minute)
        )
        for minute in range(day, day + 4)
    ]
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    cores = np.mean(rounds[1:]) / 60
    print(f"{len(nodes):,} nodes of {len(METRICS)} metrics: {cores:.2f} cores, {peak_bytes / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
