import sys
import time
import uuid
from pathlib import Path
from typing import Any

import click

from streams.cli.job_options import JobCommand, get_command_args, job_options, select_given_flags, wait_option
from streams.cli.options import broker_option, config_option, json_option, url_option


@click.command(cls=JobCommand)
@click.argument("files", nargs=-1, type=click.Path(exists=True, dir_okay=False, allow_dash=True, path_type=Path))
@wait_option
@job_options()
@click.option("--pool", help="The pool of nodes. [default: default]")
@click.option("--new-pool", is_flag=True, help="Submit even if the pool has no nodes or jobs yet.")
@click.option("--dry-run", is_flag=True, help="Preview the decisions, and send nothing.")
@broker_option
@url_option
@config_option
@json_option
def command(
    files: tuple[Path, ...],
    wait: bool,
    dry_run: bool,
    new_pool: bool,
    broker: str | None,
    url: str,
    config: Path | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Submit one job from flags, or events from FILES or stdin.

    \b
    lowtide submit --wait -- python train.py
    lowtide submit --gpu 1 --runtime 2h --deadline 6h -- python train.py
    lowtide submit events.jsonl
    """
    from streams.cli.submissions import build_submit_event, read_submissions
    from streams.settings.loading import load_settings

    command_args, flags = get_command_args(), select_given_flags(flags)
    if wait and dry_run:
        raise click.UsageError("Give either --wait or --dry-run.")
    if files and (flags or command_args):
        raise click.UsageError("Give either files of events or one job's flags and command, not both.")
    if not (files or flags or command_args) and sys.stdin.isatty():
        raise click.UsageError("Give files of events, or a job such as: lowtide submit --cpu 2 -- python train.py")
    kafka = load_settings(config, {"kafka.broker": broker}).kafka
    if flags or command_args:
        prefix = kafka.get_job_prefix(kafka.team)
        events = [build_submit_event(flags, command_args, time.time(), uuid.uuid4().hex[:8], prefix)]
    else:
        events = read_submissions(files or (Path("-"),))
    if dry_run:
        jobs = [event for event in events if event["type"] == "job.submitted"]
        return _print_previews(url, jobs, len(events) - len(jobs), as_json)
    from streams.cli.submit_reporting import submit_and_report

    has_generated_id = bool(flags or command_args) and "job" not in flags
    if "deadline" in flags and not flags.keys() & {"runtime", "time_limit"} and not as_json:
        click.echo("With no --runtime it starts at once, unless earlier runs show how long it takes.", err=True)
    return submit_and_report(
        kafka, events, check_ids=not has_generated_id, check_pools=not new_pool, wait=wait, as_json=as_json
    )


def _print_previews(url: str, jobs: list[dict[str, Any]], other_event_count: int, as_json: bool) -> None:
    import json

    from streams.cli.explanations import format_preview
    from streams.http.client import request_preview

    if not jobs:
        raise click.UsageError("--dry-run needs a `job.submitted` event, and these hold none.")
    for job in jobs:
        view = request_preview(url, job)
        click.echo(json.dumps(view) if as_json else "\n".join([*format_preview(view), ""]))
    caveat = " Each job was weighed alone, against the pool as it is now." if other_event_count or len(jobs) > 1 else ""
    if caveat or not as_json:
        click.echo(f"Nothing was sent.{caveat}", err=as_json)
