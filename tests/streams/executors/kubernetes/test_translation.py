"""Conversion of pods and nodes to jobs and constraints, without a server."""

import json
from pathlib import Path
from typing import Any

import msgspec
import pytest

from policies.contract.values import parse_time
from streams.executors.kubernetes.cluster import ClusterCache
from streams.executors.kubernetes.jobs import build_pod_job
from streams.executors.kubernetes.naming import ClusterMapping
from streams.executors.kubernetes.objects import NodeObject, PodObject
from streams.executors.kubernetes.pods import Pod, PodAssignment
from streams.executors.kubernetes.regions import has_region_selectors
from streams.executors.kubernetes.resources import parse_quantities
from tests.streams.executors.harness import Json
from tests.streams.executors.kubernetes import factories

CREATION_TIMESTAMP = "2027-01-05T00:00:00Z"
MAPPING = ClusterMapping(cluster="c")


def to_pod_object(pod: Json, **metadata: Any) -> PodObject:
    pod["metadata"] |= {"uid": f"uid-{pod['metadata']['name']}", "creationTimestamp": CREATION_TIMESTAMP} | metadata
    return msgspec.convert(pod, PodObject)


def build_cached_pod(**fields: Any) -> Pod:
    return Pod(to_pod_object(factories.build_pod("p", **fields)))


def build_node_affinity(key: str, operator: str, *values: str, kind: str = "matchExpressions") -> Json:
    terms = {"nodeSelectorTerms": [{}, {kind: [{"key": key, "operator": operator, "values": values}]}]}
    return {"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}}}


def test_every_quantity_format_that_the_server_accepts_is_parsed(shared: Path) -> None:
    for case in json.loads((shared / "outside/samples/kubernetes/quantities.json").read_text()):
        if "returned" in case:
            sent, returned = (parse_quantities({"cpu": str(case[key])})["cpu"] for key in ("sent", "returned"))
            assert sent == returned != 2**63, case


def test_pod_requests_are_the_maximum_of_init_and_app_containers_plus_overhead() -> None:
    sidecar = factories.build_container("sidecar", "1", restartPolicy="Always")
    init_containers = [factories.build_container("first", "3500m"), sidecar, factories.build_container("second", "3")]
    assert build_cached_pod(cpu="2", initContainers=init_containers, overhead={"cpu": "250m"}).requests == {
        "cpu": 4250,
        "pods": 1,
    }
    assert build_cached_pod(cpu="5", initContainers=init_containers).requests["cpu"] == 6000
    assert build_cached_pod(resources={"requests": {"cpu": "3", "memory": "107374182400m"}}).requests == {
        "cpu": 3000,
        "memory": 107374183,
        "pods": 1,
    }


@pytest.mark.parametrize(
    ("spec", "allowed"),
    [
        ({"nodeSelector": {"cores": "8"}}, True),
        ({"nodeSelector": {"cores": "9"}}, False),
        (build_node_affinity("cores", "In", "4", "8"), True),
        (build_node_affinity("cores", "NotIn", "8"), False),
        (build_node_affinity("absent", "NotIn", "8"), True),
        (build_node_affinity("cores", "Exists"), True),
        (build_node_affinity("cores", "DoesNotExist"), False),
        (build_node_affinity("cores", "Gt", "10"), False),
        (build_node_affinity("cores", "Lt", "10"), True),
        (build_node_affinity("absent", "Lt", "10"), False),
        (build_node_affinity("cores", "Invented", "8"), False),
        (build_node_affinity("metadata.name", "In", "n", kind="matchFields"), True),
        (build_node_affinity("metadata.name", "In", "m", kind="matchFields"), False),
    ],
)
def test_node_selectors_and_affinity_filter_nodes(spec: Json, allowed: bool) -> None:
    assert (
        build_cached_pod(**spec).constraints.allows_node(
            msgspec.convert(factories.build_node("n", labels={"cores": "8"}), NodeObject)
        )
        is allowed
    )


@pytest.mark.parametrize(
    ("toleration", "allowed"),
    [
        ({"key": "gpu", "value": "yes"}, True),
        ({"key": "gpu"}, False),
        ({"key": "gpu", "operator": "Exists"}, True),
        ({"operator": "Exists"}, True),
        ({"operator": "Exists", "effect": "NoExecute"}, False),
        ({"key": "other", "operator": "Exists"}, False),
    ],
)
def test_every_hard_taint_must_be_tolerated(toleration: Json, allowed: bool) -> None:
    taints = [{"key": "gpu", "value": "yes", "effect": "NoSchedule"}, {"key": "soft", "effect": "PreferNoSchedule"}]
    assert (
        build_cached_pod(tolerations=[toleration]).constraints.allows_node(
            msgspec.convert(factories.build_node("n", taints=taints), NodeObject)
        )
        is allowed
    )


@pytest.mark.parametrize(
    ("spec", "expected_reason"),
    [
        ({"affinity": factories.build_anti_affinity("x")}, "anti-affinity"),
        ({"topologySpreadConstraints": [{"whenUnsatisfiable": "DoNotSchedule"}]}, "topology spread"),
        ({"initContainers": [factories.build_container("i", "1", ports=[{"hostPort": 80}])]}, "host port"),
        ({"volumes": [{"name": "v", "persistentVolumeClaim": {}}]}, "persistentVolumeClaim"),
        ({"volumes": [{"name": "v", "notYetInvented": {}}]}, "notYetInvented"),
        ({"resourceClaims": [{"name": "gpu"}]}, "resource claim"),
        ({"labels": {"app": "noisy"}}, "another pod's"),
    ],
)
def test_unsupported_constraint_is_reported(spec: Json, expected_reason: str) -> None:
    cluster = ClusterCache()
    cluster.update_pod(
        to_pod_object(factories.build_pod("shy", nodeName="n", affinity=factories.build_anti_affinity("noisy"))),
        deleted=False,
    )
    assert cluster.get_unbindable_reason(build_cached_pod(volumes=[{"name": "v", "emptyDir": {}}])) is None
    assert expected_reason in str(cluster.get_unbindable_reason(build_cached_pod(**spec)))


def test_annotations_and_the_priority_class_become_job_fields() -> None:
    annotations = {"deadline": "6h", "runtime": "90m", "regions": "DE, FR", "queue": "vision", "watts": "300"}
    mapping = ClusterMapping(cluster="c", tiers={"urgent": "gold"}, namespace_queues=True)
    job = build_pod_job(
        [build_cached_pod(annotations=annotations, priorityClassName="urgent", priority=7)], mapping
    ).spec
    assert (job.deadline, job.runtime, job.regions) == (parse_time(CREATION_TIMESTAMP) + 6 * 3600, 5400, ("DE", "FR"))
    assert (job.queue, job.tier, job.priority, job.watts) == ("default/vision", "gold", 7, 300)
    assert build_pod_job([build_cached_pod(priorityClassName="lowtide-bronze")], MAPPING).spec.tier == "bronze"


def test_a_job_id_changes_only_with_the_job() -> None:
    ids = [
        build_pod_job([build_cached_pod(annotations=annotations)], MAPPING).spec.job
        for annotations in ({}, {}, {"runtime": "1h"}, {"round": "1"})
    ]
    assert ids[0] == ids[1]
    assert len(set(ids)) == 3


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"annotations": {"region": "DE"}}, "did you mean `lowtide/regions`"),
        ({"annotations": {"tier": "gold"}}, "unknown annotation"),
        ({"annotations": {"deadline": "2027-01-05T08:00:00"}}, "no UTC offset"),
        ({"annotations": {"pausable": "perhaps"}}, "pausable"),
        ({"annotations": {"pausable": "true"}}, "needs a controller"),
        ({"annotations": {"pausable": "true", "deadline": "6h"}}, "as a time"),
        ({"labels": {"lowtide/regions": "DE"}}, "is a label"),
    ],
)
def test_invalid_annotation_is_rejected_with_its_cause(fields: Json, cause: str) -> None:
    with pytest.raises(ValueError, match=cause):
        build_pod_job([build_cached_pod(**fields)], MAPPING)


