"""The usage of unfinished jobs, for queries. It equals the sum of `Ledger.measure_job`, but is computed on arrays.

Each job's parts are cached as rows of numbers that do not depend on the time or on grid values. The scheduler's own
steps do no work for the cache: queries and idle time refresh the rows of changed jobs.
"""

import math
import struct
from collections.abc import Generator, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from policies.accounting.ledger import MIN_LOSS, Ledger, compute_slack, get_gpu_count, was_queued
from policies.accounting.run_parts import list_run_parts
from policies.accounting.valuation import build_signal_curve, is_comparable
from policies.contract.values import DAY, HOUR, MINUTE
from policies.grid.interval_series import Floats
from policies.grid.store import GridStore, Signal
from policies.state.accounting_records import LedgerAccount, add_account
from policies.state.lateness import OVERRUN_TOLERANCE, TOLERANCE_SECONDS, get_lateness, get_runtime_overrun
from policies.state.periods import format_month, get_next_month_start
from policies.state.pool import PoolState
from policies.state.records import Job

JOBS_PER_BATCH = 4_096
MAX_UNCACHED_JOBS = 500  # a query measures all jobs of a smaller pool again
REFRESH_SECONDS_PER_JOB = 0.002  # the power model changes without a change to any job, so all rows expire
FAR_FUTURE_SECONDS = 1_000 * DAY
COUNT_FIELDS = ("jobs", "late_jobs", "understated_jobs")

# `start` to `end` is the part; `end` is infinite if it is in progress. The last four describe the job.
COLUMNS = (
    *("is_first", "line", "route", "start", "end", "work_start", "baseline_start", "is_shifted"),
    *("watts", "measured_watts", "stated_watts", "saved_watts", "speed", "cores", "gpus"),
    *("rent", "baseline_rent", "transfer_cost", "baseline_transfer_cost"),
    *("late_time", "overrun_time", "is_queued", "slack"),
)
_ROW = struct.Struct(f"{len(COLUMNS)}d")
Columns = dict[str, Floats]


class LedgerSnapshot(NamedTuple):
    accounts: dict[str, LedgerAccount]  # by month, queue and region, unfinished jobs included
    open_rows: list[Floats]  # a row for each unfinished job, as from `build_usage_row`


