"""Journals each pool's power limits, so that they hold after a restart that has not read the grid topic yet."""

from policies.contract.events import Grid
from policies.contract.values import DAY, HOUR
from policies.grid.store import GridStore

HORIZON_SECONDS = DAY  # limits that start later are not journalled yet
REFRESH_SECONDS = 6 * HOUR

PowerLimit = tuple[str, float, float, float, float]
"""Region, start time, end time, watts and issue time."""


class JournalledPowerLimits:
    def __init__(self) -> None:
        self.by_pool: dict[str, list[PowerLimit]] = {}
        self._versions: dict[str, tuple[GridStore, int, float]] = {}

    def take_change(self, pool: str, store: GridStore, now: float) -> list[PowerLimit] | None:
        """Return the power limits of `pool` in `store` if they differ from the journalled ones, or else None."""
        if not store.limits or self._versions.get(pool) == (
            version := (store, store.limits_version, now // REFRESH_SECONDS)
        ):
            return None
        self._versions[pool] = version
        limits = [
            (region, timeline.starts[index], timeline.ends[index], timeline.values[index], timeline.issue_times[index])
            for region, timeline in store.limits.items()
            for index in timeline.find_overlapping(now, now + HORIZON_SECONDS)
        ]
        if limits == self.by_pool.get(pool, []):
            return None
        self.by_pool[pool] = limits
        return limits

    def build_events(self, pool: str) -> list[Grid]:
        return [
            Grid(time=issue_time, pool=pool, region=region, start=start, duration=end - start, power_limit=watts)
            for region, start, end, watts, issue_time in self.by_pool.get(pool, ())
        ]
