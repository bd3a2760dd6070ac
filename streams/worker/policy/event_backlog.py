"""A pool's events that were read from Kafka and are not applied yet.

They are journalled, so that the shard's input offset can pass a burst and other pools' events need not wait behind it.
"""

from collections import deque
from itertools import islice

from msgspec import Struct

from streams.worker.intake.events import RoutedEvent


class BacklogChange(Struct, omit_defaults=True):
    removed_count: int = 0  # from the front, before `added` is appended
    added: list[RoutedEvent] = []


class EventBacklog:
    def __init__(self) -> None:
        self.events: deque[RoutedEvent] = deque()
        self.removed_total = 0  # since this process recovered the shard
        self._journalled_count = 0  # how many events at the front the journal holds
        self._removed_count = 0  # of journalled events, since `take_change`

    def peek_events(self, count: int) -> list[RoutedEvent]:
        return list(islice(self.events, count))

    def remove_events(self, count: int) -> None:
        for _ in range(count):
            self.events.popleft()
        journalled_count = min(count, self._journalled_count)
        self._journalled_count -= journalled_count
        self._removed_count += journalled_count
        self.removed_total += count

    def take_change(self) -> BacklogChange | None:
        """Return the change since the last call, or None. Events applied in the round that read them are omitted."""
        added_count = len(self.events) - self._journalled_count
        if not (added_count or self._removed_count):
            return None
        change = BacklogChange(self._removed_count, list(islice(reversed(self.events), added_count))[::-1])
        self._journalled_count, self._removed_count = len(self.events), 0
        return change

    def apply_change(self, change: BacklogChange) -> None:
        """Apply `change` from a replayed journal entry."""
        for _ in range(change.removed_count):
            self.events.popleft()
        self.events.extend(change.added)
        self._journalled_count = len(self.events)
