"""The time, settings and work budget under which a cycle runs."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from policies.scheduler.work_budget import TASK_WORK, WorkBudget
from policies.settings.policy import PolicySettings


class QueueingFeatures(NamedTuple):
    """The queueing mechanisms that a policy enables. The baseline policies disable some."""

    ranks_jobs: bool = True  # otherwise first come, first served
    reserves_capacity: bool = True
    backfills: bool = True
    learns_job_mix: bool = True


BASELINE_FEATURES = {
    "fifo": QueueingFeatures(ranks_jobs=False, reserves_capacity=False, backfills=False, learns_job_mix=False),
    "easy": QueueingFeatures(ranks_jobs=False, learns_job_mix=False),
    "best-fit": QueueingFeatures(ranks_jobs=False, reserves_capacity=False, learns_job_mix=False),
    "run-at-once": QueueingFeatures(ranks_jobs=False, reserves_capacity=False),
}


class CycleContext:
    """Values that every step reads. It holds no record, index or collaborator: steps receive those explicitly."""

    __slots__ = ("budget", "features", "now", "pending_tasks", "scheduling", "settings")

    def __init__(self, settings: PolicySettings, budget: WorkBudget, now: float) -> None:
        self.settings, self.budget, self.now = settings, budget, now
        self.scheduling = settings.scheduling  # a planner may override it
        self.features = BASELINE_FEATURES.get(settings.policy, QueueingFeatures())
        # Tasks run in order, before the next event, over as many rounds as needed. They are not journalled, so each
        # must be derivable from the records after a restart.
        self.pending_tasks: deque[Callable[[], object]] = deque()

    def run_pending_tasks(self) -> Iterator[None]:
        """Run `pending_tasks` until it is empty. Yield whenever the work budget is exhausted."""
        tasks, budget = self.pending_tasks, self.budget
        while tasks:
            if budget.is_exhausted:
                yield
            budget.spent += TASK_WORK
            tasks.popleft()()
