"""The worker's composition root: starts its components, and starts and stops shards as Faust assigns them."""

import asyncio
import socket
import tempfile
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from policies.errors import LowtideError
from policies.scheduler.cycle import Scheduler
from streams.http.routes import add_routes
from streams.kafka.clients import create_admin_client, open_kafka_client
from streams.kafka.topics import fetch_partition_counts
from streams.runtime.error_logs import log_failure
from streams.runtime.supervision import describe_error, log, supervise_component
from streams.settings.worker import WorkerSettings
from streams.worker import metrics
from streams.worker.app import build_app, create_forecast_table, get_shard_owners
from streams.worker.connectors.registration import ConnectorRegistration
from streams.worker.context import WorkerContext
from streams.worker.forecast.agent import ForecastAgent
from streams.worker.intake.backlog import UNREAD_EVENTS_MODE, monitor_intake_lag
from streams.worker.intake.events import EventRouter, GridRouter
from streams.worker.intake.metrics import MetricRouter
from streams.worker.intake.reader import IntakeConsumer
from streams.worker.intake.teams import TeamRouter
from streams.worker.policy.agent import PolicyAgent
from streams.worker.policy.signals import SignalCache
from streams.worker.query_backend import WorkerQueryBackend
from streams.worker.reload import SettingsWatcher
from streams.worker.shadow.intake import LiveDecisionRouter
from streams.worker.warmup import compile_scheduler_kernels

METADATA_REFRESH_SECONDS = 15.0
STOP_TIMEOUT_SECONDS = 5.0


class FaustStoppedError(LowtideError):
    """The Faust app has stopped, and cannot be restarted in the same process."""


def build_worker_url(settings: WorkerSettings) -> str:
    host = socket.gethostname() if settings.bind in ("0.0.0.0", "::") else settings.bind
    return (settings.url or f"http://{f'[{host}]' if ':' in host else host}:{settings.port}").rstrip("/")


