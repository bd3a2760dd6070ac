"""Applies the actions of the planner and of the power limits."""

from collections.abc import Iterator
from dataclasses import dataclass

from policies.accounting.actions import LimitAction, Pause
from policies.accounting.pool_accounting import Accounting
from policies.contract.decisions import PowerCap, Rollback, Scale, Throttle
from policies.planner.interface import Hold, PlannerAction, SetGpuLimit
from policies.scheduler.context import CycleContext
from policies.scheduler.deadlines import DeadlineProtection
from policies.scheduler.gpu_slowdown import SlowdownController
from policies.scheduler.ledger_baselines import BaselineTracker
from policies.scheduler.output import RoundOutput
from policies.scheduler.planner_guard import GuardedPlanner
from policies.scheduler.transitions import JobTransitions
from policies.scheduler.waiting_jobs import WaitingJobs
from policies.scheduler.work_budget import TASK_WORK
from policies.state.pool import PoolState

BUDGET_RECOUNT_WORK = 3  # per job


@dataclass(eq=False)
class PlanExecutor:
    """Each generator yields whenever the work budget is exhausted."""

    _context: CycleContext
    _state: PoolState
    _output: RoundOutput
    _transitions: JobTransitions
    _waiting_jobs: WaitingJobs
    _deadlines: DeadlineProtection
    _baselines: BaselineTracker
    _accounting: Accounting
    _planner: GuardedPlanner

    def __post_init__(self) -> None:
        self._slowdown = SlowdownController(
            self._context,
            self._state,
            self._output,
            self._waiting_jobs,
            self._deadlines,
            self._accounting,
            self._planner,
        )

    def enforce_limits(self) -> Iterator[None]:
        context, budget = self._context, self._context.budget
        for action in self._accounting.enforce_limits(context.now):
            self._apply_action(action)
            if budget.is_exhausted:
                yield
        for _ in self._accounting.update_totals(context.now):
            budget.spent += BUDGET_RECOUNT_WORK
            if budget.is_exhausted:
                yield

    def run_planner(self) -> Iterator[None]:
        """Get a plan and apply it. If the planner fails or recovers, every waiting job is routed again."""
        context, planner, budget = self._context, self._planner, self._context.budget
        if (planner.fault or planner.retry_time) and planner.update_status(context.now):
            self._transitions.reroute_waiting_jobs()
            yield from context.run_pending_tasks()
        yield from self._deadlines.update_timeline()
        self._slowdown.lift_due_limits()
        plan = planner.plan(context.now)
        for action in self._deadlines.review_actions(plan.actions):
            self._baselines.observe_action(action)
            self._apply_action(action)
            budget.spent += TASK_WORK
            if budget.is_exhausted:
                yield
        context.scheduling = plan.scheduling or context.settings.scheduling
        if planner.fault and planner.update_status(context.now):
            self._transitions.reroute_waiting_jobs()
            yield from context.run_pending_tasks()
        elif context.pending_tasks:  # after a rollback
            yield from context.run_pending_tasks()
            yield from self.run_planner()

    def _apply_action(self, action: PlannerAction | LimitAction) -> None:
        """Apply `action`, unless it pauses a gold or unpausable job, or its job no longer accepts planner actions."""
        if isinstance(action, PowerCap | Throttle | Scale | Rollback):
            if isinstance(action, Throttle) and (node := self._state.nodes.get(action.node)):
                self._state.update_node(node, throttle_watts=action.watts)
            elif isinstance(action, Rollback):
                self._transitions.reroute_waiting_jobs()
            elif isinstance(action, PowerCap):
                self._planner.record_limit_change(self._context.now, self._state.live_jobs[action.job])
            self._output.emit_decision(action)
        elif isinstance(action, SetGpuLimit):
            self._slowdown.apply_action(action)
        elif isinstance(action, Pause):
            if action.job.state == "running" and action.job.spec.pausable and action.job.spec.tier != "gold":
                self._transitions.stop_job(action.job, action.cause, action.reason)
        elif self._waiting_jobs.accepts_planner_action(action.job):
            if isinstance(action, Hold):
                self._waiting_jobs.defer_job(action.job)
                self._transitions.announce_wait(action.job, action.code, action.until, action.reason, action.plan)
            else:
                self._waiting_jobs.release_job(action)
