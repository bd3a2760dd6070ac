"""Prints benchmark results."""

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str | float]]) -> None:
    table = Table(*headings, box=None)
    for row in rows:
        table.add_row(*(cell if isinstance(cell, str) else f"{cell:,.{0 if cell >= 100 else 2}f}" for cell in row))
    Console(width=140).print(table)
