"""Read-only queries of single jobs and nodes, and of queues. No result contains a payload."""

import math
import shlex
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, cast

import msgspec
import numpy as np
from msgspec.structs import asdict, replace

from policies.accounting.actions import PlacementDenial
from policies.contract.events import JobSubmitted
from policies.contract.values import format_time
from policies.placement import kernels
from policies.placement.resource_request import ResourceRequest
from policies.planner.interface import Hold, Release
from policies.queries.archive_segments import SegmentStore, load_job
from policies.queries.carbon_queries import summarize_account
from policies.queries.job_search import get_listed_state
from policies.queries.read_models.common import OMITTED, ResourceAmounts
from policies.queries.read_models.jobs import (
    ArraySummary,
    EvaluatedStartOption,
    Explanation,
    JobDetail,
    JobPlanSummary,
    JobSummary,
    JobTimelineEntry,
    NodeFilterCounts,
    PlannedInterval,
    Preview,
    QueuePage,
    QueueSummary,
    RuntimeEstimate,
)
from policies.queries.read_models.nodes import (
    AssignedReplica,
    MaintenanceInterval,
    NodeDetail,
    NodeLoadSummary,
    NodeStatus,
)
from policies.queueing.pending_jobs import EquivalenceClass, PendingEntry
from policies.queueing.queues import FairShareQueue, compute_gini
from policies.scheduler.cycle import Scheduler
from policies.state.accounting_records import StartOption
from policies.state.array_tasks import find_unexpanded_task
from policies.state.batch_records import ArrayProgress
from policies.state.lateness import get_lateness, list_job_warnings
from policies.state.records import Job, Node, PlannedRun, TimelineEntry

REMEDY_BY_WAIT_CODE = {
    "backoff": "It is retried automatically when the back-off ends.",
    "budget": "The next month, or a higher budget for its queue.",
    "capacity": "Running jobs ending, more nodes, a higher priority, or a smaller or shorter request.",
    "carbon": "A nearer deadline or max_delay (job.updated), or `lowtide update --now{pool} {job}`.",
    "dependency": "The jobs in its `after`, `after_any` and `after_failure` fields ending.",
    "headroom": "Lower load on a node, or submitting it as silver.",
    "paused": "An operator resuming it, with `lowtide switch placing on{pool}`.",
    "power_limit": "Other jobs in the region ending, or a higher power limit.",
    "preemption": "The executors confirming the stops with job.stopped.",
    "price": "A nearer deadline or max_delay (job.updated), or `lowtide update --now{pool} {job}`.",
    "queue": "Restoring its queue in the settings, or cancelling it and submitting it to another queue.",
    "start_after": "Its `start_after` time arriving.",
    "quota": "Other jobs of its queue ending, or a higher limit.",
}


def find_job_record(scheduler: Scheduler, store: SegmentStore, job_id: str) -> Job | None:
    """Return the full record of `job_id`, or None. A task that is not expanded yet gets a temporary record."""
    if job := load_job(scheduler.state, store, job_id):
        return job
    if (unexpanded := find_unexpanded_task(scheduler.state.jobs, job_id)) is None:
        return None
    array, task = unexpanded[0], scheduler.admission.build_task(*unexpanded)
    task.submit_time, task.code = array.submit_time, array.code
    task.timeline = [TimelineEntry(array.submit_time, "deferred", f"It waits for its turn in the array {array.id}.")]
    return task


def build_job_summary(job: Job, now: float) -> JobSummary:
    spec, lateness = job.spec, get_lateness(job, now)
    start_time = job.array.first_start_time if job.array else job.attempt_start_time if job.attempt else None
    return JobSummary(
        job=spec.job,
        pool=spec.pool,
        state=get_listed_state(job),
        name=spec.name,
        user=spec.user,
        queue=spec.queue,
        tier=spec.tier,
        cpu=spec.cpu,
        memory=spec.memory,
        gpu=spec.gpu,
        replicas=spec.replicas,
        priority=job.priority,
        submitted=format_time(job.submit_time),
        deadline=_format_optional_time(job.deadline),
        attempt=job.attempt,
        region=job.region if job.attempt else None,
        started=_format_optional_time(start_time),
        ended=_format_optional_time(job.end_time),
        code=job.code or None,
        until=_format_optional_time(job.expected_start_time),
        reason=job.timeline[-1].reason if job.timeline else "",
        late_seconds=round(lateness.seconds, 3) if lateness else None,
        missed_limit=lateness.limit if lateness else None,
        exit_code=job.exit_code,
        cause=job.failure_cause,
        array=_build_array_summary(job.array) if job.array else None,
        array_index=job.array_index,
        schedule=job.schedule,
        gpu_power_limit=job.gpu_power_limit,
    )


