"""Incremental queries of the ledger: its totals, their history, and usage by group and period."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np
from msgspec.structs import asdict, replace

from policies.accounting.archived_usage import build_usage_row, get_month_key
from policies.accounting.ledger import split_key
from policies.accounting.open_usage import LedgerSnapshot
from policies.contract.values import HOUR, format_time
from policies.grid.interval_series import Floats
from policies.queries.carbon_queries import build_savings_report, summarize_account
from policies.queries.incremental import BATCH_SIZE, IncrementalQuery, iter_batches
from policies.queries.read_models.carbon import (
    REPORT_GROUPS,
    CumulativeUsage,
    SavingsHistory,
    SavingsReport,
    UsageReport,
    UsageRow,
)
from policies.queries.read_models.common import OMITTED
from policies.scheduler.cycle import Scheduler
from policies.settings.queue_validation import is_within_queue
from policies.state.accounting_records import LedgerAccount, add_account
from policies.state.usage_sums import INTERVAL_SECONDS

HISTORY_STEPS_SECONDS = (INTERVAL_SECONDS, 900, HOUR)
MAX_HISTORY_POINTS = 200
HISTORY_FIELDS = ("carbon_kg", "baseline_carbon_kg", "cost", "baseline_cost")
MIN_REMAINDER_SHARE = 1e-6


def snapshot_ledger(scheduler: Scheduler, now: float) -> IncrementalQuery[LedgerSnapshot]:
    return scheduler.accounting.open_usage.snapshot_ledger(now)


def get_pool_savings(scheduler: Scheduler, now: float) -> IncrementalQuery[SavingsReport]:
    snapshot = yield from snapshot_ledger(scheduler, now)
    yield
    return build_savings_report(scheduler, now, snapshot.accounts)


def get_queue_savings(scheduler: Scheduler, now: float, snapshot: LedgerSnapshot, queue: str) -> SavingsReport:
    """Return the savings of `queue` and its descendants, with their budgets and those of its ancestors."""
    accounts = {key: account for key, account in snapshot.accounts.items() if is_within_queue(split_key(key)[1], queue)}
    report = build_savings_report(scheduler, now, accounts)
    report.budgets = [
        budget
        for budget in report.budgets
        if is_within_queue(budget.queue, queue) or is_within_queue(queue, budget.queue)
    ]
    return report


def get_savings_history(scheduler: Scheduler, now: float) -> IncrementalQuery[SavingsHistory]:
    state, field_count = scheduler.state, len(HISTORY_FIELDS)
    ended_jobs = [job for job in state.ended_jobs if state.jobs.get(job.spec.job) is job]
    steps = np.array([(index, *step) for index, step in state.usage_sums.steps.items()]).reshape(
        -1, 1 + 2 * field_count
    )
    snapshot = yield from snapshot_ledger(scheduler, now)
    job_rows = [np.zeros((0, 2 + field_count))]
    for jobs in iter_batches(ended_jobs):
        rows = [build_usage_row(job, lines, now) for job in jobs if job.account and (lines := job.account.posted_lines)]
        job_rows.append(np.array(rows).reshape(-1, 2 + field_count))
        yield
    step_starts = np.minimum(steps[:, :1] * INTERVAL_SECONDS, now)
    ended = np.concatenate([*job_rows, np.hstack([step_starts, step_starts, steps[:, 1 : 1 + field_count]])])
    ended = ended[ended[:, 2:].any(axis=1)]
    first_time = min(ended[:, 1].min(initial=now), (ended_jobs and ended_jobs[0].end_time) or now)
    start, step = _choose_time_axis(first_time, now)
    step_count = int((now - start) // step) + 1 if ended_jobs or state.digest.has_retained_jobs else 0
    columns = np.zeros((step_count, field_count))
    if step_count:
        np.add.at(columns, ((ended[:, 1] - start) // step).astype(int).clip(0, step_count - 1), ended[:, 2:])
    total = build_savings_report(scheduler, now, snapshot.accounts)
    accrued = np.hstack([step_starts, np.minimum(step_starts + INTERVAL_SECONDS, now), steps[:, 1 + field_count :]])
    cumulative = yield from _accumulate_usage(np.concatenate([*job_rows, accrued, *snapshot.open_rows]), total, now)
    series = dict(zip(HISTORY_FIELDS, columns.round(6).T.tolist(), strict=True))
    return SavingsHistory(format_time(start), step, cumulative=cumulative, total=total, **series)


def _choose_time_axis(first_time: float, now: float) -> tuple[float, int]:
    """Return a start time and a step in seconds for a time axis from `first_time` to `now`.

    The axis is limited to `MAX_HISTORY_POINTS` steps, plus one for aligning the start time to the step.
    """
    steps = (step for step in HISTORY_STEPS_SECONDS if now - first_time <= step * MAX_HISTORY_POINTS)
    step = next(steps, HISTORY_STEPS_SECONDS[-1])
    return max(first_time, now - step * MAX_HISTORY_POINTS) // step * step, step


def _accumulate_usage(usage: Floats, total: SavingsReport, now: float) -> IncrementalQuery[CumulativeUsage]:
    """Return, at each time, `total` minus the later `usage`. Each row is distributed uniformly over its interval."""
    start, step = _choose_time_axis(usage[:, 0].min(initial=now), now)
    times = np.append(np.arange(start, now - 1, step), now)
    values = np.tile([float(getattr(total, field)) for field in HISTORY_FIELDS], (len(times), 1))
    for offset in range(0, len(usage), BATCH_SIZE):
        batch = usage[offset : offset + BATCH_SIZE]
        durations = np.maximum(batch[:, 1] - batch[:, 0], 1e-3)
        values -= ((batch[:, 1] - times[:, None]) / durations).clip(0, 1) @ batch[:, 2:]
        yield
    return CumulativeUsage([format_time(time) for time in times.tolist()], *values.T.tolist())


def get_usage_report(
    scheduler: Scheduler, now: float, groups: Sequence[str], since: str | None, until: str | None
) -> IncrementalQuery[UsageReport]:
    """Return the usage by `groups`, which are among `REPORT_GROUPS`, from the date `since` to the date `until`."""
    state, accounting, totals = scheduler.state, scheduler.accounting, _UsageTotals(groups, since, until)
    remainders = {key: replace(line) for key, line in state.accounts.items() if totals.overlaps_month(key[:7])}
    posted_kwh = {key: line.kwh for key, line in remainders.items()}
    archived_lines, unposted_jobs = iter(state.usage_sums.lines.copy().items()), accounting.ledger.list_unposted_jobs()
    posted = [(job, job.account.posted_lines) for job in state.ended_jobs if job.account and job.id in state.jobs]
    while batch := list(islice(archived_lines, BATCH_SIZE)):
        for key, line in batch:
            if remainder := remainders.get(get_month_key(key)):
                add_account(remainder, line, -1)
                totals.add_line(key, line)
        yield
    for _, lines in posted:
        for key in (lines or {}).keys() & remainders.keys():
            add_account(remainders[key], (lines or {})[key], -1)
    for job in [*(job for job, _ in posted), *unposted_jobs]:
        for key, line in accounting.archived_usage.measure_days(now, job).items():
            totals.add_line(key, line)
        yield
    # Jobs that expired without being archived, as under an earlier version, are known only by month and not by user.
    for key, remainder in remainders.items():
        if remainder.jobs or remainder.kwh > MIN_REMAINDER_SHARE * posted_kwh[key]:
            totals.add_line(f"{key}\t", remainder)
    rows = []
    for names, account in sorted(totals.accounts.items()):
        fields: dict[str, Any] = dict.fromkeys(REPORT_GROUPS, OMITTED) | {
            group: name or None for group, name in zip(groups, names, strict=True)
        }
        rows.append(UsageRow(**asdict(summarize_account(account)), **fields))
        yield
    notes = [
        f"{kwh:,.6g} kWh of {month} is recorded only by month, and is left out. Select the whole month to include it."
        for month, kwh in sorted(totals.omitted_kwh.items())
    ]
    return UsageReport(state.name, list(groups), since, until, rows, summarize_account(totals.total), notes)


class _UsageTotals:
    """Sums usage lines by `groups`. Dates are ISO strings, which compare like the dates."""

    def __init__(self, groups: Sequence[str], since: str | None, until: str | None) -> None:
        self._groups, self._since, self._until = groups, since or "", until or "9999-99-99"
        self.accounts = defaultdict[tuple[str, ...], LedgerAccount](LedgerAccount)
        self.total = LedgerAccount()
        self.omitted_kwh = defaultdict[str, float](float)  # by month

    def overlaps_month(self, month: str) -> bool:
        return self._since[:7] <= month and f"{month}-01" < self._until

    def add_line(self, key: str, line: LedgerAccount) -> None:
        period, queue, region, user = split_key(key)
        month = period[:7]
        if period != month:
            if not self._since <= period < self._until:
                return
        elif not (self._since <= f"{month}-01" and month < self._until[:7]):
            self.omitted_kwh[month] += line.kwh
            return
        names = {"queue": queue, "user": user, "region": region, "month": month}
        add_account(self.accounts[tuple(names[group] for group in self._groups)], line)
        add_account(self.total, line)
