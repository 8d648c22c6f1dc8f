"""The pickled state of CompactReplayBuffer, and the migration of older formats."""

from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from sb3_accelq.replay.buffer import CompactReplayBuffer

FORMAT_VERSION = 2  # format 1 has no `masks`
# The saved key of each (n_rows, n_envs, ...) attribute.
COLUMN_KEYS = {name: name for name in ("actions", "rewards", "dones", "timeouts", "masks", "next_masks")}
COLUMN_KEYS["discontinuities"] = "cuts"
_EXCLUDED = {*COLUMN_KEYS, "_stores", "_saved_stores", "_priorities", "_expected_rows", "_mask_bytes", "_validators"}


def export_state(buffer: "CompactReplayBuffer") -> dict[str, Any]:
    """Export a buffer as plain data.

    :param buffer: the buffer
    :return: its state, with only the filled rows
    """
    n_rows, priorities = buffer.size(), buffer.priorities
    columns = {key: vars(buffer).get(name) for name, key in COLUMN_KEYS.items()}
    return {
        "version": FORMAT_VERSION,
        "attributes": {name: value for name, value in vars(buffer).items() if name not in _EXCLUDED},
        "columns": {key: column[:n_rows] for key, column in columns.items() if column is not None},
        "stores": {key: store.state_dict(n_rows) for key, store in buffer._stores.items()} if n_rows else {},
        "priorities": priorities and (priorities.leaves[: n_rows * buffer.n_envs], priorities.max_priority),
    }


def restore_state(buffer: "CompactReplayBuffer", state: dict[str, Any]) -> None:
    """Initialize a buffer from a state of any released format.

    :param buffer: an uninitialized buffer
    :param state: a result of `export_state`
    """
    if state["version"] > FORMAT_VERSION:
        raise ValueError(
            f"The replay buffer has format {state['version']}, and this sb3_accelq reads up to "
            f"{FORMAT_VERSION}. Upgrade sb3_accelq."
        )
    vars(buffer).update(state["attributes"], masks=None, next_masks=None, _priorities=None)
    buffer._expected_rows = buffer.buffer_size
    buffer._saved_stores = state["stores"]  # loaded on first use, after the unpickler has released its references
    for name, key in COLUMN_KEYS.items():
        if (saved := state["columns"].get(key)) is not None:
            setattr(buffer, name, column := np.zeros((buffer.buffer_size, *saved.shape[1:]), saved.dtype))
            column[: len(saved)] = saved
    if buffer.next_masks is not None and buffer.masks is None:
        buffer.masks = _infer_format_1_masks(buffer, buffer.next_masks)
    if (priorities := buffer.priorities) is not None:
        leaves, priorities.max_priority = state["priorities"]
        priorities.set_leaves(leaves)


def _infer_format_1_masks(buffer: "CompactReplayBuffer", next_masks: np.ndarray) -> np.ndarray:
    """Copy each mask from the previous row. At a trajectory's start, only the action taken is known to be legal."""
    n_rows, masks = buffer.size(), np.zeros(next_masks.shape, np.bool_)
    has_predecessor = np.roll((buffer.dones[:n_rows] == 0) & ~buffer.discontinuities[:n_rows], 1, 0)
    has_predecessor[buffer.pos if buffer.full else 0] = False
    masks[:n_rows] = np.roll(next_masks[:n_rows], 1, 0) & has_predecessor[..., None]
    np.put_along_axis(masks[:n_rows], buffer.actions[:n_rows] - buffer.action_space.start, True, -1)  # type: ignore[attr-defined]
    return masks
