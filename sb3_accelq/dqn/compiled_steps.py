"""Several gradient steps of the fused MLP in one compiled call, which can run on a worker thread."""

import math
import os
import threading
from weakref import WeakSet

import numpy as np

from sb3_accelq.compilation import compiler
from sb3_accelq.dqn.array_ops import ARRAY_DEPENDENCIES
from sb3_accelq.dqn.gradient_step import Objective, StepMetrics
from sb3_accelq.dqn.learners.base import Learner
from sb3_accelq.dqn.learners.fused.encoders import FlattenEncoder
from sb3_accelq.dqn.learners.fused.learner import FusedLearner
from sb3_accelq.dqn.losses.td import compute_td_loss, scale_rewards
from sb3_accelq.dqn.networks.normalization import ValueTransform
from sb3_accelq.dqn.networks.value_heads import DuelingHead, ValueHead, backpropagate_dueling, decode_dueling
from sb3_accelq.kernels import mlp, optimizer
from sb3_accelq.kernels.linking import call_kernel
from sb3_accelq.kernels.task_queue import ARGUMENT_WORDS, background_task, wait_for_task
from sb3_accelq.kernels.thread_pool import SERIAL_QUEUE, get_background_queue
from sb3_accelq.replay import Batch

MAX_STEP_COUNT = 32
MAX_WORK = 500_000_000  # multiplications per pass over a call's rows, which keeps the response to Ctrl-C prompt
MAX_FEATURE_COUNT = 64_000  # over a call's rows, so that they stay in the cache

_kernel = compiler("kernels", "dqn/networks/value_heads.py", *ARRAY_DEPENDENCIES)
_NO_MASKS, _NO_CONTINUES = np.empty((0, 0), bool), np.empty((0, 0), np.float32)
_METRIC_COUNT = len(StepMetrics._fields)


