"""How much time a running job can lose to a GPU power limit."""

import math
from typing import NamedTuple

from policies.contract.values import MINUTE
from policies.settings.carbon import PlannerSettings
from policies.state.pool import PoolState
from policies.state.records import Job


class SlowdownAllowance(NamedTuple):
    """Upper bounds on the remaining seconds of work and on the time at which it must end. Either may be infinite."""

    work_seconds: float
    end_time: float

    def get_slack_seconds(self, now: float) -> float:
        return math.inf if self.end_time == math.inf else self.end_time - now - self.work_seconds


def compute_allowance(
    state: PoolState, settings: PlannerSettings, now: float, job: Job, finish_time: float = math.inf
) -> SlowdownAllowance:
    """Return the allowance under the deadline, `time_limit` and maintenance windows of `job`, and `finish_time`."""
    spec, start_time = job.spec, job.attempt_start_time
    end_time = min(finish_time, job.planning_deadline)
    end_time = min(end_time, start_time + (spec.time_limit or math.inf))
    for slot in job.slots:
        if (node := state.nodes.get(slot.node)) and node.maintenance_windows:
            end_time = min(end_time, node.maintenance_windows[0].start)
    work_seconds = math.inf if job.runtime_bound is None else job.runtime_bound
    work_seconds += settings.restart * (job.attempt - 1) * spec.pausable
    work_seconds -= job.progress_seconds + job.get_work_seconds(max(now, start_time))
    work_seconds += job.slowdown.get_error_seconds(now) if job.slowdown else 0.0
    # Half of the plan's margin, so that the planner normally changes the limit first.
    return SlowdownAllowance(work_seconds, end_time - max(settings.margin / 2, MINUTE))
