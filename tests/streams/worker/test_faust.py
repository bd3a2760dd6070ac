"""Workarounds for defects in Faust."""

from pathlib import Path

from faust.types import ProcessingGuarantee

from streams.formats.sample_records import split_by_shard
from streams.kafka.batches import send_records
from streams.kafka.clients import create_producer, open_kafka_client
from streams.worker.app import build_app, create_forecast_table
from streams.worker.context import WorkerContext
from streams.worker.forecast.agent import ForecastAgent
from tests.streams.worker.conftest import create_worker_context


async def test_skipped_samples_are_refetched_and_only_an_undecodable_record_is_dropped(
    context: WorkerContext,
) -> None:
    def build_sample(node: str) -> bytes:
        return next(split_by_shard([node], [context.clock.now()], {"cpu": [0.5]}, lambda _: 0))[1]

    kafka, values = context.settings.kafka, [build_sample("a"), b"\xff", build_sample("b"), build_sample("c")]
    async with open_kafka_client(create_producer(kafka), kafka) as producer:
        await send_records(producer, context.topics.samples, 0, [(None, value) for value in values])
    agent = ForecastAgent(context, {})
    agent.positions[0] = 0
    await agent.process_record(0, 3, values[3])
    assert (sorted(agent.forecaster.nodes), agent.positions) == (["a", "b", "c"], {0: 4})


async def test_table_keys_are_routed_with_no_metadata_and_no_faust_transactions(tmp_path: Path) -> None:
    context, nodes = create_worker_context(), [f"n{index}" for index in range(9)]
    app = build_app(context, "http://127.0.0.1:1", tmp_path)
    table = create_forecast_table(app, context)
    assert [table.partition_for_key(node.encode()) for node in nodes] == list(map(context.get_shard, nodes))
    assert app.conf.processing_guarantee == ProcessingGuarantee.AT_LEAST_ONCE
