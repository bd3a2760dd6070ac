"""Stores each region's carbon, price and power limit feeds, and selects the usable ones."""

import math
from collections import defaultdict
from collections.abc import Iterable
from datetime import datetime
from itertools import chain
from typing import Literal, NamedTuple
from zoneinfo import ZoneInfo

from msgspec import structs

from policies.contract.events import Grid
from policies.contract.values import DAY, HOUR, MINUTE, format_duration
from policies.grid.interval_series import IntervalSeries
from policies.grid.unit_checks import check_carbon_unit, check_highest_price, check_price_unit
from policies.settings.carbon import QUARTER_HOURS_PER_DAY, CarbonSettings, RegionSettings

Signal = Literal["carbon", "price"]

SIGNALS: tuple[Signal, ...] = ("carbon", "price")
MAX_REGIONS = 2_000
CLOCK_SKEW_SECONDS = 5 * MINUTE
_QUARTER_HOUR_SECONDS = DAY // QUARTER_HOURS_PER_DAY


def clamp_issue_time(event: Grid, arrival_time: float) -> Grid:
    """Return `event` with a `time` of at most `arrival_time`, so that a later correction takes precedence.

    An event without `start` keeps its interval, unless its `time` is within `CLOCK_SKEW_SECONDS` of `arrival_time`,
    which is treated as the current time.
    """
    if event.time <= arrival_time:
        return event
    keeps_interval = event.start is None and event.time > arrival_time + CLOCK_SKEW_SECONDS
    return structs.replace(event, time=arrival_time, start=event.time if keeps_interval else event.start)


class SignalFeed:
    """One signal of one region, in one kind of intensity or one currency."""

    def __init__(self) -> None:
        self.values = IntervalSeries()
        self.provider_forecast = IntervalSeries()  # past carbon forecasts, kept to measure the provider's error
        self.observed_until = -math.inf
        self.max_value = -math.inf


class FeedSource(NamedTuple):
    feed: SignalFeed
    unit: str | None  # the kind of intensity, or the currency
    rate: float | None  # conversion to the pool's unit; None if not comparable


