"""The per-job measures by which a canary trial compares its arms."""

import math

from policies.accounting.ledger import get_total_cost, sum_accounts
from policies.state.canary_records import CanaryArm, SampleSums
from policies.state.lateness import compute_lateness
from policies.state.lifecycle import LIVE_STATES
from policies.state.records import Job

EMPTY_SUMS = SampleSums()


def add_job_outcome(arm: CanaryArm, job: Job, now: float, allowed_wait_seconds: float) -> None:
    """Add the measures of `job` to `arm`. An unfinished job contributes its wait and lateness up to `now`."""
    account, is_live = job.account, job.state in LIVE_STATES
    runs = account.runs if account else ()
    run_seconds = sum(run.end - run.start for run in runs) + (now - job.placement_time if is_live else 0.0)
    wait_seconds = max(now - ((account and account.ready_time) or job.submit_time) - run_seconds, 0.0)
    # The keys are stored in the journal. `unforgiven_s` is the wait in excess of `allowed_wait_seconds`.
    measures = {"wait_s": wait_seconds, "unforgiven_s": max(wait_seconds - allowed_wait_seconds, 0.0)}
    if job.deadline is not None or job.max_delay is not None:
        first_start_time = runs[0].start if runs else job.placement_time if is_live else now
        end_time = math.inf if job.state == "rejected" else now
        measures["late"] = compute_lateness(job, first_start_time, end_time) is not None
    if account and account.posted_lines:
        total = sum_accounts(account.posted_lines)
        measures["carbon_saved_kg"] = total.baseline_carbon_kg - total.carbon_kg
        measures["cost_saved"] = total.baseline_cost - get_total_cost(total)
    for name, value in measures.items():
        arm[name] = arm.get(name, EMPTY_SUMS).add_sample(value)
