"""Read models of schedules."""

from typing import Any

from msgspec import Struct

from policies.contract.events import OverlapRule
from policies.queries.read_models.common import PageCursor, Timestamp


class ScheduleSummary(Struct, kw_only=True):
    """`template` omits its payload. `last_job` is the latest job that it submitted and that was admitted."""

    schedule: str
    cron: str
    time_zone: str
    window_seconds: float | None
    overlap: OverlapRule
    template: dict[str, Any]
    next_start: Timestamp | None
    last_job: str | None


class SchedulePage(Struct):
    schedules: list[ScheduleSummary]
    next: PageCursor
    now: Timestamp
