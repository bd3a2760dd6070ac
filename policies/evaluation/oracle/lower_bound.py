"""A lower bound on the emissions or cost of a run's finished jobs."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from policies.contract.events import Event, Grid
from policies.contract.values import HOUR, MINUTE
from policies.evaluation.oracle.model import OracleModel, OracleProblem
from policies.evaluation.oracle.problem import ProblemBuilder, drop_redundant_resources
from policies.evaluation.oracle.realized_run import RealizedGrid, RealizedJob, RealizedJobs
from policies.grid.store import Signal
from policies.settings.policy import PolicySettings

QUARTER_HOUR_SECONDS = 15 * MINUTE


class LowerBound(NamedTuple):
    minimum: float  # kg or currency, for the finished jobs
    actual: float  # for the same jobs in the run
    is_exact: bool


def compute_lower_bound(
    events: Sequence[Event], settings: PolicySettings, realized_jobs: RealizedJobs, signal: Signal
) -> LowerBound | None:
    """Return the lower bound on `signal` for `realized_jobs`, or None if `signal` has no feed or no job finished.

    Raises LowtideError if the problem is too large.
    """
    pools: defaultdict[str, list[RealizedJob]] = defaultdict(list)
    for (pool, _), realized in realized_jobs.items():
        if realized.job.state == "finished" and realized.runtime > 0:
            pools[pool].append(realized)
    grid, bounds = RealizedGrid(events, settings), []
    is_sub_hourly = any(type(event) is Grid and event.duration < HOUR for event in events)
    slot_seconds = (
        QUARTER_HOUR_SECONDS if is_sub_hourly or any(region.tariff for region in settings.regions.values()) else HOUR
    )
    for pool_jobs in pools.values():
        builder = ProblemBuilder(events, pool_jobs, grid, slot_seconds)
        costs, measured_regions = builder.build_signal(signal)
        if measured_regions:
            tasks = drop_redundant_resources(
                [builder.build_task(realized, measured_regions) for realized in pool_jobs], builder.capacity
            )
            model = OracleModel(OracleProblem(costs, builder.capacity, tasks))
            solution = model.solve_problem() if builder.is_slot_aligned else model.solve_relaxation()
            accounts = (grid.measure_usage(realized.job) for realized in pool_jobs)
            actual = sum(account.carbon_kg if signal == "carbon" else account.energy_cost for account in accounts)
            bounds.append(LowerBound(solution.cost, actual, solution.is_exact))
    if not bounds:
        return None
    minimums, actuals, exact_flags = zip(*bounds, strict=True)
    return LowerBound(sum(minimums), sum(actuals), all(exact_flags))
