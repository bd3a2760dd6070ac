"""Network inputs, shared by training and serving.

Values are centered on the last observation, divided by the recent volatility and transformed by asinh, so the inputs
are invariant to a metric's unit and level.
"""

from typing import NamedTuple

import numpy as np

from forecasting.load.analogs import (
    ANALOG_COUNT,
    BLOCK_WIDTH,
    CHANNEL_COUNT,
    MAX_SEGMENTS,
    TRAIT_COUNT,
    compute_mean_distance,
    sort_columns,
    write_analogs,
)
from forecasting.load.dimensions import CONTEXT_STEPS, ContextWindows, Flags, Floats, Ints, Times
from forecasting.load.jit import compile_fastmath

RECENT_STEPS = 64
SMOOTHING_ALPHAS = (0.6, 0.3, 0.15, 0.05)
MEDIAN_SPANS = (3, 7, 16)
CHANGE_LAGS = (1, 2, 3, 4, 6, 12, 24, 60)
BUFFER_STEPS = MAX_SEGMENTS * BLOCK_WIDTH  # input length of the order statistics and the autoregression
AR_ORDER = 12
MIN_SCALE = 2e-4  # of the metric's range

# The summary starts with level estimates, each a constant forecast: the last value, smoothed values,
# recent medians, and the median of the buffer.
LEVEL_COUNT = 1 + len(SMOOTHING_ALPHAS) + len(MEDIAN_SPANS) + 1
SUMMARY_SIZE = 104


class LoadFeatures(NamedTuple):
    summary: Floats  # [series, SUMMARY]
    recent: Floats  # [series, RECENT]
    traits: Floats  # [series, ECHOES, TRAITS]
    paths: Floats  # [series, step, ECHOES, CHANNELS]
    linear: Floats  # [series, step], an autoregression's forecast
    last: Floats
    scale: Floats
    unit: Floats  # the metric's range: 1 for a fraction


INPUT_NAMES = LoadFeatures._fields[:5]


def features(windows: ContextWindows, horizon: int) -> LoadFeatures:
    """Return the network inputs for `windows`, all of which have a horizon of `horizon` steps."""
    count = len(windows.end)
    shapes = [
        (SUMMARY_SIZE,),
        (RECENT_STEPS,),
        (ANALOG_COUNT, TRAIT_COUNT),
        (horizon, ANALOG_COUNT, CHANNEL_COUNT),
        (horizon,),
        (),
        (),
        (),
    ]
    out = LoadFeatures(*(np.zeros((count, *shape), np.float32) for shape in shapes))
    _write_features(*ContextWindows._make(map(np.ascontiguousarray, windows)), *out)
    for inputs in out[: len(INPUT_NAMES)]:
        np.arcsinh(inputs, out=inputs)
    return out


@compile_fastmath
def _write_features(
    values: Floats,
    start: Ints,
    end: Ints,
    step_seconds: Times,
    fraction: Flags,
    summary: Floats,
    recent: Floats,
    traits: Floats,
    paths: Floats,
    linear: Floats,
    last: Floats,
    scale: Floats,
    unit: Floats,
) -> None:
    horizon, buffer = linear.shape[1], np.empty(BUFFER_STEPS, np.float32)
    for row in range(len(end)):
        past = values[max(start[row], end[row] - CONTEXT_STEPS) : end[row]]
        tail = past[max(len(past) - BUFFER_STEPS, 0) :]
        last[row] = past[len(past) - 1]
        unit[row] = 1.0 if fraction[row] else max(2 * np.abs(tail).max(), 1e-20)
        scale[row] = (2 * _compute_lag_error(past, 1, 256) + _compute_lag_error(past, 1, 24)) / 3 + MIN_SCALE * unit[
            row
        ]
        _fill_buffer(tail, scale[row], buffer)
        for index in range(RECENT_STEPS):
            recent[row, index] = buffer[max(BUFFER_STEPS - RECENT_STEPS + index, BUFFER_STEPS - len(tail))]
        scaled = buffer[BUFFER_STEPS - len(tail) :]
        offset = _write_levels(scaled, buffer, summary[row])
        offset = _write_volatility(scaled, buffer, horizon, summary[row], offset)
        offset = _write_extremes(past, scale[row], summary[row], offset)
        summary[row, offset] = _fit_autoregression(scaled, linear[row])
        summary[row, offset + 1] = np.log(scale[row] / unit[row]) / 2 + 2.5
        summary[row, offset + 2] = np.log(len(past)) / 2 - 3
        summary[row, offset + 3] = np.log(step_seconds[row] / 120)
        summary[row, offset + 4] = 3 * last[row] / unit[row]
        summary[row, offset + 5] = -last[row] / scale[row] / 4  # distance to zero
        summary[row, offset + 6] = (1 - last[row]) / scale[row] / 4 if fraction[row] else -1.0
        for lag in range(1, SUMMARY_SIZE - offset - 6):
            summary[row, offset + 6 + lag] = recent[row, RECENT_STEPS - 1 - lag]
        write_analogs(past, step_seconds[row], horizon, scale[row], paths[row], traits[row])


