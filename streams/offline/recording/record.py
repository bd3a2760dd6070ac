"""Writes a period of live input as an event file, beginning with the state at the start of the period."""

import math
from collections import Counter
from collections.abc import Container, Iterator
from operator import itemgetter
from statistics import fmean
from typing import Any, BinaryIO

import msgspec
import orjson
from msgspec import structs

from policies.accounting.power_model import WATTS_PER_CORE
from policies.contract.events import MAX_ARRAY_INDEXES, Event, JobArray, JobCancelled, JobSubmitted
from policies.errors import LowtideError
from policies.evaluation.shadow.observed_outcomes import ObservedAttempt
from policies.evaluation.simulation.executors import JobKey
from streams.offline.recording.load import record_load
from streams.offline.recording.topic_reader import TopicHistory, open_topic_history
from streams.settings.loading import Settings

EventRecord = dict[str, Any]


async def record_events(
    settings: Settings, out: BinaryIO, since: float, until: float, pool: str | None, include_payloads: bool
) -> dict[str, int]:
    """Write the events from `since` to `until` to `out`. Return counts by event type, and of invalid records."""
    counts = Counter[str]()

    def write_record(record: EventRecord) -> None:
        counts[record["type"]] += 1
        out.write(orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE))

    async with open_topic_history(settings, since, until, pool) as history:
        await history.read_inputs()
        # Grid events keep their timestamps, so that each value becomes available at the same time in a replay.
        records = [msgspec.to_builtins(event) for event in history.grid]
        records += [_build_record(event, since) for event in history.nodes.generate_events(until, settings.scheduling)]
        records += _build_job_records(history, include_payloads)
        if not records:
            raise LowtideError("Kafka holds no event for that period and pool: check --since, --pool and the prefix.")
        for record in sorted(records, key=itemgetter("time")):
            write_record(record)
        await record_load(history, write_record)
    return {**counts, "unusable": history.invalid_count}


def _build_record(event: Event, since: float) -> EventRecord:
    record: EventRecord = msgspec.to_builtins(structs.replace(event, time=max(event.time, since)))
    return record


def _build_job_records(history: TopicHistory, include_payloads: bool) -> Iterator[EventRecord]:
    """Yield the job events of the period in `history`, with payloads only if `include_payloads`.

    Running jobs are ordered first, so that their capacity is allocated to them again.
    """
    included = {
        key: spec for key, (spec, _) in history.submits.items() if _get_end_time(history, key, spec) >= history.since
    }
    first_start_times = {key: _get_first_start_time(history, key) for key in included}
    for key in sorted(included, key=lambda key: (first_start_times[key] >= history.since, included[key].time)):
        spec, sent_time = history.submits[key]
        start = max(min(spec.time, sent_time), history.since)
        # A dependency outside the file is kept only if that job was never submitted.
        spec = spec.filter_parents({name for name in spec.parents if _is_pending_parent(history, included, key, name)})
        spec = structs.replace(spec, time=start, payload=spec.payload if include_payloads else None)
        if spec.array:
            spec = structs.replace(spec, array=_remove_ended_tasks(history, key, spec.array))
        if first_start_times[key] < history.since:
            spec = _pin_running_job(history, key, spec)
        elif waited_seconds := start - min(history.submits[key][0].time, sent_time):
            limits = {name: getattr(spec, name) for name in ("max_delay", "give_up_after")}
            spec = structs.replace(
                spec, **{name: max(limit - waited_seconds, 0) for name, limit in limits.items() if limit}
            )
        actuals = _build_array_actuals(history, key) if spec.array else _build_actuals(history, key)
        yield _build_record(spec, start) | actuals
        yield from (_build_record(event, start) for event in history.changes.get(key, ()))


def _is_pending_parent(history: TopicHistory, included: Container[JobKey], key: JobKey, parent: str) -> bool:
    """Return whether `parent` of the job `key` is among the `included` jobs, or has not been submitted yet."""
    is_unsubmitted = (key[0], parent) not in history.submits and not history.outcomes[key].attempts
    return is_unsubmitted or (key[0], parent) in included


