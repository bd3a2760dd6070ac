from pathlib import Path
from typing import Any

import click

from streams.cli.options import broker_option, config_option, json_option, pool_option
from streams.cli.time_options import TIME_OR_AGO


@click.command()
@click.option("--since", type=TIME_OR_AGO, default="7d", show_default=True, help="A time, or a duration ago.")
@click.option("--jobs", default=5, type=click.IntRange(0), show_default=True, help="Show this many that differ most.")
@pool_option
@broker_option
@config_option
@json_option
def command(since: float, jobs: int, pool: str, broker: str | None, config: Path | None, as_json: bool) -> None:
    """Compare the decisions of `serve --shadow` with actual outcomes."""
    import asyncio
    import json

    from streams.offline.comparison_tables import format_comparison, format_measure
    from streams.offline.shadow_report import build_shadow_report
    from streams.runtime.text import format_table, format_timestamp
    from streams.settings.loading import load_settings
    from streams.worker.shadow.instance import build_shadow_flags

    flags = {"kafka.broker": broker}
    report = asyncio.run(
        build_shadow_report(load_settings(config, flags | build_shadow_flags(config, flags)), pool, since)
    )
    if as_json:
        click.echo(json.dumps(report))
        return
    lines = [
        "Of {compared:,} jobs that have finished on both sides, the shadow started {earlier:,} earlier and {later:,} "
        "later, and put {other_region:,} in another region.".format_map(report),
        *(f"Left out {count:,}: {reason}." for reason, count in report["left_out"].items()),
    ]
    if estimated_count := report["start_estimated"]:
        lines.append(
            f"The real start of {estimated_count:,} is estimated, since nothing reported it: send `job.started`."
        )
    if report["compared"]:
        lines += ["", *format_comparison(report["measures"], "real", "shadow")]

    def get_difference(job: dict[str, Any]) -> tuple[float, float]:
        real, shadow = job["real"]["carbon_kg"], job["shadow"]["carbon_kg"]
        return 0 if real is None or shadow is None else abs(real - shadow), abs(job["start_shift_s"])

    rows = [
        [job["job"]]
        + [
            cell
            for side in (job["real"], job["shadow"])
            for cell in (
                format_timestamp(side["start"]),
                side["region"],
                format_measure("carbon_kg", side["carbon_kg"]),
            )
        ]
        for job in sorted(report["jobs"], key=get_difference, reverse=True)[:jobs]
    ]
    if rows:
        lines += [
            "",
            *format_table(["job", "real start", "in", "kg", "shadow start", "in", "kg"], rows, right_aligned=["kg"]),
        ]
    click.echo("\n".join(lines))
