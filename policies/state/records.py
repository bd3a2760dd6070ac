"""The records that a pool journals. Only `PoolState` writes them, and all other state is rebuilt from them."""

import math
from typing import NamedTuple

from msgspec import Struct, field

from policies.contract.decisions import Slot, StopCause
from policies.contract.events import FailureCause, JobCancelled, JobSubmitted, JobUpdated, NodeUp
from policies.state.accounting_records import EnergyProfile, JobAccount, LedgerAccount, UsageStep
from policies.state.batch_records import ArrayProgress, MaintenanceWindow, Schedule
from policies.state.canary_records import CanaryTrial
from policies.state.energy_records import AttemptMeter, DrawHistory
from policies.state.lifecycle import JobState
from policies.state.slowdown_records import LimitSamples, Slowdown

MAX_TIMEOUT_SKEW_SECONDS = 600


class TimelineEntry(Struct, frozen=True, array_like=True, gc=False):
    time: float
    kind: str
    reason: str


class PlannedRun(Struct, frozen=True, array_like=True, gc=False):
    """One uninterrupted run in a deferred job's plan."""

    region: str
    start: float
    end: float


class Job(Struct, omit_defaults=True, eq=False, gc=False):
    spec: JobSubmitted  # as submitted
    submit_time: float = field(name="submitted")  # `spec.time`, clamped to its arrival time
    regions: tuple[str, ...] | None = None  # those that `regions`, `home` and `latency` allow
    priority: int = 0
    deadline: float | None = None
    max_delay: float | None = None
    update_times: dict[str, float] | None = field(default=None, name="updated")  # of those three fields
    state: JobState = "waiting"
    expected_runtime: float | None = field(default=None, name="expected")  # None if unknown
    runtime_bound: float | None = field(default=None, name="bound")  # an upper bound; infinite for a service
    runtime_low_estimate: float | None = field(default=None, name="brisk")  # weighted towards early exits
    progress_seconds: float = field(default=0.0, name="progress")  # of a pausable job's earlier attempts
    failure_count: int = field(default=0, name="failures")
    not_before: float = 0.0  # `start_after`, or the end of a retry's back-off
    pending_parents: tuple[str, ...] = field(default=(), name="awaits")  # those that it still waits for
    code: str = ""  # the reason code of its latest `defer` or `reject`
    expected_start_time: float | None = field(default=None, name="until")  # planned or estimated
    reservation_pinned: bool = field(default=False, name="firm")  # later arrivals cannot overtake it
    # The latest attempt.
    attempt: int = 0
    region: str = ""
    slots: tuple[Slot, ...] = ()
    expected_cores: float = field(default=0.0, name="cores")  # predicted usage per replica
    cpu_used: float | None = None  # measured usage, if the executor reported it
    placement_time: float = field(default=0.0, name="started")
    reported_start_time: float | None = None  # these three are written by `attempt_times`
    reported_end_time: float | None = None
    clock_offsets: dict[int, float] | None = None  # by replica: seconds to add to its executor's event times
    quota_charge: tuple[int, int, float] = field(default=(0, 0, 0), name="charged")
    ended_replicas: frozenset[int] = field(default=frozenset(), name="done")
    finished_replicas: frozenset[int] = field(default=frozenset(), name="finished")  # those that succeeded
    stop_cause: StopCause | None = None
    stop_request_time: float = field(default=0.0, name="stop_ordered")
    uses_retry: bool = False  # whether the pending stop counts as a failure
    end_time: float | None = field(default=None, name="ended")  # None until it is in a terminal state
    timeline: list[TimelineEntry] = []
    account: JobAccount | None = None
    received_time: float | None = None  # the submit's arrival time, if a timeout counts from it
    failed_nodes: tuple[str, ...] = ()  # where an attempt failed for an unknown cause
    is_placeholder: bool = False  # adopted from an executor's report: its submit and payload are lost
    plan: tuple[PlannedRun, ...] = ()  # while deferred: the plan of its latest `defer`
    exit_code: int | None = None  # of the latest attempt that ended; for an array, of its first failed task
    failure_cause: FailureCause | None = None  # the limit that that attempt exceeded
    array: ArrayProgress | None = None  # set if `spec.array` is: the record stands for its tasks, and is never placed
    array_index: int | None = None  # set for a task of an array
    target_end_time: float | None = None  # of a task: its array needs it to end by then; missing it is not lateness
    schedule: str | None = None  # the schedule that submitted it or its array
    gpu_power_limit: float | None = None  # of the latest attempt, in watts for each GPU
    meter: AttemptMeter | None = None  # of the latest attempt
    slowdown: Slowdown | None = None  # set once the planner has limited its GPUs
    arrival_index: int = 0  # its position among the pool's jobs, from 1
    submit_digest: bytes | None = None  # set only in the partial, read-only record of an archived job

    @property
    def id(self) -> str:
        return self.spec.job

    @property
    def array_id(self) -> str | None:
        """The id of the array of which this job is a task."""
        return None if self.array_index is None else self.spec.job.rpartition("_")[0]

    @property
    def planning_deadline(self) -> float:
        """The earlier of `deadline` and `target_end_time`; infinite if it has neither."""
        deadline = math.inf if self.deadline is None else self.deadline
        return deadline if self.target_end_time is None else min(deadline, self.target_end_time)

    @property
    def is_slowable(self) -> bool:
        """Whether the job may run under a GPU power limit."""
        spec = self.spec
        is_allowed = self.deadline is not None if spec.slowable is None else spec.slowable
        return is_allowed and spec.gpu >= 1 and spec.tier != "gold" and not spec.external

    @property
    def attempt_start_time(self) -> float:
        """The start of the latest attempt as its executor reported it, or else `placement_time`."""
        return self.placement_time if self.reported_start_time is None else self.reported_start_time

    @property
    def attempt_end_time(self) -> float | None:
        """The end of the latest attempt's last replica; None while the attempt is live."""
        if self.reported_end_time is None:
            return self.end_time if self.attempt else None
        return self.reported_end_time if len(self.ended_replicas) == self.spec.replicas else None

    @property
    def close_time(self) -> float:
        """The time of an ended job's `end` or `reject` decision, which is at least `end_time`."""
        return self.timeline[-1].time if self.timeline else self.end_time or 0.0

    @property
    def start_timeout_time(self) -> float:
        """The time at which the job is rejected unless it has started; infinite without `give_up_after`."""
        if self.spec.give_up_after is None:
            return math.inf
        delay = 0.0 if self.received_time is None else self.received_time - self.submit_time
        # A timeout that had expired on arrival is attributed to a slow clock, and counts from the arrival.
        is_skewed = self.spec.give_up_after < delay <= MAX_TIMEOUT_SKEW_SECONDS
        return self.submit_time + delay * is_skewed + self.spec.give_up_after

    def get_work_seconds(self, end_time: float) -> float:
        """Return the time from the latest attempt's start to `end_time`, less that lost to GPU power limits."""
        start_time = self.attempt_start_time
        return end_time - start_time - (self.meter.get_lost_seconds(start_time, end_time) if self.meter else 0.0)

    @property
    def is_replaceable(self) -> bool:
        """Whether a corrected submit may reuse the id: the job was rejected before its first attempt."""
        return self.state == "rejected" and not self.attempt

    @property
    def is_flexible(self) -> bool:
        """Whether the job may be deferred for carbon or price."""
        return self.runtime_bound is not None if self.deadline is not None else self.max_delay is not None


