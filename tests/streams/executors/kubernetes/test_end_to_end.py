"""End-to-end tests with a real worker, Kafka broker, API server and executor."""

import json
import time
from pathlib import Path

import pytest

from policies.contract.values import format_time
from tests.live import wait_until
from tests.streams.executors.harness import CliLauncher, StartWorker, TopicClient
from tests.streams.executors.kubernetes import factories
from tests.streams.executors.kubernetes.conftest import StartExecutor
from tests.streams.executors.kubernetes.control_plane import DRA_API, PODS_PATH, RBAC_MANIFESTS, ControlPlane

pytestmark = pytest.mark.slow


def wait_for_outcome(topic_client: TopicClient, name: str) -> str:
    return str(topic_client.wait_for_record("end", lambda end: end["job"].split(".")[2] == name)["outcome"])


def test_pods_are_bound_preempted_and_finished(
    control_plane: ControlPlane, topic_client: TopicClient, start_executor: StartExecutor, start_worker: StartWorker
) -> None:
    control_plane.create_object(factories.build_node("plain"))
    control_plane.create_object(
        factories.build_node(
            "gpu", "4", extra_resources={"nvidia.com/gpu": "2"}, taints=[{"key": "gpu", "effect": "NoSchedule"}]
        )
    )
    control_plane.create_object(factories.build_pod("theirs", "1", nodeName="plain", **factories.UNMANAGED_SPEC))
    start_worker()
    start_executor()
    gpu_spec = {
        "containers": [factories.build_container("c", "1", {"nvidia.com/gpu": "1"})],
        "tolerations": [{"operator": "Exists"}],
    }
    for name in ("gang-0", "gang-1"):
        control_plane.create_object(
            factories.build_pod(name, annotations={"group": "gang", "group-size": "2"}, **gpu_spec)
        )
    control_plane.create_object(factories.build_pod("cheap", "2", priorityClassName="lowtide-bronze"))
    bound = [control_plane.wait_for_binding(name) for name in ("gang-0", "gang-1", "cheap")]
    assert bound == ["gpu", "gpu", "plain"]

    control_plane.create_object(factories.build_pod("urgent", "3", priorityClassName="lowtide-gold"))
    assert "preempted" in control_plane.wait_for_event("cheap", "Evicting")
    wait_until(lambda: "deletionTimestamp" in control_plane.get_pod("cheap")["metadata"])
    assert control_plane.get_node_name("urgent") is None
    control_plane.delete_pod("cheap")
    assert control_plane.wait_for_binding("urgent") == "plain"

    control_plane.create_object(factories.build_pod("next", "1"))
    control_plane.wait_for_event("next", "Deferred")
    control_plane.delete_pod("theirs")
    assert control_plane.wait_for_binding("next") == "plain"
    for name, phase in (("gang-0", "Succeeded"), ("gang-1", "Succeeded"), ("urgent", "Failed")):
        control_plane.set_phase(name, phase)
    control_plane.delete_pod("next")
    outcomes = [wait_for_outcome(topic_client, name) for name in ("gang", "urgent", "cheap", "next")]
    assert outcomes == ["finished", "failed", "cancelled", "cancelled"]
    assert topic_client.rejected == []


def test_a_pod_is_evicted_at_its_time_limit_with_its_grace_period(
    control_plane: ControlPlane, topic_client: TopicClient, start_executor: StartExecutor, start_worker: StartWorker
) -> None:
    control_plane.create_object(factories.build_node("n1"))
    control_plane.create_object(factories.build_pod("slow", annotations={"time-limit": "2s", "grace": "10m"}))
    start_worker()
    start_executor()
    wait_until(lambda: "deletionTimestamp" in control_plane.get_pod("slow")["metadata"])
    assert control_plane.get_pod("slow")["metadata"]["deletionGracePeriodSeconds"] == 600
    container = {"name": "main", "state": {"terminated": {"exitCode": 143}}}
    control_plane.send_request(
        "PATCH", f"{PODS_PATH}/slow/status", {"status": {"phase": "Failed", "containerStatuses": [container]}}
    )
    end = topic_client.wait_for_record("end")
    assert end.items() >= {"outcome": "failed", "cause": "time_limit", "exit_code": 143}.items()


