"""The planner's objective for each region and future slot, and its underlying carbon and price forecasts."""

import math
from collections.abc import Sequence

import numpy as np

from policies.grid.forecasts import GridForecastCache, SignalForecast
from policies.grid.interval_series import Floats
from policies.grid.store import GridStore, Signal
from policies.settings.carbon import HORIZON_SLOTS

DEFAULT_PRICE_PER_MWH = 100.0  # weighs rental and transfer costs if no price is known
_LAST_TIME = HORIZON_SLOTS - 1e-6
_MEAN_OF_QUANTILES = np.array([0.3, 0.4, 0.3])


class RegionalSignal:
    """The forecast of one signal in every region. `values` is NaN for a region without a fresh feed."""

    def __init__(
        self, signal: Signal, regions: Sequence[str], store: GridStore, forecasts: GridForecastCache, now: float
    ) -> None:
        planner_settings, intensity = store.settings.planner, store.select_intensity_kind(now)
        self.values = np.full((len(regions), HORIZON_SLOTS), math.nan)
        self.hedged_values = self.values.copy()
        self.forecasts: dict[int, SignalForecast] = {}
        self.units: list[str | None] = [None] * len(regions)
        self.rates = [1.0] * len(regions)
        self.exclusion_reasons = [store.get_exclusion_reason(signal, region, now, intensity) for region in regions]
        self.is_ranked = np.array([reason is None for reason in self.exclusion_reasons], np.bool_)
        magnitudes = np.full(len(regions), math.nan)
        for index, region in enumerate(regions):
            source = store.select_source(signal, region, now, intensity)
            if source and store.is_fresh(source.feed, now):
                forecast = self.forecasts[index] = forecasts.get_forecast(
                    signal, region, source, now, planner_settings.slot, HORIZON_SLOTS
                )
                quantiles, rate = forecast.quantiles, 1.0 if source.rate is None else source.rate
                # Price distributions are skewed, and cost depends on the mean, not the median.
                self.values[index] = rate * (quantiles[1] if signal == "carbon" else _MEAN_OF_QUANTILES @ quantiles)
                self.hedged_values[index] = self.values[index] + rate * planner_settings.hedge * (
                    quantiles[2] - quantiles[1]
                )
                magnitudes[index], self.rates[index] = rate * forecast.mean_magnitude, rate
                self.units[index] = store.currency if signal == "price" and source.rate is not None else source.unit
        self.is_fresh = np.isfinite(magnitudes)
        self.mean_magnitude = max(float(magnitudes[self.is_ranked].mean()), 1e-3) if self.is_ranked.any() else None
        self._region_magnitudes = np.maximum(magnitudes, 1e-3)
        self._views: dict[int, tuple[memoryview, memoryview]] = {}  # of a region's values and their prefix sums

    def normalize_values(self, pue: Floats) -> Floats:
        """Return hedged values times `pue`, divided by the mean magnitude.

        Unranked regions are offset above all ranked regions.
        """
        scale = np.where(self.is_ranked, self.mean_magnitude or 1.0, self._region_magnitudes)
        relative = self.hedged_values / scale[:, None] * pue[:, None]
        relative[~self.is_fresh] = 0
        if not self.is_ranked.all():
            ceiling = relative[self.is_ranked].max() + 0.05 if self.is_ranked.any() else 0.5
            relative[~self.is_ranked] += ceiling - relative[~self.is_ranked].min(axis=1, keepdims=True)
        return np.asarray(relative)

    def compute_mean(self, region: int, start: float, stop: float) -> float | None:
        """Return the mean in `region` from slot `start` to `stop`, clipped to the horizon; None without a feed."""
        if region not in self.forecasts:
            return None
        if (views := self._views.get(region)) is None:
            views = self._views[region] = self.values[region].data, self.values[region].cumsum().data
        values, sums = views
        if stop > _LAST_TIME:
            start, stop = min(start, HORIZON_SLOTS - 1), _LAST_TIME
        first, last = int(start), int(stop)
        if stop <= first + 1:
            return values[first]
        before = sums[first] - (first + 1 - start) * values[first]
        return (sums[last] - (last + 1 - stop) * values[last] - before) / (stop - start)


class ObjectiveForecast:
    """`signal` is the objective per kilowatt-slot, about 1 on average. `money_weight` is that per currency unit."""

    def __init__(
        self, regions: Sequence[str], store: GridStore, forecasts: GridForecastCache, now: float, rent_per_kwh: float
    ) -> None:
        """`rent_per_kwh` is the pool's node rental cost divided by the nodes' maximum energy use."""
        settings = store.settings
        self.regions, self.slot_seconds, self.rent_per_kwh = list(regions), settings.planner.slot, rent_per_kwh
        self.index = {region: index for index, region in enumerate(regions)}
        self.first_slot = math.floor(now / self.slot_seconds)
        self.carbon, self.price = (
            RegionalSignal(signal, regions, store, forecasts, now) for signal in ("carbon", "price")
        )
        self.pues = [settings.get_region(region).pue for region in regions]
        self.pue = np.array(self.pues)
        electricity = (self.price.mean_magnitude or DEFAULT_PRICE_PER_MWH) / 1000
        weights = settings.objective
        self.carbon_weight = weights.carbon * bool(self.carbon.is_fresh.any())
        self.cost_weight = weights.cost * bool(self.price.is_fresh.any() or rent_per_kwh)
        total = self.carbon_weight + self.cost_weight or 1.0
        self.money_weight = weights.cost / total / ((electricity + rent_per_kwh) * self.slot_seconds / 3600)
        self.carbon_term = self.carbon_weight / total * self.carbon.normalize_values(self.pue)
        self.price_term = (
            self.cost_weight
            / total
            * electricity
            / (electricity + rent_per_kwh)
            * self.price.normalize_values(self.pue)
        )
        self.signal = self.carbon_term + self.price_term
        self._mean_signals: tuple[Floats, dict[int, list[float]]] = self.signal, {}
        self.has_signal = (self.carbon.is_fresh & (weights.carbon > 0)) | (self.price.is_fresh & (weights.cost > 0))
        terms = ((self.carbon, weights.carbon, store.feeds["carbon"]), (self.price, weights.cost, store.feeds["price"]))
        self._incomplete_signals = [
            regional_signal
            for regional_signal, weight, feeds in terms
            if weight and (feeds or regional_signal.is_fresh.any()) and any(regional_signal.exclusion_reasons)
        ]

    def get_mean_signals(self, slot_count: float) -> list[float]:
        """Return the mean of `signal` in each region over the first `slot_count` slots, rounded up."""
        if self._mean_signals[0] is not self.signal:
            self._mean_signals = self.signal, {}
        means, count = self._mean_signals[1], math.ceil(slot_count)
        if count not in means:
            means[count] = (self.signal[:, :count].sum(axis=1) / min(count, HORIZON_SLOTS)).tolist()
        return means[count]

    def describe_exclusions(self, regions: Sequence[str] | None) -> str:
        """Return a sentence that lists the unusable feeds of `regions` (None for all), or "" if there are none."""
        if not self._incomplete_signals:
            return ""
        indexes = (
            range(len(self.regions))
            if regions is None
            else [self.index[region] for region in regions if region in self.index]
        )
        reasons = [
            reason
            for regional_signal in self._incomplete_signals
            for index in indexes
            if (reason := regional_signal.exclusion_reasons[index])
        ]
        if not reasons:
            return ""
        suffix = f"; and {len(reasons) - 4} more" if len(reasons) > 4 else ""
        return f"Not ranked: {'; '.join(reasons[:4])}{suffix}."
