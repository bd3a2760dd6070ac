"""The scheduler's input events. Values are parsed numbers: Unix seconds, seconds, cores and bytes."""

from collections.abc import Container, Iterable, Sequence
from itertools import pairwise
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, structs

from policies.contract.values import Amount, Bytes, Cores, Count, Duration, Name, Time

MAX_REPLICAS = 10_000
MAX_ARRAY_TASKS = 1_000_000
MAX_ARRAY_INDEXES = 100_000
MAX_JOBS_PER_QUERY = 1_000
MAX_GPUS_PER_NODE = 63  # a slot's devices are the bits of one integer
MAX_METRICS_PER_SAMPLE = 1_000
MAX_RESOURCE_AMOUNT = 2**53  # some Kubernetes extended resources are counted in bytes

Tier = Literal["gold", "silver", "bronze"]
TIERS: tuple[Tier, ...] = ("gold", "silver", "bronze")
Names = Annotated[tuple[Name, ...], Meta(min_length=1, max_length=1_000)]
Labels = Annotated[dict[Name, Annotated[str, Meta(max_length=512)]], Meta(max_length=1_000)]
Resources = Annotated[dict[Name, Annotated[int, Meta(ge=0, le=MAX_RESOURCE_AMOUNT)]], Meta(max_length=64)]
Parents = Annotated[tuple[Name, ...], Meta(max_length=10_000)]
ExitCode = Annotated[int, Meta(ge=-(2**31), lt=2**32)]
FailureCause = Literal["time_limit", "out_of_memory"]
OverlapRule = Literal["wait", "skip", "allow"]
ScheduleName = Annotated[str, Meta(max_length=200, pattern=r"^[^\x00-\x1f\x7f]+$(?!\n)")]
Ordinal = Annotated[int, Meta(ge=1, le=10**9)]
Priority = Annotated[int, Meta(ge=-(2**31), le=2**31)]
QueuePath = Annotated[str, Meta(max_length=512, pattern=r"^[^/\x00-\x1f]+(/[^/\x00-\x1f]+){0,7}$(?!\n)")]
TraceParent = Annotated[str, Meta(pattern=r"^[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}$(?!\n)")]


class StrictRecord(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True, gc=False):
    """An immutable record that rejects unknown fields."""


class Event(StrictRecord, frozen=True, kw_only=True, tag_field="type"):
    time: Time
    pool: Name = "default"


class Metric(Event, frozen=True, kw_only=True, tag="metric"):
    """A load sample. In JSON, each entry of `values` is a top-level field."""

    node: Name
    values: dict[str, float]


class Grid(Event, frozen=True, kw_only=True, tag="grid"):
    """Carbon intensity (gCO2e/kWh), price (per MWh) or a power cap (W) for one region and interval."""

    region: Name
    carbon: Annotated[float, Meta(ge=0, le=1e5)] | None = None
    price: Annotated[float, Meta(ge=-1e9, le=1e9)] | None = None
    power_limit: Amount | None = None
    start: Time | None = None
    duration: Duration = 3600.0
    kind: Literal["average", "marginal"] = "average"
    currency: Annotated[str, Meta(pattern="^[A-Z]{3}$")] | None = None
    scope: Literal["all", "pool"] = "all"  # the pools that use `carbon` and `price`: every pool, or only `pool`

    def __post_init__(self) -> None:
        if self.carbon is None and self.price is None and self.power_limit is None:
            raise ValueError("a grid event needs `carbon`, `price` or `power_limit`")
        if self.duration <= 0:
            raise ValueError("`duration` must be above 0")


class ReservedResources(StrictRecord, frozen=True, kw_only=True):
    """Resources reserved for workloads that Lowtide did not place. Reserved GPUs are the node's last devices."""

    cpu: Cores = 0.0
    memory: Bytes = 0
    gpu: Amount = 0.0


