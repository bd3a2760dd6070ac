"""Reports kube-scheduler's placements of annotated pods to a shadow worker. Reads no decisions and modifies no pods."""

import logging

from msgspec import structs

from streams.executors.executor_client import ExecutorEvent
from streams.executors.kubernetes.cluster import ClusterCache
from streams.executors.kubernetes.constraints import PodNodeConstraints
from streams.executors.kubernetes.job_sync import MAX_CONSTRAINT_SETS
from streams.executors.kubernetes.jobs import JOB_FIELDS, build_pod_job
from streams.executors.kubernetes.naming import ClusterMapping
from streams.executors.kubernetes.nodes import NodeReporter
from streams.executors.kubernetes.objects import PodObject
from streams.executors.kubernetes.pod_status import PodStatusReporter
from streams.executors.kubernetes.pods import ASSIGNMENT_ANNOTATION, KEY_PREFIX, SCHEDULING_GATE, Pod, PodAssignment
from streams.runtime.text import escape_control_characters

log = logging.getLogger(__name__)

JOB_ANNOTATIONS = frozenset(KEY_PREFIX + name for name in JOB_FIELDS)


class ObservedCluster(ClusterCache):
    """Gives each observed pod an in-memory assignment to the node that kube-scheduler selected."""

    def __init__(self, mapping: ClusterMapping) -> None:
        super().__init__()
        self._mapping = mapping
        self._node_reporter = NodeReporter(self, mapping, reports_allocations=False)
        self._status_reporter = PodStatusReporter(self)
        self._constraint_sets: dict[str, frozenset[PodNodeConstraints]] = {}
        self._submits: list[ExecutorEvent] = []

    def update_pod(self, pod: PodObject, deleted: bool) -> None:
        is_new = pod.metadata.uid not in self.pods
        super().update_pod(pod, deleted)
        cached_pod = self.pods.get(pod.metadata.uid)
        if cached_pod is None or ASSIGNMENT_ANNOTATION in cached_pod.metadata.annotations:
            return
        if cached_pod.assignment and cached_pod.assignment.node != cached_pod.node:
            self.set_assignment(cached_pod, structs.replace(cached_pod.assignment, node=cached_pod.node))
        elif is_new and JOB_ANNOTATIONS & cached_pod.metadata.annotations.keys() and not _is_managed(cached_pod):
            self._observe_pod(cached_pod)

    def collect_events(self, now: float, is_heartbeat: bool) -> list[ExecutorEvent]:
        self.pods_by_unit.pop_changed_keys()
        submits, self._submits = self._submits, []
        node_events = self._node_reporter.collect_events(now, self._constraint_sets, {} if is_heartbeat else None)
        # A shadow does not correct event times, so cap them at `now` in case the kubelet's clock is ahead.
        reported_events = self._status_reporter.collect_events(now)
        status_events = (structs.replace(event, time=min(event.time, now)) for event in reported_events)
        return [*node_events, *submits, *status_events]

    def _observe_pod(self, pod: Pod) -> None:
        """Submit a job for `pod`.

        A bound pod counts as `reserved` instead, but its end is reported, in case of a restart.
        """
        job = f"{self._mapping.cluster}.{pod.metadata.namespace}.{pod.metadata.name}.{pod.uid[:8]}"
        if not pod.node:
            try:
                pod_job = build_pod_job([pod], self._mapping)
            except ValueError as error:
                name = f"{pod.metadata.namespace}/{pod.metadata.name}"
                return log.warning("Pod %s is skipped: %s.", name, escape_control_characters(error))
            # The shadow may defer a job until after its pod is deleted, so labels are evicted only in LRU order.
            self._constraint_sets[pod_job.label] = self._constraint_sets.pop(pod_job.label, pod_job.constraints)
            if len(self._constraint_sets) > MAX_CONSTRAINT_SETS:
                del self._constraint_sets[next(iter(self._constraint_sets))]
            self._submits.append(structs.replace(pod_job.spec, job=job, payload=None))
        requests = {} if pod.node else dict(pod.requests)
        return self.set_assignment(pod, PodAssignment(pod.uid, job, 1, 0, 1, pod.node, requests, False))


def _is_managed(pod: Pod) -> bool:
    return pod.uses_lowtide_scheduler or SCHEDULING_GATE in pod.gates
