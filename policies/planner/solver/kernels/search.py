"""Finds one job's cheapest run over priced slots: contiguous, or with pauses and migrations."""

import numpy as np

from policies.planner.solver.arrays import (
    EPSILON,
    INFEASIBLE_COST,
    MAX_PIECES,
    Floats,
    Indexes,
    Row,
    ScratchBuffers,
    SolverParameters,
)
from policies.planner.solver.kernels.calendar import find_first_quantile, get_remaining_quantile
from policies.planner.solver.kernels.compiling import register_kernel
from policies.settings.carbon import HORIZON_SLOTS


@register_kernel
def _interpolate_sum(prefix_sums: Floats, time: float) -> float:
    slot = int(time)
    return float(prefix_sums[slot] + (time - slot) * (prefix_sums[slot + 1] - prefix_sums[slot]))


@register_kernel
def find_contiguous_run(
    scratch: ScratchBuffers, row: Row, region: int, remaining: float, earliest: float, latest: float, bonus: float
) -> tuple[float, float]:
    """Return the cost and start of the cheapest contiguous run of `row` in `region`.

    A start at `earliest` is discounted by `bonus`.
    """
    cost, prefix_sums, infeasible_counts = scratch.cost[region], scratch.total, scratch.infeasible_counts
    first, stop = int(earliest), min(int(np.ceil(latest + remaining)), HORIZON_SLOTS)
    prefix_sums[first] = infeasible_counts[first] = 0.0
    for slot in range(first, stop):
        prefix_sums[slot + 1] = prefix_sums[slot] + (cost[slot] if cost[slot] < INFEASIBLE_COST else 0.0)
        infeasible_counts[slot + 1] = infeasible_counts[slot] + (cost[slot] >= INFEASIBLE_COST)
    prefix_sums[stop + 1], infeasible_counts[stop + 1] = prefix_sums[stop], infeasible_counts[stop]
    best, best_start, start, first_quantile = np.inf, earliest, earliest, find_first_quantile(row, remaining)
    while start <= latest + EPSILON:
        if infeasible_counts[min(int(np.ceil(start + remaining - EPSILON)), stop)] == infeasible_counts[int(start)]:
            value = 0.0
            for index in range(first_quantile, 4):
                value += _interpolate_sum(prefix_sums, min(start + get_remaining_quantile(row, remaining, index), stop))
            value = (
                value / (4 - first_quantile)
                - _interpolate_sum(prefix_sums, start)
                + row.wait_price * (start - earliest)
            )
            value -= bonus if start == earliest else 0.0
            if value < best - 1e-9 * abs(value):
                best, best_start = value, start
        start = np.floor(start) + 1
    return best, best_start


@register_kernel
def _compute_slot_weight(row: Row, remaining: float, first_quantile: int, slot: int, phase: float) -> float:
    """Return the expected fraction of working slot number `slot` that `row` uses."""
    weight = 0.0
    for index in range(first_quantile, 4):
        weight += min(max(phase + get_remaining_quantile(row, remaining, index) - slot, 0.0), 1.0)
    return max(weight / (4 - first_quantile) - (phase if slot == 0 else 0.0), 0.01)


