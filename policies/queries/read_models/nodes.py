"""Read models of nodes."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from policies.contract.events import Tier
from policies.queries.read_models.common import PageCursor, ResourceAmounts, Timestamp
from policies.state.lifecycle import JobState

Percent = Annotated[int | None, Meta(description="Whole percent, or null if it is unknown or the capacity is 0.")]
NodeStatus = Literal["up", "down", "silent", "drained", "cordoned", "set aside", "stopping strays", "unknown work"]


class AssignedReplica(Struct):
    """A replica of a job attempt that is assigned to a node."""

    job: str
    attempt: int
    replica: int
    gpus: list[int]
    state: JobState


class NodeLoadSummary(Struct):
    """CPU load as a fraction of the node, without bronze jobs: the newest sample and the forecast peak."""

    last: float
    peak: float
    seen: Timestamp


class MaintenanceInterval(Struct):
    """A current or future maintenance window. Without `end`, it lasts until `node.resume`."""

    start: Timestamp
    end: Timestamp | None


class NodeDetail(Struct):
    """`running` lists the assigned attempts. Before its first `node.up`, a node has only the first five fields."""

    node: str
    pool: str
    status: NodeStatus
    running: list[AssignedReplica]
    maintenance: list[MaintenanceInterval] = []
    region: str | None = None
    cpu: float = 0
    memory: int = 0
    gpu: int = 0
    gpu_model: str | None = None
    gpu_memory: int | None = None
    gpu_power_limit_range: tuple[float, float] | None = None
    labels: dict[str, str] = {}
    watts_idle: float | None = None
    watts_max: float | None = None
    throttle: bool = False
    price_per_hour: float | None = None
    spot: bool = False
    reserved: dict[str, float] = {}
    resources: dict[str, int] = {}
    queues: list[str] | None = None
    tiers: list[Tier] | None = None
    selector_prefix: str | None = None
    schedulable: bool = True
    free: ResourceAmounts | None = None
    bronze_cpu: float = 0
    load: NodeLoadSummary | None = None
    failure_rate: float = 0
    throttle_watts: float | None = None


class NodePage(Struct):
    """A page of nodes. `counts` is the number of matches with each status, present only if requested."""

    nodes: list[NodeDetail]
    next: PageCursor
    counts: dict[str, int] | None = None


class NodeUtilization(Struct, array_like=True):
    """A node's name, status, CPU load, forecast peak, and allocated CPU, memory and GPU."""

    node: str
    status: NodeStatus
    load: Percent
    peak: Percent
    cpu: Percent
    memory: Percent
    gpu: Percent


class FleetRegion(Struct):
    region: str
    nodes: list[NodeUtilization]


class FleetUtilization(Struct):
    regions: list[FleetRegion]