@compile_fastmath
def _compute_lag_error(past: Floats, lag: int, span: int) -> np.float32:
    """Return the mean absolute difference of `past` at `lag`, over the last `span` steps."""
    length = len(past)
    lag = min(lag, length - 1)
    span = min(span, length - lag)
    return compute_mean_distance(past[length - span :], past[length - span - lag : length - lag])


@compile_fastmath
def _fill_buffer(tail: Floats, scale: float, buffer: Floats) -> None:
    """Write `tail`, centered and divided by `scale`, to `buffer`. A short `tail` is tiled to preserve its quantiles."""
    length, last, inverse_scale = len(tail), tail[len(tail) - 1], np.float32(1 / scale)
    scaled = buffer[BUFFER_STEPS - length :]
    for index in range(length):
        scaled[index] = (tail[index] - last) * inverse_scale
    for index in range(BUFFER_STEPS - length - 1, -1, -1):
        buffer[index] = buffer[index + length]


@compile_fastmath
def _estimate_quantiles(values: Floats) -> Floats:
    """Return `MAX_SEGMENTS` approximate quantiles of `values`: the mean order statistics of strided subsamples."""
    block = values.copy().reshape(MAX_SEGMENTS, BLOCK_WIDTH)
    sort_columns(block, MAX_SEGMENTS)
    quantiles = np.empty(MAX_SEGMENTS, np.float32)
    for row in range(MAX_SEGMENTS):
        quantiles[row] = block[row].sum() / BLOCK_WIDTH
    return quantiles


@compile_fastmath
def _sort_recent_values(scaled: Floats, span: int) -> Floats:
    ordered = scaled[max(len(scaled) - span, 0) :].copy()
    for index in range(1, len(ordered)):
        value, insert_index = ordered[index], index
        while insert_index and ordered[insert_index - 1] > value:
            ordered[insert_index] = ordered[insert_index - 1]
            insert_index -= 1
        ordered[insert_index] = value
    return ordered


