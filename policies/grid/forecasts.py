"""Carbon and price forecasts per slot: feed values where known, and the grid model's forecast elsewhere."""

import math
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from policies.contract.values import HOUR
from policies.grid.interval_series import RETENTION_SECONDS, Floats
from policies.grid.store import FeedSource, GridStore, Signal, SignalFeed

MIN_HISTORY_HOURS = 24  # required before the model is used
WARM_UP_HOURS = 7 * 24


class GridForecastModel(Protocol):
    """Maps hourly arrays from `start` (NaN if unknown) to p10, p50 and p90 rows for the hours after `history`."""

    def carbon(
        self,
        region: str,
        start: float,
        history: ArrayLike,
        steps: int,
        prices: ArrayLike | None = None,
        provider: ArrayLike | None = None,
    ) -> Floats: ...

    def price(self, region: str, start: float, history: ArrayLike, steps: int) -> Floats: ...


class SignalForecast(NamedTuple):
    quantiles: Floats  # p10, p50 and p90 in the feed's own unit, for each step
    known_step_count: int  # leading steps covered by the feed
    is_modelled: bool
    mean_magnitude: float  # mean absolute value over the last week and known future hours


class _HourlyForecast(NamedTuple):
    key: tuple[int, ...]
    first_hour: int
    quantiles: Floats