class GridStore:
    def __init__(self, pool: str, settings: CarbonSettings, currency: str | None = None) -> None:
        self._pool, self._first_currency = pool, currency
        self.feeds: dict[Signal, dict[str, dict[str | None, SignalFeed]]] = {"carbon": {}, "price": {}}
        self.limits: dict[str, IntervalSeries] = {}
        self.version = self.limits_version = 0
        self.earliest_revision_time = math.inf  # of values changed since the ledger last read it
        self._last_cleanup_time = -math.inf
        self.unit_warnings: dict[tuple[Signal, str], str] = {}  # by signal and region
        self.apply_settings(settings)

    def apply_settings(self, settings: CarbonSettings) -> None:
        self.settings = settings
        self._tariffs: defaultdict[str, SignalFeed] = defaultdict(SignalFeed)
        self._has_tariffs = any(region.tariff for region in settings.regions.values())
        self.unit_warnings.clear()
        self._check_units(self.list_regions())
        self.version += 1

    @property
    def currency(self) -> str | None:
        return self.settings.currency or self._first_currency

    @property
    def is_empty(self) -> bool:
        return not (self.feeds["carbon"] or self.feeds["price"] or self._has_tariffs)

    def list_regions(self) -> set[str]:
        tariffs = (name for name, region in self.settings.regions.items() if region.tariff)
        return {*self.feeds["carbon"], *self.feeds["price"], *self.limits, *tariffs}

    def add_events(self, now: float, events: Iterable[Grid]) -> None:
        changed_regions: dict[str, None] = {}
        for event in events:
            if event.scope == "pool" and event.pool != self._pool:
                continue
            event = clamp_issue_time(event, now)
            changed_regions[event.region] = None
            start = event.time if event.start is None else event.start
            if event.carbon is not None:
                self._put_value("carbon", event.kind, event, start, event.carbon)
            if event.price is not None:
                self._first_currency = self._first_currency or event.currency
                self._put_value("price", event.currency, event, start, event.price)
            if (
                event.power_limit is not None
                and event.pool == self._pool
                and _can_store_region(self.limits, event.region)
            ):
                limits = self.limits.setdefault(event.region, IntervalSeries())
                limits.put_interval(start, start + event.duration, event.power_limit, event.time)
                self.limits_version += 1
            self.version += 1
        self._check_units(changed_regions)
        if abs(now - self._last_cleanup_time) >= HOUR:
            self._last_cleanup_time = now
            feeds = [feed for regions in self.feeds.values() for units in regions.values() for feed in units.values()]
            for stored_series in (
                *self.limits.values(),
                *(series for feed in feeds for series in (feed.values, feed.provider_forecast)),
            ):
                stored_series.drop_expired(now)

    def list_unit_warnings(self) -> list[str]:
        """Return a sentence for each feed or tariff whose values are probably in another unit."""
        return [
            f"{warning[0].upper()}{warning[1:]}. If the values are right, set `regions.{region}.check_units = false`."
            for (_, region), warning in sorted(self.unit_warnings.items())
        ]

    def _check_units(self, regions: Iterable[str]) -> None:
        for region in regions:
            for signal in SIGNALS:
                if warning := self._check_unit(signal, region):
                    self.unit_warnings[signal, region] = warning
                else:
                    self.unit_warnings.pop((signal, region), None)

    def _check_unit(self, signal: Signal, region: str) -> str | None:
        region_settings = self.settings.get_region(region)
        if not region_settings.check_units:
            return None
        if signal == "price" and region_settings.tariff:
            return check_highest_price(region, max(abs(period.price) for period in region_settings.tariff))
        feeds = [feed for feed in self.feeds[signal].get(region, {}).values() if feed.values.ends]
        if (feed := max(feeds, key=lambda feed: feed.values.ends[-1], default=None)) is None:
            return None
        if signal == "carbon":
            return check_carbon_unit(region, feed.values, feed.max_value)
        return check_price_unit(region, feed.values)

    def _has_plausible_feed(self, signal: Signal) -> bool:
        """Return whether some region's `signal` has no unit warning. Otherwise all share a unit and can be ranked."""
        tariffs = (name for name, region in self.settings.regions.items() if region.tariff and signal == "price")
        return any((signal, region) not in self.unit_warnings for region in chain(self.feeds[signal], tariffs))

    def _put_value(self, signal: Signal, unit: str | None, event: Grid, start: float, value: float) -> None:
        regions, end = self.feeds[signal], start + event.duration
        if (feed := regions.get(event.region, {}).get(unit)) is None:
            if not _can_store_region(regions, event.region):
                return
            feed = regions.setdefault(event.region, {})[unit] = SignalFeed()
        feed.values.put_interval(start, end, value, event.time)
        if signal == "carbon" and (start > event.time or end > event.time + HOUR):
            feed.provider_forecast.put_interval(max(start, event.time), end, value, event.time)
        if start <= event.time:
            feed.observed_until = max(feed.observed_until, min(end, event.time + HOUR))
        feed.max_value = max(feed.max_value, value)
        self.earliest_revision_time = min(self.earliest_revision_time, start)

    def is_fresh(self, feed: SignalFeed, now: float) -> bool:
        return bool(feed.values.find_overlapping(now - self.settings.planner.stale_after, now + HOUR))

    def select_intensity_kind(self, now: float) -> str:
        """Return the kind of intensity that ranks regions: `planner.intensity`, unless only the other kind is fresh."""
        preferred = self.settings.planner.intensity
        fresh_kinds = {
            kind for units in self.feeds["carbon"].values() for kind, feed in units.items() if self.is_fresh(feed, now)
        }
        return preferred if preferred in fresh_kinds or not fresh_kinds else str(fresh_kinds.pop())

    def select_source(self, signal: Signal, region: str, now: float, intensity: str | None = None) -> FeedSource | None:
        """Return the feed for `signal` in `region`, preferring fresh and then comparable feeds, or None."""
        if signal == "price" and (region_settings := self.settings.get_region(region)).tariff:
            return FeedSource(_extend_tariff(self._tariffs[region], region_settings, now), self.currency, 1.0)
        sources = [
            FeedSource(
                feed, unit, self._get_conversion_rate(signal, unit, intensity or self.settings.planner.intensity)
            )
            for unit, feed in self.feeds[signal].get(region, {}).items()
        ]
        if len(sources) > 1:
            sources.sort(
                key=lambda source: (
                    not self.is_fresh(source.feed, now),
                    source.rate is None,
                    -source.feed.observed_until,
                )
            )
        return sources[0] if sources else None

    def get_max_value(self, signal: Signal, reference: FeedSource) -> float:
        """Return the maximum value of `signal` over the feeds that are comparable with `reference`."""
        feeds = [(unit, feed) for units in self.feeds[signal].values() for unit, feed in units.items()]
        if signal == "carbon":
            return max(feed.max_value for unit, feed in feeds if unit == reference.unit)
        rates = [(self._get_conversion_rate(signal, unit, ""), feed) for unit, feed in feeds]
        return max((rate * feed.max_value for rate, feed in rates if rate is not None), default=0.0)

    def get_exclusion_reason(self, signal: Signal, region: str, now: float, intensity: str) -> str | None:
        """Return why `region` cannot be ranked on `signal`, or None if it can."""
        source = self.select_source(signal, region, now, intensity)
        if source is None:
            return f"{region} has no {signal} feed"
        if not self.is_fresh(source.feed, now):
            latest = source.feed.values.get_latest_value(now)
            detail = (
                f"its last value ended {format_duration(now - latest[1])} ago" if latest else "it has no value for now"
            )
            return f"the {signal} feed of {region} is stale ({detail})"
        if source.rate is None and signal == "carbon":
            return f"{region} reports {source.unit} intensity, which is not ranked against {intensity}"
        if source.rate is None:
            return f"{region} is priced in {source.unit}, and `rates` does not convert that to {self.currency}"
        if (warning := self.unit_warnings.get((signal, region))) and self._has_plausible_feed(signal):
            return warning
        return None

    def _get_conversion_rate(self, signal: Signal, unit: str | None, intensity: str) -> float | None:
        if signal == "carbon":
            return 1.0 if unit == intensity else None
        return 1.0 if unit is None or unit == self.currency else self.settings.rates.get(unit)


