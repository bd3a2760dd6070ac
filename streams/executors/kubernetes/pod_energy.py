"""Measures the GPU energy of placed pods from dcgm-exporter's per-pod series in Prometheus.

A pod's energy is its mean draw times its runtime, so reporting its end never waits for Prometheus. After a restart,
the history of the running pods is read again.
"""

import asyncio
import math
import time
from dataclasses import dataclass, field
from typing import Any, NoReturn

from msgspec import structs

from policies.contract.events import AttemptEndEvent, JobProgress
from policies.contract.values import HOUR, MINUTE
from policies.state.energy_records import WATT_SECONDS_PER_KWH
from streams.connectors.history.pod_series import PodGpuSource, PodKey
from streams.connectors.http_client import ServiceError
from streams.executors.executor_client import ExecutorEvent
from streams.executors.kubernetes.cluster import ClusterCache
from streams.runtime.error_logs import log_failure

POLL_INTERVAL_SECONDS = MINUTE
STEP_SECONDS = 30  # dcgm-exporter's default interval
MAX_STEPS = 240  # per query; a longer range gets longer steps
REPORT_INTERVAL_SECONDS = 5 * MINUTE
MIN_COVERAGE = 0.5  # of a pod's runtime
RETENTION_SECONDS = HOUR  # of an ended pod, whose gang may still be stopping

AttemptKey = tuple[str, int]  # job and attempt


@dataclass
class WeightedMean:
    total: float = 0.0
    seconds: float = 0.0

    def add_points(self, points: dict[float, float], start: float, end: float, step_seconds: float) -> None:
        """Add the `points` that lie after `start` and not after `end`."""
        values = [value for point_time, value in points.items() if start < point_time <= end]
        self.total += sum(values) * step_seconds
        self.seconds += len(values) * step_seconds

    def get_mean(self, runtime_seconds: float) -> float | None:
        """Return the mean, or None if the points cover too little of `runtime_seconds`."""
        return self.total / self.seconds if self.seconds > MIN_COVERAGE * runtime_seconds else None


@dataclass
class PodUsage:
    pod: PodKey
    replica_count: int
    start_time: float
    end_time: float = math.inf
    read_until: float = 0.0
    next_report_time: float = 0.0
    watts: WeightedMean = field(default_factory=WeightedMean)
    utilization: WeightedMean = field(default_factory=WeightedMean)


class PodEnergyMeter:
    def __init__(self, cluster: ClusterCache, source: PodGpuSource) -> None:
        self._cluster, self._source = cluster, source
        self._usage: dict[AttemptKey, dict[int, PodUsage]] = {}  # by replica
        self._progress_events: list[JobProgress] = []

    async def poll_forever(self) -> NoReturn:
        async with self._source.client:
            while True:
                try:
                    await self.read_series(time.time())
                except ServiceError as error:
                    log_failure("The energy of pods cannot be read, so it is modelled.", error)
                await asyncio.sleep(POLL_INTERVAL_SECONDS)

    async def read_series(self, now: float) -> None:
        """Read the series of the running pods up to `now`, and queue the `job.progress` events that are due."""
        running = self._track_pods(now)
        if not running:
            return
        start = min(max(usage.start_time, usage.read_until) for _, _, usage in running)
        step_seconds = max(STEP_SECONDS, math.ceil((now - start) / MAX_STEPS))
        if (step_count := int((now - start) // step_seconds)) < 1:
            return
        end = start + step_count * step_seconds
        watts, utilization = await self._source.fetch_range(start + step_seconds, end, step_seconds)
        for (job, attempt), replica, usage in running:
            span = max(usage.start_time, usage.read_until), usage.end_time
            usage.watts.add_points(watts.get(usage.pod, {}), *span, step_seconds)
            usage.utilization.add_points(utilization.get(usage.pod, {}), *span, step_seconds)
            usage.read_until = end
            if usage.next_report_time <= now < usage.end_time and (fields := _build_fields([usage], now)):
                usage.next_report_time = now + REPORT_INTERVAL_SECONDS
                self._progress_events.append(JobProgress(time=now, job=job, attempt=attempt, replica=replica, **fields))

    def add_measurements(self, events: list[ExecutorEvent]) -> None:
        """Set the energy fields of the end events in `events`, and prepend the queued `job.progress` events."""
        for index, event in enumerate(events if self._usage else ()):
            if isinstance(event, AttemptEndEvent) and (replicas := self._usage.get((event.job, event.attempt))):
                usages = [usage for replica, usage in replicas.items() if event.replica in (None, replica)]
                for usage in usages:
                    usage.end_time = min(usage.end_time, event.time)
                if usages and (event.replica is not None or len(usages) == usages[0].replica_count):
                    events[index] = structs.replace(event, **_build_fields(usages, event.time))
        events[:0], self._progress_events = self._progress_events, []

    def _track_pods(self, now: float) -> list[tuple[AttemptKey, int, PodUsage]]:
        """Register the assigned pods that have started, and return those that have not ended."""
        running, present_keys = [], set()
        for pod in self._cluster.pods.values():
            if (assignment := pod.assignment) and not pod.is_terminal and (start_time := pod.start_time):
                present_keys.add(key := (assignment.job, assignment.attempt))
                new_usage = PodUsage((pod.metadata.namespace, pod.metadata.name), assignment.replicas, start_time)
                usage = self._usage.setdefault(key, {}).setdefault(assignment.replica, new_usage)
                running.append((key, assignment.replica, usage))
        for key in self._usage.keys() - present_keys:
            latest_time = max(max(usage.start_time, usage.read_until) for usage in self._usage[key].values())
            has_series = any(usage.watts.seconds or usage.utilization.seconds for usage in self._usage[key].values())
            if not has_series or latest_time < now - RETENTION_SECONDS:
                del self._usage[key]
        return running


def _build_fields(usages: list[PodUsage], now: float) -> dict[str, Any]:
    """Return the energy fields for the sum of `usages`. A quantity that one of them lacks is omitted."""
    runtimes = [max(min(usage.end_time, now) - usage.start_time, 0.0) for usage in usages]
    watt_seconds, utilizations = [], []
    for usage, seconds in zip(usages, runtimes, strict=True):
        if (watts := usage.watts.get_mean(seconds)) is not None:
            watt_seconds.append(watts * seconds)
        if (utilization := usage.utilization.get_mean(seconds)) is not None:
            utilizations.append(utilization)
    fields: dict[str, Any] = {}
    if len(watt_seconds) == len(usages):
        fields |= {"energy_kwh": sum(watt_seconds) / WATT_SECONDS_PER_KWH, "energy_excludes": "cpu"}
    if len(utilizations) == len(usages):
        fields["gpu_utilization"] = min(sum(utilizations) / len(usages), 1.0)
    return fields
