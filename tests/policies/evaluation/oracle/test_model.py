import itertools
import math
import random

import numpy as np
import pytest

from policies.errors import LowtideError
from policies.evaluation.oracle.model import OracleModel, OracleProblem, OracleTask
from policies.evaluation.oracle.problem import drop_redundant_resources


def build_problem(signal: list[list[float]], capacity: float, *tasks: OracleTask) -> OracleProblem:
    return OracleProblem(np.array(signal, float), np.full((1, *np.shape(signal)), float(capacity)), tasks)


def build_task(
    release_time: float,
    deadline: float,
    duration: float,
    width: float = 1,
    pausable: bool = False,
    region_count: int = 1,
) -> OracleTask:
    return OracleTask(release_time, deadline, duration, pausable, (width,) * region_count, (width,))


def solve_by_enumeration(problem: OracleProblem, substep_count: int = 1) -> float:
    """Return the minimum cost of `problem` over contiguous runs with `substep_count` start points per slot."""
    signal, best_cost = problem.signal.repeat(substep_count, axis=1) / substep_count, math.inf
    options = [
        [
            (region, slice(start, start + round(task.duration * substep_count)))
            for region in range(len(signal))
            for start in range(
                round(task.release_time * substep_count), round((task.deadline - task.duration) * substep_count) + 1
            )
        ]
        for task in problem.tasks
    ]
    for schedule in itertools.product(*options):
        usage = np.zeros_like(signal)
        for task, cells in zip(problem.tasks, schedule, strict=True):
            usage[cells] += task.demands[0]
        if usage.max() <= problem.capacity.max():
            best_cost = min(best_cost, float((usage * signal).sum()))
    return best_cost


def generate_problem(seed: int, substep_count: int) -> OracleProblem:
    rng, tasks = random.Random(seed), []
    for index in range(3):
        release_time, duration = (
            index + rng.randrange(substep_count) / substep_count,
            rng.randint(1, 2 * substep_count) / substep_count,
        )
        tasks.append(build_task(release_time, release_time + duration + 2, duration, rng.randint(2, 3), region_count=2))
    return build_problem([[rng.randint(-1, 9) for _ in range(8)] for _ in range(2)], 4, *tasks)


@pytest.mark.parametrize("seed", range(8))
def test_optimum_matches_exhaustive_search(seed):
    solution = OracleModel(problem := generate_problem(seed, 1)).solve_problem()
    assert solution.is_exact
    assert solution.cost == pytest.approx(solve_by_enumeration(problem))


@pytest.mark.parametrize("seed", range(8))
def test_relaxation_bounds_schedules_with_fractional_starts(seed):
    assert (
        OracleModel(problem := generate_problem(seed, 3)).solve_relaxation().cost
        <= solve_by_enumeration(problem, 3) + 1e-6
    )


def test_integer_solution_does_not_split_jobs():
    problem = build_problem([[9, 1]], 3, build_task(0, 2, 1, 2), build_task(0, 2, 1, 2))
    assert (OracleModel(problem).solve_problem().cost, OracleModel(problem).solve_relaxation().cost) == pytest.approx(
        (2 + 18, 3 + 9)
    )


def test_only_pausable_job_skips_an_expensive_slot():
    costs = [
        OracleModel(build_problem([[1, 9, 1]], 1, build_task(0, 3, 2, pausable=pausable))).solve_problem().cost
        for pausable in (False, True)
    ]
    assert costs == pytest.approx([10, 2])


def test_pausable_job_runs_in_one_region_at_a_time():
    assert OracleModel(
        build_problem([[1, 9], [2, 9]], 1, build_task(0, 2, 2, pausable=True, region_count=2))
    ).solve_problem().cost == pytest.approx(10)


def test_run_can_start_inside_a_slot_and_end_on_its_boundary():
    assert OracleModel(build_problem([[5, 1, 9]], 1, build_task(0, 3, 1.25))).solve_problem().cost == pytest.approx(
        0.25 * 5 + 1
    )


def test_wait_price_outweighs_a_small_saving():
    solution = OracleModel(build_problem([[2, 1]], 1, build_task(0, 2, 1)._replace(wait_price=1.5))).solve_problem()
    assert solution.occupancy.toarray().tolist() == [[1, 0]]


def test_task_with_zero_demand_ignores_capacity():
    assert OracleModel(
        build_problem([[5, 1, 1]], 0, build_task(0, 3, 2)._replace(demands=(0,)))
    ).solve_relaxation().cost == pytest.approx(2)


def test_redundant_resources_are_dropped():
    cores_and_gpus = np.array([64.0, 8.0]).reshape(2, 1, 1)
    light, heavy = (build_task(0, 1, 1)._replace(demands=(cores, 1.0)) for cores in (4.0, 32.0))
    assert drop_redundant_resources([light], cores_and_gpus)[0].demands == (0, 1)
    assert [task.demands for task in drop_redundant_resources([light, heavy], cores_and_gpus)] == [(4, 1), (32, 1)]


def test_oversized_problem_raises_before_it_is_built():
    with pytest.raises(LowtideError, match="--until"):
        OracleModel(build_problem([[1]], 1, build_task(0, 100_000, 1_000)))
