"""Computes the quota that a job uses, and charges it to the job's queue."""

import math
from collections import defaultdict

from policies.contract.decisions import Slot
from policies.contract.values import convert_to_millis
from policies.placement.node_arrays import NodeArrays
from policies.queueing.queues import Amounts, FairShareQueue, QueueTree
from policies.settings.policy import PolicySettings
from policies.state.pool import PoolState
from policies.state.records import Job

CHARGE_RESOLUTION_MILLIS = 2**-24  # sums of its multiples are exact in floating point


class QuotaCharges:
    def __init__(self, settings: PolicySettings, state: PoolState, queues: QueueTree, node_arrays: NodeArrays) -> None:
        self._licences, self._state, self._queues, self._node_arrays = settings.licences, state, queues, node_arrays
        # The live jobs that use each limited queue and each licence, by id.
        self.jobs_by_quota = defaultdict[FairShareQueue | str, dict[str, Job]](dict)
        self.gpu_units = {model.casefold(): units for model, units in settings.gpu_units.items()}

    def compute_min_charge(self, job: Job) -> Amounts:
        """Return the charge of `job` on the cheapest GPU model that it accepts."""
        spec, units, arrays = job.spec, self.gpu_units, self._node_arrays
        gpu_millis: float = convert_to_millis(spec.gpu)
        if spec.gpu_memory:
            gpu_millis = min(1000 * spec.gpu_memory / (arrays.largest_gpu_memory or 2**70), 1000)
        if gpu_millis and units:
            models = map(str.casefold, spec.gpu_models) if spec.gpu_models else arrays.gpu_models or [None, *units]
            gpu_millis *= min(units.get(model or "", 1.0) for model in models)
        if gpu_millis and (units or spec.gpu_memory):
            gpu_millis = _round_gpu_charge(job, gpu_millis)
        return convert_to_millis(spec.cpu) * spec.replicas, spec.memory * spec.replicas, gpu_millis * spec.replicas

    def compute_charge(self, job: Job, slots: tuple[Slot, ...], min_charge: Amounts) -> Amounts:
        """Return the charge of `job` in `slots`. Only its GPU part can differ from `min_charge`."""
        spec = job.spec
        if not (spec.gpu_memory or (spec.gpu and self.gpu_units)):
            return min_charge
        units = 0.0
        for node in (self._state.get_node_spec(slot.node) for slot in slots):
            gpu_count = spec.gpu or (spec.gpu_memory or 0) / (node.gpu_memory or 1)
            units += gpu_count * self.gpu_units.get((node.gpu_model or "").casefold(), 1)
        return min_charge[0], min_charge[1], _round_gpu_charge(job, 1000 * units)

    def compute_pool_share(self, job: Job) -> float:
        """Return the dominant share of the pool's capacity that `job` requests, at most 1."""
        spec, (cpu_millis, memory_bytes, gpu_millis) = job.spec, self._node_arrays.capacity
        share = spec.cpu * 1000 / cpu_millis if cpu_millis else 0.0
        if memory_bytes and spec.memory / memory_bytes > share:
            share = spec.memory / memory_bytes
        if spec.gpu and gpu_millis:
            share = max(share, spec.gpu * 1000 / gpu_millis)
        share *= spec.replicas
        return share if share < 1 else 1.0

    def charge_quota(self, job: Job, sign: int) -> None:
        """Add (`sign` 1) or subtract (-1) the attempt of `job` in the usage of its queue and of the licences."""
        queues, spec = self._queues, job.spec
        queue = queues.by_path.get(spec.queue) or queues.get_queue(spec.queue)
        queues.charge_usage(queue, job.quota_charge, sign)
        if queue.limit_scope or spec.resources:
            resources = spec.resources or {}
            licences = resources.keys() & self._licences.keys()
            for name in licences:
                queues.licences_used[name] += sign * resources[name] * spec.replicas
            for quota in (*(queue.lineage if queue.limit_scope else ()), *licences):
                if sign > 0:
                    self.jobs_by_quota[quota][spec.job] = job
                else:
                    del self.jobs_by_quota[quota][spec.job]


def _round_gpu_charge(job: Job, gpu_millis: float) -> float:
    """Round `gpu_millis` up to an integer, or down to the charge resolution if `job` requests GPU memory."""
    if job.spec.gpu_memory:
        return math.floor(gpu_millis / CHARGE_RESOLUTION_MILLIS) * CHARGE_RESOLUTION_MILLIS
    return math.ceil(gpu_millis - 1e-6)