class OpenUsage:
    def __init__(self, state: PoolState, store: GridStore, ledger: Ledger) -> None:
        self._state, self._store, self._ledger = state, store, ledger
        self._rows: dict[str, bytes] = {}  # by job id
        self._line_indexes: dict[str, int] = {}  # by ledger key
        self._route_indexes: dict[tuple[str, str], int] = {}  # by region and baseline region
        self._changed_jobs: dict[str, Job] = {}
        self._expired_ids: list[str] = []
        self._month, self._expiry_time = "", math.inf

    def refresh_rows(self, now: float) -> Iterator[None]:
        """Refresh the rows of changed jobs and expired rows, and yield after each. The caller may stop at any yield."""
        self._track_changes(now)
        if now >= self._expiry_time and not self._expired_ids:
            self._expired_ids = list(self._rows)
            self._expiry_time = now + max(len(self._rows) * REFRESH_SECONDS_PER_JOB, MINUTE)
        while self._changed_jobs or self._expired_ids:
            if self._changed_jobs:
                self._refresh_job(now, self._changed_jobs.popitem()[1])
            elif job := self._state.jobs.get(self._expired_ids.pop()):
                self._refresh_job(now, job)
            yield

    def remove_jobs(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            self._changed_jobs.pop(job.spec.job, None)
            self._rows.pop(job.spec.job, None)

    def snapshot_ledger(self, now: float) -> Generator[None, None, LedgerSnapshot]:
        """Return the ledger until `now`, for the jobs that exist at the first step. Yields between batches."""
        self._track_changes(now)
        snapshot, rows = LedgerSnapshot({}, []), self._rows.copy()
        for key, account in self._state.accounts.items():
            add_account(snapshot.accounts.setdefault(key, LedgerAccount()), account)
        jobs = self._changed_jobs | {job.id: job for job in self._state.list_dirty_jobs()}
        if len(rows) <= MAX_UNCACHED_JOBS:
            jobs |= {job_id: job for job_id in rows if (job := self._state.jobs.get(job_id))}
        for job_id in jobs:
            rows.pop(job_id, None)
        for job in [job for job in jobs.values() if job.end_time is None and job.attempt]:
            self._changed_jobs.pop(job.id, None)
            rows[job.id] = self._refresh_job(now, job) or self._build_rows(now, job)  # it may have ended since
            yield
        totals, values = dict[str, Floats](), iter(rows.values())
        line_count = len(self._line_indexes)
        while batch := list(islice(values, JOBS_PER_BATCH)):
            if packed := b"".join(batch):
                columns = dict(zip(COLUMNS, np.frombuffer(packed).reshape(-1, len(COLUMNS)).T.copy(), strict=True))
                amounts, job_rows = self._measure_rows(now, columns)
                snapshot.open_rows.append(job_rows)
                lines = columns["line"].astype(np.intp)
                for name, column in amounts.items():
                    if column.any():
                        totals[name] = np.add(np.bincount(lines, column, line_count), totals.get(name, 0.0))
            yield
        self._add_totals(snapshot.accounts, totals)
        return snapshot

    def _track_changes(self, now: float) -> None:
        """Start with all unposted jobs, and again in each month, since a row belongs to one month."""
        if self._state.usage_feed is not self._changed_jobs or self._month != format_month(now):
            self._changed_jobs |= {job.spec.job: job for job in self._ledger.list_unposted_jobs()}
            self._state.usage_feed, self._month, self._expiry_time = self._changed_jobs, format_month(now), now + MINUTE

    def _refresh_job(self, now: float, job: Job) -> bytes:
        if job.end_time is not None or not job.attempt:
            self._rows.pop(job.spec.job, None)
            return b""
        rows = self._rows[job.spec.job] = self._build_rows(now, job)
        return rows

    def _build_rows(self, now: float, job: Job) -> bytes:
        if not (runs := self._ledger.list_runs(now, job)):
            return b""
        spec, lines, routes, rows = job.spec, self._line_indexes, self._route_indexes, list[bytes]()
        parts = list_run_parts(job, runs, self._store.settings, get_next_month_start)
        open_part = parts[-1] if spec.job in self._state.live_jobs and job.attempt_end_time is None else None
        slack = compute_slack(job) if job.is_flexible else math.nan
        job_values = _get_late_time(job, now), _get_overrun_time(job, now), was_queued(job, runs[0]), slack
        for part in parts:
            run, segment = part.run, part.segment
            line = lines.setdefault(f"{format_month(segment.start)}\t{spec.queue}\t{run.region}", len(lines))
            route = routes.setdefault((run.region, part.baseline_region), len(routes))
            end = math.inf if part is open_part else segment.end
            rows.append(
                _ROW.pack(
                    *(not rows, line, route, segment.start, end, part.work_start, part.baseline_start, part.is_shifted),
                    *(segment.watts, segment.measured_watts, segment.stated_watts, segment.saved_watts, segment.speed),
                    *(spec.cpu * spec.replicas, get_gpu_count(job, run), run.node_cost_per_hour),
                    *(self._ledger.get_baseline_rent(part), part.transfer_cost, part.baseline_transfer_cost),
                    *job_values,
                )
            )
        return b"".join(rows)

    def _measure_rows(self, now: float, rows: Columns) -> tuple[Columns, Floats]:
        """Return each row's amounts by the field names of `LedgerAccount`, and each job's usage row."""
        starts, route_indexes = rows["start"], rows["route"].astype(np.intp)
        ends = rows["end"] = np.where(np.isinf(rows["end"]), np.maximum(starts, now), rows["end"])
        hours, work_hours = (ends - starts) / HOUR, np.maximum(ends - rows["work_start"], 0) / HOUR
        rows["baseline_end"] = rows["baseline_start"] + work_hours * HOUR
        routes, get_region = list(self._route_indexes), self._store.settings.get_region
        scales = np.array([[get_region(region).pue / 1000 for region in route] for route in routes])
        scale, baseline_scale = scales[:, 0][route_indexes], scales[:, 1][route_indexes]
        kilowatts, saved_kilowatts = rows["watts"] * scale, rows["saved_watts"] * baseline_scale
        baseline_rent = rows["baseline_rent"] * work_hours
        amounts = {
            "kwh": kilowatts * hours,
            "stated_kwh": rows["stated_watts"] * scale * hours,
            "measured_kwh": rows["measured_watts"] * scale * hours,
            "core_hours": rows["cores"] * hours,
            "gpu_hours": rows["gpus"] * hours,
            "slowing_saved_kwh": saved_kilowatts * work_hours,
            "node_cost": rows["rent"] * hours,
            "transfer_cost": rows["transfer_cost"],
        }
        members = {routes[index]: np.flatnonzero(route_indexes == index) for index in np.unique(route_indexes)}
        baseline_kilowatts = rows["watts"] * baseline_scale
        carbon, missing, baseline, is_known, is_marginal = self._integrate_rows("carbon", now, rows, members)
        amounts["carbon_kg"], amounts["no_carbon_kwh"] = kilowatts * carbon, kilowatts * missing / HOUR
        amounts["baseline_carbon_kg"] = np.where(is_known, baseline_kilowatts * baseline, kilowatts * carbon)
        amounts["slowing_saved_kg"] = saved_kilowatts * baseline * is_known
        amounts["marginal_kwh"] = amounts["kwh"] * is_marginal
        price, missing, baseline, is_known, _ = self._integrate_rows("price", now, rows, members)
        amounts["energy_cost"], amounts["no_price_kwh"] = kilowatts * price, kilowatts * missing / HOUR
        amounts["baseline_cost"] = np.where(is_known, baseline_kilowatts * baseline, kilowatts * price)
        amounts["baseline_cost"] += baseline_rent + rows["baseline_transfer_cost"]
        amounts["slowing_saved_cost"] = saved_kilowatts * baseline * is_known - baseline_rent * (1 - rows["speed"])
        return amounts, self._add_job_amounts(now, rows, amounts)

    def _integrate_rows(
        self, signal: Signal, now: float, rows: Columns, members: dict[tuple[str, str], NDArray[np.intp]]
    ) -> tuple[Floats, Floats, Floats, Floats, Floats]:
        """Return each row's integral of `signal`, its missing seconds and its baseline's integral; then whether a
        saving may be claimed, and whether the intensity is marginal.
        """
        actual, missing, baseline, is_known, is_marginal = np.zeros((5, len(rows["start"])))
        for route, indexes in members.items():
            starts, ends = rows["start"][indexes], rows["end"][indexes]
            curve = build_signal_curve(self._store, signal, route[0], now, starts.min(), ends.max())
            totals, gaps = curve.integrate_runs(starts, ends)
            actual[indexes] = baseline[indexes] = totals
            missing[indexes], is_known[indexes], is_marginal[indexes] = gaps, gaps == 0, curve.unit == "marginal"
            if len(indexes := indexes[rows["is_shifted"][indexes] != 0]):
                starts, ends = rows["baseline_start"][indexes], rows["baseline_end"][indexes]
                baseline_curve = build_signal_curve(self._store, signal, route[1], now, starts.min(), ends.max())
                baseline[indexes], gaps = baseline_curve.integrate_runs(starts, ends)
                is_known[indexes] *= (gaps == 0) & is_comparable(
                    self._store, signal, route, (curve.unit, baseline_curve.unit)
                )
        return actual, missing, baseline, is_known, is_marginal

    def _add_job_amounts(self, now: float, rows: Columns, amounts: Columns) -> Floats:
        """Add the amounts that depend on a whole job to its first row. Return each job's usage row."""
        firsts = np.flatnonzero(rows["is_first"])
        cost = amounts["energy_cost"] + amounts["node_cost"] + amounts["transfer_cost"]
        columns = amounts["carbon_kg"], amounts["baseline_carbon_kg"], cost, amounts["baseline_cost"], amounts["kwh"]
        *sums, kwh, runtime = (
            column if len(firsts) == len(column) else np.add.reduceat(column, firsts)
            for column in (*columns, rows["end"] - rows["start"])
        )
        job_amounts = {
            "jobs": np.ones(len(firsts)),
            "late_jobs": now > rows["late_time"][firsts],
            "understated_jobs": now > rows["overrun_time"][firsts],
            "carbon_lost_kg": (loss := sums[0] - sums[1]) * (loss > MIN_LOSS),
            "cost_lost": (loss := sums[2] - sums[3]) * (loss > MIN_LOSS),
        }
        if not self._store.is_empty:
            slack = rows["slack"][firsts]
            flexible_kwh = kwh * ~np.isnan(slack)
            job_amounts |= {"planned_kwh": kwh, "queued_kwh": kwh * rows["is_queued"][firsts]}
            job_amounts |= {"flexible_kwh": flexible_kwh, "runtime_kwh_s": flexible_kwh * runtime}
            job_amounts["slack_kwh_s"] = kwh * np.where(np.isnan(slack), 0.0, slack)
        for name, values in job_amounts.items():
            amounts[name] = np.zeros(len(cost))
            amounts[name][firsts] = values
        return np.column_stack([np.minimum(rows["start"][firsts], now), np.full(len(firsts), now), *sums])

    def _add_totals(self, accounts: dict[str, LedgerAccount], totals: Columns) -> None:
        keys = list(self._line_indexes)
        for name, column in totals.items():
            for index in np.flatnonzero(column).tolist():
                line = accounts.get(keys[index]) or accounts.setdefault(keys[index], LedgerAccount())
                amount = int(column[index]) if name in COUNT_FIELDS else float(column[index])
                setattr(line, name, getattr(line, name) + amount)
                line.currency = line.currency or self._store.currency


def _get_late_time(job: Job, now: float) -> float:
    """Return the time after which `job`, which has started, is late."""
    if get_lateness(job, now) is not None:
        return -math.inf
    return math.inf if job.deadline is None else job.deadline + TOLERANCE_SECONDS


def _get_overrun_time(job: Job, now: float) -> float:
    """Return the time after which `job` has exceeded its stated runtime, by extrapolating its overrun backwards."""
    if not (overrun := get_runtime_overrun(job, now + FAR_FUTURE_SECONDS)):
        return math.inf
    if not (speed := (get_runtime_overrun(job, now + 2 * FAR_FUTURE_SECONDS) - overrun) / FAR_FUTURE_SECONDS):
        return -math.inf
    tolerance = max(TOLERANCE_SECONDS, OVERRUN_TOLERANCE * float(job.spec.runtime or 0))
    return now + FAR_FUTURE_SECONDS - (overrun - tolerance) / speed
