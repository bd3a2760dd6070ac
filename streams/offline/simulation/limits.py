"""The share of the maximum possible saving that each run achieved."""

from collections.abc import Mapping

from policies.evaluation.oracle.realized_run import RealizedJobs
from policies.grid.store import Signal
from policies.settings.policy import PolicySettings
from streams.formats.event_files import EventFile

Report = dict[str, float]
# Per goal: its signal, and the report keys of the total, its lower bound and the captured share.
GOALS: dict[str, tuple[Signal, str, str, str]] = {
    "carbon": ("carbon", "carbon_kg", "least_carbon_kg", "carbon_captured_pct"),
    "cost": ("price", "energy_cost", "least_energy_cost", "cost_captured_pct"),
}


def compute_lower_bounds(file: EventFile, settings: PolicySettings, outcomes: RealizedJobs, report: Report) -> Report:
    """Return the lower bound of each goal that has a weight in `settings` and a grid feed in `file`.

    Unfinished jobs contribute their actual usage.
    """
    from policies.evaluation.oracle.lower_bound import compute_lower_bound  # scipy's solvers are slow to import

    lower_bounds = {}
    for goal, (signal, total, bound_key, _) in GOALS.items():
        if getattr(settings.objective, goal) and (
            bound := compute_lower_bound(file.events, settings, outcomes, signal)
        ):
            lower_bounds[bound_key] = report[total] - bound.actual + bound.minimum
    return lower_bounds


def compute_captured_shares(report: Report, reference: Report, lower_bounds: Report) -> Report:
    """Return the percentage of the possible saving that `report` achieves, for each goal where a saving is possible."""
    return {
        share: 100 * (reference[total] - report[total]) / max_saving
        for _, total, bound_key, share in GOALS.values()
        if bound_key in lower_bounds
        and (max_saving := reference[total] - lower_bounds[bound_key]) > 1e-6 * abs(reference[total])
    }


def describe_captured_shares(reports: Mapping[str, Mapping[str, float]]) -> str:
    name, report = next(iter(reports.items()))
    shares = [f"{report[share]:z.0f}% of the {goal}" for goal, (*_, share) in GOALS.items() if share in report]
    if shares:
        return f"{name} captured {' and '.join(shares)} that could be saved with hindsight, each goal taken alone."
    if any(bound_key in report for _, _, bound_key, _ in GOALS.values()):
        return "Even with hindsight, no schedule that is as punctual could save anything against running at once."
    return "There is no limit to give: that needs a job that finished, and a grid feed for a goal in [objective]."
