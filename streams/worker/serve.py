"""Runs a worker process: its event loop and, if no broker is configured, a local Kafka."""

import asyncio
import gc
import os
import sys
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import uvloop
from msgspec import structs
from threadpoolctl import threadpool_limits

from policies.errors import SettingsError
from streams.kafka.local import FSYNC_PROPERTIES, LocalKafka, require_free_port
from streams.kafka.topics import Topics, prepare_worker_topics
from streams.runtime.addresses import is_loopback
from streams.runtime.clock import Clock
from streams.runtime.signals import run_until_signal, stop_on_signal
from streams.runtime.supervision import log
from streams.runtime.tasks import run_until_first_completes
from streams.settings.loading import Settings
from streams.worker.context import WorkerContext
from streams.worker.reload import SettingsWatcher
from streams.worker.restore import RestoreMarker
from streams.worker.shadow.instance import build_shadow_settings
from streams.worker.warmup import compile_scheduler_kernels

# The matrices are small, so additional threads would only busy-wait on cores that scheduling needs.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def run_worker(
    watcher: SettingsWatcher,
    clock: Clock | None = None,
    poll_feeds: bool = False,
    restored: bool = False,
    run_executor: Callable[[Settings], Awaitable[None]] | None = None,
) -> None:
    """Run a worker until SIGINT or SIGTERM. A shadow polls connector sources only if `poll_feeds` is set.

    `restored` states that Kafka's data comes from a backup. For the local Kafka, this is also detected automatically.
    `run_executor` runs on the worker's event loop, and receives the settings with the broker's address.
    """
    validate_http_settings(watcher.settings)
    marker = None if watcher.settings.kafka.broker else RestoreMarker(get_kafka_directory(watcher.settings))

    async def run_with_settings(settings: Settings) -> None:
        if Topics(settings.kafka).is_shadow:
            settings = build_shadow_settings(settings, poll_feeds)
        context = WorkerContext(settings, clock or Clock(), await prepare_worker_topics(settings.kafka))
        if restored or (marker and marker.is_copied()):
            log.warning("Kafka's data is from a backup. Placement waits until the executors have reported.")
            context.restore_time = context.clock.now()
        from streams.worker.worker import Worker

        worker = Worker(context, watcher).run(on_ready=marker.renew_token if marker else None)
        await (run_until_first_completes(worker, run_executor(settings)) if run_executor else worker)

    with stop_on_signal(), ensure_broker(watcher.settings) as settings:
        run_event_loop(lambda: run_with_settings(settings))


@contextmanager
def ensure_broker(settings: Settings, fsync: bool = True) -> Iterator[Settings]:
    """Yield `settings` if they name a broker. Otherwise run a local Kafka, and yield settings with its address."""
    if settings.kafka.broker:
        yield settings
        return
    if settings.kafka.security_protocol != "PLAINTEXT":
        raise SettingsError("The local Kafka has no TLS or SASL: name your own with --broker or `kafka.broker`.")
    threading.Thread(target=compile_scheduler_kernels, daemon=True).start()  # while Kafka starts
    properties = FSYNC_PROPERTIES if fsync else None
    with LocalKafka(get_kafka_directory(settings), settings.worker.kafka_port, properties=properties) as kafka:
        log.info(
            "No --broker was given, so a local Kafka runs at %s, with its data in %s.", kafka.address, kafka.directory
        )
        yield structs.replace(settings, kafka=structs.replace(settings.kafka, broker=kafka.address))


def get_kafka_directory(settings: Settings) -> Path:
    return Path(settings.worker.data_dir) / "kafka"


def validate_http_settings(settings: Settings) -> None:
    worker = settings.worker
    if not is_loopback(worker.bind) and not worker.token:
        raise SettingsError(f"HTTP on {worker.bind} needs a token: set LOWTIDE_WORKER_TOKEN to 16 characters or more.")
    require_free_port(worker.port, "choose another with --port", worker.bind)


def run_event_loop(main: Callable[[], Coroutine[Any, Any, Any]]) -> None:
    """Run `main` on a uvloop event loop. SIGINT or SIGTERM cancels it once, so that it can shut down gracefully."""

    # A BLAS library that was loaded before this module has not read OPENBLAS_NUM_THREADS.
    threadpool_limits(1, user_api="blas")
    # A short switch interval makes the forecaster thread release the GIL promptly to the scheduler.
    sys.setswitchinterval(0.0005)
    # A full garbage collection traverses every job, so it is made rare. Job records have no reference cycles.
    gc.set_threshold(20_000, 20, 1_000)
    loop = uvloop.new_event_loop()
    asyncio.set_event_loop(loop)
    loop.run_until_complete(run_until_signal(lambda _: main()))
