"""One planning round: build the calendar, let jobs bid for slots, and reserve capacity for them."""

import math
from collections.abc import Generator, Iterator

import numpy as np

from policies.contract.values import DAY
from policies.grid.interval_series import IntervalSeries
from policies.planner.solver.arrays import (
    ADD_LOAD,
    BID,
    CPU,
    EPSILON,
    FIXED,
    FLEXIBLE,
    GPU,
    INFEASIBLE_COST,
    LATE,
    MAX_CROWDING,
    MEMORY,
    PERIOD_SLOTS,
    REASSIGN,
    RESERVE,
    RESTORE,
    WATTS,
    CapacityCalendar,
    Floats,
    Indexes,
    JobArrays,
    ScratchBuffers,
    SolverParameters,
)
from policies.planner.solver.capacity import UNLIMITED, RegionCapacity
from policies.planner.solver.kernels.passes import run_pass
from policies.settings.carbon import HORIZON_SLOTS, PlannerSettings

COLD_START_PASSES = 6
FULL_CROWDING_SPREAD = 0.35  # the standard deviation of the next day's objective at which crowding has its full price
MAX_RESERVATION_PASSES = 4
LOW_SLACK_SLOTS = 4  # below this, jobs reserve capacity strictly in order of slack
OVERSTATED_SHARE = 0.8  # a runtime is overstated if its lowest quantile is below this fraction
ROWS_PER_STEP = 2_000  # urgent placements run between steps
ROW_BUDGET = 20_000  # row visits for bidding, and again for reserving; a longer queue gets fewer passes
CELL_BUDGET = 2e7  # dynamic programming cells per pass