def get_max_step_count(learner: Learner, batch_size: int) -> int:
    """Get the number of gradient steps that one `CompiledSteps` should take at most.

    :param learner: any learner
    :param batch_size: transitions in each step
    :return: 0 unless the learner runs an MLP with a built-in head on the kernels
    """
    if type(learner) is not FusedLearner or type(learner.encoder) is not FlattenEncoder:
        return 0
    if type(learner.head) not in (ValueHead, DuelingHead):
        return 0
    limits = MAX_WORK // len(learner.online), MAX_FEATURE_COUNT // learner.in_features
    return max(min(min(limits) // batch_size, MAX_STEP_COUNT), 1)


class CompiledSteps:
    """The equivalent of `step_count` calls of `take_gradient_step`. It reads no object but the learner's arrays.

    :param learner: one that `get_max_step_count` accepts
    :param batch: all steps' transitions or sequences, with encoded actions and rewards in the user's units
    :param step_count: number of gradient steps, each of which takes an equal part of the batch
    :param batch_size: transitions that each step trains on
    """

    def __init__(self, learner: FusedLearner, batch: Batch, step_count: int, batch_size: int) -> None:
        self._lock, self._is_posted = threading.Lock(), False
        batch_size = batch_size if step_count > 1 else len(batch.weights)  # a custom buffer may return any number
        self._learner, self._batch_size = learner, batch_size
        self._metrics, self._errors = np.empty((step_count, _METRIC_COUNT + 1)), np.empty(batch_size, np.float32)
        self._batch = (
            *learner.encode_features(
                (learner.online, batch.observations), (learner.target, batch.next_observations), False
            ),
            batch.actions if batch.sequence_actions is None else batch.sequence_actions,
            batch.rewards,
            batch.discounts,
            batch.weights,
            _NO_MASKS if batch.masks is None else batch.masks,
            _NO_MASKS if batch.next_masks is None else batch.next_masks,
            _NO_CONTINUES if batch.continues is None else batch.continues,
        )

    def start(self, objective: Objective, transform: ValueTransform, in_background: bool) -> None:
        """Take the steps, or hand them to a worker thread. The learner must not be used until `finish` returns.

        :param objective: the steps' constants
        :param transform: the current value transform
        :param in_background: whether the caller has other work to do meanwhile
        """
        learner, head, work = self._learner, self._learner.head, self._batch_size * len(self._learner.online)
        self._queue = get_background_queue(work) if in_background else SERIAL_QUEUE
        is_timed = self._queue is SERIAL_QUEUE
        queues = learner.begin_steps(self._batch_size) if is_timed else (SERIAL_QUEUE, SERIAL_QUEUE)
        network = learner.layers, learner.reserve_tapes(self._batch_size), learner.online, learner.target
        flags = type(head) is DuelingHead, bool(objective.double_q)
        constants = *objective.get_loss_options(len(self._batch[-1]) > 0), objective.max_grad_norm
        scalars = tuple(map(float, constants)), (transform.scale, transform.offset, transform.offset_rate)
        outputs = self._metrics, self._errors
        # A worker thread borrows these arrays, so they are kept until it has finished.
        self._arguments = queues, network, learner.get_adam_arguments(), head.branch_offsets, flags, *scalars
        self._storage = np.empty(ARGUMENT_WORDS, np.int64)
        self._is_posted = _start_steps(self._queue, self._storage, (*self._arguments, self._batch, outputs))
        if self._is_posted:
            _POSTED.add(self)
        if is_timed:
            learner.autotuner.end_step(len(self._metrics))

    def finish(self) -> tuple[list[StepMetrics], np.ndarray, float]:
        """Wait for the steps, and take them on this thread if no worker has begun.

        :return: each step's metrics, the last step's TD errors (batch_size,), and the new value offset
        """
        self._wait()
        rows = self._metrics.tolist()
        return [StepMetrics._make(row[:-1]) for row in rows], self._errors, rows[-1][-1]

    def _wait(self) -> None:
        with self._lock:
            if self._is_posted:
                self._is_posted = False
                _POSTED.discard(self)
                wait_for_task(self._queue)

    __del__ = _wait  # the arrays must outlive the worker's use of them, even after a forced interrupt


def _wait_for_posted_steps() -> None:
    for steps in list(_POSTED):
        steps._wait()


_POSTED: WeakSet[CompiledSteps] = WeakSet()
if hasattr(os, "register_at_fork"):  # a forked child has no worker that could finish them
    os.register_at_fork(before=_wait_for_posted_steps)


@_kernel
def _select_rows(array: np.ndarray, step: int, step_count: int, width: int, row_count: int) -> np.ndarray:
    """Copy the first rows of one step from an array whose rows are laid out as (positions, step_count, width)."""
    result = np.empty((row_count, *array.shape[1:]), array.dtype)
    source, destination, row_size = array.reshape(-1), result.reshape(-1), array.size // len(array)
    for first_row in range(0, row_count, width):
        part = source[(first_row * step_count + step * width) * row_size :]
        output = destination[first_row * row_size : (first_row + width) * row_size]
        for index in range(len(output)):
            output[index] = part[index]
    return result


@_kernel
def _mask_scores(scores: np.ndarray, masks: np.ndarray, step: int, step_count: int, width: int) -> np.ndarray:
    if not len(masks):
        return scores
    result, masks = scores.copy(), _select_rows(masks, step, step_count, width, len(scores))
    for row in range(len(masks)):
        for column in range(masks.shape[1]):
            result[row, column] = result[row, column] if masks[row, column] else -math.inf
    return result


def _take_steps(
    _: int,
    queues: tuple,
    network: tuple,
    adam: tuple,
    offsets: np.ndarray,
    flags: tuple[bool, bool],
    constants: tuple,
    transform: tuple[float, float, float],
    batch: tuple,
    results: tuple[np.ndarray, np.ndarray],
) -> None:
    """Write each step's metrics and resulting value offset into `results[0]`, and the TD errors into `results[1]`."""
    (layers, tapes, online, target), (is_dueling, double_q), (scale, offset, offset_rate) = network, flags, transform
    all_features, all_next_features, all_actions, all_rewards, all_discounts, all_weights = batch[:6]
    (masks, next_masks, all_continues), count, batch_size = batch[6:], len(results[0]), len(results[1])
    length = max(len(all_continues), 1)
    width, no_rows = len(all_rewards) // (count * length), all_features[:0]
    for step in range(count):
        features = _select_rows(all_features, step, count, width, batch_size)
        weights = _select_rows(all_weights, step, count, width, batch_size)
        next_features = _select_rows(all_next_features, step, count, width, length * width)
        actions = _select_rows(all_actions, step, count, width, length * width)
        rewards = _select_rows(all_rewards, step, count, width, length * width)
        discounts = _select_rows(all_discounts, step, count, width, length * width)
        continues = _select_rows(all_continues.ravel(), step, count, width, length * width) if length > 1 else rewards
        both = call_kernel(mlp.forward, (queues[0], layers, tapes, online, features, target, next_features))
        outputs, next_outputs = both[:batch_size], both[batch_size:]
        selector_outputs = next_outputs
        if double_q:
            selector_outputs = call_kernel(
                mlp.forward, (queues[0], layers, tapes[:0], online, next_features, online, no_rows)
            )
        q_values = call_kernel(decode_dueling, (both, offsets)) if is_dueling else both
        arrays = (
            q_values[:batch_size],
            q_values[batch_size:],
            _mask_scores(outputs, masks, step, count, width),
            _mask_scores(selector_outputs, next_masks, step, count, width),
            actions[:batch_size],
            scale_rewards(rewards, discounts, scale, offset),
            discounts,
            weights,
            actions,
            continues.reshape(length, width),
            offsets,
        )
        errors, grad_q, metrics = call_kernel(compute_td_loss, arrays + constants[:-1])
        grad_outputs = call_kernel(backpropagate_dueling, (grad_q, offsets)) if is_dueling else grad_q
        call_kernel(mlp.backward, (queues[1], layers, tapes, online, grad_outputs, adam[0][0], no_rows))
        row = results[0][step]
        row[-2] = call_kernel(optimizer.apply_clipped_step, (queues[1], online, adam[0], adam[1], constants[-1]))
        row[0], row[1], row[2], row[3], row[4] = metrics
        if math.isfinite(row[1]):
            offset -= offset_rate * (row[1] * scale)
        row[-1] = offset
        for index in range(batch_size):
            results[1][index] = errors[index]


_run_steps = background_task(_kernel(_take_steps))


@_kernel
def _start_steps(queue: np.ndarray, storage: np.ndarray, arguments: tuple) -> bool:
    return _run_steps(queue, storage, arguments)
