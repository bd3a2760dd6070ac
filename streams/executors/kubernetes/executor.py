"""The Kubernetes executor's reconciliation pass: it submits pods as jobs, executes decisions and reports status.

All persistent state is in the cluster and every step is idempotent. After a restart, decisions are replayed from the
last committed offsets, before which no work was pending.
"""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Hashable
from functools import partial
from itertools import islice

from policies.contract.decisions import Defer, End, JobDecision, Place, Reject, Stop
from policies.contract.events import JobFailed, JobStopped, NodeDown, RunningAttempt
from streams.executors.executor_client import ExecutorEvent
from streams.executors.kubernetes import actions
from streams.executors.kubernetes.api import KubernetesApiError, KubernetesClient
from streams.executors.kubernetes.binding import BindOperation, PodBinder, StalePlacementError, get_placed_pod_uids
from streams.executors.kubernetes.cluster import ClusterCache
from streams.executors.kubernetes.job_sync import JobSynchronizer
from streams.executors.kubernetes.jobs import PodJob
from streams.executors.kubernetes.naming import ClusterMapping
from streams.executors.kubernetes.nodes import NodeReporter
from streams.executors.kubernetes.pod_status import AttemptEnd, PodStatusReporter
from streams.executors.kubernetes.pods import ASSIGNMENT_ANNOTATION, GRACE_ANNOTATION, Pod
from streams.executors.kubernetes.retry_tasks import MAX_BATCH_SIZE, RetryQueue, RetryTimer
from streams.executors.pending_commands import PendingCommands
from streams.runtime.retry import compute_backoff_seconds

log = logging.getLogger(__name__)

MAX_VALIDATION_FAILURES = 4  # about 2 s, for the watch to deliver recent changes
MAX_REQUEST_FAILURES = 9  # about 1 min
RESUBMIT_DELAYS_SECONDS = (30, 32 * 60)  # initial and maximum
PAUSE_CAUSES = ("paused", "migrated")