class RunningAttempt(StrictRecord, frozen=True, kw_only=True):
    """An attempt running on a node. The fields copied from `place` let a restored pool recover its allocation."""

    job: Name
    attempt: Ordinal = 1
    replica: Count | None = None
    replicas: Annotated[int, Meta(ge=1, le=MAX_REPLICAS)] = 1
    cpu: Cores | None = None
    memory: Bytes = 0
    gpu: Annotated[float, Meta(ge=0, le=MAX_GPUS_PER_NODE)] = 0.0
    gpus: tuple[Annotated[int, Meta(ge=0, lt=MAX_GPUS_PER_NODE)], ...] = ()


class NodeEvent(Event, frozen=True, kw_only=True):
    node: Name


class NodeUp(NodeEvent, frozen=True, kw_only=True, tag="node.up"):
    """A node and its capacity. With `running`, it is also a heartbeat."""

    cpu: Cores
    memory: Bytes
    region: Name = "default"
    gpu: Annotated[int, Meta(ge=0, le=MAX_GPUS_PER_NODE)] = 0
    gpu_model: Name | None = None
    gpu_memory: Bytes | None = None
    gpu_power_limit_range: tuple[Amount, Amount] | None = None  # the lowest and highest settable watts per GPU
    labels: Labels = {}
    watts_idle: Amount | None = None
    watts_max: Amount | None = None
    throttle: bool = False
    price_per_hour: Amount | None = None
    spot: bool = False
    reserved: ReservedResources = ReservedResources()
    resources: Resources = {}
    queues: Names | None = None
    tiers: Annotated[tuple[Tier, ...], Meta(min_length=1)] | None = None
    selector_prefix: Name | None = None  # the node accepts only jobs with a `selector` key that has this prefix
    running: Annotated[tuple[RunningAttempt, ...], Meta(max_length=10_000)] | None = None
    schedulable: bool = True  # false: its executor accepts no new work. Independent of `node.drain`

    def __post_init__(self) -> None:
        if self.watts_idle is not None and self.watts_max is not None and self.watts_idle > self.watts_max:
            raise ValueError("`watts_idle` is above `watts_max`")
        if (limits := self.gpu_power_limit_range) and not 0 < limits[0] <= limits[1]:
            raise ValueError("`gpu_power_limit_range` must be [lowest, highest] in watts, both above 0")

    def accepts_selector(self, selector: Iterable[tuple[str, str]]) -> bool:
        """Return whether the `selector` items of a job satisfy `selector_prefix`."""
        return self.selector_prefix is None or any(key.startswith(self.selector_prefix) for key, _ in selector)


class NodeDrain(NodeEvent, frozen=True, kw_only=True, tag="node.drain"):
    """The node accepts no new jobs, and its pausable jobs are stopped. `start` and `end` bound a maintenance window."""

    start: Time | None = None
    end: Time | None = None

    def __post_init__(self) -> None:
        if self.start is not None and self.end is not None and self.end <= self.start:
            raise ValueError("`end` must be after `start`")


class NodeResume(NodeEvent, frozen=True, kw_only=True, tag="node.resume"):
    """Undoes a drain."""


class NodeDown(NodeEvent, frozen=True, kw_only=True, tag="node.down"):
    """The node is removed, and its attempts are lost."""


class PoolSwitch(Event, frozen=True, kw_only=True, tag="pool.switch"):
    """`deferring: false` releases all deferred jobs; `placing: false` pauses placement. Sent on the nodes topic."""

    deferring: bool | None = None
    placing: bool | None = None


class AffinityTerm(StrictRecord, frozen=True, kw_only=True):
    """An affinity term: the jobs of `group`, within a `topology` domain (`node`, `region` or a node label)."""

    group: Name
    topology: Name = "node"


class LatencyConstraint(StrictRecord, frozen=True, kw_only=True):
    """Run only in regions within `max_ms` of the region `to`."""

    to: Name
    max_ms: Amount


