"""Converts pending pods to `job.submitted` events."""

import operator
import re
from collections.abc import Set
from functools import reduce
from typing import Any, NamedTuple

from msgspec import structs

from policies.contract.convert import convert_value, suggest_closest_match
from policies.contract.events import TIERS, JobSubmitted
from policies.contract.values import MAX_DURATION_SECONDS, parse_duration, parse_time
from streams.executors.kubernetes.constraints import PodNodeConstraints, compute_digest
from streams.executors.kubernetes.naming import CONSTRAINT_LABEL_PREFIX, ClusterMapping, to_contract_resources
from streams.executors.kubernetes.pods import (
    ASSIGNMENT_ANNOTATION,
    GENERATION_ANNOTATION,
    GROUP_KEY,
    GROUP_SIZE_KEY,
    KEY_PREFIX,
    KUEUE_SIZE_KEY,
    SCHEDULING_GATE,
    Pod,
)
from streams.executors.kubernetes.resources import ResourceList

MAX_GANG_SIZE = 5_000  # a job's payload lists its pods
TEXT_FIELDS = ("deadline", "max-delay", "give-up-after", "runtime", "home", "data", "queue", "user", "name")
BATCH_FIELDS = ("time-limit", "grace", "start-after")
LIST_FIELDS = ("regions", "gpu-models")
JOB_FIELDS = (*TEXT_FIELDS, *BATCH_FIELDS, *LIST_FIELDS, "pausable", "watts")
KNOWN_ANNOTATIONS = [KEY_PREFIX + name for name in JOB_FIELDS]
KNOWN_ANNOTATIONS += [GROUP_KEY, GROUP_SIZE_KEY, ASSIGNMENT_ANNOTATION, GENERATION_ANNOTATION]
# Job fields that a pod cannot have, with their replacements.
UNSUPPORTED_ANNOTATIONS = {
    f"{KEY_PREFIX}array": "use a Job with `completionMode: Indexed`",
    **dict.fromkeys(
        (f"{KEY_PREFIX}{name}" for name in ("after", "after-any", "after-failure")),
        "create the pod once its parents have ended",
    ),
}


class PodJob(NamedTuple):
    """A job and the pods that it represents."""

    spec: JobSubmitted
    pods: tuple[Pod, ...]  # one for each replica
    requests: ResourceList  # of each replica
    label: str
    constraints: frozenset[PodNodeConstraints]


def build_pod_job(
    pods: list[Pod], mapping: ClusterMapping, dra_resources: Set[str] = frozenset(), *, may_pause: bool = True
) -> PodJob:
    """Return the job for `pods`. Its id is a hash of its fields, so any edit changes the id. Raises ValueError.

    A pod that Lowtide binds can get `dra_resources` only from a device plugin. Unless `may_pause`, the job is not
    pausable.
    """
    first_pod = pods[0]
    fields = _merge_job_fields(pods, mapping)
    if mapping.namespace_queues:
        fields["queue"] = "/".join(filter(None, (first_pod.metadata.namespace, fields.get("queue"))))
    creation_time = max(parse_time(pod.metadata.creation_timestamp or "0") for pod in pods)
    if "deadline" in fields:
        fields["deadline"] = _parse_deadline(fields["deadline"], creation_time, fields.get("pausable", False))
    if fields.get("pausable"):
        _check_pausable(pods)
        fields["pausable"] = fields["pausable"] if may_pause else False
    _check_eviction_fields(pods, fields)
    requests = reduce(operator.or_, (pod.requests for pod in pods))
    constraints = frozenset(_get_node_constraints(pod, dra_resources) for pod in pods)
    label = CONSTRAINT_LABEL_PREFIX + compute_digest([mapping.cluster, sorted(map(compute_digest, constraints))])
    body = {
        "time": creation_time,
        "job": "unnamed",
        "name": _get_workload_name(first_pod),
        "user": first_pod.metadata.namespace,
        "replicas": len(pods),
        "priority": max(pod.spec.priority for pod in pods),
        "selector": {label: "yes"},
        "payload": {"pods": [pod.uid for pod in pods]},
    }
    job = convert_value(body | fields | to_contract_resources(requests, round_up=True), JobSubmitted)
    unit = first_pod.unit
    name = re.sub(r"[^A-Za-z0-9.-]", "-", unit.name[:253]) if unit.is_gang else first_pod.metadata.name
    version = compute_digest([job, [pod.generation for pod in pods]])
    job = structs.replace(job, job=f"{mapping.cluster}.{first_pod.metadata.namespace}.{name}.{version}")
    return PodJob(job, tuple(pods), requests, label, constraints)