def test_gate_mode_defers_and_selects_the_region_and_kube_scheduler_binds(
    control_plane: ControlPlane, topic_client: TopicClient, start_executor: StartExecutor, start_worker: StartWorker
) -> None:
    control_plane.send_request("DELETE", "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings/lowtide-bind")
    hour = time.time() // 3600 * 3600
    for hour_offset in range(-48, 12):
        for region, carbon in (("PL", 700), ("FR", 20 if hour_offset == 3 else 200)):
            topic_client.send_event(
                {"type": "grid", "region": region, "start": hour + hour_offset * 3600, "carbon": carbon}
            )
    control_plane.create_object(factories.build_node("warsaw", "64", {factories.REGION_LABEL: "waw"}))
    control_plane.create_object(factories.build_node("paris", "4", {factories.REGION_LABEL: "par"}))
    worker = start_worker()
    start_executor("--mode", "gate", "--region-map", "waw=PL", "--region-map", "par=FR")
    wait_until(lambda: min((worker.wait_for_response("/grid/FR")["carbon"] or {"p50": [0]})["p50"]) == 20)
    with control_plane.run_scheduler():
        control_plane.create_object(factories.build_pod("first", **factories.GATED_SPEC))
        control_plane.wait_for_binding("first")
        control_plane.create_object(
            factories.build_pod(
                "later", annotations={"deadline": "8h", "runtime": "30m", "watts": "500"}, **factories.GATED_SPEC
            )
        )
        assert "gCO2e" in control_plane.wait_for_event("later", "Deferred")
        assert control_plane.get_pod("later")["spec"]["schedulingGates"]
        control_plane.send_request(
            "PATCH", "/api/v1/namespaces/default/pods/later", {"metadata": {"annotations": {"lowtide/deadline": None}}}
        )
        assert control_plane.wait_for_binding("later") == "paris"
    assert control_plane.get_pod("later")["spec"]["nodeSelector"] == {factories.REGION_LABEL: "par"}
    control_plane.set_phase("later", "Succeeded")
    topic_client.wait_for_record("end", lambda end: ".later." in end["job"], outcome="finished")


def test_gated_pods_get_dra_gpus(
    control_plane: ControlPlane, topic_client: TopicClient, start_executor: StartExecutor, start_worker: StartWorker
) -> None:
    control_plane.create_object(factories.build_node("n1"))
    control_plane.create_object(factories.build_device_class())
    control_plane.create_object(factories.build_resource_slice("n1", gpu_count=2))
    start_worker()
    start_executor()
    assert topic_client.wait_for_heartbeat("n1").items() >= {"gpu": 2, "gpu_model": "NVIDIA-L4"}.items()
    containers = [factories.build_container("main", "1", {"nvidia.com/gpu": "1"})]
    control_plane.create_object(factories.build_pod("bound", containers=containers))
    assert "DRA allocation for nvidia.com/gpu" in control_plane.wait_for_event("bound", "FailedScheduling")

    with control_plane.run_scheduler():
        request = {"name": "gpu", "exactly": {"deviceClassName": "gpu.nvidia.com"}}
        control_plane.create_object(
            factories.build_dra_object("ResourceClaim", "explicit", devices={"requests": [request]})
        )
        claims = [{"name": "gpu", "resourceClaimName": "explicit"}]
        control_plane.create_object(factories.build_pod("unmanaged", resourceClaims=claims, **factories.UNMANAGED_SPEC))
        topic_client.wait_for_record("node.up", reserved={"cpu": 1, "gpu": 1})
        control_plane.create_object(factories.build_pod("first", containers=containers, **factories.GATED_SPEC))
        assert control_plane.wait_for_binding("first") == "n1"
    claim_name = control_plane.get_pod("first")["status"]["extendedResourceClaimStatus"]["resourceClaimName"]
    assert control_plane.send_request("GET", f"{DRA_API}/namespaces/default/resourceclaims/{claim_name}")["status"][
        "allocation"
    ]
    control_plane.create_object(factories.build_pod("second", containers=containers, **factories.GATED_SPEC))
    control_plane.wait_for_event("second", "Deferred")
    assert topic_client.wait_for_heartbeat("n1")["reserved"] == {"cpu": 1, "gpu": 1}

    control_plane.send_request(
        "PATCH", f"{DRA_API}/namespaces/default/resourceclaims/explicit/status", {"status": None}
    )
    control_plane.wait_for_event("second", "Released")
    assert topic_client.rejected == []


