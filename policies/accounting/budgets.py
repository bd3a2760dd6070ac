"""Monthly carbon and cost budgets by queue. When one is exhausted, the queue's jobs wait for the next month."""

import math
from collections.abc import Iterator
from typing import Any

from policies.accounting.actions import PlacementDenial
from policies.accounting.ledger import Ledger, get_total_cost, split_key
from policies.accounting.power_model import PowerModel, compute_hourly_rent
from policies.contract.values import DAY, HOUR, MINUTE
from policies.grid.store import GridStore, Signal
from policies.state.accounting_records import LedgerAccount
from policies.state.periods import format_month, get_next_month_start
from policies.state.pool import PoolState
from policies.state.records import Job


class BudgetEnforcer:
    def __init__(self, state: PoolState, store: GridStore, power: PowerModel, ledger: Ledger) -> None:
        self._state, self._store, self._power, self._ledger = state, store, power, ledger
        self._usage: dict[str, tuple[float, float]] = {}  # kg and cost, including the rest of live attempts
        self._usage_month = ""
        self._next_update_time = -math.inf
        self._posted_keys: tuple[tuple[int, str], dict[str, list[str]]] = (-1, ""), {}

    def invalidate_cache(self) -> None:
        self._next_update_time, self._usage_month, self._posted_keys = -math.inf, "", ((-1, ""), {})

    def check_admission(self, now: float, job: Job) -> PlacementDenial | None:
        """Return a denial if a budget of the queue of `job` is exhausted. Gold and already started jobs are exempt."""
        if job.spec.tier == "gold" or job.attempt:
            return None
        for queue in self._get_budget_queues(job.spec.queue):
            if self._usage_month != format_month(now):
                self._get_usage(now)
            # `_usage` is up to a minute old, and a job that ended since may have exceeded its estimate.
            carbon, cost = map(max, self._usage[queue], self._get_posted_usage(queue))
            budget = self._store.settings.budgets[queue]
            for used, limit, unit in ((carbon, budget.carbon_kg, "kg CO2e"), (cost, budget.cost, self._store.currency)):
                if limit is not None and used >= limit:
                    description = f"{used:,.2f} of its {limit:,g} {unit or 'in cost'}"
                    reason = f"Queue {queue} has used or committed {description} for {format_month(now)}."
                    return PlacementDenial("budget", reason, get_next_month_start(now))
        return None

    def record_start(self, now: float, job: Job) -> None:
        if self._usage_month and self._get_budget_queues(job.spec.queue):
            self._add_usage(self._usage, job.spec.queue, *self._estimate_remaining_usage(now, job))

    def update_usage(self, now: float) -> Iterator[None]:
        """Recompute the usage of each budget, at most once per minute. Yields after each unfinished job."""
        if now < self._next_update_time:
            return
        month, usage = format_month(now), dict.fromkeys(self._store.settings.budgets, (0.0, 0.0))
        self._add_lines(usage, month, self._state.accounts)
        for job in self._ledger.list_unposted_jobs():
            if self._get_budget_queues(job.spec.queue):
                self._add_lines(usage, month, self._ledger.measure_job(now, job))
                if job.id in self._state.live_jobs:
                    self._add_usage(usage, job.spec.queue, *self._estimate_remaining_usage(now, job))
                yield
        self._usage, self._usage_month = usage, month
        self._next_update_time = min(now + MINUTE, get_next_month_start(now))

    def describe_usage(self, now: float) -> list[dict[str, Any]]:
        usage = self._get_usage(now) if self._store.settings.budgets else {}
        return [
            {
                "queue": queue,
                "month": format_month(now),
                "carbon_kg": usage[queue][0],
                "carbon_budget_kg": budget.carbon_kg,
                "cost": usage[queue][1],
                "cost_budget": budget.cost,
            }
            for queue, budget in self._store.settings.budgets.items()
        ]

    def _get_usage(self, now: float) -> dict[str, tuple[float, float]]:
        for _ in self.update_usage(now):
            pass
        return self._usage

    def _get_budget_queues(self, queue: str) -> list[str]:
        """Return those of `queue` and its ancestors that have a budget."""
        components = queue.split("/")
        paths = ("/".join(components[:depth]) for depth in range(1, len(components) + 1))
        return [path for path in paths if path in self._store.settings.budgets]

    def _get_posted_usage(self, queue: str) -> tuple[float, float]:
        accounts = self._state.accounts
        if self._posted_keys[0] != (version := (len(accounts), self._usage_month)):
            self._posted_keys = version, {}
            for key in accounts:
                month, line_queue = split_key(key)[:2]
                for path in self._get_budget_queues(line_queue) if month == self._usage_month else ():
                    self._posted_keys[1].setdefault(path, []).append(key)
        lines = [accounts[key] for key in self._posted_keys[1].get(queue, ())]
        return sum(line.carbon_kg for line in lines), sum(get_total_cost(line) for line in lines)

    def _add_lines(self, usage: dict[str, tuple[float, float]], month: str, lines: dict[str, LedgerAccount]) -> None:
        for key, line in lines.items():
            line_month, queue = split_key(key)[:2]
            if line_month == month:
                self._add_usage(usage, queue, line.carbon_kg, get_total_cost(line))

    def _add_usage(self, usage: dict[str, tuple[float, float]], queue: str, carbon: float, cost: float) -> None:
        for path in self._get_budget_queues(queue):
            usage[path] = usage[path][0] + carbon, usage[path][1] + cost

    def _estimate_remaining_usage(self, now: float, job: Job) -> tuple[float, float]:
        """Return the kg and cost that `job` will use after `now` at current rates, over at most one day."""
        seconds = (job.expected_runtime or HOUR) - job.progress_seconds - (now - job.attempt_start_time)
        hours, nodes = min(max(seconds, 0), DAY) / HOUR, self._power.list_job_nodes(job)
        kilowatts = self._power.estimate_draw(job.spec, job.expected_cores, nodes)[0] / 1000
        kwh = kilowatts * self._store.settings.get_region(job.region).pue * hours

        def get_rate(signal: Signal) -> float:
            source = self._store.select_source(signal, job.region, now)
            latest = source and source.feed.values.get_latest_value(now)
            return latest[0] * (1.0 if signal == "carbon" else source.rate or 0.0) / 1000 if source and latest else 0.0

        return kwh * get_rate("carbon"), kwh * get_rate("price") + compute_hourly_rent(job.spec, nodes) * hours
