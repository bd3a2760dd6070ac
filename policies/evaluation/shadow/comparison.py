"""Compares the shadow's decisions with the observed outcomes, job by job.

Both sides use the job's actual runtime and the same power, so they differ only in start time and region.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from policies.accounting.ledger import get_total_cost, sum_accounts
from policies.accounting.pool_accounting import Accounting
from policies.contract.decisions import JobDecision, Place, Reject, Stop
from policies.contract.events import Grid, JobSubmitted, JobUpdated, NodeUp
from policies.contract.values import format_time, parse_time
from policies.evaluation.shadow.executor import STALE_SUBMIT_SECONDS
from policies.evaluation.shadow.observed_outcomes import ObservedOutcome
from policies.evaluation.simulation.report import is_late
from policies.queries import confidence_intervals
from policies.settings.policy import PolicySettings
from policies.state.attempt_energy import record_reading
from policies.state.canary_records import SampleSums
from policies.state.pool import PoolState
from policies.state.records import Job, Node

MEASURES = ("wait_s", "late", "carbon_kg", "cost")
MIN_START_SHIFT_SECONDS = 60.0  # smaller differences count as the same start


class ComparedJob(NamedTuple):
    """One job's submit, observed outcome and shadow decisions."""

    spec: JobSubmitted
    sent_time: float
    updates: Sequence[JobUpdated]
    outcome: ObservedOutcome
    decisions: Sequence[JobDecision]  # the shadow's, in order


class AttemptInterval(NamedTuple):
    region: str | None
    start: float
    end: float


class ShadowComparison:
    def __init__(
        self, pool: str, settings: PolicySettings, nodes: Mapping[str, NodeUp], grid: Iterable[Grid], now: float
    ) -> None:
        self._state, self._nodes, self._now = PoolState(pool), nodes, now
        self._state.nodes = {name: Node(name, spec) for name, spec in nodes.items()}
        self._accounting = Accounting(self._state, settings)
        self._accounting.store.add_events(now, grid)
        self._regions = {node.region for node in nodes.values()}

    def build_report(self, compared_jobs: Iterable[ComparedJob]) -> dict[str, Any]:
        excluded_counts, jobs = Counter[str](), []
        for compared in compared_jobs:
            result = self._compare_job(compared)
            if isinstance(result, str):
                excluded_counts[result] += 1
            else:
                jobs.append(result)
        shifts = [job["start_shift_s"] for job in jobs]
        located = [job for job in jobs if job["real"]["region"]]
        return {
            "pool": self._state.name,
            "compared": len(jobs),
            "left_out": dict(excluded_counts),
            "earlier": sum(shift < -MIN_START_SHIFT_SECONDS for shift in shifts),
            "later": sum(shift > MIN_START_SHIFT_SECONDS for shift in shifts),
            "other_region": sum(job["real"]["region"] != job["shadow"]["region"] for job in located),
            "start_estimated": sum(job["start_estimated"] for job in jobs),
            "currency": self._accounting.store.currency,
            "measures": {name: _summarize_pairs(name, jobs) for name in MEASURES},
            "jobs": jobs,
        }

    def _compare_job(self, compared: ComparedJob) -> dict[str, Any] | str:
        """Return the comparison of the job `compared`, or the reason for excluding it."""
        spec, outcome = compared.spec, compared.outcome
        if not compared.decisions or parse_time(compared.decisions[0].time) > compared.sent_time + STALE_SUBMIT_SECONDS:
            return "submitted while the shadow was away"
        if not outcome.has_finished(spec):
            return "has not finished in reality"
        placements = [decision for decision in compared.decisions if isinstance(decision, Place)]
        if not placements:
            return (
                "rejected by the shadow" if isinstance(compared.decisions[-1], Reject) else "still waits in the shadow"
            )
        shadow_intervals = list(_iterate_shadow_intervals(compared, outcome.compute_work_seconds(spec, self._now)))
        if (
            not shadow_intervals
            or shadow_intervals[-1].end > self._now
            or any(slot.node not in self._nodes for slot in placements[-1].slots)
        ):
            return "has not finished in the shadow"
        real_intervals = [
            AttemptInterval(self._infer_region(spec, attempt.nodes), start, end)
            for start, end, attempt in outcome.list_run_intervals(spec, self._now)
        ]
        real = self._describe_outcome(compared, real_intervals, placements[-1])
        shadow = self._describe_outcome(compared, shadow_intervals, placements[-1])
        return {
            "job": spec.job,
            "real": real,
            "shadow": shadow,
            "start_shift_s": shadow_intervals[0].start - real_intervals[0].start,
            "start_estimated": outcome.last_attempt.start is None,
            "reason": placements[0].reason,
        }

    def _infer_region(self, spec: JobSubmitted, nodes: Sequence[str]) -> str | None:
        """Return the region of `nodes`, else the only region that `spec` allows; None if that is ambiguous."""
        observed_regions = {self._nodes[name].region for name in nodes if name in self._nodes}
        regions = observed_regions or set(spec.regions or ((spec.home,) if spec.home else self._regions))
        return regions.pop() if len(regions) == 1 else None

    def _describe_outcome(
        self, compared: ComparedJob, intervals: list[AttemptInterval], placement: Place
    ) -> dict[str, Any]:
        spec, end = compared.spec, intervals[-1].end
        job = Job(spec, min(spec.time, compared.sent_time), deadline=spec.deadline, max_delay=spec.max_delay)
        for update in sorted(compared.updates, key=lambda update: update.time):
            job.deadline = job.deadline if update.deadline is None else update.deadline
            job.max_delay = job.max_delay if update.max_delay is None else update.max_delay
        has_time_limit = job.deadline is not None or job.max_delay is not None
        return {
            "start": format_time(intervals[0].start),
            "region": intervals[-1].region,
            "wait_s": max(end - job.submit_time - sum(interval.end - interval.start for interval in intervals), 0.0),
            "late": is_late(job, intervals[0].start, end) if has_time_limit else None,
            **self._measure_footprint(job, intervals, placement, compared.outcome),
        }

    def _measure_footprint(
        self, job: Job, intervals: list[AttemptInterval], placement: Place, outcome: ObservedOutcome
    ) -> dict[str, float | None]:
        """Return the carbon and cost of `intervals`. A value is None if a region or grid value is unknown."""
        ledger = self._accounting.ledger
        job.slots, cpu_used = placement.slots, outcome.last_attempt.cpu_used
        job.expected_cores = job.spec.cpu if cpu_used is None else cpu_used
        for region, job.placement_time, end in intervals:
            if region is None:
                return {"carbon_kg": None, "cost": None}
            job.region, job.meter = region, None
            if (event := outcome.build_finish_event(job, end)).energy_kwh is not None:
                record_reading(self._state, job, event, end, is_final=True)
            ledger.record_run(end, job)
        account = sum_accounts(ledger.measure_job(self._now, job))
        return {
            "carbon_kg": None if account.no_carbon_kwh > 1e-6 * account.kwh else account.carbon_kg,
            "cost": None if account.no_price_kwh > 1e-6 * account.kwh else get_total_cost(account),
        }