@register_kernel
def find_split_run(
    scratch: ScratchBuffers,
    row: Row,
    parameters: SolverParameters,
    regions: Indexes,
    switch_cost: float,
    remaining: float,
    earliest: float,
    max_idle_slots: int,
    max_cost: float,
) -> float:
    """Return the cost of the minimum-cost run with up to `max_idle_slots` of pauses, at `switch_cost` per restart.

    The table holds the minimum cost by working slot, region and idle slot count. The plan is written to `row` only if
    it costs less than `max_cost`; otherwise the result is infinite.
    """
    first, width, count, first_quantile = (
        int(earliest),
        max_idle_slots + 1,
        len(regions),
        find_first_quantile(row, remaining),
    )
    phase = earliest - first
    work_slots = int(np.ceil(remaining + phase - EPSILON))
    best, layer = scratch.best, (count + 1) * width
    for step in range(work_slots):
        weight, min_costs = (
            _compute_slot_weight(row, remaining, first_quantile, step, phase),
            best[step * layer + count * width :][:width],
        )
        for idle_count in range(width):
            min_costs[idle_count] = np.inf
        for region_index in range(count):
            cost, region_costs = (
                scratch.cost[regions[region_index], first + step : first + step + width],
                best[step * layer + region_index * width :][:width],
            )
            if step == 0:
                for idle_count in range(width):
                    is_current_region = idle_count == 0 and regions[region_index] == row.current_region
                    region_costs[idle_count] = weight * cost[idle_count] + (
                        0.0 if is_current_region else scratch.start_costs[regions[region_index]]
                    )
            else:
                stay_costs, switch_costs = (
                    best[(step - 1) * layer + region_index * width :],
                    best[step * layer - width :],
                )
                for idle_count in range(width):
                    region_costs[idle_count] = weight * cost[idle_count] + min(
                        stay_costs[idle_count], switch_costs[idle_count] + switch_cost
                    )
            for idle_count in range(width):
                min_costs[idle_count] = min(min_costs[idle_count], region_costs[idle_count])
        running_min = np.inf
        for idle_count in range(width):
            running_min = min(running_min, min_costs[idle_count])
            min_costs[idle_count] = running_min
    max_cost = min(max_cost, INFEASIBLE_COST * 1e-3)
    value, best_idle_count, final_costs = max_cost - EPSILON * abs(max_cost), -1, best[work_slots * layer - width :]
    for idle_count in range(width):
        if final_costs[idle_count] + row.wait_price * idle_count < value:
            value, best_idle_count = final_costs[idle_count] + row.wait_price * idle_count, idle_count
    if best_idle_count < 0:
        return np.inf
    _backtrack_path(scratch, work_slots, count, width, switch_cost, best_idle_count)
    _write_pieces(scratch.path, row, regions, work_slots, np.floor(parameters.now) + first, phase, remaining)
    return float(value)


@register_kernel
def _backtrack_path(
    scratch: ScratchBuffers, work_slots: int, count: int, width: int, switch_cost: float, idle_count: int
) -> None:
    """Write the region and the cumulative idle slot count of each working slot to `scratch.path`."""
    region_index = -1
    for step in range(work_slots - 1, -1, -1):
        layer = scratch.best[step * (count + 1) * width :]
        min_costs = layer[count * width :]
        if region_index < 0 or layer[region_index * width + idle_count] > min_costs[idle_count] + switch_cost:
            while idle_count > 0 and min_costs[idle_count - 1] <= min_costs[idle_count]:
                idle_count -= 1
            region_index = 0
            while region_index < count - 1 and layer[region_index * width + idle_count] > min_costs[idle_count]:
                region_index += 1
        scratch.path[step, 0], scratch.path[step, 1] = region_index, idle_count


@register_kernel
def _write_pieces(
    path: Indexes, row: Row, regions: Indexes, work_slots: int, origin: float, phase: float, remaining: float
) -> None:
    """Convert `path` to the pieces of `row`. Beyond `MAX_PIECES`, the last piece runs to the end."""
    row.piece_count = 0
    for step in range(work_slots):
        if step == 0 or (
            row.piece_count < MAX_PIECES and (path[step, 0] != path[step - 1, 0] or path[step, 1] != path[step - 1, 1])
        ):
            start = step + path[step, 1] + (phase if step + path[step, 1] == 0 else 0.0)
            add_piece(row, regions[path[step, 0]], origin + start, 0.0)
        last = row.piece_count - 1
        increment = min(remaining, np.floor(row.stops[last] + EPSILON) + 1 - row.stops[last])
        row.stops[last] += increment
        remaining -= increment


@register_kernel
def add_piece(row: Row, region: int, start: float, work: float) -> None:
    row.regions[row.piece_count], row.starts[row.piece_count], row.stops[row.piece_count] = region, start, start + work
    row.piece_count += 1


@register_kernel
def set_single_piece(row: Row, region: int, start: float, work: float) -> None:
    row.piece_count = 0
    add_piece(row, region, start, work)
