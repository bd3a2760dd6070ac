"""The model of one signal in one region.

Hours with a published price are forecast by a regression that uses it. Those forecasts are appended to the history, and
a second regression forecasts the remaining hours. A third regression corrects a provider's forecast, if there is one;
without training data it returns the provider's values.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from forecasting.grid.features import GridFeatures, PriceFeatures, compute_prior_weights
from forecasting.grid.regression import DesignFunction, LeadRegression
from forecasting.grid.series import (
    DAY_HOURS,
    WEEK_HOURS,
    Floats,
    Indexes,
    compute_seasonal_mean,
    compute_trailing_mean,
    fill_gaps,
    get_known_length,
    slice_with_padding,
)

LOOKBACK_HOURS = 8 * DAY_HOURS  # the largest lag of any feature
_PRICED_HOURS = 48
_FORECAST_HISTORY_HOURS = 9 * WEEK_HOURS
_FIT_HISTORY_HOURS = 104 * WEEK_HOURS


@dataclass(frozen=True)
class SignalHistory:
    """Hourly arrays that share a start at midnight UTC. The last element of `values` is finite."""

    values: Floats
    prices: Floats | None
    provider: Floats | None

    @classmethod
    def from_arrays(
        cls,
        first_hour: int,
        values: Floats,
        prices: Floats | None,
        provider: Floats | None,
        hours: int,
    ) -> "SignalHistory":
        """Return approximately the last `hours` of each array, left-padded with NaN to cover `LOOKBACK_HOURS`."""
        end = get_known_length(values)
        first = max(end - hours, int(np.isfinite(values).argmax()) - LOOKBACK_HOURS)
        first -= (first_hour + first) % DAY_HOURS

        def align_covariate(covariate: Floats | None) -> Floats | None:
            if covariate is None or not np.isfinite(covariate[max(end - DAY_HOURS, 0) :]).any():
                return None
            return slice_with_padding(covariate, first, max(get_known_length(covariate), end))

        return cls(slice_with_padding(values, first, end), align_covariate(prices), align_covariate(provider))

    @cached_property
    def features(self) -> GridFeatures:
        prices = None if self.prices is None else PriceFeatures(fill_gaps(self.prices))
        return GridFeatures(fill_gaps(self.values), prices)


class SignalModel:
    """Fits each regression lazily on the history passed to the constructor."""

    def __init__(self, first_hour: int, values: Floats, prices: Floats | None, provider: Floats | None) -> None:
        self._history = SignalHistory.from_arrays(first_hour, values, prices, provider, _FIT_HISTORY_HOURS)
        is_finite = np.isfinite(self._history.values)
        origins = np.flatnonzero(is_finite)
        self._origins = origins[origins >= max(origins[0] + DAY_HOURS, LOOKBACK_HOURS)]
        series = self._history.values
        daily_change = np.abs(series[DAY_HOURS:] - series[:-DAY_HOURS])
        daily_change = daily_change[np.isfinite(daily_change)]
        mean_change = daily_change.mean() if len(daily_change) >= DAY_HOURS else np.std(series[is_finite])
        self._scale = float(mean_change + 0.01 * np.abs(series[is_finite]).mean() + 1e-9)

    def forecast_quantiles(
        self,
        first_hour: int,
        values: Floats,
        prices: Floats | None,
        provider: Floats | None,
        hours: int,
    ) -> Floats:
        """Return rows p10, p50 and p90 for the `hours` after the last finite element of `values`."""
        history = SignalHistory.from_arrays(first_hour, values, prices, provider, _FORECAST_HISTORY_HOURS)
        leads, known_hours = np.arange(hours), len(history.values)
        priced_hours = 0 if history.prices is None else len(history.prices) - known_hours
        priced_hours = min(priced_hours, _PRICED_HOURS, hours)
        median, errors = (
            np.empty(hours),
            self._base_regression.get_error_quantiles(np.maximum(leads - priced_hours // 2, 0)),
        )
        features = history.features
        if priced_hours:
            priced_leads = leads[:priced_hours]
            design = self._build_design(features, prices_known=True)
            median[:priced_hours] = self._price_regression.predict(
                design, np.full(priced_hours, known_hours - 1), priced_leads
            )
            errors[:, :priced_hours] = self._price_regression.get_error_quantiles(priced_leads)
            features = features.with_appended_values(median[:priced_hours])
        if remaining_hours := hours - priced_hours:
            design = self._build_design(features, prices_known=False)
            origin = np.full(remaining_hours, known_hours + priced_hours - 1)
            median[priced_hours:] = self._base_regression.predict(design, origin, leads[:remaining_hours])
        if history.provider is not None:
            provider_leads = leads[np.isfinite(slice_with_padding(history.provider, known_hours, known_hours + hours))]
            model_forecast = median[provider_leads]
            design = self._build_blend_design(history, lambda *_: model_forecast)
            median[provider_leads] = self._blend_regression.predict(
                design, np.full(len(provider_leads), known_hours - 1), provider_leads
            )
            errors[:, provider_leads] = self._blend_regression.get_error_quantiles(provider_leads)
        return np.array([median + errors[0], median, median + errors[1]])

    def _build_design(self, features: GridFeatures, prices_known: bool) -> DesignFunction:
        return partial(features.build_design, scale=self._scale, prices_known=prices_known)

    @cached_property
    def _base_regression(self) -> LeadRegression:
        design = self._build_design(self._history.features, prices_known=False)
        targets = self._history.values
        return LeadRegression.fit(design, targets, self._origins, self._scale, prior=compute_prior_weights)

    @cached_property
    def _price_regression(self) -> LeadRegression:
        return LeadRegression.fit(
            self._build_design(self._history.features, prices_known=True),
            self._mask_targets(self._history.prices),
            self._origins,
            self._scale,
            last_lead=_PRICED_HOURS - 1,
            prior=compute_prior_weights,
        )

    @cached_property
    def _blend_regression(self) -> LeadRegression:
        predict_base = partial(
            self._base_regression.predict, self._build_design(self._history.features, prices_known=False)
        )
        design = self._build_blend_design(self._history, predict_base)
        targets = self._mask_targets(self._history.provider)
        return LeadRegression.fit(design, targets, self._origins, self._scale)

    def _mask_targets(self, covariate: Floats | None) -> Floats:
        values = self._history.values
        return np.where(np.isfinite(slice_with_padding(covariate, 0, len(values))), values, np.nan)

    def _build_blend_design(
        self, history: SignalHistory, predict_base: Callable[[Indexes, Indexes], Floats]
    ) -> DesignFunction:
        known_hours = len(history.values)
        provider = (
            slice_with_padding(history.provider, 0, known_hours) if history.provider is None else history.provider
        )
        error = np.nan_to_num(history.values - provider[:known_hours])
        daily_error, seasonal_error = compute_trailing_mean(error, DAY_HOURS), compute_seasonal_mean(error, half_life=8)

        def build_design(origin: Indexes, lead: Indexes) -> tuple[Floats, Floats]:
            target = origin + 1 + lead
            provider_forecast = provider[target]
            day = target - DAY_HOURS * (lead // DAY_HOURS + 1)
            rows = [
                predict_base(origin, lead) - provider_forecast,
                error[origin],
                daily_error[origin],
                seasonal_error[day],
            ]
            return provider_forecast, np.array(rows) / self._scale

        return build_design
