"""Estimates the backlog ranked ahead of a job, from which its start time is predicted."""

import math

import numpy as np

from policies.queueing.order import NORMAL, URGENCY_COUNT

SIZE_BUCKET_COUNT = 40  # powers of two of the size key


class BacklogEstimator:
    """A histogram of pending work by rank. Work is in seconds of the whole pool's capacity."""

    def __init__(self) -> None:
        self._work_by_bucket = np.zeros(3 * URGENCY_COUNT * SIZE_BUCKET_COUNT)
        self.jobs: dict[str, tuple[int, float]] = {}  # the bucket and work of each

    def add_job(self, job_id: str, level: int, key: float, work: float) -> None:
        self.discard_job(job_id)
        bucket = _get_bucket(level, key)
        self.jobs[job_id] = bucket, work
        self._work_by_bucket[bucket] += work

    def discard_job(self, job_id: str) -> None:
        if entry := self.jobs.pop(job_id, None):
            self._work_by_bucket[entry[0]] -= entry[1]

    def get_work_ahead(self, job_id: str, level: int, key: float) -> float:
        _, own_work = self.jobs.get(job_id, (0, 0.0))
        return max(float(self._work_by_bucket[: _get_bucket(level, key) + 1].sum()) - own_work, 0.0)


def _get_bucket(level: int, key: float) -> int:
    size = min(int(math.log2(max(key, 1))), SIZE_BUCKET_COUNT - 1) if level % URGENCY_COUNT == NORMAL else 0
    return level * SIZE_BUCKET_COUNT + size
