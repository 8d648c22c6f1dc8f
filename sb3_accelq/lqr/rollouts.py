"""Collection of transitions from an environment that is a linear plant."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from sb3_accelq import checks
from sb3_accelq.datasets.columns import read_numbers
from sb3_accelq.envs import preserve_random_state, resolve_env
from sb3_accelq.lqr.regression import count_coefficients
from sb3_accelq.lqr.solver import Solution, fit

_EPISODE_LENGTH = 100
_MAX_STATE_GROWTH = 100  # per episode; beyond it, the effect of the actions is negligible relative to the state


class Transitions(NamedTuple):
    """T transitions of a plant with n state variables and m action variables.

    :param states: (T, n) states
    :param actions: (T, m) actions
    :param costs: (T,) negated rewards
    :param next_states: (T, n) next states
    """

    states: np.ndarray
    actions: np.ndarray
    costs: np.ndarray
    next_states: np.ndarray


def collect(
    env: gym.Env | str, total_timesteps: int | None = None, exploration_std: float = 1.0, seed: int | None = None
) -> Transitions:
    """Run episodes of at most 100 steps with Gaussian actions.

    :param env: an environment with Box actions, or its id. Dict observations are flattened in their space's order
    :param total_timesteps: number of steps; None is 20 per coefficient of the cost, and at least 2,000
    :param exploration_std: standard deviation of the actions, before clipping to the action space
    :param seed: seed of the actions and of the environment
    :return: the transitions
    """
    env = resolve_env(env)
    space = env.action_space
    if not isinstance(space, gym.spaces.Box):
        raise ValueError(f"the action space must be a Box, got {space}")
    std = checks.parse_float("exploration_std", exploration_std, 0, open_high=True)
    default_steps = max(2000, 20 * count_coefficients(sum(map(gym.spaces.flatdim, (env.observation_space, space)))))
    n_steps = default_steps if total_timesteps is None else checks.parse_int("total_timesteps", total_timesteps, 1)
    rng = np.random.default_rng(seed)
    # The mean is the point closest to 0 that keeps most samples within the bounds.
    margin = np.minimum(std, space.high / 2 - space.low / 2)
    actions = rng.normal(np.clip(0, space.low + margin, space.high - margin), std, (n_steps, *space.shape))
    with preserve_random_state(env):
        env.reset(seed=int(rng.integers(2**31)))
        rows = list(_generate_transitions(env, actions.clip(space.low, space.high).astype(space.dtype), std))
    return Transitions(*map(read_numbers, Transitions._fields, zip(*rows, strict=True), (None, None, (), None)))


def _generate_transitions(env: gym.Env, actions: np.ndarray, std: float) -> Iterator[tuple[np.ndarray, ...]]:
    def flatten_observation(observation: object) -> np.ndarray:
        return np.array(gym.spaces.flatten(env.observation_space, observation), dtype=np.float64)

    remaining_steps = 0
    for action in actions:
        if remaining_steps == 0:
            state, remaining_steps, scale = flatten_observation(env.reset()[0]), _EPISODE_LENGTH, 0.0
        observation, reward, terminated, truncated, _ = env.step(action.copy())
        next_state = flatten_observation(observation)
        yield state, action.ravel(), -np.asarray(reward, np.float64), next_state
        scale = scale or max(std, np.abs(state).max(), np.abs(next_state).max())
        done = terminated or truncated or np.abs(next_state).max() > _MAX_STATE_GROWTH * scale
        state, remaining_steps = next_state, 0 if done else remaining_steps - 1


def learn(
    env: gym.Env | str,
    method: str = "policy_iteration",
    *,
    total_timesteps: int | None = None,
    exploration_std: float = 1.0,
    seed: int | None = None,
    **fit_kwargs: Any,
) -> Solution:
    """Collect transitions with `collect`, and compute the controller with `fit`.

    :param env: an environment with Box actions, or its id
    :param method: the solver; see `fit`
    :param total_timesteps: number of steps; see `collect` for the default
    :param exploration_std: standard deviation of the actions
    :param seed: seed of the actions and of the environment
    :param fit_kwargs: further arguments of `fit`
    :return: the controller and its diagnostics
    """
    return fit(*collect(env, total_timesteps, exploration_std, seed), method=method, **fit_kwargs)
