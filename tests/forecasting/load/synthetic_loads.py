"""Synthetic load series for tests."""

import numpy as np

from forecasting.load.fleet import FleetForecaster
from forecasting.load.series import LoadSeries

START = 1_800_000_000.0  # on the hour


def generate_noisy_load(length: int, seed: int = 0, level: float = 0.4) -> np.ndarray:
    return (level + 0.02 * np.random.default_rng(seed).standard_normal(length)).astype(np.float32)


def generate_hourly_job_load(length: int, seed: int = 0) -> np.ndarray:
    """Return `length` minutes of low load with a spike in minutes 5 to 7 of each hour."""
    return generate_noisy_load(length, seed, 0.2) + np.float32(0.5) * np.isin(np.arange(length) % 60, (5, 6, 7))


def build_series(values: np.ndarray, step: float = 60, name: str = "a", fraction: bool = True) -> LoadSeries:
    return LoadSeries(name, "cpu", values.astype(np.float32), step, fraction, START + (len(values) - 1) * step)


def send_samples(
    fleet: FleetForecaster, node: str, values, step: float = 60, metric: str = "cpu", start: float = START
) -> float:
    """Send `values` for `node` to `fleet`, and return the last timestamp."""
    times = start + step * np.arange(len(values))
    fleet.observe(metric, [node] * len(values), times, np.asarray(values))
    return float(times[-1])
