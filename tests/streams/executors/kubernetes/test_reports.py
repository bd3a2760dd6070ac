"""Conversion of Kubernetes objects to events, without a server."""

from typing import Any

import msgspec
import pytest

from policies.contract.events import JobFailed, JobFinished, JobStarted, NodeUp
from policies.contract.values import format_time
from streams.executors.kubernetes.cluster import ClusterCache
from streams.executors.kubernetes.dra_objects import DeviceClass, ResourceClaim, ResourceSlice
from streams.executors.kubernetes.jobs import build_pod_job
from streams.executors.kubernetes.nodes import NodeReporter
from streams.executors.kubernetes.objects import NodeObject
from streams.executors.kubernetes.pause_policy import FailureRule, ignores_eviction
from streams.executors.kubernetes.pod_status import PodStatusReporter
from streams.executors.kubernetes.pods import Pod, PodAssignment
from tests.streams.executors.harness import Json
from tests.streams.executors.kubernetes import factories
from tests.streams.executors.kubernetes.test_translation import MAPPING, to_pod_object

START = 1_800_000_000
NOW = START + 320
GPU = "nvidia.com/gpu"


def build_cluster(*nodes: Json, selector: str = factories.WHOLE_GPU_SELECTOR) -> ClusterCache:
    cluster = ClusterCache()
    cluster.replace_nodes(msgspec.convert(nodes or [factories.build_node("n1", "8")], list[NodeObject]))
    cluster.dra.replace_classes([msgspec.convert(factories.build_device_class(selector), DeviceClass)])
    return cluster


def add_slice(cluster: ClusterCache, resource_slice: Json) -> None:
    cluster.dra.update_slice(msgspec.convert(resource_slice, ResourceSlice), deleted=False)


def allocate_device(cluster: ClusterCache, claim_uid: str, device: str, **fields: Any) -> None:
    result = {"driver": "gpu.nvidia.com", "pool": "n1", "device": device} | fields
    claim = {"metadata": {"uid": claim_uid}, "status": {"allocation": {"devices": {"results": [result]}}}}
    cluster.dra.update_claim(msgspec.convert(claim, ResourceClaim), deleted=False)


def report_node(cluster: ClusterCache) -> NodeUp:
    event = NodeReporter(cluster, MAPPING).collect_events(NOW, {}, {})[0]
    assert isinstance(event, NodeUp)
    return event


def report_pod_status(status: Json) -> list[Any]:
    assignment = msgspec.json.encode(PodAssignment("uid-p", "c.default.p.1", 1, 0, 1, "n1", {}, True)).decode()
    cluster = ClusterCache()
    cluster.update_pod(
        to_pod_object(
            factories.build_pod("p", annotations={"booking": assignment}, nodeName="n1") | {"status": status}
        ),
        False,
    )
    return PodStatusReporter(cluster, MAPPING).collect_events(NOW)


def test_a_pod_that_ran_during_an_outage_reports_its_real_times() -> None:
    events = report_pod_status(factories.build_ended_status("Succeeded", START, START + 20))
    assert [(type(event), event.time, event.node) for event in events] == [
        (JobStarted, START, "n1"),
        (JobFinished, START + 20, "n1"),
    ]


def test_failed_init_container_sets_the_start_and_end_times() -> None:
    statuses = factories.build_ended_status("Failed", START, START + 5)["containerStatuses"]
    waiting = [{"name": "main", "state": {"waiting": {}}}]
    started, failed = report_pod_status(
        {"phase": "Failed", "initContainerStatuses": statuses, "containerStatuses": waiting}
    )
    assert (started.time, type(failed), failed.time, failed.node_fault) == (START, JobFailed, START + 5, False)


@pytest.mark.parametrize(
    ("phase", "pod_reason", "terminated", "expected"),
    [
        ("Succeeded", "", {"exitCode": 0}, (0, None)),
        ("Failed", "", {"exitCode": 3, "reason": "Error"}, (3, None)),
        ("Failed", "", {"exitCode": 137, "reason": "OOMKilled"}, (137, "out_of_memory")),
        ("Failed", "DeadlineExceeded", {"exitCode": 143}, (143, "time_limit")),
    ],
)
def test_an_ended_pod_reports_the_exit_code_of_its_containers_and_not_of_its_sidecar(
    phase: str, pod_reason: str, terminated: Json, expected: tuple[int, str | None]
) -> None:
    sidecar, helper, main = ({"state": {"terminated": run}} for run in ({"exitCode": 2}, {"exitCode": 0}, terminated))
    statuses = {"initContainerStatuses": [sidecar], "containerStatuses": [helper, main]}
    [event] = report_pod_status({"phase": phase, "reason": pod_reason} | statuses)
    assert (event.exit_code, getattr(event, "cause", None)) == expected


def test_container_restart_does_not_change_the_start_time() -> None:
    container = {"name": "main", "restartCount": 1, "state": {"running": {"startedAt": format_time(START + 100)}}}
    [started] = report_pod_status(
        {"phase": "Running", "startTime": format_time(START), "containerStatuses": [container]}
    )
    assert started.time == START


