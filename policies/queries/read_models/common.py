"""Types that several read models share, and the counts of a whole pool."""

from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct

OMITTED: Any = UNSET
"""A field with this value is left out of the JSON, so that a client decodes it as the field's default."""

Timestamp = Annotated[str, Meta(description="RFC 3339, in UTC.", extra_json_schema={"format": "date-time"})]
PageCursor = Annotated[str | None, Meta(description="The `after` of the next page, or null on the last page.")]


class ResourceAmounts(Struct):
    """Resource amounts: `cpu` in cores, `memory` in bytes and `gpu` in devices."""

    cpu: float
    memory: float
    gpu: float


class RegionSummary(Struct):
    """A region's nodes and resources. `grid` is true if `/grid/{region}` has data for it."""

    region: str
    nodes: int
    capacity: ResourceAmounts
    use: ResourceAmounts
    grid: bool


class RecentCounts(Struct):
    """Jobs that ended in the 24 hours from `since`. `late` also counts late jobs that have not ended."""

    since: Timestamp
    failed: int
    rejected: int
    late: int


class FeedProblem(Struct):
    """A feed that the planner cannot use: `stale`, or else in a unit that cannot be compared."""

    region: str
    signal: Literal["carbon", "price"]
    stale: bool
    reason: str


class PoolCounts(Struct, kw_only=True):
    """Jobs by state, waiting jobs by `code`, nodes by status, and resources by region."""

    jobs: dict[str, int]
    waiting_for: dict[str, int]
    late: int
    recent: RecentCounts
    feed_problems: list[FeedProblem]
    nodes: dict[str, int]
    regions: list[RegionSummary]
