from pathlib import Path

import click

from streams.cli.completion import build_completer
from streams.cli.options import broker_option, config_option, pool_option, url_option


@click.command()
@click.argument("nodes", nargs=-1, required=True, shell_complete=build_completer("node"))
@click.option("--start", metavar="WHEN", help="A time, or a duration from now. [default: now]")
@click.option("--end", metavar="WHEN", help="A time, or a duration from now. [default: `lowtide resume`]")
@pool_option
@broker_option
@url_option
@config_option
def command(
    nodes: tuple[str, ...],
    start: str | None,
    end: str | None,
    pool: str,
    broker: str | None,
    url: str,
    config: Path | None,
) -> None:
    """Take nodes out of service, now or for a maintenance window.

    A drained node gets no new jobs, and its pausable jobs are stopped. Until --start, it gets only jobs that are
    expected to end by then.

    \b
    lowtide drain gpu-7 --start 2027-03-06T08:00:00Z --end 2027-03-06T12:00:00Z
    """
    import time

    from policies.contract.values import parse_time
    from streams.cli.checked_events import send_to_known_names
    from streams.cli.submissions import resolve_time, validate_event
    from streams.runtime.text import escape_control_characters
    from streams.settings.loading import load_settings

    now = time.time()
    window = {name: resolve_time(text, now) for name, text in (("start", start), ("end", end)) if text is not None}
    events = [
        validate_event({"type": "node.drain", "node": node, "pool": pool} | window, "the flags") for node in nodes
    ]
    if "end" in window and parse_time(window["end"]) <= now:
        raise click.UsageError(f"--end {window['end']} is in the past.")
    warning = send_to_known_names(load_settings(config, {"kafka.broker": broker}).kafka, url, "node", events)
    period = f"from {window.get('start', 'now')} until {window.get('end', '`lowtide resume`')}"
    click.echo(escape_control_characters(f"Sent the drain of {', '.join(nodes)}, {period}."))
    if warning:
        click.echo(warning, err=True)
