"""The nodes on which a job log is replayed, parsed from `--nodes` or inferred from the log."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from policies.contract.events import MAX_REPLICAS, NodeUp
from policies.contract.parse import parse_event
from policies.contract.values import convert_to_millis, format_bytes, round_up_memory
from policies.errors import InvalidEventError, LowtideError
from streams.connectors.joblogs.jobs import JobLog, LoggedJob

MAX_NODES = 100_000
MIN_MEMORY_BYTES = 2**30
SPEC_EXAMPLE = "16:cpu=64,memory=256Gi,gpu=8"


@dataclass(frozen=True)
class ReplayNodeGroup:
    count: int
    cpu: float
    memory: int
    gpu: int = 0
    extra_fields: dict[str, Any] = field(default_factory=dict)
    """Other fields of `node.up`."""

    def __str__(self) -> str:
        gpus = f", {self.gpu} GPUs" if self.gpu else ""
        return f"{self.count:,} x ({self.cpu:g} CPUs, {format_bytes(self.memory)}{gpus})"

    def get_replica_capacity(self, cpu: float, memory: float, gpu: float) -> int:
        """Return how many replicas of size (`cpu`, `memory`, `gpu`) fit on the group's empty nodes."""
        # A GPU share cannot span two devices.
        device_fraction = 1 / (1000 // convert_to_millis(gpu)) if 0 < gpu < 1 else gpu
        pairs = ((self.cpu, cpu), (self.memory, memory), (self.gpu, device_fraction))
        return self.count * min(int(capacity / request + 1e-9) for capacity, request in pairs if request)

    def count_required_nodes(self, job: LoggedJob) -> int:
        pairs = ((self.cpu, job.cpu), (self.memory, job.memory_bytes), (self.gpu, job.gpu))
        ratios = (request / capacity if capacity else MAX_REPLICAS + 1 for capacity, request in pairs if request)
        return math.ceil(max(ratios) - 1e-9)


def parse_node_group(spec: str) -> ReplayNodeGroup:
    count, _, pairs = spec.partition(":")
    if not count.isdecimal() or not 0 < float(count) <= MAX_NODES or not pairs:
        raise LowtideError(f"Write --nodes as a count up to {MAX_NODES:,} and node fields, such as {SPEC_EXAMPLE}.")
    fields = {
        name.strip(): _parse_field_value(text.strip())
        for name, _, text in (pair.partition("=") for pair in pairs.split(","))
    }
    try:
        if reserved_fields := fields.keys() & {"type", "time", "node", "region", "pool"}:
            raise InvalidEventError(f"`{reserved_fields.pop()}` cannot be set here")
        node = parse_event(fields | {"type": "node.up", "time": 0, "node": "n"})
    except InvalidEventError as error:
        raise LowtideError(f"In --nodes {spec[:100]}: {error}") from None
    assert isinstance(node, NodeUp)
    extra_fields = {name: value for name, value in fields.items() if name not in ("cpu", "memory", "gpu")}
    return ReplayNodeGroup(int(count), node.cpu, node.memory, node.gpu, extra_fields)


def _parse_field_value(text: str) -> Any:
    try:
        number = float(text)
    except ValueError:
        return {"true": True, "false": False}.get(text, text)
    return int(number) if number.is_integer() else number


def infer_fleet(log: JobLog) -> list[ReplayNodeGroup]:
    """Return the smallest node groups that fit the peak usage of `log`.

    Node size is the maximum per-node request of any job.
    """
    if log.format == "SWF":  # SWF has no node data, so all processors form one node
        cpu = max(
            log.processor_count or _compute_peak_usage(log.jobs, lambda job: job.cpu), *(job.cpu for job in log.jobs)
        )
        memory = _compute_peak_usage(log.jobs, lambda job: job.memory_bytes)
        return [ReplayNodeGroup(1, cpu, int(max(memory, MIN_MEMORY_BYTES * cpu)))]
    job_groups = ([job for job in log.jobs if not job.gpu], [job for job in log.jobs if job.gpu])
    return [_infer_node_group(jobs) for jobs in job_groups if jobs]


def _infer_node_group(jobs: list[LoggedJob]) -> ReplayNodeGroup:
    replica_counts = [(job, get_replica_count(job, job.node_count)) for job in jobs]
    cpu = math.ceil(max(job.cpu / count for job, count in replica_counts))
    memory = math.ceil(max(MIN_MEMORY_BYTES, *(job.memory_bytes / count for job, count in replica_counts)))
    gpu = math.ceil(max(job.gpu / count for job, count in replica_counts))
    node = ReplayNodeGroup(1, cpu, memory, gpu)

    def get_node_usage(job: LoggedJob) -> float:
        replicas = get_replica_count(job, job.node_count)
        return replicas / max(node.get_replica_capacity(*get_replica_size(job, replicas)), 1)

    count = max(math.ceil(_compute_peak_usage(jobs, get_node_usage) - 1e-6), *(job.node_count for job in jobs))
    if count > MAX_NODES:
        raise LowtideError(f"The log requires over {MAX_NODES:,} nodes: specify the actual nodes with --nodes.")
    return ReplayNodeGroup(count, cpu, memory, gpu)


def _compute_peak_usage(jobs: Sequence[LoggedJob], get_usage: Callable[[LoggedJob], float]) -> float:
    changes = []
    for job in jobs:
        usage = get_usage(job)
        changes += [(job.start_time, usage), (job.start_time + job.runtime_seconds, -usage)]
    current_usage = peak = 0.0
    for _, change in sorted(changes):
        peak = max(peak, current_usage := current_usage + change)
    return peak


def get_replica_count(job: LoggedJob, minimum: int) -> int:
    """Return the smallest replica count from `minimum` that divides `job.gpu` into whole GPUs or equal shares."""
    if job.gpu <= minimum:
        return minimum
    divisors = (count for count in range(minimum, min(int(job.gpu), MAX_REPLICAS)) if job.gpu % count == 0)
    return next(divisors, math.ceil(job.gpu))


def get_replica_size(job: LoggedJob, replicas: int) -> tuple[float, int, float]:
    gpu = job.gpu / replicas
    cpu = max(math.floor(job.cpu / replicas * 1000) / 1000, 0.001)
    return cpu, round_up_memory(job.memory_bytes // replicas), int(gpu) if gpu.is_integer() else gpu


def fit_replica_count(fleet: Sequence[ReplayNodeGroup], job: LoggedJob) -> int | None:
    """Return `job.node_count` if it fits `fleet`, else the smallest replica count that fits, else None."""
    # Where GPUs were spread unevenly, a common multiple of nodes and GPUs divides both evenly.
    common_multiples = [math.lcm(job.node_count, math.ceil(job.gpu))] if job.gpu % job.node_count else []
    for minimum in (job.node_count, *sorted(group.count_required_nodes(job) for group in fleet), *common_multiples):
        replicas = get_replica_count(job, minimum)
        size = get_replica_size(job, replicas)
        if replicas <= MAX_REPLICAS and sum(group.get_replica_capacity(*size) for group in fleet) >= replicas:
            return replicas
    return None
