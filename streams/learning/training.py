"""Training with Stable-Baselines3, and weight conversion between its models and the serving network."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
import torch
from stable_baselines3 import DQN, PPO, TD3
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.noise import NormalActionNoise
from torch import nn

from policies.errors import LowtideError
from policies.planner.learned.actions import POLICY_ACTIONS
from policies.planner.learned.network import DISCRETE_ACTIONS, OutputHead, PolicyNetwork
from streams.learning.environment import FleetEnv
from streams.learning.episodes import Episode
from streams.learning.imitation import Demonstrations
from streams.learning.reward import RewardWeights

Algorithm = Literal["ppo", "dqn", "td3"]
HEADS: dict[Algorithm, OutputHead] = {"ppo": "clip", "dqn": "choice", "td3": "tanh"}
HIDDEN_WIDTH = 32
EXPLORATION_STD = 0.5  # standard deviation of the action noise
GAMMA = 0.9  # an effective horizon of about 20 hours
ROLLOUT_STEPS = 256
IMITATION_STEPS, IMITATION_DECAY = 300, 2e-3


class PolicyTrainer:
    def __init__(
        self, episodes: Sequence[Episode], reward_weights: RewardWeights, algorithm: Algorithm, seed: int
    ) -> None:
        """Initialize the output layer to zero, so that the initial policy equals the heuristic policy."""
        self._env, self._head = FleetEnv(episodes, reward_weights, discrete=algorithm == "dqn"), HEADS[algorithm]
        self._mean_observation = np.mean(
            [observations for episode in episodes for observations in episode.baseline.observations], axis=0
        )
        self._model, actor = _build_model(algorithm, self._env, seed)
        self._model.set_logger(Logger(None, []))  # the default logger creates a directory
        self._layers = [layer for layer in actor.modules() if isinstance(layer, nn.Linear)]
        for weights in self._layers[-1].parameters():
            nn.init.zeros_(weights)
        self._copy_to_target()

    @property
    def steps(self) -> int:
        return self._model.num_timesteps

    def export_network(self) -> PolicyNetwork:
        def to_array(tensor: torch.Tensor) -> Any:
            return tensor.detach().numpy().astype(np.float64)

        layers = tuple((to_array(layer.weight), to_array(layer.bias)) for layer in self._layers)
        return PolicyNetwork(layers, self._head, self._mean_observation.astype(np.float32).astype(np.float64))

    def load_weights(self, network: PolicyNetwork) -> None:
        if network.head != self._head or [len(biases) for _, biases in network.layers[:-1]] != [HIDDEN_WIDTH]:
            raise LowtideError("The policy to start from was made by another algorithm. Add --from-nothing.")
        for layer, (weights, biases) in zip(self._layers, network.layers, strict=True):
            layer.load_state_dict({"weight": torch.tensor(weights), "bias": torch.tensor(biases)})
        self._copy_to_target()

    def clone_behavior(self, demonstrations: Sequence[Demonstrations]) -> None:
        observations, targets = (
            torch.tensor(np.vstack(part), dtype=torch.float32) for part in zip(*demonstrations, strict=True)
        )
        if self._head == "choice":  # target Q-values decrease with the distance to the demonstrated action
            distances = torch.cdist(targets, torch.tensor(DISCRETE_ACTIONS, dtype=torch.float32)) ** 2
            targets = distances[:, :1] - distances
        actor = nn.Sequential(self._layers[0], nn.Tanh(), self._layers[1])
        optimizer = torch.optim.Adam(actor.parameters(), lr=0.01)
        for _ in range(IMITATION_STEPS):
            optimizer.zero_grad()
            error = (actor(observations) - targets).square().sum(dim=1).mean()
            torch.autograd.backward(error + IMITATION_DECAY * self._layers[1].weight.abs().sum())
            optimizer.step()
        self._copy_to_target()

    def train_policy(self, steps: int, progress: Callable[[int], object] = lambda done: None) -> None:
        """Train for `steps` environment steps, which PPO rounds up to whole rollouts."""
        initial_steps = self.steps

        def report_progress(*_: object) -> bool:
            progress(min(self.steps - initial_steps, steps))
            return True

        self._model.learn(steps, report_progress, reset_num_timesteps=False)

    def _copy_to_target(self) -> None:
        if isinstance(model := self._model, DQN):
            model.q_net_target.load_state_dict(model.q_net.state_dict())
        elif isinstance(model, TD3):
            model.actor_target.load_state_dict(model.actor.state_dict())


def _build_model(algorithm: Algorithm, env: FleetEnv, seed: int) -> tuple[PPO | DQN | TD3, nn.Module]:
    """Return the Stable-Baselines3 model for `algorithm`, and its actor module."""
    policy_kwargs: dict[str, Any] = {"net_arch": [HIDDEN_WIDTH], "activation_fn": nn.Tanh}
    model_kwargs: dict[str, Any] = {
        "gamma": GAMMA,
        "seed": seed,
        "device": "cpu",
        "learning_rate": 1e-3,
        "batch_size": 128,
    }
    if algorithm == "ppo":
        policy_kwargs["log_std_init"] = float(np.log(EXPLORATION_STD))
        ppo = PPO(
            "MlpPolicy",
            env,
            n_steps=ROLLOUT_STEPS,
            n_epochs=4,
            gae_lambda=0.8,
            policy_kwargs=policy_kwargs,
            **model_kwargs,
        )
        return ppo, nn.Sequential(ppo.policy.mlp_extractor.policy_net, ppo.policy.action_net)
    model_kwargs |= {
        "buffer_size": 100_000,
        "learning_starts": ROLLOUT_STEPS,
        "train_freq": 4,
        "policy_kwargs": policy_kwargs,
    }
    if algorithm == "dqn":
        dqn = DQN("MlpPolicy", env, target_update_interval=ROLLOUT_STEPS, exploration_fraction=0.5, **model_kwargs)
        return dqn, dqn.q_net
    noise = NormalActionNoise(np.zeros(len(POLICY_ACTIONS)), np.full(len(POLICY_ACTIONS), EXPLORATION_STD))
    td3 = TD3("MlpPolicy", env, action_noise=noise, **model_kwargs)
    return td3, td3.actor
