"""Estimates a workload's speed and draw under each GPU power limit, and selects the limits that save energy.

The estimate for a limit starts from the initial curve, is replaced by the measurements of the workload's class, and
then by the workload's own. Its error at one limit is carried to the next lower one. A *delay* is the logarithm of a
duration divided by the duration without a limit.
"""

import math
from typing import NamedTuple

from policies.planner.interface import PlannedLimit
from policies.planner.power.initial_curve import get_initial_estimate
from policies.planner.power.workloads import DurationBaseline, Samples, Workload, shrink_variance
from policies.planner.solver.arrays import MAX_LEVELS
from policies.state.slowdown_records import LimitSamples

MIN_ENERGY_GAIN = 0.007  # over the next faster limit
MIN_SPEED = 0.02
RESERVED_DEVIATIONS = 3.0  # standard deviations of a delay, for `min_speed`
EXPLORED_DEVIATIONS = 1.0  # by which a short job overestimates the saving of an unmeasured limit
MIN_DEVIATION = 0.01  # of the delay of a limit that the workload has not been measured under
INITIAL_WEIGHT = 0.1  # of the initial curve, in workloads of the class
DELAY_OFFSET = 0.05  # keeps the ratio of two small delays near 1


class _Estimate(NamedTuple):
    limit: PlannedLimit
    optimism: float  # the logarithm of the factor by which exploration underestimates its energy


def select_limits(
    workload: Workload,
    unlimited_watts: float,
    host_watts: float,
    samples: Samples,
    class_samples: Samples,
    baseline: DurationBaseline,
    may_explore: bool,
) -> tuple[PlannedLimit, ...]:
    """Return up to `MAX_LEVELS` limits, each slower and more efficient than the previous one.

    `unlimited_watts` and `host_watts` are per GPU, and the first includes the second.
    """
    selected, min_energy = list[PlannedLimit](), 1.0
    for limit, optimism in _estimate_limits(workload, unlimited_watts, host_watts, samples, class_samples, baseline):
        cost_ratio = limit.draw_ratio * math.exp(-optimism * may_explore)
        if cost_ratio / limit.speed < min_energy * (1 - MIN_ENERGY_GAIN):
            min_energy = cost_ratio / limit.speed
            selected.append(limit._replace(cost_ratio=round(cost_ratio, 3)))
    return tuple(selected[-MAX_LEVELS:])


def _estimate_limits(
    workload: Workload,
    unlimited_watts: float,
    host_watts: float,
    samples: Samples,
    class_samples: Samples,
    baseline: DurationBaseline,
) -> list[_Estimate]:
    """Return an estimate for each limit below the GPU's draw, in descending order of the limits."""
    gpu_watts = min(unlimited_watts - host_watts, workload.max_limit)
    estimates = list[_Estimate]()
    delay_factor, delay_residual, draw_residual, previous_delay, previous_draw = 1.0, 0.0, 0.0, 0.0, 0.0
    for watts in (watts for watts in workload.list_limits() if watts < gpu_watts):
        initial, unmeasured = get_initial_estimate(watts / gpu_watts), LimitSamples(watts)
        own, shared = samples.get(watts, unmeasured), class_samples.get(watts, unmeasured)
        initial_delay, worst_delay = -math.log(initial.speed), -math.log(initial.min_speed)
        delay = delay_factor * initial_delay
        draw = math.log(1 - (1 - initial.gpu_draw_ratio) * gpu_watts / unlimited_watts)
        variance = max((worst_delay - initial_delay) / 2, initial_delay / 3) ** 2
        if weight := shared.duration.weight:
            share = weight / (weight + INITIAL_WEIGHT)
            delay += share * (shared.duration.mean + delay_residual - delay)
            draw += share * (shared.draw.mean - draw)
            variance = shrink_variance(variance, [shared.duration])
        draw, variance = draw + draw_residual, max(variance, MIN_DEVIATION**2)
        if own.draw.weight:
            draw_residual += math.log(own.draw.mean / unlimited_watts) - draw
            draw = math.log(own.draw.mean / unlimited_watts)
        if own.duration.weight:
            own_variance = baseline.variance + baseline.noise_variance / own.duration.weight
            gain = variance / (variance + own_variance)
            correction = gain * (own.duration.mean - baseline.mean - delay)
            delay, delay_residual, variance = delay + correction, delay_residual + correction, gain * own_variance
        delay, draw = max(delay, previous_delay), min(draw, previous_draw)
        if weight or own.duration.weight:
            delay_factor = min(max((delay + DELAY_OFFSET) / (initial_delay + DELAY_OFFSET), 0.2), 3.0)
        max_delay = delay + RESERVED_DEVIATIONS * math.sqrt(variance)
        # Until the workload has finished under this limit or a lower one, it may be as slow as any that is known.
        if not any(entry.duration.weight and 0 < entry.limit <= watts for entry in samples.values()):
            max_delay = max(max_delay, worst_delay)
        speed, min_speed = (max(round(math.exp(-value), 3), MIN_SPEED) for value in (delay, max_delay))
        draw_ratio, optimism = round(math.exp(draw), 3), EXPLORED_DEVIATIONS * math.sqrt(variance)
        limit = PlannedLimit(watts, speed, min_speed, draw_ratio, draw_ratio)
        estimates.append(_Estimate(limit, 0.0 if own.duration.weight else optimism))
        previous_delay, previous_draw = delay, draw
    return estimates
