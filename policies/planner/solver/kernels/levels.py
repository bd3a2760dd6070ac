"""Chooses the GPU power limit of one row, together with its start, region and pauses.

A lower limit draws less for longer. The slot costs charge the longer run for its energy, rent and congestion.
"""

import numpy as np

from policies.planner.solver.arrays import BID, CapacityCalendar, JobArrays, Row, ScratchBuffers, SolverParameters
from policies.planner.solver.kernels.calendar import has_capacity, price_slots, set_level
from policies.planner.solver.kernels.compiling import register_kernel
from policies.planner.solver.kernels.row_plans import has_time_for_level, plan_min_cost
from policies.planner.solver.kernels.search import find_contiguous_run, set_single_piece
from policies.settings.carbon import HORIZON_SLOTS

MIN_LEVEL_GAIN = 0.003  # of its cost, for a running job to change its level


@register_kernel
def _compute_level_cost(row: Row) -> float:
    """Return the cost of the plan in `row`, plus the price of its later end, less a bonus for the current level."""
    bonus = MIN_LEVEL_GAIN * abs(row.cost) if row.level == row.current_level else 0.0
    return float(row.cost + row.wait_price * (row.remaining - row.work) - bonus)


@register_kernel
def plan_flexible_row(
    scratch: ScratchBuffers,
    jobs: JobArrays,
    row_index: int,
    calendar: CapacityCalendar,
    parameters: SolverParameters,
    mode: int,
) -> bool:
    """Write the minimum-cost plan of `row_index` over its levels, and return whether one exists.

    The cost is nearly convex in the level, so the search descends from the slowest level until the cost rises. That
    level usually wins and is evaluated second, which leaves its plan in the row.
    """
    row = jobs.rows[row_index]
    slowest = 0 if row.tolerance else row.level_count
    set_level(row, slowest)
    while not has_time_for_level(row, parameters.now, row.remaining):
        slowest -= 1
        set_level(row, slowest)
    level, best_level, best_cost, is_last = max(slowest - 1, 0), 0, np.inf, slowest == 0
    for step in range(slowest + 2):
        set_level(row, level)
        is_feasible = plan_min_cost(scratch, jobs, row_index, calendar, parameters, mode)
        if is_last:
            return is_feasible
        if is_feasible and _compute_level_cost(row) < best_cost:
            best_level, best_cost = level, _compute_level_cost(row)
        if step == 0:
            level = slowest
        elif step < slowest and (best_cost == np.inf or best_level == slowest - step):
            level = slowest - step - 1
        elif best_cost == np.inf or best_level == level:
            break
        else:
            level, is_last = best_level, True
    return bool(best_cost < np.inf)


@register_kernel
def set_fixed_level(row: Row, now: float, level: int) -> None:
    """Plan the running `row` to continue at `level` until it ends."""
    set_level(row, level)
    set_single_piece(row, row.current_region, now, row.remaining)


@register_kernel
def _can_extend_run(calendar: CapacityCalendar, row: Row, start: float) -> bool:
    """Return whether capacity is free from the end of `row` at level 0 to its end at its level."""
    end = start + row.remaining
    for slot in range(int(start + row.work), min(int(np.ceil(end)), HORIZON_SLOTS)):
        if not has_capacity(calendar, row, row.current_region, slot, min(end, slot + 1) - max(start, slot)):
            return False
    return True


@register_kernel
def plan_fixed_row(
    scratch: ScratchBuffers,
    jobs: JobArrays,
    row_index: int,
    calendar: CapacityCalendar,
    parameters: SolverParameters,
    mode: int,
) -> None:
    """Write the minimum-cost level of the running `row_index`, which cannot pause."""
    row, start, best_level, best_cost = jobs.rows[row_index], parameters.now % 1, 0, np.inf
    region = row.current_region
    for level in range(row.level_count + 1):
        set_level(row, level)
        if not has_time_for_level(row, parameters.now, row.remaining):
            break
        if level and mode != BID and not _can_extend_run(calendar, row, start):
            break
        span, kilowatts = min(row.remaining, HORIZON_SLOTS - 3), jobs.kilowatts[row_index, region] * row.draw_ratio
        price_slots(scratch.cost[region], calendar, row, parameters, region, kilowatts, 0, int(start + span) + 2, BID)
        row.cost = find_contiguous_run(scratch, row, region, span, start, start, 0.0)[0] * row.remaining / span
        if _compute_level_cost(row) < best_cost:
            best_level, best_cost = level, _compute_level_cost(row)
    set_fixed_level(row, parameters.now, best_level)
