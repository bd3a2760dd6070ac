"""Delivers intake's output. Events for a shard of this worker go straight to its inbox, and the rest through Kafka.

A direct delivery is durable only once the shard has journalled it. It is therefore retained until then, and is sent
through Kafka if the shard fails. Two rules keep the events of an input partition in order across both paths:

1. Direct delivery starts only after the inbox has fetched the last record that this forwarder sent to Kafka. The first
   record always goes through Kafka, and so follows those of the partition's previous owner.
2. Nothing is sent to Kafka while an earlier direct delivery is neither durable nor lost.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable
from typing import Any, NamedTuple

from streams.kafka.batches import KeyValue, RecordsByPartition, gather_sends, send_records
from streams.worker.context import WorkerContext
from streams.worker.inbox import ShardInbox

POLL_INTERVAL_SECONDS = 0.005


class _DirectDelivery(NamedTuple):
    send_number: int
    inbox: ShardInbox
    last_record_number: int  # in `inbox`
    records: list[KeyValue]


class RecordForwarder:
    def __init__(self, context: WorkerContext, producer: Any) -> None:
        self._context, self._producer = context, producer
        self.send_count = 0
        self._deliveries: dict[int, deque[_DirectDelivery]] = {}  # by shard; possibly not durable yet
        self._last_offsets: dict[int, int] = {}  # by shard; of the last record sent to the events topic

    async def send_records(self, outgoing: RecordsByPartition) -> None:
        """Deliver `outgoing`, after any lost direct deliveries. After an error, the forwarder must be discarded."""
        self.send_count += 1
        events_topic, sends = self._context.topics.events, list[Awaitable[object]]()
        for shard, deliveries in self._deliveries.items():
            if deliveries and deliveries[0].inbox.is_closed:
                outgoing.setdefault((events_topic, shard), [])
        for (topic, partition), records in outgoing.items():
            if topic != events_topic:
                sends.append(send_records(self._producer, topic, partition, records))
            elif not self._deliver_directly(partition, records):
                sends.append(self._send_events(partition, records))
        await gather_sends(sends)

    def is_durable(self, send_count: int) -> bool:
        """Return whether the records of the first `send_count` calls of `send_records` are stored in Kafka."""
        pending = map(self._get_pending_deliveries, self._deliveries)
        return all(deliveries[0].send_number > send_count for deliveries in pending if deliveries)

    async def flush_deliveries(self) -> None:
        """Return once every record is durable."""
        while not self.is_durable(self.send_count):
            await self.send_records({})
            await asyncio.sleep(POLL_INTERVAL_SECONDS)

    def _get_pending_deliveries(self, shard: int) -> deque[_DirectDelivery]:
        deliveries = self._deliveries.setdefault(shard, deque())
        while deliveries and deliveries[0].last_record_number <= deliveries[0].inbox.committed_count:
            deliveries.popleft()
        return deliveries

    def _deliver_directly(self, shard: int, records: list[KeyValue]) -> bool:
        """Put `records` in the inbox of `shard` and return True, or return False if that is not possible now."""
        inbox, deliveries = self._context.inboxes.get(shard), self._get_pending_deliveries(shard)
        if inbox is None or inbox.is_full or inbox.is_congested or (deliveries and deliveries[0].inbox is not inbox):
            return False
        if not 0 <= self._last_offsets.get(shard, -1) < inbox.fetch_offset:
            return False
        last_record_number = inbox.put_values(value for _, value in records)
        deliveries.append(_DirectDelivery(self.send_count, inbox, last_record_number, records))
        return True

    async def _send_events(self, shard: int, records: list[KeyValue]) -> None:
        while (deliveries := self._get_pending_deliveries(shard)) and not deliveries[0].inbox.is_closed:
            await asyncio.sleep(POLL_INTERVAL_SECONDS)
            if self._deliver_directly(shard, records):
                return
        records = [record for delivery in deliveries for record in delivery.records] + records
        if records:
            topic = self._context.topics.events
            await send_records(self._producer, topic, shard, records[:-1])
            self._last_offsets[shard] = await send_records(self._producer, topic, shard, records[-1:])
        deliveries.clear()
