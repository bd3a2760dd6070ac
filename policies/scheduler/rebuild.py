"""Rebuilds the scheduler's indexes from the records, after a restart or a change of settings."""

from collections.abc import Iterator

from policies.placement.gpu_fragmentation import GpuFragmentationModel
from policies.placement.resource_request import ResourceRequestCache
from policies.queueing.runtime_prediction import RuntimePredictor
from policies.scheduler.allocations import AttemptAllocator
from policies.scheduler.node_events import NodeEventHandler
from policies.scheduler.reservations import BackfillReservations
from policies.scheduler.transitions import JobTransitions
from policies.scheduler.work_budget import WorkBudget
from policies.state.pool import PoolState

NODE_WORK = 4
JOB_WORK = 2


def rebuild_indexes(
    state: PoolState,
    budget: WorkBudget,
    nodes: NodeEventHandler,
    transitions: JobTransitions,
    allocator: AttemptAllocator,
    reservations: BackfillReservations,
    predictor: RuntimePredictor,
    requests: ResourceRequestCache,
    fragmentation: GpuFragmentationModel,
) -> Iterator[None]:
    """Load the records of `state` into the new collaborators. Yield whenever `budget` is exhausted."""
    for node in list(state.nodes.values()):
        nodes.register_node(node)
        budget.spent += NODE_WORK
        if budget.is_exhausted:
            yield
    for job in state.list_past_jobs():
        if job.state == "finished" and job.array is None:
            predictor.record_finished_job(job)
        budget.spent += 1
        if budget.is_exhausted:
            yield
    for job in [job for job in state.jobs.values() if job.end_time is None]:
        fragmentation.observe_request(requests.get_request(job))
        transitions.register_job(job)
        if job.reservation_pinned:
            reservations.pinned_jobs[job.id] = job
        if job.state != "waiting":
            allocator.restore_attempt(job)
        budget.spent += JOB_WORK
        if budget.is_exhausted:
            yield
