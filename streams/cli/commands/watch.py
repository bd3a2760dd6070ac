from pathlib import Path
from typing import Any

import click

from streams.cli.options import broker_option, config_option, json_option


@click.command()
@click.argument("jobs", nargs=-1)
@click.option("--from-start", is_flag=True, help="Begin with the oldest decision that Kafka keeps.")
@click.option("--pool", help="Only this pool.")
@click.option("--rejected", is_flag=True, help="Show all rejected records, with reasons, instead of decisions.")
@broker_option
@config_option
@json_option
def command(
    jobs: tuple[str, ...],
    from_start: bool,
    pool: str | None,
    rejected: bool,
    broker: str | None,
    config: Path | None,
    as_json: bool,
) -> None:
    """Stream decisions until Ctrl-C. With JOBS, show all their decisions and exit when they have ended."""
    from collections import OrderedDict

    import orjson

    from streams.cli.decisions import format_decision
    from streams.kafka.follow import follow_topic
    from streams.kafka.topics import Topics
    from streams.runtime.signals import run_interruptible, stop_on_signal
    from streams.runtime.text import escape_control_characters
    from streams.settings.loading import load_settings

    if rejected and (jobs or pool):
        raise click.UsageError("--rejected shows every rejected record: it takes no JOBS or --pool.")
    kafka = load_settings(config, {"kafka.broker": broker}).kafka
    topic = Topics(kafka).rejected if rejected else Topics(kafka).decisions
    unended_jobs, seen_ids = set(jobs), OrderedDict[Any, None]()

    def print_record(value: bytes) -> None:
        try:
            body = orjson.loads(value)
            record_id = "{topic}/{partition}@{offset}#{index}".format_map(body) if rejected else str(body["id"])
        except (ValueError, KeyError, TypeError):
            click.echo(f"Skipped a record of {topic} that Lowtide did not write.", err=True)
            return
        if record_id in seen_ids or (jobs and body.get("job") not in jobs) or (pool and body.get("pool") != pool):
            return
        seen_ids[record_id] = None  # duplicates arrive shortly after a restart
        if len(seen_ids) > 100_000:
            seen_ids.popitem(last=False)
        click.echo(
            value
            if as_json
            else escape_control_characters(f"{record_id}  {body.get('reason')}")
            if rejected
            else format_decision(body)
        )
        if body.get("type") in ("end", "reject"):
            unended_jobs.discard(str(body.get("job")))
        elif jobs and body.get("type") != "stop":  # the id is in use again; an ended job can still get a `stop`
            unended_jobs.add(body["job"])

    async def stream_records() -> None:
        async with follow_topic(kafka, topic, from_start or rejected or bool(jobs)) as follower:
            if jobs:
                async for values in follower.read_backlog():
                    for value in values:
                        print_record(value)
            while unended_jobs or not jobs:
                for value in await follower.poll_values():
                    print_record(value)

    with stop_on_signal():
        run_interruptible(stream_records())
