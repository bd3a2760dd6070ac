"""Runs simulations in parallel, one per process."""

import os
from collections.abc import Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from policies.errors import LowtideError
from policies.settings.policy import PolicySettings
from streams.formats.event_files import EventFile
from streams.offline.tuning.run_metrics import RunMetrics, measure_run
from streams.offline.tuning.time_splits import TimeSplit, slice_events
from streams.runtime.process_pool import open_process_pool

_worker_event_files: list[EventFile] = []  # set once per worker process


class SimulationRunner(NamedTuple):
    file: EventFile
    workers: int
    pool: ProcessPoolExecutor | None

    def submit_run(self, time_split: TimeSplit, settings: PolicySettings) -> Future[RunMetrics]:
        if self.pool:
            return self.pool.submit(_measure_in_worker, time_split, settings)
        future = Future[RunMetrics]()
        future.set_result(measure_run(slice_events(self.file, time_split), settings))
        return future


def count_available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def open_runner(file: EventFile, workers: int) -> Iterator[SimulationRunner]:
    """Yield a runner for `file` with `workers` processes. With one worker, simulations run in this process."""
    if workers == 1:
        yield SimulationRunner(file, 1, None)
        return
    try:
        with open_process_pool(workers, partial(_initialize_worker, file)) as pool:
            yield SimulationRunner(file, workers, pool)
    except BrokenProcessPool:
        raise LowtideError("A worker died, perhaps for lack of memory. Resume with fewer --workers.") from None


def _initialize_worker(file: EventFile) -> None:
    _worker_event_files.append(file)


def _measure_in_worker(time_split: TimeSplit, settings: PolicySettings) -> RunMetrics:
    return measure_run(slice_events(_worker_event_files[0], time_split), settings)
