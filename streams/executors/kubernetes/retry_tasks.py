"""Pod updates that are retried until they succeed or the pod is deleted."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from itertools import islice

from streams.executors.kubernetes.actions import PodEventRecorder
from streams.executors.kubernetes.api import KubernetesApiError
from streams.executors.kubernetes.cluster import ClusterCache
from streams.executors.kubernetes.pods import Pod
from streams.runtime.retry import compute_backoff_seconds

MAX_BATCH_SIZE = 200


class RetryTimer:
    def __init__(self, delay_seconds: float = 0) -> None:
        self.failure_count, self._not_before = 0, time.monotonic() + delay_seconds

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._not_before

    def record_failure(self, retry_after_seconds: float = 0) -> None:
        self.failure_count += 1
        backoff_seconds = compute_backoff_seconds(self.failure_count, 0.25, 16, jitter_ratio=0)
        self._not_before = time.monotonic() + max(retry_after_seconds, backoff_seconds)


@dataclass
class RetryTask:
    pod: Pod
    request: Callable[[], Awaitable[None]]
    timer: RetryTimer


class RetryQueue:
    def __init__(self, cluster: ClusterCache, recorder: PodEventRecorder) -> None:
        self._cluster, self._recorder = cluster, recorder
        self.tasks: dict[tuple[str, str], RetryTask] = {}

    def add_task(self, pod: Pod, kind: str, request: Callable[[], Awaitable[None]], delay_seconds: float = 0) -> None:
        """Run `request` after `delay_seconds`.

        Its first failure records an Event on `pod` with the reason `Failed{kind}`.
        """
        self.tasks[pod.uid, kind] = RetryTask(pod, request, RetryTimer(delay_seconds))

    async def run_due_tasks(self) -> None:
        due_keys = islice((key for key, task in self.tasks.items() if task.timer.is_due), MAX_BATCH_SIZE)
        await asyncio.gather(*map(self._run_task, list(due_keys)))

    async def _run_task(self, key: tuple[str, str]) -> None:
        task = self.tasks[key]
        try:
            if task.pod.uid in self._cluster.pods:
                await task.request()
            del self.tasks[key]
        except KubernetesApiError as error:
            if not task.timer.failure_count and error.status != 404:
                self._recorder.record_event(task.pod, f"Failed{key[1]}", f"{error} Lowtide will retry.", warning=True)
            task.timer.record_failure(error.retry_after_seconds)
