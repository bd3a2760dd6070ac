"""The accuracy report of one node."""

import msgspec
import numpy as np

from forecasting.load.dimensions import MIN_HISTORY_STEPS
from forecasting.load.fleet import FleetForecaster
from policies.contract.values import format_time
from streams.http.backend import UnknownSeriesError
from streams.http.shapes.nodes import AttributionSummary, MetricAccuracy, MetricHistory, NodeAccuracy
from streams.worker.forecast.models.model_process import ModelProcess

MAX_REPORTED_STEPS = 360


def build_node_accuracy(fleet: FleetForecaster, node: str, metric: str | None) -> NodeAccuracy:
    """Return the accuracy of each metric of `node`, with the recent history and forecast attribution of `metric`.

    `metric` defaults to `cpu`, or else to the node's first metric. Raises UnknownSeriesError if it has no samples.
    """
    metrics, reports = fleet.history.nodes.get(node, {}), fleet.get_accuracy([node])
    metric = metric or ("cpu" if "cpu" in metrics else next(iter(metrics), ""))
    if metric not in metrics:
        raise UnknownSeriesError("metric on this node" if reports else "node, or none with samples yet")
    series, sources = fleet.history.get_series(node, metric), []
    if isinstance(fleet.model, ModelProcess) and len(series.values) >= MIN_HISTORY_STEPS:
        for name, share, spans in fleet.model.compute_attribution(series):
            formatted_spans = [(format_time(start), format_time(end)) for start, end in spans]
            sources.append(AttributionSummary(name, round(share, 3), formatted_spans))
    recent_values = series.values[-MAX_REPORTED_STEPS:].astype(np.float64)
    values = [float(f"{value:.5g}") if np.isfinite(value) else None for value in recent_values]
    history = MetricHistory(format_time(series.end), series.step_seconds, values)
    return NodeAccuracy(msgspec.convert(reports, dict[str, MetricAccuracy]), node, series.metric, history, sources)
