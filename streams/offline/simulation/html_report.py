"""Renders a simulation report as a self-contained HTML page."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape
from importlib.resources import files

import numpy as np

from policies.contract.events import Event
from policies.contract.values import HOUR, MINUTE, format_time
from policies.queries.read_models.carbon import LIMITS_TITLE
from streams.offline.comparison_tables import build_comparison_rows, format_canary_summary
from streams.offline.simulation.plots import compute_number_ticks, compute_time_ticks, render_figure
from streams.offline.simulation.run import SimulationResult
from streams.offline.simulation.summary import SimulationSummary
from streams.offline.simulation.table import build_report_rows
from streams.offline.simulation.trace import PLOT_POINT_COUNT, PlotSeries, SimulationTrace, build_grid_series

MAX_PROBLEMS_SHOWN = 20
CONTENT_SECURITY_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def render_html_report(
    name: str,
    flags: Sequence[str],
    results: Mapping[str, SimulationResult],
    summary: SimulationSummary,
    events: Sequence[Event],
) -> str:
    """Return the HTML page for `results` on the event file `name`. `flags` are the overrides to display."""
    first = next(iter(results.values()))
    traces = {run: result.trace for run, result in results.items() if result.trace and result.trace.end > 0}
    body = [f"<h1>Simulation of {escape(name)}</h1>"]
    if traces:
        start, end = min(trace.start for trace in traces.values()), max(trace.end for trace in traces.values())
        body.append(f"<p class=note>From {format_time(round(start))} to {format_time(round(end))}.</p>")
    body += [f"<p class=note>With <code>{escape(' '.join(flags))}</code></p>"] * bool(flags)
    if summary.saving:
        body.append(f"<p class=lead>{escape(summary.saving)}</p>")
    if summary.saving_limits:
        items = "".join(f"<li>{escape(sentence)}</li>" for sentence in summary.saving_limits)
        body += [f"<p>{LIMITS_TITLE}</p>", f"<ol>{items}</ol>"]
    body += [f"<p>{escape(note)}</p>" for note in (*first.unit_warnings, *summary.notes)]
    if traces:
        body += [
            "<div class=plots>",
            *_render_plots(traces, events, np.linspace(start, max(end, start + 1), PLOT_POINT_COUNT + 1)),
        ]
        body.append("</div>")
    body += ["<h2>Totals</h2>", _render_table(build_report_rows(summary.columns))]
    for view in first.canaries:
        body += ["<h2>Canary</h2>", f"<p>{escape(format_canary_summary(view))}</p>"]
        body.append(_render_table(build_comparison_rows(view["measures"], "control", "canary")))
    if first.problems:
        items = "".join(f"<li>{escape(problem)}</li>" for problem in first.problems[:MAX_PROBLEMS_SHOWN])
        body += [f"<h2>Refused events: {len(first.problems):,}</h2>", f"<ol>{items}</ol>"]
    style = files(__package__).joinpath("page.css").read_text("utf-8")
    head = (
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{CONTENT_SECURITY_POLICY}">'
        f"<title>Lowtide: {escape(name)}</title><style>{style}</style>"
    )
    main = "\n".join(body)
    return f'<!doctype html>\n<html lang="en"><head>{head}</head><body><main>\n{main}\n</main></body></html>\n'


def _render_plots(traces: Mapping[str, SimulationTrace], events: Sequence[Event], edges: np.ndarray) -> Iterator[str]:
    midpoints, runs = (edges[:-1] + edges[1:]) / 2, traces.items()
    for title, attribute in (("Carbon of ended jobs, kg CO2e", "carbon"), ("Electricity cost of ended jobs", "cost")):
        yield render_figure(
            title,
            edges,
            [PlotSeries(run, getattr(run_data, attribute).get_values(edges)) for run, run_data in runs],
            compute_time_ticks,
        )
    for title, attribute in (("Jobs running", "running"), ("Jobs waiting", "waiting")):
        yield render_figure(
            title,
            midpoints,
            [PlotSeries(run, getattr(run_data, attribute).compute_means(edges)) for run, run_data in runs],
            compute_time_ticks,
        )
    for title, signal in (("Carbon intensity, gCO2e/kWh", "carbon"), ("Electricity price, per MWh", "price")):
        yield render_figure(title, midpoints, build_grid_series(events, signal, edges), compute_time_ticks)
    shares = np.linspace(0, 100, 101)
    waits = {run: np.percentile(run_data.waits, shares) for run, run_data in runs if run_data.waits}
    unit, unit_name = (
        (HOUR, "hours") if any(run_data[-1] > 2 * HOUR for run_data in waits.values()) else (MINUTE, "minutes")
    )
    curves = [PlotSeries(run, run_data / unit) for run, run_data in waits.items()]
    yield render_figure(
        f"Wait until the first start, in {unit_name}, by percentile of jobs", shares, curves, compute_number_ticks
    )


def _render_table(rows: Iterable[Sequence[str]]) -> str:
    header, *body_rows = ([escape(cell) for cell in row] for row in rows)
    head = "".join(f'<th scope="col">{cell}</th>' for cell in header)
    body = "".join(
        f'<tr><th scope="row">{name}</th>{"".join(f"<td>{cell}</td>" for cell in cells)}</tr>'
        for name, *cells in body_rows
    )
    return f"<div class=wide><table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>"
