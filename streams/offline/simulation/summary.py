"""The columns and summary text of a simulation report, shared by the terminal and HTML output."""

from collections.abc import Mapping
from typing import NamedTuple

from policies.accounting.saving_limits import is_saving_small
from streams.offline.simulation.logged_run import AS_LOGGED
from streams.offline.simulation.run import SimulationResult
from streams.offline.simulation.savings import (
    AT_ONCE,
    PERCENT_KEYS,
    Report,
    describe_logged_run,
    describe_saving,
    describe_slowing,
    describe_understated_runtimes,
)


class SimulationSummary(NamedTuple):
    columns: dict[str, Report]
    saving: str
    saving_limits: list[str]  # empty unless the saving is small
    notes: list[str]


def summarize_results(results: Mapping[str, SimulationResult], logged: Report | None) -> SimulationSummary:
    """Return the table columns of `results` and `logged`, and summary sentences about the first result."""
    name, result = next(iter(results.items()))
    columns: dict[str, Report] = {run_name: run.report for run_name, run in results.items()}
    saving = describe_saving(name, result.report, columns[AT_ONCE]) if AT_ONCE in columns else ""
    is_small = bool(saving) and is_saving_small(*map(result.report.get, PERCENT_KEYS.values()))
    notes = [describe_slowing(result.report) if saving else "", describe_understated_runtimes(result.report)]
    if logged:
        columns[AS_LOGGED] = logged
        notes.append(describe_logged_run(name, result.report, logged))
    return SimulationSummary(
        columns, saving, result.saving_limits if is_small else [], [note for note in notes if note]
    )
