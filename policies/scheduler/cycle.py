"""One pool's scheduler: a deterministic state machine. Live, shadow, simulated and training runs all use it.

A cycle applies events, fires timers, enforces limits, applies the plan, places jobs and announces waits, in that
order. A round is the part of a cycle that fits one work budget. The cycle is a generator that yields when the budget is
exhausted, always with consistent records, so that they can be journalled and queried between rounds.
"""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from policies.accounting.pool_accounting import Accounting
from policies.autoscaling.node_scaling import NodeAutoscaler
from policies.contract.events import BulkEvent, Grid, JobUpdated, PoolEvent
from policies.contract.values import HOUR, MINUTE
from policies.placement.filters import NodeFilters
from policies.placement.gpu_fragmentation import GpuFragmentationModel
from policies.placement.headroom import HeadroomTracker, LoadMargins
from policies.placement.load_forecast_summary import LoadForecastSummary
from policies.placement.node_arrays import NodeArrays
from policies.placement.placer import NodePlacer
from policies.placement.resource_request import ResourceRequestCache
from policies.planner.canary.split import CanaryPlanner
from policies.planner.interface import Planner
from policies.queueing.dependencies import DependencyGraph
from policies.queueing.queues import MAX_QUEUES, QueueTree
from policies.queueing.runtime_prediction import RuntimePredictor
from policies.scheduler.admission import AdmissionControl
from policies.scheduler.allocations import AttemptAllocator
from policies.scheduler.batch.array_pacing import ArrayPacer
from policies.scheduler.batch.arrays import ArrayExpander
from policies.scheduler.batch.bulk_events import BulkEventHandler
from policies.scheduler.batch.schedules import ScheduleRunner
from policies.scheduler.charges import QuotaCharges
from policies.scheduler.context import CycleContext
from policies.scheduler.deadlines import DeadlineProtection
from policies.scheduler.dispatch import Dispatcher
from policies.scheduler.event_handler import EventHandler
from policies.scheduler.external_jobs import ExternalJobHandler
from policies.scheduler.heartbeats import HeartbeatMonitor
from policies.scheduler.job_events import JobEventHandler
from policies.scheduler.ledger_baselines import BaselineTracker
from policies.scheduler.limit_validator import LimitValidator
from policies.scheduler.limits import QuotaLimits
from policies.scheduler.node_events import NodeEventHandler
from policies.scheduler.output import RoundOutput, RoundResult
from policies.scheduler.placement_search import PlacementSearch
from policies.scheduler.plan_execution import PlanExecutor
from policies.scheduler.planner_guard import GuardedPlanner
from policies.scheduler.preemption import Preemptor
from policies.scheduler.reasons import PlacementReasons
from policies.scheduler.rebuild import rebuild_indexes
from policies.scheduler.recovery import AttemptRecovery
from policies.scheduler.reservations import BackfillReservations
from policies.scheduler.timeline_requests import PoolTimeline
from policies.scheduler.timeouts import WaitTimeouts
from policies.scheduler.timer_handler import JobTimerHandler
from policies.scheduler.transitions import JobTransitions
from policies.scheduler.validator import PlacementValidator
from policies.scheduler.wait_reasons import WaitReasons
from policies.scheduler.waiting_jobs import WaitingJobs
from policies.scheduler.work_budget import EVENT_WORK, ROUND_WORK_LIMIT, WorkBudget
from policies.settings.policy import PolicySettings, SchedulingSettings
from policies.state.pool import PoolState
from policies.state.records import Job

__all__ = ["RoundResult", "Scheduler"]

GRID_VALUES_PER_STEP = 50
AUTOSCALER_CLASS_WORK = 4  # per equivalence class


