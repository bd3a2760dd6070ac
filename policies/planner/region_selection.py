"""Ranks regions and nodes for a job that starts now."""

import math
from collections import defaultdict
from collections.abc import Sequence

from policies.accounting import reasons
from policies.accounting.power_model import compute_hourly_rent
from policies.contract.events import NodeUp
from policies.contract.values import HOUR
from policies.grid.objective_forecast import ObjectiveForecast
from policies.planner.context import PlannerContext
from policies.planner.interface import JobChange
from policies.settings.carbon import HORIZON_SLOTS
from policies.state.records import Job

RENTED_NODE_COST = 1_000.0  # exceeds any gain from packing
SPOT_NODE_COST = -0.5  # keeps on-demand nodes free for jobs that cannot pause
MAX_CACHED_RANKINGS = 10_000

ResourceKey = tuple[str, bool]  # the region, and whether the resource is GPUs rather than cores


def compute_node_cost(node: NodeUp) -> float:
    """Return the term that the price of `node` adds to its placement score, where 1 approximates one stranded GPU."""
    if not node.price_per_hour:
        return SPOT_NODE_COST * node.spot
    unit_price = node.price_per_hour / (node.gpu + node.cpu / 32 or 1)
    return RENTED_NODE_COST * (2 - 1 / (1 + unit_price))


class RegionSelector:
    """Compares regions over a job's expected runtime if `uses_forecast`, and otherwise in the current slot."""

    def __init__(self, context: PlannerContext, uses_forecast: bool) -> None:
        self._context, self._uses_forecast = context, uses_forecast
        self._ranked_objective: ObjectiveForecast | None = None
        self._rankings: dict[tuple[int, tuple[str, ...] | None], tuple[list[float], list[str]]] = {}
        self._nodes_version = -1
        # The owned capacity, the cheapest node, and the cheapest rented node.
        self._price_tiers: dict[ResourceKey, tuple[float, NodeUp, NodeUp]] = {}
        self._usage: defaultdict[ResourceKey, float] | None = None  # tracked from the first ranking by total cost

    @property
    def is_tracking_usage(self) -> bool:
        return self._usage is not None

    def observe_change(self, change: JobChange) -> None:
        if self._usage is not None and change.kind in ("started", "stopped"):
            _add_usage(self._usage, change.job, 1 if change.kind == "started" else -1)

    def rank_regions(self, now: float, job: Job) -> Sequence[str] | None:
        context, spec = self._context, job.spec
        if (context.store.is_empty and not spec.data) or (job.regions is not None and len(job.regions) == 1):
            return None
        objective = context.get_objective(now)
        if not spec.data and not (objective.has_signal.any() and len(objective.regions) > 1):
            return None
        costs, regions = self._get_ranking(objective, job)
        if spec.data or (objective.rent_per_kwh and context.settings.objective.cost):
            return self._rank_by_total_cost(objective, job, costs, regions)
        return regions

    def describe_start(self, now: float, job: Job) -> str:
        if self._context.store.is_empty:
            return "No region has a grid feed, so it runs now." if self._uses_forecast and job.is_flexible else ""
        objective = self._context.get_objective(now)
        if job.region not in objective.index:  # an attempt that was adopted on an unschedulable node
            return ""
        start = now / objective.slot_seconds
        piece = objective.index[job.region], start, start + _get_runtime_slots(job, objective)
        rates = reasons.format_rates(objective, reasons.estimate_run(objective, [piece], 0))
        forecast = f"{job.region} is expected at {rates}. " if rates else ""
        return f"{forecast}{objective.describe_exclusions(job.regions)}".strip()

    def _get_ranking(self, objective: ObjectiveForecast, job: Job) -> tuple[list[float], list[str]]:
        """Return the mean objective of each region, and the regions of `job` sorted by it."""
        if objective is not self._ranked_objective or len(self._rankings) > MAX_CACHED_RANKINGS:
            self._ranked_objective, self._rankings = objective, {}
        slot_count = math.ceil(_get_runtime_slots(job, objective)) if self._uses_forecast else 1
        if (ranking := self._rankings.get((slot_count, job.regions))) is None:
            costs = objective.get_mean_signals(slot_count)
            regions = objective.regions if job.regions is None else objective.index.keys() & job.regions
            indexes = sorted(sorted(objective.index[region] for region in regions), key=costs.__getitem__)
            ranking = costs, [objective.regions[index] for index in indexes]
            self._rankings[slot_count, job.regions] = ranking
        return ranking

    def _rank_by_total_cost(
        self, objective: ObjectiveForecast, job: Job, costs: list[float], regions: list[str]
    ) -> list[str]:
        """Return `regions` sorted by `costs` plus data transfer, plus rent where owned nodes have no free capacity."""
        spec, slot_count, slot_seconds = job.spec, _get_runtime_slots(job, objective), objective.slot_seconds
        origin = job.region if job.attempt else spec.home
        source, totals = self._context.settings.get_region(origin or ""), {}
        for region in regions:
            if node := self._predict_node(region, job):
                transfer_bytes = spec.data if region not in (origin, spec.home) else 0
                kilowatts = (
                    self._context.power.estimate_draw(spec, job.expected_cores, [node])[0] * spec.replicas / 1000
                )
                rent = compute_hourly_rent(spec, [node]) * spec.replicas * slot_count * slot_seconds / HOUR
                money = transfer_bytes / 1e9 * source.egress_per_gb + rent
                total_slots = slot_count + transfer_bytes / source.egress_per_second / slot_seconds
                energy = kilowatts * total_slots * costs[objective.index[region]]
                totals[region] = energy + objective.money_weight * money, transfer_bytes
        return sorted(totals, key=totals.__getitem__)

    def _predict_node(self, region: str, job: Job) -> NodeUp | None:
        """Return a node of the type that `job` would use in `region`, preferring owned nodes with free capacity."""
        state = self._context.state
        if self._usage is None:
            self._usage = defaultdict(float)
            for live_job in state.live_jobs.values():
                _add_usage(self._usage, live_job, 1)
        if self._nodes_version != state.nodes_version:
            self._nodes_version, self._price_tiers = state.nodes_version, {}
            for node in sorted(state.schedulable_nodes.values(), key=compute_node_cost):
                for is_gpu in (False, True) if node.gpu else (False,):
                    owned, cheapest, rented = self._price_tiers.get((node.region, is_gpu), (0.0, node, node))
                    owned += 0 if node.price_per_hour else node.gpu if is_gpu else node.cpu
                    self._price_tiers[node.region, is_gpu] = owned, cheapest, rented if rented.price_per_hour else node
        spec = job.spec
        key = region, bool(spec.gpu or spec.gpu_memory)
        if key not in self._price_tiers:
            return None
        owned, cheapest, rented = self._price_tiers[key]
        return cheapest if self._usage[key] + (spec.gpu if key[1] else spec.cpu) * spec.replicas <= owned else rented


def _add_usage(usage: defaultdict[ResourceKey, float], job: Job, sign: int) -> None:
    usage[job.region, False] += sign * job.spec.cpu * job.spec.replicas
    usage[job.region, True] += sign * job.spec.gpu * job.spec.replicas


def _get_runtime_slots(job: Job, objective: ObjectiveForecast) -> float:
    return min(max((job.expected_runtime or HOUR) - job.progress_seconds, 1) / objective.slot_seconds, HORIZON_SLOTS)
