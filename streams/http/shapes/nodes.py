"""Response types of nodes and of their load forecasts."""

from msgspec import Struct

from policies.queries.read_models.common import PageCursor, Timestamp
from policies.queries.read_models.nodes import *  # noqa: F403


class QuantileForecast(Struct):
    """Quantiles for each of the next 15 minutes. `peak` is calibrated to be exceeded in 1% of forecasts."""

    p10: list[float]
    p50: list[float]
    p90: list[float]
    peak: float
    model: str
    flags: list[str] = []


class Forecast(Struct):
    """In JSON, each entry of `metrics`, such as `cpu`, is a top-level field."""

    node: str
    issued: Timestamp
    model: str
    step_seconds: float
    metrics: dict[str, QuantileForecast]


class ForecastPage(Struct):
    forecasts: list[Forecast]
    next: PageCursor


class MetricAccuracy(Struct):
    """Accuracy over about a day. `mae` is the mean absolute error of each model and of the served forecast."""

    series: int
    windows: float
    mae: dict[str, float | None]
    in_band: float | None
    above_peak: float | None
    served_by_baseline: int
    drifting: int
    anomalous: int


class AccuracyReport(Struct):
    metrics: dict[str, MetricAccuracy]


class MetricHistory(Struct):
    end: Timestamp
    step_seconds: float
    values: list[float | None]


class AttributionSummary(Struct):
    """A component of the history, and its weight in the network's median forecast."""

    name: str
    share: float
    spans: list[tuple[Timestamp, Timestamp]]


class NodeAccuracy(AccuracyReport):
    node: str
    metric: str
    history: MetricHistory
    leaned_on: list[AttributionSummary]
