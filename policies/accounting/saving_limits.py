"""Identifies the factor that limits a saving: utilization, job slack, or low variance of the grid signal."""

import math
from collections.abc import Collection

import numpy as np

from policies.contract.values import DAY, HOUR, format_duration
from policies.grid.store import GridStore, Signal
from policies.state.accounting_records import LedgerAccount

SMALL_SAVING_PERCENT = 5.0
HIGH_QUEUED_SHARE = 0.25
LOW_FLEXIBLE_SHARE = 0.5
SHORT_SLACK_SECONDS = 6 * HOUR  # a quarter of the grid's daily cycle
FLAT_GRID_SPREAD = 0.1
MAX_DAYS = 31
MAX_REGIONS = 32
SIGNAL_NAMES: dict[Signal, str] = {"carbon": "carbon intensity", "price": "price"}


def is_saving_small(*saved_percents: float | None) -> bool:
    known = [percent for percent in saved_percents if percent is not None]
    return bool(known) and max(known) < SMALL_SAVING_PERCENT


def describe_saving_limits(
    total: LedgerAccount, store: GridStore, regions: Collection[str], start_time: float, end_time: float
) -> list[str]:
    """Return a sentence for each factor that limits the savings in `total`, or for all three if none is limiting."""
    spreads = {
        name: spread
        for signal, name in SIGNAL_NAMES.items()
        if (spread := _compute_daily_spread(store, signal, regions, start_time, end_time)) is not None
    }
    if not spreads or not total.planned_kwh:
        return []
    queued_share, flexible_share = total.queued_kwh / total.planned_kwh, total.flexible_kwh / total.planned_kwh
    is_slack_short, slack_sentence = True, "Slack: no job has a `deadline` or `max_delay`, so none may be deferred."
    if flexible_share > 1e-9:
        slack, runtime = (seconds / total.flexible_kwh for seconds in (total.slack_kwh_s, total.runtime_kwh_s))
        is_slack_short = flexible_share < LOW_FLEXIBLE_SHARE or slack < max(runtime, SHORT_SLACK_SECONDS)
        slack_sentence = (
            f"Slack: {flexible_share:.0%} of the energy is used by jobs that may be deferred. Weighted by energy, "
            f"they may wait {format_duration(slack)} and run for {format_duration(runtime)}."
        )
    is_flat = max(spreads.values()) < FLAT_GRID_SPREAD
    differences = " and ".join(f"{spread:.0%} below its mean {name}" for name, spread in spreads.items())
    factors = {
        f"Load: {queued_share:.0%} of the energy is used by jobs that had to queue for capacity or a limit.": (
            queued_share >= HIGH_QUEUED_SHARE
        ),
        slack_sentence: is_slack_short,
        f"{'Flat grid' if is_flat else 'Grid'}: an average day's best hour is {differences}.": is_flat,
    }
    return [sentence for sentence, is_limiting in factors.items() if is_limiting] or list(factors)


def _compute_daily_spread(
    store: GridStore, signal: Signal, regions: Collection[str], start_time: float, end_time: float
) -> float | None:
    """Return the daily mean minus the daily minimum of hourly `signal` over `regions`, averaged over the days.

    The result is a fraction of the mean absolute value, or None if there is no data.
    """
    day_count = min(max(math.ceil((end_time - start_time) / DAY), 1), MAX_DAYS)
    first_hour = max(start_time, end_time - day_count * DAY) // HOUR * HOUR
    intensity = store.select_intensity_kind(end_time)
    sources = (store.select_source(signal, region, end_time, intensity) for region in sorted(regions)[:MAX_REGIONS])
    hourly = [
        source.rate * source.feed.values.compute_means(first_hour, HOUR, 24 * day_count).reshape(day_count, 24)
        for source in sources
        if source and source.rate is not None
    ]
    days = np.hstack(hourly) if hourly else np.zeros((0, 1))
    days = days[np.isfinite(days).any(axis=1)]
    if not len(days):
        return None
    scale = float(np.nanmean(np.abs(days)))
    return float(np.mean(np.nanmean(days, axis=1) - np.nanmin(days, axis=1))) / scale if scale else 0.0
