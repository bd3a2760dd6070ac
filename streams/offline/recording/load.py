"""Records load samples with the jobs' CPU subtracted, because a replay adds the load of its own jobs."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable
from itertools import accumulate
from typing import Any

from policies.contract.events import Metric
from policies.contract.parse import parse_event
from streams.connectors.metrics import PARTIAL_COLUMN_PREFIX, MetricDecoder, SampleAssembler
from streams.offline.recording.topic_reader import TopicHistory
from streams.worker.intake.events import build_wrong_topic_error
from streams.worker.intake.records import RecordRouter


class JobCpuTimeline:
    """Each node's CPU share used by job attempts over time: the reported usage, or else the request."""

    def __init__(self, history: TopicHistory) -> None:
        changes: defaultdict[str, list[tuple[float, float]]] = defaultdict(list)
        for key, (spec, _) in history.submits.items():
            for start, end, attempt in history.outcomes[key].list_run_intervals(spec, history.until):
                cores = spec.cpu if attempt.cpu_used is None else attempt.cpu_used
                for name in attempt.nodes:
                    if (node := history.nodes.latest.get((spec.pool, name))) and node.cpu:
                        share = cores * spec.replicas / len(attempt.nodes) / node.cpu
                        changes[name] += [(start, share), (end, -share)]
        self._steps = {
            name: (
                [time for time, _ in sorted(node_changes)],
                [0.0, *accumulate(share for _, share in sorted(node_changes))],
            )
            for name, node_changes in changes.items()
        }

    def get_share(self, node: str, time: float) -> float:
        times, shares = self._steps.get(node, ((), (0.0,)))
        return shares[bisect_left(times, time)]


async def record_load(history: TopicHistory, write: Callable[[dict[str, Any]], None]) -> None:
    """Call `write` for each load sample in `history` as it is read, because the samples may not fit in memory."""
    jobs, nodes = JobCpuTimeline(history), {name for _, name in history.nodes.latest}

    def write_sample(node: str, time: float, values: dict[str, float]) -> None:
        if node in nodes and history.since <= time <= history.until:
            if "cpu" in values and (job_share := jobs.get_share(node, time)) > 1e-9:
                # The power model is fitted on watts against total CPU load, which the file no longer has.
                values = {name: value for name, value in values.items() if name != "watts"}
                values["cpu"] = round(max(values["cpu"] - job_share, 0.0), 6)
            write({"type": "metric", "time": time, "node": node, **values})

    def handle_event(data: Any, time: float) -> None:
        event = parse_event(data, time, "metric")
        if not isinstance(event, Metric):
            raise build_wrong_topic_error(history.context, event)
        write_sample(event.node, event.time, event.values)

    await history.replay_topics(
        history.build_reader(RecordRouter, handle_event), history.context.topics.metrics, since=history.since
    )
    for topic in history.context.settings.connectors.metric_topics:
        await _read_external_metrics(history, topic, write_sample)


async def _read_external_metrics(
    history: TopicHistory, topic: str, write_sample: Callable[[str, float, dict[str, float]], None]
) -> None:
    """Read Telegraf, OTLP and Prometheus records of `topic`. Counters and per-core values are joined at the end."""
    decoder, joiner = MetricDecoder(history.context.settings.connectors), SampleAssembler()
    partial_samples: defaultdict[int, list[tuple[str, str, float, float]]] = defaultdict(list)  # by second

    def route_samples(metric: str, columns: Any) -> None:
        for node, time, value in zip(*columns, strict=True):
            if metric.startswith(PARTIAL_COLUMN_PREFIX):
                partial_samples[int(time)].append((metric, node, time, value))
            else:
                write_sample(node, time, {metric: value})

    async for records in history.read_records(topic, history.since):
        decoded = decoder.decode_records(records, history.until)
        history.invalid_count += len(decoded.rejected)
        for metric, columns in decoded.columns.items():
            route_samples(metric, columns)
    for second in (*sorted(partial_samples), int(history.until) + 3600):
        for metric, columns in joiner.flush_samples(second).items():
            route_samples(metric, columns)
        for metric, node, time, value in partial_samples.pop(second, ()):
            joiner.add_readings(metric, [node], [time], [value], second)
