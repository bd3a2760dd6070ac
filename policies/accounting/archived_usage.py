"""Moves ended jobs into the ledger's sums, and revises those sums when grid values change.

The sums are kept by date, queue, region and user. Each has a profile of its energy over time, which is valued again
in place of the jobs.
"""

import math
from array import array
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec import structs

from policies.accounting.ledger import Ledger, get_total_cost, has_less_coverage, split_key, sum_accounts
from policies.accounting.run_parts import RunPart, list_run_parts
from policies.accounting.valuation import SignalCurve, build_signal_curve, is_comparable
from policies.contract.values import DAY, HOUR
from policies.grid.interval_series import Floats
from policies.grid.store import GridStore, Signal
from policies.state.accounting_records import EnergyProfile, EnergySeries, LedgerAccount, UsageStep, add_account
from policies.state.periods import format_date, get_next_day_start
from policies.state.pool import PoolState
from policies.state.records import Job, StateChanges
from policies.state.usage_sums import (
    HISTORY_DAYS,
    INTERVAL_SECONDS,
    compact_series,
    list_series_runs,
    sum_by_interval,
)

PROFILES_PER_ROUND = 25
RELATIVE_TOLERANCE = 1e-6  # the intervals of a profile have single precision
MIN_SPREAD_SECONDS = 1e-3
GRID_DEPENDENT_FIELDS = (
    *("carbon_kg", "baseline_carbon_kg", "carbon_lost_kg", "slowing_saved_kg", "no_carbon_kwh", "marginal_kwh"),
    *("energy_cost", "baseline_cost", "cost_lost", "slowing_saved_cost", "no_price_kwh"),
    *("planned_kwh", "queued_kwh", "flexible_kwh", "slack_kwh_s", "runtime_kwh_s"),
)
# The names of a profile's series. The last two are followed by a tab and the baseline's region.
UNSHIFTED, SHIFTED, BASELINE, SLOWING = "unshifted", "shifted", "baseline", "slowing"


class ProfileValue(NamedTuple):
    actual: float
    saved: float | None  # by shifting; None if it cannot be determined
    slowing_saved: float | None
    missing_kwh: float
    unit: str | None


class _ProfileBuilder:
    def __init__(self) -> None:
        self._runs = defaultdict[str, list[float]](list)
        self._end_time = self._baseline_fixed_cost = self._slowing_rent = 0.0

    def add_part(self, part: RunPart, store: GridStore, baseline_rent: float) -> None:
        segment, region, is_shifted = part.segment, part.baseline_region, part.is_shifted
        kilowatts = segment.watts * store.settings.get_region(part.run.region).pue / 1000
        self._runs[SHIFTED if is_shifted else UNSHIFTED] += segment.start, segment.end, kilowatts
        self._end_time = max(self._end_time, segment.end)
        if is_shifted or segment.saved_watts:
            start, end = part.baseline_start, part.baseline_start + part.work_seconds
            scale = store.settings.get_region(region).pue / 1000
            if is_shifted:
                self._runs[f"{BASELINE}\t{region}"] += start, end, segment.watts * scale
            if segment.saved_watts:
                self._runs[f"{SLOWING}\t{region}"] += start, end, segment.saved_watts * scale
        rent = baseline_rent and baseline_rent * part.work_seconds / HOUR
        self._baseline_fixed_cost += rent + part.baseline_transfer_cost
        self._slowing_rent += rent * (1 - segment.speed)

    def build_profile(self) -> EnergyProfile:
        series = {name: compact_series(EnergySeries(array("d", runs).tobytes())) for name, runs in self._runs.items()}
        return EnergyProfile(series, self._end_time, self._baseline_fixed_cost, self._slowing_rent)


def build_usage_row(job: Job, lines: dict[str, LedgerAccount], now: float) -> list[float]:
    """Return the first start and the end of `job`, then its carbon and cost in `lines`, each with its baseline."""
    start = job.account.runs[0].start if job.account and job.account.runs else job.placement_time
    row = [min(start, now), now if job.end_time is None else min(job.end_time, now), 0.0, 0.0, 0.0, 0.0]
    for line in lines.values():
        row[2] += line.carbon_kg
        row[3] += line.baseline_carbon_kg
        row[4] += get_total_cost(line)
        row[5] += line.baseline_cost
    return row


