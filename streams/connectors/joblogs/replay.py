"""Generates the events that replay a job log on a fleet with grid signals."""

import heapq
import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import orjson

from policies.contract.parse import parse_event
from policies.contract.values import DAY, HOUR, MAX_DURATION_SECONDS, format_time
from policies.errors import InvalidEventError, LowtideError
from streams.connectors.grid.feed import GridSlot, build_grid_event
from streams.connectors.joblogs.fleet import ReplayNodeGroup, fit_replica_count, get_replica_size
from streams.connectors.joblogs.jobs import JobLog, LoggedJob

GRID_HISTORY_SECONDS = 84 * DAY  # training history for the grid forecaster
GRID_TAIL_SECONDS = 7 * DAY
AUCTION_LEAD_SECONDS = 10 * HOUR  # a day's prices are known from 14:00 UTC on the day before

EventDict = dict[str, Any]
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f]")


@dataclass(frozen=True)
class LogReplay:
    log: JobLog
    fleet: Sequence[ReplayNodeGroup]
    region: str
    max_delay_seconds: float
    partitions: Sequence[str] = ()
    """The partitions whose jobs may be deferred. Empty means all."""
    shift_seconds: float = 0
    grid: dict[str, list[GridSlot]] = field(default_factory=dict)
    kind: str = "average"
    day_ahead: bool = False

    @property
    def span(self) -> tuple[float, float]:
        jobs = self.log.jobs
        return min(job.submit_time for job in jobs) + self.shift_seconds, max(
            job.submit_time for job in jobs
        ) + self.shift_seconds

    def is_deferrable(self, job: LoggedJob) -> bool:
        return self.max_delay_seconds > 0 and (not self.partitions or job.partition in self.partitions)

    def generate_events(self) -> Iterator[EventDict]:
        """Return all events in time order. At equal times, node and grid events precede job events."""
        start, _ = self.span
        end = (
            max(job.start_time + job.runtime_seconds for job in self.log.jobs)
            + self.shift_seconds
            + self.max_delay_seconds
            + GRID_TAIL_SECONDS
        )
        signals = (self._generate_grid_events(signal, slots, start, end) for signal, slots in self.grid.items())
        jobs = map(self._build_submit_event, sorted(self.log.jobs, key=lambda job: job.submit_time))
        return heapq.merge(self._generate_node_events(start), *signals, jobs, key=lambda event: event["time"])

    def _generate_node_events(self, time: float) -> Iterator[EventDict]:
        groups = (group for group in self.fleet for _ in range(group.count))
        for number, group in enumerate(groups, 1):
            node = {"type": "node.up", "time": time, "node": f"node-{number}", "region": self.region}
            yield node | {"cpu": group.cpu, "memory": group.memory, "gpu": group.gpu} | group.extra_fields

    def _generate_grid_events(
        self, signal: str, slots: list[GridSlot], start: float, end: float
    ) -> Iterator[EventDict]:
        """Yield an event for each of `slots` from the history before `start` until `end`, at its publication time."""
        for slot in slots:
            if start - GRID_HISTORY_SECONDS <= slot.start <= end or slot.start < start < slot.start + slot.duration:
                is_day_ahead = signal == "price" and self.day_ahead
                publication_time = slot.start // DAY * DAY - AUCTION_LEAD_SECONDS if is_day_ahead else slot.start
                yield build_grid_event(self.region, signal, slot, self.kind, max(publication_time, start))

    def _build_submit_event(self, job: LoggedJob) -> EventDict:
        if (replicas := fit_replica_count(self.fleet, job)) is None:
            request = ReplayNodeGroup(1, job.cpu, job.memory_bytes, math.ceil(job.gpu))
            raise LowtideError(
                f"Job {job.id[:64]} needs {str(request)[4:]} in all, which the nodes cannot hold: check --nodes."
            )
        cpu, memory, gpu = get_replica_size(job, replicas)
        actual: dict[str, Any] = {"runtime": job.runtime_seconds, "start": job.start_time + self.shift_seconds}
        if self.is_deferrable(job):
            actual["max_delay_assumed"] = True
        if job.cpu_seconds:
            actual["cpu"] = min(round(job.cpu_seconds / job.runtime_seconds / replicas, 3), cpu)
        submit_time = job.submit_time + self.shift_seconds
        event = {"type": "job.submitted", "time": submit_time, "job": _sanitize_name(job.id), "cpu": cpu}
        optional_fields = {
            "memory": memory,
            "gpu": gpu,
            "replicas": replicas if replicas > 1 else None,
            "runtime": job.time_limit_seconds and min(job.time_limit_seconds, MAX_DURATION_SECONDS),
            "max_delay": self.max_delay_seconds if self.is_deferrable(job) else None,
            "user": job.user and _sanitize_name(job.user),
            "name": job.name and _sanitize_name(job.name),
        }
        return event | {name: value for name, value in optional_fields.items() if value} | {"actual": actual}


def _sanitize_name(text: str) -> str:
    return _CONTROL_CHARACTER.sub(" ", text)[:512]


def write_events(events: Iterable[EventDict], path: Path) -> None:
    """Validate `events` and write them to `path` as JSON Lines. A regular file is replaced atomically."""
    is_special_file = path.exists() and not path.is_file()  # a pipe or a device
    temporary_path = path if is_special_file else path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with temporary_path.open("wb") as file:
            for event in events:
                _validate_event(event)
                times: EventDict = {name: format_time(event[name]) for name in ("time", "start") if name in event}
                if actual := event.get("actual"):
                    times["actual"] = actual | {"start": format_time(actual["start"])}
                file.write(orjson.dumps(event | times, option=orjson.OPT_APPEND_NEWLINE))
        if not is_special_file:
            temporary_path.replace(path)
    except OSError as error:
        raise LowtideError(f"Cannot write {path}: {error.strerror}.") from None
    finally:
        if not is_special_file:
            temporary_path.unlink(missing_ok=True)


def _validate_event(event: EventDict) -> None:
    try:
        parse_event({name: value for name, value in event.items() if name != "actual"})
    except InvalidEventError as error:
        subject = f"Job {event['job'][:64]}" if "job" in event else f"A `{event['type']}` event"
        raise LowtideError(f"{subject} cannot be replayed: {error}") from None