def compute_slot_limits(limits: IntervalSeries, origin: int, slot: float) -> Floats:
    """Return the minimum of `limits` in each slot, starting at the slot `origin`."""
    min_limits = np.full(HORIZON_SLOTS, UNLIMITED)
    for index in limits.find_overlapping(origin * slot, (origin + HORIZON_SLOTS) * slot):
        first, stop = int(limits.starts[index] // slot) - origin, int(-(-limits.ends[index] // slot)) - origin
        window = min_limits[max(first, 0) : stop]
        np.minimum(window, limits.values[index], out=window)
    return min_limits


class WarmStartState:
    """The state that persists between rounds: shadow prices, forecast load and scratch buffers."""

    def __init__(self) -> None:
        self._arrays, self._origin, self._regions = np.zeros((2, 0, HORIZON_SLOTS)), 0, 0
        self._scratch = ScratchBuffers.create_empty(1)
        self.bid_slot = 0  # of the latest full round; prices adapt for longer after a gap
        self.forecast_key = (-1, 0, 0)  # the period, line count and active line count of the forecast load

    def get_scratch(self, regions: int) -> ScratchBuffers:
        if len(self._scratch.cost) != regions:
            self._scratch = ScratchBuffers.create_empty(regions)
        return self._scratch

    def load_arrays(self, origin: int, lines: int, regions: int) -> Floats:
        """Return copies of the shadow prices and the forecast load, shifted to start at the slot `origin`."""
        arrays, shift = np.zeros((2, lines, HORIZON_SLOTS)), origin - self._origin
        if regions == self._regions and 0 <= shift < HORIZON_SLOTS:
            arrays[:, : self._arrays.shape[1], : HORIZON_SLOTS - shift] = self._arrays[:, :, shift:]
            arrays[1, :, 0] = 0  # the arrivals of the current slot have their own rows
        return arrays

    def save_arrays(self, arrays: Floats, origin: int, regions: int) -> None:
        self._arrays, self._origin, self._regions = arrays, origin, regions


class SolverRound:
    def __init__(
        self,
        jobs: JobArrays,
        forecast_jobs: JobArrays,
        capacity_model: RegionCapacity,
        signal: Floats,
        watts: dict[int, Floats],
        parameters: SolverParameters,
        warm_start: WarmStartState,
        settings: PlannerSettings,
    ) -> None:
        """`watts` maps each region with a power limit to the power available to jobs in each slot."""
        self._jobs, self._forecast_jobs, self._warm_start, self._settings = jobs, forecast_jobs, warm_start, settings
        self._roles, self._regions = jobs.rows["role"].copy(), len(signal)
        self._job_rows, self._forecast_rows = np.flatnonzero(self._roles), np.flatnonzero(forecast_jobs.rows["role"])
        capacities, shared = capacity_model.get_capacities()
        lines = np.arange(capacities.size).reshape(capacities.shape)
        lines[shared] = lines[shared, :1]
        capacity = np.repeat(capacities.reshape(-1, 1), HORIZON_SLOTS, axis=1)
        for region, limits in watts.items():
            capacity[lines[WATTS, region]] = limits
        for region, amounts, start, end in capacity_model.list_outages():
            first, stop = (
                np.clip(time / settings.slot - int(parameters.now), 0, HORIZON_SLOTS) for time in (start, end)
            )
            capacity[lines[:WATTS, region], int(first) : math.ceil(stop)] -= amounts[:, None]
        np.maximum(capacity, 0, out=capacity)
        owned, rent = np.zeros((2, capacities.size))
        owned[: capacity_model.owned.size] = capacity_model.owned.ravel()
        rent[: capacity_model.owned.size] = capacity_model.rent_per_hour.ravel() * settings.slot / 3600
        self._warm_start_arrays = warm_start.load_arrays(int(parameters.now), capacities.size, self._regions)
        shadow_prices, self._forecast_load = self._warm_start_arrays
        kilowatts_per_unit = self._compute_kilowatts_per_unit(capacities, bool(watts), bool(rent.any()))
        # Congestion prices allocate the best slots, so on a flat grid they must not exceed the signal's variation.
        spread = float(signal[:, : round(DAY / settings.slot)].std()) if signal.size else 0.0
        kilowatts_per_unit *= min(max(spread / FULL_CROWDING_SPREAD, 0.1), 1.0) ** 2
        self._active_lines = np.unique(lines[kilowatts_per_unit > 0])
        reserved, load = np.zeros_like(capacity), self._forecast_load.copy()
        self.calendar = CapacityCalendar(
            signal, lines, capacity, owned, rent, reserved, load, shadow_prices, kilowatts_per_unit
        )
        pausable_count = max(int(np.count_nonzero(jobs.rows["pausable"][self._job_rows])), 1)
        self._parameters = parameters._replace(max_cells=CELL_BUDGET / pausable_count)
        self._scratch = warm_start.get_scratch(self._regions)

    def plan_all_rows(self, new_row_count: int) -> Iterator[None]:
        """Replan every flexible row, of which `new_row_count` are new. Yields between batches of rows."""
        yield from self._run_pass(self._job_rows, ADD_LOAD)
        has_levels = (self._roles == FIXED) & (self._jobs.rows["level_count"] > 0)
        order = self._sort_rows(np.flatnonzero((self._roles == FLEXIBLE) | has_levels))
        passes = max(ROW_BUDGET // max(len(order), 1), 1)
        self._update_forecast_load()
        cold_pass_count = (
            min(COLD_START_PASSES if 2 * new_row_count > len(order) else 1, passes // 2) if len(order) > 1 else 0
        )
        slot, previous_slot = int(self._parameters.now), self._warm_start.bid_slot
        self._warm_start.bid_slot, warm_pass_count = slot, min(1 + (slot - previous_slot > 2), passes)
        for _ in range(warm_pass_count if len(self._forecast_rows) else cold_pass_count):
            yield from self._run_pass(order, BID)
            self._adjust_prices()
        self._warm_start.save_arrays(self._warm_start_arrays, int(self._parameters.now), self._regions)
        order = yield from self._reserve_rows(order, min(MAX_RESERVATION_PASSES, passes))
        if not len(self._forecast_rows):
            yield from self._reassign_rows(order)

    def plan_rows(self, rows: Indexes) -> Iterator[None]:
        """Plan `rows` subject to the reservations of all other rows, at the shadow prices of the last full round."""
        self._jobs.rows["piece_count"][rows] = self._jobs.rows["level"][rows] = 0
        yield from self._run_pass(self._job_rows, RESTORE)
        order = self._sort_rows(rows)
        yield from self._run_pass(order, RESERVE) if len(self._forecast_rows) else self._reassign_rows(order)

    def _update_forecast_load(self) -> None:
        """Replan the forecast jobs at period resolution and replace their load, once in each period."""
        calendar, parameters, rows, lines = self.calendar, self._parameters, self._forecast_rows, self._active_lines
        key = int(parameters.now) // PERIOD_SLOTS, len(calendar.load), len(lines) * bool(len(rows))
        if key == self._warm_start.forecast_key:
            return
        self._warm_start.forecast_key = key
        calendar.load[:] -= self._forecast_load
        self._forecast_load[:] = 0
        if not len(rows):
            return
        phase = int(parameters.now) % PERIOD_SLOTS
        periods = (np.arange(HORIZON_SLOTS) + phase) // PERIOD_SLOTS
        edges = np.maximum(np.arange(periods[-1] + 1) * PERIOD_SLOTS - phase, 0)
        widths = np.bincount(periods)

        def average_by_period(table: Floats, fill_value: float, indexes: Indexes | slice = lines) -> Floats:
            means = np.full(table.shape, fill_value)
            means[indexes, : len(edges)] = np.add.reduceat(table[indexes], edges, axis=1) / widths
            return means

        coarse = calendar._replace(
            signal=average_by_period(calendar.signal, calendar.signal.max(initial=0), slice(None)),
            capacity=average_by_period(calendar.capacity, UNLIMITED),
            load=average_by_period(calendar.load, 0.0),
            shadow_prices=average_by_period(calendar.shadow_prices, 0.0),
        )
        submitted_load = coarse.load[lines]
        now, restart_slots = parameters.now / PERIOD_SLOTS, parameters.restart_slots / PERIOD_SLOTS
        parameters = parameters._replace(now=now, restart_slots=restart_slots, max_cells=CELL_BUDGET)
        run_pass(self._scratch, self._forecast_jobs, rows, coarse, parameters, ADD_LOAD)
        run_pass(self._scratch, self._forecast_jobs, rows, coarse, parameters, BID)
        self._forecast_load[lines, 1:] = (coarse.load[lines] - submitted_load)[:, periods[1:]]
        calendar.load[:] += self._forecast_load

    def _adjust_prices(self) -> None:
        calendar, lines = self.calendar, self._active_lines
        overload = np.minimum(calendar.load[lines] / (calendar.capacity[lines] + EPSILON) - 1, 2)
        prices = calendar.shadow_prices[lines] + self._settings.price_step * overload
        calendar.shadow_prices[lines] = np.clip(prices, 0, MAX_CROWDING)

    def _reassign_rows(self, rows: Indexes) -> Iterator[None]:
        """Reserve capacity for `rows` again, without congestion prices."""
        prices = np.full_like(self.calendar.shadow_prices, -INFEASIBLE_COST)
        self.calendar = self.calendar._replace(shadow_prices=prices)
        yield from self._run_pass(rows, REASSIGN)

    def _reserve_rows(self, order: Indexes, pass_count: int) -> Generator[None, None, Indexes]:
        """Reserve capacity in `order`, in up to `pass_count` passes, and return the final order.

        The next pass orders jobs that missed their deadline due to contention first, and infeasible jobs last.
        """
        rows, fixed = self._jobs.rows, self.calendar.reserved.copy()
        for remaining_passes in reversed(range(pass_count)):
            yield from self._run_pass(order, RESERVE)
            is_infeasible = rows["slack"][order] < -EPSILON
            is_displaced = (rows["outcome"][order] >= LATE) & ~is_infeasible & (rows["tolerance"][order] <= 1)
            # Deadlines take precedence over savings. Ranks break the remaining conflicts in the last pass.
            ranks = rows["rank"][order] * (remaining_passes == 1)
            next_order = order[np.lexsort((~is_displaced, is_infeasible, ranks))]
            if not remaining_passes or not is_displaced.any() or np.array_equal(next_order, order):
                break
            order, self.calendar.reserved[:] = next_order, fixed
        return order

    def _sort_rows(self, row_indexes: Indexes) -> Indexes:
        """Return `row_indexes` sorted by rank, then with low-slack, running, past-deadline and large jobs first."""
        rows = self._jobs.rows
        slack = rows["slack"][row_indexes]
        padding = (1 - rows["shares"][row_indexes, 3]) * rows["runtime"][row_indexes]
        excess_slack = np.where(rows["is_urgent"][row_indexes], 0, np.maximum(slack + padding - LOW_SLACK_SLOTS, 0))
        size = rows["remaining"][row_indexes] * self._jobs.kilowatts[row_indexes].max(axis=1, initial=0) + EPSILON
        is_waiting = rows["current_region"][row_indexes] < 0
        # A running job keeps its capacity, unless its runtime is overstated. A fixed row reserves only its slowdown.
        can_yield = (excess_slack > 0) & (is_waiting | (rows["shares"][row_indexes, 0] < OVERSTATED_SHARE))
        can_yield |= self._roles[row_indexes] == FIXED
        keys = (np.abs(slack), is_waiting, slack < -EPSILON, excess_slack / size, can_yield, rows["rank"][row_indexes])
        return row_indexes[np.lexsort(keys)]

    def _compute_kilowatts_per_unit(self, capacities: Floats, has_power_limit: bool, has_rent: bool) -> Floats:
        """Return the kilowatts per unit of each kind, or 0 for a kind that is never the bottleneck."""
        sources = ((self._jobs, self._job_rows), (self._forecast_jobs, self._forecast_rows))
        amounts, kinds = (np.vstack([jobs.rows[name][rows] for jobs, rows in sources]) for name in ("amounts", "kinds"))
        kilowatts = np.concatenate([jobs.kilowatts[rows].max(axis=1, initial=EPSILON) for jobs, rows in sources])
        kinds = kinds.ravel()
        used = np.bincount(kinds, amounts.ravel(), len(capacities))
        total_kilowatts = np.bincount(kinds, (kilowatts[:, None] * (amounts > 0)).ravel(), len(capacities))
        kilowatts_per_unit = total_kilowatts / (used + 1e-30)
        kilowatts_per_unit[WATTS] *= has_power_limit
        for kind, other in ((MEMORY, GPU), (MEMORY, CPU), (CPU, GPU)):
            is_present = capacities[other] > 0
            ratio = (capacities[kind] / np.maximum(capacities[other], EPSILON))[is_present].min(initial=np.inf)
            if (
                ratio < np.inf
                and (amounts[:, kind] <= ratio * amounts[:, other]).all()
                and not (has_rent and kind == CPU)
            ):
                kilowatts_per_unit[kind] = 0
        return np.asarray(kilowatts_per_unit, np.float64)

    def _run_pass(self, rows: Indexes, mode: int) -> Iterator[None]:
        step = ROWS_PER_STEP * (1 if mode >= BID else 20)
        for first in range(0, len(rows), step):
            if first:
                yield
            run_pass(self._scratch, self._jobs, rows[first : first + step], self.calendar, self._parameters, mode)


def warm_up_kernels() -> None:
    """Compile the kernels, or load them from numba's cache."""
    line, slots = np.zeros(1), np.zeros((1, HORIZON_SLOTS))
    calendar = CapacityCalendar(slots, np.zeros((1, 1), np.int64), slots, line, line, slots, slots, slots, line)
    parameters, rows = SolverParameters(*[0.0] * len(SolverParameters._fields)), np.zeros(0, np.int64)
    run_pass(ScratchBuffers.create_empty(1), JobArrays.create_empty(1, 1), rows, calendar, parameters, ADD_LOAD)
