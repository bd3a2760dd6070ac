"""The executor's view of a pod. State that must survive a restart is stored in the pod's annotations."""

from collections.abc import Iterable
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta, Struct

from policies.contract.events import MAX_GPUS_PER_NODE, MAX_REPLICAS, Ordinal
from policies.contract.values import Count, Name, parse_time
from streams.executors.kubernetes.constraints import PodNodeConstraints, find_unsupported_constraint
from streams.executors.kubernetes.objects import ObjectMetadata, PodObject, PodSpec, RunInterval
from streams.executors.kubernetes.resources import compute_pod_requests

SCHEDULER_NAME = "lowtide"
KEY_PREFIX = "lowtide/"
SCHEDULING_GATE = f"{KEY_PREFIX}hold"
ASSIGNMENT_ANNOTATION = f"{KEY_PREFIX}booking"
GENERATION_ANNOTATION = f"{KEY_PREFIX}round"  # incremented to resubmit a pending pod as a new job
GRACE_ANNOTATION = f"{KEY_PREFIX}grace"
GROUP_KEY, GROUP_SIZE_KEY = f"{KEY_PREFIX}group", f"{KEY_PREFIX}group-size"
KUEUE_SIZE_KEY = "kueue.x-k8s.io/pod-group-total-count"
# A label or annotation that names a pod's gang, and the API whose PodGroup holds its size.
GROUP_KEYS = {
    GROUP_KEY: None,
    "kueue.x-k8s.io/pod-group-name": None,
    "scheduling.x-k8s.io/pod-group": "scheduling.x-k8s.io/v1alpha1",
    "scheduling.k8s.io/group-name": "scheduling.volcano.sh/v1beta1",
    "scheduling.volcano.sh/group-name": "scheduling.volcano.sh/v1beta1",
}
RETAINED_ANNOTATION_PREFIXES = (KEY_PREFIX, KUEUE_SIZE_KEY, *GROUP_KEYS)


class PodAssignment(Struct, frozen=True):
    """The slot that the scheduler assigned to a pod, written in the request that binds or releases the pod."""

    uid: str  # so that a copy of the pod does not inherit it
    job: Name
    attempt: Ordinal
    replica: Count
    replicas: Annotated[int, Meta(ge=1, le=MAX_REPLICAS)]
    node: Name
    requests: dict[str, Annotated[int, Meta(ge=0, le=2**63 - 1)]] = msgspec.field(name="demand")
    is_bound: bool = msgspec.field(name="bound")  # by Lowtide; else kube-scheduler selects the node
    version: int = 1
    gpus: tuple[Annotated[int, Meta(ge=0, lt=MAX_GPUS_PER_NODE)], ...] = ()  # the scheduler's indexes


class SchedulingUnit(NamedTuple):
    """The pods that are scheduled together: a gang by its name, or one pod by its uid."""

    namespace: str
    name: str
    is_gang: bool = False
    api_version: str | None = None


