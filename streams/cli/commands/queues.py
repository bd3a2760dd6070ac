from typing import Any

import click

from streams.cli.listing import limit_options, print_list
from streams.cli.options import json_option, pool_option, url_option

SHARE_COLUMNS = {"SHARE NOW": "current_share", "AVERAGE SHARE": "share", "FAIR SHARE": "fair_share"}
HEADER = ("QUEUE", "WEIGHT", *SHARE_COLUMNS, "RUNNING", "WAITING", "IN USE", "GUARANTEE", "LIMIT")


@click.command()
@limit_options
@pool_option
@url_option
@json_option
def command(**list_options: Any) -> None:
    """List queues with their current, average and fair shares."""
    print_list("queues", {}, HEADER, _format_row, right_aligned=HEADER[1:7], **list_options)


def _format_row(queue: dict[str, Any]) -> list[object]:
    from streams.runtime.text import format_resources

    shares = (f"{queue[field]:.1%}" for field in SHARE_COLUMNS.values())
    use, guarantee = ({name: amount or None for name, amount in queue[field].items()} for field in ("use", "guarantee"))
    amounts = (
        format_resources(quantities["cpu"], quantities["memory"], quantities["gpu"], show_zeros=True)
        for quantities in (use, guarantee, queue["limit"])
    )
    return [queue["queue"], f"{queue['weight']:g}", *shares, f"{queue['running']:,}", f"{queue['waiting']:,}", *amounts]
