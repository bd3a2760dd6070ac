"""An infinite, seeded stream of training batches from real, augmented and synthetic series."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from forecasting.errors import ForecastError
from forecasting.load.dimensions import CONTEXT_STEPS, MIN_HISTORY_STEPS, Floats, get_horizon_steps
from forecasting.load.features import LoadFeatures, features
from forecasting.load.series import LoadSeries, SeriesPanel, forward_fill
from forecasting.load.training.synthetic import SyntheticLoadGenerator, generate_synthetic_series

STEP_SECONDS = (60.0, 300.0, 120.0, 180.0, 600.0, 900.0)
STEP_PROBABILITIES = (0.43, 0.5, 0.025, 0.015, 0.015, 0.015)
SERIES_PER_PANEL = 256
WINDOWS_PER_SERIES = 96
TRUNCATED_SHARE = 0.25  # share of windows with a truncated context, as on a new node
SERIES_STEPS = CONTEXT_STEPS + 600


class TrainingBatch(NamedTuple):
    """Inputs and targets of windows that share one horizon."""

    inputs: LoadFeatures
    targets: Floats


class TrainingCorpus:
    """Samples `real_share` of its series from `real`, and augments `augmented_share` of those."""

    def __init__(self, real: Sequence[LoadSeries], real_share: float, augmented_share: float, seed: int) -> None:
        horizons = get_horizon_steps(np.array([series.step_seconds for series in real]))
        self.real = [
            series
            for series, horizon in zip(real, horizons, strict=True)
            if np.isfinite(series.values).sum() >= MIN_HISTORY_STEPS + 2 * horizon
        ]
        if real and not self.real:
            raise ForecastError("No series is long enough to train on. Give about an hour of history or more.")
        sizes = np.sqrt([len(series.values) for series in self.real]) * [
            1 if series.fraction else 0.4 for series in self.real
        ]
        self.probabilities = sizes / sizes.sum()
        self.real_share, self.augmented_share = real_share if real else 0, augmented_share
        self.rng = np.random.default_rng(seed)

    def generate_batches(self, size: int) -> Iterator[list[TrainingBatch]]:
        """Yield batches of approximately `size` windows, each as a list of sub-batches with one horizon."""
        while True:
            panel = SeriesPanel([self._sample_series() for _ in range(SERIES_PER_PANEL)])
            horizon_batches = [self._build_batch(panel, int(horizon)) for horizon in np.unique(panel.horizons)]
            total = sum(len(horizon_batch.targets) for horizon_batch in horizon_batches)
            if not total:
                raise ForecastError("The history has no 15 minutes without a gap, so there is nothing to learn.")
            count = max(total // size, 1)
            batches: list[list[TrainingBatch]] = [[] for _ in range(count)]
            for horizon_batch in horizon_batches:
                # Each sub-batch has a fixed overhead, so a rare horizon is assigned to few batches.
                parts = min(count, len(horizon_batch.targets) // (size // 8) + 1)
                shuffled = np.array_split(self.rng.permutation(len(horizon_batch.targets)), parts)
                for batch, rows in zip(self.rng.permutation(count), shuffled, strict=False):
                    if len(rows):
                        inputs = LoadFeatures(*(part[rows] for part in horizon_batch.inputs))
                        batches[batch].append(TrainingBatch(inputs, horizon_batch.targets[rows]))
            yield from filter(None, batches)

    def _build_batch(self, panel: SeriesPanel, horizon: int) -> TrainingBatch:
        index = np.repeat(np.flatnonzero(panel.horizons == horizon), WINDOWS_PER_SERIES)
        known_steps = self.rng.integers(
            MIN_HISTORY_STEPS, np.maximum(panel.lengths[index] - horizon, MIN_HISTORY_STEPS) + 1
        )
        is_complete = panel.is_complete(index, known_steps)
        index, known_steps = index[is_complete], known_steps[is_complete]
        windows = panel.build_windows(index, known_steps)
        context_lengths = (
            MIN_HISTORY_STEPS * (CONTEXT_STEPS / MIN_HISTORY_STEPS) ** self.rng.random(len(index))
        ).astype(int)
        truncated_starts = np.where(self.rng.random(len(index)) < TRUNCATED_SHARE, windows.end - context_lengths, 0)
        windows = windows._replace(start=np.maximum(windows.start, truncated_starts))
        return TrainingBatch(features(windows, horizon), panel.get_targets(index, known_steps)[:, :horizon])

    def _sample_series(self) -> LoadSeries:
        if self.rng.random() >= self.real_share:
            step = float(self.rng.choice(STEP_SECONDS, p=STEP_PROBABILITIES))
            return LoadSeries(
                "", "", generate_synthetic_series(self.rng, SERIES_STEPS, step), step, self.rng.random() < 0.9
            )
        series = self.real[self.rng.choice(len(self.real), p=self.probabilities)]
        if self.rng.random() < self.augmented_share and len(series.values) > 1000:
            return self._augment_series(series)
        return replace(series, values=self._sample_segment(series.values, 2 * CONTEXT_STEPS))

    def _sample_segment(self, values: Floats, length: int) -> Floats:
        start = self.rng.integers(max(len(values) - length, 0) + 1)
        start = np.flatnonzero(~np.isnan(values[: start + 1]))[-1]
        return values[start : start + length]

    def _augment_series(self, series: LoadSeries) -> LoadSeries:
        """Return `series` randomly resampled, rescaled, mixed with other series and overlaid with synthetic events."""
        rng, values, step = self.rng, forward_fill(series.values), series.step_seconds
        resampling_draw = rng.random()
        if step == 60 and resampling_draw < 0.5:
            values, step = values[: len(values) // 5 * 5].reshape(-1, 5), 300.0
            values = values.mean(1) if resampling_draw < 0.35 else values[:, rng.integers(5)]
        elif step == 300 and resampling_draw < 0.3:
            step = 60.0
        load = self._sample_segment(values, SERIES_STEPS) / (np.quantile(np.abs(values), 0.995) + 1e-9)
        generator = SyntheticLoadGenerator(rng, len(load), step / 60)
        for _ in range(rng.choice(4, p=(0.4, 0.3, 0.2, 0.1))):
            other = forward_fill(self.real[rng.choice(len(self.real), p=self.probabilities)].values)
            other = self._sample_segment(other, len(load))
            if len(other) == len(load):
                load = load + generator.sample_log_uniform(0.2, 1.5) * other / (np.abs(other).max() + 1e-9)
        if generator.sample_bernoulli(0.3):
            load = (load - np.quantile(load, rng.uniform(0, 0.3))).clip(0) ** rng.uniform(0.7, 2)
        load = load * generator.sample_log_uniform(0.1, 1.1) / (np.quantile(np.abs(load), 0.995) + 1e-9)
        volatility = float(np.abs(np.diff(load)).mean())
        if generator.sample_bernoulli(0.3):
            load = load + generator.sample_events(volatility)
        if generator.sample_bernoulli(0.3):
            load = load + generator.sample_log_uniform(0.3, 3) * volatility * generator.sample_noise()
        return LoadSeries("", "", generator.quantize_load(load.astype(np.float64)), step, True)
