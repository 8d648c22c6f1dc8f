"""An environment defined by the arrays of a finite MDP."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from sb3_accelq.envs.arrays import MatrixLike, parse_finite_array, parse_mdp_arrays
from sb3_accelq.envs.probabilities import MAX_ROUNDING_ERROR, ShortRows

Outcome = tuple[float, int, float, bool]  # probability, next state, reward, terminated


def _create_corridor(length: int = 6) -> tuple[np.ndarray, np.ndarray]:
    transitions, rewards = np.zeros((length, 2, length)), np.zeros((length, 2))
    transitions[:-1, 1] = 0.2 * np.eye(length - 1, length) + 0.8 * np.eye(length - 1, length, 1)
    rewards[:, 0], rewards[-1, 1] = 0.1, 1.0
    return transitions, rewards


class FiniteMDPEnv(gym.Env):
    """A finite MDP with S states and A actions, all of them legal.

    The default is a corridor of six states. Action 0 terminates with reward 0.1. Action 1 advances with probability
    0.8, and terminates with reward 1 in the last state.

    :param transitions: (S, A, S) probabilities, or a sparse (S * A, S) matrix. A row's deficit from 1 is the
        probability of termination
    :param rewards: (S, A) rewards
    :param initial: (S,) distribution of the initial state; None starts in state 0
    :param short_rows: "end", "rescale" or None; see `tabular.MDP`
    """

    def __init__(
        self,
        transitions: MatrixLike | None = None,
        rewards: ArrayLike | None = None,
        initial: ArrayLike | None = None,
        short_rows: ShortRows = None,
    ) -> None:
        if transitions is None and rewards is None:
            transitions, rewards = _create_corridor()
        elif transitions is None or rewards is None:
            raise ValueError("transitions and rewards must be passed together, but one of them is None")
        rewards = parse_finite_array("rewards", rewards)
        self.transitions, self.rewards = parse_mdp_arrays(transitions, rewards, short_rows=short_rows)
        n_states, n_actions = self.rewards.shape
        initial = parse_finite_array("initial", np.eye(1, n_states) if initial is None else initial, (n_states,))
        if initial.min() < 0 or abs(initial.sum() - 1) > MAX_ROUNDING_ERROR:
            raise ValueError(f"initial must be non-negative and sum to 1, got {initial}")
        self.initial_state_distrib = initial / initial.sum()
        self._initial_cumulative = np.cumsum(self.initial_state_distrib)
        self.observation_space, self.action_space = gym.spaces.Discrete(n_states), gym.spaces.Discrete(n_actions)
        self.state = 0

    @property
    def P(self) -> Sequence[list[list[Outcome]]]:
        """The transition table `P[state][action]`, in the layout of Gymnasium's toy-text environments."""
        return _TableView(self)

    def get_outcomes(self, state: int, action: int) -> list[Outcome]:
        """List the possible outcomes of an action.

        :param state: the state's index
        :param action: the action's index
        :return: tuples of (probability, next state, reward, terminated)
        """
        pair, reward = state * self.rewards.shape[1] + action, float(self.rewards[state, action])
        row = slice(*self.transitions.indptr[pair : pair + 2])
        probabilities, successors = self.transitions.data[row].tolist(), self.transitions.indices[row].tolist()
        outcomes = [(p, successor, reward, False) for p, successor in zip(probabilities, successors, strict=True)]
        deficit = 1 - sum(probabilities)
        return [*outcomes, (deficit, state, reward, True)] if deficit > 1e-12 else outcomes

    def _sample_index(self, cumulative: np.ndarray) -> int:
        return int(cumulative.searchsorted(self.np_random.random() * cumulative[-1], side="right"))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[int, dict[str, Any]]:
        """Sample an initial state.

        :param seed: seed of the environment's random generator
        :param options: unused
        :return: the state and an empty info
        """
        super().reset(seed=seed)
        self.state = self._sample_index(self._initial_cumulative)
        return self.state, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        """Sample one transition.

        :param action: the action's index
        :return: the next state, the reward, terminated, truncated (always False) and an empty info
        """
        if not self.action_space.contains(action):
            raise ValueError(f"action must be in {self.action_space}, got {action!r}")
        outcomes = self.get_outcomes(self.state, int(action))
        _, self.state, reward, terminated = outcomes[self._sample_index(np.cumsum([entry[0] for entry in outcomes]))]
        return self.state, reward, terminated, False, {}


class _TableView(Sequence):
    """A view of the environment's current arrays as `P[state][action]`."""

    def __init__(self, env: FiniteMDPEnv) -> None:
        self.env = env

    def __len__(self) -> int:
        return len(self.env.rewards)

    def __getitem__(self, state: int) -> list[list[Outcome]]:  # type: ignore[override]
        return [self.env.get_outcomes(range(len(self))[state], action) for action in range(self.env.rewards.shape[1])]
