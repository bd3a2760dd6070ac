"""The planning problem as a mixed-integer program, solved by HiGHS. Time is in slots.

A variable is a contiguous run of a task with a given start and region or, for a pausable task, its runtime in one slot
of one region. Each task completes exactly once, and no region exceeds its capacity in any slot.

A contiguous run's cost and usage are linear between the starts at which either end meets a slot boundary. Convex
combinations of those starts therefore cover every start, and the linear relaxation also bounds schedules in continuous
time.
"""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.optimize import LinearConstraint, OptimizeWarning, linprog, milp

from policies.errors import LowtideError
from policies.evaluation.oracle.realized_run import Floats

Indexes = NDArray[np.int64]
MAX_MATRIX_ENTRIES = 30_000_000  # a matrix of this size takes several GB
MAX_EXACT_COLUMNS = 3_000
MAX_EXACT_NODES = 2_000  # branch-and-bound nodes; a time limit would not be deterministic
EPSILON = 1e-9


class OracleTask(NamedTuple):
    release_time: float
    deadline: float
    duration: float
    pausable: bool
    kwh: tuple[float, ...]  # for a whole slot, in each region; negative where it may not run
    demands: tuple[float, ...]  # per resource
    wait_price: float = 0.0  # per slot of delay


class OracleProblem(NamedTuple):
    signal: Floats  # region, slot: the cost of a kWh
    capacity: Floats  # resource, region, slot
    tasks: Sequence[OracleTask]


class OracleSolution(NamedTuple):
    cost: float  # a lower bound
    is_exact: bool  # whether a schedule attains `cost`, if each region is one pooled machine
    occupancy: sparse.csr_array  # task, region * slots + slot: the share of the slot in which it runs


