"""Corrects event times from producers with a skewed clock, using the log's evidence of each record's write time.

A record was written after the one before it, after the last fetch that reached the end of its partition, and before
now. A record timestamp outside those bounds comes from a skewed clock, and so does an event time that agrees with it.
"""

import time
from typing import TypeVar

import msgspec

from policies.contract.events import AttemptEvent, Event
from streams.kafka.batches import KafkaRecord

MAX_SEND_DELAY_SECONDS = 2.0  # between reading the clock and the append to the log

E = TypeVar("E", bound=Event)


class EventTimeCorrector:
    def __init__(self) -> None:
        self._caught_up_times: dict[tuple[str, int], float] = {}  # by topic and partition
        self._last_write_times: dict[tuple[str, int], float] = {}

    def mark_caught_up(self, topic: str, partition: int, fetch_time: float) -> None:
        """Record that every record that `partition` contained at `fetch_time` has been consumed."""
        self._caught_up_times[topic, partition] = fetch_time

    def correct_time(self, record: KafkaRecord, event: E) -> E:
        """Return `event` with its time corrected for clock skew. Calls must be in log order.

        An event deliberately dated in the past or future keeps its time. So does an AttemptEvent: it may be sent long
        after it occurred, and durations must be measured on one clock.
        """
        timestamp = record.timestamp / 1000
        if isinstance(event, AttemptEvent) or abs(event.time - timestamp) > MAX_SEND_DELAY_SECONDS:
            return event
        key, now = (record.topic, record.partition), time.time()
        caught_up_time = self._caught_up_times.get(key)
        if caught_up_time is not None and not caught_up_time - MAX_SEND_DELAY_SECONDS <= timestamp <= now:
            write_time = now
        else:
            write_time = max(timestamp, self._last_write_times.get(key, 0.0))
        self._last_write_times[key] = min(write_time, now)
        return event if write_time == timestamp else msgspec.structs.replace(event, time=write_time)
