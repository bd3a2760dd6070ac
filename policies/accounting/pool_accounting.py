"""Grid values, the ledger, budgets and power limits. The scheduler owns them, so they outlive a planner fault."""

import math
from collections.abc import Iterable, Iterator

from policies.accounting import reasons
from policies.accounting.actions import LimitAction, PlacementDenial
from policies.accounting.archived_usage import ArchivedUsage
from policies.accounting.attempt_draw import AttemptDraws
from policies.accounting.budgets import BudgetEnforcer
from policies.accounting.gpu_limits import GpuLimits
from policies.accounting.ledger import Ledger, get_total_cost, sum_accounts
from policies.accounting.open_usage import OpenUsage
from policies.accounting.power_limits import PowerLimits
from policies.accounting.power_model import PowerModel
from policies.contract.decisions import Slot
from policies.contract.events import Grid, JobProgress
from policies.contract.values import MINUTE
from policies.grid.store import GridStore
from policies.settings.policy import PolicySettings
from policies.state.attempt_energy import record_progress
from policies.state.pool import PoolState
from policies.state.records import Job

MAX_UNIT_WARNINGS = 4
RETRY_SECONDS = MINUTE  # after an exception in a limit check or in enforcement
DEGRADED_SECONDS = 5 * MINUTE  # how long the `accounting` mode lasts after the latest exception
OPTIONAL_TOTALS = ("measured_kwh", "slowing_saved_kwh", "slowing_saved_kg", "slowing_saved_cost")  # omitted if 0


