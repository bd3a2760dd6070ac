"""Time sources for the scheduler and the forecaster."""

import math
import time


class Clock:
    """The wall clock."""

    speed = 1.0

    def now(self) -> float:
        return time.time()

    def get_seconds_until(self, timestamp: float) -> float:
        """Return the wall-clock seconds until this clock reaches `timestamp`."""
        return max(0.0, (timestamp - self.now()) / self.speed)


class AcceleratedClock(Clock):
    """A clock that reads `start_time` until `start` is called, and then advances at `speed` times real time.

    It never passes `limit`, and the advance between two reads is capped. Otherwise one second of planning would skip
    ten simulated minutes.
    """

    def __init__(self, start_time: float, speed: float) -> None:
        self._now, self.speed = start_time, speed
        self.limit = math.inf
        self._max_step_seconds = max(0.05 * speed, 2.0)
        self._last_read_time: float | None = None

    def start(self) -> None:
        self._last_read_time = time.monotonic()

    def now(self) -> float:
        if (previous_read_time := self._last_read_time) is not None:
            self._last_read_time = time.monotonic()
            step_seconds = min((self._last_read_time - previous_read_time) * self.speed, self._max_step_seconds)
            self._now = max(self._now, min(self._now + step_seconds, self.limit))
        return self._now
