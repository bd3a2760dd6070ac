"""Tracks a shard's position in each input partition, to detect events that intake delivers twice."""

import time
from collections.abc import Iterator

from policies.contract.events import JobEvent
from policies.contract.values import DAY
from policies.state.pool import RETENTION_SECONDS
from streams.worker.intake.events import RoutedEvent

InputPosition = tuple[int, int, int]
"""The offset and event index of the last event, and the highest record timestamp in milliseconds."""
INITIAL_POSITION: InputPosition = (-1, 0, 0)


class InputOffsets:
    def __init__(self) -> None:
        self.positions: dict[str, InputPosition] = {}
        self._changed: dict[str, InputPosition] = {}

    def filter_duplicates(self, events: list[RoutedEvent]) -> Iterator[RoutedEvent]:
        """Yield the `events` that are not duplicates, and advance `positions`.

        A recreated topic reuses offsets, so a duplicate must also have a timestamp no later than the stored one.
        Producer clock skew can invalidate that comparison. Job events are therefore dropped only when they are so old
        that the scheduler may no longer deduplicate their ids.
        """
        now_ms = int(time.time() * 1000)
        expiry_cutoff_ms = now_ms - (RETENTION_SECONDS - DAY) * 1000
        for routed_event in events:
            topic, partition, offset, event_index, timestamp_ms = routed_event[1]
            key = f"{topic}/{partition}"
            last_offset, last_index, max_timestamp_ms = self.positions.get(key, INITIAL_POSITION)
            if (
                offset > last_offset
                or (offset, event_index) > (last_offset, last_index)
                or timestamp_ms > max_timestamp_ms
            ):
                self.positions[key] = self._changed[key] = (
                    offset,
                    event_index,
                    max_timestamp_ms if timestamp_ms < max_timestamp_ms else min(timestamp_ms, now_ms),
                )
                yield routed_event
            elif timestamp_ms > expiry_cutoff_ms and isinstance(routed_event[0], JobEvent):
                yield routed_event

    def take_changes(self) -> dict[str, InputPosition]:
        changed, self._changed = self._changed, {}
        return changed
