"""Demonstrations from the oracle solver, which knows an episode's arrivals, runtimes and grid values in advance.

Each target action moves the heuristic schedule towards the solver's. The solver needs no safety margin or runtime
estimate, so the targets of those action components are 0.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from policies.contract.values import HOUR
from policies.errors import LowtideError
from policies.evaluation.oracle.model import OracleModel, OracleProblem, OracleTask
from policies.evaluation.oracle.problem import ProblemBuilder, drop_redundant_resources
from policies.evaluation.oracle.realized_run import RealizedJob
from policies.evaluation.simulation.report import SLOWDOWN_MIN_RUNTIME_SECONDS
from policies.planner.learned.actions import (
    ABOVE_MEAN_SURCHARGE,
    ACTION_PERIOD_SECONDS,
    BELOW_MEAN_SURCHARGE,
    MIN_SAVING,
    POLICY_ACTIONS,
    SPARE,
    WAIT_PRICE,
)
from policies.planner.learned.observation import SHORT_RUNTIME_SECONDS, Floats
from streams.learning.environment import compute_history_weights
from streams.learning.episodes import Episode
from streams.learning.reward import JobCosts, RewardWeights

SLACK_HOURS = 3  # extra completion delay allowed for a job without a deadline
MAX_CELLS = 30_000_000  # jobs x regions x hours
SATURATION_SHARE = 0.5  # an occupancy difference of this share of capacity saturates the action


class Demonstrations(NamedTuple):
    observations: Floats
    actions: Floats


def build_demonstrations(episodes: Sequence[Episode], reward_weights: RewardWeights) -> list[Demonstrations]:
    weights_by_history = compute_history_weights(episodes, reward_weights)
    return [
        _build_episode_demonstrations(episode, JobCosts(*weights_by_history[episode.history])) for episode in episodes
    ]


def _build_episode_demonstrations(episode: Episode, cost_weights: JobCosts) -> Demonstrations:
    """Return one observation and target action per period of `episode`."""
    baseline, history = episode.baseline, episode.history
    outcomes = [
        outcome for outcome in baseline.outcomes.values() if outcome.job.state == "finished" and outcome.runtime > 0
    ]
    actions = np.zeros((len(baseline.times), len(POLICY_ACTIONS)))
    if not outcomes:
        return Demonstrations(np.array(baseline.observations), actions)
    calendar = ProblemBuilder(episode.events, outcomes, history.grid, HOUR)
    if len(outcomes) * len(calendar.regions) * calendar.slot_count > MAX_CELLS:
        raise LowtideError(
            f"An episode of {len(outcomes):,} jobs is too large for imitation of the solver. "
            "Fine-tune the shipped policy with PPO, or give a part of the history."
        )
    (carbon, with_carbon), (price, with_price) = calendar.build_signal("carbon"), calendar.build_signal("price")
    tasks = [
        _build_priced_task(calendar, outcome, with_carbon | with_price or set(calendar.regions), cost_weights)
        for outcome in outcomes
    ]
    problem = OracleProblem(
        cost_weights.carbon * carbon + cost_weights.cost * price,
        calendar.capacity,
        drop_redundant_resources(tasks, calendar.capacity),
    )
    oracle_occupancy = (
        OracleModel(problem)
        .solve_relaxation()
        .occupancy.toarray()
        .reshape(len(outcomes), len(calendar.regions), calendar.slot_count)
    )
    baseline_occupancy = np.array([_compute_occupancy(calendar, outcome) for outcome in outcomes])

    mean_capacity = calendar.capacity.max(axis=2).mean(axis=1)
    widths = (np.array([task.demands for task in tasks]) / np.where(mean_capacity > 0, mean_capacity, np.inf)).max(
        axis=1
    )
    flexible = np.array([outcome.job.is_flexible for outcome in outcomes])
    is_long = ~flexible & np.array([(outcome.job.runtime_bound or 0) > SHORT_RUNTIME_SECONDS for outcome in outcomes])
    excess_flexible, excess_long = (
        np.tensordot(widths * jobs, baseline_occupancy - oracle_occupancy, 1) / SATURATION_SHARE
        for jobs in (flexible, is_long)
    )
    midpoints, ready = np.arange(calendar.slot_count) + 0.5, np.array([task.release_time for task in tasks])
    lengths = np.array([task.duration for task in tasks])
    waits = [
        np.maximum(occupancy.sum(axis=1) @ midpoints / lengths - lengths / 2 - ready, 0)
        for occupancy in (baseline_occupancy, oracle_occupancy)
    ]
    for row, time, better in zip(actions, baseline.times, baseline.better_regions, strict=True):
        first, stop = (
            max(round(calendar.convert_to_slots(time)), 0),
            round(calendar.convert_to_slots(time + ACTION_PERIOD_SECONDS)),
        )
        if first >= min(stop, calendar.slot_count):
            continue
        is_better = np.array([region in better for region in calendar.regions])
        for component, regions in ((BELOW_MEAN_SURCHARGE, is_better), (ABOVE_MEAN_SURCHARGE, ~is_better)):
            row[POLICY_ACTIONS.index(component)] = excess_flexible[regions, first:stop].mean() if regions.any() else 0.0
        row[POLICY_ACTIONS.index(SPARE)] = excess_long[:, first:stop].mean()
        baseline_wait, oracle_wait = (
            job_waits[flexible & (ready >= first) & (ready < stop)].sum() for job_waits in waits
        )
        row[[POLICY_ACTIONS.index(WAIT_PRICE), POLICY_ACTIONS.index(MIN_SAVING)]] = (baseline_wait - oracle_wait) / (
            baseline_wait + oracle_wait + 1
        )
    return Demonstrations(np.array(baseline.observations), actions.clip(-1, 1))


def _build_priced_task(
    calendar: ProblemBuilder, outcome: RealizedJob, regions: set[str], cost_weights: JobCosts
) -> OracleTask:
    """Return the solver task for `outcome`, with its wait cost set by `cost_weights` as in the reward."""
    task = calendar.build_task(outcome, regions)
    if outcome.job.is_flexible:
        return task._replace(wait_price=cost_weights.deferred_hours)
    price = cost_weights.slowdown * HOUR / max(outcome.runtime, SLOWDOWN_MIN_RUNTIME_SECONDS) + cost_weights.unfairness
    return task._replace(
        deadline=min(task.deadline + SLACK_HOURS * (outcome.job.deadline is None), calendar.slot_count),
        wait_price=price,
    )


def _compute_occupancy(calendar: ProblemBuilder, outcome: RealizedJob) -> Floats:
    occupancy, edges = np.zeros((len(calendar.regions), calendar.slot_count)), np.arange(calendar.slot_count + 1)
    for run in outcome.runs:
        occupancy[calendar.regions.index(run.region)] += np.diff(
            edges.clip(calendar.convert_to_slots(run.start), calendar.convert_to_slots(run.end))
        )
    return occupancy
