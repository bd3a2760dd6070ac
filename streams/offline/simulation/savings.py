"""A simulated run's saving, which is its difference to `run-at-once` on the same events."""

from collections.abc import Mapping
from typing import Final

from policies.accounting.ledger import sum_accounts
from policies.accounting.saving_limits import describe_saving_limits
from policies.contract.events import Grid, JobSubmitted, NodeUp
from policies.contract.values import format_duration
from policies.evaluation.simulation.simulator import Simulator
from policies.settings.policy import PolicySettings
from streams.formats.event_files import EventFile

AT_ONCE: Final = "run-at-once"
COST_KEYS = ("energy_cost", "node_cost", "transfer_cost")
PERCENT_KEYS = {"carbon": "carbon_saved_vs_at_once_pct", "cost": "cost_saved_vs_at_once_pct"}

Report = Mapping[str, float]


def has_grid_values(file: EventFile, settings: PolicySettings) -> bool:
    has_tariff = any(region.tariff for region in settings.regions.values())
    return has_tariff or any(
        type(event) is Grid and (event.carbon, event.price) != (None, None) for event in file.events
    )


def has_carbon_or_cost(file: EventFile, settings: PolicySettings) -> bool:
    """Return whether `file` has any carbon or cost input. Without one, `run-at-once` need not be simulated."""
    return has_grid_values(file, settings) or any(
        (type(event) is NodeUp and event.price_per_hour) or (type(event) is JobSubmitted and event.data)
        for event in file.events
    )


def compute_savings(report: Report, reference: Report) -> dict[str, float]:
    """Return the amounts and percentages by which `report` is below `reference`. A negative value is a loss."""
    reference_totals = {"carbon": reference["carbon_kg"], "cost": _get_cost(reference)}
    saved = {"carbon": reference["carbon_kg"] - report["carbon_kg"], "cost": _get_cost(reference) - _get_cost(report)}
    percents = {PERCENT_KEYS[goal]: 100 * saved[goal] / abs(total) for goal, total in reference_totals.items() if total}
    return {"carbon_saved_kg": saved["carbon"], "cost_saved": saved["cost"], **percents}


def find_saving_limits(simulator: Simulator, file: EventFile) -> list[str]:
    """Return sentences on how load, slack and grid data limit the savings in the finished run of `simulator`.

    They cover all pools simulated from `file`.
    """
    schedulers = list(simulator.schedulers.values())
    store = schedulers[0].accounting.store
    start_time = next((event.time for event in file.events if type(event) is JobSubmitted), None)
    if store.is_empty or start_time is None:
        return []
    total = sum_accounts(
        {
            scheduler.state.name: sum_accounts(scheduler.accounting.ledger.compute_lines(simulator.now))
            for scheduler in schedulers
        }
    )
    regions = {event.region for event in file.events if type(event) is NodeUp}
    return describe_saving_limits(total, store, regions, start_time, simulator.now)


def describe_saving(name: str, report: Report, reference: Report) -> str:
    if name == AT_ONCE or not (differences := _describe_differences(report, reference)):
        return ""
    sentence = f"Against running at once, {name} has {differences}"
    slack_count = report.get("past_assumed_slack_jobs")
    if slack_count is None or report["late_jobs"] or reference["late_jobs"]:
        sentence += f", with {report['late_jobs']:,} late jobs against {reference['late_jobs']:,}"
    if slack_count is not None:
        sentence += (
            f". The log has no deadlines: {slack_count:,} jobs waited longer than the slack that the import assumed, "
            f"against {reference['past_assumed_slack_jobs']:,}"
        )
    if report["finished"] != reference["finished"]:
        sentence += (
            f". It finished {report['finished']:,} jobs against {reference['finished']:,}, so the work done differs"
        )
    return f"{sentence}."


def describe_logged_run(name: str, report: Report, logged: Report) -> str:
    logged_wait, wait = (format_duration(max(run_report["mean_wait_s"], 0)) for run_report in (logged, report))
    sentence = f"In the log, jobs really waited {logged_wait} on average, against {wait} with {name}."
    if differences := _describe_differences(report, logged):
        sentence += f" Against the log, {name} has {differences}; that includes the effect of the site's own queue."
    return sentence


def describe_slowing(report: Report) -> str:
    if not (kwh := report.get("slowing_saved_kwh")):
        return ""
    amounts = f"{kwh:,.1f} kWh and {report.get('slowing_saved_kg', 0):,.1f} kg"
    return f"The ledger estimates that GPU power limits saved {amounts}, which the comparison above includes."


def describe_understated_runtimes(report: Report) -> str:
    if not (job_count := report["understated_jobs"]):
        return ""
    late_count = report["late_understated_jobs"]
    late = f", {late_count:,} of the {report['late_jobs']:,} late ones among them" if late_count else ""
    return f"Runtimes were understated: {job_count:,} jobs ran longer than their stated runtime{late}."


def _describe_differences(report: Report, reference: Report) -> str:
    savings = compute_savings(report, reference)
    return " and ".join(
        f"{abs(percent):.1f}% {'less' if round(percent, 1) >= 0 else 'more'} {goal}"
        for goal, key in PERCENT_KEYS.items()
        if (percent := savings.get(key)) is not None
    )


def _get_cost(report: Report) -> float:
    return sum(report.get(key, 0.0) for key in COST_KEYS)
