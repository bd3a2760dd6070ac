"""Options of the commands that read load history, and the loader that they configure."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from policies.errors import LowtideError
from streams.cli.options import EXISTING_FILE, config_option

if TYPE_CHECKING:
    from forecasting.load.series import LoadSeries
    from streams.history import LoadHistory

METRIC_STORES = ("prometheus", "influxdb")

model_option = click.option(
    "--model", type=EXISTING_FILE, help="Weights from `lowtide train`. [default: those shipped]"
)

_FLAGS = (
    click.option("--metric", "metrics", multiple=True, help="Use only this metric. May be repeated."),
    click.option("--day-first/--month-first", default=None, help="How to read a date such as 01/02/2027."),
    click.option("--decimal", type=click.Choice([".", ","]), help="The decimal mark, where 1,234 could be either."),
    click.option("--timezone", help="The zone of times that have no offset. [default: the header's, or UTC]"),
    click.option("--since", default="7d", show_default=True, help="How far back to read prometheus or influxdb."),
    config_option,
)


@dataclass(frozen=True, slots=True)
class HistoryLoader:
    metrics: tuple[str, ...]
    day_first: bool | None
    decimal: str | None
    timezone: str | None
    since: str
    config: Path | None

    def load_history(self, name: str) -> "LoadHistory":
        """Return the history from the file or metric store called `name`."""
        if name not in METRIC_STORES and not Path(name).is_file():
            raise LowtideError(
                f"{name} is not a file. Give a CSV or Parquet file, or one of: {', '.join(METRIC_STORES)}."
            )
        from streams.formats.tables import ParseOptions
        from streams.history.reading import read_history

        source = self._query_store(name) if name in METRIC_STORES else name
        history = read_history(source, ParseOptions(self.day_first, self.decimal, self.timezone), self.metrics)
        if history.skipped_columns:
            click.echo(f"Left out, as they are not measurements: {', '.join(history.skipped_columns)}.", err=True)
        for metric, unit in history.converted_units.items():
            click.echo(f"{metric} is in {unit}.", err=True)
        return history

    def load_series(self, name: str) -> "Sequence[LoadSeries]":
        return self.load_history(name).series

    def _query_store(self, store: str) -> Any:
        from policies.contract.values import parse_duration
        from streams.connectors.history.frames import fetch_history
        from streams.settings.loading import load_settings

        return fetch_history(store, load_settings(self.config).connectors, span_seconds=parse_duration(self.since))


def history_options(function: Callable[..., None]) -> Callable[..., None]:
    """Add the history options to `function`, which receives them as one `reader` argument."""

    @wraps(function)
    def call_with_reader(**flags: Any) -> None:
        reader = HistoryLoader(*(flags.pop(name) for name in HistoryLoader.__slots__))
        function(reader=reader, **flags)

    command: Callable[..., None] = call_with_reader
    for flag in reversed(_FLAGS):
        command = flag(command)
    return command


def check_output_directory(path: Path | None) -> None:
    """Raise LowtideError if the parent directory of `path` does not exist, before any long computation."""
    if path is not None and not path.parent.is_dir():
        raise LowtideError(f"The directory {path.parent} does not exist.")


def check_output_path(path: Path | None, *histories: str) -> None:
    check_output_directory(path)
    if (
        path is not None
        and path.exists()
        and any(Path(history).exists() and path.samefile(history) for history in histories)
    ):
        raise LowtideError(f"{path} is the history itself, and would be overwritten. Give another name.")
