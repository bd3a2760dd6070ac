"""Click parameter types for times and durations."""

import time
from typing import Any

import click

from policies.contract.values import MAX_DURATION_SECONDS, parse_duration, parse_time


class TimeParamType(click.ParamType):
    """A timestamp. With `allow_relative`, a duration is accepted and means that long before now."""

    name = "time"

    def __init__(self, allow_relative: bool) -> None:
        self._allow_relative = allow_relative

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        text = str(value).strip()
        try:
            if self._allow_relative and (duration := parse_duration(text)) <= MAX_DURATION_SECONDS:
                return time.time() - duration
        except ValueError:
            pass
        try:
            return parse_time(text)
        except ValueError as error:
            self.fail(f'"{text}" {error}' + ', or a duration such as "6h"' * self._allow_relative, param, ctx)


class DurationParamType(click.ParamType):
    name = "duration"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        try:
            seconds = parse_duration(str(value).strip())
        except ValueError as error:
            self.fail(f'"{value}" {error}', param, ctx)
        if not 0 < seconds <= MAX_DURATION_SECONDS:
            self.fail("it must be above 0, and at most ten years", param, ctx)
        return seconds


TIME, TIME_OR_AGO, DURATION = (
    TimeParamType(allow_relative=False),
    TimeParamType(allow_relative=True),
    DurationParamType(),
)
