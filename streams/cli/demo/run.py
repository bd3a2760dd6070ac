"""Runs a worker and a simulated fleet in one process. They share only an accelerated clock."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from typing import Any, NoReturn

from policies.contract.events import Event, Grid, Metric, NodeUp
from policies.contract.values import MINUTE
from policies.queries.carbon_queries import build_savings_report
from streams.cli.demo.display import DemoDisplay
from streams.cli.demo.fleet_simulator import FleetSimulator
from streams.client.queries import KafkaSession
from streams.kafka.follow import follow_topic, open_submitter
from streams.kafka.topics import Topics, ensure_topics
from streams.runtime.clock import AcceleratedClock
from streams.runtime.tasks import run_until_first_completes
from streams.settings.kafka import KafkaSettings
from streams.settings.loading import Settings
from streams.worker.context import WorkerContext
from streams.worker.intake.events import build_grid_key
from streams.worker.worker import Worker

HISTORY_TIMEOUT_SECONDS = 120.0
MAX_CLOCK_LEAD_SECONDS = 4 * MINUTE  # simulated time; a stop is confirmed within three of these, before `lost_after`
REMOTE_WARMUP_SECONDS = 5.0  # for external workers to ingest the grid history before the first job
DecisionCallback = Callable[[dict[str, Any]], None]


async def run_fleet_only(
    kafka: KafkaSettings, simulator: FleetSimulator, on_decision: DecisionCallback, duration_seconds: float | None
) -> None:
    """Run `simulator` against the external workers on `kafka`, for at most `duration_seconds`."""
    async with (
        open_submitter(kafka) as producer,
        follow_topic(kafka, Topics(kafka).decisions, from_start=False) as decisions,
    ):
        await simulator.send_history(producer)
        await asyncio.sleep(REMOTE_WARMUP_SECONDS)
        await _run_with_time_limit(duration_seconds, simulator.run_fleet(producer, decisions, on_decision))


class DemoRunner:
    def __init__(
        self,
        settings: Settings,
        clock: AcceleratedClock,
        simulator: FleetSimulator,
        display: DemoDisplay,
        on_decision: DecisionCallback,
    ) -> None:
        self._settings, self._clock, self._simulator = settings, clock, simulator
        self._display, self._on_decision = display, on_decision
        self.savings = {"carbon_saved_kg": 0.0, "cost_saved": 0.0, "slowing_saved_kg": 0.0}

    async def run_demo(self, duration_seconds: float | None) -> None:
        worker = Worker(WorkerContext(self._settings, self._clock, await ensure_topics(self._settings.kafka)))
        await run_until_first_completes(self._run_fleet(worker, duration_seconds), worker.run())

    async def _run_fleet(self, worker: Worker, duration_seconds: float | None) -> None:
        kafka = self._settings.kafka
        async with (
            open_submitter(kafka) as producer,
            follow_topic(kafka, Topics(kafka).decisions, from_start=True) as decisions,
        ):
            history = await self._simulator.send_history(producer)
            await _wait_for_history(worker, history)
            self._display.print_line(
                f"Kafka is at {kafka.broker} and the dashboard at {worker.url}/\n"
                f"The clock runs at {self._clock.speed:g} times real time. Ctrl-C ends the demo.\n"
            )
            self._clock.start()
            savings_task = asyncio.create_task(self._poll_savings(worker))
            try:
                fleet = self._simulator.run_fleet(producer, decisions, self._on_decision)
                await _run_with_time_limit(duration_seconds, run_until_first_completes(fleet, self._pace_clock(worker)))
            finally:
                savings_task.cancel()
                self._update_savings(worker)

    async def _pace_clock(self, worker: Worker) -> NoReturn:
        """Keep the clock within MAX_CLOCK_LEAD_SECONDS of the oldest job event or decision that is in transit.

        A slow host then slows the clock. Otherwise its Kafka latency would exceed the scheduler's timeouts.
        """
        async with AsyncExitStack() as connections:
            session, clock, simulator = KafkaSession(self._settings.kafka, connections), self._clock, self._simulator
            clock.limit = clock.now() + MAX_CLOCK_LEAD_SECONDS
            while True:
                query_time = clock.now()
                pools, simulator.unconfirmed_pools = simulator.unconfirmed_pools, set()
                for pool in pools:
                    await session.query_pool(pool, wait_for_worker=True)
                sequences = {pool: scheduler.state.sequence for pool, scheduler in worker.get_schedulers().items()}
                while any(simulator.sequences.get(pool, 0) < sequence for pool, sequence in sequences.items()):
                    await asyncio.sleep(0.002)
                clock.limit = query_time + MAX_CLOCK_LEAD_SECONDS
                await asyncio.sleep(clock.get_seconds_until(query_time + MAX_CLOCK_LEAD_SECONDS / 4))

    async def _poll_savings(self, worker: Worker) -> NoReturn:
        while True:
            await asyncio.sleep(0.5)
            self._update_savings(worker)

    def _update_savings(self, worker: Worker) -> None:
        now = self._clock.now()
        if reports := [build_savings_report(scheduler, now) for scheduler in worker.get_schedulers().values()]:
            self.savings = {name: sum(getattr(report, name) for report in reports) for name in self.savings}
        self._display.update_summary(now, *self.savings.values())


async def _wait_for_history(worker: Worker, history: list[Event]) -> None:
    """Wait until `worker` is ready and has ingested `history`, or is ready after HISTORY_TIMEOUT_SECONDS."""
    grid_keys = {build_grid_key(event) for event in history if isinstance(event, Grid)}
    nodes = {(event.pool, event.node) for event in history if isinstance(event, NodeUp)}
    sampled_nodes = {event.node for event in history if isinstance(event, Metric) and "cpu" in event.values}
    deadline = time.monotonic() + HISTORY_TIMEOUT_SECONDS
    while not worker.is_ready or (
        time.monotonic() < deadline and not _has_ingested_history(worker, grid_keys, nodes, sampled_nodes)
    ):
        await asyncio.sleep(0.1)


def _has_ingested_history(
    worker: Worker, grid_keys: set[bytes], nodes: set[tuple[str, str]], sampled_nodes: set[str]
) -> bool:
    known_nodes = {
        (pool, node) for pool, scheduler in worker.get_schedulers().items() for node in scheduler.state.nodes
    }
    has_grid = len(worker.signals.grid) >= len(grid_keys)
    return has_grid and nodes <= known_nodes and sampled_nodes <= worker.signals.load_summaries.keys()


async def _run_with_time_limit(duration_seconds: float | None, work: Awaitable[None]) -> None:
    timeout = asyncio.timeout(duration_seconds)
    try:
        async with timeout:
            await work
    except TimeoutError:
        if not timeout.expired():
            raise