def get_declared_gang_size(pods: list[Pod]) -> int | None:
    """Return the gang size in the labels or annotations of `pods`, or None. Raises ValueError if it is invalid."""
    size_keys = (GROUP_SIZE_KEY, KUEUE_SIZE_KEY)
    sizes = {(pod.metadata.labels | pod.metadata.annotations).get(key) for pod in pods for key in size_keys}
    if not (declared_sizes := [size.strip() for size in sizes if size is not None]):
        return None
    if len(declared_sizes) > 1 or not re.fullmatch("[0-9]{1,9}", declared_sizes[0]) or int(declared_sizes[0]) < 1:
        raise ValueError(f"`{GROUP_SIZE_KEY}` must be a positive integer, equal on every pod of the group")
    return int(declared_sizes[0])


def _get_node_constraints(pod: Pod, dra_resources: Set[str]) -> PodNodeConstraints:
    names = sorted(name for name in pod.requests if name in dra_resources) if pod.uses_lowtide_scheduler else []
    return structs.replace(pod.constraints, device_plugin_resources=tuple(names))


def _merge_job_fields(pods: list[Pod], mapping: ClusterMapping) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for pod in pods:
        for name, value in (_parse_annotations(pod) | {"tier": _get_tier(pod, mapping)}).items():
            if fields.setdefault(name, value) != value:
                raise ValueError(f"the pods of its group have different values of `{name}`")
    return fields


def _parse_annotations(pod: Pod) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key in pod.metadata.labels:
        if key.startswith(KEY_PREFIX) and key not in (GROUP_KEY, GROUP_SIZE_KEY):
            raise ValueError(f"`{key}` is a label, but Lowtide reads a job's fields from annotations")
    for key, text in pod.metadata.annotations.items():
        if key in UNSUPPORTED_ANNOTATIONS:
            raise ValueError(f"`{key}` is not supported for pods: {UNSUPPORTED_ANNOTATIONS[key]}")
        if key.startswith(KEY_PREFIX) and key not in KNOWN_ANNOTATIONS:
            raise ValueError(f"unknown annotation `{key}`{suggest_closest_match(key, KNOWN_ANNOTATIONS)}")
        if (name := key.removeprefix(KEY_PREFIX)) in JOB_FIELDS:
            fields[name.replace("-", "_")] = _parse_annotation_value(name, text.strip())
    return fields


def _parse_annotation_value(name: str, text: str) -> Any:
    """Convert `text` to the type of field `name`. Invalid text is returned unchanged, for validation to report."""
    if name in LIST_FIELDS:
        return [item.strip() for item in text.split(",")]
    if name == "pausable":
        return {"true": True, "false": False}.get(text.lower(), text)
    return float(text) if name == "watts" and re.fullmatch(r"[0-9]+(\.[0-9]*)?", text) else text


def _get_tier(pod: Pod, mapping: ClusterMapping) -> str:
    name = pod.spec.priority_class_name
    return mapping.tiers.get(name) or next((tier for tier in TIERS if name == f"lowtide-{tier}"), "silver")


def _parse_deadline(text: str, creation_time: float, pausable: bool) -> float | str:
    """Return `creation_time` plus `text` if `text` is a duration, else `text`.

    Raises ValueError for a `pausable` pod's duration.
    """
    try:
        duration = parse_duration(text)
    except ValueError:
        return text
    if duration > MAX_DURATION_SECONDS:  # Unix seconds
        return text
    if pausable:
        raise ValueError("pausing recreates a pod, so a pausable pod needs its deadline as a time, not a duration")
    return creation_time + duration


def _check_pausable(pods: list[Pod]) -> None:
    if not all(any(owner.controller for owner in pod.metadata.owner_references) for pod in pods):
        raise ValueError("pausing evicts a pod, so a pausable pod needs a controller, such as a Job, to recreate it")
    if not all(pod.uses_lowtide_scheduler for pod in pods):
        raise ValueError("a gated pod is never evicted, so it cannot be pausable: use `schedulerName: lowtide`")


def _check_eviction_fields(pods: list[Pod], fields: dict[str, Any]) -> None:
    is_gated = any(SCHEDULING_GATE in pod.gates and not pod.uses_lowtide_scheduler for pod in pods)
    for name, spec_field in (("time-limit", "activeDeadlineSeconds"), ("grace", "terminationGracePeriodSeconds")):
        if is_gated and name.replace("-", "_") in fields:
            raise ValueError(f"a gated pod is never evicted, so `{KEY_PREFIX}{name}` has no effect: use `{spec_field}`")


def _get_workload_name(pod: Pod) -> str:
    """Return the name that `pod` shares with other runs of its workload, which is the key for runtime prediction."""
    owner = next((owner.name for owner in pod.metadata.owner_references if owner.controller), pod.metadata.name)
    return re.sub(r"-[0-9]+$", "", owner)  # a CronJob numbers its Jobs
