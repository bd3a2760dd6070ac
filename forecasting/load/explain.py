"""Attribution of a forecast to segments of its series' history."""

from dataclasses import dataclass

import numpy as np

from forecasting.load.analogs import ANALOG_COUNT, ANALOG_NAMES, MAX_SEGMENTS, find_analog_lags
from forecasting.load.dimensions import CONTEXT_STEPS
from forecasting.load.features import BUFFER_STEPS, MEDIAN_SPANS, SMOOTHING_ALPHAS
from forecasting.load.model import Model
from forecasting.load.series import LoadSeries, SeriesPanel

MIN_SHARE = 0.01


@dataclass(frozen=True, slots=True)
class AttributionComponent:
    name: str
    share: float  # weight in the median forecast
    spans: list[tuple[float, float]]  # contributing time ranges, in Unix seconds


def compute_attribution(model: Model, series: LoadSeries) -> list[AttributionComponent]:
    """Return the blend weights of `model` for `series`, averaged over the horizon, in descending order."""
    panel = SeriesPanel([series])
    windows = panel.build_windows(np.zeros(1, np.int64), panel.lengths)
    [(_, _, output)] = model.run_network(windows)
    shares = output.blend[0].mean(0).numpy()
    past, horizon, step = windows.get_context(0, CONTEXT_STEPS), int(panel.horizons[0]), series.step_seconds
    sources, lags = [], np.empty(MAX_SEGMENTS + 1, np.int64)
    for analog, name in enumerate(ANALOG_NAMES):
        count = find_analog_lags(past, analog, step, horizon, lags) if len(past) > MAX_SEGMENTS else 0
        spans = [(series.end - lag * step, series.end - (lag - horizon) * step) for lag in lags[:count].tolist()]
        share = float(shares[2 * analog : 2 * analog + 2].sum())
        if spans:
            sources.append(AttributionComponent(name, share, sorted(spans)))
        else:  # an analog with no segments equals the last value
            shares[2 * ANALOG_COUNT] += share
    recent = [
        ("the last value", 1),
        *((f"a smoothed level of about {round(2 / alpha)} steps", round(2 / alpha)) for alpha in SMOOTHING_ALPHAS),
        *((f"the median of the last {span} steps", span) for span in MEDIAN_SPANS),
        ("the long-run median", BUFFER_STEPS),
        ("an autoregression on the recent past", BUFFER_STEPS),
    ]
    for (name, steps), share in zip(recent, shares[2 * ANALOG_COUNT :].tolist(), strict=True):
        sources.append(AttributionComponent(name, share, [(series.end - min(steps, len(past)) * step, series.end)]))
    return sorted((source for source in sources if source.share >= MIN_SHARE), key=lambda source: -source.share)