@pytest.mark.parametrize("container_kind", ["containers", "initContainers"])
@pytest.mark.parametrize(
    ("reason", "requested", "expected"), [("Infeasible", "1000", 2), ("Deferred", "3", 3), ("", "1", 2)]
)
def test_a_resize_reserves_only_what_the_kubelet_can_grant(
    container_kind: str, reason: str, requested: str, expected: int
) -> None:
    restart_policy = "Always" if container_kind == "initContainers" else ""
    spec = {
        "containers": [],
        container_kind: [factories.build_container("main", requested, restartPolicy=restart_policy)],
    }
    status = {
        "conditions": [{"type": "PodResizePending", "status": "True", "reason": reason}] if reason else [],
        f"{container_kind[:-1]}Statuses": [{"name": "main", "resources": {"requests": {"cpu": "2"}}}],
    }
    cluster = build_cluster()
    cluster.update_pod(
        to_pod_object(factories.build_pod("p", nodeName="n1", **spec) | {"status": status}), deleted=False
    )
    assert report_node(cluster).reserved.cpu == expected


@pytest.mark.parametrize(
    ("selector", "expected"),
    [
        (factories.WHOLE_GPU_SELECTOR, 4),
        ("device.driver == 'gpu.nvidia.com'", 5),
        ("device.driver == 'other.example.com'", 0),
        ("device.attributes['other.example.com'].type == 'gpu'", 0),
        ("device.capacity['gpu.nvidia.com'].memory.compareTo(quantity('10Gi')) >= 0", 4),
        ("device.attributes['gpu.nvidia.com'].type == 'mig' && notYetInvented()", 1),
    ],
)
def test_a_node_offers_the_dra_devices_that_the_class_selects(selector: str, expected: int) -> None:
    cluster = build_cluster(selector=selector)
    add_slice(cluster, factories.build_resource_slice("n1", gpu_count=8))
    add_slice(cluster, factories.build_resource_slice("n1", gpu_count=4, generation=2))
    add_slice(cluster, factories.build_resource_slice("another", gpu_count=2))
    node = report_node(cluster)
    assert node.gpu == node.resources.get("deviceclass.resource.kubernetes.io/gpu.nvidia.com", 0) == expected


def test_allocated_dra_devices_are_reserved_once_and_tainted_ones_are_not_offered() -> None:
    cluster, resource_slice = build_cluster(), factories.build_resource_slice("n1", gpu_count=5)
    resource_slice["spec"]["devices"][4]["taints"] = [{"key": "xid", "effect": "NoSchedule"}]
    add_slice(cluster, resource_slice)
    containers = [{"name": "main", "resources": {"requests": {GPU: "1"}}}]
    cluster.update_pod(
        to_pod_object(factories.build_pod("p", nodeName="n1", containers=containers, **factories.UNMANAGED_SPEC)),
        deleted=False,
    )
    allocate_device(cluster, "for the extended resource", "gpu-0")
    allocate_device(cluster, "explicit", "gpu-1")
    allocate_device(cluster, "monitoring", "gpu-2", adminAccess=True)
    allocate_device(cluster, "another class", "mig-0")
    node = report_node(cluster)
    assert (node.gpu, node.reserved.gpu) == (4, 2)
    cluster.dra.replace_claims([])
    assert report_node(cluster).reserved.gpu == 1


def test_in_a_mixed_cluster_a_bound_pod_fits_only_nodes_with_a_device_plugin() -> None:
    cluster = build_cluster(factories.build_node("n1"), factories.build_node("plugin", extra_resources={GPU: "1"}))
    for node_name in cluster.nodes:
        add_slice(cluster, factories.build_resource_slice(node_name, gpu_count=2))
    containers = [{"name": "main", "resources": {"requests": {GPU: "1"}}}]
    for spec, expected in (({}, {"plugin": 1}), (factories.GATED_SPEC, {"n1": 2, "plugin": 1})):
        pod = Pod(to_pod_object(factories.build_pod("p", containers=containers, **spec)))
        assert cluster.get_unbindable_reason(pod) is None
        pod_job = build_pod_job([pod], MAPPING, cluster.dra.class_by_resource.keys())
        nodes: Any = NodeReporter(cluster, MAPPING).collect_events(NOW, {pod_job.label: pod_job.constraints}, {})
        assert {node.node: node.gpu for node in nodes if pod_job.label in node.labels} == expected


def build_rule(action: str, operator: str = "", *exit_codes: int, status: str = "True") -> Json:
    if operator:
        return {"action": action, "onExitCodes": {"operator": operator, "values": exit_codes}}
    return {"action": action, "onPodConditions": [{"type": "DisruptionTarget", "status": status}]}


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ([], False),
        ([build_rule("Ignore")], True),
        ([build_rule("Ignore", status="False")], False),
        ([build_rule("Count"), build_rule("Ignore")], False),
        ([build_rule("FailJob", "In", 42), build_rule("Ignore")], True),
        ([build_rule("FailJob", "NotIn", 42), build_rule("Ignore")], False),
        ([build_rule("FailJob", "In", 143), build_rule("Ignore")], False),
        ([build_rule("Ignore"), build_rule("FailJob", "NotIn", 42)], True),
    ],
)
def test_the_first_matching_failure_rule_decides_whether_an_eviction_counts(rules: list[Json], expected: bool) -> None:
    assert ignores_eviction(msgspec.convert(rules, list[FailureRule])) is expected
