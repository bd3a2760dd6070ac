"""Measures the schedule recorded in an imported log with the same metrics as a simulated run."""

from msgspec import structs

from policies.evaluation.oracle.realized_run import RealizedGrid, RealizedJobs
from policies.evaluation.simulation.report import summarize_waits
from policies.settings.policy import PolicySettings
from policies.state.accounting_records import JobAccount, LedgerAccount, add_account
from policies.state.lateness import compute_lateness
from streams.formats.event_files import EventFile

AS_LOGGED = "as-logged"


def has_logged_starts(file: EventFile) -> bool:
    return any(actual.start is not None for actual in file.actuals.values())


def measure_logged_run(file: EventFile, settings: PolicySettings, outcomes: RealizedJobs) -> dict[str, float] | None:
    """Return the metrics of the run logged in `file`, or None if no finished job has a logged start.

    Each job in `outcomes` that finished in the simulation is measured over its logged interval, at its simulated power
    and region.
    """
    grid, total = RealizedGrid(file.events, settings), LedgerAccount()
    waits, runtimes, past_slack_count = [], [], 0
    for key, outcome in outcomes.items():
        actual, job = file.actuals.get(key), outcome.job
        if actual is None or actual.start is None or job.state != "finished" or not outcome.runs:
            continue
        end_time = actual.start + outcome.runtime
        run = structs.replace(outcome.runs[-1], start=actual.start, end=end_time, segments=())
        add_account(total, grid.measure_usage(structs.replace(job, end_time=end_time, account=JobAccount(runs=(run,)))))
        waits.append(actual.start - job.submit_time)
        runtimes.append(outcome.runtime)
        past_slack_count += actual.max_delay_assumed and compute_lateness(job, actual.start, end_time) is not None
    if not waits:
        return None
    return {
        "finished": len(waits),
        **(
            {"past_assumed_slack_jobs": past_slack_count}
            if any(logged.max_delay_assumed for logged in file.actuals.values())
            else {}
        ),
        **summarize_waits(waits, runtimes),
        "energy_kwh": total.kwh,
        "carbon_kg": total.carbon_kg,
        "energy_cost": total.energy_cost,
        "node_cost": total.node_cost,
    }
