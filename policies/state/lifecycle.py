"""The job state machine. An unlisted transition is a bug, so stale and duplicate events must be dropped first."""

from typing import Literal

JobState = Literal["waiting", "running", "stopping", "finished", "failed", "cancelled", "rejected"]
LifecycleAction = Literal["place", "stop", "requeue", "finish", "fail", "cancel", "reject"]
WaitState = Literal[
    "blocked",  # by a parent job, `not_before` or a deleted queue; also the initial sub-state, and that of an array
    "deferred",  # the planner has accepted the job and has not released it
    "queued",  # in the pending queue, to be placed when it fits
    "preempting",  # out of the queue until its victims have stopped
]

TRANSITIONS: dict[JobState, dict[LifecycleAction, JobState]] = {
    # Only an array finishes or fails from `waiting`, since only its tasks run.
    "waiting": {
        "place": "running",
        "cancel": "cancelled",
        "reject": "rejected",
        "finish": "finished",
        "fail": "failed",
    },
    "running": {"stop": "stopping", "finish": "finished", "fail": "failed", "requeue": "waiting"},
    "stopping": {"requeue": "waiting", "finish": "finished", "fail": "failed", "cancel": "cancelled"},
}
TERMINAL_STATES: frozenset[JobState] = frozenset({"finished", "failed", "cancelled", "rejected"})
LIVE_STATES: frozenset[JobState] = frozenset({"running", "stopping"})
