"""The stateful load forecaster used by the worker and the simulator."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forecasting.load import snapshot
from forecasting.load.accuracy_tracker import AccuracyTracker, PendingForecasts
from forecasting.load.batch import (
    ForecastBatch,
    MetricForecast,
    build_forecast_documents,
    merge_batches,
    summarize_cpu_forecasts,
)
from forecasting.load.calibration import PeakCalibration
from forecasting.load.dimensions import (
    BASE_CPU,
    HORIZON_STEPS,
    HYBRID,
    LAST_VALUE,
    MIN_HISTORY_STEPS,
    SES,
    ContextWindows,
    Flags,
    Floats,
    Ints,
    LoadModel,
    LoadPrediction,
    Times,
    get_horizon_steps,
)
from forecasting.load.fallback import (
    MIN_SMOOTHING_STEPS,
    ExponentialSmoother,
    build_flat_forecast,
    clip_to_range,
    compute_smoothed_levels,
    is_constant,
)
from forecasting.load.harvested_load import HarvestedLoad
from forecasting.load.history import SampleStore, grow_array
from forecasting.load.series import LoadSeries

__all__ = ["FleetForecaster", "ForecastBatch", "ForecastInput", "build_forecast_documents", "summarize_cpu_forecasts"]

BATCH_NODE_COUNT = 256  # bounds the memory of a forecast
REFIT_MINUTES = 180  # interval between fits of a series' smoothing parameter


@dataclass(frozen=True, slots=True)
class ForecastInput:
    """A copy of a forecast's inputs, so that the network can run in another thread."""

    now: float
    groups: dict[str, tuple[list[str], slice]]  # per metric: node names and their row range
    rows: Ints
    windows: ContextWindows
    origin: Ints
    last: Floats
    seen: Times


