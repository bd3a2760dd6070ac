"""Sample ingestion and history checkpoints of the forecast agent, on a real broker."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import numpy as np
import pytest

from forecasting.load import history
from policies.contract.values import HOUR
from streams.formats.sample_records import split_by_shard
from streams.kafka.batches import send_records
from streams.kafka.clients import create_consumer, create_producer, open_kafka_client
from streams.runtime.clock import AcceleratedClock
from streams.settings.loading import Settings
from streams.worker.context import WorkerContext
from streams.worker.forecast import checkpoints
from streams.worker.forecast.agent import ForecastAgent
from streams.worker.forecast.checkpoints import HistoryCheckpointer
from streams.worker.forecast.state import ForecastState
from tests.forecasting.load.synthetic_loads import START, generate_noisy_load
from tests.live import TIMEOUT_SECONDS


@pytest.fixture
def create_agent(kafka, topics):
    def create_agent() -> ForecastAgent:
        return ForecastAgent(
            WorkerContext(Settings(kafka=kafka), AcceleratedClock(START + 3 * HOUR, 1), {topics.journal: 1}), {}
        )

    return create_agent


@pytest.fixture
async def producer(kafka, topics):
    async with open_kafka_client(create_producer(kafka), kafka) as producer:
        yield producer


def build_sample_record(node: str, values, first_minute: int = 0) -> bytes:
    times = START + 60 * (first_minute + np.arange(len(values)))
    [(_, packed)] = split_by_shard([node] * len(values), times, {"cpu": values}, lambda node: 0)
    return packed


def get_history_values(agent: ForecastAgent) -> dict[str, list[float]]:
    return {node: agent.forecaster.get_series(node)[0].values.tolist() for node in agent.forecaster.nodes}


@asynccontextmanager
async def run_shard_history(agent: ForecastAgent, position: int) -> AsyncIterator[None]:
    task = asyncio.create_task(agent.maintain_shard_history(0))
    try:
        async with asyncio.timeout(TIMEOUT_SECONDS):
            while agent.positions.get(0) != position:
                assert not task.done(), task.exception()
                await asyncio.sleep(0.01)
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])


async def test_invalid_record_does_not_drop_adjacent_records(create_agent, producer, topics):
    await send_records(
        producer,
        topics.samples,
        0,
        [(None, value) for value in (build_sample_record("a", [0.5]), b"\1?", build_sample_record("b", [0.25]))],
    )
    async with run_shard_history(agent := create_agent(), 3):
        assert get_history_values(agent) == {"a": [0.5], "b": [0.25]}


async def test_shard_restore_neither_blocks_nor_loses_samples(create_agent, producer, topics):
    agent, records = (
        create_agent(),
        [build_sample_record("a", [value], minute) for minute, value in enumerate((0.25, 0.5, 0.75))],
    )
    await send_records(producer, topics.samples, 0, [(None, records[0])])
    await asyncio.wait_for(agent.process_record(0, 0, records[0]), TIMEOUT_SECONDS)
    async with run_shard_history(agent, 1):
        await send_records(producer, topics.samples, 0, [(None, value) for value in records[1:]])
        await agent.process_record(0, 2, records[2])  # as after a rebalance, in which Faust skipped one
        await agent.process_record(0, 0, records[0])
        assert get_history_values(agent) == {"a": [0.25, 0.5, 0.75]}


async def test_checkpoint_stays_complete_when_nodes_are_added_and_removed(create_agent, producer, kafka, monkeypatch):
    monkeypatch.setattr(checkpoints, "SERIES_PER_RECORD", 2)
    first, second = create_agent(), create_agent()
    checkpointer = HistoryCheckpointer(first.context, first.state, first.thread, 0)
    now = first.context.clock.now()
    first.state.add_records(
        0, [build_sample_record(node, generate_noisy_load(90, seed)) for seed, node in enumerate("abcde")], now
    )
    await checkpointer.save_history(producer, 5)
    first.state.remove_nodes(["a", "b"])  # the remaining nodes move to earlier groups
    first.state.add_records(
        0,
        [build_sample_record("e", generate_noisy_load(40), 90), build_sample_record("f", generate_noisy_load(130))],
        now,
    )
    await checkpointer.save_history(producer, 7)

    async with open_kafka_client(create_consumer(kafka), kafka) as consumer:
        assert await HistoryCheckpointer(second.context, second.state, second.thread, 0).restore_history(consumer) == 7
    assert get_history_values(second).items() >= get_history_values(first).items()


def test_restore_stops_at_the_series_limit(monkeypatch):
    source, target = ForecastState(lambda node: 0), ForecastState(lambda node: 0)
    source.add_records(0, [build_sample_record(str(index), [0.5]) for index in range(40)], START)
    monkeypatch.setattr(history, "MAX_SERIES", 32)
    target.restore_history(source.fleet.dump_state())
    assert len(target.fleet.nodes) == len(target.schedule.nodes) == 32
