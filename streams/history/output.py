"""Writes forecasts to files, and renders backtest reports as a table or a plot."""

import importlib.util
from pathlib import Path

import pandas as pd
import pyarrow
from rich.table import Table
from rich.text import Text

from forecasting.load.backtest.report import NETWORK_NAME, MetricReport
from policies.errors import LowtideError

FORMULA_PREFIX = r"^(?=[=+@\t\r]|-(?![\d.]+$))"  # a spreadsheet would evaluate such a cell as a formula
PLOT_EXTENSIONS = (".png", ".svg", ".pdf")
MAX_PLOTTED_METRICS = 12


def format_csv(forecasts: pd.DataFrame) -> str:
    names = {name: forecasts[name].str.replace(FORMULA_PREFIX, "'", regex=True) for name in ("unique_id", "metric")}
    has_whole_seconds = (forecasts["ds"].dt.microsecond == 0).all()
    date_format = "%Y-%m-%dT%H:%M:%SZ" if has_whole_seconds else "%Y-%m-%dT%H:%M:%S.%fZ"
    return forecasts.assign(**names).to_csv(index=False, date_format=date_format, float_format="%.6g")


def write_forecasts(forecasts: pd.DataFrame, path: Path) -> None:
    if path.suffix.lower() in (".parquet", ".pq"):
        with path.open("wb") as file:
            forecasts.to_parquet(file, index=False)
    else:
        path.touch()  # pyarrow's errors omit the path
        with pyarrow.output_stream(str(path)) as stream:  # compresses according to the file extension
            stream.write(format_csv(forecasts).encode())


def build_score_table(report: MetricReport) -> Table:
    overall = report.all_windows
    table = Table(
        "model",
        title=Text(
            f"{report.metric}: {report.series:,} series, {report.models[NETWORK_NAME].windows:,} windows compared"
        ),
        caption=f"The network's peak was exceeded in {overall.above_peak:.1%} of {overall.windows:,} windows.",
        title_justify="left",
        caption_justify="left",
    )
    for heading in ("MAE", "to ARIMA", "MAPE", "peak loss", "in band", "over peak"):
        table.add_column(heading, justify="right")
    arima_mae, best_mae = report.models["AutoARIMA"].mae, min(score.mae for score in report.models.values())
    for name, score in report.models.items():
        table.add_row(
            name,
            f"{score.mae:.4g}",
            f"{score.mae / arima_mae:.2f}" if arima_mae else "-",
            "-" if score.mape is None else f"{score.mape:.1%}",
            f"{score.peak_loss:.3g}",
            f"{score.in_band:.0%}",
            f"{score.above_peak:.1%}",
            style="bold" if score.mae == best_mae else None,
        )
    return table


def check_plot_path(path: Path) -> None:
    """Raise LowtideError if `path` has an unsupported extension or matplotlib is not installed."""
    if path.suffix.lower() not in PLOT_EXTENSIONS:
        raise LowtideError(f"The plot's file extension must be one of {', '.join(PLOT_EXTENSIONS)}.")
    if importlib.util.find_spec("matplotlib") is None:
        raise LowtideError("Plots need the plot extra: pip install '.[plot]'.")


def write_plot(reports: list[MetricReport], path: Path) -> None:
    from matplotlib.figure import Figure

    reports = reports[:MAX_PLOTTED_METRICS]
    figure = Figure(figsize=(11, 2.1 * len(reports)), layout="constrained")
    panels = (("mae", "mean error", 1), ("peak_loss", "loss of the peak", 1), ("above_peak", "% above the peak", 100))
    for report, row in zip(reports, figure.subplots(len(reports), 3, squeeze=False, sharey="row"), strict=True):
        colours = ["#0b7285" if name == NETWORK_NAME else "#adb5bd" for name in report.models]
        for axes, (field, title, factor) in zip(row, panels, strict=True):
            values = [factor * getattr(score, field) for score in report.models.values()]
            axes.bar_label(axes.barh(list(report.models), values, color=colours), fmt="%.3g", padding=3)
            axes.set_title(f"{report.metric}: {title}", loc="left", parse_math=False)
            axes.spines[["top", "right", "bottom"]].set_visible(False)
            axes.set_xticks([])
            axes.margins(x=0.25)
        row[0].invert_yaxis()
        row[2].axvline(1, color="#c92a2a", linestyle=":")
    figure.savefig(path, dpi=130)
