"""The default replay buffer."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from operator import itemgetter
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import BaseBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from sb3_accelq import memory
from sb3_accelq.datasets.columns import Transitions
from sb3_accelq.errors import ReplayTooLargeError
from sb3_accelq.replay import serialization
from sb3_accelq.replay.batch import Batch
from sb3_accelq.replay.normalization import get_normalized_fields, get_sampling_normalizer, set_normalized_fields
from sb3_accelq.replay.priorities import SumTree
from sb3_accelq.replay.returns import compute_n_step_returns
from sb3_accelq.replay.rows import mark_discontinuities, write_outcomes
from sb3_accelq.replay.sequences import expand_sequences
from sb3_accelq.replay.storage import NEXT_OBS, OBS, FrameStore, Store, create_store, take_rows
from sb3_accelq.spaces.tree import Key, Observation, build_tree, get_leaf, get_leaves, is_dict, map_leaves
from sb3_accelq.spaces.validation import create_batch_validator, find_non_finite_row, reshape_to_batch

_COLUMN_BYTES = 13  # per transition: rewards, dones, timeouts and discontinuities


def _create_lazy_column(dtype: type[np.generic]) -> Any:
    """Define an (n_rows, n_envs) array attribute that is allocated on first access."""
    return cached_property(lambda self: np.zeros((self.buffer_size, self.n_envs), dtype))


def check_available_memory(transition_count: int, transition_bytes: int) -> int:
    """Check that transitions fit in memory.

    :param transition_count: number of transitions
    :param transition_bytes: size of each
    :return: the available memory in bytes
    :raises ReplayTooLargeError: if they do not fit
    """
    required, available = transition_count * transition_bytes, memory.get_available_bytes()
    if required > available:
        raise ReplayTooLargeError(
            f"The replay buffer needs {required / 1e9:.1f} GB ({transition_count:,} transitions of "
            f"{transition_bytes:,} B), but {available / 1e9:.1f} GB are available. Lower buffer_size."
        )
    return available


# Saved buffers name this class by its module and name: both are part of the format.
class CompactReplayBuffer(NStepReplayBuffer):
    """An SB3 replay buffer that stores each stacked frame once.

    It supports Box, Discrete and Dict observations, n-step returns, priorities and action masks, in any combination.

    :param buffer_size: capacity in transitions, summed over all envs
    :param observation_space: observation space
    :param action_space: action space
    :param device: device of the tensors that `sample` returns
    :param n_envs: number of parallel envs
    :param optimize_memory_usage: whether to also deduplicate small observations
    :param handle_timeout_termination: whether to bootstrap after a timeout
    :param n_steps: maximum number of steps in a return
    :param gamma: discount factor
    :param priority_exponent: exponent of prioritized replay, or None for uniform sampling
    """

    rewards = _create_lazy_column(np.float32)
    dones = _create_lazy_column(np.float32)
    timeouts = _create_lazy_column(np.float32)
    discontinuities = _create_lazy_column(np.bool_)  # True where the next row does not continue this one
    _recorded_batches: list[Batch] | None = None
    _mask_bytes = 0

    @cached_property
    def actions(self) -> np.ndarray:  # type: ignore[override]
        """The actions, (n_rows, n_envs, action_dim)."""
        dtype = self.action_space.dtype if isinstance(self.action_space, spaces.Box) else np.int64
        return np.zeros((self.buffer_size, self.n_envs, self.action_dim), dtype)

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: th.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        n_steps: int = 1,
        gamma: float = 0.99,
        priority_exponent: float | None = None,
    ) -> None:
        # ReplayBuffer's own constructor would allocate everything.
        flat_space = spaces.MultiBinary(math.prod(action_space.shape or ()))  # SB3 miscounts actions with several axes
        BaseBuffer.__init__(self, max(buffer_size // n_envs, 1), observation_space, flat_space, device, n_envs)
        self.action_space = action_space
        self.optimize_memory_usage = optimize_memory_usage
        self.handle_timeout_termination = handle_timeout_termination
        self.n_steps, self.gamma, self.priority_exponent = n_steps, gamma, priority_exponent
        self.masks: np.ndarray | None = None
        self.next_masks: np.ndarray | None = None
        self._expected_rows: int | None = self.buffer_size  # None once their memory has been checked
        self._saved_stores: dict[Key, dict[str, Any]] = {}
        self._priorities: SumTree | None = None

    @classmethod
    def from_sb3(cls, source: ReplayBuffer) -> "CompactReplayBuffer":
        """Convert one of SB3's buffers.

        :param source: the buffer to copy
        :return: a buffer with the same transitions, oldest first
        """
        capacity = source.buffer_size
        arguments = source.observation_space, source.action_space, source.device, source.n_envs
        buffer = cls(capacity * source.n_envs, *arguments, source.optimize_memory_usage)
        buffer.reserve_capacity(source.size() * source.n_envs)
        offset = int(source.optimize_memory_usage)  # the next observation is then in the next row
        next_observations = source.observations if offset else source.next_observations
        for age in range(source.size() - (offset and source.full), 0, -1):
            row = (source.pos - age) % capacity
            obs = map_leaves(itemgetter(row), source.observations)
            next_obs = map_leaves(itemgetter((row + offset) % capacity), next_observations)
            infos = [{"TimeLimit.truncated": timeout} for timeout in source.timeouts[row]]
            buffer.add(obs, next_obs, source.actions[row], source.rewards[row], source.dones[row], infos)
        buffer.handle_timeout_termination = source.handle_timeout_termination
        if fields := get_normalized_fields(source):
            set_normalized_fields(buffer, fields)
        return buffer

    @cached_property
    def _stores(self) -> dict[Key, Store]:
        stores = {}
        for key, leaf in get_leaves(self.observation_space).items():
            shape = get_leaf(self.obs_shape, key)
            try:
                stores[key] = create_store(self.buffer_size, self.n_envs, shape, leaf.dtype, self.optimize_memory_usage)
            except MemoryError as error:
                raise ReplayTooLargeError(f"buffer_size is too large for this machine: {error}") from error
            if key in self._saved_stores:
                stores[key].load_state_dict(self._saved_stores.pop(key))
        return stores

    @property
    def priorities(self) -> SumTree | None:
        """The sum tree of priorities, or None if `priority_exponent` is None."""
        if self.priority_exponent is None:
            self._priorities = None
        elif self._priorities is None:
            self._priorities = SumTree(self.buffer_size * self.n_envs, self.priority_exponent)
            self._priorities.insert_range(0, self.size() * self.n_envs)
        else:
            self._priorities.exponent = self.priority_exponent
        return self._priorities

    @property
    def observations(self) -> Observation:  # type: ignore[override]
        """A view of the observations, (n_rows, n_envs, *obs_shape)."""
        return build_tree({key: store.get_view(OBS) for key, store in self._stores.items()})

    @property
    def next_observations(self) -> Observation:  # type: ignore[override]
        """A view of the next observations, (n_rows, n_envs, *obs_shape)."""
        return build_tree({key: store.get_view(NEXT_OBS) for key, store in self._stores.items()})

    def reserve_capacity(self, transition_count: int, mask_width: int = 0) -> None:
        """Declare upcoming transitions. The next write raises ReplayTooLargeError if they do not fit in memory.

        :param transition_count: number of transitions that will be added
        :param mask_width: length of an action mask, or 0 without masks
        """
        self._expected_rows = min(self.buffer_size, self.size() + math.ceil(transition_count / self.n_envs))
        self._mask_bytes = 2 * mask_width

    def add(  # type: ignore[override]
        self,
        obs: Observation,
        next_obs: Observation,
        action: np.ndarray,
        reward: np.ndarray,
        done: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        """Validate and store one transition per env.

        :param obs: (n_envs, *obs_shape), or a dict of such arrays
        :param next_obs: like `obs`
        :param action: (n_envs, *action_space.shape)
        :param reward: (n_envs,)
        :param done: (n_envs,)
        :param infos: one dict per env, where `TimeLimit.truncated` marks a timeout
        """
        arguments: dict[str, Any] = {"obs": obs, "next_obs": next_obs, "action": action, "reward": reward, "done": done}
        for (name, values), (space, find_invalid_row) in zip(arguments.items(), self._validators, strict=True):
            arguments[name] = rows = reshape_to_batch(name, values, space, self.n_envs)
            if (env := find_invalid_row(rows)) >= 0:
                value = map_leaves(itemgetter(env), rows)
                raise ValueError(f"The {name} of env {env}, {value}, is not finite or not in its space, {space}")
        if len(infos) != self.n_envs:
            raise ValueError(f"infos must have one dict for each of {self.n_envs} envs, not {len(infos)}")
        self.write_row(*arguments.values(), infos)  # type: ignore[call-arg]

    @cached_property
    def _validators(self) -> list[tuple[spaces.Space, Callable[[Any], int]]]:
        observation = self.observation_space, create_batch_validator(self.observation_space)
        action = self.action_space, create_batch_validator(self.action_space, strict=True)
        reward = spaces.Box(-np.inf, np.inf, ()), find_non_finite_row
        done = spaces.Discrete(2), create_batch_validator(spaces.Discrete(2))
        return [observation, observation, action, reward, done]

    def write_row(
        self,
        obs: Observation,
        next_obs: Observation,
        action: np.ndarray,
        reward: np.ndarray,
        done: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        """Store one transition per env without validation.

        :param obs: (n_envs, *obs_shape), or a dict of such arrays
        :param next_obs: like `obs`
        :param action: (n_envs, *action_space.shape)
        :param reward: (n_envs,)
        :param done: (n_envs,)
        :param infos: one dict per env, where `TimeLimit.truncated` marks a timeout
        """
        if self._expected_rows is not None:
            self._allocate_memory(obs, next_obs)
        row, discontinuities = self.pos, self.discontinuities
        outcomes = np.asarray(reward, np.float32), np.asarray(done, bool)
        write_outcomes(row, *outcomes, self.rewards, self.dones, self.timeouts, discontinuities)
        self.actions[row] = action.reshape(self.n_envs, -1)
        for key, store in self._stores.items():
            store.write_row(row, get_leaf(obs, key), get_leaf(next_obs, key))
            if row or self.full:
                mark_discontinuities(row, store.signatures, discontinuities)
        for env, info in enumerate(infos if self.handle_timeout_termination else ()):
            if info.get("TimeLimit.truncated"):
                self.timeouts[row, env] = 1
        self._advance_position(row, 1)

    def write_transitions(self, transitions: Transitions, is_consecutive: np.ndarray) -> np.ndarray:
        """Store dataset columns without validation.

        :param transitions: columns of shape (n_rows, n_envs, ...)
        :param is_consecutive: (n_rows, n_envs) True where the next row continues the trajectory
        :return: (n_rows,) indices of the rows written
        """
        obs, actions, rewards, next_obs, terminated, truncated = transitions
        rows = (self.pos + np.arange(len(is_consecutive))) % self.buffer_size
        self.reserve_capacity(is_consecutive.size, self._mask_bytes // 2)
        self._allocate_memory(map_leaves(itemgetter(0), obs), map_leaves(itemgetter(0), next_obs))
        self.cut_trajectories()
        for key, store in self._stores.items():
            store.write_rows(rows, get_leaf(obs, key), get_leaf(next_obs, key))
        self.actions[rows], self.rewards[rows] = actions.reshape(*is_consecutive.shape, -1), rewards
        self.dones[rows], self.discontinuities[rows] = terminated | truncated, ~is_consecutive
        self.timeouts[rows] = truncated & ~terminated & self.handle_timeout_termination
        self._advance_position(rows, len(rows))
        self.cut_trajectories()
        return rows

    def _advance_position(self, rows: int | np.ndarray, count: int) -> None:
        first, size = self.pos, self.buffer_size
        if self.masks is not None and self.next_masks is not None:
            self.masks[rows] = self.next_masks[rows] = True
        if (priorities := self.priorities) is not None:
            priorities.insert_range(first * self.n_envs, min(count, size - first) * self.n_envs)
            if first + count > size:
                priorities.insert_range(0, (first + count - size) * self.n_envs)
        self.pos, self.full = (first + count) % size, self.full or first + count >= size

    def set_masks(self, rows: int | np.ndarray, masks: np.ndarray, next_masks: np.ndarray) -> None:
        """Store the action masks of rows that have been written.

        :param rows: a row index, or (n_rows,) indices
        :param masks: (n_envs, n_outputs) or (n_rows, n_envs, n_outputs), True for legal actions
        :param next_masks: the same for the next observations, where all False means unknown
        """
        if self.masks is None or self.next_masks is None:
            self.masks, self.next_masks = np.zeros((2, self.buffer_size, *masks.shape[-2:]), np.bool_)
            self.masks[: self.size()] = self.next_masks[: self.size()] = True
        self.masks[rows], self.next_masks[rows] = masks, next_masks

    def cut_trajectories(self) -> None:
        """End all trajectories at the newest row, so that no n-step return spans a manual reset."""
        if self.size():
            self.discontinuities[self.pos - 1] = True

    def resize(self, buffer_size: int) -> None:
        """Change the capacity, and keep the newest transitions that fit.

        :param buffer_size: capacity in transitions, summed over all envs
        """
        capacity, priorities = max(buffer_size // self.n_envs, 1), self.priorities
        rows = np.arange(self.pos - min(self.size(), capacity), self.pos) % self.buffer_size  # oldest first
        for store in self._stores.values():
            store.resize(rows, capacity)
        for name in vars(self).keys() & serialization.COLUMN_KEYS.keys():
            if (column := getattr(self, name)) is not None:
                setattr(self, name, take_rows(column, rows, capacity))
        self.buffer_size, self.pos, self.full = capacity, len(rows) % capacity, len(rows) == capacity
        self._expected_rows = capacity
        if priorities is not None:
            self._priorities = SumTree(capacity * self.n_envs, priorities.exponent)
            slots = rows[:, None] * self.n_envs + np.arange(self.n_envs)
            self._priorities.set_leaves(priorities.leaves[slots.ravel()])
            self._priorities.max_priority = priorities.max_priority

    def reset(self) -> None:
        """Discard all transitions and release their memory."""
        super().reset()
        for name in (*serialization.COLUMN_KEYS, "_stores"):
            vars(self).pop(name, None)
        self.masks, self.next_masks, self._priorities, self._saved_stores = None, None, None, {}
        self._expected_rows = self.buffer_size

    def sample_batch(
        self,
        uniforms: np.ndarray,
        env: VecNormalize | None = None,
        importance_exponent: float | None = None,
        by_reference: bool = False,
    ) -> Batch:
        """Sample a training batch.

        :param uniforms: (batch_size,) random numbers in [0, 1)
        :param env: the VecNormalize to apply, if any
        :param importance_exponent: exponent of the importance weights, or None to sample uniformly
        :param by_reference: whether images may be returned as `FrameView`s
        :return: the batch
        """
        return self.gather(*self._sample_slots(uniforms, importance_exponent), env, by_reference)

    def sample_sequences(
        self,
        uniforms: np.ndarray,
        length: int,
        trained_count: int,
        env: VecNormalize | None = None,
        importance_exponent: float | None = None,
    ) -> Batch:
        """Sample sequences of one-step transitions.

        :param uniforms: (n_sequences,) random numbers in [0, 1)
        :param length: positions in each sequence
        :param trained_count: number of leading rows, position by position, that are to be trained on
        :param env: the VecNormalize to apply, if any
        :param importance_exponent: exponent of the importance weights, or None to sample uniformly
        :return: a batch of sequences
        """
        (first_slots, weights), count = self._sample_slots(uniforms, importance_exponent), len(uniforms)
        continues, newest_row = np.empty((length, count), np.float32), (self.pos - 1) % self.buffer_size
        columns = self.dones, self.timeouts, self.discontinuities
        slots = expand_sequences(first_slots, *columns, self.size(), newest_row, continues)
        weights = weights[None].repeat(length, 0).ravel()
        batch = self.gather(slots, weights, env, n_steps=1, observation_count=trained_count)
        masks, trained = batch.masks, slice(trained_count)
        if masks is not None:  # a step with an unknown next mask has no valid target
            continues[:-1] *= batch.weights.reshape(length, count)[1:] > 0
        return Batch(
            batch.observations,
            batch.actions[trained],
            *batch[2:5],
            batch.weights[trained],
            masks if masks is None else masks[trained],
            batch.next_masks,
            slots[trained],
            sequence_actions=batch.actions,
            continues=continues,
        )

    def _sample_slots(self, uniforms: np.ndarray, importance_exponent: float | None) -> tuple[np.ndarray, np.ndarray]:
        if not (transition_count := self.size() * self.n_envs):
            raise ValueError("The replay buffer is empty: collect transitions before training")
        if importance_exponent is not None and (priorities := self.priorities) is not None:
            return priorities.sample_slots(uniforms, importance_exponent)
        return (uniforms * transition_count).astype(np.int64), np.ones(len(uniforms), np.float32)

    def gather(
        self,
        slots: np.ndarray,
        weights: np.ndarray,
        env: VecNormalize | None = None,
        by_reference: bool = False,
        n_steps: int | None = None,
        observation_count: int | None = None,
    ) -> Batch:
        """Build the n-step transitions that start at the given slots.

        :param slots: (batch_size,) flat indices `row * n_envs + env`
        :param weights: (batch_size,) importance weights
        :param env: the VecNormalize to apply, if any
        :param by_reference: whether images may be returned as `FrameView`s, to be assembled on a GPU
        :param n_steps: overrides the buffer's own
        :param observation_count: number of leading slots whose observations are needed; by default all
        :return: the batch
        """
        last_slots, reward_windows, returns, discounts = self._compute_returns(slots, self.gamma, n_steps)
        store, env = self._stores.get(None), get_sampling_normalizer(self, env)
        gather: Callable[[int, np.ndarray], Any] = self._gather_leaves if store is None else store.gather
        if by_reference and isinstance(store, FrameStore) and store.dtype == np.uint8 and not (env and env.norm_obs):
            gather = store.gather_view
        obs, next_obs = gather(OBS, slots[:observation_count]), gather(NEXT_OBS, last_slots)
        if env is not None:
            if env.norm_obs:  # normalize_obs always deep-copies, which for a FrameView includes its store
                obs, next_obs = env.normalize_obs(obs), env.normalize_obs(next_obs)
            powers = self.gamma ** np.arange(n_steps or self.n_steps)
            returns = (env.normalize_reward(reward_windows) * powers).sum(1, np.float32)
        masks = next_masks = None
        if self.masks is not None and self.next_masks is not None:
            masks = self.masks.reshape(-1, self.masks.shape[-1]).take(slots, 0)
            next_masks = self.next_masks.reshape(-1, masks.shape[1]).take(last_slots, 0)
            weights = weights * (next_masks.any(1) | (discounts == 0))
        actions = self.actions.reshape(-1, *self.action_space.shape or ()).take(slots, 0)
        batch = Batch(obs, actions, returns, discounts, next_obs, weights, masks, next_masks, slots)
        if self._recorded_batches is not None:
            self._recorded_batches.append(batch)
        return batch

    @contextmanager
    def record_batches(self) -> Iterator[list[Batch]]:
        """Record the results of `gather` within a `with` block.

        :return: the list to which they are appended
        """
        self._recorded_batches = []
        try:
            yield self._recorded_batches
        finally:
            del self._recorded_batches

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        """Sample uniformly in SB3's format, which has no importance weights or masks.

        :param batch_size: number of transitions
        :param env: the VecNormalize to apply, if any
        :return: ReplayBufferSamples, or DictReplayBufferSamples for a Dict observation space
        """
        if not self.size():
            raise ValueError("The replay buffer is empty: collect transitions before sampling")
        return self._get_samples(np.random.randint(self.size(), size=batch_size), env=env)

    def _get_samples(self, batch_inds: np.ndarray, env: VecNormalize | None = None) -> Any:
        rows = np.arange(self.size())[batch_inds] if np.min(batch_inds) < 0 else np.asarray(batch_inds, np.int64)
        slots = rows * self.n_envs + np.random.randint(self.n_envs, size=len(batch_inds))
        return self._convert_batch(self.gather(slots, np.ones(len(slots), np.float32), env))

    def _convert_batch(self, batch: Batch) -> ReplayBufferSamples | DictReplayBufferSamples:
        assert batch.slots is not None
        last_slots, _, _, bootstraps = self._compute_returns(batch.slots, 1.0)
        steps = (last_slots - batch.slots) // self.n_envs % self.buffer_size + 1
        samples_class = DictReplayBufferSamples if is_dict(batch.observations) else ReplayBufferSamples
        return samples_class(
            observations=map_leaves(self.to_torch, batch.observations),
            actions=self.to_torch(batch.actions.reshape(len(steps), -1)),
            next_observations=map_leaves(self.to_torch, batch.next_observations),
            dones=self.to_torch(1 - bootstraps[:, None]),
            rewards=self.to_torch(batch.rewards[:, None]),
            discounts=self.to_torch((self.gamma ** steps[:, None]).astype(np.float32)) if self.n_steps > 1 else None,
        )

    def _compute_returns(self, slots: np.ndarray, gamma: float, n_steps: int | None = None) -> tuple[np.ndarray, ...]:
        newest = (self.pos - 1) % self.buffer_size
        columns = self.rewards, self.dones, self.timeouts, self.discontinuities
        count = len(slots)
        reward_windows = np.zeros((count, max(n_steps or self.n_steps, 0)), np.float32)
        outputs = np.empty_like(slots), reward_windows, np.empty(count, np.float32), np.empty(count, np.float32)
        compute_n_step_returns(slots, *columns, self.size(), newest, gamma, *outputs)
        return outputs

    def _gather_leaves(self, side: int, slots: np.ndarray) -> Observation:
        return build_tree({key: store.gather(side, slots) for key, store in self._stores.items()})

    def _allocate_memory(self, obs: Observation, next_obs: Observation) -> None:
        """Check and reserve memory. It takes a real transition to detect whether images are frame stacks."""
        rows = self._expected_rows or 0
        examples = [(store, get_leaf(obs, key), get_leaf(next_obs, key)) for key, store in self._stores.items()]
        transition_bytes = _COLUMN_BYTES + 8 * self.action_dim + self._mask_bytes
        transition_bytes += sum(store.estimate_transition_bytes(*pair) for store, *pair in examples)
        transition_bytes += 0 if self.priority_exponent is None else 32
        available = check_available_memory((rows - self.size()) * self.n_envs, transition_bytes)
        # Reserving the full capacity, with a margin for episode starts, avoids a copy when a run is extended.
        count = min(1.25 * self.buffer_size * self.n_envs, self.size() * self.n_envs + available / transition_bytes)
        for store, *pair in examples:
            if isinstance(store, FrameStore):
                frames_per_step = store.count_new_frames(*pair)
                if store.capacity < rows * self.n_envs * frames_per_step:
                    store.reserve_frames(int(count * frames_per_step))
        self._expected_rows = None

    def __getstate__(self) -> dict[str, Any]:
        return serialization.export_state(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        serialization.restore_state(self, state)
