"""Identifies the measurements that apply to a job.

A *workload* is the jobs of one name on one GPU model. A *class* is the workloads of a GPU model that have a similar
draw without a limit. Jobs with and without a stated runtime are separate, since their durations are not comparable.
"""

import math
from typing import NamedTuple

from policies.accounting.power_model import WATTS_PER_CORE
from policies.contract.events import JobSubmitted, NodeUp
from policies.state.pool import PoolState
from policies.state.records import Job
from policies.state.slowdown_records import NO_LIMIT, LimitSamples, SampleMoments

CLASS_WIDTH = 0.05  # of the highest limit
MAX_LIMIT_COUNT = 8
MIN_MEASURED_SECONDS = 30.0  # of one replica
INITIAL_DURATION_VARIANCE = 0.2**2  # of the logarithm
MIN_DURATION_VARIANCE = 0.002**2

Samples = dict[float, LimitSamples]  # by limit


class Workload(NamedTuple):
    gpu_model: str
    min_limit: float
    max_limit: float
    has_runtime: bool
    name: str | None

    @classmethod
    def from_spec(cls, spec: JobSubmitted, node: NodeUp, limit_range: tuple[float, float]) -> "Workload":
        return cls(node.gpu_model or "", *limit_range, bool(get_stated_runtime(spec)), spec.name)

    @property
    def pool_key(self) -> str:
        """The key in `PoolState.power_curves` of the durations without a limit of all workloads on the GPU model."""
        return f"{self.gpu_model}\t{self.max_limit:g}\t{self.has_runtime:d}"

    @property
    def key(self) -> str:
        return f"{self.pool_key}\t{self.name or ''}"

    def get_class_key(self, unlimited_watts: float) -> str:
        return f"{self.gpu_model}\t{self.max_limit:g}\tclass {int(unlimited_watts / self.max_limit / CLASS_WIDTH)}"

    def list_limits(self) -> list[float]:
        """Return the limits from which the planner chooses, in descending order. Their spacing is a round number."""
        width = self.max_limit - self.min_limit
        unit = 25 if width >= 100 else 5
        step = unit * max(math.ceil(width / MAX_LIMIT_COUNT / unit), 1)
        return [self.min_limit + step * index for index in reversed(range(math.ceil(width / step)))]


class DurationBaseline(NamedTuple):
    """A workload's mean `LimitSamples.duration` without a limit, the variance of that mean, and that of one run."""

    mean: float
    variance: float
    noise_variance: float


def get_stated_runtime(spec: JobSubmitted) -> float | None:
    return None if isinstance(spec.runtime, str) else spec.runtime


def read_samples(state: PoolState, key: str) -> Samples:
    return {samples.limit: samples for samples in state.power_curves.get(key, ())}


def measure_draws(job: Job) -> dict[float, float]:
    """Return the measured watts per GPU of the latest attempt of `job`, by GPU power limit.

    They include the host's draw, which is modelled if the readings exclude it.
    """
    totals: dict[float, tuple[float, float]] = {}
    for interval in job.meter.intervals if job.meter and job.meter.excluded_part != "gpu" else ():
        if interval.watts and interval.throttle_watts is None:
            energy, seconds = totals.get(limit := interval.gpu_power_limit or NO_LIMIT, (0.0, 0.0))
            totals[limit] = energy + interval.watts * interval.measured_seconds, seconds + interval.measured_seconds
    min_seconds = MIN_MEASURED_SECONDS * job.spec.replicas
    host_watts = WATTS_PER_CORE * job.spec.cpu if job.meter and job.meter.excluded_part == "cpu" else 0.0
    return {
        limit: (energy / seconds + host_watts) / job.spec.gpu
        for limit, (energy, seconds) in totals.items()
        if seconds >= min_seconds
    }


def estimate_baseline(workload: Workload, samples: Samples, pool: SampleMoments) -> DurationBaseline:
    """Combine the durations in `samples` with those of the `pool`, which say nothing without a stated runtime."""
    pool_variance = INITIAL_DURATION_VARIANCE
    if workload.has_runtime:
        pool_variance = shrink_variance(pool_variance, [pool])
    noise_variance = shrink_variance(pool_variance, [entry.duration for entry in samples.values()])
    own = samples[NO_LIMIT].duration if NO_LIMIT in samples else SampleMoments()
    pool_precision, own_precision = 1 / pool_variance if workload.has_runtime else 1e-6, own.weight / noise_variance
    precision = pool_precision + own_precision
    mean = (pool_precision * pool.mean + own_precision * own.mean) / precision
    return DurationBaseline(mean, 1 / precision, noise_variance)


def shrink_variance(prior_variance: float, groups: list[SampleMoments]) -> float:
    """Return the variance within `groups`. The weight of `prior_variance` falls quickly as samples repeat."""
    freedom = sum(max(group.weight - 1, 0) for group in groups)
    squares, prior_weight = sum(group.weight * group.variance for group in groups), 1 / (1 + freedom) ** 2
    return max((prior_weight * prior_variance + squares) / (prior_weight + freedom), MIN_DURATION_VARIANCE)


def read_pool_durations(state: PoolState, workload: Workload) -> SampleMoments:
    entries = state.power_curves.get(workload.pool_key)
    return entries[0].duration if entries else SampleMoments()
