"""The rows that an evaluation uses, in blocks and embedded."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_accelq.datasets.columns import Transitions, count_rows, read_column
from sb3_accelq.dqn.offline.evaluation.embedding import Embedding
from sb3_accelq.dqn.offline.evaluation.features import find_distinct_rows
from sb3_accelq.dqn.offline.evaluation.intervals import label_blocks, sample_blocks
from sb3_accelq.dqn.offline.reading import Masks, find_consecutive_rows, select_rows
from sb3_accelq.spaces.tree import map_leaves

MAX_ROW_COUNT, MAX_HELD_OUT_COUNT = 48_000, 32_000  # they bound the time and the memory
MAX_HORIZON, MAX_BLOCK_HORIZONS, BLOCK_COUNT = 100, 5, 10
MAX_TABLE_SIZE, MIN_ROWS_PER_ENTRY = 1200, 5

BatchPolicy = Callable[[Any, np.ndarray | None], np.ndarray]


def select_blocks(
    data: Transitions, held_out: np.ndarray, masks: Masks | None, horizon: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Cut a log into blocks, and select a bounded number of rows.

    A block is an episode, or a part of a long one. It has only held-out rows or only training rows.

    :param data: the log
    :param held_out: (row_count,) bool
    :param masks: the log's action masks. A row whose next mask is unknown has no legal next action, and is skipped.
    :param horizon: number of steps within which rows are dependent
    :param rng: generator of the sample
    :return: the selected rows' indices, ascending, and whether each starts a block
    """
    is_usable = np.ones_like(held_out) if masks is None else masks[1].any(1) | data.terminated
    is_start = ~np.roll(find_consecutive_rows(data), 1)
    is_start[1:] |= np.diff(held_out) | np.diff(is_usable)
    blocks = label_blocks(is_start, np.clip(held_out.sum() // BLOCK_COUNT, horizon, MAX_BLOCK_HORIZONS * horizon))
    is_selected = sample_blocks(blocks, is_usable & held_out, MAX_HELD_OUT_COUNT, rng)
    is_selected |= sample_blocks(blocks, is_usable & ~held_out, MAX_ROW_COUNT - is_selected.sum(), rng)
    return np.flatnonzero(is_selected), np.diff(blocks[is_selected], prepend=-1) > 0


class Sample:
    """Selected rows of a log with the policy's actions. A point is an embedded observation and action, concatenated.

    :param data: the log
    :param masks: its action masks
    :param rows: (row_count,) indices of the rows to use
    :param is_start: (row_count,) whether each starts a block
    :param held_out: (row_count,) whether each is held out
    :param policy: maps observations and masks to actions
    :param observation_space: space of one observation
    :param action_space: space of one action
    :param rng: generator of the embeddings
    """

    def __init__(
        self,
        data: Transitions,
        masks: Masks | None,
        rows: np.ndarray,
        is_start: np.ndarray,
        held_out: np.ndarray,
        policy: BatchPolicy,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        rng: np.random.Generator,
    ) -> None:
        self.data = data = select_rows(data, rows)
        self.held_out, self.has_masks = held_out, masks is not None
        self.blocks, self.held_out_blocks = is_start.cumsum() - 1, is_start[held_out].cumsum() - 1
        self._policy, self.action_space = policy, action_space
        self.state_embedding = Embedding(observation_space, data.observations, rng)
        self.action_embedding = Embedding(action_space, data.actions, rng)

        self.policy_actions = self.select_actions(data.observations, masks and masks[0][rows])
        # A terminal observation has no value, and the policy may be undefined there.
        next_actions, is_continued = self.policy_actions.copy(), ~data.terminated
        if is_continued.any():
            next_observations = map_leaves(lambda leaf: leaf[is_continued], data.next_observations)
            next_actions[is_continued] = self.select_actions(next_observations, masks and masks[1][rows[is_continued]])
        states = self.state_embedding(data.observations)
        self.state_width = states.shape[1]
        self.logged_points = np.hstack([states, self.action_embedding(data.actions)])
        self.policy_points = np.hstack([states, self.action_embedding(self.policy_actions)])
        self.next_points = self.embed(data.next_observations, next_actions)
        self.is_tabular = len(find_distinct_rows(self.logged_points)) <= min(
            MAX_TABLE_SIZE, len(rows) / MIN_ROWS_PER_ENTRY
        )

    def select_actions(self, observations: Any, masks: np.ndarray | None = None) -> np.ndarray:
        """Run the policy, and validate its actions.

        :param observations: a batch
        :param masks: its action masks
        :return: (batch_size, *action_space.shape)
        """
        actions = read_column("The policy's actions", self._policy(observations, masks), self.action_space)
        count_rows({"The policy's actions": actions, "its observations": observations})
        return actions

    def embed(self, observations: Any, actions: np.ndarray) -> np.ndarray:
        """Convert observations and actions to points.

        :param observations: a batch
        :param actions: (batch_size, *action_space.shape)
        :return: (batch_size, width)
        """
        return np.hstack([self.state_embedding(observations), self.action_embedding(actions)])