def _can_store_region(
    regions: dict[str, IntervalSeries] | dict[str, dict[str | None, SignalFeed]], region: str
) -> bool:
    return region in regions or len(regions) < MAX_REGIONS


def _extend_tariff(feed: SignalFeed, region: RegionSettings, now: float) -> SignalFeed:
    """Expand the tariff into `feed` for 60 days around `now`. Stepping in UTC handles daylight saving changes."""
    series, today = feed.values, int(now // DAY) * DAY
    if series.ends and series.starts[0] <= now < series.ends[-1] - 22 * DAY:
        return feed
    weekly_prices = {quarter: period.price for period in region.tariff for quarter in period.list_quarter_hours()}
    zone, run_start, price = ZoneInfo(region.timezone), 0, math.nan
    first, stop = max(today - 60 * DAY, 0), today + 60 * DAY
    for time in range(first, stop + 1, _QUARTER_HOUR_SECONDS):
        local_time = datetime.fromtimestamp(time, zone)
        current_price = weekly_prices[
            local_time.weekday() * QUARTER_HOURS_PER_DAY + local_time.hour * 4 + local_time.minute // 15
        ]
        if current_price != price or time == stop:
            if time > first:
                series.put_interval(run_start, time, price, now)
            run_start, price = time, current_price
    series.drop_expired(now)
    feed.max_value = max(weekly_prices.values())
    return feed
