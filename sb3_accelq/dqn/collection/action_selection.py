"""Epsilon-greedy selection among the legal actions, independently for each observation and action dimension."""

import numpy as np

from sb3_accelq.dqn.learners.base import Learner
from sb3_accelq.spaces.actions import SplineEncoder
from sb3_accelq.spaces.tree import Observation

NOISE_FRACTION = 0.1  # standard deviation of the noise on a continuous action, as a fraction of its range


def select_actions(
    learner: Learner,
    rng: np.random.Generator,
    observations: Observation,
    batch_size: int,
    epsilon: float,
    masks: np.ndarray | None,
    parameters: np.ndarray | None = None,
) -> np.ndarray:
    """Select epsilon-greedy actions. Unless epsilon is 0, a continuous action gets Gaussian noise too.

    :param learner: computes the Q-values
    :param rng: random generator
    :param observations: a batch
    :param batch_size: its length
    :param epsilon: probability of a random action
    :param masks: (batch_size, n_values) True for each legal action
    :param parameters: see `Learner.select_greedy_actions`
    :return: (batch_size, *action_space.shape)
    """
    encoder, has_noise = learner.action_encoder, 0 < epsilon < 1
    if epsilon > 0 and batch_size == encoder.n_dimensions == 1:
        epsilon = float(rng.random() < epsilon)  # a scalar sample is several times cheaper than an array of one
    if epsilon >= 1:
        return sample_actions(learner, rng, batch_size, masks)
    if masks is None and not learner.is_greedy:
        actions = learner.policy.predict(observations)[0]
    else:
        actions = learner.select_greedy_actions(observations, masks, parameters)
    if has_noise and isinstance(encoder, SplineEncoder):
        actions = encoder.add_noise(actions, rng.normal(0, NOISE_FRACTION, (batch_size, encoder.n_branches)))
    if epsilon <= 0:
        return actions
    is_random = rng.random((batch_size, *encoder.shape)) < epsilon
    return np.where(is_random, sample_actions(learner, rng, batch_size, masks), actions)


def sample_actions(learner: Learner, rng: np.random.Generator, batch_size: int, masks: np.ndarray | None) -> np.ndarray:
    """Sample legal actions uniformly. A continuous action is the maximum of a random spline, which favours the bounds.

    :param learner: determines the action space
    :param rng: random generator
    :param batch_size: number of actions
    :param masks: (batch_size, n_values) True for each legal action
    :return: (batch_size, *action_space.shape)
    """
    return learner.head.select_greedy(rng.random((batch_size, learner.action_encoder.n_values)), masks)
