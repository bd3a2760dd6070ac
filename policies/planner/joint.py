"""The `lowtide` policy: plans all flexible jobs jointly, and each job again when it arrives or its plan is due.

Changes are only registered when they happen. `plan` does the work one step at a time, so that a long queue never
delays a job that must start now.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from msgspec import structs

from policies.accounting.actions import PlacementDenial
from policies.contract.decisions import Slot
from policies.contract.values import DAY, HOUR
from policies.grid.objective_forecast import ObjectiveForecast
from policies.planner.actions import (
    START_TOLERANCE_SLOTS,
    build_pause,
    build_waiting_action,
    get_start_window,
)
from policies.planner.context import PlannerContext
from policies.planner.deferral import DeferralTracker
from policies.planner.dependency_deadlines import DependencyDeadlines
from policies.planner.explanations import QuerySession, describe_counterfactual
from policies.planner.interface import (
    Hold,
    JobChange,
    PlanExplanation,
    PlannedCapacity,
    Planner,
    PlannerAction,
    PlannerInputs,
    PoolPlan,
    SetGpuLimit,
)
from policies.planner.power.selection import LimitSelector, match_planned_limit
from policies.planner.region_selection import RegionSelector
from policies.planner.solver.arrays import FLEXIBLE, MIN_COST, PERIOD_SLOTS, JobPlan
from policies.queueing.order import get_latest_start_time
from policies.queueing.runtime_prediction import RuntimePredictor
from policies.settings.carbon import PlannerSettings
from policies.state.records import Job

if TYPE_CHECKING:
    from policies.planner.solver.session import SolverSession

JOBS_PER_STEP = 500
MAX_BACKLOG_JOBS = 2_000  # waiting jobs that are not flexible, for which the plan reserves capacity
COOLDOWN_ROWS_PER_SECOND = 20  # a full round is followed by a cooldown in proportion to its row count
SHORT_QUEUE_JOBS = 200  # above this, freed capacity waits for the next full round, and new jobs are batched
BATCHES_PER_COOLDOWN = 20
MAX_ROWS_REPLANNED_EACH_SLOT = 100  # a full round of so few rows is cheap
OVERRIDE_SECONDS = HOUR  # for this long, a pause or migration that the scheduler refused is not planned again
MIN_START_CHANGE_SLOTS = 2  # a smaller change of a planned start is not published

PlanningSteps = Iterator[list[PlannerAction]]


class _PublishedStart(NamedTuple):
    """The start in the latest action for a waiting job."""

    is_deferred: bool
    region_index: int
    start_slot: float
    code: str = ""


class _FinalActions(list[PlannerAction]):
    """Marks the last step of a round."""


class JointPlanner(Planner):
    """Without `can_replan` it is the `best-window` baseline: each job keeps the best window free at its arrival."""

    def __init__(self, context: PlannerContext, can_replan: bool = True) -> None:
        self._context, self._state, self._can_replan = context, context.state, can_replan
        self._deferral, self._selector = DeferralTracker(context), RegionSelector(context, uses_forecast=True)
        self._predictor, self._dependencies = RuntimePredictor(), DependencyDeadlines(context.state)
        self.flexible_jobs = self._deferral.flexible_jobs
        self._backlog: dict[str, Job] = {}  # while dormant, it also has jobs that have started
        self._is_dormant = False
        self._query = QuerySession(context, self._create_session, self._needs_row)
        self._discard_plans()

    def _discard_plans(self) -> None:
        self._session: SolverSession | None = None
        self._steps: PlanningSteps | None = None  # the rest of the current round
        self._changed_jobs: dict[str, Job] = {}
        self._published: dict[str, _PublishedStart] = {}
        self._pausing_ids: set[str] = set()
        self._arrived_ids: set[str] = set()
        self._measured_ids: list[str] = []  # running jobs whose draw has become known
        self._overrides: dict[str, tuple[float, set[str | None]]] = {}  # the expiry time and the excluded regions
        self._is_capacity_freed = self._is_stale = False
        self._planned_slot = self._planned_grid_version = -1
        self._step_time = self._next_batch_time = self._cooldown_end_time = -math.inf

    def configure(self, inputs: PlannerInputs) -> None:
        self.forecasts = self._context.configure(inputs)
        self._limits = LimitSelector(self._context, self._dependencies, self._can_replan)
        self._query.session = None
        self._discard_plans()

    def update_weights(self, weights: PlannerSettings) -> None:
        """Apply `weights` and keep plans and shadow prices. Per-job weights apply from the job's next start or stop."""
        context = self._context
        if weights.slot != context.settings.planner.slot:
            raise ValueError("`update_weights` cannot change `slot`: use `configure`")
        context.settings, self._query.session = structs.replace(context.settings, planner=weights), None
        if self._session:
            self._session.update_settings(context.settings)

    def should_plan_job(self, now: float, job: Job) -> bool:
        job_id = job.spec.job
        if self._session and not job.attempt and job_id not in self._session.table.rows:
            self._arrived_ids.add(job_id)
        if not self._deferral.add_job(now, job):
            self._backlog[job_id] = job
            return False
        self._backlog.pop(job_id, None)
        self._published.pop(job_id, None)
        self._overrides.pop(job_id, None)
        return True

    def observe_change(self, change: JobChange) -> None:
        if change.kind in ("started", "ended"):
            self._backlog.pop(change.job.spec.job, None)
        if self._session:
            self._register_change(self._session, change)
        self._deferral.observe_change(change)
        self._selector.observe_change(change)
        if change.job.spec.gpu >= 1:
            self._limits.observe_change(change)

    def plan(self, now: float) -> PoolPlan:
        was_dormant = self._is_dormant
        self._is_dormant = self._context.store.is_empty and not (
            self._session or self.flexible_jobs or self._selector.is_tracking_usage
        )
        if was_dormant and (not self._is_dormant or len(self._backlog) > 2 * len(self._state.wait_states) + 100):
            self._backlog = {job_id: job for job_id, job in self._backlog.items() if job.state == "waiting"}
        actions = self._deferral.begin_step(now)
        if self._limits.running_jobs:
            measured_jobs = self._limits.pop_measured_jobs(now)
            actions += self._limits.review_jobs(now, measured_jobs, self._is_planned)
            for job in filter(self._is_planned, measured_jobs):
                self._changed_jobs[job.id] = job
                self._measured_ids.append(job.id)
        if not self._deferral.is_deferring:
            if self._session and (self._steps or self.flexible_jobs or now > self._step_time + DAY):
                self._discard_plans()
            return PoolPlan([*actions, *self._deferral.release_pending_jobs(now)], None, self._is_dormant)
        objective, self._step_time = self._context.get_objective(now), now
        steps = self._steps or self._run_round(now, objective)
        try:
            step = next(steps, None)
        except Exception:
            self._discard_plans()  # they are incomplete; the scheduler registers every job again
            raise
        self._steps = None if step is None or isinstance(step, _FinalActions) else steps
        return PoolPlan(actions + (step or []))

    def get_wake_time(self) -> float:
        step_time = self._get_step_time() if self._deferral.is_deferring else math.inf
        return min(self._deferral.get_wake_time(), self._limits.get_wake_time(), step_time)

    def choose_gpu_limit(self, now: float, job: Job) -> SetGpuLimit | None:
        if not (self._session and self._is_planned(job)):
            return self._limits.choose_average_limit(now, job)
        table = self._session.table
        if job.id in self._overrides or (row := table.rows.get(job.id)) is None:
            return None
        if (planned := table.get_planned_limit(row)) is None:
            return None
        limit = match_planned_limit(planned, table.limits[row], self._limits.options.list_running_limits(now, job))
        return SetGpuLimit(job, limit, self._dependencies.finish_times.get(job.id, math.inf))

    def _is_planned(self, job: Job) -> bool:
        """Return whether the solver chooses the GPU power limit of `job`."""
        return self._deferral.is_deferring and job.spec.job in self.flexible_jobs

    def rank_regions(self, now: float, job: Job) -> Sequence[str] | None:
        regions = self._selector.rank_regions(now, job)
        if regions and (published := self._published.get(job.spec.job)) and published.region_index >= 0:
            planned_region = self._context.get_objective(now).regions[published.region_index]
            return [planned_region, *(region for region in regions if region != planned_region)]
        return regions

    def check_admission(self, now: float, job: Job, region: str, slots: tuple[Slot, ...]) -> PlacementDenial | None:
        return self._deferral.check_admission(now, job, slots)

    def describe_start(self, now: float, job: Job) -> str:
        return self._selector.describe_start(now, job)

    def prepare_explanations(self, now: float) -> Iterator[None]:
        if not self._get_current_session() and self._deferral.can_defer(now):
            yield
            yield from self._query.update_rows(now)

    def explain_job(self, now: float, job: Job) -> PlanExplanation | None:
        is_submitted = self._state.jobs.get(job.id) is job
        is_planned = job.id in self.flexible_jobs and job.state == "waiting" if is_submitted else job.is_flexible
        if not (is_planned and self._deferral.can_defer(now)):
            return None
        for _ in self.prepare_explanations(now):
            pass
        objective, session = self._context.get_objective(now), self._get_current_session() or self._query.session
        assert session
        finish_time = self._dependencies.finish_times.get(job.id, math.inf) if is_submitted else math.inf
        plan = session.compute_trial_plan(now, objective, job, finish_time, self._can_replan)
        action = None if is_submitted else build_waiting_action(objective, job, plan, now, False, None)
        return PlanExplanation(describe_counterfactual(session, now, objective, job, plan, self._can_replan), action)

    def get_planned_runs(self, now: float, include_running: bool = False) -> Iterable[PlannedCapacity]:
        runs = self._deferral.get_planned_runs(now, include_running)
        return self._end_runs_at_pauses(now, runs) if include_running else runs

    def _end_runs_at_pauses(self, now: float, runs: Iterable[PlannedCapacity]) -> Iterator[PlannedCapacity]:
        """Yield `runs`, of which each that has started by `now` ends at its planned pause."""
        for run in runs:
            session = self._session if run.start <= now else None
            row = session.table.rows.get(run.job) if session else None
            pieces = session.table.get_plans([row])[0].pieces if session and row is not None else []
            pause_time = pieces[0][2] * self._context.settings.planner.slot if len(pieces) > 1 else math.inf
            yield run._replace(end=min(run.end, max(pause_time, now + 1)))

    def _register_change(self, session: "SolverSession", change: JobChange) -> None:
        kind, now, job, region = change
        job_id = job.spec.job
        self._changed_jobs[job_id] = job
        if kind == "stopped":
            self._is_capacity_freed = True
        elif kind == "limited":
            return
        elif kind == "overridden":
            self._pausing_ids.discard(job_id)
            if job.state == "waiting":
                self._published[job_id] = _PublishedStart(False, -1, now / self._context.settings.planner.slot)
                self._overrides[job_id] = math.inf, {None}
            else:
                _, excluded_regions = self._overrides.get(job_id, (now, set()))
                self._overrides[job_id], self._is_stale = (now + OVERRIDE_SECONDS, excluded_regions | {region}), True
        else:
            self._published.pop(job_id, None)
            self._overrides.pop(job_id, None)
        if kind == "ended":
            self._pausing_ids.discard(job_id)
            self._arrived_ids.discard(job_id)
            if job.state == "finished":
                self._predictor.record_bound_ratio(job, now)
            if job_id not in session.table.rows:
                del self._changed_jobs[job_id]

    def _get_step_time(self) -> float:
        if self._steps:
            return self._step_time
        if self._deferral.pending_jobs:
            return max(self._next_batch_time, self._step_time)
        has_plans = self._published or self._limits.running_jobs
        if not (self._session and (has_plans or any(job.spec.pausable for job in self.flexible_jobs.values()))):
            return math.inf
        if self._measured_ids:
            return self._step_time
        slot_end_time = (self._planned_slot + 1) * self._context.settings.planner.slot
        return min(slot_end_time, self._cooldown_end_time) if self._is_stale else slot_end_time

    def _run_round(self, now: float, objective: ObjectiveForecast) -> PlanningSteps:
        """Plan every job if a full round is due, and otherwise the pending jobs. Yields the actions of each step."""
        session = self._session = self._session or self._open_session()
        table, store, published = session.table, self._context.store, self._published
        has_arrival_forecast = session.arrivals.has_forecast
        self._is_stale |= self._dependencies.scan_new_jobs() or self._planned_grid_version != store.version
        self._is_stale |= session.capacity.version != self._state.nodes_version
        self._is_stale |= len(self._deferral.pending_jobs.keys() - self._pausing_ids) > 0 and not has_arrival_forecast
        is_new_slot = objective.first_slot != self._planned_slot
        # In a busy pool the shadow prices anticipate arrivals, so many plans are kept for the rest of the period.
        is_new_period = objective.first_slot // PERIOD_SLOTS != self._planned_slot // PERIOD_SLOTS
        may_keep_plans = has_arrival_forecast and len(table.rows) > MAX_ROWS_REPLANNED_EACH_SLOT
        has_valid_plans = may_keep_plans and not (is_new_period or self._is_stale or self._backlog)
        is_full = (is_new_slot and not has_valid_plans) or (self._is_stale and now >= self._cooldown_end_time)
        # In a busy pool, the next full round would reassign capacity that is given out now.
        should_retry = self._is_capacity_freed and not has_arrival_forecast and len(published) <= SHORT_QUEUE_JOBS
        blocked_ids = [key for key, start in published.items() if start.code == "capacity"] if should_retry else []
        self._is_capacity_freed = False
        if not (is_full or is_new_slot or blocked_ids or self._measured_ids or self._is_batch_due(now)):
            return
        batch_seconds = min(len(published) / COOLDOWN_ROWS_PER_SECOND / BATCHES_PER_COOLDOWN, 30)
        self._next_batch_time = now + batch_seconds * (len(published) > 5 * SHORT_QUEUE_JOBS)
        pending_jobs = self._deferral.pop_pending_jobs()
        if is_new_period and table.limits:
            self._changed_jobs |= {job.id: job for job in table.list_outdated_jobs(now)}
        yield from self._write_rows(session, now, objective, pending_jobs, is_full or is_new_slot)
        job_ids = dict.fromkeys(key for key in (*pending_jobs, *blocked_ids, *self._measured_ids) if key in table.rows)
        self._measured_ids = []
        rows = [table.rows[job_id] for job_id in job_ids]
        new_rows = [table.rows[job_id] for job_id in job_ids if job_id not in self._pausing_ids]
        self._pausing_ids.difference_update(pending_jobs)
        self._planned_slot, new_row_count = objective.first_slot, len(new_rows)
        if is_new_slot and not is_full:
            rows = new_rows = sorted({*rows, *table.list_due_rows(now / objective.slot_seconds)})
        if new_rows and not (is_full and self._can_replan):
            had_min_cost = (table.jobs.rows["outcome"][new_rows] == MIN_COST) | (not is_new_slot)
            yield from ([] for _ in session.plan_rows(now, objective, new_rows))
            if not blocked_ids and (had_min_cost & (table.jobs.rows["outcome"][new_rows] != MIN_COST)).any():
                self._is_stale, is_full = True, is_full or is_new_slot
        if is_full:
            self._planned_grid_version, self._is_stale = store.version, False
            self._cooldown_end_time = now + 1 + len(table.rows) / COOLDOWN_ROWS_PER_SECOND
        if is_full and self._can_replan:
            yield from ([] for _ in session.plan_all_rows(now, objective, new_row_count))
        yield from self._publish_changes(session, now, objective, None if is_full else rows)

    def _is_batch_due(self, now: float) -> bool:
        if now >= self._next_batch_time:
            return bool(self._deferral.pending_jobs)
        return any(
            job.attempt or job.spec.give_up_after is not None or get_latest_start_time(job) < now + HOUR
            for job in self._deferral.pending_jobs.values()
        )

    def _open_session(self) -> "SolverSession":
        self._deferral.mark_all_pending()
        self._changed_jobs |= self._state.live_jobs
        self._arrived_ids.update(self._deferral.pending_jobs)
        return self._create_session()

    def _create_session(self) -> "SolverSession":
        from policies.planner.solver.session import SolverSession  # imports numba

        context = self._context
        options = self._limits.options if self._can_replan else None
        return SolverSession(
            self._state, context.settings, context.store, context.power, context.power_limits, self._predictor, options
        )

    def _write_rows(
        self,
        session: "SolverSession",
        now: float,
        objective: ObjectiveForecast,
        pending: dict[str, Job],
        is_periodic: bool,
    ) -> PlanningSteps:
        """Update the solver's rows for `pending` and for the jobs that changed since the previous round."""
        table, flexible_jobs = session.table, self.flexible_jobs
        changed, self._changed_jobs = self._changed_jobs | pending, {}
        if session.read_nodes(objective):
            changed |= {job.id: job for job in table.jobs_by_row.values()} | self._state.live_jobs
        if is_periodic:
            changed |= {
                job_id: flexible_jobs[job_id]
                for job_id in self._dependencies.update_finish_times()
                if job_id in flexible_jobs and job_id in table.rows
            }
            changed |= dict(islice(self._backlog.items(), MAX_BACKLOG_JOBS))
            for job_id in [job_id for job_id, (expiry_time, _) in self._overrides.items() if expiry_time <= now]:
                del self._overrides[job_id]
                changed[job_id] = self._state.jobs[job_id]
            # No `JobChange` reports a new deadline of a running job.
            changed |= {key: job for key, job in flexible_jobs.items() if job.update_times and job.state == "running"}
        arrived_jobs = [job for job_id, job in changed.items() if job_id in self._arrived_ids]
        self._arrived_ids.difference_update(changed)
        for job in arrived_jobs:
            if job.is_flexible:
                table.add_to_mean_size(job)
        for count, (job_id, job) in enumerate(changed.items(), 1):
            if self._needs_row(job, session):
                row = table.put_job(job, now, self._dependencies.finish_times.get(job_id, math.inf), self._can_replan)
                for region in self._overrides[job_id][1] if job_id in self._overrides else ():
                    table.restrict_row(row, region)
            else:
                table.remove_job(job_id)
            if count % (4 * JOBS_PER_STEP) == 0:
                yield []
        if self._can_replan and (rows := [table.rows[job.id] for job in arrived_jobs if job.id in table.rows]):
            session.arrivals.record_arrivals(table.jobs, np.array(rows), now / objective.slot_seconds)

    def _needs_row(self, job: Job, session: "SolverSession") -> bool:
        if job.state == "waiting":
            is_queued = job.id in self._backlog and job.code in ("", "capacity")
            return is_queued or (job.id in self.flexible_jobs and job.not_before <= self._step_time)
        return (
            job.end_time is None
            and job.slots[0].node in self._state.schedulable_nodes
            and job.region in session.capacity.regions
        )

    def _publish_changes(
        self, session: "SolverSession", now: float, objective: ObjectiveForecast, rows: list[int] | None
    ) -> PlanningSteps:
        """Yield an action for each of `rows` (None for all) whose plan differs from its job's state or last action."""
        table, slot, actions = session.table, now / objective.slot_seconds, list[PlannerAction]()
        records = table.jobs.rows
        indexes = np.flatnonzero(records["role"]) if rows is None else np.array(rows, np.int64)
        is_running, levels = records["current_region"][indexes] >= 0, records["level"][indexes]
        limit_rows = indexes[is_running & (levels != records["current_level"][indexes])]
        indexes = indexes[records["role"][indexes] == FLEXIBLE]
        has_plan = records["piece_count"][indexes] > 0
        regions = np.where(has_plan, records["regions"][indexes, 0], -1)
        starts = np.where(has_plan, records["starts"][indexes, 0], np.inf)
        starts_later = starts > slot + START_TOLERANCE_SLOTS
        is_deferred = (records["outcome"][indexes] == MIN_COST) & starts_later
        needs_action = (records["current_region"][indexes] != regions) | starts_later | ~has_plan
        columns = (column[needs_action].tolist() for column in (indexes, is_deferred, regions, starts))
        changes = [
            (row, job, current)
            for row, current in zip(next(columns), map(_PublishedStart, *columns), strict=True)
            if (job := table.jobs_by_row[row]).state == "running"
            or _should_publish(self._published.get(job.spec.job), current, slot)
        ]
        for first in range(0, len(changes), JOBS_PER_STEP):
            if first:
                yield actions
            batch = changes[first : first + JOBS_PER_STEP]
            plans = table.get_plans([row for row, _, _ in batch])
            actions = [
                self._build_action(session, now, objective, row, plan, current)
                for (row, job, current), plan in zip(batch, plans, strict=True)
                if self._accepts_action(job)
            ]
        for row in limit_rows.tolist():
            if self._accepts_action(job := table.jobs_by_row[row]) and job.id not in self._pausing_ids:
                finish_time = self._dependencies.finish_times.get(job.id, math.inf)
                actions.append(SetGpuLimit(job, table.get_planned_limit(row), finish_time))
        yield _FinalActions(actions)

    def _accepts_action(self, job: Job) -> bool:
        """Return whether `job` is flexible, waiting or running, and unchanged since its row was written."""
        job_id = job.spec.job
        is_changed = job_id in self._changed_jobs or job_id in self._deferral.pending_jobs
        return job_id in self.flexible_jobs and not is_changed and job.state in ("waiting", "running")

    def _build_action(
        self,
        session: "SolverSession",
        now: float,
        objective: ObjectiveForecast,
        row: int,
        plan: JobPlan,
        current: _PublishedStart,
    ) -> PlannerAction:
        job, slot = session.table.jobs_by_row[row], now / objective.slot_seconds
        window = get_start_window(job, plan, now, self._context.settings.planner)
        if job.state == "running":
            self._pausing_ids.add(job.id)
            return build_pause(objective, job, plan, now, window)
        previous = self._published.get(job.spec.job)
        is_overdue = previous is not None and not previous.is_deferred and previous.start_slot <= slot - 1
        action = build_waiting_action(objective, job, plan, now, is_overdue, window if self._can_replan else None)
        self._published[job.spec.job] = current._replace(code=action.code) if isinstance(action, Hold) else current
        if previous is None and current.is_deferred:  # hysteresis: do not start before most of the gain
            session.table.jobs.rows["min_gain"][row] /= 4
        return action if isinstance(action, Hold) else self._deferral.restrict_spot(now, action)

    def _get_current_session(self) -> "SolverSession | None":
        is_current = self._session and self._session.capacity.version == self._state.nodes_version
        return self._session if is_current else None


def _should_publish(previous: _PublishedStart | None, current: _PublishedStart, slot: float) -> bool:
    """Return whether `current` differs enough from `previous` to emit an action. `slot` is the time in slots."""
    if previous is None or previous.is_deferred != current.is_deferred or previous.region_index != current.region_index:
        return True
    change, remaining = abs(current.start_slot - previous.start_slot), previous.start_slot - slot
    if current.is_deferred:
        return remaining <= 0 or change >= max(MIN_START_CHANGE_SLOTS, remaining / 8)
    return change >= 1
