"""Terminal formatting of job explanations, previews and forecast attributions.

Columns use format specifiers instead of `format_table`, because importing rich would slow `explain` and `submit`.
"""

import shutil
import sys
import textwrap
from collections.abc import Iterable, Iterator
from typing import Any

import click

from policies.contract.values import format_duration, parse_time
from streams.cli.job_status import describe_array_progress, describe_exit_code, describe_failure_cause
from streams.runtime.text import (
    escape_control_characters,
    format_relative_time,
    format_resources,
    format_timestamp,
)

View = dict[str, Any]
COLOURS = {"waiting": "yellow", "running": "green", "stopping": "magenta", "failed": "red", "rejected": "red"}
OPTION_LABELS = {"chosen": "chosen", "now": "at once, if capacity were free", "other": ""}
MAX_NODES_SHOWN = 8
MAX_INDEXES_SHOWN = 20
BAR_WIDTH = 20
QUANTILES = ("p10", "p50", "p90")


def format_explanation(view: View) -> Iterator[str]:
    state = view["state"]
    verb = {"finished": "has", "failed": "has", "cancelled": "was", "rejected": "was"}.get(state, "is")
    code = view["code"] or describe_failure_cause(view)
    cause = f" ({escape_control_characters(code)})" if code else ""
    if late_seconds := view.get("late_seconds"):
        cause += click.style(f", {format_duration(late_seconds)} late", fg="red")
    job = click.style(escape_control_characters(view["job"]), bold=True)
    yield f"{job} {verb} {click.style(state, fg=COLOURS.get(state))}{cause}."
    yield from _wrap_text("", view["reason"])
    for warning in view.get("warnings", ()):
        if warning not in view["reason"]:
            yield from _wrap_text("", warning)
    yield from _format_section(
        None,
        (line for detail in _list_job_details(view) if detail[1] for line in _wrap_text(f"{detail[0]:<17}", detail[1])),
    )
    yield from _format_alternatives(view)
    steps = ((f"{step['time'][:19].replace('T', ' ')}  {step['what']:<10}", step["why"]) for step in view["timeline"])
    submitted = (f"{view['submitted'][:19].replace('T', ' ')}  submitted", "")
    yield from _format_section("Timeline (UTC)", (line for step in (submitted, *steps) for line in _wrap_text(*step)))


def format_preview(view: View) -> Iterator[str]:
    location = f" in {view['region']}" if view["region"] else ""
    if view["would"] == "place":
        outcome = f"would start now{location}, on {_format_nodes(view['slots'])}"
    elif view["would"] == "reject":
        outcome = f"would be rejected ({view['code']})"
    elif view["until"]:
        outcome = f"would wait ({view['code']}), and start{location} at {_format_time(view['until'], view['now'])}"
    else:
        outcome = f"would wait ({view['code']}), with no start in sight"
    yield f"{click.style(escape_control_characters(view['job']), bold=True)} {escape_control_characters(outcome)}."
    yield from _wrap_text("", view["reason"])
    yield from _wrap_text("", view["plan"].get("counterfactual") or "")
    yield from _format_alternatives(view)


def format_forecast(forecast: View, accuracy: View) -> Iterator[str]:
    metric = accuracy["metric"]
    if band := forecast.get(metric):
        yield escape_control_characters(
            f"{forecast['node']}: {metric} from {format_timestamp(forecast['issued'])} UTC, by {band['model']}."
        )
        rows = (
            f"{index + 1:>2} min" + "".join(f"  {band[quantile][index]:>8.3g}" for quantile in QUANTILES)
            for index in (0, 4, 9, 14)
        )
        yield from _format_section(None, [" Ahead" + "".join(f"  {quantile:>8}" for quantile in QUANTILES), *rows])
        yield f"  It stays under {band['peak']:.3g} for all 15 minutes, 99 times in 100."
    format_row = "{:>5}  {:<20}  {:<40}  {}".format
    sources = [
        format_row(
            f"{source['share']:.0%}",
            "#" * max(round(BAR_WIDTH * source["share"]), 1),
            escape_control_characters(source["name"]),
            _format_spans(source["spans"]),
        )
        for source in accuracy["leaned_on"]
    ]
    lines = [format_row("Share", "", "Part of the history", "From (UTC)"), *sources]
    yield from _format_section(
        "What the network leans on", lines if sources else ["It has too little history yet, or is loading."]
    )
    if (score := accuracy["metrics"][metric])["windows"]:
        errors = ", ".join(f"{model} {error:.3g}" for model, error in score["mae"].items())
        yield from _format_section(
            "Accuracy over about a day",
            [f"Mean absolute error: {errors}.", f"{score['in_band']:.0%} of values fell between p10 and p90."],
        )


def _format_spans(spans: list[list[str]]) -> str:
    start, end = spans[-1]
    more = f", and {len(spans) - 1} like it" if len(spans) > 1 else ""
    return f"{format_timestamp(start)}, for {format_duration(parse_time(end) - parse_time(start))}{more}"


