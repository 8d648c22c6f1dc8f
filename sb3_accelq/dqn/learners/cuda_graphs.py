"""Capture, verification and replay of a CUDA graph, transfers included."""

import gc
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache

import numpy as np
import torch as th

from sb3_accelq.dqn.learners.eager import copy_flat_values

WARM_UP_CALLS = 3  # cuDNN and cuBLAS initialize in ways that cannot be captured
TOLERANCE = 0.02  # relative, between a replay and the eager result
_ALIGNMENT = 256
_CAPTURE_LOCK = threading.Lock()  # torch allows a process one capture at a time
_get_capture_stream = cache(th.cuda.Stream)  # one for each device
Function = Callable[..., Sequence[th.Tensor]]


class CudaGraphFunction:
    """A function of tensors that is called with NumPy arrays, and replayed as a CUDA graph.

    The first calls run it eagerly. Later calls replay its kernels, so its Python code must do the same in every call.

    :param function: returns tensors: the result, which is copied to the host, and then the `device_outputs`
    :param examples: arrays with the shapes and dtypes of its arguments
    :param device: the CUDA device
    :param state: the tensors that it modifies, in groups of similar magnitude
    """

    @th.inference_mode(False)  # tensors created in inference mode could be written only in that mode
    def __init__(
        self,
        function: Function,
        examples: Sequence[np.ndarray],
        device: th.device,
        state: Sequence[list[th.Tensor]],
    ) -> None:
        self._state = state
        self.failure: str | None = None  # why the function always runs eagerly
        self._function, self._device, self._call_count = function, device, 0
        self._thread_state = threading.local()  # each gets its cuBLAS and cuDNN handles in its own first call
        self.device_outputs: list[th.Tensor] = []  # valid until the next call
        starts = np.cumsum([0, *(-(-array.nbytes // _ALIGNMENT) * _ALIGNMENT for array in examples)])
        self._host_buffer = th.empty(int(starts[-1]), dtype=th.uint8, pin_memory=device.type == "cuda")
        self._device_buffer = th.empty_like(self._host_buffer, device=device)
        self._staged, self._arguments = [], []
        for array, start in zip(examples, starts, strict=False):
            # In the example's own memory order, so that staging is a plain copy.
            layout, span = th.from_numpy(np.empty_like(array)), slice(start, start + array.nbytes)
            staged, argument = (
                block[span].view(layout.dtype).as_strided(layout.shape, layout.stride())
                for block in (self._host_buffer, self._device_buffer)
            )
            self._staged.append(staged.numpy())
            self._arguments.append(argument)
        self._result: th.Tensor | None = None
        self._graph: th.cuda.CUDAGraph | None = None

    def __call__(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        """Call the function, and wait for its result.

        :param arrays: its arguments
        :return: a copy of its first output
        """
        for staged, array in zip(self._staged, arrays, strict=True):
            staged[...] = array
        self._call_count += 1
        self._launch()
        assert self._result is not None
        return self._result.numpy().copy()

    @th.inference_mode(False)
    def _run_eagerly(self) -> None:
        self._device_buffer.copy_(self._host_buffer, non_blocking=True)
        result, *self.device_outputs = self._function(*self._arguments)
        if self._result is None:
            self._result = th.empty_like(result, device="cpu", pin_memory=self._device.type == "cuda")
        self._result.copy_(result, non_blocking=True)

    def _launch(self) -> None:
        if self._graph is not None:
            self._graph.replay()
        elif self._call_count > WARM_UP_CALLS and hasattr(self._thread_state, "is_warm") and self.failure is None:
            self._capture_and_verify()
        else:
            self._run_eagerly()
            self._thread_state.is_warm = True
        self._synchronize()

    def _synchronize(self) -> None:
        th.cuda.current_stream(self._device).synchronize()

    @th.inference_mode(False)
    def _capture_and_verify(self) -> None:
        """Replay a new graph once, undo that, and run eagerly. The graph is kept only if both agree."""
        initial = [_flatten(group) for group in self._state]
        try:
            graph, graph_outputs = self._capture(), self.device_outputs
            graph.replay()
            replayed = self._read_effects(initial)
        except RuntimeError as error:
            self.failure = f"capturing a CUDA graph failed: {str(error).splitlines()[0]}"
        for group, values in zip(self._state, initial, strict=True):
            copy_flat_values(values, group)
        self._run_eagerly()
        if self.failure is not None:
            return
        if all(map(_is_close, replayed, self._read_effects(initial))):
            self._graph, self.device_outputs = graph, graph_outputs
        else:
            self.failure = "a CUDA graph's first replay differed from the eager result"

    def _read_effects(self, initial: list[th.Tensor]) -> list[th.Tensor]:
        self._synchronize()
        assert self._result is not None
        changes = (_flatten(group) - values for group, values in zip(self._state, initial, strict=True))
        return [self._result.clone(), *changes]

    def _capture(self) -> th.cuda.CUDAGraph:
        graph, stream = th.cuda.CUDAGraph(), _get_capture_stream(self._device)
        with _CAPTURE_LOCK, th.cuda.device(self._device), ExitStack() as stack:
            if gc.isenabled():
                gc.disable()  # freeing another model's graph would break this capture
                stack.callback(gc.enable)
            # Torch frees a stream's cuBLAS workspace with any graph that was captured on it. With none cached, each
            # graph allocates its own from its private pool.
            th._C._cuda_clearCublasWorkspaces()
            stack.callback(th._C._cuda_clearCublasWorkspaces)
            stack.callback(th.cuda.set_stream, th.cuda.current_stream())  # a failed capture doesn't restore it
            with th.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                self._run_eagerly()
        return graph


def _flatten(tensors: Sequence[th.Tensor]) -> th.Tensor:
    return th.cat([tensor.ravel() for tensor in tensors])


def _is_close(actual: th.Tensor, expected: th.Tensor) -> bool:
    """Compare in norm: cuDNN's sums are not deterministic, and Adam amplifies that for a few tiny gradients."""
    actual, expected = (tensor.double().nan_to_num(0.0, 0.0, 0.0) for tensor in (actual, expected))
    return bool((actual - expected).norm() <= TOLERANCE * expected.norm())
