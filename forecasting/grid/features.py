"""Regression features for an origin (the last observed hour) and a lead (0 is the next hour).

Every feature is a residual from the daily seasonal profile. Zero weights therefore predict the profile, and the prior
weights give a usable forecast without training data.
"""

import numpy as np

from forecasting.grid.series import (
    DAY_HOURS,
    WEEK_HOURS,
    Floats,
    Indexes,
    compute_seasonal_mean,
    compute_trailing_mean,
    standardize_series,
)

_ANGLES = 2 * np.pi * np.arange(DAY_HOURS) / DAY_HOURS
# Scaled by 0.5, which quadruples the ridge penalty on time-of-day interactions.
_TIME_OF_DAY = 0.5 * np.array([f(k * _ANGLES) for k in (1, 2) for f in (np.sin, np.cos)])


def compute_prior_weights(leads: Indexes, feature_count: int) -> Floats:
    """Return prior weights [`leads`, `feature_count`] under which residuals decay within approximately 24 hours."""
    weights = np.zeros((len(leads), feature_count))
    weights[:, 0] = 0.93 ** (leads + 1)
    weights[:, 1] = 0.4 * (1 - weights[:, 0]) * 0.98**leads
    weights[:, 2] = 0.15 * (1 - weights[:, 0]) * 0.98**leads
    return weights


class GridFeatures:
    """Moving averages of a series that has no gaps and starts at midnight UTC."""

    def __init__(self, values: Floats, prices: "PriceFeatures | None") -> None:
        self.values = values
        self.seasonal_profile = compute_seasonal_mean(values, half_life=8)
        self._recent_profile_shift = compute_seasonal_mean(values, half_life=2) - self.seasonal_profile
        self._residual = _compute_residuals(values, self.seasonal_profile)
        self._level = compute_trailing_mean(self.seasonal_profile, DAY_HOURS)
        self._residual_6h = compute_trailing_mean(self._residual, 6)
        self._residual_day = compute_trailing_mean(self._residual, DAY_HOURS)
        self._residual_week = compute_trailing_mean(self._residual, WEEK_HOURS)
        self._weekday = compute_seasonal_mean(self._residual - self._residual_week, half_life=4, period=WEEK_HOURS)
        self._prices = prices

    def with_appended_values(self, values: Floats) -> "GridFeatures":
        return GridFeatures(np.concatenate([self.values, values]), self._prices)

    def build_design(self, origin: Indexes, lead: Indexes, scale: float, prices_known: bool) -> tuple[Floats, Floats]:
        """Return the seasonal profile at hour `origin + 1 + lead`, and one row per feature in units of `scale`."""
        target = origin + 1 + lead
        day = target - DAY_HOURS * (lead // DAY_HOURS + 1)  # latest observed hour with the target's time of day
        week = target - WEEK_HOURS * (lead // WEEK_HOURS + 1)
        residual, profile = self._residual, self.seasonal_profile[day]
        interacting = [
            residual[origin],
            self._residual_day[origin],
            residual[day],
            residual[origin - 1] - residual[origin],
            self._recent_profile_shift[day],
            self._recent_profile_shift[origin - DAY_HOURS],
            self._weekday[week],
            np.full(len(target), 0.5 * scale),
        ]
        additive = [
            residual[origin - 2] - residual[origin - 1],
            self._residual_6h[origin],
            self._residual_week[origin],
            residual[origin - DAY_HOURS],
            residual[day - 1],
            residual[np.minimum(day + 1, origin)],
            residual[day - DAY_HOURS],
            residual[week],
            self._weekday[origin - WEEK_HOURS],
            profile - self._level[origin],
            self.seasonal_profile[day - 1] - profile,
            self.seasonal_profile[origin] - self._level[origin],
        ]
        interacting_rows, additive_rows = np.array(interacting) / scale, np.array(additive) / scale
        if self._prices is not None:
            additive_rows = np.vstack([additive_rows, *self._prices.get_lagged_features(origin, day)])
            if prices_known:
                interacting_rows = np.vstack([interacting_rows, *self._prices.get_target_features(target, day)])
                additive_rows = np.vstack([additive_rows, *self._prices.get_neighborhood_features(origin, target, day)])
        plain_count = len(interacting_rows) + len(additive_rows)
        design = np.empty((plain_count + len(interacting_rows) * len(_TIME_OF_DAY), len(target)))
        np.concatenate([interacting_rows, additive_rows], out=design[:plain_count])
        interactions = design[plain_count:].reshape(len(interacting_rows), len(_TIME_OF_DAY), len(target))
        np.multiply(interacting_rows[:, None], _TIME_OF_DAY.take(target % DAY_HOURS, axis=1), out=interactions)
        return profile, design


class PriceFeatures:
    """Features of day-ahead prices, which encode the market's forecast of wind, solar output and demand."""

    def __init__(self, prices: Floats) -> None:
        self._price = 4 * np.tanh(standardize_series(prices))  # the factor weakens the ridge penalty
        self._seasonal_profile = compute_seasonal_mean(self._price, half_life=8)
        self._residual = _compute_residuals(self._price, self._seasonal_profile)
        self._residual_6h = compute_trailing_mean(self._residual, 6)
        self._residual_day = compute_trailing_mean(self._residual, DAY_HOURS)
        # Later hours reflect the same weather. Beyond the last price, the latest mean residual is repeated.
        extended = np.concatenate([self._residual, np.full(12, self._residual_6h[-1])])
        self._residual_ahead = [compute_trailing_mean(extended, hours)[hours:] for hours in (5, 12)]

    def get_lagged_features(self, origin: Indexes, day: Indexes) -> list[Floats]:
        return [self._residual[origin], self._residual[origin - 1], self._residual_day[origin], self._residual[day]]

    def get_target_features(self, target: Indexes, day: Indexes) -> list[Floats]:
        return [self._price[target] - self._seasonal_profile[day], self._price[target] - self._price[day]]

    def get_neighborhood_features(self, origin: Indexes, target: Indexes, day: Indexes) -> list[Floats]:
        return [
            *(ahead[target] for ahead in self._residual_ahead),
            self._residual[target - 1],
            self._residual[origin + 1],
            self._residual_6h[target],
            self._residual_day[target],
            0.3 * (self._price[target] ** 2 - self._seasonal_profile[day] ** 2),
            self._seasonal_profile[day],
        ]


def _compute_residuals(values: Floats, profile: Floats) -> Floats:
    """Return each value minus the previous day's `profile` at the same hour."""
    residual = np.zeros(len(values))
    residual[DAY_HOURS:] = values[DAY_HOURS:] - profile[:-DAY_HOURS]
    return residual
