"""Converts a completed run to a planning problem for which that run is a feasible solution."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from policies.accounting.power_model import PowerModel
from policies.contract.events import Event, NodeDown, NodeUp
from policies.contract.values import HOUR
from policies.evaluation.oracle.model import OracleTask
from policies.evaluation.oracle.realized_run import Floats, RealizedGrid, RealizedJob
from policies.grid.store import Signal
from policies.state.pool import PoolState


class ProblemBuilder:
    """One pool's regions and capacity, over the slots in which the given jobs could run."""

    def __init__(
        self, events: Sequence[Event], realized_jobs: Sequence[RealizedJob], grid: RealizedGrid, slot_seconds: float
    ) -> None:
        """Each of `realized_jobs` must have at least one run."""
        self._grid, self.slot_seconds, pool = grid, slot_seconds, realized_jobs[0].job.spec.pool
        self.start_time = min(realized.job.submit_time for realized in realized_jobs) // slot_seconds * slot_seconds
        # Cap distant deadlines: slots after the end of all feeds cannot lower the cost.
        self._end_time = max(max(realized.runs[-1].end for realized in realized_jobs), grid.known_until)
        self.slot_count = math.ceil(self.convert_to_slots(max(map(self._get_deadline, realized_jobs)))) + 1
        changes = [event for event in events if isinstance(event, NodeUp | NodeDown) and event.pool == pool]
        self._node_types: dict[str, dict[tuple[object, ...], NodeUp]] = {}  # by region
        for node in changes:
            if isinstance(node, NodeUp):
                node_type = (
                    node.cpu,
                    node.memory,
                    node.gpu,
                    node.gpu_model,
                    node.gpu_memory,
                    node.watts_idle,
                    node.watts_max,
                )
                self._node_types.setdefault(node.region, {})[node_type] = node
        self.regions = list(self._node_types)
        self.capacity = self._build_capacity(changes)
        # If capacity changes within a slot, the optimal start may lie within that slot too.
        self.is_slot_aligned = all(
            change.time <= self.start_time or change.time % slot_seconds == 0 for change in changes
        )
        self._power = PowerModel(PoolState(pool))

    def convert_to_slots(self, time: float) -> float:
        return (time - self.start_time) / self.slot_seconds

    def build_signal(self, signal: Signal) -> tuple[Floats, set[str]]:
        """Return `signal` per kWh for each region and slot, and the regions that have a feed."""
        rows = {
            region: self._grid.compute_slot_minimums(
                signal, region, self.start_time, self.slot_seconds, self.slot_count
            )
            for region in self.regions
        }
        measured_regions = {region for region, row in rows.items() if row is not None}
        return np.array([np.zeros(self.slot_count) if row is None else row for row in rows.values()]), measured_regions

    def build_task(self, realized: RealizedJob, measured_regions: set[str]) -> OracleTask:
        """Return a task for `realized`, limited to its actual regions and allowed `measured_regions` that fit it."""
        job, spec, settings = realized.job, realized.job.spec, self._grid.store.settings
        kwh, metered_watts = [], realized.compute_metered_watts()
        for region, nodes in self._node_types.items():
            watts = [metered_watts or run.watts for run in realized.runs if run.region == region]
            if region in measured_regions and (job.regions is None or region in job.regions):
                watts += [
                    metered_watts or self._power.estimate_draw(spec, job.expected_cores, [node])[0] * spec.replicas
                    for node in nodes.values()
                    if node.cpu >= spec.cpu and node.memory >= spec.memory and node.gpu >= spec.gpu
                    if not spec.gpu_models or node.gpu_model in spec.gpu_models
                ]
            kwh.append(
                min(watts) / 1000 * settings.get_region(region).pue * self.slot_seconds / HOUR if watts else -1.0
            )
        # Bronze jobs use headroom, so they do not count against capacity.
        replica_count = 0 if spec.tier == "bronze" else spec.replicas
        demands = spec.cpu * replica_count, float(spec.memory * replica_count), spec.gpu * replica_count
        release_time, duration = self.convert_to_slots(job.submit_time), realized.runtime / self.slot_seconds
        deadline = max(self.convert_to_slots(self._get_deadline(realized)), release_time + duration)
        return OracleTask(release_time, deadline, duration, spec.pausable, tuple(kwh), demands)

    def _get_deadline(self, realized: RealizedJob) -> float:
        """Return the latest allowed end of `realized`, or its actual end if that is later or it is not flexible."""
        job = realized.job
        limits = [job.deadline] if job.deadline is not None else []
        if job.max_delay is not None and not (job.spec.pausable and limits):
            limits.append(job.submit_time + job.max_delay + realized.runtime)
        return max(realized.runs[-1].end, min(*limits, self._end_time) if job.is_flexible else 0.0)

    def _build_capacity(self, changes: Iterable[NodeUp | NodeDown]) -> Floats:
        """Return capacity by resource, region and slot from `changes`, weighting each node by its uptime per slot."""
        steps, live_nodes = np.zeros((3, len(self.regions), self.slot_count + 2)), dict[str, NodeUp]()

        def add_capacity(node: NodeUp, time: float, sign: int) -> None:
            slot, fraction = divmod(min(max(self.convert_to_slots(time), 0), self.slot_count), 1)
            amounts = np.array([node.cpu, node.memory, node.gpu])[:, None]
            steps[:, self.regions.index(node.region), int(slot) : int(slot) + 2] += (
                sign * amounts * (1 - fraction, fraction)
            )

        for change in changes:
            if previous := live_nodes.pop(change.node, None):
                add_capacity(previous, change.time, -1)
            if isinstance(change, NodeUp):
                add_capacity(live_nodes.setdefault(change.node, change), change.time, 1)
        return np.asarray(np.maximum(steps.cumsum(axis=2)[:, :, : self.slot_count], 0))


def drop_redundant_resources(tasks: Sequence[OracleTask], capacity: Floats) -> list[OracleTask]:
    """Return `tasks` with zero demand for each resource whose constraint is implied by another's."""
    demands = np.array([task.demands for task in tasks])
    for resource in range(len(capacity)):
        for other in range(len(capacity)):
            is_requested = demands[:, resource] > 0
            if other != resource and is_requested.any() and (demands[is_requested, other] > 0).all():
                ratio = (demands[is_requested, resource] / demands[is_requested, other]).max()
                demands[:, resource] *= not (capacity[resource] >= ratio * capacity[other]).all()
    return [
        task._replace(demands=tuple(task_demands)) for task, task_demands in zip(tasks, demands.tolist(), strict=True)
    ]
