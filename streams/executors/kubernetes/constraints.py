"""Node constraints of pods, and detection of the constraints that Lowtide does not support."""

import hashlib
import operator
from collections.abc import Mapping

import msgspec
from msgspec import Struct

from streams.executors.kubernetes.objects import (
    NodeObject,
    NodeSelector,
    NodeSelectorTerm,
    ObjectMetadata,
    PodAffinityTerm,
    PodSpec,
    SelectorRequirement,
    Taint,
    Toleration,
)
from streams.executors.kubernetes.resources import parse_quantities

# Volume types with no zone constraint and no attachment limit.
PORTABLE_VOLUME_TYPES = {"configMap", "secret", "projected", "downwardAPI", "emptyDir", "hostPath", "nfs", "image"}


class PodNodeConstraints(Struct, frozen=True, omit_defaults=True):
    selector: tuple[tuple[str, str], ...]
    affinity: NodeSelector | None
    tolerations: tuple[Toleration, ...]
    device_plugin_resources: tuple[str, ...] = ()  # must be in the node's `allocatable`, not served by DRA

    @classmethod
    def from_pod_spec(cls, spec: PodSpec) -> "PodNodeConstraints":
        affinity = spec.affinity.node_affinity.required if spec.affinity.node_affinity else None
        return cls(tuple(sorted(spec.node_selector.items())), affinity, spec.tolerations)

    def allows_node(self, node: NodeObject) -> bool:
        labels = node.metadata.labels
        hard_taints = (taint for taint in node.spec.taints if taint.effect != "PreferNoSchedule")
        return (
            node.is_ready
            and not node.spec.unschedulable
            and all(labels.get(key) == value for key, value in self.selector)
            and (not self.affinity or matches_node_selector(self.affinity, node.metadata))
            and all(parse_quantities(node.status.allocatable)[name] for name in self.device_plugin_resources)
            and all(
                any(_tolerates_taint(toleration, taint) for toleration in self.tolerations) for taint in hard_taints
            )
        )


def matches_node_selector(terms: NodeSelector, node: ObjectMetadata) -> bool:
    return any(_matches_term(term, node) for term in terms.node_selector_terms)


def compute_digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:12]


def find_unsupported_constraint(spec: PodSpec) -> str | None:
    """Return a description of the first hard constraint in `spec` that needs kube-scheduler, or None."""
    affinity, containers = spec.affinity, spec.containers + spec.init_containers
    volumes = sorted({kind for volume in spec.volumes for kind in volume} - PORTABLE_VOLUME_TYPES - {"name"})
    constraints = {
        "required pod affinity": affinity.pod_affinity and affinity.pod_affinity.required,
        "required pod anti-affinity": affinity.pod_anti_affinity and affinity.pod_anti_affinity.required,
        "a required topology spread": any(
            spread.when_unsatisfiable != "ScheduleAnyway" for spread in spec.topology_spread_constraints
        ),
        "a host port": any(port.host_port for container in containers for port in container.ports),
        f"a volume of kind {', '.join(volumes)}": volumes,
        "a resource claim": spec.resource_claims,
        "a built-in pod group": spec.scheduling_group or spec.workload_ref,
    }
    return next((name for name, is_present in constraints.items() if is_present), None)


def may_select_pod(term: PodAffinityTerm, namespace: str, pod: ObjectMetadata) -> bool:
    """Return whether `term`, from a pod in `namespace`, may select `pod`. Any namespace selector counts as a match."""
    selector = term.label_selector
    return (
        selector is not None
        and (term.namespace_selector is not None or pod.namespace in (term.namespaces or (namespace,)))
        and selector.match_labels.items() <= pod.labels.items()
        and all(_matches_requirement(requirement, pod.labels) for requirement in selector.match_expressions)
    )


def _matches_term(term: NodeSelectorTerm, node: ObjectMetadata) -> bool:
    return (
        bool(term.match_expressions or term.match_fields)  # an empty term matches nothing
        and all(_matches_requirement(requirement, node.labels) for requirement in term.match_expressions)
        and all(_matches_requirement(requirement, {"metadata.name": node.name}) for requirement in term.match_fields)
    )


def _matches_requirement(requirement: SelectorRequirement, labels: Mapping[str, str]) -> bool:
    value = labels.get(requirement.key)
    match requirement.operator:
        case "In":
            return value in requirement.values
        case "NotIn":
            return value not in requirement.values
        case "Exists":
            return value is not None
        case "DoesNotExist":
            return value is None
    return len(requirement.values) == 1 and _compare_integers(value or "", requirement.operator, requirement.values[0])


def _tolerates_taint(toleration: Toleration, taint: Taint) -> bool:
    if toleration.effect not in ("", taint.effect) or toleration.key not in ("", taint.key):
        return False
    if toleration.operator in ("", "Equal"):
        return toleration.value == taint.value
    return toleration.operator == "Exists" or _compare_integers(taint.value, toleration.operator, toleration.value)


def _compare_integers(left: str, operator_name: str, right: str) -> bool:
    try:
        return bool({"Gt": operator.gt, "Lt": operator.lt}[operator_name](int(left), int(right)))
    except (KeyError, ValueError):
        return False
