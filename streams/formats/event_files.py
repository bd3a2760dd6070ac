"""Reads an event file: JSON Lines of contract events."""

import time
from collections.abc import Iterator
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import orjson
from msgspec import Struct

from policies.contract.convert import convert_value
from policies.contract.events import ActualJobBehavior, Event, JobQuery, JobSubmitted, ScheduleUpdated
from policies.contract.parse import build_invalid_submit, decode_canonical_submit, parse_event
from policies.errors import InvalidEventError


class EventFile(NamedTuple):
    events: list[Event]  # in time order, and in file order at equal times
    actuals: dict[tuple[str, str], ActualJobBehavior]  # by pool and job
    problems: list[str]  # one message per invalid record, with its line number


def read_events(path: Path) -> EventFile:
    """Return the events in `path`, and a problem for each invalid record.

    An event without `time` inherits that of the previous event.
    """
    file, previous_time, undated = EventFile([], {}, []), None, []
    for line_number, data in _read_objects(path, file.problems):
        if type(data) is JobSubmitted:
            file.events.append(data)
            previous_time = data.time
        elif previous_time is None and type(data) is dict and data.get("time") is None:
            undated.append((line_number, data))
        elif event := _add_event(file, line_number, data, previous_time):
            previous_time = event.time
    if undated:
        dated_count, start = len(file.events), min((event.time for event in file.events), default=int(time.time()))
        for line_number, data in undated:
            _add_event(file, line_number, data, start)
        file.events[:] = file.events[dated_count:] + file.events[:dated_count]
    if not file.events:
        cause = f" ({file.problems[0]})" if file.problems else ""
        raise InvalidEventError(f"{path} has no usable event{cause}. It must hold one JSON object on each line.")
    file.events.sort(key=attrgetter("time"))
    return file


def _read_objects(path: Path, problems: list[str]) -> Iterator[tuple[int, Any]]:
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise InvalidEventError(
            f"{path} is not UTF-8 text. Save it as UTF-8, with one JSON object on each line."
        ) from None
    try:
        records = [(1, orjson.loads(text))]  # one object or array, which may be spread over lines
    except orjson.JSONDecodeError:
        records = []
        for line_number, line in enumerate(text.split("\n"), 1):
            try:
                if submit := "job.submitted" in line and '"actual"' not in line and decode_canonical_submit(line):
                    records.append((line_number, submit))
                elif line.strip():
                    records.append((line_number, orjson.loads(line)))
            except orjson.JSONDecodeError as error:
                problems.append(f"line {line_number}: not JSON: {error.msg}")
    for line_number, record in records:
        for data in record if type(record) is list else (record,):
            yield line_number, data


def _add_event(file: EventFile, line_number: int, data: Any, default_time: float | None) -> Event | None:
    is_object = type(data) is dict
    actual = (
        data.pop("actual", None) if is_object and data.get("type") in ("job.submitted", "schedule.updated") else None
    )
    try:
        event = parse_event(data, default_time, _infer_event_type(data) if is_object and "type" not in data else None)
        if actual is not None and isinstance(event, JobSubmitted | ScheduleUpdated):
            name = event.job if isinstance(event, JobSubmitted) else event.schedule
            file.actuals.setdefault((event.pool, name), convert_value({"actual": actual}, _ActualWrapper).actual)
    except (InvalidEventError, ValueError) as error:
        file.problems.append(f"line {line_number}: {error}")
        if default_time is not None and (invalid := build_invalid_submit(data, default_time, str(error))):
            file.events.append(invalid)
        return None
    if not isinstance(event, JobQuery):  # a dump of the jobs topic contains queries, which change no state
        file.events.append(event)
    return event


def _infer_event_type(data: dict[str, Any]) -> str | None:
    """Return the type of a metric or grid record `data` that omits `type`, else None."""
    return None if "job" in data else "metric" if "node" in data else "grid" if "region" in data else None


class _ActualWrapper(Struct):
    """Wraps `actual`, so that validation errors contain the full field path."""

    actual: ActualJobBehavior
