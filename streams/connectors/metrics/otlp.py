"""The OpenTelemetry Collector's `hostmetrics`, and the dcgm-exporter series that its `prometheus` receiver scrapes.

The types below give OTLP's JSON the attribute names and defaults of its protobuf classes, so one reader serves both.
"""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any

from msgspec import Meta, Struct

from policies.errors import InvalidEventError
from streams.connectors.dropped_samples import DropCause
from streams.connectors.hosts import HostResolver
from streams.connectors.metrics.dcgm import DCGM_SERIES
from streams.connectors.metrics.exporters import find_column, find_gpu_node
from streams.connectors.metrics.memory_totals import MemoryTotalEstimator
from streams.connectors.metrics.readings import ReadingBuffer, divide_or_nan, get_partial_column, is_virtual_interface

DELTA_TEMPORALITY = (1, "AGGREGATION_TEMPORALITY_DELTA")
NO_RECORDED_VALUE = 1
MISSING_HOST_HINT = "add the Collector's `resourcedetection` processor, which sets `host.name`, or "
MEMORY_LIMIT = "system.memory.limit"
MEMORY_AVAILABLE = ("system.memory.linux.available", "system.linux.memory.available")

_CPU_IDLE, _CPU_TOTAL = get_partial_column("cpu_time", "idle"), get_partial_column("cpu_time", "total")
_DIRECTIONS = {"receive": "net_in", "transmit": "net_out"}

Int64 = Annotated[float, Meta(ge=-2e19, le=2e19)]  # 64-bit integers come as strings


class _OtlpMessage(Struct, frozen=True, rename="camel", gc=False):
    pass


class _OtlpValue(_OtlpMessage, frozen=True):
    string_value: str = ""


class _OtlpAttribute(_OtlpMessage, frozen=True):
    key: str = ""
    value: _OtlpValue = _OtlpValue()


class _OtlpDataPoint(_OtlpMessage, frozen=True):
    attributes: tuple[_OtlpAttribute, ...] = ()
    start_time_unix_nano: Int64 = 0
    time_unix_nano: Int64 = 0
    as_double: float = 0
    as_int: Int64 = 0
    flags: int = 0


class _OtlpDataPoints(_OtlpMessage, frozen=True):
    data_points: tuple[_OtlpDataPoint, ...] = ()
    aggregation_temporality: int | str = 0


class _OtlpMetric(_OtlpMessage, frozen=True):
    name: str = ""
    sum: _OtlpDataPoints = _OtlpDataPoints()
    gauge: _OtlpDataPoints = _OtlpDataPoints()


class _OtlpScope(_OtlpMessage, frozen=True):
    version: str = ""


class _OtlpScopeMetrics(_OtlpMessage, frozen=True):
    scope: _OtlpScope = _OtlpScope()
    metrics: tuple[_OtlpMetric, ...] = ()


class _OtlpResource(_OtlpMessage, frozen=True):
    attributes: tuple[_OtlpAttribute, ...] = ()


class ResourceMetrics(_OtlpMessage, frozen=True):
    resource: _OtlpResource = _OtlpResource()
    scope_metrics: tuple[_OtlpScopeMetrics, ...] = ()


def read_resources(
    resources: Iterable[Any], hosts: HostResolver, total_estimator: MemoryTotalEstimator, readings: ReadingBuffer
) -> None:
    """Add the metrics of `resources` to `readings`, then raise InvalidEventError if any had no host name."""
    last_error = None
    for resource in resources:
        metrics: dict[str, list[Any]] = {}
        collector_version = ""
        for scope in resource.scope_metrics:
            for metric in scope.metrics:
                if (name := metric.name) in _USED_NAMES:
                    metrics.setdefault(name, []).append(metric)
                    if name == "system.memory.usage":
                        collector_version = scope.scope.version
                else:
                    readings.series_names.add(name)
        try:
            for name in metrics.keys() & DCGM_SERIES.keys():
                _read_dcgm(name, metrics.pop(name), _get_attributes(resource.resource), hosts, readings)
            if not metrics:
                continue
            node = hosts.resolve_labels(_get_attributes(resource.resource), MISSING_HOST_HINT)
        except InvalidEventError as error:
            last_error = error
            continue
        readings.series_names.update(metrics)
        if "system.cpu.utilization" in metrics:
            metrics.pop("system.cpu.time", None)
        if "system.memory.utilization" not in metrics and "system.memory.usage" in metrics:
            _read_memory_usage(metrics, collector_version, total_estimator, node, readings)
        for name, named_metrics in metrics.items():
            if read := _READERS.get(name):
                for metric in named_metrics:
                    read(metric, node, readings)
    if last_error:
        raise last_error


def _get_attributes(message: Any) -> dict[str, str]:
    return {attribute.key: attribute.value.string_value for attribute in message.attributes}


def _iterate_points(metric: Any) -> Iterator[Any]:
    return (
        point for point in metric.sum.data_points or metric.gauge.data_points if not point.flags & NO_RECORDED_VALUE
    )


def _sum_by_state(metric: Any, alternative_key: str) -> dict[float, dict[str, float]]:
    """Return the values of `metric` summed over cores, by time and by the attribute `state` or `alternative_key`."""
    states_by_time: dict[float, dict[str, float]] = {}
    for point in _iterate_points(metric):
        for attribute in point.attributes:
            if (key := attribute.key) == "state" or key == alternative_key:
                states, state = states_by_time.setdefault(point.time_unix_nano / 1e9, {}), attribute.value.string_value
                states[state] = states.get(state, 0.0) + (point.as_double or point.as_int)
                break
    return states_by_time