class Worker:
    def __init__(self, context: WorkerContext, watcher: SettingsWatcher | None = None) -> None:
        self.context = context
        self.url = build_worker_url(context.settings.worker)
        self._temporary_directory = tempfile.TemporaryDirectory(prefix="lowtide-")
        self.app = build_app(context, self.url, Path(self._temporary_directory.name))
        self.table = create_forecast_table(self.app, context)
        self.signals = SignalCache(context)
        self.forecasts = ForecastAgent(context, self.table)
        self.agents: dict[int, PolicyAgent] = {}
        self.owners: dict[int, str] = {}  # each shard's owner URL
        self._tasks: dict[str, asyncio.Task[Any]] = {}
        self._kernels_compiled = asyncio.Event()
        self.connectors = ConnectorRegistration(self)
        self._register_faust_callbacks(watcher)
        add_routes(self.app.web.web_app, WorkerQueryBackend(self))  # type: ignore[attr-defined]

    @property
    def is_ready(self) -> bool:
        """Whether the worker has joined its consumer group and recovered its pools."""
        recovered = all(agent.pools is not None for agent in self.agents.values())
        return self.context.assignment_stable.is_set() and recovered and self.app.tables.actives_ready

    def get_schedulers(self) -> dict[str, Scheduler]:
        """Return the scheduler of each recovered pool, by pool name."""
        recovered = [agent.pools for agent in self.agents.values() if agent.pools]
        return {name: scheduler for pools in recovered for name, scheduler in pools.schedulers.items()}

    def start_component(self, name: str, run: Callable[[], Awaitable[object]]) -> None:
        """Run `run` as the supervised component `name` until the worker stops."""
        self._tasks[name] = asyncio.create_task(supervise_component(name, run, self.context.modes), name=name)

    async def run(self, on_ready: Callable[[], None] | None = None) -> NoReturn:
        """Run the worker until cancelled. `on_ready` is called once, after recovery."""
        start_task = asyncio.create_task(self.app.start())
        try:
            self._start_components()
            await asyncio.to_thread(compile_scheduler_kernels)
            self._kernels_compiled.set()
            while not self.is_ready:
                await self._check_faust(start_task)
            log.info("Ready at %s, with Kafka at %s.", self.url, ", ".join(self.context.settings.kafka.servers))
            self.forecasts.start_model_tasks()
            if on_ready:
                on_ready()
            while True:
                await self._check_faust(start_task, 1.0)
        finally:
            await self._stop_components()
            start_task.cancel()

    def _register_faust_callbacks(self, watcher: SettingsWatcher | None) -> None:
        app, context = self.app, self.context

        @app.agent(app.topic(context.topics.samples, value_type=bytes), name="forecast")
        async def consume_samples(stream: Any) -> None:
            async for event in stream.events():
                try:
                    await self.forecasts.process_record(
                        event.message.partition, event.message.offset, event.message.value
                    )
                except Exception as error:  # Faust would commit the offset; the next record triggers a replay
                    context.modes.enter_mode(
                        "samples-unread", f"Samples will be read again. {describe_error(error)}", error
                    )
                else:
                    context.modes.leave_mode("samples-unread")

        async def reload_settings() -> None:
            if watcher:
                watcher.reload_if_changed(context)

        async def remove_expired_signals() -> None:
            self.signals.remove_expired_values()

        app.timer(1.0)(reload_settings)
        app.timer(3600.0)(remove_expired_signals)
        app.on_partitions_revoked.connect(self._on_revoked)
        app.on_partitions_assigned.connect(self._on_assigned)

    def _start_components(self) -> None:
        context, topics = self.context, self.context.topics
        metric_topics = (topics.metrics, *context.settings.connectors.metric_topics)
        for intake in (
            IntakeConsumer(
                context, "jobs", (topics.nodes, topics.jobs), partial(EventRouter, context), is_high_priority=True
            ),
            # A separate consumer, so that a failing team topic does not delay heartbeats or executor reports.
            IntakeConsumer(
                context, "teams", topics.teams.values(), partial(TeamRouter, context), is_high_priority=True
            ),
            IntakeConsumer(
                context, "decisions", (topics.live_decisions,) * topics.is_shadow, partial(LiveDecisionRouter, context)
            ),
            IntakeConsumer(context, "grid", (topics.grid,), partial(GridRouter, context)),
            IntakeConsumer(context, "metrics", metric_topics, partial(MetricRouter, context)),
        ):
            if intake.topics:
                self.start_component(intake.component, intake.run)
        self.start_component(UNREAD_EVENTS_MODE, partial(monitor_intake_lag, context))
        self.start_component("grid", self.signals.follow_grid)
        self.start_component("outlooks", self.signals.follow_load_summaries)
        self.start_component("forecasts", self.forecasts.run)
        self.start_component("kafka", self._refresh_partition_counts)
        self.connectors.start_connectors()

    async def _on_revoked(self, *_: Any, **__: Any) -> None:
        """Clear `assignment_stable` at the start of a rebalance, without stopping any shard.

        Most shards stay assigned, and a reassigned shard is fenced by its new owner.
        """
        self.context.assignment_stable.clear()

    async def _on_assigned(self, *_: Any, **__: Any) -> None:
        context = self.context
        shards = frozenset(partition.partition for partition in self.app.assignor.assigned_actives())
        for shard in context.shards - shards:
            self._tasks.pop(self.agents.pop(shard).component).cancel()
            self._tasks.pop(f"history-{shard}").cancel()
        for shard in shards - context.shards:
            agent = self.agents[shard] = PolicyAgent(context, self.signals, shard)
            self.start_component(agent.component, partial(self._run_policy_agent, agent))
            self.start_component(f"history-{shard}", partial(self.forecasts.maintain_shard_history, shard))
        if shards != context.shards:
            log.info("This worker owns %d of %d shards.", len(shards), context.shard_count)
        context.shards, self.owners = shards, get_shard_owners(self.app, context)
        metrics.shards.set(len(shards))
        context.assignment_stable.set()

    async def _run_policy_agent(self, agent: PolicyAgent) -> None:
        await self._kernels_compiled.wait()
        await agent.run()

    async def _refresh_partition_counts(self) -> NoReturn:
        """Refresh the partition counts periodically, since users can add partitions and metric topics at any time."""
        kafka = self.context.settings.kafka
        async with open_kafka_client(create_admin_client(kafka), kafka) as admin:
            while True:
                self.context.partition_counts |= await fetch_partition_counts(admin)
                self.context.modes.leave_mode("kafka")
                await asyncio.sleep(METADATA_REFRESH_SECONDS)

    async def _check_faust(self, start_task: asyncio.Task[Any], delay_seconds: float = 0.02) -> None:
        await asyncio.sleep(delay_seconds)
        error = self.app.crash_reason or (start_task.exception() if start_task.done() else None)
        if error:
            log_failure("Faust has stopped.", error)
        if error or self.app.should_stop:
            raise FaustStoppedError(f"The worker left its consumer group. {describe_error(error) if error else ''}")

    async def _stop_components(self) -> None:
        self.context.assignment_stable.clear()
        try:
            async with asyncio.timeout(STOP_TIMEOUT_SECONDS):
                for agent in list(self.agents.values()):
                    await agent.commit_lock.acquire()
        except TimeoutError:
            log.warning(
                "A commit did not complete within %g s. The shard's next owner completes it.", STOP_TIMEOUT_SECONDS
            )
        for task in self._tasks.values():
            task.cancel()
        await asyncio.wait([*self._tasks.values(), asyncio.create_task(self.app.stop())], timeout=STOP_TIMEOUT_SECONDS)
        self._temporary_directory.cleanup()