@compile_fastmath
def _write_levels(scaled: Floats, buffer: Floats, out: Floats) -> int:
    """Write level estimates, smoothing errors and quantiles of `scaled` to `out`. Return the next offset."""
    offset, tail = 1, scaled[max(len(scaled) - 128, 0) :]
    for index in range(len(SMOOTHING_ALPHAS)):
        alpha, level, total_error = np.float32(SMOOTHING_ALPHAS[index]), tail[0], np.float32(0)
        for value in tail:
            total_error += abs(value - level)
            level += alpha * (value - level)
        out[offset + index], out[LEVEL_COUNT + index] = level, 2 * total_error / len(tail) - 2
    offset += len(SMOOTHING_ALPHAS)
    for span in MEDIAN_SPANS:
        ordered = _sort_recent_values(scaled, span)
        out[offset] = (ordered[len(ordered) // 2] + ordered[(len(ordered) - 1) // 2]) / 2
        offset += 1
    quantiles = _estimate_quantiles(buffer)
    out[offset] = (quantiles[7] + quantiles[8]) / 2
    offset = LEVEL_COUNT + len(SMOOTHING_ALPHAS)
    for rank in (0, 2, 5, 10, 13, 15):
        out[offset], offset = quantiles[rank], offset + 1
    for span in (16, 48):
        ordered = _sort_recent_values(scaled, span)
        for share in (0.0, 0.2, 0.5, 0.8, 0.94, 1.0):
            out[offset], offset = ordered[int(share * (len(ordered) - 1))], offset + 1
    return offset


@compile_fastmath
def _write_volatility(scaled: Floats, buffer: Floats, horizon: int, out: Floats, offset: int) -> int:
    """Write lagged differences and quantiles of peak increases to `out` from `offset`. Return the next offset."""
    for lag in CHANGE_LAGS:
        out[offset], out[offset + 1] = (
            2 * _compute_lag_error(scaled, lag, 384) - 2,
            _compute_lag_error(scaled, lag, 32) - 1,
        )
        offset += 2
    out[offset], out[offset + 1] = _compute_lag_error(scaled, 1, 4), _compute_lag_error(scaled, 1, 10)
    offset += 2
    span = BUFFER_STEPS - horizon
    for lead_steps in (1, horizon):
        increases = np.zeros(BUFFER_STEPS, np.float32)
        increases[:span] = -np.inf if lead_steps > 1 else 0
        for step in range(1, lead_steps + 1):
            later = buffer[step : step + span]
            for index in range(span):
                increase = later[index] - buffer[index]
                increases[index] = increase if step == 1 else max(increases[index], increase)
        quantiles = _estimate_quantiles(increases)
        for rank in (0, 3, 8, 12, 14, 15):
            out[offset], offset = quantiles[rank], offset + 1
        out[offset], out[offset + 1], offset = increases.max(), increases[BUFFER_STEPS - 128 :].max(), offset + 2
    # Run length and frequency of values within `tolerance` of the last value.
    for tolerance in (np.float32(0.01), np.float32(3)):
        run_length, near_count = 0, 0
        while run_length < len(scaled) and abs(scaled[len(scaled) - 1 - run_length]) <= tolerance:
            run_length += 1
        for value in scaled:
            near_count += abs(value) <= tolerance
        out[offset], out[offset + 1], offset = np.log(run_length) / 2, 2 * near_count / len(scaled), offset + 2
    return offset


@compile_fastmath
def _write_extremes(past: Floats, scale: float, out: Floats, offset: int) -> int:
    """Write the block maxima of `past`, over increasing spans, to `out` from `offset`. Return the next offset."""
    length, last = len(past), past[len(past) - 1]
    maxima = np.full(12, past[max(length - BLOCK_WIDTH, 0) :].min(), np.float32)
    block_count = 0
    for span in (4, 9, 18, 45, CONTEXT_STEPS // BLOCK_WIDTH):
        while block_count < span and block_count * BLOCK_WIDTH < length:
            block = past[max(length - (block_count + 1) * BLOCK_WIDTH, 0) : length - block_count * BLOCK_WIDTH]
            maximum = block[0]
            for index in range(len(block)):
                maximum = block[index] if block[index] > maximum else maximum
            for rank in range(len(maxima)):
                maxima[rank], maximum = max(maxima[rank], maximum), min(maxima[rank], maximum)
            block_count += 1
        out[offset], out[offset + 1], offset = (maxima[0] - last) / scale, (maxima[1] - last) / scale, offset + 2
    for rank in (3, 6, 11):
        out[offset], offset = (maxima[rank] - last) / scale, offset + 1
    return offset


@compile_fastmath
def _fit_autoregression(scaled: Floats, path: Floats) -> float:
    """Fit an autoregression to `scaled` by Burg's method, write its forecast to `path`, and return its error."""
    length, mean = len(scaled), scaled.mean()
    order = min(AR_ORDER, length // 6)
    forward = scaled - np.float32(mean)
    backward = forward.copy()
    extended = np.zeros(order + len(path))
    extended[:order] = forward[length - order :]
    weights = np.zeros(order)
    for stage in range(order):
        ahead, behind = forward[stage + 1 :], backward[: length - stage - 1]
        product, energy = np.float32(0), np.float32(1e-6)
        for index in range(len(ahead)):
            product += ahead[index] * behind[index]
            energy += ahead[index] * ahead[index] + behind[index] * behind[index]
        reflection = np.float32(2 * product / energy)
        for index in range(len(ahead)):
            first, second = ahead[index], behind[index]
            ahead[index], behind[index] = first - reflection * second, second - reflection * first
        for index in range((stage + 1) // 2):
            near, far = weights[index], weights[stage - 1 - index]
            weights[index], weights[stage - 1 - index] = near - reflection * far, far - reflection * near
        weights[stage] = reflection
    for step in range(len(path)):
        for lag in range(order):
            extended[order + step] += weights[lag] * extended[order + step - 1 - lag]
        path[step] = extended[order + step] + mean
    return float(2 * np.abs(forward[order:]).mean() - 2)
