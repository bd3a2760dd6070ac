"""The periods of a schedule: their start times, deadlines and job ids."""

import math
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from itertools import islice
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError

from policies.contract.events import ScheduleUpdated

CRON_FIELD_COUNT = 5
CRON_ALIASES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
}


def iterate_period_starts(schedule: ScheduleUpdated, after_time: float) -> Iterator[float]:
    """Yield the start time of each period of `schedule` that is later than `after_time`."""
    local_time = datetime.fromtimestamp(after_time, ZoneInfo(schedule.time_zone))
    starts = (start.timestamp() for start in CronSim(CRON_ALIASES.get(schedule.cron, schedule.cron), local_time))
    # From the second pass of a repeated hour, CronSim returns times in the first pass.
    return (start for start in starts if start > after_time)


def find_recent_period_start(schedule: ScheduleUpdated, now: float, period_count: int) -> float:
    """Return the start of the earliest of the last `period_count` periods of `schedule` that have started by `now`."""
    local_time = datetime.fromtimestamp(math.floor(now) + 1, ZoneInfo(schedule.time_zone))
    starts = CronSim(CRON_ALIASES.get(schedule.cron, schedule.cron), local_time, reverse=True)
    return min((start.timestamp() for start in islice(starts, period_count)), default=-math.inf)


def compute_window_end(schedule: ScheduleUpdated, period_start: float) -> float | None:
    """Return `period_start` plus `schedule.window` in local wall-clock time, or None without a window."""
    if schedule.window is None:
        return None
    start = datetime.fromtimestamp(period_start, ZoneInfo(schedule.time_zone))
    end = start + timedelta(seconds=schedule.window)
    return end.replace(fold=start.fold).timestamp()


def format_period_job_id(schedule_name: str, period_start: float) -> str:
    return f"{schedule_name}-{datetime.fromtimestamp(period_start, UTC):%Y%m%dT%H%MZ}"


def validate_cron(schedule: ScheduleUpdated) -> None:
    """Raise ValueError if `schedule.time_zone` is unknown, or if `schedule.cron` is invalid or never matches."""
    try:
        ZoneInfo(schedule.time_zone)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise ValueError(
            f'`time_zone`: "{schedule.time_zone}" is not an IANA time zone, such as "Europe/Berlin" or "UTC"'
        ) from None
    if len(CRON_ALIASES.get(schedule.cron, schedule.cron).split()) != CRON_FIELD_COUNT:
        raise ValueError(
            f'`cron`: "{schedule.cron}" needs 5 fields (minute, hour, day of month, month, day of week), '
            f"or one of {', '.join(CRON_ALIASES)}"
        )
    try:
        next(iterate_period_starts(schedule, schedule.time))
    except CronSimError as error:
        raise ValueError(f'`cron`: "{schedule.cron}" is invalid: {str(error).lower()}') from None
    except StopIteration:
        raise ValueError(f'`cron`: "{schedule.cron}" matches no date') from None
