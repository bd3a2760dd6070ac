"""Predicts a job's runtime and CPU usage from finished jobs with the same name or user."""

import math
from collections import OrderedDict, deque
from itertools import islice
from typing import NamedTuple

import numpy as np

from policies.contract.values import HOUR
from policies.state.records import Job

MAX_SAMPLES = 40
MIN_SAMPLES = 3
MIN_SAMPLES_TO_OVERRIDE = 10  # before a prediction may be below the stated runtime
MIN_RUNTIME_SECONDS = 10.0
STATED_WEIGHT = 0.3
MAX_RATIO_ERROR = 1e-6
MAX_HISTORIES = 100_000
MAX_RATIO_SAMPLES = 200
MIN_RATIO_SAMPLES_TO_OVERRIDE = 100  # before a distribution's scale may be below 1
REFIT_INTERVAL_SAMPLES = 20
LONG_RUNTIME_SECONDS = 2 * HOUR  # shorter and longer jobs have separate distributions

JobGroup = tuple[str | None, str | None]  # name and user; None matches any
HistoryKey = tuple[str, str | None, str | None]  # measure, name and user


class RuntimeDistribution(NamedTuple):
    """The factor from `runtime_bound` to the runtime to reserve, and four equally likely fractions of that runtime."""

    scale: float = 1.0
    shares: tuple[float, ...] = (1.0, 1.0, 1.0, 1.0)


