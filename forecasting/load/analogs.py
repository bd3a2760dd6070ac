"""Analog forecasts: the continuations of past segments that resemble the latest one.

Seasonal analogs take segments at multiples of a period, which captures cron jobs and daily cycles. Similarity analogs
take the nearest neighbours of the latest segment. Each analog is a trimmed mean of up to `MAX_SEGMENTS` segments, and
the network learns a weight for each analog.
"""

import numpy as np

from forecasting.load.dimensions import HORIZON_STEPS, Floats, Ints
from forecasting.load.jit import compile_fastmath

MAX_SEGMENTS = 16  # per analog
LEAD_IN_STEPS = 16  # steps of a segment that precede its origin
BLOCK_WIDTH = 32
SEARCH_STEPS = 1024  # steps of history searched for nearest neighbours

# (period in minutes, cycles)
SEASONAL_ANALOGS = ((15, 12), (60, 4), (60, 16), (120, 10), (240, 6), (360, 6), (1440, 1), (1440, 7), (10080, 2))
SIMILARITY_ANALOGS = ((3, 16), (16, 8))  # (compared steps, segment count)
ANALOG_NAMES = (
    "the same minute of recent quarter-hours",
    "the same minute of the last 4 hours",
    "the same minute of the last 16 hours",
    "a cycle of 2 hours",
    "a cycle of 4 hours",
    "a cycle of 6 hours",
    "the same time yesterday",
    "the same time on recent days",
    "the same time in recent weeks",
    "the series' own strongest cycle",
    "earlier moments at the same level",
    "earlier stretches of the same shape",
)
ANALOG_COUNT = len(ANALOG_NAMES)
CHANNEL_COUNT = 4  # trimmed mean anchored at the recent level, and at the last value; upper quartile; maximum
TRAIT_COUNT = 12


@compile_fastmath
def sort_columns(block: Floats, depth: int) -> None:
    """Sort the first `depth` rows of each column of `block` by odd-even transposition, which vectorizes."""
    for sweep in range(depth):
        for row in range(sweep % 2, depth - 1, 2):
            for column in range(BLOCK_WIDTH):
                upper, lower = block[row, column], block[row + 1, column]
                block[row, column], block[row + 1, column] = min(upper, lower), max(upper, lower)


@compile_fastmath
def compute_mean_distance(first: Floats, second: Floats) -> np.float32:
    """Return the mean absolute difference of `first` and `second`, which have equal length."""
    total = np.float32(0)
    for index in range(len(first)):
        total += abs(first[index] - second[index])
    return total / np.float32(max(len(first), 1))


@compile_fastmath
def _find_seasonal_lags(period: float, cycles: int, length: int, horizon: int, lags: Ints) -> int:
    count, cycle = 0, int(np.ceil(horizon / period))
    while count < cycles and round(cycle * period) + LEAD_IN_STEPS <= length:
        lags[count] = round(cycle * period)
        count, cycle = count + 1, cycle + 1
    return count


