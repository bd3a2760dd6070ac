from pathlib import Path
from typing import Any

import click

from streams.cli.completion import build_completer
from streams.cli.job_options import JobCommand, get_command_args, job_options, select_given_flags
from streams.cli.listing import limit_options, print_list
from streams.cli.options import broker_option, config_option, json_option, pool_option, url_option

HEADER = ("SCHEDULE", "CRON", "TIME ZONE", "WINDOW", "OVERLAP", "NEXT (UTC)", "LAST JOB")


@click.group()
def command() -> None:
    """Add, list or remove recurring jobs."""


@command.command("add", cls=JobCommand)
@click.argument("schedule", metavar="NAME")
@click.option("--cron", required=True, metavar="EXPRESSION", help="When each period starts, such as '0 22 * * *'.")
@click.option("--time-zone", default="UTC", show_default=True, metavar="ZONE", help="Such as Europe/Berlin.")
@click.option("--window", metavar="DURATION", help="Each job's deadline, counted from the start of its period.")
@click.option(
    "--overlap",
    type=click.Choice(["wait", "skip", "allow"]),
    default="wait",
    show_default=True,
    help="What a period does if the previous job has not ended.",
)
@job_options("--job", "--deadline", "--start-after")
@pool_option
@broker_option
@url_option
@config_option
def add_schedule(
    schedule: str,
    cron: str,
    time_zone: str,
    window: str | None,
    overlap: str,
    pool: str,
    broker: str | None,
    url: str,
    config: Path | None,
    **flags: Any,
) -> None:
    """Create or replace a schedule, which submits one job for each period.

    \b
    Nightly, done by 07:00, in the cleanest part of the night:
    lowtide schedule add etl --cron '0 22 * * *' --time-zone Europe/Berlin --window 9h --runtime 2h -- ./etl
    """
    import time

    from policies.contract.cron import format_period_job_id, iterate_period_starts
    from policies.contract.events import ScheduleUpdated
    from policies.contract.parse import parse_event
    from policies.contract.values import format_time
    from streams.cli.checked_events import send_and_confirm
    from streams.cli.submissions import build_new_job_fields, validate_event
    from streams.runtime.text import escape_control_characters
    from streams.settings.loading import load_settings

    now, flags = time.time(), select_given_flags(flags)
    if not (flags or get_command_args()):
        raise click.UsageError("Give the job's command, after `--`.")
    template = build_new_job_fields({"name": schedule} | flags, get_command_args(), now)
    options = {"cron": cron, "time_zone": time_zone, "window": window, "overlap": overlap, "template": template}
    event = validate_event({"type": "schedule.updated", "schedule": schedule, "pool": pool} | options, "the flags")
    if warning := send_and_confirm(load_settings(config, {"kafka.broker": broker}).kafka, event):
        click.echo(warning, err=True)
    elif _is_refused(url, event):
        raise click.ClickException("The worker refused the schedule: `lowtide watch --rejected` gives the reason.")
    spec = parse_event(event, now)
    assert isinstance(spec, ScheduleUpdated)
    start = next(iterate_period_starts(spec, now))
    first_job = f"Its next job is {format_period_job_id(schedule, start)}, from {format_time(start)}."
    click.echo(escape_control_characters(f"Sent the schedule {schedule}. {first_job}"))


@command.command("list")
@limit_options
@pool_option
@url_option
@json_option
def list_schedules(**list_options: Any) -> None:
    """List schedules, with the next period and the last job of each."""
    print_list("schedules", {}, HEADER, _format_row, **list_options)


@command.command("remove")
@click.argument("schedules", metavar="NAME...", nargs=-1, required=True, shell_complete=build_completer("schedule"))
@pool_option
@broker_option
@url_option
@config_option
def remove_schedules(schedules: tuple[str, ...], pool: str, broker: str | None, url: str, config: Path | None) -> None:
    """Delete schedules. Jobs that they have submitted are unaffected."""
    from streams.cli.checked_events import send_to_known_names
    from streams.cli.submissions import validate_event
    from streams.runtime.text import escape_control_characters
    from streams.settings.loading import load_settings

    events = [
        validate_event({"type": "schedule.deleted", "schedule": name, "pool": pool}, "the arguments")
        for name in schedules
    ]
    warning = send_to_known_names(load_settings(config, {"kafka.broker": broker}).kafka, url, "schedule", events)
    click.echo(escape_control_characters(f"Sent the removal of {', '.join(schedules)}."))
    if warning:
        click.echo(warning, err=True)


def _is_refused(url: str, event: dict[str, Any]) -> bool:
    """Return whether the worker at `url` lists no schedule with the name and template of `event`."""
    from policies.errors import LowtideError
    from streams.http.client import iter_paginated_items

    expected_fields = {name: value for name, value in event["template"].items() if name != "payload"}
    try:
        return not any(
            row["schedule"] == event["schedule"] and expected_fields.items() <= row["template"].items()
            for row in iter_paginated_items(url, "schedules", None, {"pool": event["pool"]})
        )
    except LowtideError as error:
        click.echo(f"{error} It is not checked that the schedule was accepted.", err=True)
        return False


def _format_row(schedule: dict[str, Any]) -> list[object]:
    from policies.contract.values import format_duration
    from streams.runtime.text import format_timestamp

    return [
        *(schedule[field] for field in ("schedule", "cron", "time_zone")),
        schedule["window_seconds"] and format_duration(schedule["window_seconds"]),
        schedule["overlap"],
        format_timestamp(schedule["next_start"]),
        schedule["last_job"],
    ]
