"""Ridge regressions fitted at the leads in `KNOTS`, with linear interpolation between them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from forecasting.grid.series import DAY_HOURS, Floats, Indexes

# Features are discontinuous at multiples of 24 hours, where the lag of the same hour grows by a day.
KNOTS = np.array([0, 1, 2, 4, 7, 11, 16, 21, 23, 24, 34, 47, 48, 71, 72, 119])
_RIDGE_PENALTY = 100.0
_RECENT_ERROR_COUNT = 90 * DAY_HOURS
_PRIOR_ERROR_COUNT = 48

DesignFunction = Callable[[Indexes, Indexes], tuple[Floats, Floats]]
"""Maps origins and leads to a base forecast and one row per feature."""


@dataclass(frozen=True)
class LeadRegression:
    """Weights and the 10% and 90% errors for each lead, in units of `scale`."""

    weights: Floats
    errors: Floats
    scale: float

    @classmethod
    def fit(
        cls,
        design: DesignFunction,
        targets: Floats,
        origins: Indexes,
        scale: float,
        *,
        last_lead: int = int(KNOTS[-1]),
        prior: Callable[[Indexes, int], Floats] | None = None,
    ) -> "LeadRegression":
        """Fit on those `origins` whose element of `targets` is not NaN."""
        knots = KNOTS[last_lead >= KNOTS]
        feature_count = len(design(np.array([len(targets) - 2]), knots[:1])[1])
        weights = prior(knots, feature_count) if prior else np.zeros((len(knots), feature_count))
        errors = np.outer(1.28 * np.sqrt(1 - 0.87 ** (knots + 1.0)), [-1.0, 1.0])
        for row, lead in enumerate(knots):
            valid_origins = origins[origins + 1 + lead < len(targets)]
            valid_origins = valid_origins[np.isfinite(targets[valid_origins + 1 + lead])]
            if len(valid_origins):
                base, columns = design(valid_origins, np.full(len(valid_origins), lead))
                residuals = (targets[valid_origins + 1 + lead] - base) / scale - weights[row] @ columns
                correction = _solve_ridge(columns, residuals)
                weights[row] += correction
                errors[row] = _estimate_error_quantiles(residuals - correction @ columns, errors[row], feature_count)
        interpolation = np.array(
            [np.interp(np.arange(last_lead + 1), knots, unit_vector) for unit_vector in np.eye(len(knots))]
        )
        return cls(interpolation.T @ weights, interpolation.T @ errors, scale)

    def predict(self, design: DesignFunction, origins: Indexes, leads: Indexes) -> Floats:
        base, columns = design(origins, leads)
        weights = self.weights[np.minimum(leads, len(self.weights) - 1)]
        return np.asarray(base + self.scale * np.einsum("lf,fl->l", weights, columns))

    def get_error_quantiles(self, leads: Indexes) -> Floats:
        return self.scale * self.errors[np.minimum(leads, len(self.errors) - 1)].T


def _solve_ridge(columns: Floats, target: Floats) -> Floats:
    """Return ridge coefficients for `target`, with one Huber reweighting step to limit the effect of outliers."""
    gram, moment = columns @ columns.T, columns @ target
    penalty = _RIDGE_PENALTY * (np.mean(np.abs(target)) ** 2 + 1e-3) * np.eye(len(columns))
    absolute_errors = np.abs(target - np.linalg.solve(gram + penalty, moment) @ columns)
    limit = 3 * np.median(absolute_errors) + 1e-9
    is_outlier = absolute_errors > limit
    excess = columns[:, is_outlier] * (1 - limit / absolute_errors[is_outlier])
    gram -= excess @ columns[:, is_outlier].T
    return np.asarray(np.linalg.solve(gram + penalty, moment - excess @ target[is_outlier]), np.float64)


def _estimate_error_quantiles(errors: Floats, prior_quantiles: Floats, feature_count: int) -> Floats:
    # In-sample errors understate out-of-sample errors, especially for small samples.
    empirical = np.quantile(errors[-_RECENT_ERROR_COUNT:], [0.1, 0.9]) * (1 + 2 * feature_count / (len(errors) + 200))
    empirical_weight = len(errors) / (len(errors) + _PRIOR_ERROR_COUNT)
    low, high = empirical_weight * empirical + (1 - empirical_weight) * prior_quantiles
    return np.array([min(low, 0.0), max(high, 0.0)])
