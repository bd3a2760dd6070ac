"""Line plots as inline SVG, so that a report needs no script and no plotting library."""

import math
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from html import escape

import numpy as np

from policies.contract.values import DAY, HOUR, MINUTE
from streams.offline.simulation.trace import Floats, PlotSeries

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 560, 230, 58, 22, 10, 26
MAX_CURVES = 8  # the number of colours in page.css
TICK_STEPS_SECONDS = (
    1,
    10,
    MINUTE,
    5 * MINUTE,
    15 * MINUTE,
    HOUR,
    3 * HOUR,
    6 * HOUR,
    12 * HOUR,
    DAY,
    2 * DAY,
    7 * DAY,
)
Ticks = list[tuple[float, str]]


def render_figure(
    title: str, xs: Floats, curves: Sequence[PlotSeries], x_ticks: Callable[[float, float], Ticks]
) -> str:
    """Return an HTML figure of `curves` over `xs`, or "" if all values are zero or NaN."""
    omitted_count, curves = len(curves) - MAX_CURVES, curves[:MAX_CURVES]
    finite_values = np.concatenate([[0.0], *(curve.values[~np.isnan(curve.values)] for curve in curves)])
    if not finite_values.any():
        return ""
    y_ticks = compute_number_ticks(finite_values.min(), finite_values.max())
    low, high = y_ticks[0][0], y_ticks[-1][0]

    def format_x(x: float) -> str:
        return f"{LEFT + (x - xs[0]) / (xs[-1] - xs[0]) * (WIDTH - LEFT - RIGHT):.1f}"

    def format_y(y: float) -> str:
        return f"{TOP + (high - y) / (high - low) * (HEIGHT - TOP - BOTTOM):.1f}"

    shapes = [
        f'<path class="rule" d="M{LEFT} {format_y(y)}H{WIDTH - RIGHT}"/>'
        f'<text x="{LEFT - 8}" y="{format_y(y)}" dy=".32em" text-anchor="end">{label}</text>'
        for y, label in y_ticks
    ]
    shapes += [
        f'<text x="{format_x(x)}" y="{HEIGHT - 6}" text-anchor="middle">{label}</text>'
        for x, label in x_ticks(xs[0], xs[-1])
    ]
    for index, curve in reversed(list(enumerate(curves))):  # the first is drawn on top
        gaps = np.isnan(np.concatenate([[np.nan], curve.values]))
        points = zip(xs, curve.values, gaps[:-1], strict=True)
        path = "".join(
            f"{'M' if starts_segment else 'L'}{format_x(x)} {format_y(y)}"
            for x, y, starts_segment in points
            if not math.isnan(y)
        )
        shapes.append(f'<path class="line c{index}" d="{path}"><title>{escape(curve.name)}</title></path>')
    legend = "".join(f'<li><i class="c{index}"></i>{escape(curve.name)}</li>' for index, curve in enumerate(curves))
    legend += f"<li>and {omitted_count} more, not drawn</li>" * (omitted_count > 0)
    return (
        f"<figure><figcaption>{escape(title)}</figcaption><ul>{legend}</ul>"
        f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{escape(title)}">{"".join(shapes)}</svg></figure>'
    )


def compute_number_ticks(low: float, high: float) -> Ticks:
    """Return ticks at round numbers that span `low` to `high`."""
    power = 10 ** math.floor(math.log10((high - low) / 5))
    step = next(size * power for size in (1, 2, 5, 10, 20) if (high - low) / (size * power) <= 5)
    return [
        (multiple * step, f"{multiple * step:,.10g}")
        for multiple in range(math.floor(low / step), math.ceil(high / step) + 1)
    ]


def compute_time_ticks(start: float, end: float) -> Ticks:
    step = next(
        (size for size in TICK_STEPS_SECONDS if (end - start) / size <= 6), math.ceil((end - start) / 6 / DAY) * DAY
    )

    def format_label(time: float) -> str:
        time_format = "%d %b" if time % DAY == 0 else "%H:%M" if step >= MINUTE else "%H:%M:%S"
        return datetime.fromtimestamp(time, UTC).strftime(time_format)

    return [
        (multiple * step, format_label(multiple * step))
        for multiple in range(math.ceil(start / step), math.floor(end / step) + 1)
    ]
