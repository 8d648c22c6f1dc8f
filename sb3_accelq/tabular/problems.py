"""MDP generators for tests and benchmarks."""

import numpy as np
from scipy import sparse

from sb3_accelq.tabular.mdp import MDP


def _create_sparse_mdp(successors: np.ndarray, probabilities: np.ndarray, rewards: np.ndarray) -> MDP:
    offsets = np.arange(0, successors.size + 1, successors.shape[-1], dtype=np.int32)
    entries = probabilities.ravel(), successors.ravel().astype(np.int32), offsets
    return MDP(sparse.csr_array(entries, shape=(rewards.size, len(rewards))), rewards)


def create_random_mdp(n_states: int, n_actions: int = 4, branching: int = 3, seed: int = 0) -> MDP:
    """Create an MDP with uniformly sampled successors, and rewards from U(0, 1).

    :param n_states: number of states
    :param n_actions: number of actions
    :param branching: number of successors of each state-action pair
    :param seed: random seed
    :return: the MDP
    """
    rng = np.random.default_rng(seed)
    successors = rng.integers(n_states, size=(n_states, n_actions, branching))
    probabilities = rng.dirichlet(np.ones(branching), size=(n_states, n_actions))
    return _create_sparse_mdp(successors, probabilities, rng.random((n_states, n_actions)))


def create_grid_mdp(side: int) -> MDP:
    """Create a square gridworld with reward 1 in the last cell. A move slips sideways with probability 0.2.

    :param side: number of cells along each side
    :return: the MDP, with `side**2` states and 4 actions
    """
    row, column = np.divmod(np.arange(side * side), side)
    moves = [(0, -1), (1, 0), (0, 1), (-1, 0)]
    targets = np.stack([(row + y).clip(0, side - 1) * side + (column + x).clip(0, side - 1) for y, x in moves], axis=1)
    successors = np.stack([np.roll(targets, shift, axis=1) for shift in (1, 0, -1)], axis=2)
    rewards = np.zeros((side * side, 4))
    rewards[-1] = 1
    return _create_sparse_mdp(successors, np.broadcast_to([0.1, 0.8, 0.1], successors.shape), rewards)


def create_cycle_mdp(length: int = 4) -> MDP:
    """Create a deterministic cycle with one action, and reward 1 in state 0.

    :param length: number of states
    :return: the MDP
    """
    return MDP(np.roll(np.eye(length), 1, axis=1), np.eye(length, 1))