def _build_array_summary(array: ArrayProgress) -> ArraySummary:
    ended_counts = array.finished_count, array.failed_count, array.cancelled_count
    return ArraySummary(array.task_count, array.waiting_count, array.running_count, *ended_counts)


def build_job_detail(scheduler: Scheduler, now: float, job: Job) -> JobDetail:
    request = msgspec.to_builtins(replace(job.spec, payload=None))
    request |= {field: format_time(request[field]) for field in ("time", "deadline", "start_after") if field in request}
    expected_runtime, runtime_bound = map(_get_finite_or_none, (job.expected_runtime, job.runtime_bound))
    detail = JobDetail(
        **asdict(build_job_summary(job, now)),
        request=request,
        slots=list(job.slots),
        failures=job.failure_count,
        runtime=RuntimeEstimate(expected_runtime, runtime_bound, job.progress_seconds),
        timeline=[JobTimelineEntry(format_time(entry.time), entry.kind, entry.reason) for entry in job.timeline],
        unsuccessful_indexes=job.array.list_unsuccessful_indexes() if job.array else None,
        gpu_utilization=scheduler.accounting.draws.get_gpu_utilization(job) if job.attempt else None,
    )
    if pending_entry := scheduler.pending_queue.entries.get(job.id):
        wait = scheduler.wait_reasons.explain_wait(pending_entry)
        if wait.code != job.code:  # otherwise keep the latest `defer`, so that all queries report the same start time
            detail.code, detail.until, detail.reason = wait.code, _format_optional_time(wait.until), wait.reason
    return detail


def explain_job(scheduler: Scheduler, now: float, job: Job) -> Explanation:
    """Return the detail of `job` with its plan and the number of nodes that each placement filter removes."""
    detail, is_waiting = build_job_detail(scheduler, now, job), job.state == "waiting"
    usage, explanation = scheduler.accounting.ledger.get_job_usage(now, job), scheduler.planner.explain_job(now, job)
    plan = JobPlanSummary(
        options=_describe_options(job.account.options if job.account else ()),
        pieces=_describe_runs(job.plan),
        counterfactual=explanation.counterfactual if explanation else OMITTED,
        used=summarize_account(usage) if usage else None,
        currency=scheduler.accounting.store.currency,
    )
    entry = scheduler.pending_queue.entries.get(job.id)
    if entry is None and is_waiting:
        entry = _build_trial_entry(scheduler, job, None)
    request = entry.equivalence_class.request if entry else scheduler.requests.get_request(job)
    nodes = _count_filtered_nodes(scheduler, request, entry)
    if is_waiting and detail.code and detail.code not in ("carbon", "price") and nodes.left:
        # These nodes have capacity for one replica, so attribute them to the cause of the wait.
        is_gang = job.spec.replicas > 1 and not job.plan and job.id not in scheduler.dispatcher.denials
        rule = ("gang" if is_gang else "reservation") if detail.code == "capacity" else detail.code
        nodes.removed[rule], nodes.left = nodes.removed.get(rule, 0) + nodes.left, 0
    return Explanation(
        **asdict(detail),
        now=format_time(now),
        plan=plan,
        nodes=nodes,
        unblocked_by=_describe_remedy(job, detail.code) if is_waiting else None,
        warnings=list_job_warnings(job, now) + scheduler.accounting.draws.describe_attempt(job, now),
    )