class Scheduler:
    """Constructs the steps of a cycle and runs them. Its public collaborators are for queries, which only read them."""

    _context: CycleContext
    _output: RoundOutput
    schedules: ScheduleRunner
    _next_minute: float
    _next_hour: float

    def __init__(
        self,
        state: PoolState,
        settings: PolicySettings,
        planner: Planner,
        now: float,
        canary: CanaryPlanner | None = None,
    ) -> None:
        """`state` is empty or replayed from the journal. `canary`, if not None, wraps `planner`."""
        self.state, self.planner, self.canary = state, planner, canary
        self._guard, self._margins = GuardedPlanner(state, planner, canary), LoadMargins()
        self.accounting = Accounting(state, settings)
        self._guard.configure(settings, self.accounting)
        self._budget = WorkBudget()
        self._events: deque[PoolEvent] = deque()
        self._is_event_incomplete = False
        self._grid_batches: deque[tuple[float, Sequence[Grid]]] = deque()  # each with its arrival time
        self._cycle: Iterator[None] | None = None
        self._next_settings: PolicySettings | None = None
        self._round_time = now
        state.reset_indexes()
        for _ in self._build_steps(settings, previous_output=None):
            self._budget.start_round(ROUND_WORK_LIMIT)

    @property
    def settings(self) -> PolicySettings:
        return self._context.settings

    @property
    def scheduling(self) -> SchedulingSettings:
        """The `[scheduling]` table in effect, which the planner may override."""
        return self._context.scheduling

    @property
    def degraded_modes(self) -> dict[str, str]:
        """The subset of `modes` that the scheduler's own steps set."""
        return self._output.degraded_modes

    @property
    def modes(self) -> dict[str, str]:
        """The description of each active degraded mode, by name."""
        fault = self._guard.fault
        degraded = f"jobs are placed by simple rules after {fault!r}" if fault else self.planner.degraded
        return self.degraded_modes | self.accounting.get_modes() | ({"planner": degraded} if degraded else {})

    @property
    def planner_fault(self) -> Exception | None:
        return self._guard.fault

    @property
    def is_mid_cycle(self) -> bool:
        """Whether the latest round exhausted its work budget."""
        return self._cycle is not None

    @property
    def has_pending_work(self) -> bool:
        """Whether a cycle is incomplete, or input is queued for the next one."""
        return self._cycle is not None or bool(self._events or self._grid_batches or self._next_settings)

    @property
    def pending_event_count(self) -> int:
        """The number of events passed to `run_round` that are not yet applied. They are the most recent ones."""
        return len(self._events) + self._is_event_incomplete

    def get_errors(self) -> list[tuple[str, Exception]]:
        """Return the name and latest exception of each degraded component, for the caller to log."""
        errors = {
            "planner": self._guard.fault or self.planner.handled_error,
            "canary": self.canary.handled_error if self.canary else None,
            "accounting": self.accounting.error,
        }
        return [(component, error) for component, error in errors.items() if error]

    def run_until_idle(self, now: float, events: Iterable[PoolEvent] = ()) -> RoundResult:
        """Apply `events`, run rounds at the same `now` until no work is pending, and return their combined result."""
        result = self.run_round(now, events)
        while self.has_pending_work:
            continuation = self.run_round(now)
            result.decisions.extend(continuation.decisions)
            result.refused_events.extend(continuation.refused_events)
            result.bronze_cpu_shares.update(continuation.bronze_cpu_shares)
        return result

    def run_round(
        self, now: float, events: Iterable[PoolEvent] = (), work_limit: int = ROUND_WORK_LIMIT
    ) -> RoundResult:
        """Resume or start a cycle at `now`, stop after `work_limit` units, and return the result of the round.

        `events` are queued for the next cycle.
        """
        self._events.extend(events)
        self._budget.start_round(work_limit)
        self._round_time, self._context.now = now, max(now, self._context.now)
        cycle, self._cycle = self._cycle or self._run_cycle(), None
        for _ in cycle:
            self._cycle = cycle
            break
        return self._output.take_result()

    def get_next_wake(self) -> float | None:
        """Return the time of the next round if no event arrives first, or None if no timer is set."""
        now, guard = self._context.now, self._guard
        if self.has_pending_work:
            return now
        if self._recovery.is_paused:
            return min(self._recovery.get_next_wake(), self.accounting.get_wake_time())
        wake_time = min(
            guard.get_wake_time(),
            self.waiting_jobs.timers.get_next_time(),
            self._event_handler.get_next_wake(),
            self.accounting.get_wake_time(),
            self._deadlines.get_next_wake(),
            self._arrays.get_next_wake(),
            self.schedules.get_next_wake(),
            self.wait_reasons.get_next_wake(),
        )
        if self.pending_queue.entries:
            wake_time = min(wake_time, self._preemptor.retry_time or math.inf)
            if self._margins.summaries or self.wait_reasons.have_nodes_changed():  # a blocking forecast may expire
                wake_time = min(wake_time, self._next_minute)
            if self.reservations.is_stale() and self.state.switches.placing:
                wake_time = now
        if guard.fault and self.state.unfinished_count:
            wake_time = min(wake_time, guard.retry_time or now)
        return None if wake_time == math.inf else wake_time

    def get_next_batch_wake(self) -> float:
        """Return the time of the next period of a schedule or end of a `time_limit`: neither needs a waiting job."""
        timers = self._transitions.time_limit_timers
        return min(self.schedules.get_next_wake(), timers.get_first_timer()[0] if timers.heap else math.inf)

    def observe_load(self, now: float, summaries: Iterable[LoadForecastSummary]) -> None:
        self.headroom.observe_summaries(now, summaries)

    def observe_grid(self, now: float, events: Iterable[Grid]) -> None:
        events = list(events)
        self.accounting.observe_grid(now, events)
        self._guard.observe_grid(now, events)

    def queue_grid(self, now: float, events: Sequence[Grid]) -> None:
        """Like `observe_grid`, but `events` are applied at the start of the next cycle, within the work budget."""
        if events:
            self._grid_batches.append((now, events))

    def apply_settings(self, settings: PolicySettings) -> None:
        """Apply `settings` at the start of the next cycle. A change of `policy` needs a new scheduler."""
        self._next_settings = settings

    def reset_heartbeat_timers(self, now: float) -> None:
        """Restart every node's heartbeat timer at `now`, after a worker or broker outage or a clock jump."""
        self._context.now = max(now, self._context.now)
        self._heartbeats.reset_timers()

    def pause_after_restore(self, now: float) -> None:
        """Pause placement at `now` until the nodes report their attempts, since the records come from a backup."""
        self._recovery.pause_placement(now)

    def report_planner_failure(self, now: float, reason: str) -> None:
        self._guard.record_failure(RuntimeError(reason))

    def _run_cycle(self) -> Iterator[None]:
        budget, events, event_count = self._budget, self._events, len(self._events)
        if self._grid_batches:
            yield from self._apply_grid_batches()
        if settings := self._next_settings:
            self._next_settings = None
            self.accounting.configure(settings)
            self._guard.configure(settings, self.accounting)
        # Timers set before a backward clock jump would block every wait. A rebuild also drops idle queues.
        if has_clock_jumped := self._round_time < self._context.now - MINUTE:
            self.accounting.configure(settings or self.settings)
        is_at_queue_limit = self._round_time >= self._next_hour and len(self.queues.by_path) >= MAX_QUEUES
        if settings or has_clock_jumped or is_at_queue_limit:
            yield from self._build_steps(settings or self.settings, self._output)
        context = self._context
        self.queues.decay_usage(context.now)
        yield from self._baselines.advance_time()
        for _ in range(event_count):
            if budget.spent >= budget.limit:
                yield
            budget.spent += EVENT_WORK
            event = events.popleft()
            if reason := self._event_handler.apply_event(event):
                self._output.result.refused_events.append((event, reason))
            if context.pending_tasks:
                # The tasks of these events cannot be derived from the records, so a restart must apply them again.
                self._is_event_incomplete = isinstance(event, BulkEvent | JobUpdated)
                yield from context.run_pending_tasks()
                self._is_event_incomplete = False
        yield from self._run_periodic_tasks()
        yield from self._plan_executor.enforce_limits()
        if self._recovery.is_paused:
            return
        expiring_jobs: list[Job] = []
        yield from self._timer_handler.fire_timers(expiring_jobs)
        if self.schedules.get_next_wake() <= context.now:
            yield from self.schedules.submit_due_jobs()
        if self._arrays.get_next_wake() <= context.now:
            yield from self._arrays.update_arrays()
        yield from self._plan_executor.run_planner()
        if self.state.switches.placing:
            yield from self.dispatcher.run_pass()
        if self.headroom.nodes_to_check:
            yield from self._preemptor.evict_bronze_jobs(self.headroom)
        if expiring_jobs:
            context.pending_tasks.extend(partial(self._timer_handler.reject_if_expired, job) for job in expiring_jobs)
        if context.pending_tasks:
            yield from context.run_pending_tasks()
        yield from self._baselines.update_baselines()
        self.wait_reasons.collect_expired_estimates()
        if self.waiting_jobs.unannounced:
            yield from self.wait_reasons.announce_waits()
        if self._autoscaler.is_due(context.now):
            yield from self._run_autoscaler()

    def _apply_grid_batches(self) -> Iterator[None]:
        for _ in range(len(self._grid_batches)):
            arrival_time, values = self._grid_batches.popleft()
            for start in range(0, len(values), GRID_VALUES_PER_STEP):
                if self._budget.is_exhausted:
                    yield
                batch = values[start : start + GRID_VALUES_PER_STEP]
                self.observe_grid(arrival_time, batch)
                self._budget.spent += len(batch) // 2

    def _run_periodic_tasks(self) -> Iterator[None]:
        context, now = self._context, self._context.now
        self._event_handler.fire_timers()
        while self._budget.is_exhausted:  # `fire_timers` returned early
            yield
            self._event_handler.fire_timers()
        if context.pending_tasks:
            yield from context.run_pending_tasks()
        if now >= min(self._next_minute, self._preemptor.retry_time or math.inf):
            self._next_minute = now + MINUTE
            self._preemptor.reset_retries()
            self.wait_reasons.refresh_missing_estimates()
            self.headroom.expire_forecasts(now)
            self.pending_queue.unblock_classes()  # attempts become preemptible as they age
        if now >= self._next_hour:
            self._next_hour = now + HOUR
            self.degraded_modes.pop("check", None)

    def _run_autoscaler(self) -> Iterator[None]:
        context, budget = self._context, self._budget
        for _ in self._autoscaler.scan_queue(context.now):
            budget.spent += AUTOSCALER_CLASS_WORK
            if budget.is_exhausted:
                yield
        for decision in self._autoscaler.build_decisions(context.now, self._guard.get_planned_runs(context.now)):
            self._output.emit_decision(decision)

    def _build_steps(self, settings: PolicySettings, previous_output: RoundOutput | None) -> Iterator[None]:
        """Construct every step for `settings`, and load the records. Queries use the previous steps until then."""
        state, accounting, planner = self.state, self.accounting, self._guard
        context = CycleContext(settings, self._budget, self._round_time)
        output = RoundOutput(context, state)

        arrays, requests, queues = NodeArrays(), ResourceRequestCache(), QueueTree(state, settings, context.now)
        requests.is_keyed_by_queue = queues.has_guarantees
        fragmentation = GpuFragmentationModel(arrays, context.features.learns_job_mix)
        placer = NodePlacer(arrays, NodeFilters(arrays, settings.licences), fragmentation, settings.scheduling.topology)
        headroom = HeadroomTracker(state, arrays, self._margins, settings.scheduling.overload)
        dependencies, predictor = DependencyGraph(state.jobs), RuntimePredictor()
        charges = QuotaCharges(settings, state, queues, arrays)
        validator = PlacementValidator(state, settings, LimitValidator(state, accounting))

        waiting = WaitingJobs(context, state, queues, requests, charges)
        allocator = AttemptAllocator(context, state, output, arrays, requests, headroom, charges, validator)
        transitions = JobTransitions(
            context, state, output, waiting, allocator, queues, dependencies, predictor, accounting, planner
        )
        nodes = NodeEventHandler(context, state, output, transitions, waiting, arrays, requests, headroom)
        reservations = BackfillReservations(context, state, waiting, placer)
        yield from rebuild_indexes(
            state, self._budget, nodes, transitions, allocator, reservations, predictor, requests, fragmentation
        )
        if previous_output:
            previous_output.result.bronze_cpu_shares.update(output.result.bronze_cpu_shares)
            output.result, context.now = previous_output.result, self._round_time

        self._context, self._output, self._transitions, self.waiting_jobs = context, output, transitions, waiting
        self.node_arrays, self.placer, self.headroom, self.requests = arrays, placer, headroom, requests
        self.queues, self.pending_queue, self.validator = queues, waiting.queue, validator
        self.nodes, self.reservations = nodes, reservations
        self.admission = AdmissionControl(context, state, queues, charges, dependencies, predictor)
        max_period_start = self.schedules.max_period_start if previous_output else math.inf
        self._build_event_steps(dependencies, charges)
        self.schedules.max_period_start = max_period_start
        self._build_placement_steps(charges)
        self._next_minute = self._next_hour = context.now
        state.reset_wait_states()
        context.pending_tasks.extend(partial(self._readmit_job, state.jobs[job_id]) for job_id in state.wait_states)
        yield from context.run_pending_tasks()

    def _build_event_steps(self, dependencies: DependencyGraph, charges: QuotaCharges) -> None:
        context, state, output, transitions = self._context, self.state, self._output, self._transitions
        nodes, admission = self.nodes, self.admission
        external = ExternalJobHandler(
            context, state, transitions, admission, self.waiting_jobs, self.queues, dependencies
        )
        jobs = JobEventHandler(
            context, state, output, transitions, admission, nodes, self.requests, self.placer.fragmentation, external
        )
        self._heartbeats = heartbeats = HeartbeatMonitor(context, state, output, transitions, nodes)
        self._recovery = recovery = AttemptRecovery(context, state, output, transitions, admission, jobs)
        timeouts = WaitTimeouts(context, state, transitions, dependencies, heartbeats)
        self.schedules = ScheduleRunner(context, state, output, transitions, admission, jobs)
        self._event_handler = EventHandler(
            context, state, transitions, jobs, nodes, heartbeats, recovery, timeouts,
            BulkEventHandler(context, state, jobs), self.schedules,
        )  # fmt: skip
        pacer = ArrayPacer(
            context, state, self.placer, self.requests, self.queues, charges, self.accounting, self.planner, self._guard
        )
        self._arrays = ArrayExpander(context, state, transitions, admission, jobs, dependencies, pacer)
        heartbeats.reset_timers()

    def _build_placement_steps(self, charges: QuotaCharges) -> None:
        context, state, output, transitions = self._context, self.state, self._output, self._transitions
        waiting, placer, requests, queues = self.waiting_jobs, self.placer, self.requests, self.queues
        accounting, planner, reservations, margins = self.accounting, self._guard, self.reservations, self._margins
        limits = QuotaLimits(context, state, queues, waiting.queue, placer, charges)
        self.placement_search = search = PlacementSearch(context, placer, queues, charges, limits, accounting, planner)
        self.placement_reasons = reasons = PlacementReasons(context, self.node_arrays, self.headroom, planner)
        self._preemptor = preemptor = Preemptor(context, state, transitions, waiting, placer, queues, charges, search)
        build_timeline = partial(PoolTimeline, context, state, placer, requests, queues, charges, accounting)
        self._deadlines = deadlines = DeadlineProtection(
            context, state, waiting, placer, requests, search, accounting, planner, build_timeline
        )
        self.dispatcher = Dispatcher(
            context, state, output, transitions, waiting, placer, queues,
            limits, reservations, preemptor, deadlines, self.validator, reasons,
        )  # fmt: skip
        self.wait_reasons = WaitReasons(
            context,
            state,
            transitions,
            waiting,
            placer,
            margins,
            queues,
            charges,
            reservations,
            self.dispatcher.denials,
        )
        self._baselines = BaselineTracker(
            context, state, waiting, placer, requests, queues, charges, accounting, planner
        )
        self._plan_executor = PlanExecutor(
            context, state, output, transitions, waiting, deadlines, self._baselines, accounting, planner
        )
        self._timer_handler = JobTimerHandler(context, transitions, waiting, preemptor, self.wait_reasons)
        self._autoscaler = NodeAutoscaler(state, context.settings.scaling, placer, margins, waiting.queue, context.now)

    def _readmit_job(self, job: Job) -> None:
        """Route a restored `job`, or reject it if it exceeds a limit in the current settings."""
        if job.state != "waiting":
            return
        has_quotas = self.settings.queues or self.settings.licences
        is_expanding = job.array and job.array.expanded_count  # its tasks are checked individually
        if has_quotas and not is_expanding and (rejection := self.admission.find_quota_rejection(job)):
            self._transitions.reject_job(job, *rejection)
        else:
            self._transitions.route_job(job)
            self._deadlines.restore_job(job)
