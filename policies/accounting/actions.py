"""The actions that both the hard limits and the planner produce."""

from typing import NamedTuple

from policies.contract.decisions import PowerCap, Scale, StopCause, Throttle
from policies.state.records import Job


class StartWindow(NamedTuple):
    """The latest start time at which a job meets its deadline, and its duration in seconds from that start."""

    latest_start: float
    duration: float


class Pause(NamedTuple):
    """Stop a running pausable job. After it has stopped, it is routed to the planner again."""

    job: Job
    cause: StopCause
    reason: str
    window: StartWindow | None = None  # if set, the job is stopped only if capacity can be reserved in it
    resume: tuple[str, float] | None = None  # the planned region and time, which a trial placement must confirm


class PlacementDenial(NamedTuple):
    """A denial of a placement that fits the free capacity. `until` is the time of the next retry, if known."""

    code: str
    reason: str
    until: float | None = None
    seconds_until_limit: float = 0.0  # until the start of the power limit that denies it; 0 if that has begun


LimitAction = Pause | PowerCap | Throttle | Scale
