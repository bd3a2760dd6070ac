"""Runs the connectors in a worker, and reports their status."""

from typing import TYPE_CHECKING, Any

import msgspec

from policies.queries.ledger_queries import get_pool_savings
from streams.connectors.status_report import WorkerSourceStatus, build_worker_source_status
from streams.http.time_slicing import QueryRunner
from streams.worker.connectors.services import ConnectorServices

if TYPE_CHECKING:
    from streams.worker.worker import Worker


class ConnectorRegistration:
    """The constructor raises SettingsError if a connector's settings are invalid."""

    def __init__(self, worker: "Worker") -> None:
        self._worker, self._context = worker, worker.context
        self._services = ConnectorServices(worker.context, self._get_savings)

    def start_connectors(self) -> None:
        for component, run in self._services.get_components().items():
            self._worker.start_component(component, run)

    async def get_status(self) -> WorkerSourceStatus:
        worker, context = self._worker, self._context
        sample_times = await worker.forecasts.thread.call_function(self._get_last_sample_times)
        nodes = [node for scheduler in worker.get_schedulers().values() for node in scheduler.state.nodes]
        topics = context.settings.connectors.metric_topics
        missing_topics = [topic for topic in topics if topic not in context.partition_counts]
        return build_worker_source_status(self._services.statuses.values(), sample_times, nodes, missing_topics)

    def _get_last_sample_times(self) -> dict[str, float]:
        history = self._worker.forecasts.forecaster.history
        times = history.seen.tolist()
        return {node: max(times[row] for row in rows.values()) for node, rows in history.nodes.items() if rows}

    async def _get_savings(self) -> dict[str, dict[str, Any]]:
        """Return the savings by pool. The query runs in time slices, since on a large pool it would delay a round."""
        runner, now = QueryRunner(self._context), self._context.clock.now()
        return {
            pool: msgspec.to_builtins(await runner.run_query(get_pool_savings(scheduler, now)))
            for pool, scheduler in self._worker.get_schedulers().items()
        }