def _remove_ended_tasks(history: TopicHistory, key: JobKey, array: JobArray) -> JobArray:
    """Return `array` without the tasks that ended before the period."""
    spec, tasks = history.submits[key][0], history.tasks.get(key, {})
    ended = {index for index, task in tasks.items() if _get_end_time(history, task, spec) < history.since}
    indexes = tuple(index for index in array.task_indexes if index not in ended) if ended else ()
    if len(indexes) > MAX_ARRAY_INDEXES:  # the tasks of a replay are identical, so only their number matters
        return structs.replace(array, count=len(indexes), indexes=None)
    return structs.replace(array, indexes=indexes or array.indexes)


def _build_array_actuals(history: TopicHistory, key: JobKey) -> EventRecord:
    """Return the `actual` field that all tasks of the array `key` share: the mean runtime of those that finished."""
    spec, outcomes = history.submits[key][0], (history.outcomes[task] for task in history.tasks.get(key, {}).values())
    if not (finished := [outcome for outcome in outcomes if outcome.has_finished(spec)]):
        return {}
    runtime = fmean(outcome.compute_work_seconds(spec, history.until) for outcome in finished)
    return {"actual": {"runtime": round(runtime, 3), **_build_usage(spec, finished[0].last_attempt)}}


def _pin_running_job(history: TopicHistory, key: JobKey, spec: JobSubmitted) -> JobSubmitted:
    """Return `spec` changed to start immediately and, unless it is pausable, in its current region."""
    spec = structs.replace(spec, max_delay=None, give_up_after=None)
    nodes = (history.nodes.latest.get((spec.pool, name)) for name in history.outcomes[key].last_attempt.nodes)
    regions = tuple({node.region for node in nodes if node})
    if spec.pausable:
        return spec
    return structs.replace(spec, deadline=None, regions=regions if len(regions) == 1 else spec.regions)


def _get_first_start_time(history: TopicHistory, key: JobKey) -> float:
    spans = history.outcomes[key].list_run_intervals(history.submits[key][0], history.until)
    return spans[0][0] if spans else math.inf


def _get_end_time(history: TopicHistory, key: JobKey, spec: JobSubmitted) -> float:
    outcome = history.outcomes[key]
    times = [event.time for event in history.changes.get(key, ()) if isinstance(event, JobCancelled)]
    if outcome.has_finished(spec) or outcome.has_failed(spec):
        times.append(outcome.last_attempt.end or 0.0)
    return min([history.abandon_times.get(key, math.inf), *times])


def _build_usage(spec: JobSubmitted, attempt: ObservedAttempt) -> EventRecord:
    """Return the `cpu` and `power_profile` that `attempt` measured. The profile has one row: no limit changes it."""
    usage: EventRecord = {} if attempt.cpu_used is None else {"cpu": attempt.cpu_used}
    if (watts := attempt.compute_mean_watts(spec.replicas)) is not None and attempt.energy_excludes != "gpu":
        cores = usage.get("cpu", spec.cpu) if attempt.energy_excludes == "cpu" else 0.0
        usage["power_profile"] = [[0, round(watts + cores * WATTS_PER_CORE, 3), 1]]
    return usage


def _build_actuals(history: TopicHistory, key: JobKey) -> EventRecord:
    """Return the `actual` field for the job `key`. For an unfinished job, the elapsed runtime is a lower bound."""
    spec, outcome = history.submits[key][0], history.outcomes[key]
    spans = outcome.list_run_intervals(spec, history.until)
    if not spans:
        return {}
    work = outcome.compute_work_seconds(spec, history.until)
    if not (outcome.has_finished(spec) or outcome.has_failed(spec) or key in history.abandon_times):
        if spec.runtime == "forever":
            return {}
        work = max(work, spec.runtime or 0.0)
    counted_spans = spans if spec.pausable else spans[-1:]
    prior_seconds = sum(
        max(min(end, history.since) - start, 0.0) for start, end, attempt in counted_spans if not attempt.failed
    )
    usage = _build_usage(spec, outcome.last_attempt)
    return {"actual": {"runtime": round(max(work - prior_seconds, 0.0), 3), **usage}}
