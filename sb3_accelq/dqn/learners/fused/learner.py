"""Binding of a policy's networks and Adam state to the flat arrays of the kernels."""

import math
from collections.abc import Iterable
from weakref import WeakValueDictionary

import numpy as np
import torch as th
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_accelq.compilation import compiler
from sb3_accelq.dqn.learners.base import Learner
from sb3_accelq.dqn.learners.change_detection import compute_checksum
from sb3_accelq.dqn.learners.fused.encoders import EmbeddingEncoder, ForwardPass, allocate_float32, create_encoder
from sb3_accelq.dqn.learners.fused.layout import create_layout
from sb3_accelq.dqn.learners.requirements import UnsupportedError, require_standard_adam
from sb3_accelq.dqn.networks.q_network import find_head, get_action_encoder, list_dense_parameters
from sb3_accelq.dqn.networks.value_heads import DuelingHead, ValueHead
from sb3_accelq.kernels import mlp, optimizer
from sb3_accelq.kernels.linking import call_kernel
from sb3_accelq.kernels.matmul import LANES
from sb3_accelq.kernels.thread_pool import SERIAL_QUEUE, ParallelismAutotuner, get_task_queue
from sb3_accelq.spaces.tree import Observation

_NO_TAPES = allocate_float32(0, 0, 0)
_FLAT_ARRAYS: WeakValueDictionary[int, np.ndarray] = WeakValueDictionary()  # by address


@th.inference_mode(False)  # tensors created in inference mode could never be trained
def _flatten_tensors(tensors: Iterable[th.Tensor]) -> np.ndarray:
    """Make the tensors views of one flat array. An existing array is reused, since users may hold views of it."""
    tensors = list(tensors)
    sizes = [tensor.numel() for tensor in tensors]
    first, starts = tensors[0].data_ptr(), np.cumsum([0, *sizes[:-1]])
    is_contiguous = [tensor.data_ptr() for tensor in tensors] == (first + 4 * starts).tolist()
    if is_contiguous and (flat := _FLAT_ARRAYS.get(first)) is not None and len(flat) == sum(sizes):
        return flat
    flat = allocate_float32(sum(sizes))
    _FLAT_ARRAYS[flat.ctypes.data] = flat
    for tensor, chunk in zip(tensors, np.split(flat, starts[1:]), strict=True):
        tensor.data = th.from_numpy(chunk).view(tensor.shape).copy_(tensor.data)
    return flat


@compiler("kernels")
def _find_best_outputs(
    queue: np.ndarray,
    layers: np.ndarray,
    tapes: np.ndarray,
    parameters: np.ndarray,
    features: np.ndarray,
    output_count: int,
    indices: np.ndarray,
) -> None:
    """Write the index of the largest of each sample's first `output_count` outputs into `indices`."""
    outputs = call_kernel(mlp.forward, (queue, layers, tapes, parameters, features, parameters, features[:0]))
    for row in range(len(indices)):
        best = 0
        for column in range(1, output_count):
            best = column if outputs[row, column] > outputs[row, best] else best
        indices[row] = best