def test_a_drain_survives_a_restart_and_only_pods_are_placed_on_kubernetes_nodes(
    control_plane: ControlPlane, topic_client: TopicClient, start_executor: StartExecutor, start_worker: StartWorker
) -> None:
    memory_resource = "example.com/enclave-bytes"
    control_plane.create_object(factories.build_node("drained", "64"))
    control_plane.create_object(
        factories.build_node("cordoned", extra_resources={memory_resource: "64Gi"}, unschedulable=True)
    )
    worker = start_worker()
    process = start_executor()
    wait_until(lambda: worker.wait_for_response("/overview")["nodes"].get("up") == 1)
    topic_client.send_event({"type": "node.drain", "node": "drained"})
    wait_until(lambda: worker.wait_for_response("/nodes/drained")["status"] == "drained")
    process.kill()
    process.wait()
    control_plane.send_request("PATCH", "/api/v1/nodes/cordoned", {"spec": {"unschedulable": False}})
    start_executor()
    wait_until(lambda: worker.wait_for_response("/nodes/cordoned")["status"] == "up")

    topic_client.send_event({"type": "job.submitted", "job": "command", "cpu": 1, "payload": {"command": ["true"]}})
    topic_client.wait_for_record("defer", job="command")
    containers = [factories.build_container("main", "1", {memory_resource: "40Gi"})]
    control_plane.create_object(factories.build_pod("fits", containers=containers))
    assert control_plane.wait_for_binding("fits") == "cordoned"
    # Equal pods that are created within one second have no defined order, so this one is created after the binding.
    control_plane.create_object(factories.build_pod("too-many", containers=containers))
    control_plane.wait_for_event("too-many", "Deferred")
    assert worker.wait_for_response("/nodes/drained")["status"] == "drained"
    topic_client.send_event({"type": "node.up", "node": "host", "cpu": 1, "memory": "1Gi"})
    assert topic_client.wait_for_record("place", job="command")["slots"][0]["node"] == "host"
    assert topic_client.find_records("job.failed") == topic_client.rejected == []


def test_two_clusters_share_a_pool_and_each_keeps_its_pods(
    control_plane: ControlPlane,
    topic_client: TopicClient,
    cli: CliLauncher,
    start_executor: StartExecutor,
    start_worker: StartWorker,
    tmp_path: Path,
) -> None:
    other_cluster = ControlPlane(tmp_path)
    try:
        other_cluster.start_servers()
        for name in RBAC_MANIFESTS:
            other_cluster.apply_manifest(name)
        for cluster, cores in ((control_plane, "64"), (other_cluster, "1")):
            cluster.create_object(factories.build_node("node", cores))
            cluster.create_object(factories.build_pod("a"))
        start_worker()
        start_executor("--cluster", "big")
        cli.start_command("kubernetes", "--kubeconfig", other_cluster.write_kubeconfig(), "--cluster", "small")
        wait_until(lambda: control_plane.get_node_name("a") and other_cluster.get_node_name("a"))
        other_cluster.create_object(factories.build_pod("b"))
        other_cluster.wait_for_event("b", "Deferred")
        other_cluster.set_phase("a", "Succeeded")
        other_cluster.wait_for_binding("b")
    finally:
        other_cluster.kill_processes()
    topic_client.wait_for_record("place", lambda place: place["job"].startswith("small.default.b."))
    placed = sorted(
        (record["job"].rpartition(".")[0], record["slots"][0]["node"]) for record in topic_client.find_records("place")
    )
    assert placed == [
        ("big.default.a", "big.node"),
        ("small.default.a", "small.node"),
        ("small.default.b", "small.node"),
    ]
    assert topic_client.find_records("job.cancelled") == topic_client.find_records("job.failed") == []