def preview_job(scheduler: Scheduler, now: float, spec: JobSubmitted) -> Preview:
    """Return the decision that `spec` would receive if it were submitted at `now`, without changing any state."""
    state, plan = scheduler.state, JobPlanSummary(OMITTED, OMITTED, OMITTED, OMITTED, OMITTED)
    preview = Preview(
        spec.job,
        spec.pool,
        format_time(now),
        "reject",
        None,
        "",
        region=None,
        slots=[],
        until=None,
        plan=plan,
        nodes=OMITTED,
    )
    if (existing_job := state.find_job(spec.job)) and not existing_job.is_replaceable:
        return replace(preview, code="duplicate", reason=f"Job id {spec.job} is already taken.")
    job = scheduler.admission.build_job(spec)
    if rejection := scheduler.admission.find_rejection(job):
        return replace(preview, code=rejection.code, reason=rejection.reason)
    plan.currency, action = scheduler.accounting.store.currency, None
    if state.switches.deferring and (explanation := scheduler.planner.explain_job(now, job)) and explanation.action:
        action = explanation.action
        plan.options, plan.counterfactual = _describe_options(action.options), explanation.counterfactual
    entry = _build_trial_entry(scheduler, job, None if isinstance(action, Hold) else action)
    preview.nodes = _count_filtered_nodes(scheduler, entry.equivalence_class.request, entry)
    search, reservations = scheduler.placement_search, scheduler.reservations
    wait: Hold | PlacementDenial
    if job.pending_parents:
        wait = PlacementDenial("dependency", f"It depends on {job.pending_parents[0]}, which has not finished.")
    elif job.not_before > now:
        wait = PlacementDenial("start_after", f"Its start_after is {format_time(job.not_before)}.", job.not_before)
    elif isinstance(action, Hold):
        wait, plan.pieces = action, _describe_runs(action.plan)
        preview.region = action.plan[0].region if action.plan else None
    elif isinstance(
        result := state.switches.placing and search.find_placement(entry, reservations.get_constraints(entry)),
        PlacementDenial,
    ):
        wait = result
    elif result:
        placement = result[0]
        reason = scheduler.placement_reasons.describe_placement(job, placement, None)
        scheduler.placer.release_placement(placement)
        slots = list(placement.allocation.slots)
        return replace(preview, would="place", reason=reason, region=placement.region, slots=slots, until=preview.now)
    else:
        wait = scheduler.wait_reasons.explain_wait(entry)
    return replace(preview, would="defer", code=wait.code, reason=wait.reason, until=_format_optional_time(wait.until))


def get_node_status(scheduler: Scheduler, node: Node) -> NodeStatus:
    return cast(NodeStatus, scheduler.nodes.get_status(node))


def build_node_detail(scheduler: Scheduler, name: str) -> NodeDetail:
    node, arrays = scheduler.state.nodes[name], scheduler.node_arrays
    fields: dict[str, Any] = dict.fromkeys(NodeDetail.__struct_fields__, OMITTED)
    if node.spec:
        fields |= msgspec.to_builtins({field: value for field, value in asdict(node.spec).items() if field in fields})
    detail = NodeDetail(**fields)
    detail.node, detail.pool, detail.status = name, scheduler.state.name, get_node_status(scheduler, node)
    detail.running = []
    detail.maintenance = [
        MaintenanceInterval(format_time(start), _format_optional_time(end)) for start, end in node.maintenance_windows
    ]
    if node.spec is None:
        return detail
    column = arrays.nodes[:, arrays.index[name]].tolist()
    load = scheduler.headroom.margins.summaries.get(name)
    detail.free = build_amounts(column[kernels.FREE_CPU : kernels.FREE_GPU + 1])
    detail.bronze_cpu = column[kernels.BRONZE_CPU] / 1000
    detail.load = NodeLoadSummary(load.sample_value, load.peak, format_time(load.sample_time)) if load else None
    detail.schedulable, detail.throttle_watts = not node.is_cordoned, node.throttle_watts
    detail.failure_rate = round(node.failure_rate, 4)
    detail.running = [
        AssignedReplica(job.id, job.attempt, replica, list(slot.gpus), job.state)
        for job in scheduler.state.jobs_by_node.get(name, {}).values()
        for replica, slot in enumerate(job.slots)
        if slot.node == name and replica not in job.ended_replicas
    ]
    return detail


def build_queue_report(scheduler: Scheduler) -> QueuePage:
    """Return all queues, sorted by path. `gini` is computed over `share / fair_share` of the active leaf queues."""
    queues_by_path, capacity = scheduler.queues.by_path, scheduler.node_arrays.capacity
    active_child_weights = defaultdict[FairShareQueue | None, float](float)
    for queue in queues_by_path.values():
        active_child_weights[queue.parent] += queue.settings.weight * (queue.unfinished_count > 0)
    rows, share_ratios = [], []
    for path, queue in sorted(queues_by_path.items()):
        share = queue.compute_dominant_share(capacity)
        fair_share = math.prod(
            level.settings.weight / (active_child_weights[level.parent] or math.inf) for level in queue.lineage
        )
        if queue.unfinished_count and fair_share and not active_child_weights.get(queue):
            share_ratios.append(share / fair_share)
        amounts = zip(ResourceAmounts.__struct_fields__, queue.usage, capacity, strict=False)
        shares = {resource: used / total for resource, used, total in amounts if total}
        dominant_resource = max(shares, key=shares.__getitem__) if any(shares.values()) else None
        rows.append(
            QueueSummary(
                queue=path,
                weight=queue.settings.weight,
                current_share=round(shares[dominant_resource], 4) if dominant_resource else 0.0,
                dominant_resource=dominant_resource,
                share=round(share, 4),
                fair_share=round(fair_share * (queue.unfinished_count > 0), 4),
                use=build_amounts(queue.usage),
                guarantee=asdict(queue.settings.guarantee),
                limit=asdict(queue.settings.limit),
                running=queue.running_count,
                waiting=queue.unfinished_count - queue.running_count,
            )
        )
    gini, half_life_seconds = round(compute_gini(share_ratios), 4), scheduler.settings.scheduling.half_life
    return QueuePage(scheduler.state.name, build_amounts(capacity), gini, half_life_seconds, rows, next=None)


