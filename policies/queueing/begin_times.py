"""Converts plans to begin times for a scheduler that stays in charge. The Slurm bridge and its simulation share it."""

import math
from collections import defaultdict, deque

from policies.contract.decisions import Defer
from policies.contract.events import JobSubmitted
from policies.contract.values import DAY, HOUR, MINUTE, parse_time

MAX_SAMPLES = 200
MIN_SAMPLES = 10
MAX_SAMPLE_AGE_SECONDS = DAY
WAIT_QUANTILE = 0.9
MIN_DEFERRAL_SECONDS = 10 * MINUTE  # longer than a first delay
START_MARGIN_SECONDS = MINUTE  # for the other scheduler's own latency
SIZE_CLASS_CORES = 8  # a job without GPUs is classed as if this many cores were one GPU
MIN_CHANGE_SHARE = 1 / 8  # of the remaining delay

WaitClass = tuple[str, int, int]  # the partition, and the orders of magnitude of the slack and the size


class QueueWaitEstimator:
    """Learns how long deferred jobs wait in the other scheduler's queue after their begin time.

    Jobs are classed by slack too, since one that was deferred for longer is older, and passes more of the queue.
    """

    def __init__(self) -> None:
        self._samples = defaultdict[WaitClass, deque[tuple[float, float]]](lambda: deque(maxlen=MAX_SAMPLES))
        self._estimates: dict[WaitClass, float] = {}

    def record_start(self, partition: str, spec: JobSubmitted, begin_time: float, start_time: float) -> None:
        """Record the wait of `spec` if it was deferred."""
        if (spec.deadline is None and spec.max_delay is None) or begin_time < spec.time + MIN_DEFERRAL_SECONDS:
            return
        for key in _list_classes(partition, spec):
            self._samples[key].append((start_time, max(start_time - begin_time, 0.0)))
            self._estimates.pop(key, None)

    def estimate_wait(self, now: float, partition: str, spec: JobSubmitted) -> float:
        """Return a high quantile of the recent waits of jobs like the flexible `spec`, of any size if those are few."""
        for key in _list_classes(partition, spec):
            samples = self._samples[key]
            while samples and samples[0][0] < now - MAX_SAMPLE_AGE_SECONDS:
                samples.popleft()
                self._estimates.pop(key, None)
            if len(samples) >= MIN_SAMPLES:
                break
        if key not in self._estimates:
            waits = sorted(wait for _, wait in samples) or [0.0]
            self._estimates[key] = waits[int(WAIT_QUANTILE * len(waits))]
        return self._estimates[key]


def _list_classes(partition: str, spec: JobSubmitted) -> tuple[WaitClass, WaitClass]:
    slack_class = int(math.log(max((_compute_latest_start(spec) - spec.time) / HOUR, 1), 4))
    size = spec.replicas * (spec.gpu or spec.cpu / SIZE_CLASS_CORES)
    return (partition, slack_class, math.ceil(size).bit_length()), (partition, slack_class, -1)


def _compute_latest_start(spec: JobSubmitted) -> float:
    """Return the last start that meets the limits of `spec`, or its submit time if it cannot be deferred."""
    latest_start = math.inf if spec.max_delay is None else spec.time + spec.max_delay
    if spec.deadline is not None and not isinstance(spec.runtime, str | None):
        latest_start = min(latest_start, spec.deadline - spec.runtime)
    return spec.time if latest_start == math.inf else latest_start


def get_planned_start(decision: Defer) -> float:
    """Return the start that `decision` plans: 0 for now, or infinity for a deferral with no planned end."""
    if decision.until is not None and decision.region is not None:
        return parse_time(decision.until)
    return math.inf if decision.code in ("carbon", "price") else 0.0


def compute_latest_begin(spec: JobSubmitted, queue_wait: float) -> float:
    """Return the last begin time at which the flexible job `spec` meets its limits after waiting for `queue_wait`."""
    # Whole minutes, so that the updates of many jobs can be batched.
    return (_compute_latest_start(spec) - queue_wait - START_MARGIN_SECONDS) // MINUTE * MINUTE


def should_change_begin(now: float, current: float, target: float) -> bool:
    """Return whether moving a begin time from `current` to `target` is worth an update."""
    current, target = max(current, now), max(target, now)
    return abs(target - current) > max(MIN_CHANGE_SHARE * (min(current, target) - now), 1)
