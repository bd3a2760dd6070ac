"""Read models of a canary trial."""

from typing import Literal

from msgspec import Struct

from policies.queries.read_models.common import Timestamp


class MeasureComparison(Struct):
    """The mean per job in each arm. `difference` is canary minus control; `interval` is its 95% confidence interval."""

    control: float | None
    canary: float | None
    difference: float | None
    interval: tuple[float, float] | None


class CanaryReport(Struct):
    """`jobs` is the sample size of each arm, and `reason` is the cause of a rollback."""

    pool: str
    name: str
    share: float
    state: Literal["running", "rolled back", "removed"]
    reason: str | None
    started: Timestamp
    ended: Timestamp | None
    jobs: dict[str, int]
    measures: dict[str, MeasureComparison]
