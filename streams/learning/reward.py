"""The reward: each job's costs relative to its costs under the heuristic policy."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from policies.accounting.ledger import get_total_cost
from policies.contract.values import HOUR
from policies.evaluation.oracle.realized_run import RealizedGrid, RealizedJob
from policies.evaluation.simulation.report import SLOWDOWN_MIN_RUNTIME_SECONDS, is_late
from policies.planner.learned.observation import Floats
from policies.settings.carbon import ObjectiveSettings


class JobCosts(NamedTuple):
    """Cost components of one job, or their sums over several. Lower is better."""

    carbon: float = 0.0
    cost: float = 0.0
    deferred_hours: float = 0.0  # wait of a flexible job
    slowdown: float = 0.0  # bounded slowdown of an inflexible job
    unfairness: float = 0.0  # squared wait in hours of an inflexible job
    late: float = 0.0
    unfinished: float = 0.0


class RewardWeights(NamedTuple):
    """Penalties in reward points, where one point is a 1% saving in the `[objective]` of carbon and cost."""

    wait: float = 0.1  # per hour of mean deferral
    slowdown: float = 0.1  # per 1% increase
    fairness: float = 0.02  # per 1% increase in the sum of squared waits
    late: float = 3.0  # per 1% of jobs


def compute_job_costs(outcome: RealizedJob, grid: RealizedGrid) -> JobCosts:
    job, wait = outcome.job, max(outcome.wait_seconds, 0.0)
    if job.state != "finished":
        return JobCosts(unfinished=1)
    usage, late = grid.measure_usage(job), float(is_late(job, outcome.runs[0].start, job.end_time or 0))
    if job.is_flexible:
        return JobCosts(usage.carbon_kg, get_total_cost(usage), deferred_hours=wait / HOUR, late=late)
    slowdown = max((wait + outcome.runtime) / max(outcome.runtime, SLOWDOWN_MIN_RUNTIME_SECONDS), 1)
    return JobCosts(usage.carbon_kg, get_total_cost(usage), 0.0, slowdown, (wait / HOUR) ** 2, late)


def get_effective_costs(
    rollout_costs: Mapping[str, JobCosts], baseline_costs: Mapping[str, JobCosts], job_id: str
) -> JobCosts:
    """Return the costs of `job_id` in `rollout_costs`, or its `baseline_costs` plus a penalty if it is unfinished."""
    costs = rollout_costs.get(job_id)
    return costs if costs and not costs.unfinished else baseline_costs[job_id]._replace(unfinished=1)


def compute_cost_weights(
    baseline_costs: Collection[JobCosts], objective: ObjectiveSettings, reward_weights: RewardWeights
) -> Floats:
    """Return the reward points per unit of each mean job cost, normalized by the mean of `baseline_costs`."""
    mean_costs = JobCosts(*np.abs(np.mean(list(baseline_costs), axis=0)))
    carbon, cost = objective.carbon * bool(mean_costs.carbon), objective.cost * bool(mean_costs.cost)
    return np.array(
        JobCosts(
            carbon=100 * carbon / (carbon + cost) / mean_costs.carbon if carbon else 0.0,
            cost=100 * cost / (carbon + cost) / mean_costs.cost if cost else 0.0,
            deferred_hours=reward_weights.wait,
            slowdown=100 * reward_weights.slowdown / max(mean_costs.slowdown, 1),
            unfairness=100 * reward_weights.fairness / max(mean_costs.unfairness, 1),
            late=100 * reward_weights.late,
            unfinished=1000.0,
        )
    )
