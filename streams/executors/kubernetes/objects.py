"""The decoded fields of Kubernetes objects. All others, such as a pod's environment variables, are discarded."""

from typing import Any

from msgspec import Struct

Quantities = dict[str, str]


class KubernetesStruct(Struct, rename="camel", frozen=True, gc=False):
    pass


class OwnerReference(KubernetesStruct, frozen=True):
    controller: bool = False
    name: str = ""
    api_version: str = ""
    kind: str = ""
    uid: str = ""


class ObjectMetadata(Struct, rename="camel", gc=False):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    creation_timestamp: str | None = None
    deletion_timestamp: str | None = None
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    owner_references: tuple[OwnerReference, ...] = ()


class SelectorRequirement(KubernetesStruct, frozen=True):
    key: str
    operator: str
    values: tuple[str, ...] = ()


class NodeSelectorTerm(KubernetesStruct, frozen=True):
    match_expressions: tuple[SelectorRequirement, ...] = ()
    match_fields: tuple[SelectorRequirement, ...] = ()


class NodeSelector(KubernetesStruct, frozen=True):
    node_selector_terms: tuple[NodeSelectorTerm, ...] = ()


class LabelSelector(KubernetesStruct, frozen=True):
    match_labels: dict[str, str] = {}
    match_expressions: tuple[SelectorRequirement, ...] = ()


class PodAffinityTerm(KubernetesStruct, frozen=True):
    label_selector: LabelSelector | None = None
    namespaces: tuple[str, ...] = ()
    namespace_selector: LabelSelector | None = None


class NodeAffinity(
    KubernetesStruct, frozen=True, rename={"required": "requiredDuringSchedulingIgnoredDuringExecution"}
):
    required: NodeSelector | None = None


class PodAffinity(KubernetesStruct, frozen=True, rename={"required": "requiredDuringSchedulingIgnoredDuringExecution"}):
    required: tuple[PodAffinityTerm, ...] = ()


class AffinitySpec(KubernetesStruct, frozen=True):
    node_affinity: NodeAffinity | None = None
    pod_affinity: PodAffinity | None = None
    pod_anti_affinity: PodAffinity | None = None


class Toleration(KubernetesStruct, frozen=True):
    key: str = ""
    operator: str = "Equal"
    value: str = ""
    effect: str = ""


class ResourceRequirements(KubernetesStruct, frozen=True):
    requests: Quantities = {}


class ContainerPort(KubernetesStruct, frozen=True):
    host_port: int = 0


class Container(KubernetesStruct, frozen=True):
    name: str = ""
    resources: ResourceRequirements = ResourceRequirements()
    restart_policy: str = ""
    ports: tuple[ContainerPort, ...] = ()


class TopologySpreadConstraint(KubernetesStruct, frozen=True):
    when_unsatisfiable: str = ""


class NamedReference(KubernetesStruct, frozen=True):
    name: str = ""


class PodSpec(KubernetesStruct, frozen=True):
    containers: tuple[Container, ...] = ()
    init_containers: tuple[Container, ...] = ()
    overhead: Quantities = {}
    resources: ResourceRequirements = ResourceRequirements()
    node_name: str = ""
    scheduler_name: str = ""
    scheduling_gates: tuple[NamedReference, ...] = ()
    node_selector: dict[str, str] = {}
    affinity: AffinitySpec = AffinitySpec()
    tolerations: tuple[Toleration, ...] = ()
    topology_spread_constraints: tuple[TopologySpreadConstraint, ...] = ()
    volumes: tuple[dict[str, Any], ...] = ()
    resource_claims: tuple[NamedReference, ...] = ()
    scheduling_group: dict[str, Any] | None = None
    workload_ref: dict[str, Any] | None = None
    priority: int = 0
    priority_class_name: str = ""


class RunInterval(KubernetesStruct, frozen=True):
    started_at: str | None = None
    finished_at: str | None = None
    exit_code: int | None = None
    reason: str = ""


class ContainerState(KubernetesStruct, frozen=True):
    running: RunInterval = RunInterval()
    terminated: RunInterval = RunInterval()


class ContainerStatus(KubernetesStruct, frozen=True):
    name: str = ""
    resources: ResourceRequirements = ResourceRequirements()
    allocated_resources: Quantities = {}
    state: ContainerState = ContainerState()
    restart_count: int = 0


class PodCondition(KubernetesStruct, frozen=True):
    type: str = ""
    reason: str = ""
    last_transition_time: str | None = None


class PodStatus(KubernetesStruct, frozen=True):
    phase: str = "Pending"
    reason: str = ""
    start_time: str | None = None
    conditions: tuple[PodCondition, ...] = ()
    container_statuses: tuple[ContainerStatus, ...] = ()
    init_container_statuses: tuple[ContainerStatus, ...] = ()
    resources: ResourceRequirements = ResourceRequirements()
    allocated_resources: Quantities = {}
    resize: str = ""  # replaced by a condition in Kubernetes 1.33

    @property
    def is_resize_infeasible(self) -> bool:
        return self.resize == "Infeasible" or any(
            condition.type == "PodResizePending" and condition.reason == "Infeasible" for condition in self.conditions
        )


class PodObject(KubernetesStruct, frozen=True):
    metadata: ObjectMetadata
    spec: PodSpec
    status: PodStatus = PodStatus()


class Taint(KubernetesStruct, frozen=True):
    key: str
    effect: str
    value: str = ""


class KubernetesNodeSpec(KubernetesStruct, frozen=True):
    unschedulable: bool = False
    taints: tuple[Taint, ...] = ()


class StatusCondition(KubernetesStruct, frozen=True):
    type: str
    status: str


class KubernetesNodeStatus(KubernetesStruct, frozen=True):
    allocatable: Quantities = {}
    conditions: tuple[StatusCondition, ...] = ()


class NodeObject(KubernetesStruct, frozen=True):
    metadata: ObjectMetadata
    spec: KubernetesNodeSpec = KubernetesNodeSpec()
    status: KubernetesNodeStatus = KubernetesNodeStatus()

    @property
    def is_ready(self) -> bool:
        return any(condition.type == "Ready" and condition.status == "True" for condition in self.status.conditions)
