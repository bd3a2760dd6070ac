"""Delivery of events through the events topic and directly to an inbox, with the shard failing at random."""

import asyncio
import random
from typing import Any

import pytest

from streams.worker import inbox
from streams.worker.inbox import ShardInbox
from streams.worker.intake import forwarder
from streams.worker.intake.forwarder import RecordForwarder
from tests.streams.worker.conftest import FakeKafkaRecord, create_worker_context

EVENT_COUNT = 150


class SimulatedShard:
    """A partition of the events topic, and a policy agent that journals the values that it takes."""

    def __init__(self) -> None:
        self.context = create_worker_context()
        self.topic: list[bytes] = []
        self.journal: list[bytes] = []
        self._committed_offset = 0
        self._taken_values: list[bytes] = []

    async def append_records(self, _producer: Any, _topic: str, _partition: int, records: Any) -> int:
        await asyncio.sleep(0)
        self.topic += [value for _, value in records]
        return len(self.topic) - len(records)

    def run_step(self, step: str) -> None:
        if (shard_inbox := self.context.inboxes.get(0)) is None:
            if step == "recover":
                self.context.inboxes[0], self._taken_values = ShardInbox(self._committed_offset), []
        elif step == "fetch" and not shard_inbox.is_full:
            offsets = range(shard_inbox.fetch_offset, len(self.topic))
            shard_inbox.put_records([FakeKafkaRecord("events", self.topic[offset], offset) for offset in offsets])
        elif step == "round":
            self._taken_values += shard_inbox.take_values()
        elif step == "commit":
            self.journal += self._taken_values
            self._taken_values, self._committed_offset = [], shard_inbox.taken_offset
            shard_inbox.mark_committed(shard_inbox.taken_count)
        elif step == "congest":
            shard_inbox.is_congested = not shard_inbox.is_congested
        elif step == "fail":
            self.context.inboxes.pop(0).is_closed = True


@pytest.mark.parametrize("seed", range(10))
async def test_no_event_is_lost_or_reordered_when_the_shard_fails(seed: int, monkeypatch: pytest.MonkeyPatch) -> None:
    shard, rng = SimulatedShard(), random.Random(seed)
    monkeypatch.setattr(forwarder, "send_records", shard.append_records)
    monkeypatch.setattr(forwarder, "POLL_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(inbox, "MAX_UNCOMMITTED_BYTES", 20)
    record_forwarder, values = RecordForwarder(shard.context, None), [b"%d" % index for index in range(EVENT_COUNT)]

    async def send_values() -> None:
        for value in values:
            await record_forwarder.send_records({(shard.context.topics.events, 0): [(None, value)]})
            for _ in range(rng.randrange(6)):
                await asyncio.sleep(0)
        await record_forwarder.flush_deliveries()

    send_task = asyncio.create_task(send_values())
    weights = {"fetch": 30, "round": 15, "commit": 10, "recover": 20, "congest": 1, "fail": 2}
    while not send_task.done() or len(shard.journal) < EVENT_COUNT:
        await asyncio.sleep(0)
        shard.run_step(*rng.choices(list(weights), list(weights.values())))
        sent_count = rng.randrange(min(record_forwarder.send_count, EVENT_COUNT) or 1)
        if record_forwarder.is_durable(sent_count) or send_task.done():
            assert set(values if send_task.done() else values[:sent_count]) <= {*shard.topic, *shard.journal}
    assert shard.journal == values
    assert 0 < len(shard.topic) < EVENT_COUNT
