"""Evaluates a policy against the heuristic policy on holdout episodes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from policies.contract.values import DAY
from policies.planner.learned.network import PolicyNetwork
from streams.learning.episodes import Episode
from streams.learning.reward import JobCosts, RewardWeights, compute_cost_weights, get_effective_costs

MAX_WAIT_GROWTH = 0.1
SIGNIFICANCE_Z_SCORE = 1.645  # one-sided test at the 5% level


class PolicyScore(NamedTuple):
    points: float  # reward relative to the heuristic policy
    standard_error: float  # treats arrival days as independent samples
    totals: JobCosts
    slowdown: float  # mean over inflexible jobs
    max_wait_hours: float  # over inflexible jobs


def evaluate_policy(
    network: PolicyNetwork | None, episodes: Sequence[Episode], reward_weights: RewardWeights
) -> PolicyScore:
    """Return the score of `network` on `episodes` of one history, or the heuristic policy's if `network` is None."""
    policy_costs, baseline_costs, days = list[JobCosts](), list[JobCosts](), list[float]()
    for episode in episodes:
        baseline = episode.baseline
        rollout_costs = episode.run_policy(network) if network else baseline.costs
        policy_costs += [get_effective_costs(rollout_costs, baseline.costs, name) for name in baseline.costs]
        baseline_costs += baseline.costs.values()
        days += [baseline.outcomes[episode.history.pool, name].job.submit_time // DAY for name in baseline.costs]
    gains = (
        np.subtract(baseline_costs, policy_costs)
        @ compute_cost_weights(baseline_costs, episodes[0].history.settings.objective, reward_weights)
        / len(policy_costs)
    )
    daily_gains = np.bincount(np.unique(days, return_inverse=True)[1], gains)
    error = (
        float(daily_gains.std(ddof=1) * np.sqrt(len(daily_gains)))
        if len(daily_gains) > 1
        else abs(float(daily_gains[0]))
    )
    max_wait_hours = max(costs.unfairness for costs in policy_costs) ** 0.5
    totals = JobCosts(*np.sum(policy_costs, axis=0).tolist())
    slowdown = (
        totals.slowdown / inflexible_count
        if (inflexible_count := sum(costs.slowdown > 0 for costs in policy_costs))
        else 1.0
    )
    return PolicyScore(float(gains.sum()), error, totals, slowdown, max_wait_hours)


def list_rejection_reasons(learned: PolicyScore, baseline: PolicyScore) -> list[str]:
    """Return the reasons why `learned` must not replace `baseline`; the list is empty if it may."""
    checks = {
        "it scores no better": learned.points <= 0,
        "its gain may be chance": 0 < learned.points < SIGNIFICANCE_Z_SCORE * learned.standard_error,
        "more jobs are late": learned.totals.late > baseline.totals.late,
        "fewer jobs finish": learned.totals.unfinished > 0,
        f"the longest wait grows by over {MAX_WAIT_GROWTH:.0%}": (
            learned.max_wait_hours > (1 + MAX_WAIT_GROWTH) * baseline.max_wait_hours
        ),
    }
    return [reason for reason, applies in checks.items() if applies]
