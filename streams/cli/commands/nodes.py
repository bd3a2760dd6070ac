from typing import Any

import click

from streams.cli.listing import limit_options, print_list
from streams.cli.options import json_option, pool_option, url_option

HEADER = (
    "NODE",
    "STATUS",
    "REGION",
    "GPU MODEL",
    "CPU FREE",
    "MEMORY FREE",
    "GPU FREE",
    "LOAD",
    "PEAK",
    "JOBS",
    "MAINTENANCE (UTC)",
)


@click.command()
@click.argument("words", nargs=-1)
@click.option("--region", default="", help="Only this region.")
@click.option("--status", default="", help="Only this status, such as up, down, silent or drained.")
@limit_options
@pool_option
@url_option
@json_option
def command(words: tuple[str, ...], region: str, status: str, **list_options: Any) -> None:
    """List nodes and their free capacity. WORDS search the name, region and GPU model.

    LOAD is the latest CPU load and PEAK its forecast peak for 15 minutes, both without bronze jobs.
    """
    query = {"q": " ".join(words), "region": region, "status": status.lower()}
    print_list("nodes", query, HEADER, _format_row, right_aligned=HEADER[4:-1], **list_options)


def _format_row(node: dict[str, Any]) -> list[object]:
    from policies.contract.values import format_bytes

    free = node["free"]
    return [
        *(node[field] for field in ("node", "status", "region", "gpu_model")),
        f"{free['cpu']:g}/{node['cpu']:g}",
        f"{format_bytes(max(free['memory'], 0))}/{format_bytes(node['memory'])}",
        f"{free['gpu']:g}/{node['gpu']}" if node["gpu"] else None,
        *(node["load"] and f"{node['load'][field]:.0%}" for field in ("last", "peak")),
        len({allocation["job"] for allocation in node["running"]}),
        _format_windows(node.get("maintenance")),
    ]


def _format_windows(windows: list[dict[str, Any]] | None) -> str | None:
    from streams.runtime.text import format_timestamp

    if not windows:
        return None
    remainder = f", and {len(windows) - 1} more" if len(windows) > 1 else ""
    return f"{format_timestamp(windows[0]['start'])} to {format_timestamp(windows[0]['end']) or 'resume'}{remainder}"
