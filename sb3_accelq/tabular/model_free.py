"""Tabular Q-learning from sampled episodes."""

import math
from collections.abc import Callable

import gymnasium as gym
import numpy as np

from sb3_accelq import checks
from sb3_accelq.envs import preserve_random_state, resolve_env
from sb3_accelq.fixed_point import MOMENTUM_METHODS, check_method, create_momentum, create_momentum_step
from sb3_accelq.tabular.empirical_model import EmpiricalModel
from sb3_accelq.tabular.sampler import Sampler
from sb3_accelq.tabular.solver import Solution, solve
from sb3_accelq.tabular.updates import AcceleratedQ, AndersonQ, DoubleQ, SpeedyQ, Update

METHODS = (*MOMENTUM_METHODS, "anderson", "double", "speedy")


def learn(
    env: gym.Env | str,
    gamma: float = 0.99,
    method: str = "nesterov",
    tau: float = 0.9,
    beta1: float = 0.2,
    beta2: float = 0.2,
    *,
    total_timesteps: int = 500_000,
    batch_size: int = 1000,
    epsilon: float = 0.5,
    reuse: bool = True,
    safeguard: bool = True,
    seed: int | None = None,
    callback: Callable[[np.ndarray], object] | None = None,
) -> Solution:
    """Learn Q-values by alternating `batch_size` epsilon-greedy steps with one update of the whole table.

    :param env: an environment with S Discrete observations and A Discrete actions, or its id
    :param gamma: discount factor, in [0, 1)
    :param method: "nesterov", "heavy_ball", "plain", "anderson", "double" or "speedy"
    :param tau: step size, in (0, 1]; not used by "anderson" and "speedy"
    :param beta1: Nesterov coefficient, used by "nesterov"
    :param beta2: heavy-ball coefficient, used by "heavy_ball" and "nesterov"
    :param total_timesteps: number of environment steps
    :param batch_size: number of environment steps per update
    :param epsilon: probability of a uniformly random action
    :param reuse: if True, TQ averages over all samples so far, and every method except "double" and "speedy" finally
        solves that empirical model. If False, each batch is used once, as in the paper, and the error plateaus unless
        `tau` is small
    :param safeguard: whether to apply momentum only while the residual is within the bound of plain steps
    :param seed: seed of the exploration and of the environment
    :param callback: called with the (S, A) Q-values after each update
    :return: the solution. Samples give no error bound, so `converged` is False and `error_bound` is infinite
    """
    check_method(method, METHODS)
    gamma = checks.parse_float("gamma", gamma, 0, 1, open_high=True)
    momentum, reuse = create_momentum(method, tau, beta1, beta2), checks.parse_bool("reuse", reuse)
    total_timesteps = checks.parse_int("total_timesteps", total_timesteps, 1)
    batch_size, env = checks.parse_int("batch_size", batch_size, 1), resolve_env(env)
    sampler = Sampler(env, checks.parse_float("epsilon", epsilon, 0, 1), seed)
    model = EmpiricalModel(sampler.shape, gamma, reuse)

    update: Update
    if method == "double":
        update = DoubleQ([model, EmpiricalModel(sampler.shape, gamma, reuse)], momentum.tau, sampler.rng)
    elif method == "speedy":
        update = SpeedyQ(model)
    elif method == "anderson":
        if not reuse:
            raise ValueError("method='anderson' requires reuse=True, got reuse=False")
        update = AndersonQ(model)
    else:
        update = AcceleratedQ(model, create_momentum_step(momentum, gamma, checks.parse_bool("safeguard", safeguard)))

    q, batch_starts = np.zeros(sampler.shape), range(0, total_timesteps, batch_size)
    with preserve_random_state(env):
        sampler.seed_env()
        for start in batch_starts:
            q = update(q, sampler.sample_batch(q, min(batch_size, total_timesteps - start)))
            if callback is not None:
                callback(q)
    if reuse and method not in ("double", "speedy"):
        q = solve(model.to_mdp(), gamma).q
    return Solution(q, len(batch_starts), None, converged=False, error_bound=math.inf)