class OracleModel:
    def __init__(self, problem: OracleProblem) -> None:
        """Raise LowtideError if `problem` requires more than MAX_MATRIX_ENTRIES entries."""
        self._problem, tasks = problem, problem.tasks
        self._durations, self._kwh, self._demands = (
            np.array([task[field_index] for task in tasks]) for field_index in (2, 4, 5)
        )
        self._is_split = np.array([task.pausable or task.duration <= 1 for task in tasks])
        spans = np.array([task.deadline - task.release_time for task in tasks]) + 2
        entries = np.where(self._is_split, spans, 2 * (spans - self._durations) * (self._durations + 1))
        if (entries * (self._kwh >= 0).sum(axis=1)).sum() > MAX_MATRIX_ENTRIES:
            raise LowtideError("The run is too large for the oracle to solve. Measure a part of it with --until.")
        self._build_columns()
        self._build_rows()

    def solve_problem(self) -> OracleSolution:
        """Return the integer optimum if the problem is small and slot-aligned, and otherwise the relaxation's bound."""
        is_slot_aligned = all(
            time % 1 == 0 for task in self._problem.tasks for time in (task.release_time, task.deadline, task.duration)
        )
        has_pausable = any(task.pausable for task in self._problem.tasks)
        if (
            is_slot_aligned
            and len(self._costs) <= MAX_EXACT_COLUMNS
            and (solution := self._solve_integer_program(is_exact=not has_pausable))
        ):
            return solution
        return self.solve_relaxation()

    def solve_relaxation(self) -> OracleSolution:
        """Return the optimum of the linear relaxation. Raises LowtideError if the solver fails."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", OptimizeWarning)  # scipy warns about passing `run_crossover` to HiGHS
            result = linprog(
                self._costs / self._scale,
                self._capacity_matrix,
                self._capacity_bounds,
                self._completion_matrix,
                np.ones(len(self._durations)),
                method="highs-ipm",
                options={"run_crossover": "choose", "presolve": False},
            )
        if not result.success:
            raise LowtideError(f"The oracle found no schedule: {result.message}")
        return OracleSolution(result.fun * self._scale, False, self._compute_occupancy(result.x))

    def _solve_integer_program(self, is_exact: bool) -> OracleSolution | None:
        pausable = np.array([task.pausable for task in self._problem.tasks])
        result = milp(
            self._costs / self._scale,
            integrality=~pausable[self._column_tasks],
            constraints=[
                LinearConstraint(self._capacity_matrix, ub=self._capacity_bounds),
                LinearConstraint(self._completion_matrix, 1, 1),
            ],
            options={"mip_rel_gap": 0, "node_limit": MAX_EXACT_NODES},
        )
        return (
            OracleSolution(result.fun * self._scale, is_exact, self._compute_occupancy(result.x))
            if result.success
            else None
        )

    def _build_columns(self) -> None:
        """Build a column per task, region and candidate start. A split task has one candidate per slot."""
        columns = []
        for task_index, task in enumerate(self._problem.tasks):
            edges = np.arange(np.floor(task.release_time), np.ceil(task.deadline) + 1)
            if self._is_split[task_index]:
                edges = edges.clip(task.release_time, task.deadline)
                starts, stops = edges[:-1], edges[1:]
            else:
                starts = np.unique(
                    np.r_[edges, edges - task.duration].clip(task.release_time, task.deadline - task.duration).round(9)
                )
                stops = starts + task.duration
            for region in np.flatnonzero(self._kwh[task_index] >= 0):
                columns.append(np.column_stack([np.full((len(starts), 2), (task_index, region)), starts, stops]))
        task_indexes, regions, self._starts, self._stops = np.concatenate(columns).T
        self._column_tasks, self._column_regions = task_indexes.astype(np.int64), regions.astype(np.int64)

    def _build_rows(self) -> None:
        signal, capacity, tasks = self._problem
        count, task, starts, stops = len(self._column_tasks), self._column_tasks, self._starts, self._stops
        first = np.floor(starts).astype(np.int64)
        slot_counts = np.maximum(np.ceil(stops - EPSILON).astype(np.int64) - first, 1)
        column = np.repeat(np.arange(count), slot_counts)
        slot = first[column] + np.arange(len(column)) - np.repeat(np.cumsum(slot_counts) - slot_counts, slot_counts)
        share = np.minimum(stops[column], slot + 1) - np.maximum(starts[column], slot)
        cell = self._column_regions[column] * signal.shape[1] + slot
        self._shares = sparse.csr_array((share, (cell, column)), shape=(signal.size, count))
        work_fractions = (stops - starts) / self._durations[task]
        self._completion_matrix = sparse.csr_array(
            (work_fractions, (task, np.arange(count))), shape=(len(tasks), count)
        )
        release_times, wait_price = (
            np.array([oracle_task[field_index] for oracle_task in tasks])[task] for field_index in (0, 6)
        )
        self._costs = self._kwh[task, self._column_regions] * (signal.ravel() @ self._shares)
        self._costs += (
            wait_price * work_fractions * np.maximum((starts + stops - self._durations[task]) / 2 - release_times, 0)
        )
        self._scale = float(np.abs(self._costs).mean()) or 1.0
        rows, limits = [], []
        for demands, available in zip(self._demands.T, capacity, strict=True):
            if demands.any():
                rows.append(self._shares @ sparse.diags_array(demands[task] / demands.max()))
                limits.append(available.ravel() / demands.max())
        # A task that is split runs in one region at a time.
        split = np.flatnonzero(self._is_split[task] & (work_fractions < 1))
        task_slots, row = np.unique(task[split] * signal.shape[1] + first[split], return_inverse=True)
        rows.append(sparse.csr_array((np.ones(len(split)), (row, split)), shape=(len(task_slots), count)))
        self._capacity_matrix = sparse.vstack(rows)
        self._capacity_bounds = np.concatenate([*limits, np.ones(len(task_slots))])

    def _compute_occupancy(self, amounts: Floats) -> sparse.csr_array:
        selection = sparse.csr_array(
            (amounts, (self._column_tasks, np.arange(len(amounts)))), shape=self._completion_matrix.shape
        )
        return selection @ self._shares.T