class Node(Struct, omit_defaults=True, eq=False):
    name: str
    spec: NodeUp | None = None  # None until its first `node.up`
    is_up: bool = field(default=False, name="up")
    up_change_time: float = field(default=0.0, name="up_changed")  # of the event that last set `is_up`
    is_drained: bool = field(default=False, name="drained")
    drain_change_time: float = field(default=0.0, name="drain_changed")
    down_time: float = field(default=0.0, name="down_at")  # of the latest `node.down`, even a stale one
    sends_heartbeats: bool = field(default=False, name="heartbeats")
    is_silent: bool = field(default=False, name="silent")
    is_lost: bool = field(default=False, name="given_up")  # silent for longer than `lost_after`
    orphaned_attempts: tuple[tuple[str, int], ...] = field(default=(), name="strays")  # ended, but still listed
    failure_rate: float = 0.0  # the estimated probability that an attempt on it fails
    failed_jobs: tuple[str, ...] = ()  # since its last success
    quarantine_end_time: float = field(default=0.0, name="set_aside_until")
    throttle_watts: float | None = None
    is_cordoned: bool = field(default=False, name="cordoned")  # by `schedulable: false` in `node.up`
    has_unknown_attempts: bool = field(default=False, name="holds_unknown_work")  # in its latest heartbeat
    scheduled_drains: tuple[tuple[float, bool], ...] = ()  # by time: true for a drain, false for a resume
    inactive_time: float = 0.0  # when it last went down or was lost, on the scheduler's clock
    last_heartbeat_time: float | None = None  # written only when it becomes silent
    unattributed_failures: tuple[str, ...] = ()  # jobs that failed on it for an unknown cause since its last success
    maintenance_windows: tuple[MaintenanceWindow, ...] = ()  # current and future ones: disjoint, ordered by time