def _iterate_shadow_intervals(compared: ComparedJob, work_seconds: float) -> Iterator[AttemptInterval]:
    """Yield the shadow attempts of `compared` for a runtime of `work_seconds`, or nothing if they total less."""
    stops = {
        decision.attempt: parse_time(decision.time)
        for decision in reversed(compared.decisions)
        if isinstance(decision, Stop)
    }
    intervals = []
    for placement in (decision for decision in compared.decisions if isinstance(decision, Place)):
        start, stop = parse_time(placement.time), stops.get(placement.attempt, math.inf)
        intervals.append(AttemptInterval(placement.region, start, min(stop, start + work_seconds)))
        if start + work_seconds <= stop:
            yield from intervals
            return
        work_seconds -= (stop - start) * compared.spec.pausable


def _summarize_pairs(name: str, jobs: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the means of measure `name` and their difference's confidence interval, over `jobs` with both values."""
    sums: defaultdict[str, SampleSums] = defaultdict(SampleSums)
    for job in jobs:
        real, shadow = job["real"][name], job["shadow"][name]
        if real is not None and shadow is not None:
            for side, value in (("real", real), ("shadow", shadow), ("difference", shadow - real)):
                sums[side] = sums[side].add_sample(value)
    means = {side: confidence_intervals.compute_mean(sums[side]) for side in ("real", "shadow", "difference")}
    interval = confidence_intervals.compute_mean_interval(sums["difference"])
    if name == "late":
        interval = confidence_intervals.compute_proportion_difference_interval(sums["shadow"], sums["real"])
    return {"jobs": sums["real"].size, **means, "interval": interval}