class ArchivedUsage:
    def __init__(self, state: PoolState, store: GridStore, ledger: Ledger) -> None:
        self._state, self._store, self._ledger = state, store, ledger
        self._stale_keys: dict[str, None] = {}
        self._curves: dict[tuple[Signal, str], SignalCurve] = {}  # valid during one call of `revise_profiles`

    def measure_days(self, now: float, job: Job) -> dict[str, LedgerAccount]:
        """Return the contribution of `job` until `now`, by date, queue, region and user."""
        user, account = job.spec.user or "", job.account
        if account and account.posted_lines and len(account.posted_lines) == 1:
            ((key, line),), start = account.posted_lines.items(), account.runs[0].start
            is_current_format = line.core_hours or line.gpu_hours
            if is_current_format and account.runs[-1].list_segments()[-1].end <= get_next_day_start(start):
                return {f"{format_date(start)}{key[7:]}\t{user}": line}
        lines = {f"{key}\t{user}": line for key, line in self._ledger.measure_job(now, job, by_day=True).items()}
        if (
            account
            and account.posted_lines
            and has_less_coverage(sum_accounts(lines), sum_accounts(account.posted_lines))
        ):
            _apportion_posted_lines(account.posted_lines, lines)
        return lines

    def add_jobs(self, now: float, jobs: Sequence[Job]) -> None:
        """Add the ended `jobs` to the sums. Their records must leave the store in the same journal entry."""
        state, store, ledger = self._state, self._store, self._ledger
        lines, builders = (
            defaultdict[str, LedgerAccount](LedgerAccount),
            defaultdict[str, _ProfileBuilder](_ProfileBuilder),
        )
        rows = []
        for job in jobs:
            if not (job.account and (posted_lines := job.account.posted_lines)):
                continue
            day_lines, spec = self.measure_days(now, job), job.spec
            for key, line in day_lines.items():
                add_account(lines[key], line)
            if next(iter(day_lines.values())) is not next(iter(posted_lines.values())):
                for key, line in posted_lines.items():
                    state.add_to_account(key, line, -1)
                for key, line in day_lines.items():
                    state.add_to_account(get_month_key(key), line)
            for part in list_run_parts(job, job.account.runs, store.settings, get_next_day_start):
                key = f"{format_date(part.segment.start)}\t{spec.queue}\t{part.run.region}\t{spec.user or ''}"
                builders[key].add_part(part, store, ledger.get_baseline_rent(part))
            rows.append(build_usage_row(job, day_lines, now))
        profiles = {key: builder.build_profile() for key, builder in builders.items()}
        steps = _sum_steps(np.array(rows), now) if rows else {}
        state.add_usage_sums(
            StateChanges(
                usage_day=int(now // DAY), usage_lines=dict(lines), energy_profiles=profiles, usage_steps=steps
            )
        )
        if ledger.revision_queue:  # it may have contained some of `jobs`
            self._stale_keys |= dict.fromkeys(profiles)

    def revise_profiles(self, now: float, revise_all: bool = False) -> None:
        """Revalue up to `PROFILES_PER_ROUND` profiles whose grid values changed; all if `revise_all`."""
        profiles, revision_time = self._state.usage_sums.profiles, self._ledger.earliest_revision_time
        if revision_time < math.inf:
            self._stale_keys |= {key: None for key, profile in profiles.items() if profile.end_time > revision_time}
            self._ledger.earliest_revision_time = math.inf
        if not self._stale_keys:
            return
        differences = {}
        for _ in range(len(self._stale_keys) if revise_all else min(len(self._stale_keys), PROFILES_PER_ROUND)):
            key = self._stale_keys.popitem()[0]
            if key in profiles and (difference := self._compute_difference(now, key, profiles[key])):
                differences[key] = difference
                self._state.add_to_account(get_month_key(key), difference)
        self._curves.clear()
        self._state.add_usage_sums(StateChanges(usage_lines=differences))

    def _compute_difference(self, now: float, key: str, profile: EnergyProfile) -> LedgerAccount | None:
        """Return the change of the line `key` at the latest grid values, or None if it is negligible."""
        posted, region = self._state.usage_sums.lines[key], split_key(key)[2]
        line, tolerance_kwh = structs.replace(posted), RELATIVE_TOLERANCE * posted.kwh
        runs = {name: list_series_runs(series) for name, series in profile.series.items()}
        # After a restart the feeds are replayed incrementally, which must not reduce the posted coverage.
        if (
            carbon := self._value_profile("carbon", region, now, runs)
        ).missing_kwh <= line.no_carbon_kwh + tolerance_kwh:
            saved = line.baseline_carbon_kg - line.carbon_kg if carbon.saved is None else carbon.saved
            line.carbon_lost_kg = _revise_loss(line.carbon_lost_kg, line.baseline_carbon_kg - line.carbon_kg, saved)
            line.carbon_kg, line.baseline_carbon_kg = carbon.actual, carbon.actual + saved
            line.no_carbon_kwh, line.marginal_kwh = carbon.missing_kwh, line.kwh if carbon.unit == "marginal" else 0.0
            if carbon.slowing_saved is not None:
                line.slowing_saved_kg = carbon.slowing_saved
        if (price := self._value_profile("price", region, now, runs)).missing_kwh <= line.no_price_kwh + tolerance_kwh:
            posted_saving = line.baseline_cost - get_total_cost(line)
            if price.saved is None:
                line.baseline_cost += price.actual - line.energy_cost
            else:
                line.baseline_cost = price.actual + price.saved + profile.baseline_fixed_cost
            line.energy_cost, line.no_price_kwh = price.actual, price.missing_kwh
            line.cost_lost = _revise_loss(line.cost_lost, posted_saving, line.baseline_cost - get_total_cost(line))
            if price.slowing_saved is not None:
                line.slowing_saved_cost = price.slowing_saved - profile.slowing_rent
        amounts = zip(structs.astuple(line), structs.astuple(posted), strict=True)
        if all(new == old or math.isclose(new, old, rel_tol=RELATIVE_TOLERANCE, abs_tol=1e-12) for new, old in amounts):
            return None
        add_account(line, posted, -1)
        line.currency = line.currency or self._store.currency
        return line

    def _value_profile(
        self, signal: Signal, region: str, now: float, runs: dict[str, tuple[Floats, Floats, Floats]]
    ) -> ProfileValue:
        totals, missing_kwh, units = defaultdict[str, float](float), defaultdict[str, float](float), {}
        for name, (starts, ends, kilowatts) in runs.items():
            kind, _, series_region = name.partition("\t")
            curve = self._get_curve(signal, series_region or region, now, starts, ends)
            integrals, missing_seconds = curve.integrate_runs(starts, ends)
            totals[kind] += float(integrals @ kilowatts)
            missing_kwh[kind] += float(missing_seconds @ np.abs(kilowatts)) / HOUR
            units[series_region or region] = curve.unit
        unit = units[region]
        are_comparable = all(is_comparable(self._store, signal, (region, name), (unit, units[name])) for name in units)
        is_saving_known = are_comparable and not (missing_kwh[SHIFTED] or missing_kwh[BASELINE])
        return ProfileValue(
            totals[UNSHIFTED] + totals[SHIFTED],
            totals[BASELINE] - totals[SHIFTED] if is_saving_known else None,
            totals[SLOWING] if is_saving_known and not missing_kwh[SLOWING] else None,
            missing_kwh[UNSHIFTED] + missing_kwh[SHIFTED],
            unit,
        )

    def _get_curve(self, signal: Signal, region: str, now: float, starts: Floats, ends: Floats) -> SignalCurve:
        start, end, curve = starts.min(initial=now), ends.max(initial=now), self._curves.get((signal, region))
        if curve is None or start < curve.times[0] or end > curve.times[-1]:
            curve = build_signal_curve(self._store, signal, region, now, start - DAY, end + HOUR)
            self._curves[signal, region] = curve
        return curve


def get_month_key(key: str) -> str:
    """Return the key in `PoolState.accounts` that the key of a usage line contributes to."""
    period, queue, region, _ = split_key(key)
    return f"{period[:7]}\t{queue}\t{region}"


def _apportion_posted_lines(posted_lines: dict[str, LedgerAccount], day_lines: dict[str, LedgerAccount]) -> None:
    """Set the grid-dependent amounts of `day_lines` to their share of `posted_lines`, by energy."""
    for key, line in day_lines.items():
        if (posted := posted_lines.get(get_month_key(key))) and posted.kwh:
            line.currency = posted.currency
            for name in GRID_DEPENDENT_FIELDS:
                setattr(line, name, getattr(posted, name) * line.kwh / posted.kwh)


def _revise_loss(loss: float, posted_saving: float, revised_saving: float) -> float:
    """Return the losses of a line's jobs, changed by the same amount as its net loss. This is exact for one job."""
    net_loss = max(-revised_saving, 0.0)
    return max(loss + net_loss - max(-posted_saving, 0.0), net_loss)


def _sum_steps(rows: Floats, now: float) -> dict[int, UsageStep]:
    """Return the sums by interval of `rows`, which come from `build_usage_row`."""
    first_time = now - HISTORY_DAYS * DAY
    if not len(rows := rows[(rows[:, 1] > first_time) & rows[:, 2:].any(axis=1)]):
        return {}
    ends = rows[:, 1]
    starts = np.minimum(rows[:, 0], ends - MIN_SPREAD_SECONDS)
    spreads = [sum_by_interval(starts.clip(first_time), ends, column / (ends - starts)) for column in rows[:, 2:].T]
    first, count = spreads[0][0], len(spreads[0][1]) + 1
    end_indexes = (ends // INTERVAL_SECONDS).astype(np.intp) - first
    columns = [np.bincount(end_indexes, column, count) for column in rows[:, 2:].T]
    columns += [np.append(sums, 0.0) for _, sums in spreads]
    return {first + index: tuple(step) for index, step in enumerate(np.column_stack(columns).tolist()) if any(step)}
