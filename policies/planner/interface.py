"""The interface between the scheduler, which owns the records, and a planner, which only reads them."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from policies.accounting.actions import Pause, PlacementDenial, StartWindow
from policies.accounting.power_limits import PowerLimits
from policies.accounting.power_model import PowerModel
from policies.contract.decisions import Rollback, Scale, Slot, Throttle
from policies.grid.forecasts import GridForecastCache
from policies.grid.store import GridStore
from policies.settings.policy import PolicySettings, SchedulingSettings
from policies.state.accounting_records import StartOption
from policies.state.records import Job, PlannedRun


class PlannerInputs(NamedTuple):
    """The settings, and the parts of the scheduler's accounting that a planner reads."""

    settings: PolicySettings
    store: GridStore
    power: PowerModel
    power_limits: PowerLimits
    is_canary: bool = False


class JobChange(NamedTuple):
    """A transition of `job`.

    `overridden` means that the scheduler released it early, or did not apply its `Pause`. `limited` means that its GPU
    power limit changed, or that the scheduler refused a change.
    """

    kind: Literal["started", "stopped", "ended", "overridden", "limited"]
    time: float
    job: Job
    region: str | None = None  # for `overridden`: the region in which a trial placement failed


class Hold(NamedTuple):
    """Keep a waiting job out of the queue until a `Release`. It is published as `defer` if it differs from the last."""

    job: Job
    until: float | None
    code: str
    reason: str
    plan: tuple[PlannedRun, ...] = ()
    window: StartWindow | None = None  # if set, the job is deferred only while capacity can be reserved in it
    options: tuple[StartOption, ...] = ()  # if not empty, they replace those in the job's record


class Release(NamedTuple):
    """Queue a job, so that it starts as soon as it fits. A later `Release` replaces these constraints."""

    job: Job
    regions: tuple[str, ...] | None = None  # intersected with `job.regions`
    spot: bool = True  # whether a pausable job may use spot nodes
    order: float | None = None  # a time; sorts ascending, before jobs without one
    window: StartWindow | None = None  # if set, capacity is reserved in it where possible
    options: tuple[StartOption, ...] = ()  # as in `Hold`


class PlannedLimit(NamedTuple):
    """A limit in watts for each GPU, with estimates as fractions of the values without a limit."""

    watts: float
    speed: float
    min_speed: float  # the lowest plausible speed, for which time is reserved
    draw_ratio: float  # includes the host's draw
    cost_ratio: float  # replaces `draw_ratio` in the objective; lower for a limit that is worth measuring


class SetGpuLimit(NamedTuple):
    """Set the GPU power limit of a running job, or lift it if `limit` is None."""

    job: Job
    limit: PlannedLimit | None
    finish_time: float = math.inf  # the deadline that its dependent jobs impose
    is_planned: bool = True  # otherwise the limit applies only while no job waits for a GPU


PlannerAction = Hold | Release | Pause | SetGpuLimit | Throttle | Scale | Rollback


class PoolPlan(NamedTuple):
    """The result of one planning step. `scheduling`, if set, overrides the `[scheduling]` settings.

    `is_dormant` states that the planner has no input to plan with. Until its next step or a grid value, it
    then receives only `should_plan_job` for a job without a whole GPU, `data`, `deadline` and `max_delay`.
    """

    actions: Sequence[PlannerAction] = ()
    scheduling: SchedulingSettings | None = None
    is_dormant: bool = False


class PlannedCapacity(NamedTuple):
    """The cores, bytes and GPUs that all replicas of `job` use in `region` from `start` to `end`."""

    job: str
    region: str
    start: float
    end: float
    cpu: float
    memory: float
    gpu: float


class PlanExplanation(NamedTuple):
    """The estimated saving from more slack. For a previewed job, `action` is the planner's predicted action."""

    counterfactual: str | None
    action: Hold | Release | None = None


class Planner:
    """The interface. Its defaults defer no job, so an instance is also the fallback for a planner that has failed."""

    forecasts: GridForecastCache | None = None  # the grid forecasts in use; set by `configure`
    degraded: str | None = None  # the fallback in use, and its cause
    handled_error: Exception | None = None  # the latest exception that the planner caught; the worker logs it

    def configure(self, inputs: PlannerInputs) -> None:
        """Use `inputs` in subsequent calls. Called before any other method, and again when the settings change."""

    def should_plan_job(self, now: float, job: Job) -> bool:
        """Register a `job` that became ready or was updated. Return whether it must wait for a `Hold` or `Release`."""
        return False

    def observe_change(self, change: JobChange) -> None:
        """Register `change`. It is delivered immediately, since the placements of the same cycle depend on it."""

    def plan(self, now: float) -> PoolPlan:
        """Run one planning step. Called in each cycle, after its events and before its placements."""
        return PoolPlan()

    def get_wake_time(self) -> float:
        """Return the time at which `plan` must next be called if no event arrives."""
        return math.inf

    def rank_regions(self, now: float, job: Job) -> Sequence[str] | None:
        """Return the regions in which to try placing `job`, in preference order, or None to use only bin packing."""
        return None

    def check_admission(self, now: float, job: Job, region: str, slots: tuple[Slot, ...]) -> PlacementDenial | None:
        """Return a denial if `job` should not start in `slots`. The scheduler then tries the next region."""
        return None

    def choose_gpu_limit(self, now: float, job: Job) -> SetGpuLimit | None:
        """Return the limit for the slowable `job`, which was just placed. Called before its `started` change."""
        return None

    def describe_start(self, now: float, job: Job) -> str:
        """Return the text to append to the `place` reason of `job`."""
        return ""

    def prepare_explanations(self, now: float) -> Iterator[None]:
        """Do the part of `explain_job` that does not depend on the job, in steps. It changes no decision."""
        return iter(())

    def explain_job(self, now: float, job: Job) -> PlanExplanation | None:
        """Return a trial plan's result for a waiting or unsubmitted `job`, or None if it cannot be deferred."""
        return None

    def get_planned_runs(self, now: float, include_running: bool = False) -> Iterable[PlannedCapacity]:
        """Return the capacity of deferred jobs that start within `scaling.lead`.

        With `include_running`, return that of live attempts, followed by that of all deferred jobs.
        """
        return ()
