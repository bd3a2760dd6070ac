"""The validator's check of power limits and budgets.

It reads the limits, the power model and the posted ledger lines, and uses none of the sums that admit jobs. It tests
only what is certain, so it refuses nothing that a correct admission check permits.
"""

from policies.accounting.ledger import get_total_cost, split_key
from policies.accounting.pool_accounting import Accounting
from policies.contract.decisions import Slot
from policies.state.periods import format_month
from policies.state.pool import PoolState
from policies.state.records import Job

TOLERANCE_WATTS = 1e-3


class LimitValidator:
    def __init__(self, state: PoolState, accounting: Accounting) -> None:
        self._state, self._accounting, self.store = state, accounting, accounting.store
        self._power_version = (-1, -1, -1)
        self._idle_watts: dict[str, float] = {}  # these two hold only regions that have been checked
        self._total_watts: dict[str, float] = {}
        self._watts_by_job: dict[str, tuple[str, float]] = {}
        self._ledger_version = (-1, "")
        self._ledger_keys: dict[str, list[str]] = {}  # this month's, by the budget's queue

    def find_violation(self, now: float, job: Job, region: str, slots: tuple[Slot, ...]) -> str | None:
        """Return the budget or power limit that placing `job` in `slots` of `region` violates, or None.

        An exception counts as a violation.
        """
        try:
            violation = self._check_budgets(now, job) if self.store.settings.budgets else None
            return violation or (self._check_power(now, job, region, slots) if region in self.store.limits else None)
        except Exception as error:
            return f"its power limit or budget could not be validated ({type(error).__name__})"

    def add_attempt(self, job: Job, region: str, slots: tuple[Slot, ...]) -> None:
        if region in self._total_watts:
            watts = self._get_watts(job, slots)
            self._watts_by_job[job.id] = region, watts
            self._total_watts[region] += watts

    def remove_attempt(self, job: Job) -> None:
        if self._watts_by_job and (entry := self._watts_by_job.pop(job.id, None)):
            self._total_watts[entry[0]] -= entry[1]

    def _check_power(self, now: float, job: Job, region: str, slots: tuple[Slot, ...]) -> str | None:
        """Return the power limit violation of placing `job` in `slots` of `region`, or None.

        All attempts are checked against the current limit, and `job` alone against future limits unless it is pausable.
        """
        self._sum_region_watts(region)
        limits, pue = self.store.limits[region], self.store.settings.get_region(region).pue
        is_pausable = job.spec.pausable and job.spec.tier != "gold"
        end_time = now if is_pausable or job.runtime_bound is None else now + job.runtime_bound - job.progress_seconds
        watts = self._get_watts(job, slots)
        for index in limits.find_overlapping(now, max(end_time, now + 1e-6)):
            other_watts = self._total_watts[region] if limits.starts[index] <= now else self._idle_watts[region]
            if (other_watts + watts) * pue > limits.values[index] + TOLERANCE_WATTS:
                return f"it exceeds the power limit of {limits.values[index]:g} W in {region}"
        return None

    def _sum_region_watts(self, region: str) -> None:
        state = self._state
        version = state.nodes_version, self._accounting.power_model_version, self._accounting.power_limits.version
        if version != self._power_version:
            self._power_version, self._idle_watts, self._total_watts, self._watts_by_job = version, {}, {}, {}
        if region not in self._total_watts:
            nodes = (node for node in state.schedulable_nodes.values() if node.region == region)
            idle_watts = sum(self._accounting.power.get_curve(node).idle_watts for node in nodes)
            jobs = {job.id: self._get_watts(job, job.slots) for job in state.live_jobs.values() if job.region == region}
            self._watts_by_job |= {job_id: (region, watts) for job_id, watts in jobs.items()}
            self._idle_watts[region], self._total_watts[region] = idle_watts, idle_watts + sum(jobs.values())

    def _get_watts(self, job: Job, slots: tuple[Slot, ...]) -> float:
        nodes = [self._state.get_node_spec(slot.node) for slot in slots]
        return self._accounting.draws.compute_committed_draw(job, nodes)

    def _check_budgets(self, now: float, job: Job) -> str | None:
        if job.spec.tier == "gold" or job.attempt:
            return None
        path = job.spec.queue
        while path:
            if budget := self.store.settings.budgets.get(path):
                lines = [self._state.accounts[key] for key in self._get_ledger_keys(format_month(now), path)]
                if budget.carbon_kg is not None and sum(line.carbon_kg for line in lines) > budget.carbon_kg + 1e-9:
                    return f"queue {path} has spent its carbon budget"
                if budget.cost is not None and sum(map(get_total_cost, lines)) > budget.cost + 1e-9:
                    return f"queue {path} has spent its cost budget"
            path = path.rpartition("/")[0]
        return None

    def _get_ledger_keys(self, month: str, path: str) -> list[str]:
        if (version := (len(self._state.accounts), month)) != self._ledger_version:
            self._ledger_version, self._ledger_keys = version, {}
        if path not in self._ledger_keys:
            fields = ((key, *split_key(key)[:2]) for key in self._state.accounts)
            self._ledger_keys[path] = [
                key for key, key_month, queue in fields if key_month == month and f"{queue}/".startswith(f"{path}/")
            ]
        return self._ledger_keys[path]
