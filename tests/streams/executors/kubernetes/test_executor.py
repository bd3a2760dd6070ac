"""`lowtide kubernetes` on a real API server, with the bundled RBAC rules. The test acts as the scheduler."""

import pytest

from tests.live import wait_until
from tests.streams.executors.harness import Json, TopicClient
from tests.streams.executors.kubernetes import factories
from tests.streams.executors.kubernetes.conftest import StartExecutor
from tests.streams.executors.kubernetes.control_plane import PODS_PATH, ControlPlane

pytestmark = pytest.mark.slow


def wait_for_submit(topic_client: TopicClient, name: str, excluded_job: str = "") -> Json:
    return topic_client.wait_for_record(
        "job.submitted", lambda event: event["job"].split(".")[2] == name and event["job"] != excluded_job
    )


def place_job(topic_client: TopicClient, name: str, *nodes: str) -> Json:
    job = wait_for_submit(topic_client, name)
    return topic_client.send_place(job["job"], *nodes, payload=job["payload"])


def test_node_resources_match_the_api_server(
    control_plane: ControlPlane, topic_client: TopicClient, start_executor: StartExecutor
) -> None:
    devices = {"nvidia.com/gpu": "4", "nvidia.com/mig-1g.5gb": "7", "ephemeral-storage": "10Gi"}
    control_plane.create_object(
        factories.build_node(
            "n1", "7910m", {factories.REGION_LABEL: "eu-central-1", "nvidia.com/gpu.product": "A100"}, devices
        )
    )
    limits = {"memory": "0.1Gi", "nvidia.com/gpu": "1", "nvidia.com/mig-1g.5gb": "2"}
    control_plane.create_object(
        factories.build_pod(
            "theirs",
            nodeName="n1",
            containers=[factories.build_container("c", "0.5", limits)],
            **factories.UNMANAGED_SPEC,
        )
    )
    control_plane.create_object(factories.build_pod("done", "2", nodeName="n1", **factories.UNMANAGED_SPEC))
    control_plane.set_phase("done", "Succeeded")
    for index in range(510):  # more than a page
        control_plane.create_object(factories.build_pod(f"pending-{index}", **factories.UNMANAGED_SPEC))
    control_plane.create_object(factories.build_pod("z-last", "250m", nodeName="n1", **factories.UNMANAGED_SPEC))
    start_executor("--region-map", "eu-central-1=DE")
    node = topic_client.wait_for_heartbeat("n1")
    assert node.items() >= {"cpu": 7.91, "memory": 2**34, "gpu": 4, "gpu_model": "A100", "region": "DE"}.items()
    assert node["reserved"] == {"cpu": 0.75, "memory": 107374183, "gpu": 1}
    expected_resources = {"pods": 108, "cpu-requests": 7160, "nvidia.com/mig-1g.5gb": 5, "ephemeral-storage-MiB": 10240}
    assert node["resources"] == expected_resources

    control_plane.delete_pod("theirs")
    topic_client.wait_for_record("node.up", reserved={"cpu": 0.25, "gpu": 0})
    control_plane.send_request("PATCH", "/api/v1/nodes/n1", {"spec": {"unschedulable": True}})
    topic_client.wait_for_record("node.up", node="n1", schedulable=False)
    control_plane.send_request("DELETE", "/api/v1/nodes/n1")
    topic_client.wait_for_record("node.down", node="n1")
    assert topic_client.find_records("job.submitted") == []


def test_invalid_or_stale_placement_binds_no_pod(
    control_plane: ControlPlane, topic_client: TopicClient, start_executor: StartExecutor
) -> None:
    control_plane.create_object(factories.build_node("full"))
    control_plane.create_object(factories.build_node("tainted", taints=[{"key": "private", "effect": "NoSchedule"}]))
    control_plane.create_object(factories.build_node("free"))
    control_plane.create_object(factories.build_pod("theirs", "3500m", nodeName="full", **factories.UNMANAGED_SPEC))
    for name in ("full", "tainted", "missing", "gang-0", "gang-1"):
        control_plane.create_object(
            factories.build_pod(name, "3", {"group": "gang", "group-size": "2"} if "gang" in name else {})
        )
    control_plane.create_object(factories.build_pod("abroad", "0", {"regions": "FR"}))
    control_plane.create_object(
        factories.build_pod("claim", volumes=[{"name": "v", "persistentVolumeClaim": {"claimName": "data"}}])
    )
    start_executor()
    jobs = {name: place_job(topic_client, name, name)["job"] for name in ("full", "tainted", "missing")}
    jobs["abroad"] = place_job(topic_client, "abroad", "free")["job"]
    jobs["gang"] = place_job(topic_client, "gang", "free", "free")["job"]
    topic_client.send_place("a command", "free", payload={"command": ["true"]})
    for name, job in jobs.items():
        topic_client.wait_for_record("job.cancelled", job=job)
        wait_for_submit(topic_client, name, excluded_job=job)
    assert "insufficient cpu" in control_plane.wait_for_event("full", "FailedScheduling")
    assert "does not support" in control_plane.wait_for_event("claim", "FailedScheduling")
    assert "only pods run" in topic_client.wait_for_record("job.failed", job="a command")["reason"]
    topic_client.send_stop("a command", "elsewhere", "free")
    assert topic_client.wait_for_record("job.stopped", job="a command")["replica"] == 1
    assert [
        pod["metadata"]["name"]
        for pod in control_plane.send_request("GET", PODS_PATH)["items"]
        if "nodeName" in pod["spec"]
    ] == ["theirs"]