def _list_job_details(view: View) -> Iterator[tuple[str, str | None]]:
    now, plan = view["now"], view["plan"]
    if array := view.get("array"):
        yield "Tasks", describe_array_progress(array)
    if indexes := view.get("unsuccessful_indexes"):
        listed_indexes = ", ".join(map(str, indexes[:MAX_INDEXES_SHOWN])) + ", ..." * (len(indexes) > MAX_INDEXES_SHOWN)
        yield "Did not finish", f"{listed_indexes}. `lowtide resubmit --failed` runs these tasks again."
    if view["state"] == "waiting":
        yield "Expected start", _format_time(view["until"], now) if view["until"] else "not known"
    if view["attempt"]:
        yield "Started", f"{_format_time(view['started'], now)}, attempt {view['attempt']}"
        yield "Where", f"{view['region']}, on {_format_nodes(view['slots'])}"
    yield "Ended", view["ended"] and _format_time(view["ended"], now)
    if (exit_code := view.get("exit_code")) is not None:
        yield "Exit status" if view["ended"] else "Last exit status", describe_exit_code(exit_code)
    yield "Time limit", (time_limit := view["request"].get("time_limit")) and format_duration(time_limit)
    yield "GPU power limit", view.get("gpu_power_limit") and f"{view['gpu_power_limit']:g} W for each GPU"
    if (utilization := view.get("gpu_utilization")) is not None:
        yield "GPU utilization", f"{utilization:.0%}"
    yield "Schedule", view.get("schedule")
    yield "Deadline", view["deadline"] and _format_time(view["deadline"], now)
    request = format_resources(view["cpu"], view["memory"], view["gpu"], view["replicas"])
    runtime = f", for about {format_duration(seconds)}" if (seconds := view["runtime"]["expected"]) else ""
    yield "Request", f"{request}{runtime}; {view['tier']}, in queue {view['queue']}"
    if len(pieces := plan.get("pieces", ())) > 1:
        yield (
            "Planned runs",
            "; ".join(
                f"{piece['region']} {format_timestamp(piece['start'])} to {piece['end'][11:16]}" for piece in pieces
            ),
        )
    if (usage := plan.get("used")) and usage["energy_kwh"]:
        yield "Used", _format_usage(usage)
        if saved_kwh := usage.get("slowing_saved_kwh"):
            saved_carbon = _format_quantity(usage["slowing_saved_kg"])
            yield "Saved by slowing", f"about {_format_quantity(saved_kwh, 'kWh', 'Wh')} and {saved_carbon} CO2e"
    yield "To start sooner", view["unblocked_by"]
    yield "What if", plan.get("counterfactual")


def _format_usage(usage: View) -> str:
    energy = usage["energy_kwh"]
    measured_note = f" ({share:.0%} measured)" if (share := usage.get("measured_share")) else ""
    parts = [_format_quantity(energy, "kWh", "Wh") + measured_note]
    if usage["no_carbon_kwh"] < energy:
        parts.append(
            f"{_format_quantity(usage['carbon_kg'])} CO2e (baseline {_format_quantity(usage['baseline_carbon_kg'])})"
        )
    if usage["cost"] or usage["no_price_kwh"] < energy:
        parts.append(f"{usage['cost']:,.2f} {usage['currency'] or 'in cost'} (baseline {usage['baseline_cost']:,.2f})")
    return ", ".join(parts)


def _format_quantity(amount: float, unit: str = "kg", milli_unit: str = "g") -> str:
    return f"{amount:,.2f} {unit}" if abs(amount) >= 1 else f"{1000 * amount:,.1f} {milli_unit}"


def _format_alternatives(view: View) -> Iterator[str]:
    plan, funnel = view["plan"], view.get("nodes")
    if options := plan.get("options"):
        width = max(len("Region"), *(len(option["region"]) for option in options))
        rows = [
            ["Region", "Start (UTC)", "CO2e", plan.get("currency") or "Cost", "Score", ""],
            *map(_format_option, options),
        ]
        lines = ("{:<{width}}  {:<16}  {:>10}  {:>10}  {:>10}  {}".format(*row, width=width) for row in rows)
        yield from _format_section(
            "Options weighed (of those with free capacity, the lowest score wins)",
            (escape_control_characters(line.rstrip()) for line in lines),
        )
    if funnel and funnel["total"] and not view.get("ended") and view.get("state") != "rejected":
        removed = ((-count, rule) for rule, count in funnel["removed"].items())
        counts = [(funnel["total"], "in the pool"), *removed, (funnel["left"], "left")]
        width = max(len(f"{count:,}") for count, _ in counts)
        yield from _format_section(
            "Nodes that each rule removes now",
            (escape_control_characters(f"{count:>{width},}  {label}") for count, label in counts),
        )


def _format_option(option: View) -> list[str]:
    return [
        option["region"],
        format_timestamp(option["start"]),
        "-" if option["carbon_kg"] is None else _format_quantity(option["carbon_kg"]),
        *("-" if option[key] is None else f"{option[key]:,.4f}" for key in ("cost", "score")),
        OPTION_LABELS.get(option["label"], ""),
    ]


def _format_section(title: str | None, lines: Iterable[str]) -> Iterator[str]:
    yield ""
    if title:
        yield click.style(title, bold=True)
    yield from (f"  {line}" for line in lines)


def _wrap_text(label: str, text: str) -> list[str]:
    """Return `text` after `label`, wrapped to the terminal width. Output to a pipe is not wrapped."""
    if not (text and sys.stdout.isatty()):
        return [escape_control_characters(label + text)] if label or text else []
    width = max(min(shutil.get_terminal_size().columns, 120) - 2, len(label) + 30)
    return textwrap.wrap(
        escape_control_characters(text), width, initial_indent=label, subsequent_indent=" " * len(label)
    )


def _format_time(time: str, now: str) -> str:
    return f"{format_timestamp(time)} UTC ({format_relative_time(time, now)})"


def _format_nodes(slots: list[View]) -> str:
    names = list(dict.fromkeys(slot["node"] for slot in slots))
    return ", ".join(names[:MAX_NODES_SHOWN]) + (
        f" and {len(names) - MAX_NODES_SHOWN} more" if len(names) > MAX_NODES_SHOWN else ""
    )
