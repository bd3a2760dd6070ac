"""The arrays on which the kernels operate.

Times are in slots since the Unix epoch, so no plan depends on a time zone. A *kind* is a resource that jobs consume:
cores, GPUs, watts, the GPUs of one model, or a queue's limit. A *line* is the capacity of one kind in one region, or in
all regions for a queue's limit. A *use* is a row's amount of one kind. A *piece* is a contiguous run in one region.
A *level* is 0 for no GPU power limit, and otherwise the number of one of a row's limits, from the fastest.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from policies.settings.carbon import HORIZON_SLOTS

Floats = NDArray[np.float64]
Indexes = NDArray[np.int64]
Row = Any  # one record of type ROW

PERIOD_SLOTS = 4  # the time resolution of forecast arrivals
INFEASIBLE_COST = 1e12  # the cost of a slot without free capacity
EPSILON = 1e-6
MAX_CROWDING = 4.0
MAX_PIECES = 12
MAX_USES = 10
MAX_LEVELS = 5  # GPU power limits per row
CPU, MEMORY, GPU, WATTS, BASE_KINDS = range(5)  # the kinds of every pool, and the first uses of every row

# Values of `role`.
EMPTY = 0
FIXED = 1  # running, and cannot be paused; only its level is planned
FLEXIBLE = 2  # planned by the solver
FORECAST = 3  # a sample of the jobs that have not arrived yet

# Values of `outcome`.
MIN_COST = 0
EARLIEST_FIT = 1  # in the first free capacity, and on time
LATE = 2
NO_CAPACITY = 3

# Modes of a pass over rows.
ADD_LOAD = 0  # add the row's plan to the expected load
RESTORE = 1  # also reserve its capacity
BID = 2  # choose slots at the shadow prices, ignoring capacity
RESERVE = 3  # choose among the slots with free capacity, and reserve them
REASSIGN = 4  # release the reservation, then as `RESERVE`

_INPUT_FIELDS: list[Any] = [
    ("role", "i8"),
    ("rank", "i8"),  # lower ranks reserve first
    ("is_urgent", "?"),  # starts in the first free capacity, at any cost
    ("pausable", "?"),
    ("restarts", "?"),  # whether its next start is a restart
    ("ready", "f8"),
    ("start_by", "f8"),
    ("finish_by", "f8"),
    ("margin", "f8"),  # the safety margin before `start_by` and `finish_by`
    ("caution_slack", "f8"),  # `caution` times this is added to the margin
    ("runtime", "f8"),  # the upper estimate
    ("shares", "f8", 4),  # equally likely fractions of `runtime`, in ascending order
    ("progress", "f8"),  # the expected work done at `progress_time`
    ("progress_time", "f8"),
    ("progress_rate", "f8"),  # the expected speed since then
    ("progress_error", "f8"),  # by how much `progress` may be too high, since speeds are estimates
    ("progress_error_rate", "f8"),
    ("current_region", "i8"),  # -1 if not running
    ("wait_price", "f8"),  # the cost per slot of delay
    ("min_gain", "f8"),  # the minimum saving that justifies a deferral
    ("weight", "f8"),  # the number of jobs that a forecast row represents
    ("rented_use", "i8"),  # the index of the use on which rent is charged
    ("use_count", "i8"),
    ("kinds", "i2", MAX_USES),
    ("amounts", "f8", MAX_USES),
    ("level_count", "i8"),  # without level 0
    ("current_level", "i8"),  # -1 if not running, or under a limit that has no level
]
ROW = np.dtype(
    [
        *_INPUT_FIELDS,
        # By level, from level 1, as fractions of the values at level 0.
        ("speeds", "f8", MAX_LEVELS),
        ("min_speeds", "f8", MAX_LEVELS),
        ("draw_ratios", "f8", MAX_LEVELS),
        # The kernels write the remaining fields.
        ("work", "f8"),  # the slots left at level 0
        ("work_error", "f8"),  # by how much `work` may be too low
        ("level", "i8"),
        ("draw_ratio", "f8"),  # this and the next three apply at `level`
        ("duration", "f8"),  # of `runtime`
        ("remaining", "f8"),  # the duration of `work`
        ("reserve", "f8"),  # the additional duration at the lowest plausible speed
        ("tolerance", "f8"),  # by how much the plan may exceed `finish_by`, since `runtime` is overstated
        ("slack", "f8"),  # the maximum delay at level 0, without the margin
        ("cost", "f8"),  # of the plan, including congestion
        ("outcome", "i8"),
        ("piece_count", "i8"),
        ("regions", "i2", MAX_PIECES),
        ("starts", "f8", MAX_PIECES),
        ("stops", "f8", MAX_PIECES),
    ],
    align=True,
)
INPUT_ROW = ROW[[field[0] for field in _INPUT_FIELDS]]  # a view of `ROW`


class JobArrays(NamedTuple):
    """One row per job. The arrays other than `rows` have one column per region."""

    rows: NDArray[Any]
    kilowatts: Floats  # negative where the job cannot run
    transfer_cost: Floats  # the cost of transferring the job's data to the region
    transfer_slots: Floats  # the duration of that transfer
    best_start: Floats  # of the best contiguous run; written by the kernels
    best_cost: Floats

    @classmethod
    def create_empty(cls, row_count: int, region_count: int) -> "JobArrays":
        shape = row_count, region_count
        return cls(np.zeros(row_count, ROW), np.full(shape, -1.0), *np.zeros((4, *shape)))

    def copy_resized(self, row_count: int, region_count: int) -> "JobArrays":
        resized, (rows, columns) = JobArrays.create_empty(row_count, region_count), self.kilowatts.shape
        resized.rows[:rows] = self.rows
        for new, old in zip(resized[1:], self[1:], strict=True):
            new[:rows, :columns] = old
        return resized

    def copy_rows(self, destination_rows: Indexes, source: "JobArrays", rows: Indexes) -> None:
        for destination, array in zip(self, source, strict=True):
            destination[destination_rows] = array[rows]


class CapacityCalendar(NamedTuple):
    """Capacity and prices by slot, from the current one. The unit of cost is an average kilowatt-slot."""

    signal: Floats  # region, slot: the objective per kilowatt
    lines: Indexes  # kind, region
    capacity: Floats  # line, slot
    owned: Floats  # line: the capacity that costs no rent
    rent: Floats  # line: the cost per unit above `owned`
    reserved: Floats  # line, slot: reserved for submitted jobs
    load: Floats  # line, slot: expected usage, including forecast arrivals
    shadow_prices: Floats  # line, slot: the congestion price
    kilowatts_per_unit: Floats  # kind: 0 if the kind is never the bottleneck


class SolverParameters(NamedTuple):
    """The constants of one planning round."""

    now: float
    restart_slots: float  # the work lost per restart
    money_weight: float  # the objective per unit of currency
    caution: float  # the fraction of `caution_slack` that is added to the margin
    crowding: float  # the slope of the price of load above capacity
    restart_price: float  # the multiplier on the energy of a restart
    max_cells: float  # the maximum size of one job's dynamic programming table


class ScratchBuffers(NamedTuple):
    """Preallocated memory, so that the kernels do not allocate."""

    cost: Floats  # region, slot
    total: Floats  # the prefix sums of `cost` for one region
    infeasible_counts: Floats  # the prefix counts of infeasible slots
    best: Floats  # the dynamic programming table
    path: Indexes  # the backtracked region and idle slot count of each working slot
    usable: Indexes  # region indexes
    start_costs: Floats  # by region

    @classmethod
    def create_empty(cls, region_count: int) -> "ScratchBuffers":
        return cls(
            np.zeros((region_count, HORIZON_SLOTS)),
            np.zeros(HORIZON_SLOTS + 2),
            np.zeros(HORIZON_SLOTS + 2),
            np.zeros((min(region_count, 16) + 1) * (HORIZON_SLOTS // 2 + 2) ** 2),
            np.zeros((HORIZON_SLOTS, 2), np.int64),
            np.zeros(region_count, np.int64),
            np.zeros(region_count),
        )


class JobPlan(NamedTuple):
    """The solver's result for one row. Times are in slots."""

    pieces: list[tuple[int, float, float]]  # region, start, stop
    outcome: int
    remaining_slots: float  # under the planned GPU power limit, like `kilowatts`
    max_work_slots: float  # without a limit
    slack: float
    margin: float
    cost: float
    kilowatts: list[float]
    best_start: list[float]
    best_cost: list[float]

    @classmethod
    def read_rows(cls, jobs: JobArrays, rows: list[int]) -> list["JobPlan"]:
        records = jobs.rows[rows]
        counts = records["piece_count"].tolist()
        width = max(counts, default=0)
        columns = (records[name][:, :width].tolist() for name in ("regions", "starts", "stops"))
        pieces = [list(zip(*piece, strict=True))[:count] for count, *piece in zip(counts, *columns, strict=True)]
        fields = (
            records["outcome"],
            records["remaining"],
            records["work"] + records["work_error"],
            records["slack"],
            records["margin"],
            records["cost"],
            jobs.kilowatts[rows] * records["draw_ratio"][:, None],
            jobs.best_start[rows],
            jobs.best_cost[rows],
        )
        return list(map(cls, pieces, *(field.tolist() for field in fields)))

    @property
    def is_min_cost(self) -> bool:
        return self.outcome == MIN_COST and bool(self.pieces)