class Accounting:
    """Stores any exception of a check or update in `error`. A limit check that raised denies the start."""

    def __init__(self, state: PoolState, settings: PolicySettings) -> None:
        self._state = state
        currency = next((line.currency for line in state.accounts.values() if line.currency), None)
        self.store = GridStore(state.name, settings, currency)
        self.power = PowerModel(state)
        self.draws, self.gpu_limits = AttemptDraws(state, self.power), GpuLimits(state)
        self.ledger = Ledger(state, self.store, self.power, self.draws)
        self.archived_usage = ArchivedUsage(state, self.store, self.ledger)
        self.open_usage = OpenUsage(state, self.store, self.ledger)
        self.budgets = BudgetEnforcer(state, self.store, self.power, self.ledger)
        self.power_limits = PowerLimits(state, self.store, self.power, self.draws, self.gpu_limits)
        self.power_limits.lead_seconds = 2 * settings.scheduling.grace
        self.power_model_version = 0  # incremented when a node's fitted power curve changes
        self.error: Exception | None = None
        self._error_time = -math.inf
        self._retry_time = math.inf

    def configure(self, settings: PolicySettings) -> None:
        self.store.apply_settings(settings)
        self.budgets.invalidate_cache()
        self.power_limits.lead_seconds = 2 * settings.scheduling.grace
        self.power_limits.invalidate_cache()

    def observe_grid(self, now: float, events: Iterable[Grid]) -> None:
        try:
            self.store.add_events(now, events)
        except Exception as error:
            self._record_error(now, error)

    def observe_watts(
        self, node_name: str, load: float | None, watts: float | None, gpu_load: float | None = None
    ) -> None:
        """Apply the `cpu`, `watts` and `gpu` metrics of a node. Each is None if the node has no recent sample of it."""
        if (node := self._state.nodes.get(node_name)) is None or node.spec is None:
            return
        if gpu_load is not None:
            self.draws.observe_gpu_load(node.spec, gpu_load)
        if load is None or watts is None:
            return
        previous_curve = self.power.get_curve(node.spec)
        self.power.observe_watts(node_name, load, watts, gpu_load)
        if self.power.get_curve(node.spec) != previous_curve:
            self.power_model_version += 1
            self.power_limits.invalidate_cache()

    def enforce_limits(self, now: float) -> list[LimitAction]:
        """Return the GPU limits, pauses, throttles and power-downs that power limits require at `now`."""
        self._retry_time = math.inf
        if self.error and now >= self._error_time + DEGRADED_SECONDS:
            self.error = None
        actions: list[LimitAction] = []
        try:
            actions.extend(self.power_limits.enforce_limits(now))
        except Exception as error:
            self._record_error(now, error)
        return actions

    def update_totals(self, now: float) -> Iterator[None]:
        """Revise the ledger and recount the budgets. Yields after each job that is recounted."""
        try:
            self.ledger.revise_posted_jobs(now)
            self.archived_usage.revise_profiles(now)
            if self.store.settings.budgets:
                yield from self.budgets.update_usage(now)
        except Exception as error:
            self._record_error(now, error)

    def check_admission(self, now: float, job: Job, region: str, slots: tuple[Slot, ...]) -> PlacementDenial | None:
        """Return a denial if a budget or a power limit forbids placing `job` in `slots`."""
        denial, code = None, "budget"
        try:
            if self.store.settings.budgets:
                denial = self.budgets.check_admission(now, job)
            if denial is None and region in self.store.limits:
                code = "power_limit"
                nodes = [self._state.get_node_spec(slot.node) for slot in slots]
                denial = self.power_limits.check_admission(now, job, region, nodes)
        except Exception as error:
            self._record_error(now, error)
            reason = f"The `{code}` check failed with {type(error).__name__}, so the start is denied."
            denial = PlacementDenial(code, reason, now + RETRY_SECONDS)
        if denial and denial.until:
            self._retry_time = min(self._retry_time, denial.until)
        return denial

    def record_ready(self, now: float, job: Job) -> None:
        """Store `now` as the time at which the parents of `job` finished, unless one is stored or it has started."""
        if not job.attempt and not (job.account and job.account.ready_time):
            self._state.update_account(job, ready_time=now)

    def record_start(self, now: float, job: Job) -> None:
        try:
            self.draws.record_start(job)
            self.ledger.baseline_usage.record_start(job)
            self.power_limits.record_start(job)
            if self.store.settings.budgets:
                self.budgets.record_start(now, job)
        except Exception as error:
            self._record_error(now, error)

    def record_progress(self, now: float, job: Job, event: JobProgress) -> None:
        try:
            record_progress(self._state, job, event, now)
            self.power_limits.update_draw(job)
        except Exception as error:
            self._record_error(now, error)

    def record_stop(self, now: float, job: Job) -> None:
        try:
            self.power_limits.record_stop(job)
            self.draws.record_stop(job)
            self.ledger.record_run(now, job)
        except Exception as error:
            self._record_error(now, error)

    def record_end(self, now: float, job: Job) -> str:
        """Post `job` to the ledger. Return the text for its `end` reason, which is empty if it used no energy."""
        try:
            total = self.ledger.post_job(now, job)
            return reasons.describe_usage(total) if total else ""
        except Exception as error:
            self._record_error(now, error)
            return ""

    def compute_totals(self, now: float) -> dict[str, float]:
        """Apply all pending revisions, and return the pool's energy, carbon and cost by their names in reports."""
        self.ledger.revise_posted_jobs(now, revise_all=True)
        self.archived_usage.revise_profiles(now, revise_all=True)
        total = sum_accounts(self.ledger.compute_lines(now))
        return {
            "energy_kwh": total.kwh,
            "carbon_kg": total.carbon_kg,
            "energy_cost": total.energy_cost,
            "node_cost": total.node_cost,
            "transfer_cost": total.transfer_cost,
            "carbon_saved_kg": total.baseline_carbon_kg - total.carbon_kg,
            "cost_saved": total.baseline_cost - get_total_cost(total),
        } | {name: value for name in OPTIONAL_TOTALS if (value := getattr(total, name))}

    def get_wake_time(self) -> float:
        return min(self._retry_time, self.power_limits.wake_time)

    def get_modes(self) -> dict[str, str]:
        modes = {}
        if self.error:
            name = type(self.error).__name__
            modes["accounting"] = f"{name} in accounting: starts whose limits cannot be checked are denied"
        if self.power_limits.violations:
            modes["power-limit"] = " ".join(self.power_limits.violations.values())
        if self.store.unit_warnings:
            modes["grid-units"] = " ".join(self.store.list_unit_warnings()[:MAX_UNIT_WARNINGS])
        return modes

    def _record_error(self, now: float, error: Exception) -> None:
        """Store `error`, and invalidate the cached sums, which may have missed an update."""
        self.error, self._error_time = error, now
        self._retry_time = min(self._retry_time, now + RETRY_SECONDS)
        self.power_limits.invalidate_cache()
        self.budgets.invalidate_cache()
