"""Parses and validates one decoded JSON object as an event."""

import math
from typing import Any, cast, get_args

import msgspec

from policies.contract.convert import convert_value, suggest_closest_match
from policies.contract.cron import compute_window_end, format_period_job_id, validate_cron
from policies.contract.events import (
    MAX_METRICS_PER_SAMPLE,
    AnyBatchEvent,
    AnyJobEvent,
    AnyNodeEvent,
    Event,
    Grid,
    InvalidSubmit,
    JobQuery,
    JobSubmitted,
    JobsUpdated,
    JobUpdated,
    Metric,
    NodeDrain,
    NodeUp,
    ScheduleUpdated,
)
from policies.contract.values import HOUR, MAX_DURATION_SECONDS, MIN_MEMORY_BYTES, check_memory_unit, format_time
from policies.errors import InvalidEventError

EVENT_TYPES: dict[str, type[Event]] = {
    str(kind.__struct_config__.tag): kind
    for kind in (*get_args(AnyJobEvent), *get_args(AnyNodeEvent), *get_args(AnyBatchEvent), Metric, Grid, JobQuery)
}
FRACTION_METRICS = frozenset({"cpu", "memory", "gpu"})
METRIC_HEADER = frozenset({"type", "time", "pool", "node"})
MAX_METRIC_NAME_LENGTH = 128
MAX_ARRAY_ID_LENGTH = 500  # so that `JOB_999999` is a valid name
# A schedule sets these for each job, or they are points in time.
NON_TEMPLATE_FIELDS = frozenset({"type", "job", "time", "pool", "within_queue", "signature", "deadline", "start_after"})
MAX_GRACE_SECONDS = HOUR  # a preemption, a pause and a power limit all wait for it
MAX_PAYLOAD_DEPTH = 64
MAX_PAYLOAD_BYTES = 256 * 1024
UNITLESS_FIELDS = {"memory": 0, "gpu_memory": 0}
_decode_canonical_event = msgspec.json.Decoder(JobSubmitted | InvalidSubmit).decode  # a union requires `type`


def parse_event(data: Any, time: float | None = None, default_type: str | None = None) -> Event:
    """Return `data` as an event, with `time` and `default_type` as defaults. Raises InvalidEventError."""
    if type(data) is not dict:
        raise InvalidEventError(f"an event must be a JSON object, not {type(data).__name__}")
    name = data.get("type", default_type)
    if type(name) is not str:
        raise InvalidEventError("missing required field `type`, such as `job.submitted` or `node.up`")
    if (event_type := EVENT_TYPES.get(name)) is None:
        raise InvalidEventError(f"unknown event type `{name[:64]}`{suggest_closest_match(name, list(EVENT_TYPES))}")
    if time is not None and data.get("time") is None:
        data = data | {"time": time}
    try:
        event = _convert_event(_collect_metric_values(data) if event_type is Metric else data, event_type)
        _check_units(event, data)
        if type(event) is JobSubmitted:
            _check_submit(event)
        elif type(event) is ScheduleUpdated:
            _check_schedule(event)
    except ValueError as error:
        has_actual = event_type is JobSubmitted and "actual" in data
        raise InvalidEventError("`actual` is for event files only" if has_actual else str(error)) from None
    return event


def decode_canonical_submit(text: str | bytes) -> JobSubmitted | None:
    """Return the JSON `text` if it is a valid submit with a `time` and no quantity as a string; otherwise None.

    This takes a third of the time of `parse_event`, which accepts every spelling and explains errors.
    """
    try:
        if type(event := _decode_canonical_event(text)) is JobSubmitted:
            _check_units(event, UNITLESS_FIELDS)
            _check_submit(event)
            return event
    except (ValueError, msgspec.DecodeError, RecursionError):
        pass
    return None


def build_period_submit(schedule: ScheduleUpdated, period_start: float) -> JobSubmitted:
    """Return the submit of `schedule` for the period that starts at `period_start`. Raises ValueError."""
    fields = {
        "job": format_period_job_id(schedule.schedule, period_start),
        "time": period_start,
        "pool": schedule.pool,
        "name": schedule.template.get("name") or schedule.schedule,
        "deadline": compute_window_end(schedule, period_start),
        "signature": schedule.signature,
    }
    return cast(JobSubmitted, _convert_event(schedule.template | fields, JobSubmitted))


def build_invalid_submit(data: Any, time: float, cause: str) -> InvalidSubmit | None:
    """Return the event that makes a pool reject the submit `data` for `cause`, or None if it has no valid job id."""
    if type(data) is not dict or data.get("type") != "job.submitted":
        return None
    identity = {key: data[key] for key in ("job", "pool") if key in data}
    try:
        return convert_value(identity | {"time": time, "cause": cause}, InvalidSubmit)
    except ValueError:
        return None


def _convert_event(data: dict[str, Any], event_type: type[Event]) -> Event:
    """Convert `data`, tolerating null for unset fields and 8.0 for 8, as data frames and typed clients write them."""
    try:
        return convert_value(data, event_type)
    except ValueError:
        normalized = {
            name: int(value) if type(value) is float and value.is_integer() and abs(value) < 2**53 else value
            for name, value in data.items()
            if name != "payload" and (value is not None or name not in event_type.__struct_encode_fields__)
        }
        return convert_value(normalized | ({"payload": data["payload"]} if "payload" in data else {}), event_type)


