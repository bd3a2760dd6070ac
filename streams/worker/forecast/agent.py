"""The forecast agent: maintains the load history of its shards' nodes, and forecasts each node once a minute."""

import asyncio
import time
from collections.abc import MutableMapping, Sequence
from typing import Any, NoReturn

from forecasting.load.fleet import compile_fallback
from policies.contract.values import MINUTE
from streams.kafka.batches import RecordsByPartition, compute_partition, read_range, send_to_partitions
from streams.kafka.clients import create_consumer, create_producer, open_kafka_client
from streams.kafka.serialization import pack_record
from streams.runtime.supervision import describe_error, supervise_component
from streams.worker.context import WorkerContext
from streams.worker.forecast import metrics
from streams.worker.forecast.checkpoints import HistoryCheckpointer
from streams.worker.forecast.models.fine_tuner import FineTuner
from streams.worker.forecast.models.serving import ModelServer
from streams.worker.forecast.predictor import IsolatedPredictor
from streams.worker.forecast.state import ForecastState
from streams.worker.forecast.thread import ForecastThread

TICK_RANGE_SECONDS = (0.05, 0.5)  # lower bound for an accelerated clock, upper bound for the wall clock
MAINTENANCE_INTERVAL_SECONDS = 15.0


class ForecastAgent:
    """All access to `state` and `forecaster` must run in `thread`."""

    def __init__(self, context: WorkerContext, table: MutableMapping[bytes, bytes]) -> None:
        self.context, self.table = context, table
        self.state = ForecastState(context.get_shard)
        self.forecaster = self.state.fleet
        self.thread = ForecastThread("forecaster", context.modes)
        self.model_server = ModelServer(context, self.state, self.thread)
        self.positions: dict[int, int] = {}  # the next offset of each shard whose history is restored
        self._predictor = IsolatedPredictor(context)
        self._ready_shards: set[int] = set()
        self._skipped_shards: set[int] = set()  # shards that received samples during their restore
        self._model_tasks: list[asyncio.Task[NoReturn]] = []

    def start_model_tasks(self) -> None:
        """Start model loading and fine-tuning. The fallback model is used until loading completes."""
        fine_tuner = FineTuner(self.context, self.state, self.thread, self.model_server)
        components = {"models": self.model_server.run, "learning": fine_tuner.run}
        self._model_tasks = [
            asyncio.create_task(supervise_component(*component, self.context.modes)) for component in components.items()
        ]

    def is_shard_ready(self, shard: int) -> bool:
        """Return whether `table` has a forecast for every node of `shard`."""
        return shard in self._ready_shards

    async def maintain_shard_history(self, shard: int) -> NoReturn:
        """Restore the history of `shard`, and then checkpoint it periodically until cancelled."""
        kafka, checkpointer = (
            self.context.settings.kafka,
            HistoryCheckpointer(self.context, self.state, self.thread, shard),
        )
        try:
            async with open_kafka_client(create_consumer(kafka), kafka) as consumer:
                position = await self._replay_samples(
                    consumer, shard, await checkpointer.restore_history(consumer), None
                )
                await self.thread.call_function(self.state.invalidate_shard_forecasts, shard)
                self.positions[shard] = position
                if shard in self._skipped_shards:
                    self._skipped_shards.discard(shard)
                    self._advance_position(shard, await self._replay_samples(consumer, shard, position, None))
            while True:
                self.context.modes.leave_mode(f"history-{shard}")
                await asyncio.sleep(max(self.context.settings.forecasts.checkpoint_every, 1))
                await self._save_checkpoint(checkpointer, shard)
        finally:
            self.positions.pop(shard, None)
            self._ready_shards.discard(shard)

    async def process_record(self, shard: int, offset: int, value: bytes) -> None:
        """Ingest the samples record at `offset`. Faust may redeliver records, and skip some during a rebalance."""
        if shard not in self.positions:  # waiting for the restore would block the other shards
            self._skipped_shards.add(shard)
            return
        if offset > self.positions.get(shard, offset):
            kafka = self.context.settings.kafka
            async with open_kafka_client(create_consumer(kafka), kafka) as consumer:
                self._advance_position(
                    shard, await self._replay_samples(consumer, shard, self.positions.get(shard, offset), offset)
                )
        if offset == self.positions.get(shard):
            self.positions[shard] = offset + 1
            await self._ingest_samples(shard, [value])

    async def run(self) -> NoReturn:
        """Forecast each node whenever `get_due_batches` returns it.

        Nodes are removed only by this loop, so never during a forecast.
        """
        kafka, clock, maintenance_time = self.context.settings.kafka, self.context.clock, 0.0
        await self.thread.call_function(compile_fallback)
        async with open_kafka_client(create_producer(kafka), kafka) as producer:
            while True:
                await self.context.assignment_stable.wait()
                if time.monotonic() > maintenance_time:
                    await self._run_maintenance(producer)
                    maintenance_time = time.monotonic() + MAINTENANCE_INTERVAL_SECONDS
                restored_shards = set(self.positions)
                arguments = clock.now(), restored_shards, "metrics" in self.context.lagging_intakes
                for nodes in await self.thread.call_function(self.state.get_due_batches, *arguments):
                    await self._forecast_nodes(producer, nodes)
                    await self.context.yield_to_scheduler()
                self._ready_shards = restored_shards & self.positions.keys()
                self.context.modes.leave_mode("forecasts")
                await asyncio.sleep(min(max(MINUTE / 4 / clock.speed, TICK_RANGE_SECONDS[0]), TICK_RANGE_SECONDS[1]))

    async def _replay_samples(self, consumer: Any, shard: int, start: int | None, end: int | None) -> int:
        """Ingest the records of `shard` in [`start`, `end`), and return the next offset."""
        async for records in read_range(consumer, self.context.topics.samples, shard, start, end):
            await self._ingest_samples(shard, [record.value for record in records])
        return int(await consumer.position(next(iter(consumer.assignment()))))

    def _advance_position(self, shard: int, position: int) -> None:
        if shard in self.positions:
            self.positions[shard] = max(self.positions[shard], position)

    async def _save_checkpoint(self, checkpointer: HistoryCheckpointer, shard: int) -> None:
        """Checkpoint `shard`. A failure only lengthens the next replay, so it is reported and not raised."""
        kafka, mode = self.context.settings.kafka, f"checkpoint-{shard}"
        try:
            async with open_kafka_client(create_producer(kafka), kafka) as producer:
                await checkpointer.save_history(producer, self.positions[shard])
        except Exception as error:
            self.context.modes.enter_mode(mode, f"History is not being saved. {describe_error(error)}", error)
        else:
            self.context.modes.leave_mode(mode)
            metrics.checkpoints.inc()

    async def _ingest_samples(self, shard: int, values: Sequence[bytes | None]) -> None:
        try:
            await self.thread.call_function(self.state.add_records, shard, values, self.context.clock.now())
        except Exception as error:
            self.context.modes.enter_mode("samples", f"Samples are being dropped. {describe_error(error)}", error)
        else:
            self.context.modes.leave_mode("samples")
        await self.context.yield_to_scheduler()

    async def _forecast_nodes(self, producer: Any, nodes: list[str]) -> None:
        topics, now, model = self.context.topics, self.context.clock.now(), self.forecaster.model
        draft = await self.thread.call_function(self.forecaster.prepare_input, now, nodes)
        prediction = await self._predictor.predict(model, draft.windows)
        output = await self.thread.call_function(self.state.complete_forecasts, draft, prediction)
        outgoing = self._build_forecast_records(output.documents)
        outgoing[topics.load_summaries, 0] = [(None, pack_record(output.summaries))]
        if output.power_readings:
            outgoing[topics.load_summaries, 0].append((b"watts", pack_record(output.power_readings)))
        await send_to_partitions(producer, outgoing)
        for node, document in output.documents.items():
            if self.context.get_shard(node) in self.context.shards:
                self.table[node.encode()] = document
        if model is self.forecaster.model:  # otherwise the nodes stay due for the new model
            await self.thread.call_function(self.state.schedule.record_forecasts, nodes, now)

    def _build_forecast_records(self, documents: dict[str, bytes] | dict[str, None]) -> RecordsByPartition:
        topic = self.context.topics.forecasts
        outgoing: RecordsByPartition = {}
        for node, document in documents.items():
            destination = topic, compute_partition(node, self.context.partition_counts[topic])
            outgoing.setdefault(destination, []).append((node.encode(), document))
        return outgoing

    async def _run_maintenance(self, producer: Any) -> None:
        """Remove the nodes of revoked shards and inactive nodes, and update the accuracy gauges."""
        await self.thread.call_function(self._remove_revoked_nodes)
        cutoff_time = self.context.clock.now() - self.context.settings.forecasts.forget_after
        inactive_nodes = await self.thread.call_function(
            self.state.remove_inactive_nodes, cutoff_time, set(self.positions)
        )
        for node in inactive_nodes:
            self.table.pop(node.encode(), None)
        await send_to_partitions(producer, self._build_forecast_records(dict.fromkeys(inactive_nodes)))
        metrics.update_accuracy_gauges(await self.thread.call_function(self.forecaster.get_accuracy))

    def _remove_revoked_nodes(self) -> None:
        """Remove the nodes of the shards that this worker does not own.

        Runs in `thread`, so that a reassigned shard's nodes are never removed after its restore has started.
        """
        self.state.remove_nodes(self.state.get_shard_nodes(set(range(self.context.shard_count)) - self.context.shards))
