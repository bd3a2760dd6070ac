"""Read models of jobs, their explanations, and queues."""

from typing import Any, Literal

from msgspec import Struct

from policies.contract.decisions import Slot
from policies.contract.events import FailureCause, Tier
from policies.queries.read_models.carbon import SavingsTotals
from policies.queries.read_models.common import PageCursor, ResourceAmounts, Timestamp
from policies.state.lifecycle import JobState


class ArraySummary(Struct):
    """The number of an array's tasks, in total and in each state. `failed` includes rejected tasks."""

    count: int
    waiting: int
    running: int
    finished: int
    failed: int
    cancelled: int


class JobSummary(Struct, kw_only=True):
    """For a waiting job, `until` is the planned or estimated start time and `code` is the cause of the wait."""

    job: str
    pool: str
    state: JobState
    name: str | None
    user: str | None
    queue: str
    tier: Tier
    cpu: float
    memory: int
    gpu: float
    replicas: int
    priority: int
    submitted: Timestamp
    deadline: Timestamp | None
    attempt: int
    region: str | None
    started: Timestamp | None
    ended: Timestamp | None
    code: str | None
    until: Timestamp | None
    reason: str
    late_seconds: float | None = None
    missed_limit: Literal["deadline", "max_delay"] | None = None
    exit_code: int | None = None  # of the latest attempt that ended
    cause: FailureCause | None = None  # the limit that that attempt exceeded
    array: ArraySummary | None = None
    array_index: int | None = None
    schedule: str | None = None
    gpu_power_limit: float | None = None  # of the latest attempt, in watts for each GPU


class JobPage(Struct):
    """A page of jobs. `counts` is the number of matches in each state, present only if requested."""

    jobs: list[JobSummary]
    next: PageCursor
    now: Timestamp
    counts: dict[str, int] | None = None


class RuntimeEstimate(Struct):
    """In seconds: the predicted runtime, its upper bound, and the progress of earlier attempts."""

    expected: float | None
    bound: float | None
    done: float


class JobTimelineEntry(Struct):
    """A timeline entry: `what` is the kind of decision and `why` is its reason."""

    time: Timestamp
    what: str
    why: str


class JobDetail(JobSummary, kw_only=True):
    """`request` is the `job.submitted` event without its payload."""

    request: dict[str, Any]
    slots: list[Slot]
    failures: int
    runtime: RuntimeEstimate
    timeline: list[JobTimelineEntry]
    unsuccessful_indexes: list[int] | None = None  # of an array's failed, rejected and cancelled tasks
    gpu_utilization: float | None = None  # the mean of the latest attempt, from 0 to 1


class EvaluatedStartOption(Struct):
    """A start time and region that the planner evaluated.

    The lowest `score` is chosen. It includes penalties for contention, delay and data transfer.
    """

    region: str
    start: Timestamp
    carbon_kg: float | None
    cost: float | None
    score: float | None
    label: Literal["chosen", "now", "other"]


class PlannedInterval(Struct):
    """One planned run of a job."""

    region: str
    start: Timestamp
    end: Timestamp


class JobPlanSummary(Struct):
    """`pieces` are the planned runs of a waiting job, and `used` is its energy, carbon and cost so far."""

    options: list[EvaluatedStartOption] = []
    pieces: list[PlannedInterval] = []
    counterfactual: str | None = None
    used: SavingsTotals | None = None
    currency: str | None = None


class NodeFilterCounts(Struct):
    """The number of nodes that each placement filter removes, in filter order, and the number `left`."""

    total: int
    removed: dict[str, int]
    left: int


class Explanation(JobDetail, kw_only=True):
    now: Timestamp
    plan: JobPlanSummary
    nodes: NodeFilterCounts
    unblocked_by: str | None
    warnings: list[str] = []


class Preview(Struct):
    """The predicted decision for an unsubmitted job. `until` is its start time, and `region` its region."""

    job: str
    pool: str
    now: Timestamp
    would: Literal["place", "defer", "reject"]
    code: str | None
    reason: str
    region: str | None
    slots: list[Slot]
    until: Timestamp | None
    plan: JobPlanSummary
    nodes: NodeFilterCounts | None = None


class QueueSummary(Struct):
    """`current_share` is the fraction of `dominant_resource` that is allocated to the queue.

    `share` is the mean of current and past usage, and `fair_share` is the share that its weight entitles it to.
    """

    queue: str
    weight: float
    current_share: float
    dominant_resource: str | None
    share: float
    fair_share: float
    use: ResourceAmounts
    guarantee: dict[str, float | None]
    limit: dict[str, float | None]
    running: int
    waiting: int


class QueuePage(Struct):
    pool: str
    capacity: ResourceAmounts
    gini: float
    half_life_seconds: float
    queues: list[QueueSummary]
    next: PageCursor
