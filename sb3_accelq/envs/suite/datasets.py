"""Offline datasets collected by an epsilon-greedy version of a task's heuristic policy."""

from typing import Any

import gymnasium as gym
import numpy as np

from sb3_accelq.envs import get_discrete_range
from sb3_accelq.envs.suite.heuristics import HEURISTICS, Policy
from sb3_accelq.envs.suite.tasks import Task


def get_action_mask(env: gym.Env) -> np.ndarray | None:
    """Get the current action mask.

    :param env: an unwrapped env
    :return: (n_actions,) booleans, true for legal actions, or None if the env has no `action_masks` method
    """
    return np.array(env.action_masks(), bool) if hasattr(env, "action_masks") else None


def create_behavior_policy(task: Task, epsilon: float, seed: int) -> Policy:
    """Create an epsilon-greedy version of the task's heuristic that selects only legal actions.

    :param task: a task that has an entry in `HEURISTICS`
    :param epsilon: probability of a uniformly random legal action
    :param seed: seed of the exploration noise
    :return: the policy
    """
    rng, default_mask = (
        np.random.default_rng(seed),
        np.ones(len(get_discrete_range("action", task.make().action_space))),
    )

    def select_action(env: gym.Env, obs: object) -> int:
        legal_actions = np.flatnonzero(default_mask if (mask := get_action_mask(env)) is None else mask)
        action = rng.choice(legal_actions) if rng.random() < epsilon else HEURISTICS[task.name](env, obs)
        return int(action if action in legal_actions else legal_actions[0])

    return select_action


def collect_dataset(task: Task, n_steps: int, epsilon: float, seed: int) -> dict[str, Any]:
    """Collect transitions with the policy of `create_behavior_policy`.

    :param task: a task that has an entry in `HEURISTICS`
    :param n_steps: number of transitions
    :param epsilon: probability of a uniformly random legal action
    :param seed: seed of the env and of the exploration noise
    :return: keyword arguments of `model.fit`, each a list of length n_steps
    """
    env, policy, rows = task.make(), create_behavior_policy(task, epsilon, seed), []
    obs, _ = env.reset(seed=seed)
    for _ in range(n_steps):
        mask, action = get_action_mask(env.unwrapped), policy(env.unwrapped, obs)
        next_obs, reward, terminated, truncated, _ = env.step(action)
        rows.append((obs, action, reward, next_obs, terminated, truncated, mask))
        obs = env.reset()[0] if terminated or truncated else next_obs
    column_names = ["observations", "actions", "rewards", "next_observations", "terminated", "truncated"]
    column_names += ["action_masks"] * (mask is not None)
    return dict(zip(column_names, map(list, zip(*rows, strict=True)), strict=False))
