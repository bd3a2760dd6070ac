"""Builds records in the formats of Telegraf, the OpenTelemetry Collector and prometheus-kafka-adapter."""

from collections.abc import Mapping, Sequence
from typing import Any

import orjson
from google.protobuf.json_format import ParseDict
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest

from policies.contract.values import format_time


def build_adapter_record(name: str, instance: str, time: float, value: object, **labels: str) -> bytes:
    labels = {"__name__": name, "instance": instance, "job": "node"} | labels
    return orjson.dumps({"labels": labels, "name": name, "timestamp": format_time(int(time)), "value": str(value)})


def build_idle_record(instance: str, time: float, core: int, value: float) -> bytes:
    return build_adapter_record("node_cpu_seconds_total", instance, time, value, cpu=str(core), mode="idle")


def _build_attributes(pairs: Mapping[str, str]) -> list[dict[str, Any]]:
    return [{"key": key, "value": {"stringValue": value}} for key, value in pairs.items()]


def build_otlp_sum(
    name: str, time: float, points: Sequence[tuple[Mapping[str, str], float]], delta: bool = False
) -> Any:
    times = {"startTimeUnixNano": f"{time - 10:.0f}000000000", "timeUnixNano": f"{time:.0f}000000000"}
    data = [
        times
        | {"attributes": _build_attributes(labels)}
        | ({"asInt": str(value)} if type(value) is int else {"asDouble": value})
        for labels, value in points
    ]
    return {"name": name, "sum": {"dataPoints": data, "aggregationTemporality": 1 if delta else 2}}


def build_state_metric(name: str, time: float, delta: bool = False, **states: float) -> Any:
    return build_otlp_sum(name, time, [({"state": state}, value) for state, value in states.items()], delta)


def build_otlp_record(hosts: Mapping[str, Sequence[Any]], protobuf: bool = False, version: str = "") -> bytes:
    """Return an OTLP record with the metrics of `hosts`. An empty host name omits `host.name`."""
    resources = [
        {
            "resource": {"attributes": _build_attributes({"host.name": host} if host else {})},
            "scopeMetrics": [{"scope": {"version": version}, "metrics": metrics}],
        }
        for host, metrics in hosts.items()
    ]
    request = {"resourceMetrics": resources}
    return ParseDict(request, ExportMetricsServiceRequest()).SerializeToString() if protobuf else orjson.dumps(request)
