"""Compiles or loads the scheduler's kernels, so that the first real job does not wait for them."""

from policies.accounting.actions import StartWindow
from policies.contract.events import JobFinished, JobSubmitted, NodeUp
from policies.planner.interface import Hold, Planner, PlannerAction, PoolPlan
from policies.scheduler.cycle import Scheduler
from policies.settings.policy import PolicySettings, QueueSettings, Quota
from policies.state.pool import PoolState
from policies.state.records import Job


class _DeferringPlanner(Planner):
    """Defers each job that has a deadline, with a start window, so that capacity is reserved for it."""

    def __init__(self) -> None:
        self._holds: list[PlannerAction] = []

    def should_plan_job(self, now: float, job: Job) -> bool:
        if job.deadline is not None:
            self._holds.append(Hold(job, 3600, "carbon", "", window=StartWindow(3600, 3600)))
        return job.deadline is not None

    def plan(self, now: float) -> PoolPlan:
        holds, self._holds = self._holds, []
        return PoolPlan(holds)


def compile_scheduler_kernels() -> None:
    """Compile the kernels by running rounds that place, reserve, preempt, restore and defer."""
    queue = QueueSettings(limit=Quota(cpu=100), tiers=("gold", "silver"))
    scheduler = Scheduler(PoolState("default"), PolicySettings(queues={"default": queue}), Planner(), 0)
    scheduler.run_until_idle(0, [NodeUp(time=0, node="node", cpu=4, memory=0, gpu=2)])
    scheduler.run_until_idle(0, [JobSubmitted(time=0, job="infeasible", cpu=1, gpu=4)])
    scheduler.run_until_idle(0, [JobSubmitted(time=0, job=job, cpu=1, replicas=2, pausable=True) for job in "abc"])
    scheduler.run_until_idle(0, [JobSubmitted(time=0, job="wide", cpu=3)])
    scheduler.run_until_idle(
        600, [JobFinished(time=600, job="a"), JobSubmitted(time=600, job="gold", cpu=4, tier="gold")]
    )
    scheduler.apply_settings(scheduler.settings)
    scheduler.run_until_idle(600)
    scheduler = Scheduler(PoolState("default"), PolicySettings(), _DeferringPlanner(), 0)
    scheduler.run_until_idle(0, [NodeUp(time=0, node="node", cpu=4, memory=0)])
    scheduler.run_until_idle(0, [JobSubmitted(time=0, job="deferred", cpu=4, runtime=3600, deadline=7200)])
    scheduler.run_until_idle(0, [JobSubmitted(time=0, job="long", cpu=1, runtime=86400)])