class SampleWindow:
    """The latest `max_samples` values of one measure, and the statistics derived from them."""

    __slots__ = ("_new_count", "_quantiles", "distribution", "values")

    def __init__(self, max_samples: int) -> None:
        self.values: deque[float] = deque(maxlen=max_samples)
        self.distribution: RuntimeDistribution | None = None
        self._quantiles, self._new_count = (0.0, 0.0), 0

    def add_sample(self, value: float) -> None:
        self.values.append(value)
        self._new_count += 1

    def compute_low_estimate(self, bound: float) -> float:
        """Return the harmonic mean of `bound` and the latest 10 values, whose weights halve with each older value."""
        weight_sum = inverse_sum = 0.0
        for age, value in enumerate(islice(reversed(self.values), 10)):
            weight_sum += 0.5**age
            inverse_sum += 0.5**age / min(max(value, MIN_RUNTIME_SECONDS), bound)
        return (weight_sum + STATED_WEIGHT) / (inverse_sum + STATED_WEIGHT / bound)

    def get_quantiles(self) -> tuple[float, float]:
        """Return the median, and an upper bound that estimates the 95th percentile of the next value."""
        count = len(self.values)
        if self._new_count * 8 >= count:
            ordered = sorted(self.values)
            upper = ordered[math.ceil(0.95 * (count + 1)) - 1] if count >= 19 else ordered[-1] * (1 + 1 / count)
            self._quantiles, self._new_count = (ordered[count // 2], upper), 0
        return self._quantiles

    def update_distribution(self) -> None:
        """Fit `distribution` to the values, which are runtime ratios, every `REFIT_INTERVAL_SAMPLES` samples."""
        if self._new_count >= REFIT_INTERVAL_SAMPLES:
            *quantiles, upper = np.quantile(self.values, [0.125, 0.375, 0.625, 0.875, 0.95]).tolist()
            may_override = len(self.values) >= MIN_RATIO_SAMPLES_TO_OVERRIDE
            scale = max(upper, min(1.1 * max(self.values), 1.0) if may_override else 1.0, 0.1)
            shares = tuple(min(round(quantile / scale + 0.005, 2), 1.0) for quantile in quantiles)
            self.distribution, self._new_count = RuntimeDistribution(scale, shares), 0


class RuntimePredictor:
    """`predict_job` gives a job its runtime bound. `predict_distribution` estimates the error of that bound."""

    def __init__(self) -> None:
        self._histories: OrderedDict[HistoryKey, SampleWindow] = OrderedDict()  # least recently updated first

    def record_finished_job(self, job: Job) -> None:
        spec = job.spec
        assert job.end_time is not None
        runtime = _estimate_work_seconds(job, job.end_time)
        # The work of a resumed job includes its restarts, so it does not show the error of the stated runtime.
        stated_runtime = 0 if isinstance(spec.runtime, str) or job.progress_seconds else spec.runtime
        if stated_runtime:
            self._add_sample(("ratio", None, None), runtime / stated_runtime)
        for name, user in _list_job_groups(job):
            self._add_sample(("runtime", name, user), runtime)
            if stated_runtime:
                self._add_sample(("ratio", name, user), runtime / stated_runtime)
            if job.cpu_used is not None and spec.cpu:
                self._add_sample(("cpu", name, user), job.cpu_used / spec.cpu)

    def predict_job(self, job: Job) -> None:
        """Set `expected_runtime`, `runtime_bound`, `runtime_low_estimate` and `expected_cores` of the new `job`."""
        spec, groups = job.spec, _list_job_groups(job)
        job.expected_cores = spec.cpu
        if groups and (usage := self._find_history("cpu", groups, MIN_SAMPLES)):
            job.expected_cores = round(spec.cpu * min(usage.get_quantiles()[1], 1), 3)
        if isinstance(spec.runtime, str):
            job.expected_runtime = job.runtime_bound = math.inf
        elif spec.runtime is None:
            runtimes = self._find_history("runtime", groups, MIN_SAMPLES)
            job.expected_runtime, job.runtime_bound = runtimes.get_quantiles() if runtimes else (None, None)
        else:
            job.expected_runtime = job.runtime_bound = spec.runtime
            if ratios := self._find_history("ratio", [*groups, (None, None)], MIN_SAMPLES_TO_OVERRIDE):
                job.expected_runtime = spec.runtime * min(ratios.get_quantiles()[0], 1)
            if spec.name and (ratios := self._find_history("ratio", groups[:1], MIN_SAMPLES_TO_OVERRIDE)):
                job.expected_runtime, job.runtime_bound = (spec.runtime * ratio for ratio in ratios.get_quantiles())
                if max(ratios.values) <= 1 + MAX_RATIO_ERROR:  # no run has exceeded its stated runtime
                    job.runtime_bound = min(job.runtime_bound, spec.runtime)
        bound = job.runtime_bound
        if groups and bound and bound < math.inf and (runtimes := self._find_history("runtime", groups, 1)):
            job.runtime_low_estimate = runtimes.compute_low_estimate(bound)

    def record_bound_ratio(self, job: Job, now: float) -> None:
        """Add the ratio of actual runtime to `runtime_bound` of a `job` that finished in its first attempt."""
        if job.runtime_bound and job.runtime_bound < math.inf and job.attempt <= 1:
            ratio = _estimate_work_seconds(job, job.attempt_end_time or now) / job.runtime_bound
            for user in {job.spec.user, None}:
                self._add_sample(_get_ratio_key(job, user), ratio, MAX_RATIO_SAMPLES).update_distribution()

    def predict_distribution(self, job: Job) -> RuntimeDistribution:
        """Return the distribution for the user of `job`, or else that of the pool with a scale of at least 1."""
        if (history := self._histories.get(_get_ratio_key(job, job.spec.user))) and history.distribution:
            return history.distribution
        if (history := self._histories.get(_get_ratio_key(job, None))) and history.distribution:
            scale, shares = history.distribution
            return RuntimeDistribution(max(scale, 1.0), tuple(share * min(scale, 1.0) for share in shares))
        return RuntimeDistribution()

    def _find_history(self, measure: str, groups: list[JobGroup], min_samples: int) -> SampleWindow | None:
        for name, user in groups:
            if (history := self._histories.get((measure, name, user))) and len(history.values) >= min_samples:
                return history
        return None

    def _add_sample(self, key: HistoryKey, value: float, max_samples: int = MAX_SAMPLES) -> SampleWindow:
        if (history := self._histories.get(key)) is None:
            history = self._histories[key] = SampleWindow(max_samples)
            if len(self._histories) > MAX_HISTORIES:
                self._histories.popitem(last=False)
        self._histories.move_to_end(key)
        history.add_sample(value)
        return history


def _estimate_work_seconds(job: Job, end_time: float) -> float:
    """Return the runtime that `job`, which finished at `end_time`, would have had without a GPU power limit.

    Within the error of the speed estimate, the value closest to the stated runtime is chosen, so that this error does
    not look like an inaccurate statement.
    """
    seconds, stated_runtime = job.progress_seconds + job.get_work_seconds(end_time), job.spec.runtime
    if job.slowdown is None or stated_runtime is None or isinstance(stated_runtime, str):
        return seconds
    error_seconds = job.slowdown.error_seconds
    return min(max(stated_runtime, seconds - error_seconds), seconds + error_seconds)


def _get_ratio_key(job: Job, user: str | None) -> HistoryKey:
    return "long_ratio" if (job.runtime_bound or 0) > LONG_RUNTIME_SECONDS else "short_ratio", None, user


def _list_job_groups(job: Job) -> list[JobGroup]:
    """Return the groups whose history applies to `job`, most specific first."""
    name, user = job.spec.name, job.spec.user
    if name and user:
        return [(name, user), (name, None), (None, user)]
    return [(name, user)] if name or user else []
