"""Pod binding throughput on a real API server: `python -m benchmarks.kubernetes`.

It compares Lowtide (Kafka, worker and executor) with kube-scheduler, and with the API server's ceiling: a client that
only posts bindings. Pods wait before a scheduler starts, and the time runs from the first binding seen to the last.
kube-scheduler's client rate limit is lifted. It posts an event for each pod at once; Lowtide posts 50 a second, so most
of its come later. Needs the programs of `.ci/servers-hosts.sh` on PATH.
"""

import argparse
import asyncio
import os
import random
import subprocess
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack

import psutil

from benchmarks.live.bench import BenchmarkCluster, open_cluster
from benchmarks.tables import print_table
from benchmarks.versions import Figures, Version, add_version_options, compare_versions, compute_medians
from streams.executors.kubernetes.api import KubernetesClient, Reflector, open_kubernetes_client
from streams.executors.kubernetes.objects import PodObject
from streams.runtime.tasks import run_until_first_completes
from tests.live import TIMEOUT_SECONDS, build_kafka_environment
from tests.streams.executors.kubernetes import factories
from tests.streams.executors.kubernetes.control_plane import HOST, PODS_PATH, RBAC_MANIFESTS, ControlPlane

StartScheduler = Callable[[KubernetesClient], Awaitable[object]]
RATE_TITLE = "Pods bound/s"


class BindingBenchmark:
    def __init__(self, plane: ControlPlane, cluster: BenchmarkCluster, node_count: int, pod_count: int) -> None:
        self._plane, self._cluster, self._node_count, self._pod_count = plane, cluster, node_count, pod_count
        self._admin_kubeconfig = str(plane.write_kubeconfig(admin=True))

    async def create_nodes(self) -> None:
        async with open_kubernetes_client(self._admin_kubeconfig, None) as api:
            nodes = (factories.build_node(f"node-{index}", "32") for index in range(self._node_count))
            await asyncio.gather(*(api.send_request("POST", "/api/v1/nodes", node) for node in nodes))

    def measure_lowtide(self, version: Version) -> Figures:
        cluster, kubeconfig = self._cluster, str(self._plane.write_kubeconfig())
        cluster.reset_topics(version)
        cluster.start_workers()
        with ExitStack() as stack:
            stack.callback(cluster.reset_topics)
            environment = os.environ | build_kafka_environment(cluster.kafka) | version.environment
            executors: list[subprocess.Popen[bytes]] = []

            async def start_executor(_: KubernetesClient) -> None:
                command = [*version.command, "kubernetes", "--kubeconfig", kubeconfig]
                executors.append(stack.enter_context(subprocess.Popen(command, env=environment)))
                stack.callback(executors[0].kill)

            rate = asyncio.run(self._measure_rate("lowtide", start_executor))
            cpu_seconds = sum(psutil.Process(executors[0].pid).cpu_times()[:2])
            return {RATE_TITLE: rate, "Executor's CPU seconds, with its start": cpu_seconds}

    def measure_kube_scheduler(self) -> Figures:
        async def start_scheduler(_: KubernetesClient) -> None:
            flags = f"--kubeconfig={self._admin_kubeconfig} --leader-elect=false --secure-port=0 --bind-address={HOST}"
            self._plane.spawn_process("kube-scheduler", f"{flags} --kube-api-qps=100000 --kube-api-burst=100000")

        rate = asyncio.run(self._measure_rate("default-scheduler", start_scheduler))
        self._plane.kill_processes("kube-scheduler")
        return {RATE_TITLE: rate}

    def measure_ceiling(self) -> Figures:
        async def bind_pod(api: KubernetesClient, index: int) -> None:
            body = {"metadata": {"name": f"pod-{index}"}, "target": {"name": f"node-{index % self._node_count}"}}
            await api.send_request("POST", f"{PODS_PATH}/pod-{index}/binding", body)

        async def bind_pods(api: KubernetesClient) -> None:
            await asyncio.gather(*(bind_pod(api, index) for index in range(self._pod_count)))

        return {RATE_TITLE: asyncio.run(self._measure_rate("none", bind_pods))}

    async def _measure_rate(self, scheduler_name: str, start_scheduler: StartScheduler) -> float:
        """Replace all pods by pending pods of `scheduler_name`, and return the bindings per second."""
        binding_times: dict[str, float] = {}

        def record_binding(pod: PodObject, _is_deleted: bool) -> None:
            if pod.spec.node_name:
                binding_times.setdefault(pod.metadata.uid, time.monotonic())

        async def wait_until_bound() -> None:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                await start_scheduler(api)
                while len(binding_times) < self._pod_count:
                    await asyncio.sleep(0.1)

        self._plane.send_request("DELETE", PODS_PATH, {"gracePeriodSeconds": 0})
        async with open_kubernetes_client(self._admin_kubeconfig, None) as api:
            sizes = enumerate(random.Random(0).choices(["250m", "500m", "1", "2", "4"], k=self._pod_count))
            pods = (factories.build_pod(f"pod-{index}", cpu, schedulerName=scheduler_name) for index, cpu in sizes)
            await asyncio.gather(*(api.send_request("POST", PODS_PATH, pod) for pod in pods))
            reflector = Reflector(api, PODS_PATH, PodObject, lambda _: None, record_binding)
            await reflector.load_objects()
            await run_until_first_completes(reflector.list_and_watch(), wait_until_bound())
        return (self._pod_count - 1) / (max(binding_times.values()) - min(binding_times.values()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=500)
    parser.add_argument("--pods", type=int, default=2000)
    add_version_options(parser)
    options = parser.parse_args()
    with open_cluster() as cluster, ExitStack() as stack:
        stack.callback((plane := ControlPlane(cluster.directory)).kill_processes)
        plane.start_servers()
        for name in RBAC_MANIFESTS:
            plane.apply_manifest(name)
        benchmark = BindingBenchmark(plane, cluster, options.nodes, options.pods)
        asyncio.run(benchmark.create_nodes())
        title = f"{options.pods} pods on {options.nodes} nodes, {psutil.cpu_count()} cores"
        lowtide_rate = compare_versions(title, options, benchmark.measure_lowtide)[RATE_TITLE]
        peers = {"kube-scheduler": benchmark.measure_kube_scheduler, "Bindings alone": benchmark.measure_ceiling}
        rates = {name: compute_medians([measure() for _ in range(options.runs)]) for name, measure in peers.items()}
    rows = [(name, figures[RATE_TITLE], lowtide_rate / figures[RATE_TITLE]) for name, figures in rates.items()]
    print_table(("", RATE_TITLE, "Lowtide's ratio"), rows)


if __name__ == "__main__":
    main()
