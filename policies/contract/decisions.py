"""The scheduler's output decisions, in their published form."""

from collections.abc import Callable
from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType
from msgspec.json import Decoder

from policies.contract.events import FailureCause

StopCause = Literal["preempted", "paused", "migrated", "cancelled", "failed", "lost", "time_limit"]
Outcome = Literal["finished", "failed", "cancelled"]


class Slot(Struct, frozen=True, gc=False):
    """The node and GPU indexes of one replica."""

    node: str
    gpus: tuple[int, ...]


class Audit(Struct, frozen=True, kw_only=True, gc=False):
    """The provenance of a decision, and its link in the pool's hash chain. Added on publication."""

    v: int
    policy: str
    settings: str  # digest of the policy settings
    model: str
    canary: str | UnsetType = UNSET
    shadow: bool | UnsetType = UNSET  # true: executors must ignore the decision
    key: str | UnsetType = UNSET
    prev: str
    hash: str


class Decision(Struct, kw_only=True, tag_field="type", gc=False):
    """Decisions with the same `id` are duplicates."""

    id: str = ""
    time: str = ""
    pool: str = ""
    reason: str
    audit: Audit | UnsetType = UNSET


class JobDecision(Decision, kw_only=True):
    job: str
    traceparent: str | UnsetType = UNSET


class Place(JobDecision, kw_only=True, tag="place"):
    """Start this attempt. Resources are per replica."""

    attempt: int
    region: str
    cpu: float
    memory: int
    gpu: float
    slots: tuple[Slot, ...]
    resources: dict[str, int] | UnsetType = UNSET
    time_limit: float | UnsetType = UNSET  # seconds
    grace: float | UnsetType = UNSET  # the job's own seconds between SIGTERM and SIGKILL
    array_index: int | UnsetType = UNSET  # `job` is then `{array id}_{array_index}`
    schedule: str | UnsetType = UNSET  # the schedule that submitted the job or its array
    gpu_power_limit: float | UnsetType = UNSET  # watts for each GPU
    signature: str | UnsetType = UNSET
    payload: Any = None


class Defer(JobDecision, kw_only=True, tag="defer"):
    """The job is waiting. `until` is its planned or estimated start time."""

    code: str
    until: str | None
    region: str | None = None  # of the planned start; null if the job is queued and has no plan


class Stop(JobDecision, kw_only=True, tag="stop"):
    """Stop this attempt within `grace` seconds, then send `job.stopped`."""

    attempt: int
    slots: tuple[Slot, ...]
    grace: float
    cause: StopCause


class Reject(JobDecision, kw_only=True, tag="reject"):
    """The job will never run."""

    code: str


class TaskCounts(Struct, frozen=True, gc=False):
    """The number of an array's tasks with each outcome."""

    finished: int
    failed: int
    cancelled: int


class End(JobDecision, kw_only=True, tag="end"):
    """The job reached a terminal state."""

    outcome: Outcome
    late_seconds: float | UnsetType = UNSET  # past its deadline or max_delay; absent if it was on time
    exit_code: int | UnsetType = UNSET  # of the last attempt; for an array, of its first failed task
    cause: FailureCause | UnsetType = UNSET  # the limit that a failed job exceeded
    tasks: TaskCounts | UnsetType = UNSET  # only for an array


class PowerCap(JobDecision, kw_only=True, tag="power_cap"):
    """Set the power limit of each GPU of this running attempt, in watts. Null removes the limit."""

    attempt: int
    slots: tuple[Slot, ...]
    gpu_power_limit: float | None


class Throttle(Decision, kw_only=True, tag="throttle"):
    """Cap the node's power at `watts`. Null removes the cap."""

    node: str
    watts: float | None


class Scale(Decision, kw_only=True, tag="scale"):
    """Add `nodes` nodes by the time `by`, or remove them if negative. `idle` lists the nodes that can be removed."""

    region: str
    nodes: int
    by: str
    idle: tuple[str, ...] = ()


class Rollback(Decision, kw_only=True, tag="rollback"):
    """The canary regressed, so the base settings apply to all of the pool's jobs again."""

    canary: str


AnyDecision = Place | Defer | Stop | Reject | End | PowerCap | Throttle | Scale | Rollback
decode_decision: Callable[[bytes], AnyDecision] = Decoder(AnyDecision).decode
