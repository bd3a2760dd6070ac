"""The connectors that run in the background of a worker."""

import asyncio
import importlib
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

from policies.contract.values import MINUTE
from streams.connectors.event_publisher import EventPublisher, open_event_publisher
from streams.connectors.grid.poller import GridPoller
from streams.connectors.grid.providers import GridProviders
from streams.connectors.history.influxql import InfluxHistorySource
from streams.connectors.history.pollers import HistoryPoller
from streams.connectors.history.prometheus import PrometheusHistorySource
from streams.connectors.history.source import HistorySource
from streams.connectors.status import ConnectorStatus, poll_periodically, retry_until_success
from streams.worker.connectors.influx_sink import (
    DecisionLineEncoder,
    ForecastLineEncoder,
    InfluxSink,
    MetricLineEncoder,
)
from streams.worker.context import WorkerContext

POLL_INTERVAL_SECONDS = 0.25
WARM_START_MAX_RETRY_DELAY_SECONDS = 5 * MINUTE

AnyCoroutine = Coroutine[Any, Any, Any]
SavingsProvider = Callable[[], Awaitable[Mapping[str, Mapping[str, Any]]]]
"""Returns the savings report of each pool that this worker owns."""


class ConnectorServices:
    """The worker's connector tasks. The constructor validates the settings, and raises SettingsError."""

    def __init__(self, context: WorkerContext, compute_savings: SavingsProvider) -> None:
        self._context, self._compute_savings = context, compute_savings
        self._settings = settings = context.settings.connectors
        self._providers = GridProviders(settings)
        self._prometheus = PrometheusHistorySource(settings) if settings.prometheus.url else None
        self._influx = InfluxHistorySource(settings) if settings.influxdb.url else None
        self.statuses: dict[str, ConnectorStatus] = {}

    def get_components(self) -> dict[str, Callable[[], Awaitable[None]]]:
        """Return the configured components by name. Each returns when the shard assignment changes, to be restarted."""
        components: dict[str, Callable[[], Awaitable[None]]] = {}
        if self._providers.feeds or self._prometheus or self._influx:
            components["feeds"] = self._poll_sources
        if self._influx and self._settings.influxdb.write:
            components["influxdb"] = self._export_to_influxdb
        return components

    async def _poll_sources(self) -> None:
        """Poll the grid feeds and metric stores while this worker is the leader."""
        context = self._context
        await _wait_until(context.is_leader, lambda: context.modes.leave_mode("feeds"))
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self._providers.close)
            for store in filter(None, (self._prometheus, self._influx)):
                await stack.enter_async_context(store.client)
            publisher = await stack.enter_async_context(open_event_publisher(context.settings.kafka))
            context.modes.leave_mode("feeds")
            await _run_while(
                context.is_leader,
                [*self._create_grid_pollers(stack, publisher), *self._create_history_pollers(stack, publisher)],
            )

    def _create_grid_pollers(self, stack: AsyncExitStack, publisher: EventPublisher) -> list[AnyCoroutine]:
        coroutines: list[AnyCoroutine] = []
        for (region, signal), feed in self._providers.feeds.items():
            status = self._register_status(
                stack, f"{signal} feed of {region}", getattr(self._settings.grid[region], signal)
            )
            poller = GridPoller(feed, region, signal, self._settings.grid_backfill, publisher, status)
            coroutines.append(
                poll_periodically(poller.poll_feed, status, self._context.modes, feed.poll_interval_seconds)
            )
        return coroutines

    def _create_history_pollers(self, stack: AsyncExitStack, publisher: EventPublisher) -> list[AnyCoroutine]:
        settings, modes = self._settings, self._context.modes
        coroutines: list[AnyCoroutine] = []

        def create_poller(store: HistorySource, purpose: str) -> tuple[HistoryPoller, ConnectorStatus]:
            status = self._register_status(stack, f"{store.client.name} {purpose}", store.client.url)
            return HistoryPoller(store, publisher, status), status

        if self._prometheus:
            live_poller, status = create_poller(self._prometheus, "metrics")
            interval_seconds = round(settings.prometheus.every)
            coroutines.append(
                poll_periodically(partial(live_poller.poll_source, interval_seconds), status, modes, interval_seconds)
            )
        for store, store_settings in ((self._prometheus, settings.prometheus), (self._influx, settings.influxdb)):
            if store and store_settings.warm_start:
                history_poller, status = create_poller(store, "history")
                coroutines.append(
                    retry_until_success(
                        partial(history_poller.backfill_history, store_settings.warm_start),
                        status,
                        modes,
                        WARM_START_MAX_RETRY_DELAY_SECONDS,
                    )
                )
        return coroutines

    async def _export_to_influxdb(self) -> None:
        context, settings, topics = self._context, self._settings.influxdb, self._context.topics
        await _wait_until(lambda: bool(context.shards), lambda: context.modes.leave_mode("influxdb"))
        # The InfluxDB client is slow to import, so it is imported in a thread.
        writer_module = await asyncio.to_thread(importlib.import_module, "streams.connectors.influx.writer")
        exporters: dict[str, Callable[[InfluxSink], AnyCoroutine]] = {
            "metrics": lambda sink: sink.export_topic(topics.samples, MetricLineEncoder()),
            "forecasts": lambda sink: sink.export_topic(topics.forecasts, ForecastLineEncoder()),
            "decisions": lambda sink: sink.export_topic(topics.decisions, DecisionLineEncoder()),
            "savings": lambda sink: sink.export_savings(self._compute_savings),
        }
        async with AsyncExitStack() as stack:
            writer = await stack.enter_async_context(writer_module.InfluxWriter(settings))
            coroutines = [
                exporters[kind](
                    InfluxSink(context, writer, self._register_status(stack, f"InfluxDB {kind}", str(settings.url)))
                )
                for kind in dict.fromkeys(settings.write)
            ]
            context.modes.leave_mode("influxdb")
            assignment = self._get_assignment()
            await _run_while(lambda: self._get_assignment() == assignment, coroutines)

    def _get_assignment(self) -> object:
        context = self._context
        return (
            context.shards,
            context.partition_counts[context.topics.forecasts],
            context.partition_counts[context.topics.decisions],
        )

    def _register_status(self, stack: AsyncExitStack, name: str, source: str) -> ConnectorStatus:
        """Create a connector status, which stays in `statuses` until `stack` closes."""
        self.statuses[name] = ConnectorStatus(name, source)
        stack.callback(self.statuses.pop, name)
        stack.callback(self._context.modes.leave_mode, name)
        return self.statuses[name]


async def _wait_until(condition: Callable[[], bool], on_poll: Callable[[], None] = lambda: None) -> None:
    while not condition():
        on_poll()
        await asyncio.sleep(POLL_INTERVAL_SECONDS)


async def _run_while(condition: Callable[[], bool], coroutines: list[AnyCoroutine]) -> None:
    """Run `coroutines` while `condition` is true. Raises the first error after cancelling the others."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in coroutines]
            await _wait_until(lambda: not condition())
            for task in tasks:
                task.cancel()
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
