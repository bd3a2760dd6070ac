"""Keeps the scheduler's pending jobs in sync with the cluster's pending pods."""

from collections import Counter, OrderedDict
from collections.abc import Container
from functools import partial

from policies.contract.events import JobCancelled, JobEvent
from streams.executors.kubernetes.actions import PodEventRecorder, annotate_pod
from streams.executors.kubernetes.api import KubernetesClient
from streams.executors.kubernetes.cluster import ClusterCache
from streams.executors.kubernetes.constraints import PodNodeConstraints
from streams.executors.kubernetes.gangs import GangResolver
from streams.executors.kubernetes.jobs import PodJob, build_pod_job
from streams.executors.kubernetes.naming import ClusterMapping
from streams.executors.kubernetes.pause_policy import PausePolicy
from streams.executors.kubernetes.pods import GENERATION_ANNOTATION, SCHEDULING_GATE, Pod, SchedulingUnit
from streams.executors.kubernetes.regions import AMBIGUOUS_REGIONS_REASON, get_allowed_regions, has_region_selectors
from streams.executors.kubernetes.retry_tasks import RetryQueue

MAX_CONSTRAINT_SETS = 900  # each is a label, and a node has at most 1,000
MAX_WITHDRAWN_JOBS = 100_000


class JobSynchronizer:
    def __init__(
        self,
        api: KubernetesClient,
        cluster: ClusterCache,
        mapping: ClusterMapping,
        recorder: PodEventRecorder,
        retry_queue: RetryQueue,
    ) -> None:
        self._api, self._cluster, self._mapping = api, cluster, mapping
        self._recorder, self._retry_queue = recorder, retry_queue
        self._gang_resolver, self.pause_policy = GangResolver(api), PausePolicy(api)
        self.withdrawn_jobs = OrderedDict[str, None]()  # recent jobs that the executor cancelled
        self._has_region_selectors: bool | None = None
        self.desired_jobs: dict[str, PodJob] = {}
        self.constraint_sets: dict[str, frozenset[PodNodeConstraints]] = {}
        self._label_reference_counts = Counter[str]()
        self._job_ids_by_unit: dict[SchedulingUnit, list[str]] = {}
        self._sent_warnings: dict[SchedulingUnit, set[tuple[str, str]]] = {}  # pod uid and message
        self._submitted_jobs: dict[str, PodJob] = {}
        self._dirty_job_ids: set[str] = set()  # jobs whose desired and submitted states may differ

    async def refresh_jobs(self, full_resync: bool) -> None:
        """Rebuild the jobs of changed units, or of all units if `full_resync`.

        A periodic full resync detects changes to PodGroups and to other pods' anti-affinity.
        """
        index = self._cluster.pods_by_unit
        if self._cluster.changed_nodes:
            self._has_region_selectors = None
        for unit in index.pop_changed_keys().union(index if full_resync else ()):
            pod_jobs = await self._build_unit_jobs(unit)
            for job in self._job_ids_by_unit.pop(unit, ()):
                self._remove_job(job)
            for pod_job in pod_jobs:
                self._job_ids_by_unit.setdefault(unit, []).append(pod_job.spec.job)
                self._add_job(pod_job)

    def collect_events(self, now: float, placing_uids: Container[str]) -> list[JobEvent]:
        """Return the submits and cancellations that synchronize the scheduler with the cluster.

        Jobs with a pod in `placing_uids` are skipped in this call, since their gang may be partially bound.
        """
        events: list[JobEvent] = []
        for job in sorted(self._dirty_job_ids):
            desired, submitted = self.desired_jobs.get(job), self._submitted_jobs.get(job)
            if (pod_job := desired or submitted) and any(pod.uid in placing_uids for pod in pod_job.pods):
                continue
            self._dirty_job_ids.remove(job)
            if desired and job in self.withdrawn_jobs:
                self.resubmit_pods(desired)
            elif desired and not submitted and not self._cluster.pods_by_job[job]:
                self._submitted_jobs[job] = desired
                events.append(desired.spec)
            elif submitted and not desired:
                del self._submitted_jobs[job]
                if job not in self.withdrawn_jobs:
                    events.append(self.withdraw_job(now, job))
                self.resubmit_pods(submitted)
        return sorted(events, key=lambda event: event.time)

    def withdraw_job(self, now: float, job: str) -> JobCancelled:
        """Return a `job.cancelled` event for `job`. Its pods that are still pending are resubmitted under a new id."""
        self.withdrawn_jobs[job] = None
        self._dirty_job_ids.add(job)
        if len(self.withdrawn_jobs) > MAX_WITHDRAWN_JOBS:
            self.withdrawn_jobs.popitem(last=False)
        return JobCancelled(time=now, job=job)

    def resubmit_pods(self, pod_job: PodJob, delay_seconds: float = 0) -> None:
        """Increment the generation of the pods in `pod_job` after `delay_seconds`, which gives them a new job id."""
        for previous_pod in pod_job.pods:
            pod = self._cluster.pods.get(previous_pod.uid)
            if pod and pod.is_blocked and pod.generation == previous_pod.generation:
                request = partial(annotate_pod, self._api, pod, GENERATION_ANNOTATION, str(pod.generation + 1))
                self._retry_queue.add_task(pod, "Renewal", request, delay_seconds)

    def mark_placed(self, job: str) -> None:
        """Stop tracking `job` as submitted, so that it is not cancelled when its pods cease to be pending."""
        self._submitted_jobs.pop(job, None)

    async def _build_unit_jobs(self, unit: SchedulingUnit) -> list[PodJob]:
        members, pod_jobs = self._cluster.pods_by_unit[unit], []
        errors: list[tuple[Pod, str]] = []
        warnings: list[tuple[Pod, str, str]] = []  # each with its event's reason and message
        try:
            batches = await self._gang_resolver.build_batches(unit, members)
        except ValueError as error:
            batches, errors = [], [(pod, str(error)) for pod in members if pod.is_schedulable]
        for pods in batches:
            try:
                pod_job = self._build_job(pods, may_pause=True)
                if pod_job.spec.pausable and (cause := await self.pause_policy.get_unpausable_reason(pods)):
                    pod_job = self._build_job(pods, may_pause=False)
                    warnings += [(pod, "NotPausable", f"Lowtide will not pause this pod: {cause}") for pod in pods]
                pod_jobs.append(pod_job)
            except ValueError as error:
                errors += [(pod, str(error)) for pod in pods]
        sent_warnings = self._sent_warnings.pop(unit, set())
        warnings += [(pod, "FailedScheduling", f"Lowtide cannot schedule this pod: {text}") for pod, text in errors]
        for pod, reason, message in warnings:
            self._sent_warnings.setdefault(unit, set()).add((pod.uid, message))
            if (pod.uid, message) not in sent_warnings:
                self._recorder.record_event(pod, reason, message, warning=True)
        return pod_jobs

    def _build_job(self, pods: list[Pod], may_pause: bool) -> PodJob:
        hint = f"Use the default scheduler, with the scheduling gate `{SCHEDULING_GATE}`."
        for pod in pods:
            if pod.uses_lowtide_scheduler and not self._mapping.binds_pods:
                raise ValueError(f"the executor only removes gates in this cluster. {hint}")
            if pod.uses_lowtide_scheduler and (reason := self._cluster.get_unbindable_reason(pod)):
                raise ValueError(f"{reason}, which Lowtide does not support. {hint}")
            if not pod.uses_lowtide_scheduler and get_allowed_regions(pod) and not self._can_select_regions():
                raise ValueError(AMBIGUOUS_REGIONS_REASON)
        pod_job = build_pod_job(pods, self._mapping, self._cluster.dra.class_by_resource.keys(), may_pause=may_pause)
        if pod_job.label not in self.constraint_sets and len(self.constraint_sets) >= MAX_CONSTRAINT_SETS:
            raise ValueError(f"{MAX_CONSTRAINT_SETS} distinct sets of node constraints are already pending")
        return pod_job

    def _can_select_regions(self) -> bool:
        if self._has_region_selectors is None:
            self._has_region_selectors = has_region_selectors(self._cluster.nodes.values(), self._mapping)
        return self._has_region_selectors

    def _add_job(self, pod_job: PodJob) -> None:
        self.desired_jobs[pod_job.spec.job] = pod_job
        self._dirty_job_ids.add(pod_job.spec.job)
        self.constraint_sets[pod_job.label] = pod_job.constraints
        self._label_reference_counts[pod_job.label] += 1

    def _remove_job(self, job: str) -> None:
        self._dirty_job_ids.add(job)
        self._label_reference_counts[self.desired_jobs.pop(job).label] -= 1

    def prune_constraint_sets(self) -> None:
        """Delete unreferenced constraint sets. This is periodic, since re-adding a label resends every node."""
        self._label_reference_counts = +self._label_reference_counts
        self.constraint_sets = {label: self.constraint_sets[label] for label in self._label_reference_counts}
