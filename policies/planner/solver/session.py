"""The solver's state for one pool. It exists only while the pool has flexible jobs."""

import math
from collections.abc import Iterator

import numpy as np

from policies.accounting.power_limits import PowerLimits
from policies.accounting.power_model import PowerModel
from policies.contract.values import DAY
from policies.grid.objective_forecast import ObjectiveForecast
from policies.grid.store import GridStore
from policies.planner.power.options import LimitOptions
from policies.planner.solver.arrays import EMPTY, JobArrays, JobPlan, SolverParameters
from policies.planner.solver.arrivals import ArrivalForecast
from policies.planner.solver.capacity import RegionCapacity
from policies.planner.solver.job_rows import JobTable
from policies.planner.solver.rounds import SolverRound, WarmStartState, compute_slot_limits
from policies.queueing.runtime_prediction import RuntimePredictor
from policies.settings.policy import PolicySettings
from policies.state.pool import PoolState
from policies.state.records import Job


class SolverSession:
    def __init__(
        self,
        state: PoolState,
        settings: PolicySettings,
        store: GridStore,
        power: PowerModel,
        power_limits: PowerLimits,
        predictor: RuntimePredictor,
        limit_options: LimitOptions | None,
    ) -> None:
        self._state, self._settings, self._store, self._power_limits = state, settings, store, power_limits
        self.capacity = RegionCapacity(state, settings, power)
        self.table = JobTable(state, settings, self.capacity, predictor, limit_options)
        self.arrivals = ArrivalForecast(DAY / settings.planner.slot)
        self._warm_start = WarmStartState()

    def update_settings(self, settings: PolicySettings) -> None:
        self._settings = self.table.settings = settings

    def read_nodes(self, objective: ObjectiveForecast) -> bool:
        """Read the nodes if they have changed.

        Return whether they changed, in which case every row must be rewritten.
        """
        if self.capacity.version == self._state.nodes_version:
            return False
        self.capacity.read_nodes(objective.regions)
        self.table.resize_regions()
        return True

    def plan_all_rows(self, now: float, objective: ObjectiveForecast, new_row_count: int) -> Iterator[None]:
        self.arrivals.sample_jobs(
            now / objective.slot_seconds, len(self.capacity.regions), self._settings.planner.arrivals
        )
        return self._build_round(self.table.jobs, now, objective).plan_all_rows(new_row_count)

    def plan_rows(self, now: float, objective: ObjectiveForecast, rows: list[int]) -> Iterator[None]:
        return self._build_round(self.table.jobs, now, objective).plan_rows(np.array(rows, np.int64))

    def compute_trial_plan(
        self,
        now: float,
        objective: ObjectiveForecast,
        job: Job,
        finish_time: float,
        allow_pauses: bool,
        extra_slack_seconds: float = 0.0,
    ) -> JobPlan:
        """Return the plan for `job` subject to all other reservations, with `extra_slack_seconds` more slack."""
        table_jobs = self.table.jobs
        row, jobs = len(table_jobs.rows), table_jobs.copy_resized(len(table_jobs.rows) + 1, len(self.capacity.regions))
        if job.id in self.table.rows:
            jobs.rows["role"][self.table.rows[job.id]] = EMPTY
        self.table.write_row(jobs, row, job, now, finish_time, allow_pauses)
        for limit in ("start_by", "finish_by"):
            jobs.rows[limit][row] += extra_slack_seconds / objective.slot_seconds
        for _ in self._build_round(jobs, now, objective).plan_rows(np.array([row])):
            pass
        return JobPlan.read_rows(jobs, [row])[0]

    def _build_round(self, jobs: JobArrays, now: float, objective: ObjectiveForecast) -> SolverRound:
        settings, slot, regions = self._settings.planner, objective.slot_seconds, len(self.capacity.regions)
        watts = {}
        for region, index in self.capacity.regions.items():
            if (limits := self._store.limits.get(region)) and limits.find_overlapping(now, math.inf):
                slot_limits = compute_slot_limits(limits, objective.first_slot, slot) / objective.pues[index]
                watts[index] = np.maximum(slot_limits - self._power_limits.get_idle_watts(region), 0)
        caution = settings.caution if self.arrivals.has_forecast else 0.0
        weights = map(float, (objective.money_weight, caution, settings.crowding, settings.restart_price, 0))
        parameters = SolverParameters(now / slot, settings.restart / slot, *weights)
        signal, forecast_jobs = np.ascontiguousarray(objective.signal[:regions]), self.arrivals.forecast_jobs
        return SolverRound(jobs, forecast_jobs, self.capacity, signal, watts, parameters, self._warm_start, settings)
