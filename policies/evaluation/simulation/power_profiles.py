"""Plays a job's `actual.power_profile`: its draw and speed under each GPU power limit, and the energy that it uses."""

from bisect import bisect_left
from collections.abc import Sequence

from policies.state.energy_records import WATT_SECONDS_PER_KWH

PowerProfile = Sequence[tuple[float, float, float]]  # rows of limit, watts of one replica and speed


class SimulatedPower:
    """The operating point and the energy counter of one attempt."""

    __slots__ = ("_change_time", "_kwh", "_profile", "_replica_count", "_watts", "speed")

    def __init__(self, profile: PowerProfile, replica_count: int, start_time: float, limit: float | None) -> None:
        self._profile, self._replica_count, self._change_time, self._kwh = profile, replica_count, start_time, 0.0
        self._watts, self.speed = _interpolate_profile(profile, limit)

    def set_limit(self, time: float, limit: float | None) -> None:
        self._kwh, self._change_time = self.compute_energy_kwh(time), time
        self._watts, self.speed = _interpolate_profile(self._profile, limit)

    def compute_energy_kwh(self, time: float) -> float:
        """Return the energy of all replicas from the start of the attempt to `time`."""
        return self._kwh + self._watts * self._replica_count * (time - self._change_time) / WATT_SECONDS_PER_KWH


def _interpolate_profile(profile: PowerProfile, limit: float | None) -> tuple[float, float]:
    """Return the watts and the speed under `limit`. The first and last rows apply outside the profile's range."""
    if limit is None or limit >= profile[-1][0]:
        return profile[-1][1:]
    if not (index := bisect_left(profile, limit, key=lambda row: row[0])):
        return profile[0][1:]
    low, high = profile[index - 1], profile[index]
    weight = (limit - low[0]) / (high[0] - low[0])
    return low[1] + weight * (high[1] - low[1]), low[2] + weight * (high[2] - low[2])
