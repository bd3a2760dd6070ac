"""The last step of `submit` and `resubmit`: sends the events, prints the outcome, and optionally waits."""

import json
import time
from collections.abc import Sequence
from typing import Any

import click

from streams.cli.checked_events import compute_digests_by_pool, send_submits
from streams.client.job_fields import get_command
from streams.runtime.text import escape_control_characters
from streams.settings.kafka import KafkaSettings


def submit_and_report(
    kafka: KafkaSettings,
    events: Sequence[dict[str, Any]],
    *,
    check_ids: bool,
    check_pools: bool,
    wait: bool,
    as_json: bool,
) -> None:
    """Send `events`. With `wait`, standard output is left to the job, and the process exits with its status."""
    jobs = [event["job"] for event in events if event["type"] == "job.submitted"]
    digests_by_pool = compute_digests_by_pool(events) if wait else {}
    if wait and len(digests_by_pool) != 1:
        raise click.UsageError("--wait needs at least one `job.submitted` event, and all in one pool.")
    submit_time = time.time()
    warning = send_submits(kafka, events, check_ids, check_pools)
    if as_json and not wait:
        click.echo(json.dumps({"events": len(events), "jobs": jobs}))
    elif len(events) == len(jobs) == 1:
        hint = "" if wait else " `lowtide logs`, `wait` and `explain` take that id."
        click.echo(f"Submitted {escape_control_characters(jobs[0])}.{hint}", err=wait)
    else:
        click.echo(f"Sent {len(events):,} event{'s' * (len(events) != 1)}.", err=wait)
    if warning:
        click.echo(warning, err=True)
    for pool, digests in digests_by_pool.items():
        from streams.cli.waiting import attach_and_exit

        has_output = any(map(get_command, events))
        # A repeat of a submit with a given id attaches to the existing job, whose output may be older.
        attach_and_exit(kafka, pool, dict(digests), has_output, None if check_ids else submit_time, as_json)
