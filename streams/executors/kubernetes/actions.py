"""All writes to a cluster. Each request includes the pod's uid, so it cannot affect a new pod of the same name."""

import asyncio
import logging
import math
import time
from collections.abc import Mapping
from typing import Any

import msgspec

from policies.contract.values import format_time
from streams.executors.kubernetes.api import KubernetesApiError, KubernetesClient
from streams.executors.kubernetes.constraints import compute_digest
from streams.executors.kubernetes.pods import ASSIGNMENT_ANNOTATION, SCHEDULER_NAME, SCHEDULING_GATE, Pod, PodAssignment

log = logging.getLogger(__name__)

EVENTS_PER_SECOND = 50
MAX_QUEUED_EVENTS = 10_000


async def bind_pod(api: KubernetesClient, pod: Pod, node: str, assignment: PodAssignment | None) -> None:
    """Bind `pod` to `node` and store `assignment` on it. The caller must validate capacity and constraints."""
    if SCHEDULING_GATE in pod.gates:
        await remove_gate(api, pod, {}, None)
    metadata = {"name": pod.metadata.name, "uid": pod.uid, "annotations": _build_annotations(assignment)}
    target = {"apiVersion": "v1", "kind": "Node", "name": node}
    body = {"apiVersion": "v1", "kind": "Binding", "metadata": metadata, "target": target}
    await api.send_request("POST", f"{pod.path}/binding", body)


async def remove_gate(
    api: KubernetesClient, pod: Pod, selector: Mapping[str, str], assignment: PodAssignment | None
) -> None:
    spec: dict[str, Any] = {"schedulingGates": [{"name": SCHEDULING_GATE, "$patch": "delete"}]}
    if selector:
        spec["nodeSelector"] = dict(selector)
    metadata = {"uid": pod.uid, "annotations": _build_annotations(assignment)}
    await api.send_request("PATCH", pod.path, {"metadata": metadata, "spec": spec})


async def annotate_pod(api: KubernetesClient, pod: Pod, key: str, value: str) -> None:
    await api.send_request("PATCH", pod.path, {"metadata": {"uid": pod.uid, "annotations": {key: value}}})


async def evict_pod(api: KubernetesClient, pod: Pod, grace_seconds: float | None) -> None:
    """Evict `pod`, with its own grace period if `grace_seconds` is None. A PodDisruptionBudget can cause status 429."""
    body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod.metadata.name}}
    options: dict[str, Any] = {"preconditions": {"uid": pod.uid}}
    if grace_seconds is not None:  # 0 would delete the pod's object before its containers have exited
        options["gracePeriodSeconds"] = max(math.ceil(grace_seconds), 1)
    await api.send_request("POST", f"{pod.path}/eviction", body | {"deleteOptions": options})


def _build_annotations(assignment: PodAssignment | None) -> dict[str, str]:
    return {ASSIGNMENT_ANNOTATION: msgspec.json.encode(assignment).decode()} if assignment else {}


class PodEventRecorder:
    """Queues Kubernetes Events for pods and sends them in the background, so that they never block a decision."""

    def __init__(self, api: KubernetesClient) -> None:
        self._api = api
        self._queue = asyncio.Queue[tuple[Pod, str, str, bool]](MAX_QUEUED_EVENTS)

    def record_event(self, pod: Pod, reason: str, message: str, *, warning: bool = False) -> None:
        if not self._queue.full():
            self._queue.put_nowait((pod, reason, message[:1000], warning))

    async def send_events(self) -> None:
        while True:
            pod, reason, message, warning = await self._queue.get()
            metadata, now = pod.metadata, format_time(int(time.time()))
            reference = {"namespace": metadata.namespace, "name": metadata.name, "uid": pod.uid}
            body = {
                # The name is a hash of the pod, reason and message, so the server rejects duplicates.
                "metadata": {
                    "name": f"{metadata.name[:230].rstrip('.-')}.{compute_digest([pod.uid, reason, message])}"
                },
                "involvedObject": {"apiVersion": "v1", "kind": "Pod"} | reference,
                "type": "Warning" if warning else "Normal",
                "reason": reason,
                "message": message,
                "source": {"component": SCHEDULER_NAME},
                "count": 1,
                "firstTimestamp": now,
                "lastTimestamp": now,
            }
            try:
                await self._api.send_request("POST", f"/api/v1/namespaces/{metadata.namespace}/events", body)
            except KubernetesApiError as error:
                if error.status != 409:
                    log.warning("No event was recorded for pod %s/%s. %s", metadata.namespace, metadata.name, error)
                    await asyncio.sleep(error.retry_after_seconds or 1)
            await asyncio.sleep(1 / EVENTS_PER_SECOND)