def _collect_metric_values(data: dict[str, Any]) -> dict[str, Any]:
    values = {name: value for name, value in data.items() if name not in METRIC_HEADER and value is not None}
    if not 0 < len(values) <= MAX_METRICS_PER_SAMPLE:
        raise ValueError(f"a metric needs between 1 and {MAX_METRICS_PER_SAMPLE} named numbers, such as `cpu`")
    for name, value in values.items():
        if not 0 < len(name) <= MAX_METRIC_NAME_LENGTH:
            raise ValueError(f"a metric's name must have 1 to {MAX_METRIC_NAME_LENGTH} characters")
        if type(value) not in (int, float) or not math.isfinite(value):
            raise ValueError(f"`{name}` must be a finite number")
        if name in FRACTION_METRICS and not 0 <= value <= 1:
            raise ValueError(f"`{name}` is {value:g}, but must be a fraction of the node, from 0 to 1")
    return {name: data[name] for name in METRIC_HEADER if name in data} | {"values": values}


def _check_units(event: Event, data: dict[str, Any]) -> None:
    """Raise ValueError for a number in `event` that is valid for its type but plausible only in another unit."""
    if type(event) is JobSubmitted or type(event) is NodeUp:
        if 0 < event.memory < MIN_MEMORY_BYTES and not _has_unit(data["memory"]):
            check_memory_unit("memory", event.memory)
        if event.gpu_memory and not _has_unit(data["gpu_memory"]):
            check_memory_unit("gpu_memory", event.gpu_memory)
    if type(event) is NodeUp:
        if event.reserved.memory and not _has_unit(data["reserved"]["memory"]):
            check_memory_unit("reserved.memory", event.reserved.memory)
    elif isinstance(event, (JobSubmitted, JobUpdated, JobsUpdated)):
        _check_absolute_time("deadline", event.deadline, event.time, "; for a limit on the wait, use `max_delay`")
    elif isinstance(event, Grid):
        _check_absolute_time("start", event.start, event.time)
    elif isinstance(event, NodeDrain):
        _check_absolute_time("start", event.start, event.time)
        _check_absolute_time("end", event.end, event.time)


def _check_submit(spec: JobSubmitted) -> None:
    if spec.payload is not None:
        _check_payload(spec.payload)
    if spec.time_limit == 0:
        raise ValueError("`time_limit` must be above 0: omit it for no limit")
    if spec.grace is not None and spec.grace > MAX_GRACE_SECONDS:
        raise ValueError(f"`grace` is {spec.grace:g} s, above the limit of {MAX_GRACE_SECONDS} s")
    if spec.start_after is not None:
        _check_absolute_time("start_after", spec.start_after, spec.time)
        if spec.deadline is not None and spec.deadline <= spec.start_after:
            raise ValueError("`deadline` must be after `start_after`")
    if spec.after_failure and (parents := set(spec.after_failure).intersection(spec.after)):
        raise ValueError(f"{min(parents)} is in both `after` and `after_failure`, so the job could never run")
    if spec.array is not None and len(spec.job) > MAX_ARRAY_ID_LENGTH:
        raise ValueError(f"`job`: the id of an array has at most {MAX_ARRAY_ID_LENGTH} characters")


def _check_schedule(schedule: ScheduleUpdated) -> None:
    validate_cron(schedule)
    if schedule.window == 0:
        raise ValueError("`window` must be above 0: omit it to run each job at once")
    if fields := NON_TEMPLATE_FIELDS.intersection(schedule.template):
        hint = ": use `window`" if min(fields) == "deadline" else ""
        raise ValueError(f"`template` cannot have `{min(fields)}`, since the schedule sets it for each job{hint}")
    try:
        spec = build_period_submit(schedule, schedule.time)
        _check_units(spec, schedule.template)
        _check_submit(spec)
    except ValueError as error:
        raise ValueError(f"`template`: {error}") from None


def _has_unit(quantity: Any) -> bool:
    return type(quantity) is str and quantity.rstrip()[-1].isalpha()


def _check_absolute_time(field: str, value: float | None, event_time: float, hint: str = "") -> None:
    """Raise ValueError if `value` is probably a duration, not a timestamp.

    A small `event_time` disables this check, because event files may start at time 0.
    """
    if value is not None and value <= MAX_DURATION_SECONDS < event_time - value:
        raise ValueError(
            f"`{field}` is {value:g}, which means {format_time(value)}: write a point in time, not a duration{hint}"
        )


def _check_payload(payload: Any) -> None:
    level = [payload]
    for _ in range(MAX_PAYLOAD_DEPTH + 1):
        lists = (list(value.values()) if type(value) is dict else value for value in level)
        if not (level := [item for items in lists if type(items) is list for item in items]):
            break
    else:
        raise ValueError(f"`payload` is nested more than {MAX_PAYLOAD_DEPTH} deep")
    try:
        size = len(msgspec.json.encode(payload))
    except TypeError as error:
        raise ValueError(f"`payload` is not JSON: {error}") from None
    if size > MAX_PAYLOAD_BYTES:
        raise ValueError(
            f"`payload` is {size:,} bytes of JSON, above {MAX_PAYLOAD_BYTES // 1024} KiB: send a reference to the data"
        )
