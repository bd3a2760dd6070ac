"""Adapts the production load forecaster to the simulator's interface."""

from collections.abc import Sequence

import numpy as np

from forecasting.load.batch import summarize_cpu_forecasts
from forecasting.load.fleet import FleetForecaster
from policies.contract.events import Metric
from policies.placement.load_forecast_summary import LoadForecastSummary
from streams.formats.audit.hash_chain import NO_MODEL


class SimulatedLoadForecaster:
    """Forecasts each node at most once per minute, as the worker does."""

    def __init__(self) -> None:
        self._forecaster = FleetForecaster()
        self._sampled: dict[str, None] = {}
        self._minutes: dict[str, float] = {}

    @property
    def version(self) -> str:
        return model.version if (model := self._forecaster.model) else NO_MODEL

    def observe_samples(self, samples: Sequence[Metric]) -> None:
        nodes = [sample.node for sample in samples]
        times, values = np.array([(sample.time, sample.values["cpu"]) for sample in samples]).T
        self._forecaster.observe("cpu", nodes, np.ascontiguousarray(times), np.ascontiguousarray(values))
        self._sampled |= dict.fromkeys(nodes)

    def set_harvested(self, node: str, time: float, share: float) -> None:
        self._forecaster.set_harvested(node, time, share)

    def pop_load_summaries(self, now: float) -> list[LoadForecastSummary]:
        minute = now // 60
        due = [node for node in self._sampled if self._minutes.get(node) != minute]
        for node in due:
            self._minutes[node] = minute
            del self._sampled[node]
        return (
            [LoadForecastSummary(*outlook) for outlook in summarize_cpu_forecasts(self._forecaster.forecast(now, due))]
            if due
            else []
        )
