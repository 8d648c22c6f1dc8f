"""Observation storage: dense arrays for small observations, deduplicated frames for large ones."""

import math
from types import ModuleType
from typing import Any

import numpy as np
import torch as th
from numpy.typing import DTypeLike

from sb3_accelq.compilation import kernel
from sb3_accelq.replay.device_cache import DeviceFrameCache

MIN_DEDUPLICATED_BYTES = 1024  # below this, the search for duplicates costs more time than the memory is worth
OBS, NEXT_OBS = 0, 1  # values of `side`, the first axis of a store's arrays


def create_store(n_rows: int, n_envs: int, shape: tuple[int, ...], dtype: DTypeLike, low_memory: bool) -> "Store":
    """Create the storage for one observation leaf.

    :param n_rows: capacity in rows
    :param n_envs: number of envs
    :param shape: shape of one observation
    :param dtype: dtype of the observations
    :param low_memory: whether to also deduplicate small observations
    :return: a FrameStore for images and large observations, otherwise a DenseStore
    """
    size = math.prod(shape) * np.dtype(dtype).itemsize
    deduplicate = size >= MIN_DEDUPLICATED_BYTES or (size >= 64 and (low_memory or len(shape) >= 3))
    return (FrameStore if deduplicate else DenseStore)(n_rows, n_envs, shape, dtype)


def take_rows(array: np.ndarray, rows: np.ndarray, capacity: int) -> np.ndarray:
    """Copy some rows of an array to the start of a new one.

    :param array: (n_rows, ...)
    :param rows: indices of the rows to keep
    :param capacity: length of the result
    :return: (capacity, ...), with zeros after the copied rows
    """
    result = np.zeros((capacity, *array.shape[1:]), array.dtype)
    result[: len(rows)] = array[rows]
    return result


