"""The journalled records of the planner and the savings ledger."""

from typing import NamedTuple

from msgspec import Struct, field, structs

from policies.state.energy_records import PowerSegment

UsageStep = tuple[float, ...]
"""Carbon, its baseline, cost and its baseline of the jobs that ended in an interval; then those that accrued in it."""


class LedgerAccount(Struct, omit_defaults=True, gc=False):
    """One line of the ledger: a month of one queue in one region, or one job's contribution to it."""

    jobs: int = 0
    kwh: float = 0.0
    carbon_kg: float = 0.0
    energy_cost: float = 0.0
    node_cost: float = 0.0
    transfer_cost: float = 0.0
    baseline_carbon_kg: float = 0.0
    baseline_cost: float = 0.0
    carbon_lost_kg: float = 0.0  # by the jobs that did worse than their baseline
    cost_lost: float = 0.0
    # Subtotals of `kwh`.
    stated_kwh: float = 0.0
    measured_kwh: float = 0.0
    marginal_kwh: float = 0.0
    no_carbon_kwh: float = 0.0
    no_price_kwh: float = 0.0
    currency: str | None = None
    late_jobs: int = 0
    understated_jobs: int = 0  # that ran longer than their stated runtime
    # Inputs to the analysis of what limits the saving. They count only energy used while a grid feed existed.
    planned_kwh: float = 0.0
    queued_kwh: float = 0.0  # of jobs that could not start when they became ready
    flexible_kwh: float = 0.0
    slack_kwh_s: float = 0.0  # each flexible job's kWh times its slack
    runtime_kwh_s: float = 0.0  # and times its runtime
    # Allocated, whether or not they were used.
    core_hours: float = 0.0
    gpu_hours: float = 0.0
    # Estimated savings by GPU power limits. The baseline above has the same limits, so it excludes them.
    slowing_saved_kwh: float = 0.0
    slowing_saved_kg: float = 0.0
    slowing_saved_cost: float = 0.0


def add_account(total: LedgerAccount, part: LedgerAccount, sign: int = 1) -> None:
    for name, amount in zip(LedgerAccount.__struct_fields__, structs.astuple(part), strict=True):
        if amount and name != "currency":
            setattr(total, name, getattr(total, name) + sign * amount)
    total.currency = total.currency or part.currency


class EnergySeries(Struct, frozen=True, array_like=True, gc=False):
    """Energy over time: the sum of a few exact runs and of consecutive intervals."""

    runs: bytes = b""  # the start, end and kilowatts of each, as float64
    first_interval: int = 0
    interval_kwh: bytes = b""  # float32


class EnergyProfile(Struct, frozen=True, array_like=True, gc=False):
    """What is needed to value one day's ledger line again without its jobs."""

    series: dict[str, EnergySeries]
    end_time: float
    baseline_fixed_cost: float  # rent and transfers
    slowing_rent: float  # the estimated additional rent of slowed runs


class AttemptUsage(Struct, frozen=True, array_like=True, gc=False):
    """The interval and power draw of one attempt."""

    region: str
    start: float
    end: float
    watts: float  # the mean of all replicas, before PUE
    power_source: str  # stated, measured or modelled
    node_cost_per_hour: float
    is_wasted: bool  # preempted with no checkpoint
    baseline_region: str | None = None  # None in records of a version without baselines
    deferred_seconds: float = 0.0  # from its earliest feasible start to its placement
    paused_by_planner: bool = False  # its baseline runs without interruption
    segments: tuple[PowerSegment, ...] = ()  # if not empty, they replace `watts` and `power_source`
    shared_gpus: float = 0.0  # of all replicas, if the job requested `gpu_memory`

    def list_segments(self) -> tuple[PowerSegment, ...]:
        if self.segments:
            return self.segments
        watts, source = self.watts, self.power_source
        return (
            PowerSegment(self.start, self.end, watts, watts * (source == "measured"), watts * (source == "stated")),
        )


class StartOption(NamedTuple):
    """A start that the planner evaluated. The lowest `score`, which includes congestion, delay and transfers, wins."""

    region: str
    start: float
    carbon_kg: float | None
    cost: float | None
    score: float | None
    label: str  # chosen, now or other


class JobAccount(Struct, omit_defaults=True, gc=False):
    """One job's start options, attempts and ledger contributions."""

    ready_time: float | None = field(default=None, name="ready")  # when its last parent finished
    options: tuple[StartOption, ...] = ()
    runs: tuple[AttemptUsage, ...] = ()
    posted_lines: dict[str, LedgerAccount] | None = field(default=None, name="posted")  # by ledger key
    # Set while the current or next attempt has a baseline that differs from it.
    baseline_region: str | None = None
    baseline_start_time: float = 0.0
    baseline_end_time: float = 0.0  # estimated
    is_paused_by_planner: bool = False  # the planner requested the pending stop
