"""Inference for a trained policy network, in numpy."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from policies.planner.learned.actions import POLICY_ACTIONS
from policies.planner.learned.observation import INPUTS, Floats

# How the last layer's output maps to actions: clipped (PPO), tanh (TD3), or argmax of Q-values (DQN).
OutputHead = Literal["clip", "tanh", "choice"]
# DQN's action set: all zeros, or one action at 0.5 or -0.5.
DISCRETE_ACTIONS = np.vstack(
    [np.zeros(len(POLICY_ACTIONS)), np.eye(len(POLICY_ACTIONS)) / 2, -np.eye(len(POLICY_ACTIONS)) / 2]
)


@dataclass(frozen=True, eq=False)
class PolicyNetwork:
    layers: tuple[tuple[Floats, Floats], ...]  # weights and biases, with tanh between layers
    head: OutputHead
    input_means: Floats  # the mean of each input in training

    def __post_init__(self) -> None:
        """Raise ValueError if the shapes are inconsistent or a weight is not finite."""
        width = len(INPUTS)
        for weights, biases in self.layers:
            if biases.ndim != 1 or weights.shape != (len(biases), width):
                raise ValueError("the shapes of its layers do not match")
            width = len(biases)
        if width != len(DISCRETE_ACTIONS if self.head == "choice" else POLICY_ACTIONS) or self.input_means.shape != (
            len(INPUTS),
        ):
            raise ValueError("it has the wrong number of inputs or outputs")
        if not all(np.isfinite(array).all() for array in self._list_arrays()):
            raise ValueError("some of its weights are not finite")

    @cached_property
    def version(self) -> str:
        return hashlib.sha256(b"".join(array.tobytes() for array in self._list_arrays())).hexdigest()[:8]

    def compute_actions(self, inputs: Floats) -> Floats:
        """Return the action values for `inputs`, which is one observation or a batch."""
        values = inputs
        for weights, biases in self.layers[:-1]:
            values = np.tanh(values @ weights.T + biases)
        values = values @ self.layers[-1][0].T + self.layers[-1][1]
        if self.head == "choice":
            return np.asarray(DISCRETE_ACTIONS[values.argmax(axis=-1)])
        return np.tanh(values) if self.head == "tanh" else np.clip(values, -1, 1)

    def compute_attributions(self, inputs: Floats) -> Floats:
        """Return, by input and action, the action's change if that element of `inputs` were set to its mean."""
        return np.abs(
            self.compute_actions(np.where(np.eye(len(inputs), dtype=bool), self.input_means, inputs))
            - self.compute_actions(inputs)
        )

    def _list_arrays(self) -> list[Floats]:
        return [self.input_means, *(array for layer in self.layers for array in layer)]