def test_read_only_observer_lets_a_shadow_be_compared_with_kube_scheduler(
    control_plane: ControlPlane,
    topic_client: TopicClient,
    cli: CliLauncher,
    start_executor: StartExecutor,
    start_worker: StartWorker,
) -> None:
    for role in ("gate", "bind"):
        control_plane.send_request("DELETE", f"/apis/rbac.authorization.k8s.io/v1/clusterrolebindings/lowtide-{role}")
    hour = time.time() // 3600 * 3600
    for region, carbon in (("PL", 700), ("FR", 50)):
        control_plane.create_object(factories.build_node(region.lower(), labels={factories.REGION_LABEL: region}))
        for hour_offset in range(-48, 12):
            topic_client.send_event(
                {"type": "grid", "region": region, "start": hour + hour_offset * 3600, "carbon": carbon}
            )
    annotations = {"runtime": "1h", "watts": "500"}
    control_plane.create_object(
        factories.build_pod("earlier", "2", annotations, nodeName="pl", **factories.UNMANAGED_SPEC)
    )
    control_plane.create_object(factories.build_pod("plain", **factories.UNMANAGED_SPEC))
    shadow = start_worker(flags=("--shadow",))
    observer = start_executor("--mode", "observe")
    wait_until(lambda: shadow.wait_for_response("/overview")["nodes"] == {"up": 2})
    wait_until(lambda: all(shadow.wait_for_response(f"/grid/{region}")["carbon"] for region in ("PL", "FR")))

    control_plane.create_object(factories.build_pod("train", "1", annotations, **factories.UNMANAGED_SPEC))
    control_plane.send_request(
        "POST", f"{PODS_PATH}/train/binding", {"metadata": {"name": "train"}, "target": {"name": "pl"}}
    )
    control_plane.set_phase("train", "Running")
    job = topic_client.wait_for_record("job.started")["job"]
    assert topic_client.wait_for_heartbeat("pl")["reserved"]["cpu"] == 2
    wait_until(lambda: shadow.wait_for_response(f"/jobs/{job}")["region"] == "FR")
    observer.kill()
    observer.wait()
    end_time = int(time.time()) + 1
    wait_until(lambda: time.time() > end_time)
    container = {"name": "main", "state": {"terminated": {"exitCode": 0, "finishedAt": format_time(end_time)}}}
    control_plane.send_request(
        "PATCH", f"{PODS_PATH}/train/status", {"status": {"phase": "Succeeded", "containerStatuses": [container]}}
    )
    start_executor("--mode", "observe")
    assert topic_client.wait_for_record("job.finished", job=job)["time"] == end_time
    wait_until(lambda: shadow.wait_for_response(f"/jobs/{job}")["state"] == "finished")

    [comparison] = wait_until(lambda: json.loads(cli.run_command("shadow", "--json").stdout)["jobs"])
    assert (comparison["real"]["region"], comparison["shadow"]["region"]) == ("PL", "FR")
    assert comparison["shadow"]["carbon_kg"] < comparison["real"]["carbon_kg"]
    assert [record["job"] for record in topic_client.find_records("job.submitted")] == [job]
    assert topic_client.find_records("place") == []
