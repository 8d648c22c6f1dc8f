"""Policy evaluation on a task, which also measures each task's random and reference returns."""

import gymnasium as gym
import numpy as np

from sb3_accelq.envs import get_discrete_range
from sb3_accelq.envs.suite.heuristics import Policy
from sb3_accelq.envs.suite.tasks import Task


def evaluate_returns(task: Task, policy: Policy | None, n_episodes: int, seed: int = 0) -> np.ndarray:
    """Run a policy on a task in plain units.

    :param task: the task to run
    :param policy: the policy to evaluate, or None to sample uniformly from the legal actions
    :param n_episodes: number of episodes
    :param seed: seed of the env and of the random policy
    :return: (n_episodes,) undiscounted returns
    """
    env, rng, returns = task.make(), np.random.default_rng(seed + 1), np.zeros(n_episodes)
    get_mask = env.get_wrapper_attr("action_masks") if env.has_wrapper_attr("action_masks") else None

    def sample_action(_env: gym.Env, _obs: object) -> int:
        legal_actions = (
            np.flatnonzero(get_mask()) if get_mask else range(len(get_discrete_range("action", env.action_space)))
        )
        return int(legal_actions[int(rng.random() * len(legal_actions))])

    select_action, unwrapped_env = policy or sample_action, env.unwrapped
    for episode in range(n_episodes):
        obs, done = env.reset(seed=None if episode else seed)[0], False
        while not done:
            obs, reward, terminated, truncated, _ = env.step(select_action(unwrapped_env, obs))
            returns[episode] += reward
            done = terminated or truncated
    env.close()
    return returns