def _describe_options(options: Sequence[StartOption]) -> list[EvaluatedStartOption]:
    return [replace(EvaluatedStartOption(**option._asdict()), start=format_time(option.start)) for option in options]


def _describe_runs(runs: Sequence[PlannedRun]) -> list[PlannedInterval]:
    return [PlannedInterval(run.region, format_time(run.start), format_time(run.end)) for run in runs]


def _describe_remedy(job: Job, code: str | None) -> str | None:
    """Return the remedy text for `job` and its wait `code`, or None if there is none. Arguments are shell-quoted."""
    pool = "" if job.spec.pool == "default" else f" --pool={shlex.quote(job.spec.pool)}"
    argument = f"{'-- ' * job.id.startswith('-')}{shlex.quote(job.id)}"
    return REMEDY_BY_WAIT_CODE[code].format(pool=pool, job=argument) if code in REMEDY_BY_WAIT_CODE else None


def _build_trial_entry(scheduler: Scheduler, job: Job, release: Release | None) -> PendingEntry:
    """Return the entry that `job` would have in the pending queue, without adding it."""
    request, queue, charge, rank, runtime = scheduler.waiting_jobs.build_queue_entry(job, release)
    return PendingEntry(rank.key, 0, runtime, job, EquivalenceClass((), request, queue, charge, rank))


def _count_filtered_nodes(
    scheduler: Scheduler, request: ResourceRequest, entry: PendingEntry | None
) -> NodeFilterCounts:
    """Return the node counts per placement filter for `request`. Free-capacity filters require a pending `entry`."""
    arrays, placer, state = scheduler.node_arrays, scheduler.placer, scheduler.state
    nodes, remaining = arrays.nodes[:, : len(arrays.specs)], np.zeros(len(arrays.specs), np.bool_)
    remaining[list(arrays.index.values())] = True
    masks_by_status: dict[str, Any] = defaultdict(remaining.copy)
    for name, index in arrays.index.items():
        if name not in state.schedulable_nodes and (node := state.nodes[name]).is_up and not node.is_drained:
            masks_by_status[scheduler.nodes.get_status(node)][index] = False
    filters: list[tuple[str, Any]] = [
        *masks_by_status.items(),
        ("not up", nodes[kernels.SCHEDULABLE]),
        *placer.filters.apply_static_filters(request.constraints),
    ]
    if entry:
        tenant, constraints = request.vector[kernels.REQUEST_TENANT], scheduler.reservations.get_constraints(entry)
        filters += [
            *placer.filters.apply_dynamic_filters(request.constraints),
            ("isolation", (nodes[kernels.ATTEMPTS] == 0) | (nodes[kernels.TENANT] == tenant)),
            ("gpu", nodes[kernels.LARGEST_GPU] >= request.gpu_millis),
            ("memory", nodes[kernels.FREE_MEMORY] >= request.memory_bytes),
            ("headroom" if request.constraints.tier == "bronze" else "cpu", placer.count_replicas(request)),
            ("reservation", placer.count_replicas(request, constraints.outlasts_reservation)),
        ]
        if constraints.node_mask is not None:
            filters.append(("reservation", constraints.node_mask))
    removed: dict[str, int] = {}
    for name, mask in filters:
        if removed_count := int((remaining & (mask == 0)).sum()):
            removed[name] = removed.get(name, 0) + removed_count
        remaining &= mask != 0
    return NodeFilterCounts(len(arrays.index), removed, int(remaining.sum()))


def build_amounts(vector: Sequence[float]) -> ResourceAmounts:
    """Convert `vector` from (CPU millicores, bytes, GPU thousandths) to cores, bytes and GPUs."""
    return ResourceAmounts(vector[0] / 1000, vector[1], vector[2] / 1000)


def _format_optional_time(time: float | None) -> str | None:
    return None if time is None else format_time(time)


def _get_finite_or_none(seconds: float | None) -> float | None:
    return None if seconds == math.inf else seconds
