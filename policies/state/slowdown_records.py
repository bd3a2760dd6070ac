"""The journalled records of planned GPU power limits: the measurements behind speed curves, and each job's error."""

from typing import NamedTuple

from msgspec import Struct

NO_LIMIT = 0.0


class SampleMoments(NamedTuple):
    """The mean and variance of the latest samples, of which there are effectively `weight`."""

    weight: int = 0
    mean: float = 0.0
    variance: float = 0.0

    def add_sample(self, value: float, max_weight: int) -> "SampleMoments":
        weight, deviation = min(self.weight + 1, max_weight), value - self.mean
        variance = (1 - 1 / weight) * (self.variance + deviation**2 / weight)
        return SampleMoments(weight, self.mean + deviation / weight, variance)


class LimitSamples(NamedTuple):
    """The measurements under one GPU power limit, which is `NO_LIMIT` for runs without one.

    For a workload, `draw` is in watts per GPU and `duration` is the logarithm of the duration over the stated runtime.
    For a class of workloads, both are logarithms of a ratio to the value without a limit.
    """

    limit: float
    draw: SampleMoments = SampleMoments()
    duration: SampleMoments = SampleMoments()
    is_shared: bool = False  # whether the workload's result is in its class


class Slowdown(Struct, frozen=True, array_like=True, gc=False):
    """A bound on the error of a job's estimated progress, since its speed under a limit is an estimate."""

    time: float  # of the latest change of the planner's limit
    error_seconds: float  # of work, at `time`
    error_rate: float = 0.0  # since `time`: the expected speed less `min_speed`
    min_speed: float = 1.0
    max_end_time: float = 0.0  # of the attempt under that limit

    def get_error_seconds(self, time: float) -> float:
        return self.error_seconds + self.error_rate * max(time - self.time, 0.0)
