"""Detection of the user's changes to the torch objects that a learner is bound to. It runs at every call."""

from itertools import chain
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.dqn.policies import DQNPolicy
from torch import nn
from torch.nn.modules import module as torch_module

from sb3_accelq.compilation import kernel

HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
GLOBAL_HOOKS = [getattr(torch_module, f"_global{name}") for name in HOOKS]
ADAM_VARIANTS = ("amsgrad", "maximize", "differentiable", "capturable")
_OPTIONS = ("negative_slope", "alpha", "approximate", "eps", "stride", "padding", "dilation", "normalize_images")
_OPTION_TYPES = (int, float, str, tuple)
_get_address, _get_values = th.Tensor.data_ptr, dict.values
_get_gradient_options = attrgetter("requires_grad", "_backward_hooks", "_post_accumulate_grad_hooks")
_get_gradient, _get_parameters = attrgetter("grad"), itemgetter("params")


@kernel
def compute_checksum(parameters: np.ndarray) -> int:
    """Compute a checksum that depends on every parameter and on its position.

    :param parameters: (parameter_count,) float32
    :return: the checksum
    """
    words, total = parameters.view(np.uint32), np.uint64(0)
    for index in range(len(words)):
        total += np.uint64(words[index]) * np.uint64(np.uint32(2 * index + 1))
    return total  # type: ignore[return-value]


def describe_structure(policy: DQNPolicy) -> tuple[Any, ...]:
    """Summarize what a policy's state dicts do not record.

    :param policy: the policy
    :return: a value that differs once a layer, a hook, a frozen parameter or the optimizer's class does
    """
    modules, optimizer = list(policy.modules()), policy.optimizer
    hooks = [getattr(module, name) for module in modules for name in HOOKS]
    hooks += optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    gradient_options = [tuple(map(bool, _get_gradient_options(parameter))) for parameter in policy.parameters()]
    hook_count = sum(map(len, hooks)) + sum("forward" in vars(module) for module in modules)
    return repr(policy), type(optimizer), gradient_options, hook_count


class NetworkSnapshot:
    """Detects replaced, added, moved and reconfigured layers, and new hooks.

    :param policy: the policy
    """

    def __init__(self, policy: nn.Module) -> None:
        self._modules = list(policy.modules())  # referenced, so that no new object can reuse an id
        self._tensors = [*policy.parameters(), *policy.buffers()]
        dicts = [vars(module) for module in self._modules]
        registries = [each[name] for each in dicts for name in ("_modules", "_parameters", "_buffers")]
        self._registries = [registry for registry in registries if registry]
        self._counted = [*dicts, *(each[name] for each in dicts for name in HOOKS), *GLOBAL_HOOKS]
        self._options = [
            (each, name) for each in dicts for name in _OPTIONS if isinstance(each.get(name), _OPTION_TYPES)
        ]
        self._state = self._read_state()

    def is_current(self) -> bool:
        """Compare the policy with this snapshot.

        :return: whether it is unchanged
        """
        return self._read_state() == self._state

    def _read_state(self) -> tuple[Any, ...]:
        return (
            sum(map(len, self._counted)),
            [*map(id, chain.from_iterable(map(_get_values, self._registries)))],
            [*map(_get_address, self._tensors)],
            [each[name] for each, name in self._options],
        )


class OptimizerSnapshot:
    """Detects another optimizer, cleared or replaced state, other options, frozen parameters and new hooks.

    :param policy: the policy
    :param parameters: the online network's parameters
    :param owns_gradients: whether to detect a replaced `grad` too
    """

    def __init__(self, policy: DQNPolicy, parameters: list[nn.Parameter], owns_gradients: bool) -> None:
        self._policy, self._parameters, self._owns_gradients = policy, parameters, owns_gradients
        self._objects, self._state = self._read_state()  # referenced, so that no new object can reuse an id

    def is_current(self) -> bool:
        """Compare the optimizer with this snapshot.

        :return: whether it is unchanged
        """
        return self._read_state()[1] == self._state

    def _read_state(self) -> tuple[list[Any], tuple[Any, ...]]:
        optimizer = self._policy.optimizer
        groups = optimizer.param_groups
        objects = [optimizer, *chain.from_iterable(map(_get_parameters, groups))]
        objects += chain.from_iterable(map(_get_values, optimizer.state.values()))
        if self._owns_gradients:
            objects += map(_get_gradient, self._parameters)
        return objects, (
            [*map(id, objects)],
            [*map(_get_gradient_options, self._parameters)],
            [*map(groups[0].get, ADAM_VARIANTS)],
            len(groups),
            len(vars(optimizer)) + len(optimizer._optimizer_step_pre_hooks) + len(optimizer._optimizer_step_post_hooks),
        )
