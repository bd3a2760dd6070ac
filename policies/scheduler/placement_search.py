"""Finds a placement for one job that satisfies the reservations, quotas, budgets, power limits and the planner."""

from dataclasses import dataclass

from policies.accounting.actions import PlacementDenial
from policies.accounting.pool_accounting import Accounting
from policies.placement.placer import NodePlacer, Placement
from policies.queueing.pending_jobs import PendingEntry
from policies.queueing.queues import Amounts, QueueTree
from policies.scheduler.charges import QuotaCharges
from policies.scheduler.context import CycleContext
from policies.scheduler.limits import QuotaLimits
from policies.scheduler.planner_guard import GuardedPlanner
from policies.scheduler.reservations import UNCONSTRAINED, PlacementConstraints
from policies.scheduler.work_budget import COMPILED_ROWS_PER_UNIT

GANG_WORK = 30  # for choosing its racks and zones
SearchResult = tuple[Placement, Amounts] | PlacementDenial | None


@dataclass(eq=False)
class PlacementSearch:
    _context: CycleContext
    _placer: NodePlacer
    _queues: QueueTree
    _charges: QuotaCharges
    _limits: QuotaLimits
    _accounting: Accounting
    _planner: GuardedPlanner

    def find_placement(self, entry: PendingEntry, constraints: PlacementConstraints = UNCONSTRAINED) -> SearchResult:
        """Return a placement of `entry` under `constraints` and its quota charge, or a denial.

        Return None if no node has enough free capacity. The placement is allocated: the caller must start the job on it
        or release it.
        """
        now, budget, placer, limits = self._context.now, self._context.budget, self._placer, self._limits
        job, request, min_charge = entry.job, entry.equivalence_class.request, entry.equivalence_class.amounts
        outlasts_reservation, node_mask, _ = constraints
        affordable_mask = None
        if has_limits := self._queues.has_limits or job.spec.resources:
            if quota_denial := limits.check_charge(entry, min_charge):
                return quota_denial
            if (affordable_mask := limits.find_affordable_nodes(entry)) is not None:
                node_mask = affordable_mask if node_mask is None else affordable_mask * node_mask
        is_exempt, all_regions = self._planner.is_exempt(job), placer.node_arrays.region_indexes
        ranking = None if is_exempt else self._planner.rank_regions(now, job)
        # Regions that the planner omits come last, so that no job waits while a node can hold it.
        regions: list[str | None] = [None] if ranking is None else list(dict.fromkeys((*ranking, *all_regions)))
        first_denial, end_time = None, now + entry.runtime
        for region in regions:
            budget.spent += 1 + request.replicas * len(placer.node_arrays.specs) // COMPILED_ROWS_PER_UNIT
            placement = placer.find_placement(request, end_time, region, node_mask, outlasts_reservation)
            if placement is None:
                continue
            slots = placement.allocation.slots
            charge = self._charges.compute_charge(job, slots, min_charge) if request.uses_gpu else min_charge
            denial = limits.check_charge(entry, charge) if has_limits and charge != min_charge else None
            if request.replicas > 1:
                budget.spent += GANG_WORK
            denial = denial or self._accounting.check_admission(now, job, placement.region, slots)
            if not (denial or is_exempt):
                denial = self._planner.check_admission(now, job, placement.region, slots)
            if denial is None:
                return placement, charge
            placer.release_placement(placement)
            first_denial = first_denial or denial
            if region is None:
                regions += (name for name in all_regions if name != placement.region)
        if first_denial is None and affordable_mask is not None:
            return PlacementDenial(
                "quota", "The GPU models with free capacity cost more than its queue's remaining quota."
            )
        return first_denial
