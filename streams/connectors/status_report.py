"""Builds the `/sources` report: connector statuses, dropped samples, and hosts that match no node."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import msgspec
from msgspec import Struct, structs
from prometheus_client import REGISTRY
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from policies.contract.values import MINUTE, format_time
from streams.connectors.dropped_samples import DROP_CAUSE_DESCRIPTIONS, DROPPED_SAMPLES, DropCause, DroppedSampleCounter
from streams.connectors.recognition import SourceActivity, describe_unrecognized
from streams.connectors.status import ConnectorStatus

STALE_AFTER_SECONDS = 5 * MINUTE
MAX_REPORTED_HOSTS = 10


class WorkerSourceStatus(Struct):
    """One worker's contribution to the `/sources` report."""

    connectors: list[ConnectorStatus]
    last_sample_times: dict[str, float] = msgspec.field(name="seen")
    """The Unix time of each host's newest sample."""
    nodes: list[str]
    dropped: dict[DropCause, int]
    dropped_by_host: dict[DropCause, dict[str, int]]
    missing_topics: list[str] = []
    topics: dict[str, SourceActivity] = {}


def build_worker_source_status(
    statuses: Iterable[ConnectorStatus],
    last_sample_times: dict[str, float],
    nodes: list[str],
    missing_topics: list[str],
    drop_counter: DroppedSampleCounter = DROPPED_SAMPLES,
) -> WorkerSourceStatus:
    by_host = {cause: dict(hosts) for cause, hosts in drop_counter.counts_by_host.items()}
    totals, activity = dict(drop_counter.totals), drop_counter.activity_by_topic
    return WorkerSourceStatus(list(statuses), last_sample_times, nodes, totals, by_host, missing_topics, activity)


def build_sources_report(workers: list[WorkerSourceStatus], now: float, limit: int) -> dict[str, Any]:
    last_sample_times = {host: time for worker in workers for host, time in worker.last_sample_times.items()}
    nodes = {node for worker in workers for node in worker.nodes}
    nodes_by_short_name = {_get_short_name(node): node for node in sorted(nodes)}
    unmatched = [
        {"host": host, "similar_node": nodes_by_short_name.get(_get_short_name(host))}
        for host in sorted(last_sample_times.keys() - nodes)
    ]
    stale = [
        {"host": host, "seen": format_time(time)}
        for host, time in sorted(last_sample_times.items())
        if now - time > STALE_AFTER_SECONDS
    ]
    host_lists: dict[str, list[Any]] = {
        "unmatched": unmatched,
        "stale": stale,
        "without_metrics": sorted(nodes - last_sample_times.keys()),
    }
    return {
        "connectors": [_format_status(status) for worker in workers for status in worker.connectors],
        "missing_topics": sorted({topic for worker in workers for topic in worker.missing_topics}),
        "unrecognized_topics": list(_list_unrecognized_topics(workers)),
        "counts": {"hosts": len(last_sample_times), "nodes": len(nodes)}
        | {name: len(entries) for name, entries in host_lists.items()},
        **{name: entries[:limit] for name, entries in host_lists.items()},
        "dropped": list(_summarize_drops(workers)),
    }


def _list_unrecognized_topics(workers: list[WorkerSourceStatus]) -> Iterator[dict[str, str]]:
    for topic in sorted({topic for worker in workers for topic in worker.topics}):
        if notice := describe_unrecognized([worker.topics.get(topic, {}) for worker in workers]):
            yield {"topic": topic, "notice": notice}


def _get_short_name(name: str) -> str:
    return name.casefold() if name[:1].isdigit() else name.casefold().partition(".")[0]


def _format_status(status: ConnectorStatus) -> Mapping[str, Any]:
    times = {
        name: time and format_time(time) for name, time in (("succeeded", status.succeeded), ("until", status.until))
    }
    return structs.asdict(status) | times


def _summarize_drops(workers: list[WorkerSourceStatus]) -> Iterator[dict[str, Any]]:
    for cause in DropCause:
        if total := sum(worker.dropped.get(cause, 0) for worker in workers):
            hosts = sum((Counter(worker.dropped_by_host.get(cause, {})) for worker in workers), Counter[str]())
            top_hosts = dict(hosts.most_common(MAX_REPORTED_HOSTS))
            yield {
                "cause": cause.value,
                "meaning": DROP_CAUSE_DESCRIPTIONS[cause],
                "samples": total,
                "hosts": top_hosts,
            }


class _DroppedSampleCollector(Collector):
    def collect(self) -> Iterator[CounterMetricFamily]:
        family = CounterMetricFamily(
            "lowtide_dropped_samples", "External metric samples that were dropped.", labels=["cause"]
        )
        for cause in DropCause:
            family.add_metric([cause.value], DROPPED_SAMPLES.totals[cause])
        yield family


REGISTRY.register(_DroppedSampleCollector())
