"""The passes over rows.

Jobs first bid for slots regardless of capacity, and congested slots gain a shadow price. Jobs then reserve free
capacity at those prices, in order of slack. If no arrivals are forecast, a final pass lets each job move to any better
capacity that remains.
"""

from collections.abc import Callable
from typing import cast

from numba import njit

from policies.planner.solver.arrays import (
    ADD_LOAD,
    BID,
    FIXED,
    MIN_COST,
    REASSIGN,
    RESERVE,
    RESTORE,
    CapacityCalendar,
    Indexes,
    JobArrays,
    Row,
    ScratchBuffers,
    SolverParameters,
)
from policies.planner.solver.kernels.calendar import add_load, add_reservation, set_level
from policies.planner.solver.kernels.compiling import compute_fingerprint, register_kernel
from policies.planner.solver.kernels.levels import plan_fixed_row, plan_flexible_row, set_fixed_level
from policies.planner.solver.kernels.row_plans import plan_earliest_finish, refresh_row


@register_kernel
def _add_min_reservation(calendar: CapacityCalendar, row: Row, now: float, sign: float) -> None:
    """Add `sign` times the usage of the fixed `row` at level 0, which no other row can take."""
    level = row.level
    set_fixed_level(row, now, 0)
    add_reservation(calendar, row, now, sign)
    set_fixed_level(row, now, level)


@register_kernel
def _run_pass(
    scratch: ScratchBuffers,
    jobs: JobArrays,
    order: Indexes,
    calendar: CapacityCalendar,
    parameters: SolverParameters,
    mode: int,
) -> None:
    """Apply `mode` to each row in `order`."""
    for row_index in order:
        row, now = jobs.rows[row_index], parameters.now
        if mode <= RESTORE:
            refresh_row(row, now)
            if row.role == FIXED:
                set_fixed_level(row, now, row.level)
        else:
            add_load(calendar, row, now, -1.0)
            if mode == REASSIGN:
                add_reservation(calendar, row, now, -1.0)
        if row.role == FIXED and mode in (ADD_LOAD, RESERVE):
            _add_min_reservation(calendar, row, now, 1.0 if mode == ADD_LOAD else -1.0)
        if mode > RESTORE:
            level = row.level
            if row.role == FIXED:
                plan_fixed_row(scratch, jobs, row_index, calendar, parameters, mode)
            elif not row.is_urgent and plan_flexible_row(scratch, jobs, row_index, calendar, parameters, mode):
                row.outcome = MIN_COST
            elif mode != BID:
                plan_earliest_finish(jobs, row_index, calendar, parameters)
            else:
                set_level(row, level)
        add_load(calendar, row, now, 1.0)
        if mode not in (BID, ADD_LOAD):
            add_reservation(calendar, row, now, 1.0)


def _compile_pass(version: int) -> Callable[..., None]:
    """Return the compiled pass. numba's cache key covers only this file and closure values, hence `version`."""

    def visit(
        scratch: ScratchBuffers,
        jobs: JobArrays,
        order: Indexes,
        calendar: CapacityCalendar,
        parameters: SolverParameters,
        mode: int,
    ) -> None:
        if version >= 0:
            _run_pass(scratch, jobs, order, calendar, parameters, mode)

    return cast(Callable[..., None], njit(cache=True, nogil=True, error_model="numpy")(visit))


run_pass = _compile_pass(compute_fingerprint())
