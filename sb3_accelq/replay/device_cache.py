"""A GPU copy of a FrameStore's frames, so that a batch is transferred as frame ids."""

import numpy as np
import torch as th

MAX_FREE_MEMORY_FRACTION = 0.25  # other processes may share the GPU
_INITIAL_BYTES = 2**27  # each reallocation costs a full upload and a new CUDA graph capture
_FRAMES_PER_UPLOAD = 1024


def get_free_bytes(device: th.device) -> int:
    """Get the free memory of a GPU.

    :param device: a CUDA device
    :return: the free memory in bytes
    """
    return th.cuda.mem_get_info(device)[0]


class DeviceFrameCache:
    """Cache frames on a device, and upload only those that changed.

    :param device: the device
    """

    def __init__(self, device: th.device) -> None:
        self.device = device
        self._frames: th.Tensor | None = th.empty(0)

    def upload_frames(self, frames: np.ndarray, is_dirty: np.ndarray) -> th.Tensor | None:
        """Upload the modified frames.

        :param frames: (capacity, frame_bytes) uint8
        :param is_dirty: (n_used_frames,) True for frames written since the last call; cleared in place
        :return: (at least n_used_frames, frame_bytes) on the device, or None once they exceed its memory limit
        """
        if self._frames is not None and len(self._frames) < len(is_dirty):
            shape = min(max(2 * len(is_dirty), _INITIAL_BYTES // frames.shape[1]), len(frames)), frames.shape[1]
            fits = shape[0] * shape[1] <= MAX_FREE_MEMORY_FRACTION * get_free_bytes(self.device)
            self._frames = th.empty(shape, dtype=th.uint8, device=self.device) if fits else None
            is_dirty[:] = True
        if self._frames is not None:
            changed = np.flatnonzero(is_dirty)
            for start in range(0, len(changed), _FRAMES_PER_UPLOAD):
                ids = changed[start : start + _FRAMES_PER_UPLOAD]
                index, data = (th.from_numpy(array).to(self.device, non_blocking=True) for array in (ids, frames[ids]))
                self._frames.index_copy_(0, index, data)
            is_dirty[changed] = False
        return self._frames
