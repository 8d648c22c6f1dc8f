"""The learner for any torch module, optimizer and device."""

from collections.abc import Callable

import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.common.utils import polyak_update
from stable_baselines3.dqn.policies import DQNPolicy
from torch.optim.adam import adam

from sb3_accelq.dqn.array_ops import Array
from sb3_accelq.dqn.learners.base import Learner
from sb3_accelq.dqn.learners.change_detection import compute_checksum
from sb3_accelq.dqn.learners.requirements import UnsupportedError, require_standard_adam
from sb3_accelq.dqn.networks.extractors import IMAGE_EXTRACTORS
from sb3_accelq.dqn.networks.q_network import ExtendedQNetwork, find_head
from sb3_accelq.dqn.networks.robust_normalization import RobustNormalizer
from sb3_accelq.dqn.networks.value_heads import ValueHead
from sb3_accelq.spaces.tree import Observation, map_leaves

MIN_CHANNELS_LAST_BATCH = 128  # on a GPU, fewer images don't repay the reordering


class TorchLearner(Learner):
    """Learner that calls the policy's modules, and uses autograd. `Learner` documents its methods.

    :param policy: the policy
    :param reason: why no faster learner is used
    """

    def __init__(self, policy: DQNPolicy, reason: str = "") -> None:
        super().__init__(policy)
        if not self.head.has_own_loss:  # which would need the last layer's outputs
            self.head = ValueHead(self.action_encoder)  # the network has applied its own
        self._device, self._reason, self._outputs = policy.device, reason, th.empty(0)
        # Other extractors may call `view`, which needs the standard memory format.
        self._reads_images = type(getattr(policy.q_net, "features_extractor", None)) in IMAGE_EXTRACTORS
        has_standard_forward = all(
            type(network).forward is ExtendedQNetwork.forward
            and "forward" not in vars(network)
            and not network._forward_hooks
            for network in (policy.q_net, policy.q_net_target)
        )
        is_robust = isinstance(self.normalizer, RobustNormalizer)
        self._forward_args = (True,) if has_standard_forward and is_robust else ()  # its argument `normalized`
        self._fuses_adam = self._device.type in ("cpu", "cuda") and all(p.is_contiguous() for p in self.parameters)
        try:
            require_standard_adam(policy.optimizer, policy.q_net)
        except UnsupportedError:
            self._fuses_adam = False
        if self._fuses_adam:  # otherwise the optimizer's own step runs, and nothing is bound to it
            self.snapshot_optimizer()

    def __repr__(self) -> str:
        return super().__repr__() + (self._reason and f", because {self._reason}")

    def set_training(self, mode: bool) -> None:
        """See `Learner.set_training`. A custom module may override `train`, so it is called."""
        if any(attributes.get("training", mode) != mode for attributes in self._module_attributes):
            self.policy.set_training_mode(mode)

    def asarray(self, array: Array) -> th.Tensor:
        """See `Learner.asarray`."""
        return th.as_tensor(array, device=self._device)

    def to_numpy(self, array: Array) -> np.ndarray:
        """See `Learner.to_numpy`."""
        return array if isinstance(array, np.ndarray) else array.cpu().numpy()

    def compute_outputs(self, observations: Observation, target: bool = False) -> th.Tensor:
        """See `Learner.compute_outputs`."""
        if not target:
            self.set_training(False)
        with th.no_grad():
            network = self.policy.q_net_target if target else self.policy.q_net
            return self._extract_outputs(network, lambda: network(self._to_tensors(observations), *self._forward_args))

    def compute_head_inputs(self, observations: Observation, layer: th.nn.Linear) -> np.ndarray:
        """See `Learner.compute_head_inputs`."""
        inputs: list[th.Tensor] = []
        with layer.register_forward_pre_hook(lambda _, args: inputs.append(args[0])):
            self.compute_outputs(observations)
        return self.to_numpy(inputs[0])

    def forward(self, observations: Observation) -> th.Tensor:
        """See `Learner.forward`."""
        self.set_training(True)
        tensors = self._to_tensors(observations)
        self._outputs = self._extract_outputs(self.policy.q_net, lambda: self._run_online_network(tensors))
        return self._outputs.detach()

    def apply_gradient_step(self, grad_outputs: th.Tensor, max_grad_norm: float) -> th.Tensor:
        """See `Learner.apply_gradient_step`. With standard Adam, it never waits for the device."""
        outputs, self._outputs, optimizer = self._outputs, th.empty(0), self.policy.optimizer
        optimizer.zero_grad()
        self._backward(outputs, grad_outputs)
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        if not (self._fuses_adam and len(gradients) == len(self.parameters)):
            if not any(p.grad is not None for group in optimizer.param_groups for p in group["params"]):
                raise ValueError("The policy's optimizer holds none of q_net's parameters: create a new optimizer")
            norm = th.nn.utils.clip_grad_norm_(self.parameters, max_grad_norm)
            if norm.isfinite():
                optimizer.step()
            return norm
        if self._device.type == "cpu":  # where dot products are faster
            norm = th.stack([th.dot(gradient.ravel(), gradient.ravel()) for gradient in gradients]).sum().sqrt()
        else:
            norm = th.nn.utils.get_total_norm(gradients)
        self._apply_fused_adam(gradients, ((norm + 1e-6) / max_grad_norm).clamp(min=1.0), (~norm.isfinite()).float())
        return norm

    def get_flat_parameters(self, target: bool = False) -> th.Tensor:
        """See `Learner.get_flat_parameters`."""
        return th.cat([p.detach().ravel() for p in (self.target_parameters if target else self.dense_parameters)])

    def set_target_parameters(self, parameters: th.Tensor) -> None:
        """See `Learner.set_target_parameters`."""
        copy_flat_values(parameters, [parameter.detach() for parameter in self.target_parameters])

    def compute_checksums(self) -> tuple[int, int]:
        """See `Learner.compute_checksums`."""
        if self._device.type == "cpu":
            online, target = (
                hash(tuple(compute_checksum(p.detach().float().numpy().ravel()) for p in parameters))
                for parameters in (self.dense_parameters, self.target_parameters)
            )
            return online, target
        words = (self.get_flat_parameters(target).float().view(th.int32) for target in (False, True))
        sums = [(each * th.arange(1, 2 * len(each), 2, device=self._device)).sum() for each in words]
        return tuple(th.stack(sums).tolist())

    def polyak(self, tau: float) -> None:
        """See `Learner.polyak`."""
        polyak_update(self.dense_parameters, self.target_parameters, tau)

    def _extract_outputs(self, network: th.nn.Module, run_network: Callable[[], th.Tensor]) -> th.Tensor:
        """Run a network, and return what `self.head` decodes."""
        if self.head.has_own_loss:
            outputs: list[th.Tensor] = []
            with find_head(network).register_forward_pre_hook(lambda _, args: outputs.append(args[0])):
                run_network()
            return outputs[0]
        q_values = run_network()
        return q_values if self.normalizer is None or self._forward_args else self.normalizer.encode_values(q_values)

    def _to_tensors(self, observations: Observation) -> PyTorchObs:
        tensors = map_leaves(self.asarray, observations)
        if self._reads_images and (tensors.is_cpu or len(tensors) >= MIN_CHANNELS_LAST_BATCH):
            return tensors.contiguous(memory_format=th.channels_last)
        return tensors

    def _run_online_network(self, tensors: PyTorchObs) -> th.Tensor:
        return self.policy.q_net(tensors, *self._forward_args)

    def _backward(self, outputs: th.Tensor, grad_outputs: th.Tensor) -> None:
        # Autograd's own thread for a GPU costs a context switch, and cuBLAS warns there.
        with th.autograd.set_multithreading_enabled(False):
            outputs.backward(grad_outputs)

    def _get_learning_rate(self) -> float | th.Tensor:
        return self.policy.optimizer.param_groups[0]["lr"]

    @th.no_grad()
    def _apply_fused_adam(self, gradients: list[th.Tensor], divisor: th.Tensor, skip: th.Tensor) -> None:
        """Call torch's fused kernel directly, so that the saved optimizer stays as the user configured it."""
        group, states = self.policy.optimizer.param_groups[0], self.get_adam_states()
        means, squares, steps = ([state[key] for state in states] for key in ("exp_avg", "exp_avg_sq", "step"))
        options = {key: group[key] for key in ("eps", "weight_decay", "decoupled_weight_decay")}
        options.update(beta1=group["betas"][0], beta2=group["betas"][1], amsgrad=False, maximize=False)
        options.update(lr=self._get_learning_rate(), grad_scale=divisor, found_inf=skip)
        adam(list(self.parameters), gradients, means, squares, [], steps, fused=True, **options)


def copy_flat_values(values: th.Tensor, tensors: list[th.Tensor]) -> None:
    """Copy consecutive parts of a vector into tensors.

    :param values: (total size of `tensors`,)
    :param tensors: the destinations
    """
    for tensor, chunk in zip(tensors, values.split([tensor.numel() for tensor in tensors]), strict=True):
        tensor.copy_(chunk.view(tensor.shape))
