from typing import Any, get_args

import click

from policies.contract.values import format_duration
from policies.state.lifecycle import JobState
from streams.cli.completion import build_completer
from streams.cli.job_options import match_options
from streams.cli.job_status import describe_array_progress, describe_failure_cause
from streams.cli.listing import limit_options, print_list
from streams.cli.options import json_option, pool_option, url_option

HEADER = ("JOB", "STATE", "QUEUE", "USER", "TIER", "REQUEST", "REGION", "SUBMITTED (UTC)", "START (UTC)")


@click.command()
@click.argument("words", nargs=-1)
@click.option("--state", "states", multiple=True, type=click.Choice(get_args(JobState), case_sensitive=False))
@match_options
@click.option("--array", metavar="JOB", shell_complete=build_completer("job"), help="List this array's tasks.")
@limit_options
@pool_option
@url_option
@json_option
def command(words: tuple[str, ...], states: tuple[str, ...], **options: Any) -> None:
    """List jobs, newest first. Each of WORDS must occur in a job's id, name, user or queue."""
    query = {"q": " ".join(words), "state": ",".join(states)}
    query |= {name: options.pop(name) or "" for name in ("queue", "user", "name", "pattern", "array")}
    print_list("jobs", query, HEADER, _format_row, fixed_parameters={"order": "newest"}, **options)


def _format_row(job: dict[str, Any]) -> list[object]:
    from streams.runtime.text import format_resources, format_timestamp

    lateness = job.get("late_seconds") and f"{format_duration(job['late_seconds'])} late"
    if array := job.get("array"):
        details = [describe_array_progress(array), job["state"] != "running" and job["code"]]
    else:
        exit_status = job["state"] == "failed" and job.get("exit_code") and f"status {job['exit_code']}"
        details = [job["code"], describe_failure_cause(job), exit_status]
    remarks = ", ".join(filter(None, (*details, lateness)))
    state = f"{job['state']} ({remarks})" if remarks else job["state"]
    start = (
        job["until"] and f"about {format_timestamp(job['until'])}"
        if job["state"] == "waiting"
        else format_timestamp(job["started"])
    )
    request = format_resources(job["cpu"], job["memory"], job["gpu"], job["replicas"])
    return [
        job["job"],
        state,
        job["queue"],
        job["user"],
        job["tier"],
        request,
        job["region"],
        format_timestamp(job["submitted"]),
        start,
    ]
