"""Options and output shared by the list commands."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])
DEFAULT_ROW_LIMIT = 50


def limit_options(command: F) -> F:
    limit = click.option(
        "--limit",
        type=click.IntRange(1),
        help=f"At most this many. [default: {DEFAULT_ROW_LIMIT} in a table, all as JSON]",
    )
    return limit(click.option("--all", "show_all", is_flag=True, help="No limit.")(command))


def print_list(
    resource: str,
    filters: Mapping[str, str],
    header: Sequence[str],
    format_row: Callable[[dict[str, Any]], Sequence[object]],
    *,
    limit: int | None,
    show_all: bool,
    pool: str,
    url: str,
    as_json: bool,
    right_aligned: Sequence[str] = (),
    fixed_parameters: Mapping[str, str] | None = None,
) -> None:
    """Fetch the `resource` list that matches `filters`, and print it as a table or as a JSON array."""
    import json

    from streams.http.client import iter_paginated_items
    from streams.runtime.text import escape_control_characters, format_table

    if limit and show_all:
        raise click.UsageError("Give either --limit or --all.")
    limit = limit or (None if show_all or as_json else DEFAULT_ROW_LIMIT)
    query = {"pool": pool, **filters, **(fixed_parameters or {})}
    items = list(iter_paginated_items(url, resource, limit and limit + 1, query))
    if as_json:
        click.echo(json.dumps(items[:limit]))
    elif not items:
        click.echo(
            escape_control_characters(
                f"No {resource} match." if any(filters.values()) else f"Pool {pool} has no {resource}."
            )
        )
    else:
        title, *lines = format_table(header, map(format_row, items[:limit]), right_aligned)
        click.echo("\n".join([click.style(title, bold=True), *lines]))
    if limit and len(items) > limit and not as_json:
        click.echo(f"These are the first {limit:,}: --all shows every one.", err=True)
