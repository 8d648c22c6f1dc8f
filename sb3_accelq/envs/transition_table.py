"""The transition table `P` of a toy-text environment, as flat arrays."""

from typing import NamedTuple

import gymnasium as gym
import numpy as np

from sb3_accelq.envs import get_discrete_range
from sb3_accelq.envs.arrays import parse_finite_array
from sb3_accelq.envs.probabilities import MAX_ROUNDING_ERROR


class TransitionTable(NamedTuple):
    """The outcomes of all state-action pairs, in CSR layout.

    :param offsets: (S * A + 1,); entries `offsets[i]` to `offsets[i + 1]` belong to pair `i = s * A + a`
    :param probability: (n_entries,) probabilities, which sum to 1 for each pair
    :param next_state: (n_entries,) zero-based state indices
    :param reward: (n_entries,) rewards
    :param terminated: (n_entries,) booleans
    """

    offsets: np.ndarray
    probability: np.ndarray
    next_state: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray


def read_transition_table(env: gym.Env) -> TransitionTable:
    """Validate and flatten `env.unwrapped.P`.

    :param env: an environment with Discrete spaces and a toy-text table `P[state][action]`
    :return: the table, with rounded probabilities normalized
    """
    table = getattr(env.unwrapped, "P", None)
    if table is None or getattr(env.unwrapped, "fickle_passenger", False):
        raise ValueError(f"env {env.unwrapped} has no complete transition table P; use tabular.learn instead")
    states = get_discrete_range("observation", env.observation_space)
    actions = get_discrete_range("action", env.action_space)
    try:
        rows = [by_action[action] for by_action in map(table.__getitem__, states) for action in actions]
    except LookupError as error:
        raise ValueError(f"P must contain every state in {states} and action in {actions}: {error!r}") from None
    entries, lengths = parse_finite_array("P", [entry for row in rows for entry in row]), list(map(len, rows))
    if entries.shape[1:] != (4,):
        raise ValueError(f"P must contain (probability, next_state, reward, terminated), got shape {entries.shape[1:]}")
    probability, next_state, reward, terminated = entries.T.copy()
    if (is_invalid := ~np.isin(next_state, states)).any():
        raise ValueError(f"P contains next state {next_state[is_invalid][0]:g}, outside {env.observation_space}")
    if probability.min() < 0:
        raise ValueError(f"the probabilities in P must be non-negative, got {probability.min():g}")
    # Termination is explicit in the table, so a sum other than 1 is rounding error or invalid.
    pairs = np.repeat(np.arange(len(rows)), lengths)
    sums = np.bincount(pairs, probability, len(rows))
    worst = int(np.abs(sums - 1).argmax())
    if abs(sums[worst] - 1) > MAX_ROUNDING_ERROR:
        state, action = states[worst // len(actions)], actions[worst % len(actions)]
        raise ValueError(f"the probabilities in P[{state}][{action}] must sum to 1, got {sums[worst]:g}")
    successors = next_state.astype(np.int64) - states.start
    return TransitionTable(np.cumsum([0, *lengths]), probability / sums[pairs], successors, reward, terminated != 0)
