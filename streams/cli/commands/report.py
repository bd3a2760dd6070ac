from datetime import datetime

import click

from streams.cli.options import json_option, pool_option, url_option

DATE = click.DateTime(["%Y-%m-%d", "%Y-%m"])
SAVINGS_GROUPS = (["queue"], ["region"], ["month"])  # `GET /savings` has rows for these


@click.command()
@click.option(
    "--by",
    "groupings",
    multiple=True,
    metavar="FIELDS",
    help="A row for each combination of queue, user, region or month, as in queue,month.  [default: queue]",
)
@click.option("--since", type=DATE, metavar="DATE", help="From the start of this day or month in UTC, as in 2027-03.")
@click.option("--until", type=DATE, metavar="DATE", help="To the start of this day or month in UTC.")
@click.option("--job", help="One job, in place of the pool. Jobs are remembered for 7 days after they end.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV, with every column.")
@pool_option
@url_option
@json_option
def command(
    groupings: tuple[str, ...],
    since: datetime | None,
    until: datetime | None,
    job: str | None,
    as_csv: bool,
    pool: str,
    url: str,
    as_json: bool,
) -> None:
    """Show core-hours, GPU-hours, energy, carbon and cost, and the savings by deferring, moving and slowing jobs."""
    import json

    from policies.queries.read_models.carbon import REPORT_GROUPS
    from streams.cli.savings import format_csv, format_savings_table
    from streams.http.client import get_json, quote_path_segment

    groups = list(dict.fromkeys(name.strip() for names in groupings or ["queue"] for name in names.split(",")))
    period = {name: date.date().isoformat() for name, date in (("since", since), ("until", until)) if date}
    if as_csv and as_json:
        raise click.UsageError("Give either --csv or --json.")
    if unknown := [name for name in groups if name not in REPORT_GROUPS]:
        raise click.BadParameter(f"{unknown[0]!r} is not one of {', '.join(REPORT_GROUPS)}.", param_hint="--by")
    if job is not None:
        if period:
            raise click.UsageError("--job shows the whole job: leave out --since and --until.")
        view = total = get_json(url, f"/jobs/{quote_path_segment(job)}/explain", pool=pool)["plan"].get("used")
        groups, rows = ["job"], [{"job": job, **view}] if view else []
    elif groups in SAVINGS_GROUPS and not period:
        view = total = get_json(url, "/savings", pool=pool)
        rows = view[f"{groups[0]}s"]
    else:
        view = get_json(url, "/report", pool=pool, by=",".join(groups), **period)
        rows, total = view["rows"], view["total"]
        for note in view["notes"]:
            click.echo(note, err=True)
    if as_json:
        click.echo(json.dumps(view))
    elif as_csv:
        click.echo(format_csv(groups, rows), nl=False)
    elif rows:
        click.echo("\n".join(format_savings_table(groups, rows, total)))
    else:
        click.echo("Nothing ran in that period." if period else "Nothing has run yet.")
