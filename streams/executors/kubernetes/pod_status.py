"""Converts the status of placed pods to `job.*` events with the kubelet's timestamps."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any, NamedTuple

from policies.contract.events import FailureCause, JobCancelled, JobEvent, JobFailed, JobFinished, JobStarted
from policies.contract.values import DAY
from streams.executors.kubernetes.cluster import ClusterCache
from streams.executors.kubernetes.naming import ClusterMapping
from streams.executors.kubernetes.pods import Pod

MAX_ATTEMPT_ENDS = 100_000
# A pool deletes a job 7 days after its end. A later event with a `node` would make it count the job again.
MAX_RESTORABLE_AGE_SECONDS = 6 * DAY
# By a failed pod's `status.reason`, which is empty if a container failed. Other reasons can have either cause.
NODE_FAULT_BY_REASON = {
    "": False,
    "DeadlineExceeded": False,
    "NodeLost": True,
    "NodeShutdown": True,
    "UnexpectedAdmissionError": True,
}


class AttemptEnd(NamedTuple):
    time: float = 0  # the latest among the attempt's pods
    exit_code: int | None = None  # the first that is not 0, if there is one


class PodStatusReporter:
    def __init__(self, cluster: ClusterCache, mapping: ClusterMapping | None = None) -> None:
        """If `mapping` is set, events include their node, so that a pool restored from a backup accepts them."""
        self._cluster, self._mapping = cluster, mapping
        self._started: set[str] = set()
        self._ended: set[str] = set()
        self._evicted: set[str] = set()
        self._attempt_ends = OrderedDict[tuple[str, int], AttemptEnd]()  # by job and attempt

    def mark_evicted(self, pod: Pod) -> bool:
        """Record that the executor is evicting `pod`, and return False if that was already recorded."""
        is_new = pod.uid not in self._evicted
        self._evicted.add(pod.uid)
        return is_new

    def get_attempt_end(self, job: str, attempt: int) -> AttemptEnd:
        """Return the end of the terminated and deleted pods of `attempt` of `job`. Its time is 0 if there are none."""
        return self._attempt_ends.get((job, attempt), AttemptEnd())

    def collect_events(self, now: float) -> list[JobEvent]:
        changes, self._cluster.status_changes = self._cluster.status_changes, []
        self._cluster.pods_by_job.pop_changed_keys()
        return [event for pod, is_deleted in changes for event in self._build_pod_events(now, pod, is_deleted)]

    def _build_pod_events(self, now: float, pod: Pod, is_deleted: bool) -> Iterator[JobEvent]:
        if (assignment := pod.assignment) is not None and pod.uid not in self._ended:
            start_time, end_time = pod.start_time, pod.end_time or now
            fields: dict[str, Any] = {
                "job": assignment.job,
                "attempt": assignment.attempt,
                "replica": assignment.replica,
            }
            if self._mapping and now - end_time < MAX_RESTORABLE_AGE_SECONDS:
                fields["node"] = self._mapping.to_pool_node_name(assignment.node)
            # A pod can start and end between two updates, or while the executor is down.
            if pod.uid not in self._started and (start_time or pod.status.phase == "Running"):
                self._started.add(pod.uid)
                yield JobStarted(time=start_time or now, **fields)
            if pod.is_terminal or is_deleted:
                self._ended.add(pod.uid)
                self._record_end(assignment.job, assignment.attempt, end_time, pod.exit_code)
                # The kubelet also sets Succeeded or Failed on a pod that terminates because it is being deleted.
                if not pod.is_terminal or pod.is_deleting:
                    if pod.uid not in self._evicted:
                        yield JobCancelled(time=now, job=assignment.job)
                elif pod.status.phase == "Succeeded":
                    yield JobFinished(time=end_time, exit_code=0, **fields)
                else:
                    reason = f"the pod failed: {pod.status.reason[:200] or 'see `kubectl describe pod`'}"
                    fields |= {"node_fault": NODE_FAULT_BY_REASON.get(pod.status.reason), "exit_code": pod.exit_code}
                    yield JobFailed(time=end_time, reason=reason, cause=_get_failure_cause(pod), **fields)
        if is_deleted:
            for uids in (self._started, self._ended, self._evicted):
                uids.discard(pod.uid)

    def _record_end(self, job: str, attempt: int, end_time: float, exit_code: int | None) -> None:
        previous = self.get_attempt_end(job, attempt)
        self._attempt_ends[job, attempt] = AttemptEnd(max(end_time, previous.time), previous.exit_code or exit_code)
        if len(self._attempt_ends) > MAX_ATTEMPT_ENDS:
            self._attempt_ends.popitem(last=False)


def _get_failure_cause(pod: Pod) -> FailureCause | None:
    if pod.status.reason == "DeadlineExceeded":  # the pod's `activeDeadlineSeconds`
        return "time_limit"
    return "out_of_memory" if (run := pod.failed_run) and run.reason == "OOMKilled" else None
