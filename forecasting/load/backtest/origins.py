"""Sampling of forecast origins for backtests."""

import numpy as np

from forecasting.load.dimensions import MIN_HISTORY_STEPS, Ints
from forecasting.load.series import SeriesPanel


def sample_rolling_origins(panel: SeriesPanel, share: float, limit: int) -> tuple[Ints, Ints]:
    """Return the series indices and origins of up to `limit` complete windows from the last `share` of each series.

    Sampling is random with a fixed seed, because a constant stride would alias with hourly cycles.
    """
    first = np.maximum(np.ceil((1 - share) * panel.lengths).astype(np.int64), MIN_HISTORY_STEPS)
    counts = np.maximum(panel.lengths - panel.horizons + 1 - first, 0)
    ends, total = counts.cumsum(), int(counts.sum())
    samples = np.random.default_rng(0).choice(total, min(total, 2 * limit), replace=False)
    index = np.searchsorted(ends, samples, "right")
    known_steps = first[index] + samples - (ends - counts)[index]
    is_complete = panel.is_complete(index, known_steps)
    return index[is_complete][:limit], known_steps[is_complete][:limit]
