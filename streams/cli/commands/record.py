from pathlib import Path

import click

from streams.cli.options import NEW_FILE, broker_option, config_option, json_option
from streams.cli.time_options import DURATION, TIME_OR_AGO


@click.command()
@click.option("--out", type=NEW_FILE, required=True, help="The event file to write.")
@click.option("--since", type=TIME_OR_AGO, help="A time, or a duration ago. [default: 24h; with --seconds, now]")
@click.option("--until", type=TIME_OR_AGO, help="A time, or a duration ago. [default: now]")
@click.option("--seconds", type=DURATION, help="Wait this long, or until Ctrl-C, and record up to then.")
@click.option("--pool", help="Only this pool.")
@click.option("--payloads", is_flag=True, help="Keep the jobs' payloads, which a replay does not need.")
@broker_option
@config_option
@json_option
def command(
    out: Path,
    since: float | None,
    until: float | None,
    seconds: float | None,
    pool: str | None,
    payloads: bool,
    broker: str | None,
    config: Path | None,
    as_json: bool,
) -> None:
    """Record live input as an event file for `simulate`."""
    import asyncio
    import json
    import time

    from policies.contract.values import DAY, format_time
    from streams.offline.recording.record import record_events
    from streams.runtime.signals import stop_on_signal
    from streams.settings.loading import load_settings

    if seconds and until is not None:
        raise click.UsageError("Give --until or --seconds, not both.")
    settings, now = load_settings(config, {"kafka.broker": broker}), time.time()
    until = now + (seconds or 0) if until is None else until
    since = (now if seconds else min(until, now) - DAY) if since is None else since
    if since >= until:
        raise click.UsageError("--since must be before the end of the period.")
    temporary_path = out.with_name(f"{out.name}.part")  # so that a failure does not overwrite an earlier recording
    try:
        with temporary_path.open("wb") as file:
            if until > now:
                click.echo(f"Recording until {format_time(until)}. Ctrl-C ends it sooner.", err=True)
                with stop_on_signal():
                    time.sleep(until - now)
            counts = asyncio.run(record_events(settings, file, since, min(until, time.time()), pool, payloads))
        temporary_path.replace(out)
    finally:
        temporary_path.unlink(missing_ok=True)
    written = ", ".join(f"{count:,} {kind}" for kind, count in counts.items() if kind != "unusable")
    skipped = f" Left out {counts['unusable']:,} unusable records." if counts["unusable"] else ""
    click.echo(json.dumps(counts) if as_json else f"Wrote {out}: {written}.{skipped}")
