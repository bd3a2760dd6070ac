"""Builds the `reason` text of decisions."""

from dataclasses import dataclass
from functools import lru_cache

from policies.contract.events import JobSubmitted
from policies.contract.values import format_bytes, format_duration
from policies.placement import kernels as k
from policies.placement.headroom import HeadroomTracker
from policies.placement.node_arrays import NodeArrays
from policies.placement.placer import Placement
from policies.queueing.order import get_max_remaining_runtime
from policies.queueing.queues import Amounts, FairShareQueue, format_amount
from policies.scheduler.context import CycleContext
from policies.scheduler.planner_guard import GuardedPlanner
from policies.state.records import Job


def describe_request(spec: JobSubmitted) -> str:
    amounts = [format_amount(0, spec.cpu * 1000)]
    if spec.memory:
        amounts.append(format_amount(1, spec.memory))
    if spec.gpu or spec.gpu_memory:
        amounts.append(
            f"{format_bytes(spec.gpu_memory)} of a GPU" if spec.gpu_memory else format_amount(2, spec.gpu * 1000)
        )
    amounts += (f"{count} {name}" for name, count in (spec.resources or {}).items())
    per_replica = " and ".join(filter(None, [", ".join(amounts[:-1]), amounts[-1]]))
    return per_replica if spec.replicas == 1 else f"{spec.replicas} replicas of {per_replica}"


def describe_exceeded_limit(queue: FairShareQueue, resource: int, charge: Amounts) -> str:
    requested, used, limit = (
        format_amount(resource, values[resource]) for values in (charge, queue.usage, queue.limit)
    )
    return f"It needs {requested}, and queue {queue.path} already uses {used} of its hard limit of {limit}."


@lru_cache(4096)
def _format_free_millis(millis: int, unit: str) -> str:
    return f"{millis / 1000:g} {unit}, "


@lru_cache(4096)
def _format_gibibytes(byte_count: int) -> str:
    return f"{byte_count / 2**30:.4g} GiB"


@dataclass(eq=False)
class PlacementReasons:
    _context: CycleContext
    _node_arrays: NodeArrays
    _headroom: HeadroomTracker
    _planner: GuardedPlanner

    def describe_placement(self, job: Job, placement: Placement, reserved_job: Job | None) -> str:
        """Return the reason of the `place` decision for `job`.

        `reserved_job` owns the reservation that `job` backfills.
        """
        spec, slots, now, margins = job.spec, placement.allocation.slots, self._context.now, self._headroom.margins
        node = slots[0].node
        if len(slots) == 1:
            arrays = self._node_arrays
            get_amount, index = arrays.nodes.item, arrays.index[node]
            cores = "" if spec.tier == "bronze" else _format_free_millis(get_amount(k.FREE_CPU, index), "cores")
            gpus = _format_free_millis(get_amount(k.FREE_GPU, index), "GPUs") if arrays.specs[index].gpu else ""
            memory = _format_gibibytes(get_amount(k.FREE_MEMORY, index))
            reason = f"{node} in {placement.region} is the best fit; left free: {cores}{gpus}{memory}."
        else:
            count, domain = len({slot.node for slot in slots}), placement.shared_topology
            location = node if count == 1 else f"{count} nodes" + (f" of one {domain}" if domain else "")
            reason = f"All {len(slots)} replicas start together on {location} in {placement.region}."
        if forecast := margins.summaries.get(node):
            if spec.tier == "bronze":
                bound, headroom = margins.get_upper_bound(forecast), self._headroom.get_bronze_limit(node) / 1000
                reason += f" Other load there is forecast under {bound:.0%}, leaving {headroom:.3g} cores of headroom."
            else:
                reason += f" Its CPU load is forecast to peak at {forecast.peak:.0%}."
        elif spec.tier == "bronze":
            reason += " The node has no fresh load forecast, so only unrequested cores count as headroom."
        if reserved_job:
            reason += f" It is not expected to delay {reserved_job.id}, which has a reservation."
        if now - job.submit_time >= 1 and not job.attempt:
            reason += f" It waited {format_duration(now - job.submit_time)}."
        exceeds_max_delay = job.max_delay and not job.attempt and now > job.submit_time + job.max_delay + 1
        # A task's `target_end_time` is not compared, since missing it is not lateness.
        if exceeds_max_delay or (
            job.deadline is not None and now + get_max_remaining_runtime(job, 0) > job.deadline + 1
        ):
            limit = "max_delay" if exceeds_max_delay else "deadline"
            reason += f" Its {limit} can no longer be met, so it starts as soon as it can."
        if self._planner.fault:
            reason += " The planner is failing, so it is placed by simple rules."
        return reason
