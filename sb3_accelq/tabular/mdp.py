"""A finite MDP and its Bellman operator."""

import warnings

import gymnasium as gym
import numpy as np
from gymnasium.envs.toy_text import CliffWalkingEnv, FrozenLakeEnv, TaxiEnv
from numpy.typing import ArrayLike
from scipy import sparse

from sb3_accelq import checks
from sb3_accelq.compilation import kernel
from sb3_accelq.envs import get_discrete_range, list_wrappers, resolve_env
from sb3_accelq.envs.arrays import MatrixLike, parse_mdp_arrays, parse_real_array
from sb3_accelq.envs.probabilities import ShortRows
from sb3_accelq.envs.transition_table import read_transition_table

# Wrappers that do not modify transitions. They are matched by name, because importing SB3's Monitor imports torch.
_PASSIVE_WRAPPERS = {
    *("TimeLimit", "OrderEnforcing", "PassiveEnvChecker", "RecordEpisodeStatistics", "Monitor"),
    *("RecordVideo", "RenderCollection", "HumanRendering"),
}


class MDP:
    """An immutable finite MDP with S states and A actions.

    :param transitions: (S, A, S) probabilities, or a sparse (S * A, S) matrix with row `s * A + a`
    :param rewards: (S, A) expected rewards; -inf marks an illegal action
    :param actions_first: read pymdptoolbox's layout instead: one dense or sparse (S, S) matrix per action, and rewards
        of shape (S,), (S, A) or (A, S, S)
    :param legal: (S, A) boolean mask of the legal actions
    :param short_rows: the treatment of rows that sum to less than 1. With "end", the deficit is the probability of
        termination. With "rescale", every non-zero row is normalized. None is "end", unless the deficit is within
        rounding error
    """

    def __init__(
        self,
        transitions: MatrixLike,
        rewards: MatrixLike,
        *,
        actions_first: bool = False,
        legal: ArrayLike | None = None,
        short_rows: ShortRows = None,
    ) -> None:
        actions_first = checks.parse_bool("actions_first", actions_first)
        self._transitions, self._rewards = parse_mdp_arrays(transitions, rewards, actions_first, legal, short_rows)

    @property
    def transitions(self) -> sparse.csr_array:
        """(S * A, S) transition probabilities, with row `s * A + a`."""
        return self._transitions

    @property
    def rewards(self) -> np.ndarray:
        """(S, A) expected rewards, with -inf for illegal actions."""
        return self._rewards

    @property
    def legal(self) -> np.ndarray:
        """(S, A) boolean mask of the legal actions."""
        return self._rewards != -np.inf

    @property
    def n_states(self) -> int:
        """The number of states, S."""
        return self._rewards.shape[0]

    @property
    def n_actions(self) -> int:
        """The number of actions, A."""
        return self._rewards.shape[1]

    @classmethod
    def from_env(cls, env: gym.Env | str, legal: ArrayLike | None = None) -> "MDP":
        """Read the model of an environment from its toy-text transition table `P`.

        :param env: the environment or its id. A wrapper that may modify transitions raises `ValueError`
        :param legal: (S, A) boolean mask of the legal actions
        :return: the MDP, with states and actions renumbered from 0
        """
        env = resolve_env(env)
        _check_step_overrides(env)
        table, n_states = read_transition_table(env), len(get_discrete_range("observation", env.observation_space))
        indices, shape = (table.next_state, table.offsets), (len(table.offsets) - 1, n_states)
        transitions = sparse.csr_array((table.probability * ~table.terminated, *indices), shape)
        rewards = sparse.csr_array((table.probability * table.reward, *indices), shape)
        return cls(transitions, (rewards @ np.ones(n_states)).reshape(n_states, -1), legal=legal, short_rows="end")

    def compute_q_values(self, values: np.ndarray, gamma: float) -> np.ndarray:
        """Compute the one-step Bellman backup of state values.

        :param values: (S,) state values
        :param gamma: discount factor
        :return: (S, A) expectations of `reward + gamma * values[next_state]`
        """
        q = (self.transitions @ (gamma * values)).reshape(self.rewards.shape)
        q += self.rewards
        return q

    def apply_bellman_operator(self, q: np.ndarray, gamma: float) -> np.ndarray:
        """Apply the Bellman optimality operator T (eq. 5 of the momentum paper, with rewards instead of costs).

        :param q: (S, A) Q-values
        :param gamma: discount factor
        :return: (S, A) TQ
        """
        if np.shape(q) != self.rewards.shape:
            raise ValueError(f"q must have shape {self.rewards.shape}, got {np.shape(q)}")
        return self.compute_q_values(compute_state_values(np.asarray(q, np.float64)), gamma)

    def sweep_states(self, values: ArrayLike, gamma: float) -> np.ndarray:
        """Run one symmetric Gauss-Seidel sweep: back up the states in increasing and then in decreasing order.

        :param values: (S,) state values, which are not modified
        :param gamma: discount factor
        :return: (S,) updated state values
        """
        matrix, values = self.transitions, parse_real_array("values", values)
        if values.shape != (self.n_states,):
            raise ValueError(f"values must have shape {(self.n_states,)}, got {values.shape}")
        # Unsigned indices remove Numba's check for negative indices.
        indptr, indices = (array.view(f"u{array.itemsize}") for array in (matrix.indptr, matrix.indices))
        _sweep_in_place(indptr, indices, matrix.data, self.rewards, float(gamma), values)
        return values


def _check_step_overrides(env: gym.Env) -> None:
    for wrapper in (type(each) for each in list_wrappers(env)):
        is_passive = wrapper is gym.wrappers.TimeLimit or wrapper.__name__ in _PASSIVE_WRAPPERS  # rl_zoo3 replaces it
        if wrapper.step is not gym.Wrapper.step and not is_passive:
            raise ValueError(f"the table P does not include the effect of {wrapper.__name__}.step; pass env.unwrapped")
    cls = type(env.unwrapped)
    if any(issubclass(cls, base) and cls.step is not base.step for base in (FrozenLakeEnv, CliffWalkingEnv, TaxiEnv)):
        warnings.warn(f"the table P may not include the effect of the override {cls.__name__}.step", stacklevel=3)


@kernel
def compute_state_values(q: np.ndarray) -> np.ndarray:
    """Compute `q.max(axis=1)`, for which NumPy is slow when there are few actions.

    :param q: (S, A) Q-values
    :return: (S,) state values
    """
    values = q[:, 0].copy()
    for state in range(q.shape[0]):
        for action in range(1, q.shape[1]):
            values[state] = max(values[state], q[state, action])
    return values


@kernel
def _sweep_in_place(
    indptr: np.ndarray, indices: np.ndarray, data: np.ndarray, rewards: np.ndarray, gamma: float, values: np.ndarray
) -> None:
    n_states, n_actions = rewards.shape
    for step in range(2 * n_states):
        state = min(step, 2 * n_states - 1 - step)
        max_q = -np.inf
        for action in range(n_actions):
            pair = state * n_actions + action
            expectation = 0.0
            for entry in range(indptr[pair], indptr[pair + 1]):
                expectation += data[entry] * values[indices[entry]]
            max_q = max(max_q, rewards[state, action] + gamma * expectation)
        values[state] = max_q
