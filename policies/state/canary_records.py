"""The journalled records of a canary trial."""

from typing import NamedTuple

from msgspec import Struct, field


class SampleSums(NamedTuple):
    """The sufficient statistics for a sample's mean and variance."""

    size: int = 0
    total: float = 0.0
    squares: float = 0.0

    def add_sample(self, value: float) -> "SampleSums":
        return SampleSums(self.size + 1, self.total + value, self.squares + value * value)


CanaryArm = dict[str, SampleSums]
"""The samples of one arm, by metric."""


class CanaryTrial(Struct, frozen=True, kw_only=True):
    id: str  # the digest of its `[canary]` table
    name: str
    share: float
    start_time: float = field(name="started")
    enrollment_start_time: float = field(name="takes_from")  # earlier submits are in neither arm
    control: CanaryArm = {}
    canary: CanaryArm = {}
    end_time: float | None = field(default=None, name="ended")
    rollback_reason: str | None = field(default=None, name="rolled_back")