class GridForecastCache:
    def __init__(self, store: GridStore, model: GridForecastModel | None) -> None:
        self._store, self._model = store, model
        self._hourly_cache: dict[tuple[Signal, str], _HourlyForecast] = {}
        self._step_cache: dict[tuple[Signal, str, float], tuple[tuple[int, ...], SignalForecast]] = {}

    def get_forecast(
        self, signal: Signal, region: str, source: FeedSource, now: float, step_seconds: float, step_count: int
    ) -> SignalForecast:
        """Return `step_count` steps, starting with the step that contains `now`. The feed of `source` must be fresh."""
        hour, feed = int(now // HOUR), source.feed
        price_feeds = self._store.feeds["price"].get(region, {}).values() if signal == "carbon" else ()
        price_feed = max(price_feeds, key=lambda candidate: len(candidate.values.ends), default=None)
        key = (id(feed), feed.values.version, price_feed.values.version if price_feed else 0, step_count, hour)
        cached = self._step_cache.get((signal, region, step_seconds))
        if cached is None or cached[0] != key:
            cached = (
                key,
                self._compute_forecast(
                    signal, region, feed, price_feed, now, step_seconds, step_count + round(HOUR / step_seconds)
                ),
            )
            self._step_cache[signal, region, step_seconds] = cached
        offset, forecast = int(now % HOUR // step_seconds), cached[1]
        return SignalForecast(
            forecast.quantiles[:, offset : offset + step_count],
            max(forecast.known_step_count - offset, 0),
            forecast.is_modelled,
            forecast.mean_magnitude,
        )

    def _compute_forecast(
        self,
        signal: Signal,
        region: str,
        feed: SignalFeed,
        price_feed: SignalFeed | None,
        now: float,
        step_seconds: float,
        step_count: int,
    ) -> SignalForecast:
        hour, steps_per_hour = int(now // HOUR), round(HOUR / step_seconds)
        hour_count = math.ceil(step_count / steps_per_hour)
        known = feed.values.compute_means(hour * HOUR, step_seconds, step_count)
        is_known = np.isfinite(known)
        week = feed.values.compute_means((hour - WARM_UP_HOURS) * HOUR, HOUR, WARM_UP_HOURS + hour_count)
        history_hours = int(np.isfinite(week[:WARM_UP_HOURS]).sum())
        quantiles = np.array([known, known, known])
        is_modelled = (
            self._model is not None
            and history_hours >= MIN_HISTORY_HOURS
            and (signal == "carbon" or not is_known.all())
        )
        if is_modelled and signal == "carbon":
            hourly, correction = self._forecast_carbon(region, feed, price_feed, hour, hour_count)
            quantiles += correction.repeat(steps_per_hour, axis=1)[:, :step_count]
            quantiles = np.maximum(
                np.where(is_known, quantiles, hourly.repeat(steps_per_hour, axis=1)[:, :step_count]), 0
            )
        elif is_modelled:
            hourly = self._forecast_price(region, feed, hour, hour_count)
            if history_hours < WARM_UP_HOURS:  # during warm-up, floor the forecast at the previous day's prices
                hourly = np.fmax(hourly, np.where(np.isfinite(hourly), week[WARM_UP_HOURS - 24 : -24], np.nan))
            quantiles = np.where(is_known, quantiles, hourly.repeat(steps_per_hour, axis=1)[:, :step_count])
        _fill_unknown_steps(quantiles, feed, now, self._store.settings.planner.stale_after)
        mean_magnitude = (
            float(np.nanmean(np.abs(week))) if np.isfinite(week).any() else float(np.abs(quantiles[1]).mean())
        )
        return SignalForecast(
            quantiles, step_count if is_known.all() else int(is_known.argmin()), is_modelled, mean_magnitude
        )

    def _forecast_carbon(
        self, region: str, feed: SignalFeed, price_feed: SignalFeed | None, hour: int, hour_count: int
    ) -> tuple[Floats, Floats]:
        """Return the model's hourly quantiles from `hour`, and their difference from the provider's forecast."""
        assert self._model
        first_hour = _get_first_hour(feed, hour)
        is_hour_observed = feed.observed_until > hour * HOUR + 1
        history = feed.values.get_hourly_means(first_hour, hour + is_hour_observed)
        prices, provider_forecast = (
            series.get_hourly_means(first_hour, hour + hour_count) if series and series.ends else None
            for series in (price_feed and price_feed.values, feed.provider_forecast)
        )
        name = f"{region}/{id(feed)}" if len(self._store.feeds["carbon"][region]) > 1 else region
        quantiles = np.full((3, hour_count), history[-1])
        quantiles[:, is_hour_observed:] = self._model.carbon(
            name, first_hour * HOUR, history, hour_count - is_hour_observed, prices, provider_forecast
        )
        correction = (
            np.zeros((3, hour_count))
            if provider_forecast is None
            else np.nan_to_num(quantiles - provider_forecast[-hour_count:])
        )
        correction[:, :is_hour_observed] = 0
        return quantiles, correction

    def _forecast_price(self, region: str, feed: SignalFeed, hour: int, hour_count: int) -> Floats:
        """Return hourly quantiles from `hour`, NaN up to the last known price. Cached per feed version and day."""
        assert self._model
        key, cached = (id(feed), feed.values.version, hour_count), self._hourly_cache.get(("price", region))
        if cached is None or cached.key != key or not 0 <= hour - cached.first_hour <= 24:
            first_hour, latest = _get_first_hour(feed, hour), feed.values.get_latest_value((hour + hour_count) * HOUR)
            assert latest
            end_hour = min(math.ceil(latest[1] / HOUR), hour + hour_count)
            history, steps = feed.values.get_hourly_means(first_hour, end_hour), hour + hour_count + 24 - end_hour
            quantiles = np.hstack(
                [
                    np.full((3, max(end_hour - hour, 0)), np.nan),
                    self._model.price(region, first_hour * HOUR, history, steps),
                ]
            )
            cached = self._hourly_cache["price", region] = _HourlyForecast(key, hour, quantiles[:, -hour_count - 24 :])
        return cached.quantiles[:, hour - cached.first_hour :][:, :hour_count]


def _get_first_hour(feed: SignalFeed, hour: int) -> int:
    return max(int(feed.values.starts[0] // HOUR), hour - RETENTION_SECONDS // HOUR)


def _fill_unknown_steps(quantiles: Floats, feed: SignalFeed, now: float, stale_after: float) -> None:
    """Fill NaNs in `quantiles`: leading steps with the feed's latest value, and other steps with the maximum median."""
    is_known = np.isfinite(quantiles[1])
    if is_known.all():
        return
    first_known, latest = int(is_known.argmax()) if is_known.any() else len(is_known), feed.values.get_latest_value(now)
    if latest and (latest[1] > now - stale_after or not is_known.any()):
        quantiles[:, :first_known] = latest[0]
    else:
        quantiles[:, :first_known] = quantiles[:, first_known : first_known + 1] if is_known.any() else feed.max_value
    quantiles[:] = np.where(np.isfinite(quantiles), quantiles, np.nanmax(quantiles[1]))