class Pod:
    __slots__ = ("assignment", "gates", "is_released", "metadata", "node", "requests", "spec", "status", "unit")

    def __init__(self, source: PodObject) -> None:
        metadata, spec = source.metadata, source.spec
        self.metadata, self.spec, self.status = metadata, spec, source.status
        metadata.annotations = {
            key: text for key, text in metadata.annotations.items() if key.startswith(RETAINED_ANNOTATION_PREFIXES)
        }
        self.node = spec.node_name
        self.gates = {gate.name for gate in spec.scheduling_gates}
        self.requests = compute_pod_requests(source)
        if self.node:  # most pods are bound: discard the unused fields to save memory
            self.spec = PodSpec(scheduler_name=spec.scheduler_name, affinity=spec.affinity, priority=spec.priority)
        self.unit = _get_scheduling_unit(metadata)
        self.assignment = _parse_assignment(metadata)
        self.is_released = self.assignment is not None  # by Lowtide; set ahead of the watch

    @property
    def uid(self) -> str:
        return self.metadata.uid

    @property
    def path(self) -> str:
        return f"/api/v1/namespaces/{self.metadata.namespace}/pods/{self.metadata.name}"

    @property
    def uses_lowtide_scheduler(self) -> bool:
        return self.spec.scheduler_name == SCHEDULER_NAME

    @property
    def is_terminal(self) -> bool:
        return self.status.phase in ("Succeeded", "Failed")

    @property
    def start_time(self) -> float | None:
        """The start time of the pod's first container, by the kubelet's clock."""
        statuses = self.status.init_container_statuses + self.status.container_statuses
        times = _parse_times(
            status.state.running.started_at or status.state.terminated.started_at for status in statuses
        )
        if not times or any(status.restart_count for status in statuses):  # a restart overwrites `startedAt`
            times += _parse_times([self.status.start_time])
        return min(times, default=None)

    @property
    def end_time(self) -> float | None:
        """The end time of the pod's last container, by the kubelet's clock. None until the pod is terminal."""
        status = self.status
        times = _parse_times(container.state.terminated.finished_at for container in status.container_statuses)
        if not times or len(times) < len(status.container_statuses):  # as after a node's failure
            times += _parse_times(condition.last_transition_time for condition in status.conditions)
        times += _parse_times(container.state.terminated.finished_at for container in status.init_container_statuses)
        return max(times, default=None) if self.is_terminal else None

    @property
    def failed_run(self) -> RunInterval | None:
        """The run of the first container with a non-zero exit code. Init containers and sidecars come last."""
        statuses = self.status.container_statuses + self.status.init_container_statuses
        return next((status.state.terminated for status in statuses if status.state.terminated.exit_code), None)

    @property
    def exit_code(self) -> int | None:
        """The exit code of a terminal pod, or None if it is unknown."""
        if self.status.phase == "Succeeded":  # a sidecar's exit code does not count
            return 0
        return run.exit_code if self.is_terminal and (run := self.failed_run) else None

    @property
    def is_deleting(self) -> bool:
        return self.metadata.deletion_timestamp is not None

    @property
    def is_blocked(self) -> bool:
        """Whether the pod cannot start until Lowtide binds it or removes its gate."""
        is_managed = self.uses_lowtide_scheduler or SCHEDULING_GATE in self.gates
        return is_managed and not (self.node or self.is_released or self.is_terminal or self.is_deleting)

    @property
    def is_schedulable(self) -> bool:
        """Whether the pod is blocked by Lowtide and has no other scheduling gate."""
        return self.is_blocked and self.gates <= {SCHEDULING_GATE}

    @property
    def generation(self) -> int:
        text = self.metadata.annotations.get(GENERATION_ANNOTATION, "")
        return int(text) if text.isdecimal() and len(text) < 10 else 0

    @property
    def constraints(self) -> PodNodeConstraints:
        return PodNodeConstraints.from_pod_spec(self.spec)

    @property
    def unsupported_constraint(self) -> str | None:
        return find_unsupported_constraint(self.spec)


def _parse_times(timestamps: Iterable[str | None]) -> list[float]:
    """Return `timestamps` as Unix seconds, omitting unset ones, which a kubelet writes as null or the Unix epoch."""
    return [time for time in map(parse_time, filter(None, timestamps)) if time > 0]


def _get_scheduling_unit(metadata: ObjectMetadata) -> SchedulingUnit:
    for key, api_version in GROUP_KEYS.items():
        if name := metadata.labels.get(key) or metadata.annotations.get(key):
            return SchedulingUnit(metadata.namespace, name, True, api_version)
    return SchedulingUnit(metadata.namespace, metadata.uid)


def _parse_assignment(metadata: ObjectMetadata) -> PodAssignment | None:
    if not (text := metadata.annotations.get(ASSIGNMENT_ANNOTATION)):
        return None
    try:
        assignment = msgspec.json.decode(text, type=PodAssignment)
    except (ValueError, RecursionError):
        return None
    # A pod's author can write this annotation too, so it may only name a job of the pod's own namespace.
    is_authentic = assignment.uid == metadata.uid and assignment.job.split(".")[1:2] == [metadata.namespace]
    return assignment if is_authentic else None