@compile_fastmath
def _find_dominant_period(past: Floats) -> int:
    """Return the lag, up to 96 steps, at which `past` has the lowest error relative to neighbouring lags."""
    length = len(past)
    longest = min(97, length // 3)
    span = min(192, length - longest)
    distances = np.empty(longest + 1, np.float32)
    for lag in range(1, longest + 1):
        distances[lag] = compute_mean_distance(past[length - span :], past[length - span - lag : length - lag])
    best, best_score = 0, np.float32(np.inf)
    for lag in range(2, longest):
        neighbor_distance = distances[lag - 1] + distances[lag + 1] + 2 * distances[lag // 2]
        score = (distances[lag] + 1e-9) / (neighbor_distance + 1e-9) * (1 + 0.001 * lag)
        if score < best_score:
            best, best_score = lag, score
    return best


@compile_fastmath
def _find_similar_lags(past: Floats, compared_steps: int, segment_count: int, horizon: int, lags: Ints) -> int:
    """Write to `lags` the nearest neighbours of the end of `past`, at most one per 8 steps. Return their count."""
    length = len(past)
    span = min(SEARCH_STEPS, length - horizon - LEAD_IN_STEPS + 1)
    if span < 8:
        return 0
    first = length - horizon - span + 1  # earliest candidate origin
    distances = np.zeros(span, np.float32)
    for lag in range(1, compared_steps + 1):
        weight, value = np.float32(0.1 + 1 / lag), past[length - lag]
        earlier = past[first - lag : first - lag + span]
        for index in range(span):
            distances[index] += weight * abs(earlier[index] - value)
    best_distances, count = np.empty(MAX_SEGMENTS + 1, np.float32), 0
    for group_end in range(span - 1, 6, -8):
        best_index = group_end
        for index in range(group_end - 1, group_end - 8, -1):
            if distances[index] < distances[best_index]:
                best_index = index
        distance = distances[best_index] * np.float32(1.5 - 0.5 * best_index / span)  # penalizes older segments
        insert_index = count
        while insert_index > 0 and distance < best_distances[insert_index - 1]:
            best_distances[insert_index], lags[insert_index] = best_distances[insert_index - 1], lags[insert_index - 1]
            insert_index -= 1
        best_distances[insert_index], lags[insert_index] = distance, length - first - best_index
        count = min(count + 1, segment_count)
    return count


@compile_fastmath
def find_analog_lags(past: Floats, analog: int, step_seconds: float, horizon: int, lags: Ints) -> int:
    """Write to `lags` the lag of each segment of `analog`, and return the segment count."""
    if analog < len(SEASONAL_ANALOGS):
        minutes, cycles = SEASONAL_ANALOGS[analog]
        return _find_seasonal_lags(max(minutes * 60 / step_seconds, 1.0), cycles, len(past), horizon, lags)
    if analog == len(SEASONAL_ANALOGS):
        period = _find_dominant_period(past)
        return _find_seasonal_lags(float(period), 8, len(past), horizon, lags) if period else 0
    compared_steps, segment_count = SIMILARITY_ANALOGS[analog - len(SEASONAL_ANALOGS) - 1]
    return _find_similar_lags(past, compared_steps, segment_count, horizon, lags)


@compile_fastmath
def _stack_segments(past: Floats, lags: Ints, count: int, horizon: int, align_level: bool, block: Floats) -> float:
    """Copy the segments at `lags` into `block`, aligned to the current level if `align_level`.

    Return the mean offset.
    """
    length, offset = len(past), np.float32(0)
    level = past[length - LEAD_IN_STEPS :].sum() / np.float32(LEAD_IN_STEPS)
    for row in range(count):
        segment = past[length - lags[row] - LEAD_IN_STEPS : length - lags[row] + horizon]
        level_offset = segment[:LEAD_IN_STEPS].sum() / np.float32(LEAD_IN_STEPS) - level
        shift = past[length - 1] + (level_offset if align_level else np.float32(0))
        for column in range(len(segment)):
            block[row, column] = segment[column] - shift
        offset += level_offset
    return float(offset / count)


@compile_fastmath
def _summarize_segments(recent: Floats, block: Floats, count: int, horizon: int, paths: Floats, traits: Floats) -> None:
    """Write the forecasts of the sorted segments in `block` to `paths`, and their fit statistics to `traits`."""
    low = (count + 1) // 4 if count < 12 else (count + 1) // 3
    high = count - 1 - low
    trimmed_mean = np.zeros(BLOCK_WIDTH, np.float32)
    for row in range(low, high + 1):
        for column in range(BLOCK_WIDTH):
            trimmed_mean[column] += block[row, column]
    trimmed_mean /= np.float32(high - low + 1)
    last_error, error_variation, bias = np.float32(0), np.float32(0), np.float32(0)
    for column in range(LEAD_IN_STEPS):
        error = recent[column] - trimmed_mean[column]
        bias += error * np.float32((column + 1) / 136)
        if column:
            error_variation += abs(error - last_error)
        last_error = error
    upper = count - 1 - count // 4
    for step in range(horizon):
        paths[step, 0] = trimmed_mean[LEAD_IN_STEPS + step] + bias
        paths[step, 1] = trimmed_mean[LEAD_IN_STEPS + step] + last_error
        paths[step, 2] = block[upper, LEAD_IN_STEPS + step]
        paths[step, 3] = block[count - 1, LEAD_IN_STEPS + step]
    end = LEAD_IN_STEPS + horizon
    traits[0] = compute_mean_distance(recent, trimmed_mean[:LEAD_IN_STEPS])
    traits[1] = error_variation / (LEAD_IN_STEPS - 1)
    traits[2], traits[3] = last_error, bias
    traits[4] = compute_mean_distance(block[upper, :LEAD_IN_STEPS], block[count // 4, :LEAD_IN_STEPS])
    traits[5] = compute_mean_distance(block[upper, LEAD_IN_STEPS:end], block[count // 4, LEAD_IN_STEPS:end])
    traits[6] = compute_mean_distance(trimmed_mean[1:LEAD_IN_STEPS], trimmed_mean[: LEAD_IN_STEPS - 1])
    traits[7] = compute_mean_distance(trimmed_mean[LEAD_IN_STEPS:end], trimmed_mean[LEAD_IN_STEPS - 1 : end - 1])
    traits[8] = trimmed_mean[LEAD_IN_STEPS:end].max()
    traits[9] = block[count - 1, LEAD_IN_STEPS:end].max()


@compile_fastmath
def write_analogs(past: Floats, step_seconds: float, horizon: int, scale: float, paths: Floats, traits: Floats) -> None:
    """Fill `paths` [step, analog, channel] and `traits` [analog, trait], relative to the last value and `scale`."""
    if len(past) <= LEAD_IN_STEPS:
        return
    lags = np.empty(MAX_SEGMENTS + 1, np.int64)
    block = np.zeros((MAX_SEGMENTS, BLOCK_WIDTH), np.float32)
    path = np.empty((HORIZON_STEPS, CHANNEL_COUNT), np.float32)
    recent = past[len(past) - LEAD_IN_STEPS :] - past[len(past) - 1]
    inverse_scale = np.float32(1 / scale)
    for analog in range(ANALOG_COUNT):
        count = find_analog_lags(past, analog, step_seconds, horizon, lags)
        if not count:
            continue
        traits[analog, 10] = _stack_segments(past, lags, count, horizon, analog <= len(SEASONAL_ANALOGS), block)
        sort_columns(block, count)
        _summarize_segments(recent, block, count, horizon, path, traits[analog])
        for trait in range(TRAIT_COUNT - 1):
            traits[analog, trait] *= inverse_scale
        traits[analog, TRAIT_COUNT - 1] = np.sqrt(count)
        for step in range(horizon):
            for channel in range(CHANNEL_COUNT):
                paths[step, analog, channel] = path[step, channel] * inverse_scale
