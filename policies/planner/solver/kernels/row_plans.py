"""Chooses the plan of one row at its present level: the one of minimum cost, or the one that ends first."""

import numpy as np

from policies.planner.solver.arrays import (
    EARLIEST_FIT,
    EPSILON,
    LATE,
    MAX_PIECES,
    NO_CAPACITY,
    CapacityCalendar,
    JobArrays,
    Row,
    ScratchBuffers,
    SolverParameters,
)
from policies.planner.solver.kernels.calendar import (
    find_first_quantile,
    get_remaining_quantile,
    has_capacity,
    price_slots,
    set_level,
)
from policies.planner.solver.kernels.compiling import register_kernel
from policies.planner.solver.kernels.search import add_piece, find_contiguous_run, find_split_run, set_single_piece
from policies.settings.carbon import HORIZON_SLOTS

MIGRATION_SLOTS = 0.9  # the time allowed for a migration; less than the shortest deferral
MAX_IDLE_SLOTS = 192  # the maximum deferral of a job that is longer than the horizon


@register_kernel
def refresh_row(row: Row, now: float) -> None:
    """Update the fields of `row` that depend on `now`."""
    elapsed, level = now - row.progress_time if row.current_region >= 0 else 0.0, min(row.level, row.level_count)
    remaining = row.runtime - row.progress - row.progress_rate * elapsed
    # A job that has exceeded its runtime is assumed to need as much again as the excess.
    row.work = remaining if remaining > EPSILON else max(-remaining, 0.05 * row.runtime, 0.1)
    row.work_error = row.progress_error + row.progress_error_rate * elapsed
    set_level(row, 0)
    # A job that is late only at its full stated runtime may not wait, but may still migrate.
    overdue = max(now, row.ready) + row.remaining + MIGRATION_SLOTS - row.finish_by
    unused = row.remaining - get_remaining_quantile(row, row.remaining, find_first_quantile(row, row.remaining))
    row.tolerance = max(overdue, EPSILON) if -row.margin < overdue <= unused - 1 and unused > 0 else 0.0
    row.slack = _compute_slack(row, now, row.remaining)
    set_level(row, level)


@register_kernel
def has_time_for_level(row: Row, now: float, work: float) -> bool:
    """Return whether `row`, with `work` slots to run, preserves its margin at the lowest plausible speed."""
    return bool(row.level == 0 or max(now, row.ready) + work + row.reserve + row.margin <= row.finish_by + EPSILON)


@register_kernel
def _compute_work(jobs: JobArrays, row_index: int, region: int, parameters: SolverParameters) -> float:
    row = jobs.rows[row_index]
    if region == row.current_region:
        return float(row.remaining)
    restart = parameters.restart_slots if row.restarts or row.current_region >= 0 else 0.0
    return float(row.remaining + jobs.transfer_slots[row_index, region] + restart)


@register_kernel
def _compute_slack(row: Row, now: float, work: float) -> float:
    """Return the maximum delay of `row` with `work` slots to run, without its margin."""
    return float(min(row.start_by, row.finish_by + row.tolerance - work - row.reserve) - max(now, row.ready))


@register_kernel
def _compute_max_wait(row: Row, parameters: SolverParameters, region: int, work: float) -> float:
    """Return the maximum deferral of `row` in `region`, in slots, or -1 if it must not run there."""
    if not has_time_for_level(row, parameters.now, work):
        return -1.0
    slack = _compute_slack(row, parameters.now, work)
    padding = (1 - row.shares[3]) * row.runtime  # an overstated runtime counts towards the margin
    max_wait = slack - max(row.margin + parameters.caution * row.caution_slack - padding, 0.0)
    is_migration = 0 <= row.current_region != region
    return (
        -1.0 if slack < -EPSILON or (is_migration and max_wait < 0 and not row.tolerance) else float(max(max_wait, 0.0))
    )


