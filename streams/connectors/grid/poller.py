"""Polls one feed and publishes its slots to the grid topic."""

import asyncio
import time

from policies.contract.parse import parse_event
from policies.contract.values import HOUR
from policies.errors import InvalidEventError
from streams.connectors.event_publisher import EventPublisher
from streams.connectors.grid.authenticated_feeds import UNSUBSCRIBED_CODES
from streams.connectors.grid.feed import LOOKBACK_SECONDS, GridSlot, ProviderFeed, build_grid_event, split_range
from streams.connectors.http_client import ServiceError
from streams.connectors.status import ConnectorStatus

BACKFILL_RETRY_SECONDS = 6 * HOUR
VALIDATION_BATCH_SIZE = 200


class GridPoller:
    def __init__(
        self,
        feed: ProviderFeed,
        region: str,
        signal: str,
        backfill_seconds: float,
        publisher: EventPublisher,
        status: ConnectorStatus,
    ) -> None:
        self._feed, self._region, self._signal, self._backfill_seconds = feed, region, signal, backfill_seconds
        self._publisher, self._status = publisher, status
        self._published_slots: dict[float, tuple[GridSlot, bool]] = {}
        self._next_backfill_time = 0.0
        self._backfill_notice = ""

    async def poll_feed(self) -> None:
        """Publish new and changed current slots, then backfill history, so that it does not delay decisions."""
        now = time.time()
        slots = {slot.start: slot for slot in await self._feed.fetch_current(now)}
        # A slot is republished when its value changes, and when its start time passes.
        current_slots = {start: (slot, start <= now) for start, slot in slots.items()}
        changed = [entry[0] for start, entry in current_slots.items() if self._published_slots.get(start) != entry]
        await self._publish_slots(changed, now)
        self._published_slots = current_slots
        self._status.until = max((slot.start + slot.duration for slot in slots.values()), default=self._status.until)
        await self._backfill_history(now)
        self._status.notice = " ".join(filter(None, (self._feed.notice, self._backfill_notice)))
        if not slots:
            raise ServiceError("The response contains no values: check the zone.")

    async def _backfill_history(self, now: float) -> None:
        """Publish the slots between the saved cursor and `now`, limited to the last `_backfill_seconds`."""
        if now < self._next_backfill_time:
            return
        cursor_key = f"{self._status.name} {self._status.source}"
        backfill_start = max(self._publisher.get_cursor(cursor_key) or 0, now - self._backfill_seconds)
        try:
            for start, end in split_range(backfill_start, now - LOOKBACK_SECONDS, self._feed.max_range_seconds):
                slots = await self._feed.fetch_range(start, end)
                await self._publish_slots([slot for slot in slots if slot.start not in self._published_slots], now)
                await self._publisher.save_cursor(cursor_key, end)
        except ServiceError as error:
            if error.status not in UNSUBSCRIBED_CODES:
                raise
            self._next_backfill_time, self._backfill_notice = now + BACKFILL_RETRY_SECONDS, f"No history. {error}"
            return
        self._backfill_notice = ""
        await self._publisher.save_cursor(cursor_key, now)

    async def _publish_slots(self, slots: list[GridSlot], now: float) -> None:
        events = []
        for index, slot in enumerate(slots):
            if index % VALIDATION_BATCH_SIZE == 0:
                await asyncio.sleep(0)
            event = build_grid_event(self._region, self._signal, slot, self._feed.kind, now)
            try:
                parse_event(event)
                events.append(event)
            except InvalidEventError:
                self._status.skipped += 1
        await self._publisher.publish_events("grid", events)
        self._status.sent += len(events)