def test_eviction_respects_a_disruption_budget_across_a_restart(
    control_plane: ControlPlane, topic_client: TopicClient, start_executor: StartExecutor
) -> None:
    control_plane.create_object(factories.build_node("n1"))
    control_plane.create_object(factories.build_pod("guarded", labels={"app": "guarded"}))
    process = start_executor()
    decision = place_job(topic_client, "guarded", "n1")
    assert "Because the test says so" in control_plane.wait_for_event("guarded", "Scheduled")
    control_plane.set_phase("guarded", "Running")
    topic_client.wait_for_record("job.started", job=(job := decision["job"]))
    budget = {"minAvailable": 1, "selector": {"matchLabels": {"app": "guarded"}}}
    control_plane.create_object(
        {"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "b"}, "spec": budget}
    )
    topic_client.publish_decision(decision)
    topic_client.send_stop(job, "n1")
    assert "disruption budget" in control_plane.wait_for_event("guarded", "FailedEviction")
    topic_client.wait_for_heartbeat("n1"), topic_client.wait_for_heartbeat("n1")
    process.kill()
    process.wait()

    control_plane.send_request("DELETE", "/apis/policy/v1/namespaces/default/poddisruptionbudgets/b")
    start_executor()
    wait_until(lambda: "deletionTimestamp" in control_plane.get_pod("guarded")["metadata"])
    assert topic_client.wait_for_heartbeat("n1")["running"] == [{"job": job, "replica": 0, "cpu": 1, "gpu": 0}]
    assert topic_client.find_records("job.stopped") == []
    control_plane.set_phase(
        "guarded", "Succeeded"
    )  # as a kubelet reports for a container that exits cleanly on SIGTERM
    topic_client.wait_for_record("job.stopped", job=job)
    assert topic_client.find_records("job.cancelled", job=job)
    assert topic_client.find_records("job.finished") == []


def test_a_pod_is_paused_only_if_its_job_ignores_the_eviction(
    control_plane: ControlPlane, topic_client: TopicClient, start_executor: StartExecutor
) -> None:
    control_plane.create_object(factories.build_node("n1"))
    ignore_rule = {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]}
    for name, policy in (("charged", {}), ("exempt", {"podFailurePolicy": {"rules": [ignore_rule]}})):
        pod = factories.build_pod(name, annotations={"pausable": "true"}, restartPolicy="Never")
        header = {"apiVersion": "batch/v1", "kind": "Job"}
        job = control_plane.create_object(
            header | {"metadata": {"name": name}, "spec": {"template": {"spec": pod["spec"]}} | policy}
        )
        owner = header | {"name": name, "uid": job["metadata"]["uid"], "controller": True}
        pod["metadata"]["ownerReferences"] = [owner]
        control_plane.create_object(pod)
    start_executor()
    assert [wait_for_submit(topic_client, name).get("pausable", False) for name in ("charged", "exempt")] == [
        False,
        True,
    ]
    assert "backoffLimit" in control_plane.wait_for_event("charged", "NotPausable")
    jobs = {name: place_job(topic_client, name, "n1")["job"] for name in ("charged", "exempt")}
    for name, job in jobs.items():
        control_plane.wait_for_binding(name)
        topic_client.send_stop(job, "n1", cause="paused")
    topic_client.wait_for_record("job.stopped", job=jobs["charged"])
    wait_until(lambda: "deletionTimestamp" in control_plane.get_pod("exempt")["metadata"])
    assert "deletionTimestamp" not in control_plane.get_pod("charged")["metadata"]
    conditions = control_plane.get_pod("exempt")["status"]["conditions"]
    assert ("DisruptionTarget", "True") in [(condition["type"], condition["status"]) for condition in conditions]

    control_plane.send_request(
        "PATCH", f"{PODS_PATH}/exempt/status", {"status": factories.build_ended_status("Failed", 1_000, 1_020)}
    )
    assert topic_client.wait_for_record("job.stopped", job=jobs["exempt"])["time"] == 1_020