class QueueUsage(NamedTuple):
    """A queue's exponentially decayed average usage at `time`, in cores, bytes and GPU units."""

    time: float
    cpu: float
    memory: float
    gpu: float


class PoolSwitches(Struct, frozen=True, omit_defaults=True):
    deferring: bool = True
    placing: bool = True
    deferring_changed: float = 0.0
    placing_changed: float = 0.0


class StateChanges(Struct, omit_defaults=True):
    """One journal entry: records that replace their earlier versions. A snapshot contains every record."""

    sequence: int = 0  # the number of the latest decision
    switches: PoolSwitches = PoolSwitches()
    jobs: list[Job] = []
    nodes: list[Node] = []
    early_events: dict[str, list[JobCancelled | JobUpdated]] = field(default={}, name="early")  # [] deletes
    usage: dict[str, QueueUsage] = {}
    accounts: dict[str, LedgerAccount] = {}
    removed_jobs: list[str] = field(default=[], name="forgotten_jobs")  # applied before `jobs`
    removed_nodes: list[str] = field(default=[], name="forgotten_nodes")  # applied before `nodes`
    chain_hash: str = field(default="", name="seal")  # the hash of the latest decision
    scales: dict[str, tuple[int, float]] = {}  # by region: node count and time of the latest `scale`
    canary_trial: CanaryTrial | None = field(default=None, name="trial")
    scale_targets: dict[str, tuple[int, int]] = {}  # of each region's latest `scale`: nodes to add, and in total
    arrival_count: int = 0  # the highest `arrival_index`
    updated_jobs: list[Job] = []  # each keeps the `spec` of its earlier version, so that a payload is journalled once
    archived_jobs: list[str] = []  # applied before `jobs`
    past_jobs: list[Job] = []  # only in a snapshot
    # Unlike the other records, these three are added to their earlier versions. See `UsageSums`.
    usage_lines: dict[str, LedgerAccount] = {}
    energy_profiles: dict[str, EnergyProfile] = {}
    usage_steps: dict[int, UsageStep] = {}
    usage_day: int = 0
    outcomes: dict[str, JobState] = {}  # of expired jobs, oldest first
    schedules: dict[str, Schedule | None] = {}  # by name; None deletes
    draws: dict[str, DrawHistory] = {}  # by GPU model and job name, least recently updated first
    power_curves: dict[str, tuple[LimitSamples, ...]] = {}  # by workload or class, in the same order
