"""A pool of single-threaded processes that exit with their parent."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager

from threadpoolctl import threadpool_limits


@contextmanager
def open_process_pool(
    worker_count: int, initializer: Callable[[], None] | None = None
) -> Iterator[ProcessPoolExecutor]:
    """Yield a pool of `worker_count` processes that each call `initializer`. Exit terminates them, even mid-task."""
    existing_children = set(multiprocessing.active_children())
    pool = ProcessPoolExecutor(
        worker_count, multiprocessing.get_context("spawn"), initialize_child_process, (initializer,)
    )
    try:
        yield pool
    finally:
        for worker in set(multiprocessing.active_children()) - existing_children:
            worker.terminate()
        pool.shutdown(cancel_futures=True)


def initialize_child_process(initializer: Callable[[], None] | None = None) -> None:
    """Limit the numeric libraries of this spawned process to one thread, and make it exit with its parent."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent receives SIGINT too, and terminates this process
    threadpool_limits(1)
    os.environ["OMP_NUM_THREADS"] = "1"  # for torch, which is imported later if at all
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    if initializer:
        initializer()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
