"""Text formatting for terminals. Control characters in user-supplied text are escaped."""

from collections.abc import Container, Iterable, Sequence

from policies.contract.values import format_bytes, format_duration, parse_time


def escape_control_characters(text: object) -> str:
    """Return `text` as a string with non-printable characters replaced by escape sequences."""
    text = str(text)
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def format_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], right_aligned: Container[str] = ()
) -> list[str]:
    """Return `header` and one line per row, unstyled and never wrapped or truncated, so that scripts can parse them.

    `right_aligned` contains the titles of the right-aligned columns. Empty cells are shown as "-".
    """
    cells = (["-" if cell in (None, "") else escape_control_characters(cell) for cell in row] for row in rows)
    columns = [_pad_column(column, column[0] in right_aligned) for column in zip(header, *cells, strict=True)]
    return ["  ".join(row).rstrip() for row in zip(*columns, strict=True)]


def _pad_column(cells: Sequence[str], is_right_aligned: bool) -> list[str]:
    """Pad `cells` to one display width. A `rich` table does the same about 100 times more slowly."""
    from rich.cells import cell_len  # imported lazily: `--help`, `submit` and `explain` must start without rich

    widths = [len(cell) if cell.isascii() else cell_len(cell) for cell in cells]
    column_width = max(widths)
    paddings = (" " * (column_width - width) for width in widths)
    return [
        padding + cell if is_right_aligned else cell + padding for cell, padding in zip(cells, paddings, strict=True)
    ]


def format_timestamp(timestamp: str | None) -> str:
    return timestamp[:16].replace("T", " ") if timestamp else ""


def format_relative_time(timestamp: str, now: str) -> str:
    seconds = parse_time(timestamp) - parse_time(now)
    if abs(seconds) < 1:
        return "now"
    return f"in {format_duration(seconds)}" if seconds > 0 else f"{format_duration(-seconds)} ago"


def format_resources(
    cpu: float | None, memory: float | None, gpu: float | None, replicas: int = 1, show_zeros: bool = False
) -> str:
    """Return a resource summary such as `2 x (4 CPU, 1 GPU)`. Amounts of 0 are omitted unless `show_zeros` is set."""
    formatters = ((cpu, "{:,g} CPU".format), (memory, format_bytes), (gpu, "{:,g} GPU".format))
    per_replica = ", ".join(
        formatter(amount) for amount, formatter in formatters if amount is not None and (amount or show_zeros)
    )
    return f"{replicas} x ({per_replica})" if replicas > 1 else per_replica