def _read_cpu_time(metric: Any, node: str, readings: ReadingBuffer) -> None:
    is_delta = metric.sum.aggregation_temporality in DELTA_TEMPORALITY
    for time, states in _sum_by_state(metric, "cpu.mode").items():
        if "idle" not in states or len(states) == 1:
            continue
        if is_delta:
            readings.add_fraction("cpu", node, time, 1 - divide_or_nan(states["idle"], sum(states.values())))
        else:
            readings.add_reading(_CPU_IDLE, node, time, states["idle"])
            readings.add_reading(_CPU_TOTAL, node, time, sum(states.values()))


def _read_cpu_utilization(metric: Any, node: str, readings: ReadingBuffer) -> None:
    idle: dict[float, list[float]] = {}
    for point in _iterate_points(metric):
        for attribute in point.attributes:
            if attribute.value.string_value == "idle":
                idle.setdefault(point.time_unix_nano / 1e9, []).append(point.as_double or point.as_int)
    for time, cores in idle.items():
        readings.add_fraction("cpu", node, time, 1 - sum(cores) / len(cores))


def _read_memory_utilization(metric: Any, node: str, readings: ReadingBuffer) -> None:
    for time, states in _sum_by_state(metric, "system.memory.state").items():
        if "used" in states:
            readings.add_fraction("memory", node, time, states["used"])


def _read_memory_usage(
    metrics: dict[str, list[Any]],
    collector_version: str,
    total_estimator: MemoryTotalEstimator,
    node: str,
    readings: ReadingBuffer,
) -> None:
    limit = max(_get_values_by_time(metrics, MEMORY_LIMIT).values(), default=0) if MEMORY_LIMIT in metrics else None
    available_by_time = (
        {} if metrics.keys().isdisjoint(MEMORY_AVAILABLE) else _get_values_by_time(metrics, *MEMORY_AVAILABLE)
    )
    for metric in metrics["system.memory.usage"]:
        for time, states in _sum_by_state(metric, "system.memory.state").items():
            if (used := states.get("used")) is None:
                continue
            available = available_by_time.get(time)
            if limit:
                readings.add_fraction("memory", node, time, (used if available is None else limit - available) / limit)
            elif available is not None:
                readings.add_fraction("memory", node, time, divide_or_nan(used, used + available))
            elif (total := total_estimator.infer_total(node, states, collector_version)) is not None:
                readings.add_fraction("memory", node, time, divide_or_nan(used, total))
            else:
                readings.drop_reading("memory", node, DropCause.NO_MEMORY_TOTAL)


def _read_dcgm(
    name: str, metrics: list[Any], resource_labels: dict[str, str], hosts: HostResolver, readings: ReadingBuffer
) -> None:
    readings.series_names.add(name)
    for point in (point for metric in metrics for point in _iterate_points(metric)):
        labels = resource_labels | _get_attributes(point)
        if mapping := find_column(name, labels):
            column, scale, maximum = mapping
            value = (point.as_double or point.as_int) * scale
            readings.add_reading(column, find_gpu_node(labels, hosts), point.time_unix_nano / 1e9, value, maximum)


def _get_values_by_time(metrics: dict[str, list[Any]], *names: str) -> dict[float, float]:
    points = (point for name in names for metric in metrics.get(name, ()) for point in _iterate_points(metric))
    return {point.time_unix_nano / 1e9: point.as_double or point.as_int for point in points}


def _read_network(metric: Any, node: str, readings: ReadingBuffer) -> None:
    for point in _iterate_points(metric):
        labels = _get_attributes(point)
        device = labels.get("device") or labels.get("network.interface.name", "")
        rule = _DIRECTIONS.get(labels.get("direction") or labels.get("network.io.direction", ""))
        if rule and not is_virtual_interface(device):
            _add_counter(metric, point, rule, device, node, readings)


def _read_disk(metric: Any, node: str, readings: ReadingBuffer) -> None:
    for point in _iterate_points(metric):
        labels = _get_attributes(point)
        device = labels.get("device") or labels.get("system.device", "")
        _add_counter(metric, point, "disk_busy", device, node, readings)


def _add_counter(metric: Any, point: Any, rule: str, device: str, node: str, readings: ReadingBuffer) -> None:
    value, time = point.as_double or point.as_int, point.time_unix_nano / 1e9
    if metric.sum.aggregation_temporality not in DELTA_TEMPORALITY:
        readings.add_reading(get_partial_column(rule, device), node, time, value)
    elif start := point.start_time_unix_nano:
        rate = divide_or_nan(value, time - start / 1e9)
        readings.add_reading(get_partial_column(f"{rule}_rate", device), node, time, rate)


_READERS = {
    "system.cpu.time": _read_cpu_time,
    "system.cpu.utilization": _read_cpu_utilization,
    "system.memory.utilization": _read_memory_utilization,
    "system.network.io": _read_network,
    "system.disk.io_time": _read_disk,
}
_USED_NAMES = frozenset({*_READERS, "system.memory.usage", MEMORY_LIMIT, *MEMORY_AVAILABLE, *DCGM_SERIES})
