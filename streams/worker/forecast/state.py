"""The forecast agent's in-memory state. Only the forecaster thread accesses it."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import orjson

from forecasting.load.batch import LoadSummaryRow
from forecasting.load.dimensions import Ints, LoadModel, LoadPrediction
from forecasting.load.fleet import (
    FleetForecaster,
    ForecastBatch,
    ForecastInput,
    build_forecast_documents,
    summarize_cpu_forecasts,
)
from policies.accounting.power_model import PowerReading
from policies.contract.values import HOUR, MINUTE
from streams.connectors.metrics import PARTIAL_COLUMN_PREFIX, SampleAssembler
from streams.formats.sample_records import FloatArray, SampleRecord, unpack_samples
from streams.worker import metrics
from streams.worker.forecast.metrics import dropped
from streams.worker.forecast.schedule import ForecastSchedule

MAX_CLOCK_SKEW_SECONDS = HOUR  # a sample further in the future would mask the node's valid samples
SERIES_PER_BATCH = 256  # limits each hold of the GIL to a few milliseconds


class ForecastOutput(NamedTuple):
    documents: dict[str, bytes]
    summaries: list[LoadSummaryRow]
    power_readings: list[PowerReading]


class ForecastState:
    def __init__(self, get_shard: Callable[[str], int]) -> None:
        self.fleet = FleetForecaster(lazy=True)
        self.schedule = ForecastSchedule()
        self.unsaved_hours: defaultdict[int, set[int]] = defaultdict(set)  # by shard
        self._get_shard = get_shard
        self._assembler = SampleAssembler()

    def add_records(self, shard: int, records: Sequence[bytes | None], now: float) -> None:
        """Ingest `records` of the samples topic. An error is raised only after the other records are ingested."""
        last_error = None
        for record in records:
            try:
                self._add_samples(shard, unpack_samples(record), now)
            except Exception as error:
                last_error = error
        if last_error:
            raise last_error

    def _add_samples(self, shard: int, samples: SampleRecord, now: float) -> None:
        for node, timestamp, share in samples.harvested:
            self.fleet.set_harvested(node, timestamp, share)
        for block in samples.blocks:
            self.unsaved_hours[shard].update(_get_sample_hours(np.frombuffer(block.times, "<f8"), now))
            for metric, node_indexes, times, values in block.iterate_indexed_columns():
                if metric.startswith(PARTIAL_COLUMN_PREFIX):
                    nodes = block.get_nodes(node_indexes)
                    self._assembler.add_readings(metric, nodes, times.tolist(), values.tolist(), time.time())
                else:
                    self._add_metric_samples(metric, block.nodes, node_indexes, times, values, now)
            metrics.samples.inc(block.row_count)

    def restore_history(self, data: bytes) -> None:
        for node in self.fleet.load_state(data):
            self.schedule.record_samples([node], self.fleet.get_last_sample_time(node))

    def get_shard_nodes(self, shards: Collection[int]) -> list[str]:
        return [node for node in self.fleet.history.nodes if self._get_shard(node) in shards]

    def get_due_batches(self, now: float, shards: Collection[int], is_catching_up: bool = False) -> list[list[str]]:
        """Return the nodes of `shards` that need a forecast at `now`, grouped by SERIES_PER_BATCH series.

        If `is_catching_up`, new samples bring no forecast forward, since newer ones are waiting in Kafka.
        """
        for metric, (nodes, times, values) in self._assembler.flush_samples(time.time()).items():
            self._add_metric_samples(metric, nodes, np.arange(len(nodes)), np.asarray(times), np.asarray(values), now)
        history = self.fleet.history
        self.schedule.record_samples(history.find_updated_nodes(urgent_only=False), now)
        due_nodes = self.schedule.get_due_nodes(
            now, () if is_catching_up else history.find_updated_nodes(urgent_only=True)
        )
        return self.group_nodes([node for node in due_nodes if self._get_shard(node) in shards], SERIES_PER_BATCH)

    def group_nodes(self, nodes: Sequence[str], series_count: int) -> list[list[str]]:
        """Split `nodes`, in order, into groups that each end once they contain at least `series_count` series."""
        groups: list[list[str]] = []
        remaining_count = 0
        for node in nodes:
            if remaining_count <= 0:
                groups.append([])
                remaining_count = series_count
            groups[-1].append(node)
            remaining_count -= len(self.fleet.history.nodes[node])
        return groups

    def complete_forecasts(self, draft: ForecastInput, prediction: LoadPrediction | None) -> ForecastOutput:
        batch = self.fleet.complete_forecast(draft, prediction)
        forecasts = list(build_forecast_documents(batch))
        for model, count in Counter(document["model"] for document in forecasts).items():
            metrics.forecasts.labels(model).inc(count)
        encoded = {
            forecast["node"]: orjson.dumps(forecast, option=orjson.OPT_SERIALIZE_NUMPY) for forecast in forecasts
        }
        return ForecastOutput(encoded, summarize_cpu_forecasts(batch), _get_power_readings(batch))

    def set_model(self, model: LoadModel) -> None:
        self.fleet.set_model(model)
        self.schedule.invalidate_forecasts(self.fleet.nodes)

    def invalidate_shard_forecasts(self, shard: int) -> None:
        """Mark the nodes of `shard` as needing a forecast, since the table drops a revoked shard's forecasts."""
        self.schedule.invalidate_forecasts(self.get_shard_nodes([shard]))

    def get_accuracy(self, shards: Collection[int]) -> dict[str, dict[str, Any]]:
        return self.fleet.get_accuracy(self.get_shard_nodes(shards))

    def remove_inactive_nodes(self, cutoff_time: float, shards: Collection[int]) -> list[str]:
        idle_nodes = set(self.schedule.get_inactive_nodes(cutoff_time)) - self.fleet.history.find_updated_nodes(
            urgent_only=False
        )
        inactive_nodes = [node for node in idle_nodes if self._get_shard(node) in shards]
        self.remove_nodes(inactive_nodes)
        return inactive_nodes

    def remove_nodes(self, nodes: Sequence[str]) -> None:
        self.fleet.remove_nodes(nodes)
        for node in nodes:
            self.schedule.nodes.pop(node, None)

    def _add_metric_samples(
        self, metric: str, nodes: Sequence[str], node_indexes: Ints, times: FloatArray, values: FloatArray, now: float
    ) -> None:
        if times.max(initial=0) > now + MAX_CLOCK_SKEW_SECONDS:
            rows = np.flatnonzero(times <= now + MAX_CLOCK_SKEW_SECONDS)
            dropped.labels("future").inc(len(times) - len(rows))
            node_indexes, times, values = node_indexes[rows], times[rows], values[rows]
        previous_count = self.fleet.history.refused_samples
        self.fleet.observe(metric, nodes, times, values, node_indexes)
        if rejected_count := self.fleet.history.refused_samples - previous_count:
            dropped.labels("limit").inc(rejected_count)


def _get_sample_hours(times: FloatArray, now: float) -> list[int]:
    first, last = times.min(initial=np.inf), times.max(initial=0)
    if first // HOUR == last // HOUR and last <= now:
        return [int(last // HOUR)]
    hours: list[int] = np.unique(times[times <= now + MAX_CLOCK_SKEW_SECONDS] // HOUR).astype(np.int64).tolist()
    return hours


def _get_power_readings(batch: ForecastBatch) -> list[PowerReading]:
    """Return a reading for each node in `batch` with a `watts` or `gpu` sample in the minute before `batch.issued`."""

    def get_recent_values(metric: str) -> dict[str, float]:
        if (metric_batch := batch.metrics.get(metric)) is None:
            return {}
        rows = np.flatnonzero(batch.issued - metric_batch.seen < MINUTE).tolist()
        return {metric_batch.nodes[row]: float(metric_batch.last[row]) for row in rows}

    watts, gpu = get_recent_values("watts"), get_recent_values("gpu")
    cpu = get_recent_values("cpu") if watts else {}
    return [PowerReading(node, cpu.get(node), watts.get(node), gpu.get(node)) for node in watts | gpu]