class FleetForecaster:
    """Ingests samples, and forecasts the next 15 minutes of every series.

    Only `warm_up` is thread-safe. With `lazy`, a fallback serves until the caller runs `warm_up`, which takes seconds;
    otherwise the first forecast runs it.
    """

    def __init__(self, model: LoadModel | None = None, *, lazy: bool = False) -> None:
        self.history = SampleStore()
        self.harvested_load = HarvestedLoad(self.history)
        self.accuracy_tracker = AccuracyTracker(self.history)
        self.calibrations: dict[str, PeakCalibration] = {}
        self.model = model
        self._lazy = lazy
        self._smoother: ExponentialSmoother | None = None
        self._alphas = np.zeros(0, np.float32)
        self._refit_minute = np.zeros(0, np.int64)

    def warm_up(self) -> None:
        """Load the network and the smoother. May run concurrently with `observe` and `forecast`."""
        if (model := self.model) is None:
            from forecasting.load.model import Model

            model = Model.load()
        model.warm_up()
        self.model = self.model or model
        self._smoother = ExponentialSmoother()

    @property
    def nodes(self) -> list[str]:
        return list(self.history.nodes)

    def observe(
        self, metric: str, nodes: Sequence[str], times: Times, values: NDArray[Any], node_indexes: Ints | None = None
    ) -> None:
        """Add `values` of `metric` in any order. `times` are Unix seconds.

        `nodes` has the node of each value, unless `node_indexes` gives each value's index in `nodes`.
        """
        if metric == BASE_CPU:  # a derived metric, so external samples are rejected
            self.history.refused_samples += len(times)
            return
        self.history.add_samples(metric, nodes, times, values, node_indexes)
        if metric == "cpu" and self.harvested_load.shares:
            sample_nodes = nodes if node_indexes is None else [nodes[index] for index in node_indexes.tolist()]
            self.harvested_load.add_base_samples(sample_nodes, np.asarray(times), np.asarray(values))

    def set_harvested(self, node: str, time: float, share: float) -> None:
        """Record that scheduler-placed work uses `share` of the CPU of `node` from `time` on."""
        self.harvested_load.set_share(node, time, share)

    def forecast(self, now: float, nodes: Iterable[str] | None = None) -> ForecastBatch:
        """Return forecasts of the 15 minutes after `now` for `nodes` (default: all)."""
        if self._smoother is None and not self._lazy:
            self.warm_up()
        names, batches = self.nodes if nodes is None else list(nodes), []
        for start in range(0, len(names), BATCH_NODE_COUNT):
            inputs = self.prepare_input(now, names[start : start + BATCH_NODE_COUNT])
            batches.append(self.complete_forecast(inputs, self.model.predict(inputs.windows) if self.model else None))
        return merge_batches(float(now), batches)

    def prepare_input(self, now: float, nodes: Iterable[str]) -> ForecastInput:
        """Score elapsed forecasts, update the calibration, and return a copy of the context windows of `nodes`."""
        rows_by_metric = self.history.get_rows_by_metric(nodes)
        rows = np.array([row for by_node in rows_by_metric.values() for row in by_node.values()], np.int64)
        counts, groups, start = self.accuracy_tracker.score_due_forecasts(rows), {}, 0
        for metric, by_node in rows_by_metric.items():
            row_slice = slice(start, start := start + len(by_node))
            groups[metric] = list(by_node), row_slice
            calibration = self.calibrations.setdefault(metric, PeakCalibration())
            calibration.update_margin(float(now))
            calibration.record_outcomes(*counts[row_slice].sum(0).tolist())
        history = self.history
        history.new_bin_counts[rows] = 0
        newest = history.newest[rows], history.last[rows], history.seen[rows]
        return ForecastInput(float(now), groups, rows, history.build_windows(rows), *newest)

    def complete_forecast(self, inputs: ForecastInput, prediction: LoadPrediction | None) -> ForecastBatch:
        """Return the forecasts for `inputs`. `prediction` is the network's output, or None to use the fallback.

        No node of `inputs` may be removed between `prepare_input` and this call.
        """
        windows, rows = inputs.windows, inputs.rows
        known_steps = windows.end - windows.start
        levels = np.stack([self._compute_smoothed_levels(inputs), windows.last], 1)
        models = np.where((known_steps >= MIN_SMOOTHING_STEPS) & (self._smoother is not None), SES, LAST_VALUE)
        quantiles, _, peak = build_flat_forecast(windows, levels[np.arange(len(rows)), models - SES])
        uses_network = np.zeros(len(rows), np.bool_)
        if prediction is not None:
            uses_network = (known_steps >= MIN_HISTORY_STEPS) & np.isfinite(
                prediction.quantiles.sum((1, 2)) + prediction.peak
            )
            models[uses_network] = self.accuracy_tracker.select_models(rows[uses_network])
            quantiles[uses_network] = _recenter_quantiles(prediction.quantiles, levels, models)[uses_network]
            peak[uses_network] = self._calibrate_peaks(inputs, prediction)[uses_network]
        quantiles, peak = clip_to_range(windows, quantiles, peak)
        if prediction is not None:
            self._record_forecasts(inputs, uses_network, prediction.quantiles[..., 1], levels, quantiles, peak)
        return self._build_batch(inputs, quantiles, peak, models)

    def set_model(self, model: LoadModel) -> None:
        """Serve `model`, and reset the accuracy scores if it replaces a different version."""
        if self.model is not None and self.model.version != model.version:
            self.accuracy_tracker.clear_rows(slice(None))
        self.model = model

    def get_accuracy(self, nodes: Iterable[str] | None = None) -> dict[str, dict[str, Any]]:
        """Return accuracy statistics per metric with a decay constant of one day, for `nodes` (default: all)."""
        rows_by_metric = self.history.rows if nodes is None else self.history.get_rows_by_metric(nodes)
        return {
            metric: self.accuracy_tracker.build_report(np.array(list(rows.values())))
            for metric, rows in rows_by_metric.items()
        }

    def get_series(self, node: str) -> list[LoadSeries]:
        """Return a copy of each series of `node`, at its sampling step."""
        return [self.history.get_series(node, metric) for metric in self.history.nodes.get(node, {})]

    def get_last_sample_time(self, node: str) -> float:
        return float(max(self.history.seen[row] for row in self.history.nodes[node].values()))

    def remove_nodes(self, nodes: Iterable[str]) -> None:
        nodes = list(nodes)
        rows = self.history.remove_nodes(nodes)
        self.accuracy_tracker.clear_rows(rows)
        self._refit_minute[[row for row in rows if row < len(self._refit_minute)]] = 0
        for node in nodes:
            self.harvested_load.shares.pop(node, None)
        for metric in self.calibrations.keys() - self.history.rows.keys():
            del self.calibrations[metric]

    def dump_state(self, nodes: Iterable[str] | None = None, since: float = 0, until: float = 1e11) -> bytes:
        """Serialize the state of `nodes`, including samples in [`since`, `until`), for `load_state`."""
        names = self.nodes if nodes is None else list(nodes)
        return snapshot.dump_state(self.accuracy_tracker, self.harvested_load, self.calibrations, names, since, until)

    def load_state(self, state: bytes) -> list[str]:
        """Merge `state` from `dump_state`, and return its nodes. Load multiple states in chronological order."""
        return snapshot.load_state(self.accuracy_tracker, self.harvested_load, self.calibrations, state)

    def _compute_smoothed_levels(self, inputs: ForecastInput) -> Floats:
        windows, rows = inputs.windows, inputs.rows
        if self._smoother is None:
            return windows.last
        if len(self._alphas) < (size := len(self.history.newest)):
            self._alphas, self._refit_minute = grow_array(self._alphas, size, 1), grow_array(self._refit_minute, size)
        known_steps = windows.end - windows.start
        due = (known_steps >= MIN_SMOOTHING_STEPS) & (inputs.origin >= self._refit_minute[rows])
        if due.any():
            self._alphas[rows[due]] = self._smoother.fit_alphas(windows.select_rows(due))
            self._refit_minute[rows[due]] = inputs.origin[due] + np.minimum(known_steps[due] // 2, REFIT_MINUTES)
        return compute_smoothed_levels(windows, self._alphas[rows])

    def _calibrate_peaks(self, inputs: ForecastInput, prediction: LoadPrediction) -> Floats:
        peak = prediction.peak.copy()
        for metric, (_, row_slice) in inputs.groups.items():
            peak[row_slice] = self.calibrations[metric].calibrate_peak(
                prediction.median_peak[row_slice], peak[row_slice]
            )
        return peak

    def _record_forecasts(
        self, inputs: ForecastInput, uses_network: Flags, network: Floats, levels: Floats, served: Floats, peak: Floats
    ) -> None:
        windows = inputs.windows
        network = np.where(windows.fraction[:, None], network.clip(0, 1), network)
        unit = np.where(windows.fraction, np.float32(1), np.abs(peak))
        stride = (windows.step_seconds // 60).astype(np.int64)
        entries = PendingForecasts(inputs.origin, stride, ~is_constant(windows), network, levels, served, peak, unit)
        selected = PendingForecasts._make(column[uses_network] for column in entries)
        self.accuracy_tracker.record_forecasts(inputs.rows[uses_network], selected)

    def _build_batch(self, inputs: ForecastInput, quantiles: Floats, peak: Floats, models: Ints) -> ForecastBatch:
        """Resample `quantiles` to one-minute steps after `inputs.now`, repeating the last step where necessary."""
        step_seconds = inputs.windows.step_seconds
        lead_minutes = (
            max(inputs.now // 60, 0)
            + np.arange(1, HORIZON_STEPS + 1)
            - np.minimum(inputs.origin, inputs.now // 60)[:, None]
        )
        steps = (
            np.minimum(np.ceil(lead_minutes * 60 / step_seconds[:, None]), get_horizon_steps(step_seconds)[:, None]) - 1
        )
        paths = np.take_along_axis(quantiles, steps.astype(np.int64)[..., None], 1)
        columns: tuple[Any, ...] = (
            *(paths[..., level] for level in range(3)),
            peak,
            quantiles[:, 0, 1],
            quantiles[:, 0, 2],
            inputs.last,
            inputs.seen,
            step_seconds / self.history.count_samples_per_minute(inputs.rows),
            models,
            *self.accuracy_tracker.compute_flags(inputs.rows),
        )
        metrics = {
            metric: MetricForecast(nodes, *(column[row_slice] for column in columns))
            for metric, (nodes, row_slice) in inputs.groups.items()
        }
        return ForecastBatch(inputs.now, metrics)


def compile_fallback() -> None:
    """Compile the fallback's kernels, or load them from the cache.

    numba holds a global compiler lock, so after `warm_up` starts, the fallback would block on it.
    """
    fleet = FleetForecaster(lazy=True)
    fleet.observe("cpu", [""], np.zeros(1), np.zeros(1))
    fleet.load_state(fleet.dump_state())
    fleet.get_series("")
    compute_smoothed_levels(fleet.prepare_input(0, [""]).windows, np.ones(1, np.float32))


def _recenter_quantiles(quantiles: Floats, levels: Floats, models: Ints) -> Floats:
    """Return `quantiles` shifted to the baseline's level in rows where `models` selects a baseline."""
    level = levels[np.arange(len(models)), np.maximum(models - SES, 0)]
    shifted = quantiles - quantiles[..., 1:2] + level[:, None, None]
    return np.where((models == HYBRID)[:, None, None], quantiles, shifted)
