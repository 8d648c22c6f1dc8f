"""Epsilon-greedy sampling from an environment with Discrete observations and actions."""

from typing import NamedTuple

import gymnasium as gym
import numpy as np

from sb3_accelq.compilation import compiler
from sb3_accelq.envs import get_discrete_range
from sb3_accelq.envs.action_selection import select_greedy_action
from sb3_accelq.envs.stepper import EnvStepper, RngAddresses, create_stepper, reset_env, run_loop, step_env


class Batch(NamedTuple):
    """Sampled transitions.

    :param pair: (n_steps,) state-action indices `s * A + a`
    :param reward: (n_steps,) rewards
    :param next_state: (n_steps,) state indices, with -1 where the episode terminated
    """

    pair: np.ndarray
    reward: np.ndarray
    next_state: np.ndarray


class Sampler:
    """A source of transitions, whose episodes continue across batches.

    :param env: an environment with S Discrete observations and A Discrete actions
    :param epsilon: probability of a uniformly random action
    :param seed: seed of the exploration and of the environment
    """

    def __init__(self, env: gym.Env, epsilon: float, seed: int | None) -> None:
        n_states = len(get_discrete_range("observation", env.observation_space))
        self.shape = n_states, len(get_discrete_range("action", env.action_space))
        self.epsilon, self.rng = epsilon, np.random.default_rng(seed)
        self._env, self._stepper, self._done = env, create_stepper(env), True

    def seed_env(self) -> None:
        """Reset the environment with a seed from this sampler's generator."""
        self._env.reset(seed=int(self.rng.integers(2**31)))

    def sample_batch(self, q: np.ndarray, n_steps: int) -> Batch:
        """Run the epsilon-greedy policy, breaking ties at random.

        :param q: (S, A) Q-values
        :param n_steps: number of environment steps
        :return: the transitions
        """
        batch = Batch(np.empty(n_steps, np.int64), np.empty(n_steps), np.empty(n_steps, np.int64))
        uniforms, env_rng = self.rng.random((n_steps, 2)), self._env.np_random
        self._done = run_loop(_fill_batch, self._stepper, env_rng, self._done, q, self.epsilon, uniforms, batch)
        return batch


@compiler("envs")
def _fill_batch(
    stepper: EnvStepper, rng: RngAddresses, done: bool, q: np.ndarray, epsilon: float, uniforms: np.ndarray, out: Batch
) -> bool:
    n_actions = q.shape[1]
    for step in range(len(uniforms)):
        if done:
            reset_env(stepper, rng)
        state, uniform = int(stepper.observation[0]), uniforms[step, 1]
        action = int(uniform * n_actions) if uniforms[step, 0] < epsilon else select_greedy_action(q[state], uniform)
        out.reward[step], terminated, done = step_env(stepper, rng, action)
        out.pair[step] = state * n_actions + action
        out.next_state[step] = -1 if terminated else int(stepper.observation[0])
    return done
