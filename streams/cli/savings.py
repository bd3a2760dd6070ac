"""Formats the savings ledger as a table or as CSV."""

import csv
import io
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from policies.queries.read_models.carbon import BASELINE_DESCRIPTION, LIMITS_TITLE, SavingsTotals
from streams.runtime.text import escape_control_characters, format_table

LedgerRow = Mapping[str, Any]

_COLUMNS = ("JOBS", "CORE-H", "GPU-H", "KWH", "KG CO2E", "BASELINE", "SAVED", "COST", "BASELINE COST", "COST SAVED")


def format_csv(groups: Sequence[str], rows: Sequence[LedgerRow]) -> str:
    buffer, names = io.StringIO(), SavingsTotals.__struct_fields__
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow([*groups, *names])
    for row in rows:
        amounts = (round(cell, 9) if isinstance(cell, float) else cell for cell in map(row.get, names))
        writer.writerow([*(_escape_formula(row[group] or "") for group in groups), *amounts])
    return buffer.getvalue()


def _escape_formula(name: str) -> str:
    """Return `name` in a form that a spreadsheet does not evaluate."""
    return f"'{name}" if name.lstrip().startswith(("=", "+", "-", "@")) else name


def format_savings_table(groups: Sequence[str], rows: Sequence[LedgerRow], total: LedgerRow) -> Iterator[str]:
    cells = [[*(row[group] or "-" for group in groups), *_format_cells(row)] for row in rows]
    if len(rows) > 1:
        cells.append(["total", *[""] * (len(groups) - 1), *_format_cells(total)])
    yield from format_table((*map(str.upper, groups), *_COLUMNS), cells, right_aligned=_COLUMNS)
    yield f"\nBaseline: {BASELINE_DESCRIPTION}. A negative saving is a loss."
    yield (
        f"Power: {total['power'] or 'none'}. Intensity: {total['intensity'] or 'none known'}. "
        f"Currency: {total['currency'] or 'not named'}."
    )
    if total["measured_share"]:
        yield f"Measured: {total['measured_share']:.0%} of the energy."
    if total["slowing_saved_kwh"]:
        kwh, kg, cost = (_format_number(total[f"slowing_saved_{name}"]) for name in ("kwh", "kg", "cost"))
        yield f"GPU power limits saved an estimated {kwh} kWh, {kg} kg and {cost} in cost, apart from the above."
    if total["carbon_lost_kg"] or total["cost_lost"]:
        lost = f"{_format_number(total['carbon_lost_kg'])} kg and {_format_number(total['cost_lost'])} in cost"
        yield f"Jobs that did worse than their baseline lost {lost}, which the savings are net of."
    for signal in ("carbon", "price"):
        if kwh := round(total[f"no_{signal}_kwh"], 6):
            yield f"{_format_number(kwh)} kWh had no usable {signal} value, and no saving is claimed for that."
    if total.get("limits"):
        yield "\n  ".join([LIMITS_TITLE, *total["limits"]])
    if total["late_jobs"]:
        yield f"Late: {total['late_jobs']:,} of the jobs missed a deadline or max_delay."
    if total["understated_jobs"]:
        yield f"Understated runtimes: {total['understated_jobs']:,} of the jobs ran longer than their stated runtime."
    for budget in total.get("budgets", ()):
        for usage_key, limit_key, unit in (("carbon_kg", "carbon_budget_kg", "kg"), ("cost", "cost_budget", "in cost")):
            if budget[limit_key] is not None:
                share = f"{_format_number(budget[usage_key])} of {budget[limit_key]:,g} {unit}"
                queue = escape_control_characters(budget["queue"])
                yield f"Budget of {queue} for {budget['month']}: {share} used or committed."


def _format_cells(line: LedgerRow) -> list[str]:
    def format_saving(amount: str, percent: str) -> str:
        return _format_number(line[amount]) + ("" if line[percent] is None else f" ({line[percent]:.1f}%)")

    return [
        f"{line['jobs']:,}",
        *(
            _format_number(line[field])
            for field in ("core_hours", "gpu_hours", "energy_kwh", "carbon_kg", "baseline_carbon_kg")
        ),
        format_saving("carbon_saved_kg", "carbon_saved_pct"),
        *(_format_number(line[field]) for field in ("cost", "baseline_cost")),
        format_saving("cost_saved", "cost_saved_pct"),
    ]


def _format_number(value: float) -> str:
    return f"{value:,.2f}" if abs(value) >= 1 else f"{round(value, 4) + 0:.4f}"