@pytest.mark.parametrize(
    ("uid", "job", "is_accepted"),
    [("uid-p", "c.default.p.1", True), ("uid-q", "c.default.q.1", False), ("uid-p", "c.theirs.p.1", False)],
)
def test_assignment_of_another_pod_or_namespace_is_ignored(uid: str, job: str, is_accepted: bool) -> None:
    assignment = msgspec.json.encode(PodAssignment(uid, job, 1, 0, 1, "n", {}, True)).decode()
    assert (build_cached_pod(annotations={"booking": assignment}).assignment is not None) is is_accepted


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ([{}, {}], True),
        ([{factories.REGION_LABEL: "a"}, {factories.REGION_LABEL: "b"}], True),
        ([{factories.REGION_LABEL: "a"}, {}], False),
        ([{factories.REGION_LABEL: "a"}, {factories.REGION_LABEL: "a", "lowtide/region": "FR"}], False),
    ],
)
def test_region_selectors_require_labels_that_distinguish_regions(labels: list[Json], expected: bool) -> None:
    assert (
        has_region_selectors(
            [msgspec.convert(factories.build_node("n", labels=node_labels), NodeObject) for node_labels in labels],
            MAPPING,
        )
        is expected
    )


def test_batch_annotations_become_job_fields() -> None:
    annotations = {"time-limit": "2h", "grace": "90s", "start-after": "2027-01-06T00:00:00Z"}
    job = build_pod_job([build_cached_pod(annotations=annotations)], MAPPING).spec
    assert (job.time_limit, job.grace, job.start_after) == (7200, 90, parse_time("2027-01-06T00:00:00Z"))


@pytest.mark.parametrize(
    ("name", "spec", "replacement"),
    [
        ("array", {}, "completionMode"),
        ("after-any", {}, "parents"),
        ("time-limit", factories.GATED_SPEC, "activeDeadlineSeconds"),
        ("grace", factories.GATED_SPEC, "terminationGracePeriodSeconds"),
    ],
)
def test_a_field_that_a_pod_cannot_honour_is_refused_by_name(name: str, spec: Json, replacement: str) -> None:
    with pytest.raises(ValueError, match=f"lowtide/{name}.*{replacement}"):
        build_pod_job([build_cached_pod(annotations={name: "10"}, **spec)], MAPPING)