class KubernetesExecutor:
    def __init__(
        self, api: KubernetesClient, cluster: ClusterCache, mapping: ClusterMapping, recorder: actions.PodEventRecorder
    ) -> None:
        self._api, self._cluster, self._mapping, self._recorder = api, cluster, mapping, recorder
        self._commands = PendingCommands(self._targets_cluster)
        self._node_reporter = NodeReporter(cluster, mapping)
        self._status_reporter = PodStatusReporter(cluster, mapping)
        self._retry_queue = RetryQueue(cluster, recorder)
        self._synchronizer = JobSynchronizer(api, cluster, mapping, recorder, self._retry_queue)
        self._retry_timers: dict[str, RetryTimer] = defaultdict(RetryTimer)
        self._status_decisions: list[JobDecision] = []
        self.outbox: list[ExecutorEvent] = []  # the caller clears it after Kafka has acknowledged the events

    def handle_decision(self, decision: JobDecision) -> None:
        self._commands.apply_decision(decision)
        if self._mapping.owns_job(decision.job) and not isinstance(decision, Place | Stop):
            self._status_decisions.append(decision)

    @property
    def pending_work(self) -> set[Hashable]:
        """The keys of the placements, stops and retry tasks that a restart would have to repeat."""
        return {*self._commands.placements, *self._commands.stops, *self._retry_queue.tasks}

    @property
    def has_due_placements(self) -> bool:
        """Whether a pending placement is scheduled for execution in the next pass."""
        return any(self._retry_timers[job].is_due for job in self._commands.placements)

    async def reconcile_cluster(self, is_heartbeat: bool) -> None:
        await self._synchronizer.refresh_jobs(full_resync=is_heartbeat)
        now = time.time()
        self.outbox += self._status_reporter.collect_events(now)
        for stop in list(self._commands.stops.values()):
            await self._execute_stop(now, stop)
        for decision in self._status_decisions:
            self._handle_status_decision(now, decision)
        self._status_decisions.clear()
        await self._execute_placements(now)
        await self._retry_queue.run_due_tasks()
        await self._synchronizer.refresh_jobs(full_resync=False)
        now = time.time()
        self.outbox += self._status_reporter.collect_events(now)  # must precede a heartbeat that omits the pod
        if is_heartbeat:
            self._synchronizer.prune_constraint_sets()
        unbound_attempts = self._get_unbound_attempts() if is_heartbeat else None
        self.outbox += self._node_reporter.collect_events(now, self._synchronizer.constraint_sets, unbound_attempts)
        placing_uids = {uid for place in self._commands.placements.values() for uid in get_placed_pod_uids(place)}
        self.outbox += self._synchronizer.collect_events(now, placing_uids)

    def _targets_cluster(self, decision: Place | Stop) -> bool:
        return self._mapping.owns_job(decision.job) or any(self._has_node(slot.node) for slot in decision.slots)

    def _has_node(self, pool_node_name: str) -> bool:
        return self._mapping.to_cluster_node_name(pool_node_name) in self._cluster.nodes

    def _get_unbound_attempts(self) -> dict[str, list[RunningAttempt]]:
        attempts_by_node = defaultdict(list)
        for place in self._commands.placements.values():
            bound_replicas = {pod.assignment.replica for pod in self._cluster.pods_by_job[place.job] if pod.assignment}
            for replica, slot in enumerate(place.slots):
                if replica not in bound_replicas:
                    attempts_by_node[slot.node].append(
                        RunningAttempt(job=place.job, attempt=place.attempt, replica=replica)
                    )
        return attempts_by_node

    async def _execute_placements(self, now: float) -> None:
        placements = self._commands.placements
        binder, validated = PodBinder(self._api, self._cluster, self._mapping), []
        for job in self._retry_timers.keys() - placements.keys():
            del self._retry_timers[job]
        due_placements = (place for place in placements.values() if self._retry_timers[place.job].is_due)
        for place in list(islice(due_placements, MAX_BATCH_SIZE)):
            if self._accept_placement(now, place):
                try:
                    validated.append((place, binder.validate_placement(place)))
                except StalePlacementError as error:
                    self._retry_placement(now, place, str(error), MAX_VALIDATION_FAILURES)
            else:
                del placements[place.job]
        await asyncio.gather(*(self._execute_placement(now, binder, *entry) for entry in validated))

    def _accept_placement(self, now: float, place: Place) -> bool:
        """Return whether `place` is executable. Otherwise, enqueue an event that fails or cancels its job."""
        if not self._mapping.owns_job(place.job):
            reason = "it was placed on a Kubernetes node, where only pods run"
            failure = JobFailed(time=now, job=place.job, attempt=place.attempt, reason=reason, node_fault=False)
            self.outbox.append(failure)
            return False
        assigned_pods = self._cluster.pods_by_job[place.job]
        if any(pod.assignment and pod.assignment.attempt != place.attempt for pod in assigned_pods):
            self._clear_assignments(assigned_pods)  # a pod cannot move
        elif assigned_pods or place.job in self._synchronizer.desired_jobs:
            return True
        self.outbox.append(self._synchronizer.withdraw_job(now, place.job))
        return False

    async def _execute_placement(
        self, now: float, binder: PodBinder, place: Place, operations: list[BindOperation]
    ) -> None:
        try:
            await binder.execute_operations(operations)
        except KubernetesApiError as error:  # if the request succeeded anyway, the watch delivers the assignment
            self._retry_placement(now, place, str(error), MAX_REQUEST_FAILURES, error.retry_after_seconds)
            return
        del self._commands.placements[place.job]
        self._synchronizer.mark_placed(place.job)
        for pod, assignment, _ in operations:
            action = f"Bound to {assignment.node}" if assignment.is_bound else f"Released for region {place.region}"
            reason = "Scheduled" if assignment.is_bound else "Released"
            self._recorder.record_event(pod, reason, f"{action} as job {place.job}. {place.reason}")

    def _retry_placement(
        self, now: float, place: Place, reason: str, max_failures: int, retry_after_seconds: float = 0
    ) -> None:
        timer = self._retry_timers[place.job]
        timer.record_failure(retry_after_seconds)
        if timer.failure_count < max_failures:
            return
        del self._commands.placements[place.job]
        log.warning("Job %s is resubmitted: %s", place.job, reason)
        deleted_nodes = {slot.node for slot in place.slots if not self._has_node(slot.node)}
        for node in filter(self._mapping.to_cluster_node_name, deleted_nodes):
            self.outbox.append(NodeDown(time=now, node=node))
        self.outbox.append(self._synchronizer.withdraw_job(now, place.job))
        if pod_job := self._synchronizer.desired_jobs.get(place.job):
            self._record_pod_events(pod_job, "FailedScheduling", f"Lowtide will retry: {reason}", warning=True)

    async def _execute_stop(self, now: float, stop: Stop) -> None:
        """Evict the pods in `stop`. Runs in each pass, and queues `job.stopped` once all of them have terminated."""
        # An unpausable pod gets a pause only if it was submitted before an upgrade.
        unpausable_reason = stop.cause in PAUSE_CAUSES and await self._synchronizer.pause_policy.get_unpausable_reason(
            pod for pod in self._cluster.pods_by_job[stop.job] if not pod.is_deleting
        )
        self.outbox += self._status_reporter.collect_events(now)
        job_pods = self._cluster.pods_by_job[stop.job]
        pods = [pod for pod in job_pods if pod.assignment and pod.assignment.attempt == stop.attempt]
        active_pods = [pod for pod in pods if not pod.is_terminal]
        end = AttemptEnd() if active_pods else self._status_reporter.get_attempt_end(stop.job, stop.attempt)
        if self._is_healthy_but_lost(stop, pods) or unpausable_reason:
            self._clear_assignments(active_pods)
            active_pods = []
        self._clear_assignments([pod for pod in active_pods if pod.assignment and not pod.assignment.is_bound])
        if pods_to_evict := [pod for pod in active_pods if pod.assignment]:
            for pod in pods_to_evict:
                if not pod.is_deleting and self._status_reporter.mark_evicted(pod):
                    self._evict_pod(pod, stop)
            return
        del self._commands.stops[stop.job, stop.attempt]
        if not self._mapping.owns_job(stop.job):
            local_replicas = [replica for replica, slot in enumerate(stop.slots) if self._has_node(slot.node)]
            self.outbox += [
                JobStopped(time=now, job=stop.job, attempt=stop.attempt, replica=replica) for replica in local_replicas
            ]
            return
        if stop.cause in ("preempted", *PAUSE_CAUSES):  # the replacement pod becomes a new job
            self.outbox.append(self._synchronizer.withdraw_job(now, stop.job))
        if stop.cause != "cancelled" and (pod_job := self._synchronizer.desired_jobs.get(stop.job)):
            self._synchronizer.resubmit_pods(pod_job)
        self.outbox.append(
            JobStopped(time=end.time or now, job=stop.job, attempt=stop.attempt, exit_code=end.exit_code)
        )

    def _evict_pod(self, pod: Pod, stop: Stop) -> None:
        outcome = "has reached its time limit" if stop.cause == "time_limit" else f"is {stop.cause}"
        self._recorder.record_event(pod, "Evicting", f"Job {stop.job} {outcome}. {stop.reason}")
        grace_seconds = stop.grace if GRACE_ANNOTATION in pod.metadata.annotations else None
        self._retry_queue.add_task(pod, "Eviction", partial(actions.evict_pod, self._api, pod, grace_seconds))

    def _is_healthy_but_lost(self, stop: Stop, pods: list[Pod]) -> bool:
        """Return whether `stop` declares `pods` lost although all of them and their nodes exist, as after an outage."""
        return stop.cause == "lost" and all(
            pod.assignment and pod.assignment.replicas == len(pods) and pod.assignment.node in self._cluster.nodes
            for pod in pods
        )

    def _handle_status_decision(self, now: float, decision: JobDecision) -> None:
        pod_job = self._synchronizer.desired_jobs.get(decision.job)
        assigned_pods = self._cluster.pods_by_job[decision.job]
        match decision:
            case Defer() if pod_job:
                self._record_pod_events(pod_job, "Deferred", f"Job {decision.job} is deferred. {decision.reason}")
            case Defer() if not assigned_pods and decision.job not in self._commands.placements:
                self.outbox.append(self._synchronizer.withdraw_job(now, decision.job))  # its pods were deleted
            case Reject() if pod_job:
                self._record_pod_events(pod_job, "Rejected", decision.reason, warning=True)
                if decision.code != "gave_up":  # the queue may be created or have capacity later
                    rejection_count = pod_job.pods[0].generation + 1
                    delay_seconds = compute_backoff_seconds(rejection_count, *RESUBMIT_DELAYS_SECONDS, jitter_ratio=0)
                    self._synchronizer.resubmit_pods(pod_job, delay_seconds)
            case End(outcome="cancelled") if pod_job:
                if decision.job not in self._synchronizer.withdrawn_jobs:
                    message = f"Job {decision.job} was cancelled: delete the pod."
                    self._record_pod_events(pod_job, "Cancelled", message, warning=True)
            case End() if pod_job:
                self._synchronizer.resubmit_pods(pod_job)
            case End() if not any(job == decision.job for job, _ in self._commands.stops):
                self._clear_assignments([pod for pod in assigned_pods if not pod.is_terminal])

    def _clear_assignments(self, pods: list[Pod]) -> None:
        """Remove the assignments of `pods`, which keep running as unmanaged pods."""
        for pod in pods:
            self._cluster.set_assignment(pod, None)
            request = partial(actions.annotate_pod, self._api, pod, ASSIGNMENT_ANNOTATION, "")
            self._retry_queue.add_task(pod, "Unbooking", request)

    def _record_pod_events(self, pod_job: PodJob, reason: str, message: str, *, warning: bool = False) -> None:
        for pod in pod_job.pods:
            self._recorder.record_event(pod, reason, message, warning=warning)
