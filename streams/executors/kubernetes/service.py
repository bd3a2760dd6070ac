"""Runs the executor between a cluster and Kafka."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Hashable
from functools import partial
from typing import Any

import msgspec

from streams.connectors.history.pod_series import PodGpuSource
from streams.executors.executor_client import ExecutorClient, ExecutorEvent, Offsets, run_with_reconnect
from streams.executors.kubernetes.actions import PodEventRecorder
from streams.executors.kubernetes.api import KubernetesClient, PartialObjectMetadata, Reflector
from streams.executors.kubernetes.cluster import ClusterCache
from streams.executors.kubernetes.dra_objects import DeviceClass, ResourceClaim, ResourceSlice
from streams.executors.kubernetes.executor import KubernetesExecutor
from streams.executors.kubernetes.naming import ClusterMapping
from streams.executors.kubernetes.objects import NodeObject, PodObject
from streams.executors.kubernetes.observer import ObservedCluster
from streams.executors.kubernetes.pod_energy import PodEnergyMeter
from streams.kafka.topics import Topics
from streams.runtime.tasks import run_until_first_completes
from streams.settings.connectors import PrometheusSettings
from streams.settings.kafka import KafkaSettings

log = logging.getLogger(__name__)

POLL_INTERVAL_SECONDS = 0.2
DRA_API = "/apis/resource.k8s.io/v1"


async def fetch_cluster_id(api: KubernetesClient) -> str:
    """Return a prefix of the uid of the `kube-system` namespace, which is constant for the cluster's lifetime."""
    namespace = await api.send_request("GET", "/api/v1/namespaces/kube-system")
    return msgspec.json.decode(namespace, type=PartialObjectMetadata).metadata.uid[:8]


async def load_cluster(api: KubernetesClient, cluster: ClusterCache) -> list[Reflector[Any]]:
    """List all objects into `cluster`, and return the reflectors that can keep it in sync."""
    dra, create_optional = cluster.dra, partial(Reflector[Any], api, is_optional=True)
    reflectors: list[Reflector[Any]] = [
        create_optional(f"{DRA_API}/deviceclasses", DeviceClass, dra.replace_classes, dra.update_class),
        create_optional(f"{DRA_API}/resourceslices", ResourceSlice, dra.replace_slices, dra.update_slice),
        create_optional(f"{DRA_API}/resourceclaims", ResourceClaim, dra.replace_claims, dra.update_claim),
        Reflector(api, "/api/v1/nodes", NodeObject, cluster.replace_nodes, cluster.update_node),
        Reflector(api, "/api/v1/pods", PodObject, cluster.replace_pods, cluster.update_pod),
    ]
    for reflector in reflectors:
        await reflector.load_objects()
    log.info("The cluster has %d nodes and %d pods.", len(cluster.nodes), len(cluster.pods))
    return reflectors


async def run_executor(
    api: KubernetesClient,
    mapping: ClusterMapping,
    kafka: KafkaSettings,
    pool: str,
    heartbeat_seconds: float,
    stop_event: asyncio.Event,
    prometheus: PrometheusSettings | None = None,
) -> None:
    reflectors = await load_cluster(api, cluster := ClusterCache())
    meter = PodEnergyMeter(cluster, PodGpuSource(prometheus)) if prometheus and prometheus.url else None
    recorder = PodEventRecorder(api)
    executor = KubernetesExecutor(api, cluster, mapping, recorder)

    async def run_session(client: ExecutorClient) -> None:
        await client.seek_offsets(await client.fetch_committed_offsets())
        await client.commit_offsets(client.offsets)
        await client.read_to_end(executor.handle_decision)
        # Offsets, and the work that must be done before they are committed.
        checkpoint: tuple[Offsets, set[Hashable]] | None = None
        async for is_heartbeat in _generate_ticks(reflectors, heartbeat_seconds, stop_event):
            timeout_seconds = 0 if executor.has_due_placements else POLL_INTERVAL_SECONDS
            await client.poll_decisions(executor.handle_decision, timeout_seconds)
            await executor.reconcile_cluster(is_heartbeat)
            if meter:
                meter.add_measurements(executor.outbox)
            await client.send_events(executor.outbox)
            executor.outbox.clear()
            if is_heartbeat or stop_event.is_set():
                checkpoint = checkpoint or (dict(client.offsets), executor.pending_work)
            if checkpoint and checkpoint[1].isdisjoint(executor.pending_work):
                await client.commit_offsets(checkpoint[0])
                checkpoint = None

    group = f"{Topics(kafka).instance_prefix}kubernetes.{pool}.{mapping.cluster}"
    watches = map(Reflector.list_and_watch, reflectors)
    sessions = run_with_reconnect(kafka, pool, run_session, group)
    await run_until_first_completes(
        sessions, recorder.send_events(), *watches, *([meter.poll_forever()] if meter else [])
    )


async def run_observer(
    api: KubernetesClient,
    mapping: ClusterMapping,
    kafka: KafkaSettings,
    pool: str,
    heartbeat_seconds: float,
    stop_event: asyncio.Event,
) -> None:
    reflectors = await load_cluster(api, cluster := ObservedCluster(mapping))
    outbox: list[ExecutorEvent] = []  # retained across reconnects

    async def run_session(client: ExecutorClient) -> None:
        async for is_heartbeat in _generate_ticks(reflectors, heartbeat_seconds, stop_event):
            outbox.extend(cluster.collect_events(time.time(), is_heartbeat))
            await client.send_events(outbox)
            outbox.clear()
            await asyncio.sleep(POLL_INTERVAL_SECONDS)

    watches = map(Reflector.list_and_watch, reflectors)
    await run_until_first_completes(run_with_reconnect(kafka, pool, run_session), *watches)


async def _generate_ticks(
    reflectors: list[Reflector[Any]], heartbeat_seconds: float, stop_event: asyncio.Event
) -> AsyncIterator[bool]:
    """Yield whether to send a heartbeat (once per `heartbeat_seconds`), until `stop_event` is set.

    Waits while any of `reflectors` is out of sync.
    """
    next_heartbeat_time = 0.0
    while not stop_event.is_set():
        if not all(reflector.is_synced for reflector in reflectors):
            await asyncio.sleep(POLL_INTERVAL_SECONDS)
            continue
        if is_heartbeat := time.monotonic() >= next_heartbeat_time:
            next_heartbeat_time = time.monotonic() + heartbeat_seconds
        yield is_heartbeat
