"""Integrates carbon intensity and price over time: for one run, or for arrays of runs.

A gap in a feed is valued at the maximum of the comparable feeds, so that it produces no saving.
"""

from typing import NamedTuple

import numpy as np

from policies.contract.values import HOUR
from policies.grid.interval_series import Floats
from policies.grid.store import FeedSource, GridStore, Signal

MIN_GAP_SECONDS = 1e-3


class SignalIntegral(NamedTuple):
    total: float  # kg or cost per kilowatt
    missing_seconds: float
    unit: str | None


class SignalCurve(NamedTuple):
    """The cumulative integral of a signal, and its cumulative missing seconds, at each of `times`."""

    times: Floats
    totals: Floats  # kg or cost per kilowatt
    missing_seconds: Floats
    unit: str | None

    def integrate_runs(self, starts: Floats, ends: Floats) -> tuple[Floats, Floats]:
        """Return the integral and the missing seconds of each run. The runs must lie within `times`."""
        totals = np.interp(ends, self.times, self.totals) - np.interp(starts, self.times, self.totals)
        if not self.missing_seconds[-1]:
            return totals, np.zeros(len(totals))
        missing = np.interp(ends, self.times, self.missing_seconds) - np.interp(
            starts, self.times, self.missing_seconds
        )
        return totals, np.where(missing > MIN_GAP_SECONDS, missing, 0.0)


def integrate_signal(
    store: GridStore, signal: Signal, region: str, now: float, start: float, end: float
) -> SignalIntegral:
    if (selection := _select_source(store, signal, region, now)) is None:
        return SignalIntegral(0.0, end - start, None)
    source, rate, carry_seconds = selection
    total, missing = source.feed.values.compute_integral(start, end, carry_seconds)
    total = total * rate + (missing * store.get_max_value(signal, source) if missing else 0.0)
    return SignalIntegral(total / HOUR / 1000, missing, source.unit)


def build_signal_curve(
    store: GridStore, signal: Signal, region: str, now: float, start: float, end: float
) -> SignalCurve:
    """Return the curve of `signal` in `region` from `start` to `end`."""
    if (selection := _select_source(store, signal, region, now)) is None:
        return SignalCurve(np.array([start, end]), np.zeros(2), np.array([0.0, end - start]), None)
    source, rate, carry_seconds = selection
    series = source.feed.values
    indexes = series.find_overlapping(start, end)
    starts, ends, values = (
        column[indexes.start : indexes.stop] for column in (series.starts, series.ends, series.values)
    )
    if carry_seconds and series.ends[-1] < end:
        starts.append(series.ends[-1])
        ends.append(series.ends[-1] + carry_seconds)
        values.append(series.values[-1])
    # The steps alternate between a gap, which is usually empty, and a value.
    times = np.concatenate([[start], np.column_stack([starts, ends]).ravel(), [end]]).clip(start, end)
    seconds, rates = np.diff(times), np.full(len(times) - 1, store.get_max_value(signal, source))
    rates[1::2] = np.array(values) * rate
    gap_seconds = seconds.copy()
    gap_seconds[1::2] = 0.0
    totals, missing = (
        np.concatenate([[0.0], steps.cumsum()]) for steps in (seconds * rates / HOUR / 1000, gap_seconds)
    )
    return SignalCurve(times, totals, missing, source.unit)


def is_comparable(store: GridStore, signal: Signal, regions: tuple[str, str], units: tuple[str | None, ...]) -> bool:
    """Return whether a saving may be claimed between `regions`, whose feeds of `signal` have `units`."""
    if signal == "carbon" and units[0] != units[1]:  # average and marginal intensity
        return False
    return regions[0] == regions[1] or not any((signal, region) in store.unit_warnings for region in regions)


def _select_source(store: GridStore, signal: Signal, region: str, now: float) -> tuple[FeedSource, float, float] | None:
    """Return the feed, its conversion rate, and the seconds for which its last value extends; None without a feed."""
    source = store.select_source(signal, region, now)
    rate = 1.0 if signal == "carbon" else source and source.rate
    if source is None or rate is None:
        return None
    ends, stale_after = source.feed.values.ends, store.settings.planner.stale_after
    return source, rate, stale_after if ends and now <= ends[-1] + stale_after else 0.0
