"""Checks each placement against the hard constraints, using only the records.

It deliberately shares no tables or arithmetic with the placer, so that no policy or bug there can violate one.
"""

from collections import defaultdict
from collections.abc import Sequence

from policies.contract.decisions import Slot
from policies.contract.events import JobSubmitted, NodeUp
from policies.scheduler.limit_validator import LimitValidator
from policies.settings.policy import PolicySettings
from policies.state.pool import PoolState
from policies.state.records import Job

TOLERANCE = 1e-6
DEVICE_UNITS = 10**18  # one GPU. Shares are integers, so that an excess of one byte is detected
DEVICE_TOLERANCE_UNITS = 10**5
# The scope (node, queue or pool), its name, and the resource.
ResourceKey = tuple[str, str, str | int]
ResourceUsage = tuple[ResourceKey, float, float]  # with the amount and the capacity


class NodeUsage:
    __slots__ = ("bronze_cpu", "cpu", "memory")

    def __init__(self) -> None:
        self.cpu, self.bronze_cpu, self.memory = 0.0, 0.0, 0


class PlacementValidator:
    def __init__(self, state: PoolState, settings: PolicySettings, limits: LimitValidator) -> None:
        self._state, self._settings, self._limits = state, settings, limits
        self._gpu_units = {model.casefold(): units for model, units in settings.gpu_units.items()}
        self._node_usage = defaultdict[str, NodeUsage](NodeUsage)
        self._used: defaultdict[ResourceKey, float] = defaultdict(int)  # of devices, queue limits and licences
        self._attempts: dict[str, tuple[tuple[Slot, ...], Sequence[ResourceUsage]]] = {}

    def admit_placement(self, now: float, job: Job, region: str, slots: tuple[Slot, ...]) -> str | None:
        """Count the placement of `job` in `slots` and return None, or return the constraint that it violates."""
        spec = job.spec
        if job.state != "waiting" or spec.job in self._attempts:
            return "the job is not waiting"
        if job.pending_parents:
            return "a job that it depends on has not finished"
        if len(slots) != spec.replicas:
            return "it does not have one slot for each replica"
        allowed_regions = spec.regions or (spec.home and (spec.home,))
        if (allowed_regions and region not in allowed_regions) or (
            job.regions is not None and region not in job.regions
        ):
            return f"it may not run in {region}"
        for slot in slots:
            if (node := self._state.schedulable_nodes.get(slot.node)) is None or node.region != region:
                return f"{slot.node} is not schedulable in {region}"
            if mismatch := self._find_node_mismatch(spec, node, slot):
                return f"{slot.node} {mismatch}"
        has_limits = self._settings.budgets or self._limits.store.limits
        if has_limits and (violation := self._limits.find_violation(now, job, region, slots)):
            return violation
        if overcommitted := self.add_attempt(job, slots):
            self.remove_attempt(job)
            scope, name, resource = overcommitted
            return f"it overcommits {resource} of {scope} {name}"
        if has_limits:
            self._limits.add_attempt(job, region, slots)
        return None

    def add_attempt(self, job: Job, slots: tuple[Slot, ...]) -> ResourceKey | None:
        """Count the attempt of `job` in `slots`. Return a resource that is then overcommitted, or None."""
        spec, used = job.spec, self._used
        overcommitted: ResourceKey | None = None
        for slot in slots:
            node, usage = self._state.get_node_spec(slot.node), self._node_usage[slot.node]
            if spec.tier == "bronze":  # admitted by load, but limited to the node's total cores
                usage.bronze_cpu += job.expected_cores
                if usage.bronze_cpu > node.cpu + TOLERANCE and job.expected_cores > TOLERANCE:
                    overcommitted = "node", slot.node, "bronze cpu"
            else:
                usage.cpu += spec.cpu
                if usage.cpu > node.cpu - node.reserved.cpu + TOLERANCE and spec.cpu > TOLERANCE:
                    overcommitted = "node", slot.node, "cpu"
            usage.memory += spec.memory
            if usage.memory > node.memory - node.reserved.memory and spec.memory:
                overcommitted = "node", slot.node, "memory"
        claims = self._build_claims(job, slots) if slots[0].gpus or spec.resources or self._settings.queues else ()
        for key, amount, capacity in claims:
            used[key] = total = used[key] + amount
            if total > capacity + TOLERANCE and amount > TOLERANCE:
                overcommitted = key
        self._attempts[spec.job] = slots, claims
        return overcommitted

    def remove_attempt(self, job: Job) -> None:
        spec, used = job.spec, self._used
        self._limits.remove_attempt(job)
        slots, claims = self._attempts.pop(spec.job)
        for slot in slots:
            usage = self._node_usage[slot.node]
            usage.memory -= spec.memory
            if spec.tier == "bronze":
                usage.bronze_cpu -= job.expected_cores
            else:
                usage.cpu -= spec.cpu
            if not usage.memory and usage.cpu < TOLERANCE and usage.bronze_cpu < TOLERANCE:
                del self._node_usage[slot.node]
        for key, amount, _ in claims:
            if (remaining := used[key] - amount) > TOLERANCE:
                used[key] = remaining
            else:
                del used[key]

    def is_empty(self) -> bool:
        return not (self._node_usage or self._used or self._attempts)

    def _find_node_mismatch(self, spec: JobSubmitted, node: NodeUp, slot: Slot) -> str | None:
        if spec.gpu_models and (node.gpu_model or "").casefold() not in map(str.casefold, spec.gpu_models):
            return "has the wrong GPU model"
        if spec.selector and not spec.selector.items() <= node.labels.items():
            return "does not match the selector"
        if node.selector_prefix and not node.accepts_selector((spec.selector or {}).items()):
            return "is reserved for jobs that select it"
        if node.spot and not spec.pausable:
            return "is a spot node, and the job cannot pause"
        if node.tiers and spec.tier not in node.tiers:
            return "is reserved for other tiers"
        if node.queues and not any(f"{spec.queue}/".startswith(f"{queue}/") for queue in node.queues):
            return "is reserved for other queues"
        device_count = 1 if spec.gpu_memory or 0 < spec.gpu < 1 else spec.gpu
        if len(slot.gpus) != device_count or (
            device_count and len(set(slot.gpus).intersection(range(node.gpu))) != device_count
        ):
            return "is given the wrong GPUs"
        if others := self._state.jobs_by_node.get(slot.node):  # they all have one isolation
            is_same_tenant = next(reversed(others.values())).spec.isolation == spec.isolation
            return None if is_same_tenant else "holds a job of another isolation"
        return None

    def _build_claims(self, job: Job, slots: tuple[Slot, ...]) -> list[ResourceUsage]:
        spec, settings = job.spec, self._settings
        claims: list[ResourceUsage] = []
        units = 0.0
        for slot in slots:
            node = self._state.get_node_spec(name := slot.node)
            for device in slot.gpus:
                if spec.gpu_memory:
                    share = spec.gpu_memory * DEVICE_UNITS // (node.gpu_memory or 1)
                else:
                    share = int(min(spec.gpu, 1) * 1e6 + 1e-3) * (DEVICE_UNITS // 10**6)
                allocatable = min(node.gpu - node.reserved.gpu - device, 1) * DEVICE_UNITS + DEVICE_TOLERANCE_UNITS
                claims.append((("node", name, device), share, allocatable))
                units += share / DEVICE_UNITS * self._gpu_units.get((node.gpu_model or "").casefold(), 1)
            for resource, count in spec.resources.items() if spec.resources else ():
                if resource in settings.licences:
                    claims.append((("pool", self._state.name, resource), count, settings.licences[resource]))
                else:
                    claims.append((("node", name, f"resource {resource}"), count, node.resources.get(resource, 0)))
        if settings.queues:
            totals = {"cpu": spec.cpu * len(slots), "memory": spec.memory * len(slots), "gpu": units}
            segments = spec.queue.split("/")
            for path in ("/".join(segments[: depth + 1]) for depth in range(len(segments))):
                for resource, amount in totals.items():
                    if (
                        path in settings.queues
                        and (limit := getattr(settings.queues[path].limit, resource)) is not None
                    ):
                        claims.append((("queue", path, resource), amount, limit))
        return claims
