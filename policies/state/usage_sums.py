"""What the ledger keeps of archived jobs: sums whose size does not depend on the number of jobs.

The records are immutable, and the journal holds additions to them, so a snapshot needs only a copy of each table.
"""

import math
from collections.abc import Callable
from typing import TypeVar

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from policies.contract.values import DAY, HOUR, MINUTE
from policies.state.accounting_records import EnergyProfile, EnergySeries, LedgerAccount, UsageStep, add_account
from policies.state.periods import format_day
from policies.state.records import StateChanges

K = TypeVar("K")
V = TypeVar("V")
Floats = NDArray[np.float64]

INTERVAL_SECONDS = 5 * MINUTE  # the shortest interval of a grid feed
MAX_EXACT_RUN_BYTES = 32 * 24
REVISION_DAYS = 8  # whole days before the current one
HISTORY_DAYS = 9  # more than the longest time axis of the savings history
DAILY_DETAIL_DAYS = 92  # older days are summed by month


class UsageSums:
    def __init__(self) -> None:
        self.day = 0  # the current day, counted from the Unix epoch
        self.lines: dict[str, LedgerAccount] = {}  # by date or month, queue, region and user
        self.profiles: dict[str, EnergyProfile] = {}  # for the keys of `lines` whose date can still be revised
        self.steps: dict[int, UsageStep] = {}  # by interval index

    @property
    def first_revisable_date(self) -> str:
        return format_day(max(self.day - REVISION_DAYS, 0))

    def apply_changes(self, changes: StateChanges) -> None:
        """Add the sums in `changes`. The result does not depend on whether `usage_day` is applied first or last."""
        if changes.usage_day > self.day:
            self._advance_day(changes.usage_day)
        self._add_lines(changes.usage_lines)
        first_date, first_index = self.first_revisable_date, self._get_first_step_index()
        profiles = {key: profile for key, profile in changes.energy_profiles.items() if key >= first_date}
        _add_values(self.profiles, profiles, _add_profiles)
        steps = {index: step for index, step in changes.usage_steps.items() if index >= first_index}
        _add_values(self.steps, steps, _add_steps)

    def _add_lines(self, lines: dict[str, LedgerAccount]) -> None:
        first_date = self._get_first_detailed_date()
        for key, line in lines.items():
            if key < first_date:
                key = f"{key[:7]}\t{key.partition(chr(9))[2]}"
            self.lines[key] = _add_accounts(self.lines[key], line) if key in self.lines else line

    def _get_first_detailed_date(self) -> str:
        return format_day(max(self.day - DAILY_DETAIL_DAYS, 0))

    def _get_first_step_index(self) -> int:
        return (self.day - HISTORY_DAYS) * DAY // INTERVAL_SECONDS

    def _advance_day(self, day: int) -> None:
        self.day = day
        first_date, first_index = self.first_revisable_date, self._get_first_step_index()
        self.profiles = {key: profile for key, profile in self.profiles.items() if key >= first_date}
        self.steps = {index: step for index, step in self.steps.items() if index >= first_index}
        first_date = self._get_first_detailed_date()
        old_keys = [key for key in self.lines if key < first_date and key[7] == "-"]
        self._add_lines({key: self.lines.pop(key) for key in old_keys})


def merge_usage_changes(changes: StateChanges, additions: StateChanges) -> None:
    """Add the usage sums of `additions` to those of the pending journal entry `changes`."""
    changes.usage_day = max(changes.usage_day, additions.usage_day)
    _add_values(changes.usage_lines, additions.usage_lines, _add_accounts)
    _add_values(changes.energy_profiles, additions.energy_profiles, _add_profiles)
    _add_values(changes.usage_steps, additions.usage_steps, _add_steps)


def list_series_runs(series: EnergySeries) -> tuple[Floats, Floats, Floats]:
    """Return the start, end and kilowatts of each exact run and each interval of `series`."""
    runs, kwh = np.frombuffer(series.runs).reshape(-1, 3), np.frombuffer(series.interval_kwh, np.float32)
    if len(kwh):
        starts = (series.first_interval + np.arange(len(kwh), dtype=np.float64)) * INTERVAL_SECONDS
        kilowatts = kwh.astype(np.float64) * HOUR / INTERVAL_SECONDS
        runs = np.concatenate([runs, np.column_stack([starts, starts + INTERVAL_SECONDS, kilowatts])[kwh != 0]])
    return runs[:, 0], runs[:, 1], runs[:, 2]


def sum_by_interval(starts: Floats, ends: Floats, rates: Floats) -> tuple[int, Floats]:
    """Return the index of the first interval that a run overlaps, and each interval's sum of `rates` times seconds."""
    first = math.floor(starts.min() / INTERVAL_SECONDS)
    count = max(math.ceil(ends.max() / INTERVAL_SECONDS) - first, 1)
    indexes, fractions = np.divmod(np.concatenate([starts, ends]) / INTERVAL_SECONDS - first, 1)
    changes, indexes = np.concatenate([rates, -rates]), indexes.astype(np.intp)
    steps = np.bincount(indexes, changes * (1 - fractions), count + 2)
    steps += np.bincount(indexes + 1, changes * fractions, count + 2)
    sums = steps.cumsum()[:count] * INTERVAL_SECONDS
    # An interval without a run must be exactly zero, or a gap in a feed at that time would count as missing data.
    return first, np.where(np.abs(sums) > 1e-9 * np.abs(sums).max(), sums, 0.0)


def compact_series(series: EnergySeries) -> EnergySeries:
    """Return `series`, with its exact runs summed by interval if they exceed `MAX_EXACT_RUN_BYTES`."""
    if len(series.runs) <= MAX_EXACT_RUN_BYTES:
        return series
    first, kilowatt_seconds = sum_by_interval(*list_series_runs(series))
    return EnergySeries(b"", first, (kilowatt_seconds / HOUR).astype(np.float32).tobytes())


def _add_values(table: dict[K, V], additions: dict[K, V], add: Callable[[V, V], V]) -> None:
    for key, value in additions.items():
        table[key] = add(table[key], value) if key in table else value


def _add_accounts(first: LedgerAccount, second: LedgerAccount) -> LedgerAccount:
    add_account(total := structs.replace(first), second)
    return total


def _add_steps(first: UsageStep, second: UsageStep) -> UsageStep:
    return tuple(map(float.__add__, first, second))


def _add_series(first: EnergySeries, second: EnergySeries) -> EnergySeries:
    runs = np.column_stack(list_series_runs(second)).tobytes() if second.interval_kwh else second.runs
    return compact_series(structs.replace(first, runs=first.runs + runs))


def _add_profiles(first: EnergyProfile, second: EnergyProfile) -> EnergyProfile:
    _add_values(series := dict(first.series), second.series, _add_series)
    return EnergyProfile(
        series,
        max(first.end_time, second.end_time),
        first.baseline_fixed_cost + second.baseline_fixed_cost,
        first.slowing_rent + second.slowing_rent,
    )
