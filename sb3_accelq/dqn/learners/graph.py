"""The torch learner, with action selection and the whole gradient step each replayed as a CUDA graph."""

import threading
import warnings
from collections.abc import Callable, Hashable
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import optree
import torch as th
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_accelq.dqn.learners.base import Learner, UpdateFunction
from sb3_accelq.dqn.learners.cuda_graphs import CudaGraphFunction
from sb3_accelq.dqn.learners.eager import TorchLearner
from sb3_accelq.dqn.learners.requirements import UnsupportedError, require_standard_adam, require_static_network
from sb3_accelq.dqn.networks.extractors import EmbeddingExtractor
from sb3_accelq.dqn.networks.q_network import has_offset
from sb3_accelq.replay import Batch
from sb3_accelq.replay.storage import FrameView
from sb3_accelq.spaces.tree import Observation, get_leaves

MAX_GRAPH_COUNT = 8  # each keeps its memory
MAX_INFERENCE_BATCH = 256  # beyond it, kernel launches are no longer the main cost
_INFERENCE = "inference"
_FAILURES: WeakKeyDictionary[DQNPolicy, str] = WeakKeyDictionary()  # why a policy gets no more graphs


class GraphLearner(TorchLearner):
    """Learner that replays CUDA graphs. After a failed capture or verification, `TorchLearner` replaces it.

    :param policy: the policy
    :raises UnsupportedError: if a graph would freeze a decision that the policy makes in Python
    """

    assembles_frames = True
    set_training = Learner.set_training

    def __init__(self, policy: DQNPolicy) -> None:
        if policy in _FAILURES:
            raise UnsupportedError(_FAILURES[policy])
        for network in (policy.q_net, policy.q_net_target):
            require_static_network(network)
        require_standard_adam(policy.optimizer, policy.q_net)
        if has_offset(policy.observation_space):  # its offsets are copied to the device at every call
            raise UnsupportedError("the observation space doesn't start at 0")
        if isinstance(policy.q_net.features_extractor, EmbeddingExtractor):
            raise UnsupportedError("the gradient of an embedding table may wait for the device")
        super().__init__(policy)
        self._graphs: dict[Hashable, CudaGraphFunction] = {}
        self._lock = threading.Lock()  # a graph has one input buffer
        self._learning_rate: th.Tensor | None = None
        self._frames: th.Tensor | None = None
        self._metrics_class: Any = None

    def is_current(self, policy: DQNPolicy, for_training: bool) -> bool:
        """See `Learner.is_current`."""
        return policy not in _FAILURES and super().is_current(policy, for_training)

    def select_greedy_actions(
        self, observations: Observation, masks: np.ndarray | None, parameters: np.ndarray | None
    ) -> np.ndarray:
        """See `Learner.select_greedy_actions`."""
        if len(next(iter(get_leaves(observations).values()))) > MAX_INFERENCE_BATCH:
            return super().select_greedy_actions(observations, masks, parameters)
        self.set_training(False)

        def compute_scores(tensors: Any) -> list[th.Tensor]:
            return [self.head.compute_scores(self.compute_outputs(tensors))]

        return self.head.select_greedy(self._call_graph(_INFERENCE, compute_scores, observations)[0], masks)

    def run_update(self, update: UpdateFunction, batch: Batch, constants: Hashable) -> tuple[np.ndarray, Any]:
        """See `Learner.run_update`."""
        batch, assemble = self._replace_frames_by_ids(batch)

        def run_on_device(learning_rate: th.Tensor, device_batch: Batch) -> list[Any]:
            self._learning_rate = learning_rate
            errors, metrics = update(self, device_batch.map_observations(assemble), constants)
            self._learning_rate, self._metrics_class = None, type(metrics)
            return [th.cat([errors, th.stack(metrics)]), *(parameter.grad for parameter in self.parameters)]

        if self._metrics_class is None:  # the graphs are about to be bound to Adam's state
            self.get_adam_states()
            self.snapshot_optimizer()
        group, batch_size = self.policy.optimizer.param_groups[0], len(batch.actions)
        key = update, constants, *group["betas"], group["eps"], group["weight_decay"]
        arguments = np.array(group["lr"], np.float32), batch._replace(slots=None)
        result, gradients = self._call_graph(key, run_on_device, *arguments)
        for parameter, gradient in zip(self.parameters, gradients, strict=True):  # a replay assigns nothing
            parameter.grad = gradient
        return result[:batch_size], self._metrics_class(*result[batch_size:].tolist())

    def _replace_frames_by_ids(self, batch: Batch) -> tuple[Batch, Callable[[Any], Any]]:
        """Return the batch to transfer, and a function from its observations to the network's inputs."""
        if not isinstance(batch.observations, FrameView):
            return batch, lambda observations: observations
        store = batch.observations.store
        if (frames := store.get_device_frames(self._device)) is not self._frames:  # the graphs read the old tensor
            self._frames = frames
            self._graphs.clear()
        if frames is None:
            return self._replace_frames_by_ids(batch.map_observations(np.asarray))

        def assemble_frames(ids: th.Tensor) -> th.Tensor:
            return store.arrange_frames(frames.index_select(0, ids.ravel()).unflatten(0, ids.shape), th)

        return batch.map_observations(lambda view: view.ids), assemble_frames

    def _run_online_network(self, tensors: PyTorchObs) -> th.Tensor:
        """Use aliases of the parameters: an output that the user still holds ties the real ones to another stream."""
        network = self.policy.q_net
        self._aliases = {name: parameter.detach().requires_grad_() for name, parameter in network.named_parameters()}
        return th.func.functional_call(network, self._aliases, (tensors, *self._forward_args))

    def _backward(self, outputs: th.Tensor, grad_outputs: th.Tensor) -> None:
        super()._backward(outputs, grad_outputs)
        for parameter, alias in zip(self.parameters, self._aliases.values(), strict=True):
            parameter.grad = alias.grad

    def _get_learning_rate(self) -> float | th.Tensor:
        return super()._get_learning_rate() if self._learning_rate is None else self._learning_rate

    def _call_graph(
        self, key: Hashable, function: Callable[..., Any], *args: Any
    ) -> tuple[np.ndarray, list[th.Tensor]]:
        """Call `function(*args)`, with tensors in place of the arrays in `args`."""
        arrays: list[np.ndarray]
        arrays, structure = optree.tree_flatten(args)  # type: ignore[arg-type]
        signature = key, structure, *((array.shape, array.dtype) for array in arrays)
        with self._lock:
            if (graph := self._graphs.pop(signature, None)) is None:
                state = [] if key == _INFERENCE else self._get_training_state()
                graph = CudaGraphFunction(
                    lambda *flat: function(*structure.unflatten(flat)), arrays, self._device, state
                )
                if len(self._graphs) == MAX_GRAPH_COUNT:
                    del self._graphs[next(iter(self._graphs))]
            self._graphs[signature] = graph  # last, as the most recently used
            result = graph(arrays)
        if graph.failure and self.policy not in _FAILURES:
            _FAILURES[self.policy] = graph.failure
            warnings.warn(f"Continuing with the slower TorchLearner, because {graph.failure}", stacklevel=2)
        return result, graph.device_outputs

    def _get_training_state(self) -> list[list[th.Tensor]]:
        adam_state = ([state[key] for state in self.get_adam_states()] for key in ("exp_avg", "exp_avg_sq", "step"))
        return [[parameter.detach() for parameter in self.parameters], *adam_state]