class JobArray(StrictRecord, frozen=True, kw_only=True):
    """Tasks `JOB_0` to `JOB_{count - 1}`. With `indexes`, only those tasks exist, as in a rerun of failed tasks."""

    count: Annotated[int, Meta(ge=1, le=MAX_ARRAY_TASKS)]
    max_running: Ordinal | None = None
    indexes: Annotated[tuple[Count, ...], Meta(min_length=1, max_length=MAX_ARRAY_INDEXES)] | None = None

    def __post_init__(self) -> None:
        if (indexes := self.indexes) and (indexes[-1] >= self.count or any(a >= b for a, b in pairwise(indexes))):
            raise ValueError(f"`indexes` must be strictly ascending and below `count` ({self.count})")

    @property
    def task_indexes(self) -> Sequence[int]:
        return self.indexes or range(self.count)


class ExternalScheduling(StrictRecord, frozen=True, kw_only=True):
    """Another scheduler starts the job. Lowtide only plans its start, and adopts the attempts that are reported."""

    scheduler: Name
    queue_wait: Duration = 0.0  # the expected wait in that scheduler's queue, which the plan reserves before each limit
    blocked_by: Name | None = None  # why that scheduler cannot start the job yet
    note: Name | None = None  # a sentence for the job's reasons, such as why it cannot be deferred

    def describe_wait(self) -> tuple[str, str]:
        """Return the `code` and `reason` of the job's `defer` while Lowtide does not defer it."""
        note = f" {self.note}" if self.note else ""
        if self.blocked_by:
            return "dependency", f"It waits in {self.scheduler}: {self.blocked_by}.{note}"
        return "capacity", f"It is not deferred, and starts when {self.scheduler} selects it.{note}"


class JobEvent(Event, frozen=True, kw_only=True):
    job: Name
    # Set by intake for a team's topic: the event then affects only jobs in this queue or its descendants.
    within_queue: QueuePath | None = None


class JobSubmitted(JobEvent, frozen=True, kw_only=True, tag="job.submitted"):
    """A job submission. Resources are per replica."""

    cpu: Cores
    memory: Bytes = 0
    gpu: Annotated[float, Meta(ge=0, le=MAX_GPUS_PER_NODE)] = 0.0
    gpu_memory: Bytes | None = None
    gpu_models: Names | None = None
    resources: Resources | None = None
    replicas: Annotated[int, Meta(ge=1, le=MAX_REPLICAS)] = 1
    runtime: Duration | Literal["forever"] | None = None
    deadline: Time | None = None
    max_delay: Duration | None = None
    give_up_after: Duration | None = None
    pausable: bool = False
    retries: Annotated[int, Meta(ge=0, le=10_000)] = 0
    regions: Names | None = None
    latency: LatencyConstraint | None = None
    home: Name | None = None
    data: Bytes = 0
    queue: QueuePath = "default"
    user: Name | None = None
    name: Name | None = None
    tier: Tier = "silver"
    priority: Priority = 0
    selector: Labels | None = None
    isolation: Name | None = None
    group: Name | None = None
    affinity: AffinityTerm | None = None
    anti_affinity: AffinityTerm | None = None
    spread: Name | None = None
    after: Parents = ()  # each must finish
    after_any: Parents = ()  # each must end, with any outcome
    after_failure: Parents = ()  # each must fail
    start_after: Time | None = None
    time_limit: Duration | None = None  # of each attempt
    grace: Duration | None = None  # between SIGTERM and SIGKILL; the default is the pool's setting
    array: JobArray | None = None
    external: ExternalScheduling | None = None
    slowable: bool | None = None  # see `Job.is_slowable`
    watts: Amount | None = None
    traceparent: TraceParent | None = None
    signature: Annotated[str, Meta(max_length=512)] | None = None  # opaque here: agents verify it
    payload: Any = None

    def __post_init__(self) -> None:
        if self.gpu > 1 and self.gpu % 1:
            raise ValueError("`gpu` must be whole devices, or a share of one below 1")
        if self.gpu and self.gpu_memory:
            raise ValueError("give a GPU share as `gpu` or as `gpu_memory`, not both")
        if self.deadline is not None and self.runtime == "forever":
            raise ValueError("a service never finishes, so it cannot have a `deadline`: use `max_delay`")
        if self.external and (self.pausable or self.array or self.time_limit or self.slowable):
            raise ValueError("an `external` job cannot have `pausable`, `array`, `time_limit` or `slowable`")
        if self.data and self.home is None:
            raise ValueError("`data` needs a `home`: the region that it would be moved from")

    @property
    def parents(self) -> tuple[str, ...]:
        """The ids of all jobs that it depends on."""
        return self.after + self.after_any + self.after_failure

    def filter_parents(self, kept_ids: Container[str]) -> "JobSubmitted":
        """Return a copy that depends only on the parents in `kept_ids`."""
        fields = ("after", "after_any", "after_failure")
        parents = {field: tuple(job for job in getattr(self, field) if job in kept_ids) for field in fields}
        return structs.replace(self, **parents)

    def accepts_parent_state(self, parent_id: str, parent_state: str) -> bool:
        """Return whether the terminal `parent_state` of `parent_id` satisfies this job's dependency on it."""
        if self.after_failure and parent_id in self.after_failure:
            return parent_state == "failed"
        return parent_state == "finished" or parent_id not in self.after


