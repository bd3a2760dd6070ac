"""A Gymnasium environment over the production scheduler. A step is one period, and an action sets policy parameters."""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from policies.planner.learned.actions import POLICY_ACTIONS
from policies.planner.learned.network import DISCRETE_ACTIONS
from policies.planner.learned.observation import INPUTS, Floats
from streams.learning.episodes import Episode, EpisodeRollout, WorkloadHistory
from streams.learning.reward import RewardWeights, compute_cost_weights, get_effective_costs

Observation = NDArray[np.float32]
REWARD_SCALE = 10.0  # scales a typical step's reward to about 1


def compute_history_weights(
    episodes: Sequence[Episode], reward_weights: RewardWeights
) -> dict[WorkloadHistory, Floats]:
    """Return the cost weights of each history in `episodes`, so that episode rewards sum to the history's total."""
    return {
        history: compute_cost_weights(
            [costs for episode in episodes if episode.history is history for costs in episode.baseline.costs.values()],
            history.settings.objective,
            reward_weights,
        )
        for history in dict.fromkeys(episode.history for episode in episodes)
    }


class FleetEnv(gymnasium.Env[Observation, Any]):
    """The zero action has a reward of exactly 0.

    With `discrete`, an action is an index into the discrete action table.
    """

    def __init__(self, episodes: Sequence[Episode], prices: RewardWeights, discrete: bool = False) -> None:
        self.episodes, self.cost_weights, self._discrete = episodes, compute_history_weights(episodes, prices), discrete
        self.observation_space = spaces.Box(-1, 1, (len(INPUTS),))
        self.action_space = (
            spaces.Discrete(len(DISCRETE_ACTIONS)) if discrete else spaces.Box(-1, 1, (len(POLICY_ACTIONS),))
        )
        self._episode_order: list[int] = []

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        if seed is not None or not self._episode_order:
            self._episode_order = self.np_random.permutation(len(self.episodes)).tolist()
        self._episode = self.episodes[self._episode_order.pop()]
        self._rollout = EpisodeRollout(self._episode)
        return self._get_observation(), {}

    def step(self, action: Any) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        rollout, episode, baseline_costs = self._rollout, self._episode, self._episode.baseline.costs
        rollout.planner.apply_actions(self.decode_action(action))
        ended = rollout.advance_period()
        # States after the last arrival are unrepresentative, so the remaining jobs are drained within this step.
        if terminated := rollout.now >= episode.time_split.end:
            while not rollout.is_done(baseline_costs):
                ended += rollout.advance_period()
            ended += [name for name in baseline_costs if name not in rollout.costs]
        gains = [
            np.subtract(baseline_costs[job_id], get_effective_costs(rollout.costs, baseline_costs, job_id))
            for job_id in ended
            if job_id in baseline_costs
        ]
        points = (
            float(np.sum(gains, axis=0) @ self.cost_weights[episode.history]) / len(baseline_costs) if gains else 0.0
        )
        # asinh compresses the reward, because a single outlier job can outweigh a week of others.
        return self._get_observation(), float(np.arcsinh(REWARD_SCALE * points)), terminated, False, {"points": points}

    def decode_action(self, action: Any) -> Floats:
        return np.asarray(DISCRETE_ACTIONS[action] if self._discrete else np.clip(action, -1, 1))

    def _get_observation(self) -> Observation:
        return self._rollout.planner.build_observation(self._rollout.now).astype(np.float32)