@register_kernel
def plan_min_cost(
    scratch: ScratchBuffers,
    jobs: JobArrays,
    row_index: int,
    calendar: CapacityCalendar,
    parameters: SolverParameters,
    mode: int,
) -> bool:
    """Write the minimum-cost plan of `row_index` that preserves its margin. Return whether one exists."""
    row, origin = jobs.rows[row_index], np.floor(parameters.now)
    earliest = min(max(parameters.now, row.ready) - origin, HORIZON_SLOTS / 2)
    best_cost, min_wait, switch_cost, count, has_transfer = np.inf, np.inf, 0.0, 0, False
    for region in range(len(scratch.cost)):
        jobs.best_cost[row_index, region] = np.inf
        if jobs.kilowatts[row_index, region] < 0:
            continue
        kilowatts = jobs.kilowatts[row_index, region] * row.draw_ratio
        work = _compute_work(jobs, row_index, region, parameters)
        max_wait, is_current_region = _compute_max_wait(row, parameters, region, work), region == row.current_region
        if max_wait < 0:
            continue
        # A job that is longer than the horizon is evaluated on the part within it.
        max_wait = min(max_wait, max(HORIZON_SLOTS - 2 - earliest - work, MAX_IDLE_SLOTS))
        span = min(work, HORIZON_SLOTS - 2 - earliest - max_wait)
        price_slots(
            scratch.cost[region],
            calendar,
            row,
            parameters,
            region,
            kilowatts,
            int(earliest),
            int(earliest + max_wait + span) + 2,
            mode,
        )
        restart = parameters.restart_price * parameters.restart_slots * kilowatts
        start_cost = parameters.money_weight * jobs.transfer_cost[row_index, region] + (
            restart if row.restarts or row.current_region >= 0 else 0.0
        )
        latest = earliest + (max(max_wait - parameters.restart_slots, 0.0) if is_current_region else max_wait)
        value, start = find_contiguous_run(
            scratch, row, region, span, earliest, latest, row.min_gain + start_cost * is_current_region
        )
        # The run's cost includes the restart's energy, which `start_cost` also charges.
        value += (
            start_cost
            - (work - row.remaining - jobs.transfer_slots[row_index, region])
            * kilowatts
            * calendar.signal[region, int(start)]
        )
        jobs.best_start[row_index, region], jobs.best_cost[row_index, region] = origin + start, value
        if value < best_cost:
            best_cost = value
            set_single_piece(
                row, region, origin + start, work + parameters.restart_slots * (is_current_region and start > earliest)
            )
        if max_wait >= parameters.restart_slots or row.tolerance:
            scratch.usable[count], scratch.start_costs[region] = (
                region,
                start_cost + kilowatts * jobs.transfer_slots[row_index, region],
            )
            count, min_wait, switch_cost = count + 1, min(min_wait, max_wait), max(switch_cost, restart)
            has_transfer |= jobs.transfer_cost[row_index, region] > 0 or jobs.transfer_slots[row_index, region] > 0
    if row.pausable and count and row.remaining > 1:
        work, idle = (
            min(row.remaining, HORIZON_SLOTS - 2 - earliest - min_wait),
            int(max(min_wait - parameters.restart_slots, 0.0)),
        )
        # A job with a data transfer cost is planned within one region at a time.
        cells, group_size = (work + 2) * (idle + 1), 1 if has_transfer else count
        for first_index in range(
            0,
            count if cells <= parameters.max_cells and cells * (group_size + 1) <= len(scratch.best) else 0,
            group_size,
        ):
            best_cost = min(
                best_cost,
                find_split_run(
                    scratch,
                    row,
                    parameters,
                    scratch.usable[first_index : first_index + group_size],
                    switch_cost,
                    work,
                    earliest,
                    idle,
                    best_cost,
                ),
            )
    row.cost = best_cost
    return bool(best_cost < np.inf)


@register_kernel
def _find_earliest_fit(
    calendar: CapacityCalendar,
    row: Row,
    parameters: SolverParameters,
    region: int,
    work: float,
    max_end: float,
    should_write: bool,
) -> float:
    """Return the end slot of `work` in the earliest free slots of `region`; infinite if after `max_end`."""
    origin = np.floor(parameters.now)
    start = max(parameters.now, row.ready) - origin
    slot, piece_count, slot_fraction = int(start), 0, min(work, 1.0)
    while slot < min(start + work - EPSILON, HORIZON_SLOTS) and start + work <= max_end:
        slot += 1
        if has_capacity(calendar, row, region, slot - 1, slot_fraction):
            continue
        worked = slot - 1 - start
        if row.pausable and worked >= 1 + parameters.restart_slots and piece_count < MAX_PIECES - 1:
            if should_write:
                add_piece(row, region, origin + start, worked)
            work, piece_count = work - worked + parameters.restart_slots, piece_count + 1
        elif region == row.current_region and slot == 1:
            work += parameters.restart_slots
        start = float(slot)
    if start >= HORIZON_SLOTS or start + work > max_end:
        return np.inf
    if should_write:
        add_piece(row, region, origin + start, work)
    return float(start + work)


@register_kernel
def plan_earliest_finish(
    jobs: JobArrays, row_index: int, calendar: CapacityCalendar, parameters: SolverParameters
) -> None:
    """Write the plan of `row_index` that ends first, at level 0, breaking ties by cost."""
    row, earliest_end, min_cost, best_region = jobs.rows[row_index], np.inf, np.inf, -1
    set_level(row, 0)
    for region in range(jobs.kilowatts.shape[1]):
        work = _compute_work(jobs, row_index, region, parameters)
        end = (
            _find_earliest_fit(calendar, row, parameters, region, work, earliest_end, False)
            if jobs.kilowatts[row_index, region] >= 0
            else np.inf
        )
        if end == np.inf:
            continue
        cost = parameters.money_weight * jobs.transfer_cost[row_index, region]
        for slot in range(max(int(end - work), 0), min(int(end) + 1, HORIZON_SLOTS)):
            cost += jobs.kilowatts[row_index, region] * calendar.signal[region, slot] * min(end - slot, work, 1.0)
        if end < earliest_end - EPSILON or cost < min_cost:
            earliest_end, min_cost, best_region = end, cost, region
    row.piece_count, row.outcome, row.cost = 0, NO_CAPACITY, min_cost
    if best_region >= 0:
        _find_earliest_fit(
            calendar,
            row,
            parameters,
            best_region,
            _compute_work(jobs, row_index, best_region, parameters),
            np.inf,
            True,
        )
        on_time = row.starts[0] <= row.start_by + EPSILON and row.stops[row.piece_count - 1] <= row.finish_by + EPSILON
        row.outcome = EARLIEST_FIT if on_time else LATE
