"""Chooses the GPU power limits with which a region's slowable jobs fit its `power_limit`."""

import math
from typing import NamedTuple

from policies.accounting.attempt_draw import AttemptDraws
from policies.accounting.gpu_limits import GpuLimits, compute_min_speed
from policies.contract.events import NodeUp
from policies.state.energy_records import GpuLimit
from policies.state.records import Job

LEVEL_COUNT = 20  # steps between the lowest and the highest limit, so that a small change emits no decision


class SlowableAttempt(NamedTuple):
    """The limit at each level from 0 to `LEVEL_COUNT`, which is None if it saves nothing, and the draw under it."""

    job: Job
    limits: list[GpuLimit | None]
    watts: list[float]


def build_slowable_attempt(
    now: float, job: Job, nodes: list[NodeUp], draws: AttemptDraws, gpu_limits: GpuLimits
) -> SlowableAttempt | None:
    """Return the options of the running `job`, or None if it cannot be slowed.

    The speed is estimated to fall as fast as the draw, which claims no saving. For a `time_limit`, it is assumed to
    fall with the square of the draw, which approximates the slowest workloads of the planner's initial curve.
    """
    if (limit_range := gpu_limits.get_range(job)) is None:
        return None
    (low, high), max_watts = limit_range, draws.compute_max_draw(job, nodes)
    attempt = SlowableAttempt(job, [], [])
    for level in range(LEVEL_COUNT + 1):
        limit = max(float(math.floor(low + (high - low) * level / LEVEL_COUNT)), low)
        watts = draws.compute_limited_draw(job, nodes, max_watts, limit) if level < LEVEL_COUNT else max_watts
        attempt.limits.append(GpuLimit(limit, watts / max_watts, watts / max_watts) if watts < max_watts else None)
        attempt.watts.append(watts)
    min_watts = math.sqrt(compute_min_speed(job, now)) * max_watts
    min_level = next(level for level, watts in enumerate(attempt.watts) if watts >= min_watts)
    attempt.limits[:min_level] = [attempt.limits[min_level]] * min_level
    attempt.watts[:min_level] = [attempt.watts[min_level]] * min_level
    return attempt


def find_highest_level(attempts: list[SlowableAttempt], spare_watts: float) -> int:
    """Return the highest level at which `attempts` draw at most `spare_watts` more than at level 0."""
    levels = range(LEVEL_COUNT, 0, -1)
    increases = ((level, sum(attempt.watts[level] - attempt.watts[0] for attempt in attempts)) for level in levels)
    return next((level for level, increase in increases if increase <= spare_watts), 0)
