"""Forecasts from the end of recorded series."""

from collections.abc import Sequence

import numpy as np

from forecasting.load.dimensions import HYBRID, LAST_VALUE, MIN_HISTORY_STEPS, SES, Floats, Ints
from forecasting.load.fallback import (
    MIN_SMOOTHING_STEPS,
    ExponentialSmoother,
    build_flat_forecast,
    clip_to_range,
    compute_smoothed_levels,
)
from forecasting.load.model import Model
from forecasting.load.series import LoadSeries, SeriesPanel


def forecast_series(series: Sequence[LoadSeries], model: Model) -> tuple[Floats, Floats, Ints]:
    """Return the quantiles, peak and serving model index for each of `series`, at its sampling step."""
    panel = SeriesPanel(series)
    windows = panel.build_windows(np.arange(len(series)), panel.lengths)
    sample_counts = np.add.reduceat(~np.isnan(panel.raw), panel.starts, dtype=np.int64)
    models = np.select(
        [sample_counts >= MIN_HISTORY_STEPS, sample_counts >= MIN_SMOOTHING_STEPS], [HYBRID, SES], LAST_VALUE
    )
    level = windows.last
    if (uses_smoothing := models == SES).any():
        level[uses_smoothing] = compute_smoothed_levels(
            windows.select_rows(uses_smoothing), ExponentialSmoother().fit_alphas(windows.select_rows(uses_smoothing))
        )
    quantiles, _, peak = build_flat_forecast(windows, level)
    uses_network = models == HYBRID
    quantiles[uses_network], _, peak[uses_network] = model.predict(windows.select_rows(uses_network))
    return *clip_to_range(windows, quantiles, peak), models
