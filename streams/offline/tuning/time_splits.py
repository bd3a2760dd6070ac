"""Splits a history by submit time into training and validation sets."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from policies.contract.events import Event, JobEvent, JobSubmitted, Metric
from policies.contract.values import DAY, format_time
from policies.errors import LowtideError
from streams.formats.event_files import EventFile

VALIDATION_PERIOD_COUNT = 3  # also the inverse of the default validation share
MIN_JOBS = 30  # per split
LOAD_BEFORE_SECONDS, LOAD_AFTER_SECONDS = (
    8 * DAY,
    2 * DAY,
)  # Load samples are kept only within these margins of a split, because each triggers a forecast.


class TimeSplit(NamedTuple):
    """The jobs submitted from `start` and before `end`."""

    start: float
    end: float
    jobs: int


class TrainValidationSplit(NamedTuple):
    training: TimeSplit
    validation: TimeSplit
    periods: list[TimeSplit]  # consecutive parts of `validation`


def split_history(
    file: EventFile, since: float | None, validate_from: float | None, until: float | None
) -> TrainValidationSplit:
    """Split the jobs in [`since`, `until`) at `validate_from`, which defaults to two thirds of the jobs."""
    start, end = since or 0.0, math.inf if until is None else until
    times = [event.time for event in file.events if type(event) is JobSubmitted and start <= event.time < end]
    if validate_from is None:
        validate_from = times[len(times) * (VALIDATION_PERIOD_COUNT - 1) // VALIDATION_PERIOD_COUNT] if times else start
    training, validation = (
        [time for time in times if time < validate_from],
        [time for time in times if time >= validate_from],
    )
    if min(len(training), len(validation)) < MIN_JOBS:
        raise LowtideError(
            f"Tuning needs {MIN_JOBS} jobs to search on and {MIN_JOBS} later ones to validate on, and there are "
            f"{len(training)} and {len(validation)}. Give more history, or move --since, --validate-from or --until."
        )
    edges = sorted(
        {validation[len(validation) * part // VALIDATION_PERIOD_COUNT] for part in range(VALIDATION_PERIOD_COUNT)}
        | {math.inf}
    )
    periods = [build_time_split([time for time in validation if low <= time < high]) for low, high in pairwise(edges)]
    return TrainValidationSplit(build_time_split(training), build_time_split(validation), periods)


def build_time_split(times: Sequence[float]) -> TimeSplit:
    return TimeSplit(times[0], math.nextafter(times[-1], math.inf), len(times))


def describe_split(time_split: TimeSplit) -> str:
    return f"{time_split.jobs:,} jobs from {format_time(time_split.start)[:10]} to {format_time(time_split.end)[:10]}"


def slice_events(file: EventFile, time_split: TimeSplit) -> EventFile:
    """Return `file` with only the jobs of `time_split` and earlier services. All node and grid events are kept."""
    is_included: dict[tuple[str, str], bool] = {}
    for event in file.events:
        if type(event) is JobSubmitted:
            has_started = event.time >= time_split.start or event.runtime == "forever"
            is_included.setdefault((event.pool, event.job), has_started and event.time < time_split.end)
    events: list[Event] = []
    for event in file.events:
        if isinstance(event, JobEvent) and not is_included.get((event.pool, event.job)):
            continue
        if (
            type(event) is Metric
            and not time_split.start - LOAD_BEFORE_SECONDS <= event.time < time_split.end + LOAD_AFTER_SECONDS
        ):
            continue
        if type(event) is JobSubmitted and event.parents:  # drop dependencies on excluded jobs, which would never end
            event = event.filter_parents({job for job in event.parents if is_included.get((event.pool, job), True)})
        events.append(event)
    return EventFile(events, file.actuals, [])
