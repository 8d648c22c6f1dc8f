"""A model's greedy actions and values on logged rows, which are in raw units."""

from collections.abc import Iterator
from operator import itemgetter
from typing import Any

import numpy as np
import torch as th

from sb3_accelq.datasets.columns import Transitions
from sb3_accelq.dqn.array_ops import gather_mean
from sb3_accelq.dqn.collection.action_selection import select_actions
from sb3_accelq.dqn.offline.reading import Masks
from sb3_accelq.spaces.actions import SEGMENT_COUNT
from sb3_accelq.spaces.tree import Observation, get_leaves, map_leaves

BATCH_SIZE = 256


def select_greedy_actions(model: Any, observations: Observation, masks: np.ndarray | None) -> np.ndarray:
    """Run a model's deterministic policy.

    :param model: a `FastDQN`
    :param observations: (row_count, *observation_space.shape) before VecNormalize
    :param masks: (row_count, n_values) True for each legal action, or None
    :return: (row_count, *action_space.shape)
    """
    learner, rng, parts = model.learner, np.random.default_rng(0), []
    learner.set_training(False)
    for rows, batch in _iterate_batches(model, observations):
        parts.append(select_actions(learner, rng, batch, len(rows), 0.0, None if masks is None else masks[rows]))
    return np.concatenate(parts)


def measure_action_distance(model: Any, data: Transitions, masks: Masks | None) -> float:
    """Compare a model's greedy actions to the logged ones.

    :param model: a `FastDQN`
    :param data: the transitions
    :param masks: their action masks
    :return: the fraction of the levels that differ, or the mean distance as a fraction of a continuous action's range
    """
    encoder, actions = model.learner.action_encoder, select_greedy_actions(model, data.observations, masks and masks[0])
    differences = abs(encoder.encode_actions(actions) - encoder.encode_actions(data.actions))
    return float(differences.mean() / SEGMENT_COUNT if encoder.is_continuous else (differences > 0).mean())


def measure_bellman_residual(model: Any, data: Transitions, masks: Masks | None) -> float:
    """Compare a model's Q-values to their one-step targets.

    :param model: a `FastDQN`
    :param data: the transitions
    :param masks: their action masks
    :return: the mean absolute TD error
    """
    next_actions = select_greedy_actions(model, data.next_observations, masks and masks[1] | data.terminated[:, None])
    rewards, discounts = convert_rewards(model, data)
    targets = rewards + discounts * _compute_action_values(model, data.next_observations, next_actions)
    return float(abs(_compute_action_values(model, data.observations, data.actions) - targets).mean())


def convert_observations(model: Any, observations: Observation) -> Observation:
    """Apply a model's VecNormalize, if it has one.

    :param model: a `FastDQN`
    :param observations: (row_count, *observation_space.shape)
    :return: the same shape
    """
    normalizer = model.get_vec_normalize_env()
    return observations if normalizer is None else normalizer.normalize_obs(observations)


def convert_rewards(model: Any, data: Transitions) -> tuple[np.ndarray, np.ndarray]:
    """Compute the rewards and the discounts of a log as a model's batches have them.

    :param model: a `FastDQN`
    :param data: the transitions
    :return: two (row_count,) float64 arrays
    """
    normalizer = model.get_vec_normalize_env()
    rewards = data.rewards if normalizer is None else normalizer.normalize_reward(data.rewards)
    return rewards.astype(np.float32).astype(float), float(np.float32(model.gamma)) * ~data.terminated


def _compute_action_values(model: Any, observations: Observation, actions: np.ndarray) -> np.ndarray:
    learner = model.learner
    outputs = (learner.compute_outputs(batch) for _, batch in _iterate_batches(model, observations))
    values = np.concatenate([learner.to_numpy(learner.head.decode(each)).copy() for each in outputs])
    taken = gather_mean(th.from_numpy(values), th.tensor(learner.action_encoder.encode_actions(actions)))
    return learner.get_value_transform().decode_values(taken.numpy())


def _iterate_batches(model: Any, observations: Observation) -> Iterator[tuple[np.ndarray, Observation]]:
    row_count = len(next(iter(get_leaves(observations).values())))
    for rows in np.split(np.arange(row_count), range(BATCH_SIZE, row_count, BATCH_SIZE)):
        yield rows, convert_observations(model, map_leaves(itemgetter(rows), observations))
