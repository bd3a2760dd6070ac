"""`lowtide import`"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from streams.cli.options import EXISTING_FILE, NEW_FILE, json_option

if TYPE_CHECKING:
    from datetime import tzinfo


@click.command()
@click.argument("log", type=EXISTING_FILE)
@click.option("--out", type=NEW_FILE, required=True, help="The event file to write.")
@click.option(
    "--grid", "grids", type=EXISTING_FILE, multiple=True, help="CSV of carbon intensity, price or both. Repeatable."
)
@click.option("--region", help="Which region of the grid files to use, if they hold several.")
@click.option("--max-delay", default="6h", show_default=True, help="How long a job may be deferred; 0 for never.")
@click.option("--partition", "partitions", multiple=True, help="Defer only this partition's jobs. Repeatable.")
@click.option("--nodes", multiple=True, help="Such as 16:cpu=64,memory=256Gi,gpu=8. Repeatable. [default: inferred]")
@click.option("--start", help="Move the log in time, so that it starts on this date or at this time.")
@click.option(
    "--timezone", default="UTC", show_default=True, help="The zone in which sacct ran, such as Europe/Berlin."
)
@click.option("--day-ahead", is_flag=True, help="The prices were published the day before.")
@click.option("--grid-timezone", help="The zone of grid times without an offset. [default: the header's, or UTC]")
@click.option("--day-first/--month-first", default=None, help="How to read a date such as 01/02/2027.")
@click.option("--decimal", type=click.Choice([".", ","]), help="The grid files' decimal mark, where it is unclear.")
@click.option("--shards-per-gpu", type=click.IntRange(1), help="For jobs with gres/shard. [default: inferred]")
@json_option
def command(
    log: Path,
    out: Path,
    grids: tuple[Path, ...],
    region: str | None,
    max_delay: str,
    partitions: tuple[str, ...],
    nodes: tuple[str, ...],
    start: str | None,
    timezone: str,
    day_ahead: bool,
    grid_timezone: str | None,
    day_first: bool | None,
    decimal: str | None,
    shards_per_gpu: int | None,
    as_json: bool,
) -> None:
    """Convert a Slurm `sacct` or SWF job log to an event file.

    \b
    lowtide import jobs.txt --grid carbon.csv --out events.jsonl
    lowtide simulate events.jsonl --out decisions.jsonl
    """
    import orjson

    from streams.connectors.joblogs.importer import ImportOptions, import_log

    if out.exists() and any(out.samefile(input_path) for input_path in (log, *grids)):
        raise click.BadParameter("it is one of the input files", param_hint="--out")
    zone = _parse_timezone(timezone)
    table_format = {"timezone": grid_timezone, "day_first": day_first, "decimal": decimal}
    delay, start_time = _parse_max_delay(max_delay), _parse_start_time(start, zone)
    choices = ImportOptions(
        grids, region, delay, partitions, nodes, start_time, zone, day_ahead, table_format, shards_per_gpu
    )
    summary = import_log(log, out, choices)
    click.echo(orjson.dumps(summary).decode() if as_json else _format_summary(summary, out))


def _parse_timezone(name: str) -> "tzinfo":
    from zoneinfo import ZoneInfo

    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise click.BadParameter("write a name such as Europe/Berlin", param_hint="--timezone") from None


def _parse_max_delay(text: str) -> float:
    from policies.contract.values import parse_duration

    try:
        return parse_duration(text)
    except ValueError as error:
        raise click.BadParameter(f"it {error}", param_hint="--max-delay") from None


def _parse_start_time(text: str | None, zone: "tzinfo") -> float | None:
    from datetime import datetime

    if text is None:
        return None
    try:
        start_time = datetime.fromisoformat(text)
        return (start_time if start_time.tzinfo else start_time.replace(tzinfo=zone)).timestamp()
    except (ValueError, OverflowError):
        raise click.BadParameter("write a date such as 2026-03-02, or an RFC 3339 time", param_hint="--start") from None


def _format_summary(summary: dict[str, Any], out: Path) -> str:
    import shlex

    from policies.contract.values import format_duration

    lines = [f"Read {summary['jobs']:,} jobs, submitted from {summary['first']} to {summary['last']}."]
    lines += [f"Left out {count:,} that {cause}." for cause, count in summary["skipped"].items()]
    lines += [f"Not read: {row}." for row in summary["unreadable_rows"]]
    lines += summary["notes"]
    inferred = " These are inferred from the log: give the real ones with --nodes." if summary["nodes_inferred"] else ""
    lines.append(f"Nodes: {', '.join(summary['nodes'])}.{inferred}")
    if summary["flexible_jobs"]:
        wait = format_duration(summary["max_delay"])
        lines.append(
            f"Assumed: {summary['flexible_jobs']:,} jobs may be held for up to {wait} (--max-delay, --partition)."
        )
    for signal, coverage in summary["coverage_by_signal"].items():
        percent = int(100 * coverage + 1e-9)  # rounded down, so that 100% means every job
        lines.append(f"Grid: {signal} of {summary['region']}, covering {percent}% of the jobs.")
    if not summary["signals"]:
        lines.append("Without --grid, a simulation shows waits and use, but no carbon or cost.")
    return "\n".join([*lines, f"Next: lowtide simulate {shlex.quote(str(out))} --out decisions.jsonl"])
