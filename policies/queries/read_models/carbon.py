"""Read models of savings and of the grid."""

from msgspec import Struct

from policies.queries.read_models.common import Timestamp

REPORT_GROUPS = ("queue", "user", "region", "month")
LIMITS_TITLE = "What limits the saving:"
BASELINE_DESCRIPTION = (
    "the same work started at the first moment at which it could really have started, "
    "in the job's home region if that had free capacity"
)


class SavingsTotals(Struct, kw_only=True):
    """Energy, carbon and cost against the baseline. A negative saving is a loss.

    `carbon_lost_kg` and `cost_lost` are the losses that the net savings include. `carbon_saved_kg` and `cost_saved`
    come from shifting in time and region. The savings by slowing are estimates, and are additional to them.
    `measured_share` is the fraction of `energy_kwh` that was measured. Core-hours and GPU-hours are allocated ones.
    """

    jobs: int
    energy_kwh: float
    carbon_kg: float
    baseline_carbon_kg: float
    carbon_saved_kg: float
    carbon_saved_pct: float | None
    carbon_lost_kg: float
    cost: float
    energy_cost: float
    node_cost: float
    transfer_cost: float
    baseline_cost: float
    cost_saved: float
    cost_saved_pct: float | None
    cost_lost: float
    currency: str | None
    power: str | None
    intensity: str | None
    no_carbon_kwh: float
    no_price_kwh: float
    late_jobs: int = 0
    understated_jobs: int = 0
    core_hours: float = 0.0
    gpu_hours: float = 0.0
    measured_share: float | None = None
    slowing_saved_kwh: float = 0.0
    slowing_saved_kg: float = 0.0
    slowing_saved_cost: float = 0.0


class SavingsGroupTotals(SavingsTotals, kw_only=True):
    """The totals of one month, queue or region. Only the field of that grouping is present."""

    month: str | None = None
    queue: str | None = None
    region: str | None = None


class UsageRow(SavingsTotals, kw_only=True):
    """The totals of one group. Only the fields that the report is grouped by are present; `user` may be null."""

    queue: str | None = None
    user: str | None = None
    region: str | None = None
    month: str | None = None


class UsageReport(Struct):
    """Usage from the start of the date `since` to the start of the date `until`, in UTC. Null is unbounded.

    A job's usage belongs to the days on which it ran, and the job is counted on the first. `notes` names usage that
    the period could not be applied to.
    """

    pool: str
    by: list[str]
    since: str | None
    until: str | None
    rows: list[UsageRow]
    total: SavingsTotals
    notes: list[str]


class BudgetUsage(Struct):
    queue: str
    month: str
    carbon_kg: float
    carbon_budget_kg: float | None
    cost: float
    cost_budget: float | None


class SavingsReport(SavingsTotals, kw_only=True):
    pool: str
    baseline: str
    months: list[SavingsGroupTotals]
    queues: list[SavingsGroupTotals]
    regions: list[SavingsGroupTotals]
    budgets: list[BudgetUsage]
    limits: list[str] = []


class CumulativeUsage(Struct):
    """The ledger's totals at each of `times`. A job's usage is spread evenly from its first start to its end."""

    times: list[Timestamp]
    carbon_kg: list[float]
    baseline_carbon_kg: list[float]
    cost: list[float]
    baseline_cost: list[float]


class SavingsHistory(Struct):
    """For each step from `start`, the totals of the jobs that ended in it.

    `cumulative` also includes unfinished and expired jobs, so its last point equals `total`.
    """

    start: Timestamp
    step_seconds: float
    carbon_kg: list[float]
    baseline_carbon_kg: list[float]
    cost: list[float]
    baseline_cost: list[float]
    cumulative: CumulativeUsage
    total: SavingsReport


class GridSignalSeries(Struct):
    """A carbon or price series. `past` ends at the forecast start; the first `known_steps` values are from the feed."""

    now: float
    model: str
    known_steps: int
    past: list[float | None]
    p10: list[float]
    p50: list[float]
    p90: list[float]
    intensity: str | None = None
    currency: str | None = None


class AllocationSeries(Struct):
    """Allocated cores, bytes and GPUs in each time step."""

    cpu: list[float]
    memory: list[float]
    gpu: list[float]


class PlannedRunSummary(Struct):
    """Cores, bytes and GPUs of all replicas. A pausable job can have several runs."""

    job: str
    start: Timestamp
    end: Timestamp
    cpu: float
    memory: float
    gpu: float


class RegionGridForecast(Struct, kw_only=True):
    region: str
    issued: Timestamp
    start: Timestamp
    step_seconds: float
    steps: int
    carbon: GridSignalSeries | None
    price: GridSignalSeries | None
    power_limit: list[float | None] | None
    notes: list[str]


class RegionGridDetail(RegionGridForecast, kw_only=True):
    """Carbon is in gCO2e/kWh and price per MWh. `booked` is `running` plus `planned`.

    `planned_runs` has the `limit` earliest of the `planned_run_count` runs that have not started.
    """

    booked: AllocationSeries
    running: AllocationSeries
    planned: AllocationSeries
    planned_run_count: int
    planned_runs: list[PlannedRunSummary]
