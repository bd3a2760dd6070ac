"""`lowtide forecast`"""

from pathlib import Path

import click

from streams.cli.history_options import HistoryLoader, check_output_path, history_options, model_option
from streams.cli.options import NEW_FILE


@click.command()
@click.argument("history")
@click.option("--out", type=NEW_FILE, help="CSV, or Parquet by file extension. [default: CSV on standard output]")
@model_option
@history_options
def command(history: str, out: Path | None, model: Path | None, reader: HistoryLoader) -> None:
    """Forecast the 15 minutes after the end of each series.

    HISTORY is CSV or Parquet with unique_id, ds and a column for each metric; or prometheus, or influxdb.
    """
    check_output_path(out, history)
    load_history = reader.load_history(history)
    from rich.console import Console

    from streams.history import Model, forecast
    from streams.history.output import format_csv, write_forecasts

    with Console(stderr=True).status("Forecasting. The first run after an install also compiles."):
        forecasts = forecast(load_history, Model.load(model))
    if out is None or str(out) == "-":
        click.echo(format_csv(forecasts), nl=False)
        return
    write_forecasts(forecasts, out)
    counts = forecasts.drop_duplicates(["unique_id", "metric"])["model"].value_counts()
    model_counts = ", ".join(f"{count:,} by {name}" for name, count in counts.items())
    click.echo(f"Wrote forecasts of {counts.sum():,} series to {out}: {model_counts}.")
