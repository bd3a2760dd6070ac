"""Actual energy, carbon and cost, and their baseline: the same work without deferral, pause or change of region.

A job is posted when it ends. Feeds publish late and revise their values, so the job is measured again whenever a value
in its time range changes, and the difference is posted. `archived_usage` does the same for jobs that have left memory.
"""

import math
from collections import deque
from collections.abc import Callable

from policies.accounting.attempt_draw import AttemptDraws
from policies.accounting.baseline_usage import BaselineUsage
from policies.accounting.power_model import PowerModel, compute_hourly_rent, get_gpu_share
from policies.accounting.run_parts import RunPart, get_ready_time, list_run_parts
from policies.accounting.valuation import SignalIntegral, integrate_signal, is_comparable
from policies.contract.values import DAY, HOUR, MINUTE
from policies.grid.store import GridStore, Signal
from policies.state.accounting_records import AttemptUsage, JobAccount, LedgerAccount, add_account
from policies.state.energy_records import PowerSegment
from policies.state.lateness import get_lateness, get_runtime_overrun
from policies.state.periods import format_date, format_month, get_next_day_start, get_next_month_start
from policies.state.pool import PoolState
from policies.state.records import Job

QUEUED_AFTER_SECONDS = 5 * MINUTE
MAX_COUNTED_SLACK_SECONDS = 5 * DAY  # the planner's horizon
REVISIONS_PER_ROUND = 1_000
MIN_LOSS = 1e-9
NO_SEGMENTS: tuple[PowerSegment, ...] = ()


def split_key(key: str) -> list[str]:
    """Return the period, queue and region of the ledger line `key`, and its user if it has one.

    Names cannot contain a tab.
    """
    return key.split("\t")


def sum_accounts(lines: dict[str, LedgerAccount]) -> LedgerAccount:
    if len(lines) == 1:
        return next(iter(lines.values()))
    total = LedgerAccount()
    for line in lines.values():
        add_account(total, line)
    return total


def get_total_cost(line: LedgerAccount) -> float:
    return line.energy_cost + line.node_cost + line.transfer_cost


def has_less_coverage(revised: LedgerAccount, posted: LedgerAccount) -> bool:
    """Return whether `revised` lacks grid values that `posted` had, as while feeds are replayed after a restart."""
    tolerance_kwh = 1e-9 * posted.kwh
    return max(revised.no_carbon_kwh - posted.no_carbon_kwh, revised.no_price_kwh - posted.no_price_kwh) > tolerance_kwh


def was_queued(job: Job, first_run: AttemptUsage) -> bool:
    """Return whether `job` could not start when it became ready."""
    return first_run.start - first_run.deferred_seconds - get_ready_time(job) > QUEUED_AFTER_SECONDS


def compute_slack(job: Job) -> float:
    """Return the seconds for which the flexible `job` could be deferred when it became ready."""
    slack = MAX_COUNTED_SLACK_SECONDS if job.max_delay is None else min(job.max_delay, MAX_COUNTED_SLACK_SECONDS)
    if job.deadline is None:
        return slack
    return max(min(slack, job.deadline - get_ready_time(job) - (job.runtime_bound or 0.0)), 0.0)


def get_gpu_count(job: Job, run: AttemptUsage) -> float:
    return run.shared_gpus or job.spec.gpu * job.spec.replicas