def test_executor_runs_without_permission_to_read_dra_objects(
    control_plane: ControlPlane, topic_client: TopicClient, start_executor: StartExecutor
) -> None:
    path = "/apis/rbac.authorization.k8s.io/v1/clusterroles/lowtide-observe"
    rules = [
        rule for rule in control_plane.send_request("GET", path)["rules"] if rule["apiGroups"] != ["resource.k8s.io"]
    ]
    control_plane.send_request("PATCH", path, {"rules": rules})
    try:
        control_plane.create_object(factories.build_node("n1"))
        start_executor()
        assert topic_client.wait_for_heartbeat("n1")["cpu"] == 4
    finally:
        control_plane.send_request("DELETE", path)


def test_executor_outage_evicts_no_healthy_pod(
    control_plane: ControlPlane, topic_client: TopicClient, start_executor: StartExecutor
) -> None:
    control_plane.create_object(factories.build_node("n1"))
    control_plane.create_object(factories.build_pod("healthy"))
    process = start_executor()
    job = place_job(topic_client, "healthy", "n1")["job"]
    control_plane.wait_for_binding("healthy")
    process.kill()
    process.wait()
    topic_client.send_stop(job, "n1", cause="lost")
    topic_client.send_decision("end", job, outcome="failed")
    start_executor()
    topic_client.wait_for_record("job.stopped", job=job)
    assert topic_client.wait_for_heartbeat("n1").items() >= {"running": [], "reserved": {"cpu": 1, "gpu": 0}}.items()
    assert "deletionTimestamp" not in control_plane.get_pod("healthy")["metadata"]


def test_executor_resyncs_after_an_api_server_restart(
    control_plane: ControlPlane, topic_client: TopicClient, start_executor: StartExecutor
) -> None:
    control_plane.create_object(factories.build_node("n1"))
    control_plane.create_object(factories.build_pod("before"))
    start_executor()
    before = wait_for_submit(topic_client, "before")["job"]
    control_plane.kill_processes("kube-apiserver")
    control_plane.start_api_server()
    control_plane.delete_pod("before")
    control_plane.create_object(factories.build_pod("after"))
    topic_client.wait_for_record("job.cancelled", job=before)
    place_job(topic_client, "after", "n1")
    assert control_plane.wait_for_binding("after") == "n1"


def test_pod_group_is_submitted_only_when_complete(
    control_plane: ControlPlane, topic_client: TopicClient, start_executor: StartExecutor
) -> None:
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    definition = {
        "group": "scheduling.x-k8s.io",
        "scope": "Namespaced",
        "names": {"plural": "podgroups", "kind": "PodGroup"},
        "versions": [{"name": "v1alpha1", "served": True, "storage": True, "schema": schema}],
    }
    metadata = {"name": "podgroups.scheduling.x-k8s.io", "annotations": {"api-approved.kubernetes.io": "unapproved"}}
    control_plane.create_object(
        {
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": metadata,
            "spec": definition,
        }
    )
    group = {"apiVersion": "scheduling.x-k8s.io/v1alpha1", "kind": "PodGroup", "metadata": {"name": "ring"}}
    wait_until(
        lambda: (
            "items"
            in str(
                control_plane.send_request("GET", "/apis/scheduling.x-k8s.io/v1alpha1/podgroups", allowed_status=404)
            )
        )
    )
    control_plane.create_object(group | {"spec": {"minMember": 2}})
    label = {"scheduling.x-k8s.io/pod-group": "ring"}
    control_plane.create_object(factories.build_node("n1", "8"))
    control_plane.create_object(factories.build_pod("ring-0", "1", labels=label))
    start_executor()
    assert "all 2 pods" in control_plane.wait_for_event("ring-0", "FailedScheduling")
    assert topic_client.find_records("job.submitted") == []
    control_plane.create_object(factories.build_pod("ring-1", "2", labels=label))
    control_plane.create_object(factories.build_pod("ring-2", "3", labels=label))
    assert wait_for_submit(topic_client, "ring").items() >= {"replicas": 2, "cpu": 2}.items()
    gang = place_job(topic_client, "ring", "n1", "n1")["job"]
    assert wait_for_submit(topic_client, "ring", excluded_job=gang)["cpu"] == 3
    assert [control_plane.get_node_name(f"ring-{index}") for index in range(3)] == ["n1", "n1", None]
    assert topic_client.find_records("job.cancelled") == []
