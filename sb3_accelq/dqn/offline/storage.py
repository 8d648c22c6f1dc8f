"""The transfer of logged transitions into a replay buffer, without duplicates and without overwriting a log."""

from collections.abc import Callable
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecNormalize
from stable_baselines3.her import HerReplayBuffer

from sb3_accelq.datasets.columns import Transitions
from sb3_accelq.dqn.collection.collector import find_normalized_fields
from sb3_accelq.dqn.offline.identity import find_known_rows, hash_rows
from sb3_accelq.dqn.offline.reading import Masks, find_consecutive_rows, select_rows
from sb3_accelq.dqn.offline.split import hash_steps
from sb3_accelq.replay import ReplayAdapter
from sb3_accelq.replay.normalization import get_normalized_fields
from sb3_accelq.spaces.tree import get_leaf, get_leaves, map_leaves

_CHUNK_ROWS = 4096  # of the buffer that are read at once, which bounds the memory for images


def store_transitions(
    data: Transitions,
    masks: Masks | None,
    replay: ReplayAdapter,
    env: VecEnv | None,
    is_one_step: bool,
    logged_hashes: np.ndarray,
) -> Transitions:
    """Add the transitions that a buffer lacks, and update VecNormalize's statistics as stepping the env would have.

    Each of the buffer's envs gets one contiguous part. The first rows are repeated to fill the last part.

    :param data: the transitions, in raw units
    :param masks: their action masks
    :param replay: the buffer
    :param env: the model's env
    :param is_one_step: whether to prevent n-step returns, which would evaluate the logged controller
    :param logged_hashes: `hash_steps` of the rows of earlier logs, which must not be overwritten
    :return: the transitions that were added
    """
    buffer, n_envs = replay.buffer, replay.buffer.n_envs
    if (normalizer := replay.normalizer) is not None:
        if env is not None and (find_normalized_fields(env) or get_normalized_fields(buffer)):
            raise ValueError("fit() stores raw values, so VecNormalize must be the outermost VecEnv wrapper")
        if normalizer.norm_obs and normalizer.observation_space != buffer.observation_space:
            raise ValueError("fit() cannot normalize logged images with VecNormalize: pass it norm_obs=False")
    if isinstance(buffer, HerReplayBuffer):
        raise ValueError("fit() cannot fill a HerReplayBuffer, which needs each step's info: use the default buffer")
    is_new = ~_find_stored_rows(data, masks, buffer)
    new_data, row_count = select_rows(data, is_new), int(is_new.sum())
    if not row_count:
        return new_data
    _validate_capacity(data, row_count, buffer, logged_hashes)
    replay.reserve_capacity(row_count, masks[0].shape[1] if masks else 0)
    order = (np.arange(-(-row_count // n_envs) * n_envs) % row_count).reshape(n_envs, -1).T

    def split_by_env(column: Any) -> Any:
        return map_leaves(lambda leaf: leaf[:, None] if n_envs == 1 else leaf[order], column)

    is_consecutive = split_by_env(find_consecutive_rows(new_data) & (not is_one_step))
    is_consecutive[-1] = False
    split_masks = masks and (split_by_env(masks[0][is_new]), split_by_env(masks[1][is_new]))
    replay.add_transitions(Transitions(*map(split_by_env, new_data)), is_consecutive, split_masks)
    if normalizer is not None and normalizer.training:
        _update_normalizer(normalizer, new_data)
    return new_data


def _find_stored_rows(data: Transitions, masks: Masks | None, buffer: Any) -> np.ndarray:
    """The buffer itself is compared, because it may have been loaded, reset or overwritten since the last call."""
    if not buffer.size():
        return np.zeros(len(data.rewards), bool)
    has_next = getattr(buffer, "next_observations", None) is not None

    def hash_transitions(data: Transitions, masks: Masks | None) -> np.ndarray:
        numbers = (column.astype(np.float32) for column in (data.actions, data.rewards))
        next_observations, illegal = [data.next_observations] * has_next, (~mask for mask in masks or ())
        return hash_rows(data.observations, *numbers, data.terminated, *next_observations, *illegal)

    if not buffer.handle_timeout_termination:
        data = data._replace(terminated=data.terminated | data.truncated)
    stored_hashes = _hash_buffer_rows(buffer, np.arange(-buffer.size(), 0), hash_transitions)
    return find_known_rows(hash_transitions(data, masks), stored_hashes)


def _validate_capacity(data: Transitions, new_count: int, buffer: Any, logged_hashes: np.ndarray) -> None:
    length, capacity = -(-new_count // buffer.n_envs), buffer.buffer_size * buffer.n_envs
    if len(data.rewards) > capacity:
        raise ValueError(
            f"The data has {len(data.rewards):,} rows, but the replay buffer holds {capacity:,}: raise buffer_size"
        )
    if (excess := buffer.size() + length - buffer.buffer_size) > 0:
        hashes = _hash_buffer_rows(buffer, np.arange(excess) - buffer.size(), lambda data, _: hash_steps(data))
        if lost_count := int(find_known_rows(hashes, logged_hashes).sum()):
            raise ValueError(
                f"Adding {new_count:,} rows to a replay buffer that holds {capacity:,} would overwrite {lost_count:,} "
                "rows of an earlier log: raise buffer_size, or discard that log with model.replay_buffer.reset()"
            )


def _hash_buffer_rows(
    buffer: Any, offsets: np.ndarray, hash_function: Callable[[Transitions, Masks | None], np.ndarray]
) -> np.ndarray:
    """Hash the rows at some offsets from the write position, env by env, which restores the order of a log."""

    def read_rows(rows: np.ndarray) -> tuple[Transitions, Masks | None]:
        def read_column(name: str) -> Any:
            if (column := getattr(buffer, name, None)) is None:
                return None
            return map_leaves(lambda leaf: leaf[rows].reshape(len(rows) * buffer.n_envs, -1), column)

        dones, timeouts = (read_column(name).ravel() > 0 for name in ("dones", "timeouts"))
        columns = map(read_column, Transitions._fields[:4])
        masks = read_column("masks"), read_column("next_masks")
        return Transitions._make((*columns, dones & ~timeouts, timeouts)), None if masks[0] is None else masks

    chunks = np.array_split((buffer.pos + offsets) % buffer.buffer_size, len(offsets) // _CHUNK_ROWS + 1)
    return np.concatenate([hash_function(*read_rows(rows)) for rows in chunks]).reshape(-1, buffer.n_envs).T.ravel()


def _update_normalizer(normalizer: VecNormalize, data: Transitions) -> None:
    for key, statistics in get_leaves(normalizer.obs_rms if normalizer.norm_obs else {}).items():
        statistics.update(np.asarray(get_leaf(data.observations, key), float))
    total, returns = 0.0, []
    for reward, is_consecutive in zip(data.rewards.tolist(), find_consecutive_rows(data).tolist(), strict=True):
        returns.append(total := total * normalizer.gamma + reward)
        total *= is_consecutive
    normalizer.ret_rms.update(np.array(returns))
