"""Conversion of Minari's episodes to transitions."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_accelq.datasets.columns import Transitions, read_transitions
from sb3_accelq.spaces.tree import get_leaves, map_leaves


def read_episodes(episodes: Iterable[Any], observation_space: spaces.Space, action_space: spaces.Space) -> Transitions:
    """Concatenate episodes. The last step of each is truncated unless it is terminated.

    :param episodes: each with `observations` (step_count + 1, ...), and with `actions`, `rewards`, `terminations` and
        `truncations` (step_count, ...)
    :param observation_space: space of one observation
    :param action_space: space of one action
    :return: the validated transitions
    """
    if any(leaf.shape is None for leaf in (*get_leaves(observation_space).values(), action_space)):
        raise ValueError(
            "The spaces must be Box, Discrete, MultiDiscrete or MultiBinary, or for observations one Dict of them, "
            f"got {observation_space} and {action_space}"
        )
    parts = [_split_episode(episode, observation_space) for episode in episodes if len(episode.rewards)]
    if not parts:
        raise ValueError("The Minari dataset has no steps")
    columns = (map_leaves(lambda *leaves: np.concatenate(leaves), *column) for column in zip(*parts, strict=True))
    return read_transitions(observation_space, action_space, *columns)


def _split_episode(episode: Any, observation_space: spaces.Space) -> Transitions:
    truncated = np.array(episode.truncations, bool)
    truncated[-1] |= not episode.terminations[-1]
    return Transitions(
        map_leaves(lambda _, leaf: leaf[:-1], observation_space, episode.observations),
        episode.actions,
        episode.rewards,
        map_leaves(lambda _, leaf: leaf[1:], observation_space, episode.observations),
        episode.terminations,
        truncated,
    )
