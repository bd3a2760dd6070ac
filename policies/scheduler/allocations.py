"""Records an attempt's resources in the node arrays, the quotas and the validator, and releases them."""

from dataclasses import dataclass

from policies.placement import kernels as k
from policies.placement.headroom import HeadroomTracker
from policies.placement.node_arrays import Allocation, NodeArrays
from policies.placement.resource_request import ResourceRequestCache
from policies.queueing.order import get_max_remaining_runtime
from policies.scheduler.charges import QuotaCharges
from policies.scheduler.context import CycleContext
from policies.scheduler.output import RoundOutput
from policies.scheduler.validator import PlacementValidator
from policies.state.pool import PoolState
from policies.state.records import Job


@dataclass(eq=False)
class AttemptAllocator:
    _context: CycleContext
    _state: PoolState
    _output: RoundOutput
    _node_arrays: NodeArrays
    _requests: ResourceRequestCache
    _headroom: HeadroomTracker
    _charges: QuotaCharges
    _validator: PlacementValidator

    def record_attempt(self, job: Job, allocation: Allocation) -> None:
        """Commit `allocation`, which the placer has made and the validator has admitted."""
        self._node_arrays.record_allocation(job.spec.job, allocation)
        self._charge_attempt(job, 1)
        if job.spec.tier != "bronze" and (self._state.preemptible_jobs or self._headroom.margins.summaries):
            self._headroom.record_start(job)

    def restore_attempt(self, job: Job) -> None:
        """Allocate `job.slots` to a running attempt, with the quota charge under the current settings."""
        charges = self._charges
        self._state.restore_attempt(job, charges.compute_charge(job, job.slots, charges.compute_min_charge(job)))
        end_time = job.placement_time + get_max_remaining_runtime(job, self._context.scheduling.assumed_runtime)
        self._node_arrays.restore_allocation(job.id, self._requests.get_request(job), job.slots, end_time)
        self._validator.add_attempt(job, job.slots)
        self._charge_attempt(job, 1)

    def release_attempt(self, job: Job) -> None:
        self._node_arrays.release_allocation(job.spec.job)
        self._validator.remove_attempt(job)
        self._charge_attempt(job, -1)

    def _charge_attempt(self, job: Job, sign: int) -> None:
        self._charges.charge_quota(job, sign)
        if job.spec.tier == "bronze":
            arrays, shares = self._node_arrays, self._output.result.bronze_cpu_shares
            for slot in job.slots:
                column = arrays.nodes[:, arrays.index[slot.node]]
                shares[slot.node] = int(column[k.BRONZE_CPU]) / max(int(column[k.CPU]), 1)
