"""Decides whether to promote a candidate model, by comparing losses on holdout data."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from forecasting.load.backtest.origins import sample_rolling_origins
from forecasting.load.dimensions import PEAK_RISK, QUANTILE_LEVELS, ContextWindows, Floats, Times, compute_pinball_loss
from forecasting.load.model import Model
from forecasting.load.series import LoadSeries, SeriesPanel
from forecasting.load.training.loop import LEVEL_WEIGHTS, PEAK_WEIGHTS

HOLDOUT_SHARE = 0.2  # the newest part of every series
MAX_WINDOWS = 20_000
MIN_WINDOWS = 200
MIN_GAIN = 0.01
PERIOD_COUNT, MIN_IMPROVED_PERIODS = 8, 6  # guards against a gain from a single incident


@dataclass(frozen=True, slots=True)
class PromotionResult:
    wins: bool
    gain: float  # relative reduction in loss
    windows: int
    reason: str


def evaluate_candidate(
    candidate: Model, incumbent: Model, series: Sequence[LoadSeries], max_windows: int = MAX_WINDOWS
) -> PromotionResult:
    """Compare the losses of `candidate` and `incumbent` on up to `max_windows` from the holdout of `series`."""
    panel = SeriesPanel(series)
    index, known_steps = sample_rolling_origins(panel, HOLDOUT_SHARE, max_windows)
    if len(index) < MIN_WINDOWS:
        return PromotionResult(
            False, 0.0, len(index), f"There are only {len(index)} holdout windows, too few for a comparison."
        )
    windows, targets = panel.build_windows(index, known_steps), panel.get_targets(index, known_steps)
    # Losses are normalized by each metric's range, so that all metrics are comparable with fractions.
    unit = np.array(
        [1 if load_series.fraction else 2 * np.nanmax(np.abs(load_series.values)) + 1e-20 for load_series in series]
    )[index]
    candidate_losses, incumbent_losses = (
        _compute_losses(model, windows, targets) / unit for model in (candidate, incumbent)
    )
    gain = (
        float(1 - candidate_losses.sum() / max(incumbent_losses.sum(), 1e-20))
        if np.isfinite(candidate_losses).all()
        else -1.0
    )
    periods = np.array_split(np.argsort(panel.get_origin_times(index, known_steps), kind="stable"), PERIOD_COUNT)
    improved_periods = sum(bool(candidate_losses[rows].sum() < incumbent_losses[rows].sum()) for rows in periods)
    reason = (
        f"Its loss is {abs(gain):.1%} {'lower' if gain >= 0 else 'higher'} on {len(index):,} holdout windows, "
        f"and it is better in {improved_periods} of {PERIOD_COUNT} periods. "
        f"Promotion requires {MIN_GAIN:.0%} and {MIN_IMPROVED_PERIODS}."
    )
    return PromotionResult(gain >= MIN_GAIN and improved_periods >= MIN_IMPROVED_PERIODS, gain, len(index), reason)


def _compute_losses(model: Model, windows: ContextWindows, targets: Floats) -> Times:
    quantiles, _, peak = model.predict(windows)
    path_loss = np.nanmean(
        compute_pinball_loss(targets[..., None] - quantiles, np.array(QUANTILE_LEVELS)), 1
    ) @ np.array(LEVEL_WEIGHTS)
    return np.asarray(path_loss + PEAK_WEIGHTS[-1] * compute_pinball_loss(np.nanmax(targets, 1) - peak, 1 - PEAK_RISK))
