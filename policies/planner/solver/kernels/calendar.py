"""Adds plans to the capacity calendar, and reads slot costs and free capacity from it."""

import numpy as np

from policies.planner.solver.arrays import (
    BID,
    EPSILON,
    INFEASIBLE_COST,
    MAX_CROWDING,
    CapacityCalendar,
    Floats,
    Row,
    SolverParameters,
)
from policies.planner.solver.kernels.compiling import register_kernel
from policies.settings.carbon import HORIZON_SLOTS


@register_kernel
def set_level(row: Row, level: int) -> None:
    """Set the fields of `row` that depend on its GPU power limit."""
    row.level, row.draw_ratio, row.reserve = level, 1.0, row.work_error
    row.remaining, row.duration = row.work, row.runtime
    if level:
        row.remaining, row.duration = row.work / row.speeds[level - 1], row.runtime / row.speeds[level - 1]
        row.draw_ratio = row.draw_ratios[level - 1]
        row.reserve += row.work / row.min_speeds[level - 1] - row.remaining


@register_kernel
def find_first_quantile(row: Row, remaining: float) -> int:
    """Return the index of the first runtime quantile that a job with `remaining` slots has not exceeded."""
    first = 0
    while first < 3 and ((1 - row.shares[first]) * row.duration >= remaining or row.shares[first] == row.shares[3]):
        first += 1
    return first


@register_kernel
def get_remaining_quantile(row: Row, remaining: float, index: int) -> float:
    estimate = remaining - (1 - row.shares[index]) * row.duration
    return float(estimate if estimate > 0 else remaining)


@register_kernel
def _compute_mean_remaining(row: Row, remaining: float) -> float:
    first, total = find_first_quantile(row, remaining), 0.0
    for index in range(first, 4):
        total += get_remaining_quantile(row, remaining, index)
    return total / (4 - first)


@register_kernel
def _add_usage(table: Floats, calendar: CapacityCalendar, row: Row, now: float, work: float, weight: float) -> None:
    """Add `weight` times the first `work` slots of the plan in `row` to `table`, as mean usage from `now`."""
    origin = np.floor(now)
    for piece in range(row.piece_count):
        start = max(row.starts[piece], now) - origin
        stop = min(row.stops[piece] - origin, start + work, HORIZON_SLOTS)
        if stop - start < EPSILON:
            continue
        work -= stop - start
        first, last = int(start), int(np.ceil(stop - EPSILON)) - 1
        for use in range(row.use_count):
            if calendar.kilowatts_per_unit[row.kinds[use]] == 0 or row.amounts[use] == 0:
                continue
            line, amount = table[calendar.lines[row.kinds[use], row.regions[piece]]], row.amounts[use] * weight
            line[first] += amount * (min(stop, first + 1) - start) / (1 - (now - origin) if first == 0 else 1.0)
            if last > first:
                full_slots = line[first + 1 : last]
                for slot in range(len(full_slots)):
                    full_slots[slot] += amount
                line[last] += amount * (stop - last)


@register_kernel
def add_load(calendar: CapacityCalendar, row: Row, now: float, sign: float) -> None:
    """Add `sign` times the expected usage of `row` to `calendar.load`."""
    remaining = row.remaining
    first = find_first_quantile(row, remaining)
    for index in range(first, 4):
        work = np.inf if row.shares[index] >= 1 else get_remaining_quantile(row, remaining, index)
        _add_usage(calendar.load, calendar, row, now, work, sign * row.weight / (4 - first))


@register_kernel
def add_reservation(calendar: CapacityCalendar, row: Row, now: float, sign: float) -> None:
    """Add `sign` times the usage of `row` to `calendar.reserved`; for an overstated runtime, its mean."""
    work = np.inf if row.shares[0] >= 1 else _compute_mean_remaining(row, row.remaining) + 1
    _add_usage(calendar.reserved, calendar, row, now, work, sign)


@register_kernel
def price_slots(
    cost: Floats,
    calendar: CapacityCalendar,
    row: Row,
    parameters: SolverParameters,
    region: int,
    kilowatts: float,
    first: int,
    stop: int,
    mode: int,
) -> None:
    """Write to `cost[first:stop]` the cost of running `row` in each slot in `region`."""
    slot_costs, signal = cost[first:stop], calendar.signal[region, first:stop]
    for slot in range(len(slot_costs)):
        slot_costs[slot] = kilowatts * signal[slot]
    slot_fraction = min(1.0, row.remaining)
    for use in range(row.use_count):
        amount, kilowatts_per_unit = row.amounts[use], calendar.kilowatts_per_unit[row.kinds[use]]
        if kilowatts_per_unit == 0 or amount == 0:
            continue
        line = calendar.lines[row.kinds[use], region]
        capacity, load = calendar.capacity[line, first:stop], calendar.load[line, first:stop]
        shadow_prices, own_load, unit_kilowatts = (
            calendar.shadow_prices[line, first:stop],
            0.5 * amount * row.weight * slot_fraction,
            amount * kilowatts_per_unit,
        )
        for slot in range(len(slot_costs)):
            congestion = shadow_prices[slot] + parameters.crowding * (
                (load[slot] + own_load) / (capacity[slot] + EPSILON) - 1
            )
            slot_costs[slot] += unit_kilowatts * min(max(congestion, 0.0), MAX_CROWDING)
        if use == row.rented_use and calendar.rent[line] > 0:
            for slot in range(len(slot_costs)):
                rented_amount = load[slot] + amount * slot_fraction - calendar.owned[line]
                slot_costs[slot] += (
                    parameters.money_weight * calendar.rent[line] * min(max(rented_amount, 0.0) / slot_fraction, amount)
                )
        reserved, required = calendar.reserved[line, first:stop], amount * slot_fraction * (1 - EPSILON)
        for slot in range(len(slot_costs) if mode != BID else 0):
            slot_costs[slot] = INFEASIBLE_COST if reserved[slot] + required > capacity[slot] else slot_costs[slot]


@register_kernel
def has_capacity(calendar: CapacityCalendar, row: Row, region: int, slot: int, slot_fraction: float) -> bool:
    for use in range(row.use_count):
        line = calendar.lines[row.kinds[use], region]
        if calendar.kilowatts_per_unit[row.kinds[use]] * row.amounts[use] and (
            calendar.reserved[line, slot] + row.amounts[use] * slot_fraction * (1 - EPSILON)
            > calendar.capacity[line, slot]
        ):
            return False
    return True
