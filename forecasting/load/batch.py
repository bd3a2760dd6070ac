"""A batch of fleet forecasts, and its conversion to scheduler summaries and public documents."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from datetime import UTC, datetime
from typing import Any

import numpy as np

from forecasting.load.dimensions import BASE_CPU, HORIZON_SECONDS, MODEL_NAMES, Flags, Floats, Ints, Times

LoadSummaryRow = tuple[str, float, float, float, float, float, float, str]
"""node, issued, seen, last, next_p50, next_p90, peak, model"""

ENVELOPE_KEYS = frozenset({"node", "issued", "model", "step_seconds"})


@dataclass(frozen=True, slots=True)
class MetricForecast:
    """Forecasts of one metric, with one row per node. Quantile arrays are [node, minute of the horizon]."""

    nodes: list[str]
    p10: Floats
    p50: Floats
    p90: Floats
    peak: Floats
    next_p50: Floats  # at the series' next sample
    next_p90: Floats
    last: Floats  # the newest sample
    seen: Times  # timestamp of `last`
    step_seconds: Times
    model_index: Ints
    drifting: Flags
    anomalous: Flags

    @property
    def models(self) -> list[str]:
        return [MODEL_NAMES[index] for index in self.model_index.tolist()]


@dataclass(frozen=True, slots=True)
class ForecastBatch:
    issued: float
    metrics: dict[str, MetricForecast]


def merge_batches(issued: float, batches: list[ForecastBatch]) -> ForecastBatch:
    """Return the concatenation of `batches`, which cover disjoint nodes."""
    if len(batches) == 1:
        return batches[0]
    metrics = {}
    for metric in dict.fromkeys(metric for batch in batches for metric in batch.metrics):
        parts = [batch.metrics[metric] for batch in batches if metric in batch.metrics]
        columns = (
            np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(MetricForecast)[1:]
        )
        metrics[metric] = MetricForecast([node for part in parts for node in part.nodes], *columns)
    return ForecastBatch(issued, metrics)


def summarize_cpu_forecasts(batch: ForecastBatch) -> list[LoadSummaryRow]:
    """Return one summary per node in `batch`, of `cpu_base` if the node has it and otherwise of `cpu`."""
    by_node: dict[str, LoadSummaryRow] = {}
    for metric in ("cpu", BASE_CPU):
        if (forecast := batch.metrics.get(metric)) is not None:
            columns = (forecast.seen, forecast.last, forecast.next_p50, forecast.next_p90, forecast.peak)
            rows = zip(forecast.nodes, *(column.tolist() for column in columns), forecast.models, strict=True)
            for node, seen, last, p50, p90, peak, model in rows:
                by_node[node] = (node, batch.issued, seen, last, p50, p90, peak, model)
    return list(by_node.values())


def build_forecast_documents(batch: ForecastBatch) -> Iterator[dict[str, Any]]:
    """Return the public forecast document of each node in `batch`. Quantiles remain numpy arrays.

    The top-level `model` is that of `cpu`, or of the first metric if the node has no `cpu`.
    """
    issued = datetime.fromtimestamp(batch.issued, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    by_node: dict[str, dict[str, Any]] = {}
    for metric in sorted(batch.metrics.keys() - ENVELOPE_KEYS, key=lambda name: (name != "cpu", name)):
        forecast = batch.metrics[metric]
        rounded = _round_forecast(forecast)
        paths, peaks = np.split(rounded[:, :-1], 3, axis=1), rounded[:, -1].tolist()
        for node, p10, p50, p90, peak, model in zip(forecast.nodes, *paths, peaks, forecast.models, strict=True):
            if node not in by_node:
                by_node[node] = {"node": node, "issued": issued, "model": model, "step_seconds": 60}
            by_node[node][metric] = {"p10": p10, "p50": p50, "p90": p90, "peak": peak, "model": model}
        stale = batch.issued - forecast.seen > HORIZON_SECONDS + forecast.step_seconds
        for flag, mask in (("drifting", forecast.drifting), ("anomalous", forecast.anomalous), ("stale", stale)):
            for row in np.flatnonzero(mask).tolist():
                by_node[forecast.nodes[row]][metric].setdefault("flags", []).append(flag)
    return iter(by_node.values())


def _round_forecast(forecast: MetricForecast) -> Times:
    """Return p10, p50, p90 and peak as one row per node, rounded to 4 decimals unless the row is below 1e-3."""
    values = np.concatenate([forecast.p10, forecast.p50, forecast.p90, forecast.peak[:, None]], 1, dtype=np.float64)
    is_small = np.abs(values).max(1, keepdims=True) < 1e-3
    return np.ascontiguousarray(np.where(is_small, values, values.round(4)))
