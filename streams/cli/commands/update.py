from pathlib import Path

import click

from streams.cli.completion import build_completer
from streams.cli.job_options import get_match, match_options
from streams.cli.options import broker_option, config_option, pool_option, url_option


@click.command()
@click.argument("jobs", nargs=-1, shell_complete=build_completer("job", state="waiting", order="newest"))
@click.option("--now", is_flag=True, help="Stop deferring it for carbon or price. The same as --max-delay 0.")
@click.option("--deadline", metavar="WHEN", help="Finish by this time, or within this duration from now.")
@click.option("--max-delay", metavar="DURATION", help="Start within this duration of its submit.")
@click.option("--priority", type=int)
@match_options
@pool_option
@broker_option
@url_option
@config_option
def command(
    jobs: tuple[str, ...],
    now: bool,
    deadline: str | None,
    max_delay: str | None,
    priority: int | None,
    pool: str,
    broker: str | None,
    url: str,
    config: Path | None,
    **filters: str | None,
) -> None:
    """Change the deadline, maximum delay or priority of jobs, by id or by filter."""
    import time

    from streams.cli.checked_events import (
        describe_matches,
        describe_unknown_jobs,
        send_to_known_jobs,
        send_to_matching_jobs,
    )
    from streams.cli.submissions import resolve_time, validate_event
    from streams.client.queries import ACTIVE_STATES
    from streams.runtime.text import escape_control_characters
    from streams.settings.loading import load_settings

    if now and max_delay is not None:
        raise click.UsageError("Give --now or --max-delay, not both.")
    requested = {
        "deadline": deadline and resolve_time(deadline, time.time()),
        "max_delay": 0 if now else max_delay,
        "priority": priority,
    }
    if not (changes := {name: value for name, value in requested.items() if value is not None}):
        raise click.UsageError("Say what changes: --now, --deadline, --max-delay or --priority.")
    match, kafka = get_match(jobs, filters), load_settings(config, {"kafka.broker": broker}).kafka
    if match:
        event = validate_event({"type": "jobs.updated", "match": match, "pool": pool} | changes, "the flags")
        match_count, warning = send_to_matching_jobs(kafka, url, event)
        click.echo(describe_matches("update", match_count))
        if warning:
            click.echo(warning, err=True)
        return
    events = [validate_event({"type": "job.updated", "job": job, "pool": pool} | changes, "the flags") for job in jobs]
    states, warning = send_to_known_jobs(kafka, pool, events)
    if not states or any(state in ACTIVE_STATES for state in states.values()):
        click.echo("Sent. `lowtide explain JOB` shows the new plan.")
    if warning:
        click.echo(warning, err=True)
    ended = {job: state for job, state in states.items() if state and state not in ACTIVE_STATES}
    errors = [escape_control_characters(f"{job} is {state}, so it cannot be updated.") for job, state in ended.items()]
    if error := " ".join([*errors, describe_unknown_jobs(pool, states)]).strip():
        raise click.ClickException(error)
