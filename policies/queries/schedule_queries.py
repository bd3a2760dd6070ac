"""Builds the read models of schedules."""

from policies.contract.values import format_time
from policies.queries.read_models.schedules import ScheduleSummary
from policies.state.batch_records import Schedule


def build_schedule_summary(schedule: Schedule) -> ScheduleSummary:
    """Return the summary of `schedule`, which must not be a tombstone."""
    spec, next_start_time = schedule.spec, schedule.next_start_time
    assert spec is not None
    return ScheduleSummary(
        schedule=spec.schedule,
        cron=spec.cron,
        time_zone=spec.time_zone,
        window_seconds=spec.window,
        overlap=spec.overlap,
        template={name: value for name, value in spec.template.items() if name != "payload"},
        next_start=None if next_start_time is None else format_time(next_start_time),
        last_job=schedule.last_job,
    )