class AttemptEvent(JobEvent, frozen=True, kw_only=True):
    attempt: Ordinal = 1
    replica: Count | None = None
    node: Name | None = None  # lets a pool restored from a backup recover an unknown attempt


class JobStarted(AttemptEvent, frozen=True, kw_only=True, tag="job.started"):
    """Optional: reports the attempt's actual start."""


class EnergyEvent(AttemptEvent, frozen=True, kw_only=True):
    energy_kwh: Amount | None = None  # measured for the replicas that the event names, since their start, before PUE
    energy_excludes: Literal["cpu", "gpu"] | None = None  # the part that `energy_kwh` omits, and the ledger models
    gpu_utilization: Annotated[float, Meta(ge=0, le=1)] | None = None  # the mean of their GPUs since their start


class JobProgress(EnergyEvent, frozen=True, kw_only=True, tag="job.progress"):
    """Optional: reports the measurements of a running attempt."""


class AttemptEndEvent(EnergyEvent, frozen=True, kw_only=True):
    exit_code: ExitCode | None = None  # the command's status; 128 + N after signal N


class JobFinished(AttemptEndEvent, frozen=True, kw_only=True, tag="job.finished"):
    """`cpu_used` is the measured cores per replica, used to predict the usage of later jobs."""

    cpu_used: Cores | None = None


class JobFailed(AttemptEndEvent, frozen=True, kw_only=True, tag="job.failed"):
    """The attempt failed. A gang fails when any replica fails."""

    reason: Annotated[str, Meta(max_length=1_000)] | None = None
    node_fault: bool | None = None  # true: the node caused it; false: the job did; null: unknown
    cause: FailureCause | None = None  # the limit that the attempt exceeded


class JobStopped(AttemptEndEvent, frozen=True, kw_only=True, tag="job.stopped"):
    """Confirms a `stop`."""


class JobUpdated(JobEvent, frozen=True, kw_only=True, tag="job.updated"):
    """For each field, the latest `time` wins."""

    priority: Priority | None = None
    deadline: Time | None = None
    max_delay: Duration | None = None

    def __post_init__(self) -> None:
        _check_update(self)


class JobCancelled(JobEvent, frozen=True, kw_only=True, tag="job.cancelled"):
    """Stops the job if it is running, and ends it as cancelled."""


class JobFilter(StrictRecord, frozen=True, kw_only=True):
    """Matches the jobs that satisfy every given field."""

    queue: QueuePath | None = None  # includes its descendants
    user: Name | None = None
    name: Name | None = None
    pattern: Name | None = None  # a shell-style pattern for the job id

    def __post_init__(self) -> None:
        if not (self.queue or self.user or self.name or self.pattern):
            raise ValueError('give `queue`, `user`, `name` or `pattern`; the pattern "*" matches every job')