class DenseStore:
    """Store observations in `pairs[OBS]` and next observations in `pairs[NEXT_OBS]`.

    :param n_rows: capacity in rows
    :param n_envs: number of envs
    :param shape: shape of one observation
    :param dtype: dtype of the observations
    """

    def __init__(self, n_rows: int, n_envs: int, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        self.pairs = np.zeros((2, n_rows, n_envs, *shape), dtype)
        self._sides = tuple(self.pairs)
        self._flat_sides = tuple(self.pairs.reshape(2, n_rows * n_envs, *shape))
        self._row_shape = (n_envs, *shape)
        self.signatures = self.pairs.reshape(2, n_rows, n_envs, -1).view(np.uint8)  # equal for equal observations

    def estimate_transition_bytes(self, obs: np.ndarray, next_obs: np.ndarray) -> int:
        """Estimate the memory that one transition takes.

        :param obs: (n_envs, *shape) example observations
        :param next_obs: (n_envs, *shape) their successors
        :return: the size in bytes
        """
        return self.pairs[:, 0, 0].nbytes

    def write_row(self, row: int, obs: np.ndarray, next_obs: np.ndarray) -> None:
        """Store one transition per env.

        :param row: index of the row
        :param obs: (n_envs, *shape)
        :param next_obs: (n_envs, *shape)
        """
        observations, next_observations = self._sides
        if obs.shape != self._row_shape:  # SB3 stores a discrete observation with an extra axis
            obs, next_obs = obs.reshape(self._row_shape), next_obs.reshape(self._row_shape)
        observations[row], next_observations[row] = obs, next_obs

    def write_rows(self, rows: np.ndarray, obs: np.ndarray, next_obs: np.ndarray) -> None:
        """Store several rows.

        :param rows: (n_rows,) consecutive indices
        :param obs: (n_rows, n_envs, *shape)
        :param next_obs: (n_rows, n_envs, *shape)
        """
        for side, values in zip(self._sides, (obs, next_obs), strict=True):
            side[rows] = values.reshape(len(rows), *self._row_shape)

    def gather(self, side: int, slots: np.ndarray) -> np.ndarray:
        """Copy observations out of the store.

        :param side: OBS or NEXT_OBS
        :param slots: (batch_size,) flat indices `row * n_envs + env`
        :return: (batch_size, *shape)
        """
        return self._flat_sides[side].take(slots, 0)

    def resize(self, rows: np.ndarray, capacity: int) -> None:
        """Change the capacity.

        :param rows: indices of the rows to keep, in their new order
        :param capacity: new capacity in rows
        """
        kept, (n_envs, *shape) = self.pairs[:, rows], self._row_shape
        DenseStore.__init__(self, capacity, n_envs, tuple(shape), kept.dtype)
        self.pairs[:, : len(rows)] = kept

    def get_view(self, side: int) -> np.ndarray:
        """Get all rows without copying them.

        :param side: OBS or NEXT_OBS
        :return: (n_rows, n_envs, *shape)
        """
        return self._sides[side]

    def state_dict(self, n_rows: int) -> dict[str, Any]:
        """Export the contents. The keys are part of the saved format.

        :param n_rows: number of filled rows
        :return: views of the stored arrays
        """
        return {"sides": [side[:n_rows] for side in self._sides]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the contents.

        :param state: a result of `state_dict`
        """
        for side, saved in zip(self._sides, state["sides"], strict=True):
            side[: len(saved)] = saved


class FrameStore:
    """Split observations into frames along their stacking axis, and store each frame once.

    Frames are matched by content against the env's previous observation, never by position or by episode
    boundaries. Any sequence is therefore stored exactly, and a frame stack takes one frame per step.

    :param n_rows: capacity in rows
    :param n_envs: number of envs
    :param shape: shape of one observation
    :param dtype: dtype of the observations
    """

    def __init__(self, n_rows: int, n_envs: int, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        self.shape, self.dtype = shape, np.dtype(dtype)
        self._channels_last = len(shape) >= 2 and shape[-1] < shape[0]
        stack = (shape[-1], *shape[:-1]) if self._channels_last else shape
        self._stack_shape = stack if len(stack) > 1 else (1, *stack)
        self._frame_bytes = math.prod(self._stack_shape[1:]) * self.dtype.itemsize
        # Frame 0 is all zeros and permanent: stacks are padded with it after a reset.
        self.ids = np.zeros((2, n_rows, n_envs, self._stack_shape[0]), np.int32)
        self._frames = np.zeros((1, self._frame_bytes), np.uint8)
        self._references = np.zeros(1, np.int32)
        self._free_ids = np.zeros(1, np.int32)
        self._counts = np.array([1, 0])  # frames allocated so far, and length of the free list
        self._is_dirty = np.zeros(1, np.bool_)  # written since the last upload to the device cache
        self._device_cache: DeviceFrameCache | None = None

    @property
    def capacity(self) -> int:
        """The number of frames that fit without a reallocation."""
        return len(self._frames)

    @property
    def signatures(self) -> np.ndarray:
        """(2, n_rows, n_envs, byte_count) bytes that are equal where a row's observation continues the previous row."""
        return self.ids.view(np.uint8)

    def estimate_transition_bytes(self, obs: np.ndarray, next_obs: np.ndarray) -> int:
        """Estimate the memory that one transition takes.

        :param obs: (n_envs, *shape) example observations
        :param next_obs: (n_envs, *shape) their successors
        :return: the size in bytes
        """
        return self.ids[:, 0, 0].nbytes + self.count_new_frames(obs, next_obs) * (self._frame_bytes + 8)

    def count_new_frames(self, obs: np.ndarray, next_obs: np.ndarray) -> int:
        """Count the frames that one step adds to a stack.

        :param obs: (n_envs, *shape) example observations
        :param next_obs: (n_envs, *shape) their successors
        :return: the shift between the two stacks, or their depth if they do not overlap
        """
        stack, next_stack, depth = self._split_frames(obs), self._split_frames(next_obs), self._stack_shape[0]
        # Compare full stacks only for shifts at which the newest frame matches.
        candidates = np.flatnonzero((next_stack[0, ::-1] == stack[0, -1]).all(1))
        shifts = candidates[candidates > 0][:8].tolist()
        return next((k for k in shifts if np.array_equal(stack[:, k:], next_stack[:, :-k])), depth)

    def reserve_frames(self, frame_count: int) -> None:
        """Grow the frame pool. The operating system commits its pages only when they are written.

        :param frame_count: minimum capacity in frames
        """
        if frame_count <= self.capacity:
            return
        used = self._counts[0]
        pool = np.empty((frame_count, self._frame_bytes), np.uint8)
        pool[:used] = self._frames[:used]
        padding = (0, frame_count - self.capacity)
        self._references, self._free_ids = np.pad(self._references, padding), np.pad(self._free_ids, padding)
        self._frames, self._is_dirty = pool, np.pad(self._is_dirty, padding)

    def write_row(self, row: int, obs: np.ndarray, next_obs: np.ndarray) -> None:
        """Store one transition per env.

        :param row: index of the row
        :param obs: (n_envs, *shape)
        :param next_obs: (n_envs, *shape)
        """
        max_frame_count = self._counts[0] - self._counts[1] + self.ids[:, row].size
        if max_frame_count > self.capacity:
            self.reserve_frames(int(1.5 * max_frame_count))
        pool = self._frames, self._references, self._free_ids, self._counts
        obs_ids = _intern_frames(self._split_frames(obs), self.ids[NEXT_OBS, row - 1], self._is_dirty, *pool)
        next_ids = _intern_frames(self._split_frames(next_obs), obs_ids, self._is_dirty, *pool)
        for side, ids in enumerate((obs_ids, next_ids)):
            _release_frames(self.ids[side, row], *pool[1:])
            self.ids[side, row] = ids

    def write_rows(self, rows: np.ndarray, obs: np.ndarray, next_obs: np.ndarray) -> None:
        """Store several rows.

        :param rows: (n_rows,) consecutive indices
        :param obs: (n_rows, n_envs, *shape)
        :param next_obs: (n_rows, n_envs, *shape)
        """
        for row in zip(rows.tolist(), obs, next_obs, strict=True):
            self.write_row(*row)

    def gather(self, side: int, slots: np.ndarray) -> np.ndarray:
        """Copy observations out of the store.

        :param side: OBS or NEXT_OBS
        :param slots: (batch_size,) flat indices `row * n_envs + env`
        :return: (batch_size, *shape)
        """
        return self.assemble_frames(self.gather_view(side, slots).ids)

    def gather_view(self, side: int, slots: np.ndarray) -> "FrameView":
        """Select observations without copying their frames.

        :param side: OBS or NEXT_OBS
        :param slots: (batch_size,) flat indices `row * n_envs + env`
        :return: a view (batch_size, *shape), valid until the next write
        """
        return FrameView(self, self.ids[side].reshape(-1, self._stack_shape[0]).take(slots, 0))

    def assemble_frames(self, ids: np.ndarray) -> np.ndarray:
        """Build observations from frame ids.

        :param ids: (..., stack_depth)
        :return: (..., *shape)
        """
        return self.arrange_frames(self._frames.take(ids, 0).view(self.dtype), np)

    def arrange_frames(self, frames: Any, xp: ModuleType) -> Any:
        """Reshape stacks of frames to observations.

        :param frames: an array or a tensor (..., stack_depth, frame_size)
        :param xp: the module of `frames`, numpy or torch
        :return: (..., *shape)
        """
        batch_shape = frames.shape[:-2]
        if self._channels_last:
            return xp.moveaxis(frames.reshape(*batch_shape, *self._stack_shape), len(batch_shape), -1)
        return frames.reshape(*batch_shape, *self.shape)

    def get_device_frames(self, device: th.device) -> th.Tensor | None:
        """Get an up-to-date copy of the frame pool on a device.

        :param device: the device
        :return: (n_frames, frame_bytes) uint8, or None if the frames do not fit
        """
        if self._device_cache is None or self._device_cache.device != device:
            self._device_cache = DeviceFrameCache(device)
        return self._device_cache.upload_frames(self._frames, self._is_dirty[: self._counts[0]])

    def resize(self, rows: np.ndarray, capacity: int) -> None:
        """Change the capacity.

        :param rows: indices of the rows to keep, in their new order
        :param capacity: new capacity in rows
        """
        kept, self.ids[:, rows] = self.ids[:, rows], 0
        _release_frames(self.ids.reshape(-1, self._stack_shape[0]), self._references, self._free_ids, self._counts)
        self.ids = np.zeros((2, capacity, *kept.shape[2:]), np.int32)
        self.ids[:, : len(rows)] = kept

    def get_view(self, side: int) -> "FrameView":
        """Get all rows without copying them.

        :param side: OBS or NEXT_OBS
        :return: (n_rows, n_envs, *shape)
        """
        return FrameView(self, self.ids[side])

    def state_dict(self, n_rows: int) -> dict[str, Any]:
        """Export the contents. The keys are part of the saved format.

        :param n_rows: number of filled rows
        :return: views of the stored arrays
        """
        used, free = self._counts
        chunk_size = max(1, 2**26 // self._frame_bytes)
        return {
            "ids": self.ids[:, :n_rows],
            "frames": [self._frames[start : min(start + chunk_size, used)] for start in range(0, used, chunk_size)],
            "references": self._references[:used],
            "free": self._free_ids[:free],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the contents.

        :param state: a result of `state_dict`, whose frames are consumed so that they are never in memory twice
        """
        used, free = len(state["references"]), len(state["free"])
        n_rows = state["ids"].shape[1]
        self.reserve_frames(int(1.25 * used))
        self.ids[:, :n_rows] = state["ids"]
        self._references[:used], self._free_ids[:free] = state["references"], state["free"]
        self._counts[:] = used, free
        while state["frames"]:
            chunk = state["frames"].pop()
            self._frames[used - len(chunk) : used] = chunk
            used -= len(chunk)

    def _split_frames(self, obs: np.ndarray) -> np.ndarray:
        stacks = obs.reshape(-1, *self.shape)
        if self._channels_last:
            stacks = stacks.transpose(0, -1, *range(1, len(self.shape)))  # far cheaper to call than moveaxis
        return np.ascontiguousarray(stacks, self.dtype).reshape(len(stacks), self._stack_shape[0], -1).view(np.uint8)


Store = DenseStore | FrameStore


class FrameView:
    """A lazy array of observations, which assembles only those that are indexed.

    :param store: the store that holds the frames
    :param ids: (..., stack_depth) frame ids
    """

    def __init__(self, store: FrameStore, ids: np.ndarray) -> None:
        self.store, self.ids = store, ids
        self.shape, self.dtype = (*ids.shape[:-1], *store.shape), store.dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> np.ndarray:
        index = index if isinstance(index, tuple) else (index,)
        axes = self.ids.ndim - 1
        ids = self.ids[index[:axes]]
        return self.store.assemble_frames(ids)[(slice(None),) * (ids.ndim - 1) + index[axes:]]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)


@kernel
def _are_equal(a: np.ndarray, b: np.ndarray) -> bool:
    for start in range(0, len(a), 512):
        left, right = a[start : start + 512], b[start : start + 512]
        difference = np.uint8(0)
        for i in range(len(left)):
            difference |= left[i] ^ right[i]
        if difference:
            return False
    return True


@kernel
def _intern_frames(
    stacks: np.ndarray,
    known_ids: np.ndarray,
    is_dirty: np.ndarray,
    frames: np.ndarray,
    references: np.ndarray,
    free: np.ndarray,
    counts: np.ndarray,
) -> np.ndarray:
    """Return the ids of the frames of `stacks`, and store the new ones.

    A frame is reused if it is zero, in `known_ids` or equal to its predecessor. A match at the same position
    takes precedence, so equal observations have equal ids.
    """
    n_envs, depth = known_ids.shape
    ids = np.empty_like(known_ids)
    for env in range(n_envs):
        # In a frame stack, matches are consecutive. The budget bounds the comparisons for other observations.
        hint, budget = 0, 3 * depth
        for position in range(depth):
            frame, frame_id = stacks[env, position], -1
            if _are_equal(frame, frames[known_ids[env, position]]):
                frame_id = known_ids[env, position]
            elif _are_equal(frame, frames[0]):
                frame_id = 0
            elif position and _are_equal(frame, frames[ids[env, position - 1]]):
                frame_id = ids[env, position - 1]
            else:
                for offset in range(min(depth, max(budget, 1))):
                    candidate, budget = (hint + offset) % depth, budget - 1
                    if _are_equal(frame, frames[known_ids[env, candidate]]):
                        frame_id, hint = known_ids[env, candidate], candidate + 1
                        break
            if frame_id < 0:
                if counts[1]:
                    counts[1] -= 1
                    frame_id = free[counts[1]]
                else:
                    frame_id = counts[0]
                    counts[0] += 1
                stored, is_dirty[frame_id] = frames[frame_id], True
                for i in range(len(frame)):
                    stored[i] = frame[i]
            references[frame_id] += frame_id > 0
            ids[env, position] = frame_id
    return ids


@kernel
def _release_frames(ids: np.ndarray, references: np.ndarray, free: np.ndarray, counts: np.ndarray) -> None:
    for frame in ids.flat:
        if frame:
            references[frame] -= 1
            if references[frame] == 0:
                free[counts[1]] = frame
                counts[1] += 1
