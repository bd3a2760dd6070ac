"""Tables that compare two groups of jobs, for the terminal and the HTML report."""

from collections.abc import Mapping
from typing import Any

from policies.contract.values import format_duration
from streams.runtime.text import escape_control_characters, format_table

LABELS = {
    "late": "late",
    "wait_s": "wait",
    "carbon_kg": "carbon, kg",
    "cost": "cost",
    "carbon_saved_kg": "carbon saved, kg",
    "cost_saved": "cost saved",
}


def build_comparison_rows(measures: Mapping[str, Any], first: str, second: str) -> list[list[str]]:
    """Return a header and one row per entry of `measures`, comparing the groups `first` and `second`."""
    rows = [["per job", first, second, "difference", "95% interval"]]
    for name, row in measures.items():
        interval = " to ".join(format_measure(name, bound, signed=True) for bound in row["interval"] or ())
        sides = (format_measure(name, row[side]) for side in (first, second))
        rows.append([LABELS[name], *sides, format_measure(name, row["difference"], signed=True), interval or "-"])
    return rows


def format_comparison(measures: Mapping[str, Any], first: str, second: str) -> list[str]:
    header, *rows = build_comparison_rows(measures, first, second)
    return format_table(header, rows, right_aligned=header[1:])


def format_measure(measure: str, value: float | None, signed: bool = False) -> str:
    if value is None:
        return "-"
    magnitude = abs(value)
    text = (
        f"{magnitude:.1%}"
        if measure == "late"
        else format_duration(magnitude)
        if measure == "wait_s"
        else f"{magnitude:,.4f}"
    )
    return ("-" if value < 0 else "+" * signed) + text


def format_canary_summary(view: Mapping[str, Any]) -> str:
    jobs, ended = view["jobs"], f" at {view['ended']}" if view["ended"] else ""
    return escape_control_characters(
        f"Canary {view['name']} in pool {view['pool']}, on {100 * view['share']:g}% of jobs: {view['state']}{ended}. "
        f"It has had {jobs['canary']:,} jobs, against {jobs['control']:,}. {view['reason'] or ''}".strip()
    )


def format_canary_report(view: Mapping[str, Any]) -> list[str]:
    return [format_canary_summary(view), "", *format_comparison(view["measures"], "control", "canary")]
