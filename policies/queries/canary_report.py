"""The A/B report of a canary trial."""

from policies.contract.values import format_time
from policies.planner.canary.outcomes import EMPTY_SUMS
from policies.planner.canary.split import CanaryPlanner
from policies.queries import confidence_intervals
from policies.queries.read_models.canary import CanaryReport, MeasureComparison
from policies.scheduler.cycle import Scheduler
from policies.state.canary_records import SampleSums

MEASURES = ("late", "wait_s", "carbon_saved_kg", "cost_saved")


def build_canary_report(scheduler: Scheduler, now: float) -> CanaryReport | None:
    """Return the report of the pool's latest trial, or None if it has had none."""
    if (trial := scheduler.state.canary_trial) is None:
        return None
    planner = scheduler.canary
    control, canary = planner.compute_arms(now) if isinstance(planner, CanaryPlanner) else (trial.control, trial.canary)
    return CanaryReport(
        pool=scheduler.state.name,
        name=trial.name,
        share=trial.share,
        state="rolled back" if trial.rollback_reason else "running" if trial.end_time is None else "removed",
        reason=trial.rollback_reason,
        started=format_time(trial.start_time),
        ended=None if trial.end_time is None else format_time(trial.end_time),
        jobs={"control": control.get("wait_s", EMPTY_SUMS).size, "canary": canary.get("wait_s", EMPTY_SUMS).size},
        measures={
            name: _compare_measure(name, control.get(name, EMPTY_SUMS), canary.get(name, EMPTY_SUMS))
            for name in MEASURES
        },
    )


def _compare_measure(name: str, control: SampleSums, canary: SampleSums) -> MeasureComparison:
    control_mean, canary_mean = confidence_intervals.compute_mean(control), confidence_intervals.compute_mean(canary)
    difference = None if control_mean is None or canary_mean is None else canary_mean - control_mean
    if name == "late":
        interval = confidence_intervals.compute_proportion_difference_interval(canary, control)
    else:
        interval = confidence_intervals.compute_difference_interval(canary, control)
    return MeasureComparison(control_mean, canary_mean, difference, interval)
