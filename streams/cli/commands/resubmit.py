from pathlib import Path
from typing import Any

import click

from streams.cli.completion import build_completer
from streams.cli.job_options import JobCommand, get_command_args, job_options, select_given_flags, wait_option
from streams.cli.options import broker_option, config_option, json_option, pool_option, url_option


@click.command(cls=JobCommand)
@click.argument("original_job", metavar="JOB", shell_complete=build_completer("job", order="newest"))
@click.option("--failed", "failed_only", is_flag=True, help="Of an array, only the tasks that did not finish.")
@wait_option
@job_options()
@pool_option
@broker_option
@url_option
@config_option
@json_option
def command(
    original_job: str,
    failed_only: bool,
    wait: bool,
    pool: str,
    broker: str | None,
    url: str,
    config: Path | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Submit a job again under a new id, with changes.

    Options replace its fields, and a COMMAND replaces its command. A deadline keeps its distance from the submit.

    \b
    lowtide resubmit train-1f3a9c20 --memory 64Gi
    lowtide resubmit sweep --failed
    """
    import time
    from functools import partial

    from streams.cli.submissions import convert_flags, validate_event
    from streams.cli.submit_reporting import submit_and_report
    from streams.client.resubmission import Resubmission
    from streams.client.sending import run_session
    from streams.http.client import request_job
    from streams.settings.loading import load_settings

    changes = convert_flags(select_given_flags(flags), get_command_args(), time.time())
    kafka, fetch_detail = load_settings(config, {"kafka.broker": broker}).kafka, partial(request_job, url, pool)
    fields = run_session(
        kafka,
        lambda session: Resubmission(session, kafka, pool, original_job, fetch_detail).build_fields(
            changes, failed_only
        ),
    )
    event = validate_event({"type": "job.submitted"} | fields, "the flags")
    submit_and_report(kafka, [event], check_ids="job" in changes, check_pools=False, wait=wait, as_json=as_json)