class BulkEvent(Event, frozen=True, kw_only=True):
    """Applies to each unfinished job that satisfies `match` and was submitted no later than `time`."""

    match: JobFilter
    within_queue: QueuePath | None = None  # as in JobEvent


class JobsCancelled(BulkEvent, frozen=True, kw_only=True, tag="jobs.cancelled"):
    """A `job.cancelled` for each matching job."""


class JobsUpdated(BulkEvent, frozen=True, kw_only=True, tag="jobs.updated"):
    """A `job.updated` for each matching job."""

    priority: Priority | None = None
    deadline: Time | None = None
    max_delay: Duration | None = None

    def __post_init__(self) -> None:
        _check_update(self)


def _check_update(event: JobUpdated | JobsUpdated) -> None:
    if event.priority is None and event.deadline is None and event.max_delay is None:
        raise ValueError("an update needs `priority`, `deadline` or `max_delay`")


class ScheduleEvent(Event, frozen=True, kw_only=True):
    schedule: ScheduleName
    within_queue: QueuePath | None = None  # as in JobEvent


class ScheduleUpdated(ScheduleEvent, frozen=True, kw_only=True, tag="schedule.updated"):
    """Creates or replaces a schedule, which submits one job with the fields in `template` for each period."""

    cron: Name
    template: dict[str, Any]
    time_zone: Name = "UTC"
    window: Duration | None = None  # each job's deadline, in local wall-clock time from the start of its period
    overlap: OverlapRule = "wait"  # applies if the previous job has not ended when a period starts
    signature: Annotated[str, Meta(max_length=512)] | None = None  # copied to each job

    @property
    def queue(self) -> str:
        return str(self.template.get("queue") or "default")


class ScheduleDeleted(ScheduleEvent, frozen=True, kw_only=True, tag="schedule.deleted"):
    """Ends a schedule. Jobs that it has submitted are unaffected."""


class InvalidSubmit(JobEvent, frozen=True, kw_only=True, tag="job.invalid"):
    """An invalid submit with a readable job id. Created by intake, never by users."""

    cause: str


class JobQuery(Event, frozen=True, kw_only=True, tag="job.query"):
    """Sent by clients and answered by the worker, never applied. Each of `jobs` is an id and a submit's digest."""

    request_id: Name
    jobs: Annotated[tuple[tuple[Name, str], ...], Meta(max_length=MAX_JOBS_PER_QUERY)] = ()
    within_queue: QueuePath | None = None


class ActualJobBehavior(StrictRecord, frozen=True, kw_only=True):
    """A job's actual behaviour, in event files only. It is hidden from the policy."""

    runtime: Duration | None = None
    cpu: Cores | None = None
    resume: Duration = 0.0
    start: Time | None = None  # when the job started in an imported log
    max_delay_assumed: bool = False  # the importer chose `max_delay`, so exceeding it is not lateness
    # Rows of GPU power limit, watts of one replica and speed, linear in between. The last row is no limit, at speed 1.
    power_profile: Annotated[tuple[tuple[Amount, Amount, Amount], ...], Meta(min_length=1, max_length=100)] | None = (
        None
    )

    def __post_init__(self) -> None:
        rows = self.power_profile
        if rows and (any(a[0] >= b[0] for a, b in pairwise(rows)) or rows[-1][2] != 1 or not all(r[2] for r in rows)):
            raise ValueError("`power_profile` needs ascending limits, speeds above 0, and speed 1 in its last row")


AnyAttemptEvent = JobStarted | JobProgress | JobFinished | JobFailed | JobStopped
AnyJobEvent = JobSubmitted | AnyAttemptEvent | JobUpdated | JobCancelled
AnyNodeEvent = NodeUp | NodeDrain | NodeResume | NodeDown | PoolSwitch
AnyBatchEvent = JobsCancelled | JobsUpdated | ScheduleUpdated | ScheduleDeleted
PoolEvent = AnyJobEvent | AnyNodeEvent | AnyBatchEvent | InvalidSubmit