class FusedLearner(Learner):
    """Learner that trains a standard MLP or CNN with Adam on the CPU, with no torch call in a gradient step.

    The policy's parameters become views of flat arrays, so torch sees every update.

    :param policy: the policy to evaluate and train in place
    :raises UnsupportedError: if the kernels cannot run the policy's networks or optimizer
    """

    xp = np
    owns_gradients = True

    def __init__(self, policy: DQNPolicy) -> None:
        network, target = policy.q_net, policy.q_net_target
        layout = create_layout(network)
        head = find_head(network, get_action_encoder(policy))
        if not all(map(np.array_equal, layout, create_layout(target))) or type(network.q_net[-1]) is not type(
            target.q_net[-1]
        ):
            raise UnsupportedError("the online and target networks have different layers")
        parameters, target_parameters = list_dense_parameters(network), list_dense_parameters(target)
        if {*map(id, parameters)} & {*map(id, target_parameters)}:
            raise UnsupportedError("the online and target networks share parameters")
        overrides = ({"decode", "backpropagate"} & vars(base).keys() for base in type(head).__mro__)
        if "backpropagate" not in next(filter(None, overrides)):
            raise UnsupportedError(f"{type(head).__name__} overrides decode without backpropagate")
        if (width := layout.layers[-1, mlp.OUTPUTS]) != head.output_size:
            raise ValueError(
                f"The action space requires {head.output_size} outputs in the last linear layer, got {width}"
            )
        require_standard_adam(policy.optimizer, network)
        if len({float(policy.optimizer.state.get(p, {}).get("step", 0)) for p in parameters}) > 1:
            raise UnsupportedError("Adam's step count differs between parameters")
        self.layers, self.in_features = layout.layers, int(layout.layers[0, mlp.INPUTS])
        self.encoder = create_encoder(network, layout)
        self.online, self.target = _flatten_tensors(parameters), _flatten_tensors(target_parameters)
        self._tapes, self.autotuner = _NO_TAPES, ParallelismAutotuner()
        self._adam_state: tuple[np.ndarray, ...] | None = None
        super().__init__(policy)
        self._outputs_rank_actions = self.action_encoder.is_identity and type(self.head) in (ValueHead, DuelingHead)
        self.snapshot_optimizer()

    def asarray(self, array: np.ndarray) -> np.ndarray:
        """See `Learner.asarray`."""
        return array

    to_numpy = asarray

    def compute_outputs(self, observations: Observation, target: bool = False) -> np.ndarray:
        """See `Learner.compute_outputs`."""
        return self._run_forward((self.target if target else self.online, observations), None, False)

    def compute_head_inputs(self, observations: Observation, layer: th.nn.Linear) -> np.ndarray:
        """See `Learner.compute_head_inputs`."""
        count, stop = len(self.forward(observations)), self.layers[-1, mlp.FIRST_UNIT]
        units = self._tapes[: -(-count // LANES), mlp.VALUES, (stop - layer.in_features) * LANES : stop * LANES]
        return units.reshape(len(units), -1, LANES).transpose(0, 2, 1).reshape(-1, layer.in_features)[:count]

    def forward(self, observations: Observation) -> np.ndarray:
        """See `Learner.forward`."""
        return self._run_forward((self.online, observations), None, True)

    def forward_with_target(
        self, observations: Observation, next_observations: Observation
    ) -> tuple[np.ndarray, np.ndarray]:
        """See `Learner.forward_with_target`."""
        self.autotuner.begin_step()
        outputs = self._run_forward((self.online, observations), (self.target, next_observations), True)
        return outputs[: self._recorded_count], outputs[self._recorded_count :]

    def encode_features(
        self, first: ForwardPass, second: ForwardPass | None, record: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Call `FlattenEncoder.forward`, and check that the first layer fits its result."""
        features, features2 = self.encoder.forward(first, second, record)
        if features.shape[1] != self.in_features:  # the encoder gives both passes the same width
            raise ValueError(f"Expected {self.in_features} features per observation, got {features.shape[1]}")
        return features, features2

    def _run_forward(self, first: ForwardPass, second: ForwardPass | None, record: bool) -> np.ndarray:
        features, features2 = self.encode_features(first, second, record)
        if record:
            self._recorded_count = len(features)
        tapes = self.reserve_tapes(len(features)) if record else _NO_TAPES
        queue = get_task_queue(len(features) * len(self.online))
        return mlp.forward(queue, self.layers, tapes, first[0], features, (second or first)[0], features2)

    def apply_gradient_step(self, grad_outputs: np.ndarray, max_grad_norm: float) -> float:
        """See `Learner.apply_gradient_step`."""
        state, options = self.get_adam_arguments()
        queue = get_task_queue(len(grad_outputs) * len(self.online) * self.autotuner.is_parallel)
        mlp.backward(queue, self.layers, self._tapes, self.online, grad_outputs, state[0], self.encoder.grad_features)
        self.encoder.backward(self.online, state[0])
        norm = optimizer.apply_clipped_step(queue, self.online, state, options, float(max_grad_norm))
        if isinstance(self.encoder, EmbeddingEncoder) and math.isfinite(norm):
            self.encoder.update_table(self.policy.optimizer.state[self.parameters[0]]["exp_avg_sq"].numpy(), options)
        self.autotuner.end_step()
        return norm

    def begin_steps(self, batch_size: int) -> tuple[np.ndarray, np.ndarray]:
        """Start the autotuner's timer.

        :param batch_size: transitions in each gradient step
        :return: the task queues of the forward and the backward pass
        """
        self.autotuner.begin_step()
        queue = get_task_queue(batch_size * len(self.online))
        return queue, queue if self.autotuner.is_parallel else SERIAL_QUEUE

    def reserve_tapes(self, batch_size: int) -> np.ndarray:
        """Get the storage that records a forward pass.

        :param batch_size: its number of samples
        :return: (block_count or more, *tape_shape)
        """
        if len(self._tapes) * LANES < batch_size:
            self._tapes = allocate_float32(-(-batch_size // LANES), *mlp.get_tape_shape(self.layers))
            self._tapes[:] = 0  # the kernels read the padding too
        return self._tapes

    def get_adam_arguments(self) -> tuple[tuple[np.ndarray, ...], tuple[float, ...]]:
        """Read the optimizer.

        :return: the arguments `state` and `options` of `apply_clipped_step`
        """
        group = self.policy.optimizer.param_groups[0]
        decays = (0, group["weight_decay"]) if group["decoupled_weight_decay"] else (group["weight_decay"], 0)
        options = tuple(map(float, (group["lr"], *group["betas"], group["eps"], *decays)))
        return self._adam_state or self._bind_adam_state(), options

    def select_greedy_actions(
        self, observations: Observation, masks: np.ndarray | None, parameters: np.ndarray | None
    ) -> np.ndarray:
        """See `Learner.select_greedy_actions`."""
        parameters = self.online if parameters is None or len(parameters) != len(self.online) else parameters
        if masks is not None or not self._outputs_rank_actions:
            outputs = self._run_forward((parameters, observations), None, False)
            return self.head.select_greedy(self.head.compute_scores(outputs), masks)
        features = self.encode_features((parameters, observations), None, False)[0]
        queue, actions = get_task_queue(len(features) * len(parameters)), np.empty(len(features), np.int64)
        _find_best_outputs(queue, self.layers, _NO_TAPES, parameters, features, self.action_encoder.n_values, actions)
        return actions

    def get_flat_parameters(self, target: bool = False) -> np.ndarray:
        """See `Learner.get_flat_parameters`."""
        return (self.target if target else self.online).copy()

    def set_target_parameters(self, parameters: np.ndarray) -> None:
        """See `Learner.set_target_parameters`."""
        self.target[:] = parameters

    def compute_checksums(self) -> tuple[int, int]:
        """See `Learner.compute_checksums`."""
        return compute_checksum(self.online), compute_checksum(self.target)

    def polyak(self, tau: float) -> None:
        """See `Learner.polyak`."""
        if tau == 1:
            self.set_target_parameters(self.online)
        else:
            optimizer.update_polyak(self.target, self.online, tau)

    @th.inference_mode(False)
    def _bind_adam_state(self) -> tuple[np.ndarray, ...]:
        """Flatten the gradients and Adam's state. Deferred to the first step, so inference allocates neither."""
        states = self.get_adam_states()[-len(self.dense_parameters) :]  # an embedding table comes first
        for parameter in self.dense_parameters:
            parameter.grad = th.zeros_like(parameter)
        gradient = _flatten_tensors(parameter.grad for parameter in self.dense_parameters)  # type: ignore[misc]
        moments = (_flatten_tensors(state[key] for state in states) for key in ("exp_avg", "exp_avg_sq", "step"))
        self._adam_state = (gradient, *moments)
        self.snapshot_optimizer()
        return self._adam_state
