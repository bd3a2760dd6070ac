"""Infers a host's total memory from the OTLP memory states, for senders that do not report it.

From Collector 0.137, `used` is MemTotal - MemAvailable, so it includes the page cache that cannot be reclaimed, such
as /dev/shm. The states' sum is then an upper bound on the total, and the sum less the largest possible overlap is a
lower bound. The total is constant, so each reading narrows the bounds. An idle or freshly booted host closes them.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass

MEMORY_STATES = ("used", "free", "cached", "buffered", "inactive")  # the slab states overlap these
# Versions below 0.60 are left out because vendors' builds of current Collectors are numbered so.
DISJOINT_STATES_VERSION = re.compile(r"v?0\.([6-9]\d|1[0-2]\d|13[0-6])\b.*")
MAX_UNCERTAINTY = 0.05  # of the host's memory
# A sender with no version may have disjoint states. This limit applies for as long as their sum is constant.
MAX_UNVERSIONED_UNCERTAINTY = 0.25
MAX_BOUNDS_RATIO = 1.03  # the kernel's reserves can lift the lower bound above the upper one; beyond this, a resize
MAX_HOSTS = 200_000


@dataclass(slots=True)
class _MemoryBounds:
    lower: float
    upper: float
    has_constant_sum: bool = True


class MemoryTotalEstimator:
    def __init__(self) -> None:
        self._bounds: dict[str, _MemoryBounds] = {}

    def infer_total(self, node: str, states: Mapping[str, float], collector_version: str) -> float | None:
        """Return the total memory of `node` in the unit of `states`, or None while its uncertainty is too high."""
        used, state_sum = states["used"], sum([states.get(state, 0) for state in MEMORY_STATES])
        if "free" not in states:
            return None
        lower = state_sum - min(states.get("cached", 0) + states.get("buffered", 0), used)
        if not 0 < lower <= state_sum or DISJOINT_STATES_VERSION.fullmatch(collector_version):
            return state_sum
        bounds = self._narrow_bounds(node, lower, state_sum)
        may_be_disjoint = not collector_version and bounds.has_constant_sum
        max_uncertainty = MAX_UNVERSIONED_UNCERTAINTY if may_be_disjoint else MAX_UNCERTAINTY
        return max(bounds.upper, used) if used / bounds.lower - used / bounds.upper <= max_uncertainty else None

    def _narrow_bounds(self, node: str, lower: float, upper: float) -> _MemoryBounds:
        bounds = self._bounds.get(node)
        if bounds is None or max(bounds.lower, lower) > MAX_BOUNDS_RATIO * min(bounds.upper, upper):
            if len(self._bounds) >= MAX_HOSTS:
                self._bounds.clear()
            bounds = self._bounds[node] = _MemoryBounds(lower, upper)
        bounds.has_constant_sum &= upper == bounds.upper
        bounds.lower, bounds.upper = max(bounds.lower, lower), min(bounds.upper, upper)
        return bounds
