"""`lowtide backtest`"""

from pathlib import Path

import click

from streams.cli.history_options import HistoryLoader, check_output_path, history_options, model_option
from streams.cli.options import NEW_FILE, json_option


@click.command()
@click.argument("history")
@click.option("--windows", type=click.IntRange(1), default=500, show_default=True, help="Windows compared, per metric.")
@click.option("--series", type=click.IntRange(1), default=16, show_default=True, help="Series that they come from.")
@click.option("--plot", type=NEW_FILE, help="Also draw the scores, as PNG, SVG or PDF.")
@json_option
@model_option
@history_options
def command(
    history: str, windows: int, series: int, plot: Path | None, as_json: bool, model: Path | None, reader: HistoryLoader
) -> None:
    """Score the load model against baselines on your history.

    Forecast origins are in the last fifth of HISTORY: a CSV or Parquet file, prometheus or influxdb.
    """
    import orjson
    from rich.console import Console

    from streams.history import Model, backtest
    from streams.history.output import build_score_table, check_plot_path, write_plot

    if plot:
        check_output_path(plot, history)
        check_plot_path(plot)
    load_history = reader.load_history(history)
    with Console(stderr=True).status("Fitting the baselines"):
        reports = backtest(load_history, Model.load(model), windows=windows, series=series)
    if untested := {load_series.metric for load_series in load_history.series} - {report.metric for report in reports}:
        click.echo(f"Too little history to test: {', '.join(sorted(untested))}.", err=True)
    if as_json:
        click.echo(orjson.dumps({"metrics": reports}, option=orjson.OPT_INDENT_2))
    else:
        Console().print(*map(build_score_table, reports))
    if plot:
        write_plot(reports, plot)
