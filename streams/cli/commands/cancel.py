from pathlib import Path

import click

from streams.cli.completion import build_completer
from streams.cli.job_options import get_match, match_options
from streams.cli.options import broker_option, config_option, json_option, pool_option, url_option


@click.command()
@click.argument("jobs", nargs=-1, shell_complete=build_completer("job", state="waiting,running", order="newest"))
@match_options
@pool_option
@broker_option
@url_option
@config_option
@json_option
def command(
    jobs: tuple[str, ...],
    pool: str,
    broker: str | None,
    url: str,
    config: Path | None,
    as_json: bool,
    **filters: str | None,
) -> None:
    """Cancel jobs by id, or all unfinished jobs that satisfy every given filter.

    Running jobs are stopped. An unknown id is an error; the other jobs are still cancelled.
    """
    import json

    from streams.cli.checked_events import (
        describe_matches,
        describe_unknown_jobs,
        send_to_known_jobs,
        send_to_matching_jobs,
    )
    from streams.cli.submissions import validate_event
    from streams.client.queries import ACTIVE_STATES
    from streams.runtime.text import escape_control_characters
    from streams.settings.loading import load_settings

    match, kafka = get_match(jobs, filters), load_settings(config, {"kafka.broker": broker}).kafka
    if match:
        event = validate_event({"type": "jobs.cancelled", "match": match, "pool": pool}, "the flags")
        match_count, warning = send_to_matching_jobs(kafka, url, event)
        click.echo(json.dumps({"matches": match_count}) if as_json else describe_matches("cancel", match_count))
        if warning:
            click.echo(warning, err=True)
        return
    events = [validate_event({"type": "job.cancelled", "job": job, "pool": pool}, "the arguments") for job in jobs]
    states, warning = send_to_known_jobs(kafka, pool, events, url)
    if as_json:
        previous_states = {job: state or "unknown" for job, state in states.items()}
        click.echo(json.dumps({"jobs": [{"job": job, "was": previous_states.get(job)} for job in jobs]}))
    for job in () if as_json else jobs:
        if job not in states or states[job] in ACTIVE_STATES:
            click.echo(escape_control_characters(f"Sent the cancel of {job}."))
        elif states[job]:
            click.echo(escape_control_characters(f"{job} had already ended: it is {states[job]}."))
    if warning:
        click.echo(warning, err=True)
    if error := describe_unknown_jobs(pool, states):
        raise click.ClickException(error)