class Ledger:
    def __init__(self, state: PoolState, store: GridStore, power: PowerModel, draws: AttemptDraws) -> None:
        self._state, self._store, self._power, self._draws = state, store, power, draws
        self.baseline_usage = BaselineUsage(state)
        self.revision_queue: deque[Job] = deque()
        self.earliest_revision_time = math.inf  # of grid values that changed since `ArchivedUsage` last read it
        self._revision_time = -math.inf
        self._owned_regions: tuple[int, set[str]] = -1, set()
        # Jobs that are paused or wait for a retry have used energy that is not posted yet.
        self._unposted_jobs = {
            job.id: job for job in state.jobs.values() if job.end_time is None and job.account and job.account.runs
        }

    def record_run(self, now: float, job: Job) -> None:
        run, account = self._build_run(now, job), job.account
        self._unposted_jobs[job.spec.job] = job
        if account is None:
            self._state.set_account(job, JobAccount(runs=(run,)))
            return
        self._state.update_account(job, runs=(*account.runs, run), is_paused_by_planner=False)
        if account.baseline_region is not None:
            self.baseline_usage.record_stop(job)
            if not run.paused_by_planner:
                self._clear_baseline(job)
        elif run.paused_by_planner:
            end_time = job.placement_time + max((job.expected_runtime or 0.0) - job.progress_seconds, 0.0)
            self._state.update_account(
                job, baseline_region=run.region, baseline_start_time=job.placement_time, baseline_end_time=end_time
            )
            self.baseline_usage.add_baseline_run(job)
            self.baseline_usage.record_stop(job)

    def post_job(self, now: float, job: Job) -> LedgerAccount | None:
        """Add the ended `job` to the ledger. Return its total, or None if it never ran."""
        if (account := job.account) is None:
            return None
        if account.baseline_region is not None:
            self._clear_baseline(job)
        if self._unposted_jobs.pop(job.spec.job, None) is None:
            return None
        if len(account.runs) == 1 and self._store.is_empty and (line := self._post_energy(now, job, account)):
            return line
        lines = self.measure_job(now, job)
        self._post_lines(job, lines)
        return sum_accounts(lines)

    def revise_posted_jobs(self, now: float, revise_all: bool = False) -> None:
        """Remeasure up to `REVISIONS_PER_ROUND` ended jobs whose grid values changed; all if `revise_all`."""
        store, queue = self._store, self.revision_queue
        if store.earliest_revision_time < math.inf and (
            revise_all or (not queue and now >= self._revision_time + MINUTE)
        ):
            for job in reversed(self._state.ended_jobs):
                if job.close_time <= store.earliest_revision_time:
                    break
                queue.append(job)
            self.earliest_revision_time = min(self.earliest_revision_time, store.earliest_revision_time)
            store.earliest_revision_time, self._revision_time = math.inf, now
        if not queue:
            return
        for _ in range(len(queue) if revise_all else min(len(queue), REVISIONS_PER_ROUND)):
            job = queue.popleft()
            if job.account and job.account.posted_lines and self._state.jobs.get(job.id) is job:
                lines, posted_total = self.measure_job(now, job), sum_accounts(job.account.posted_lines)
                revised_total = sum_accounts(lines)
                if revised_total != posted_total and not has_less_coverage(revised_total, posted_total):
                    self._post_lines(job, lines)

    def list_unposted_jobs(self) -> list[Job]:
        """Return the unfinished jobs that have used energy."""
        return list((self._unposted_jobs | self._state.live_jobs).values())

    def compute_lines(self, now: float) -> dict[str, LedgerAccount]:
        """Return every ledger line, including the usage of unfinished jobs until `now`."""
        lines: dict[str, LedgerAccount] = {}
        unfinished = [self.measure_job(now, job) for job in self.list_unposted_jobs()]
        for source in (self._state.accounts, *unfinished):
            for key, line in source.items():
                add_account(lines.setdefault(key, LedgerAccount()), line)
        return lines

    def get_job_usage(self, now: float, job: Job) -> LedgerAccount | None:
        """Return the total of `job` at the latest grid values, until `now`. None if it never ran."""
        if not (lines := self.measure_job(now, job)):
            return None
        total = sum_accounts(lines)
        if job.account and job.account.posted_lines:
            posted = sum_accounts(job.account.posted_lines)
            is_archived = self._state.jobs.get(job.id) is not job  # its `posted_lines` are no longer revised
            if not is_archived or has_less_coverage(total, posted):
                return posted
        return total

    def list_runs(self, now: float, job: Job) -> tuple[AttemptUsage, ...]:
        """Return the attempts of `job`. A live attempt ends at `now`."""
        runs = job.account.runs if job.account else ()
        if job.end_time is None and job.spec.job in self._state.live_jobs:
            return (*runs, self._build_run(now, job))
        return runs

    def measure_job(self, now: float, job: Job, by_day: bool = False) -> dict[str, LedgerAccount]:
        """Return the contribution of `job` to each ledger line until `now`. The periods are months, unless `by_day`."""
        if not (runs := self.list_runs(now, job)):
            return {}
        spec, store = job.spec, self._store
        format_period: Callable[[float], str] = format_date if by_day else format_month
        lines: dict[str, LedgerAccount] = {}
        for part in list_run_parts(job, runs, store.settings, get_next_day_start if by_day else get_next_month_start):
            key = f"{format_period(part.segment.start)}\t{spec.queue}\t{part.run.region}"
            line = lines[key] = lines.get(key) or LedgerAccount(jobs=int(not lines), currency=store.currency)
            self._charge_part(line, now, job, part)
        first_line = next(iter(lines.values()))
        first_line.late_jobs = int(get_lateness(job, now) is not None)
        first_line.understated_jobs = int(get_runtime_overrun(job, now) > 0)
        if not store.is_empty or spec.data:
            total = sum_accounts(lines)
            carbon, cost = total.carbon_kg - total.baseline_carbon_kg, get_total_cost(total) - total.baseline_cost
            first_line.carbon_lost_kg = carbon if carbon > MIN_LOSS else 0.0
            first_line.cost_lost = cost if cost > MIN_LOSS else 0.0
            first_line.planned_kwh = kwh = total.kwh
            first_line.queued_kwh = kwh if was_queued(job, runs[0]) else 0.0
            if job.is_flexible:
                first_line.flexible_kwh, first_line.slack_kwh_s = kwh, kwh * compute_slack(job)
                first_line.runtime_kwh_s = kwh * sum(run.end - run.start for run in runs)
        return lines

    def get_baseline_rent(self, part: RunPart) -> float:
        """Return the hourly rent of the baseline of `part`, which is zero in another region that has owned nodes."""
        rent = part.run.node_cost_per_hour
        if not rent or part.run.region == part.baseline_region:
            return rent
        if self._owned_regions[0] != self._state.nodes_version:
            nodes = (node.spec for node in self._state.nodes.values())
            regions = {node.region for node in nodes if node and not node.price_per_hour}
            self._owned_regions = self._state.nodes_version, regions
        return 0.0 if part.baseline_region in self._owned_regions[1] else rent

    def _clear_baseline(self, job: Job) -> None:
        self.baseline_usage.remove_baseline_run(job)
        self._state.update_account(job, baseline_region=None, baseline_start_time=0.0, baseline_end_time=0.0)

    def _charge_part(self, line: LedgerAccount, now: float, job: Job, part: RunPart) -> None:
        store, run, segment = self._store, part.run, part.segment
        hours, work_hours = (segment.end - segment.start) / HOUR, part.work_seconds / HOUR
        scale = store.settings.get_region(run.region).pue / 1000  # from watts at the node to kilowatts at the meter
        baseline_scale = store.settings.get_region(part.baseline_region).pue / 1000
        kilowatts = segment.watts * scale
        line.kwh += kilowatts * hours
        line.stated_kwh += segment.stated_watts * scale * hours
        line.measured_kwh += segment.measured_watts * scale * hours
        line.core_hours += job.spec.cpu * job.spec.replicas * hours
        line.gpu_hours += get_gpu_count(job, run) * hours
        line.slowing_saved_kwh += segment.saved_watts * baseline_scale * work_hours
        line.transfer_cost += part.transfer_cost
        line.baseline_cost += part.baseline_transfer_cost
        if run.node_cost_per_hour:
            baseline_rent = self.get_baseline_rent(part) * work_hours
            line.node_cost += run.node_cost_per_hour * hours
            line.baseline_cost += baseline_rent
            line.slowing_saved_cost -= baseline_rent * (1 - segment.speed)
        if store.is_empty:
            line.no_carbon_kwh = line.no_price_kwh = line.kwh
            return
        carbon, baseline = self._integrate_part("carbon", now, part)
        line.carbon_kg += kilowatts * carbon.total
        line.no_carbon_kwh += kilowatts * carbon.missing_seconds / HOUR
        line.marginal_kwh += kilowatts * hours if carbon.unit == "marginal" else 0.0
        if baseline is None:
            line.baseline_carbon_kg += kilowatts * carbon.total
        else:
            line.baseline_carbon_kg += segment.watts * baseline_scale * baseline
            line.slowing_saved_kg += segment.saved_watts * baseline_scale * baseline
        price, baseline = self._integrate_part("price", now, part)
        line.energy_cost += kilowatts * price.total
        line.no_price_kwh += kilowatts * price.missing_seconds / HOUR
        if baseline is None:
            line.baseline_cost += kilowatts * price.total
        else:
            line.baseline_cost += segment.watts * baseline_scale * baseline
            line.slowing_saved_cost += segment.saved_watts * baseline_scale * baseline

    def _integrate_part(self, signal: Signal, now: float, part: RunPart) -> tuple[SignalIntegral, float | None]:
        """Return the integral of `signal` over `part`, and over its baseline unless no saving may be claimed."""
        store, regions, start = self._store, (part.run.region, part.baseline_region), part.baseline_start
        actual = integrate_signal(store, signal, regions[0], now, part.segment.start, part.segment.end)
        if actual.missing_seconds or not part.is_shifted:
            return actual, None if actual.missing_seconds else actual.total
        baseline = integrate_signal(store, signal, regions[1], now, start, start + part.work_seconds)
        if baseline.missing_seconds or not is_comparable(store, signal, regions, (actual.unit, baseline.unit)):
            return actual, None
        return actual, baseline.total

    def _build_run(self, now: float, job: Job) -> AttemptUsage:
        spec, account, start_time, end_time = job.spec, job.account, job.attempt_start_time, job.attempt_end_time
        end_time = max(now if end_time is None else end_time, start_time)
        nodes, segments = self._power.list_job_nodes(job), NO_SEGMENTS
        if job.meter is None:
            watts, source = self._draws.estimate_unmetered_draw(job, nodes)
        else:
            first = (segments := self._draws.list_segments(job, start_time, end_time))[0]
            source = "stated" if first.stated_watts else "measured" if first.measured_watts else "modelled"
            watts = sum(part.watts * (part.end - part.start) for part in segments) / (segments[-1].end - first.start)
        baseline_region, deferred_seconds, is_paused = job.region, 0.0, False
        if account is not None:
            is_paused = account.is_paused_by_planner and job.stop_cause in ("paused", "migrated")
            if account.baseline_region is not None:
                baseline_region = account.baseline_region
                deferred_seconds = max(job.placement_time - account.baseline_start_time, 0.0)
        return AttemptUsage(
            job.region,
            start_time,
            end_time,
            watts,
            source,
            compute_hourly_rent(spec, nodes),
            job.stop_cause == "preempted" and not spec.pausable and len(job.finished_replicas) < spec.replicas,
            baseline_region,
            deferred_seconds,
            is_paused,
            segments,
            sum(get_gpu_share(spec, node) for node in nodes) if spec.gpu_memory else 0.0,
        )

    def _post_energy(self, now: float, job: Job, account: JobAccount) -> LedgerAccount | None:
        """Post a `job` with one run in a pool without grid values, unless it has a cost or needs several parts.

        This is the special case of `measure_job` and `_post_lines` that dominates floods of short jobs.
        """
        spec, run, store = job.spec, account.runs[0], self._store
        if run.segments or run.node_cost_per_hour or spec.data or run.end > get_next_month_start(run.start):
            return None
        hours, key = (run.end - run.start) / HOUR, f"{format_month(run.start)}\t{spec.queue}\t{run.region}"
        kwh = run.watts * (store.settings.get_region(run.region).pue / 1000) * hours
        line = LedgerAccount(1, kwh, no_carbon_kwh=kwh, no_price_kwh=kwh, currency=store.currency)
        line.core_hours, line.gpu_hours = spec.cpu * spec.replicas * hours, get_gpu_count(job, run) * hours
        total = self._state.accounts.get(key) or LedgerAccount()
        if run.power_source == "stated":
            line.stated_kwh, total.stated_kwh = kwh, total.stated_kwh + kwh
        elif run.power_source == "measured":
            line.measured_kwh, total.measured_kwh = kwh, total.measured_kwh + kwh
        if get_lateness(job, now) is not None:
            line.late_jobs, total.late_jobs = 1, total.late_jobs + 1
        if get_runtime_overrun(job, now):
            line.understated_jobs, total.understated_jobs = 1, total.understated_jobs + 1
        total.jobs += 1
        total.kwh += kwh
        total.no_carbon_kwh += kwh
        total.no_price_kwh += kwh
        total.core_hours += line.core_hours
        total.gpu_hours += line.gpu_hours
        total.currency = total.currency or line.currency
        self._state.put_account(key, total)
        account.posted_lines = {key: line}
        self._state.set_account(job, account)
        return line

    def _post_lines(self, job: Job, lines: dict[str, LedgerAccount]) -> None:
        assert job.account
        for key, line in (job.account.posted_lines or {}).items():
            self._state.add_to_account(key, line, -1)
        for key, line in lines.items():
            self._state.add_to_account(key, line)
        self._state.update_account(job, posted_lines=lines)
