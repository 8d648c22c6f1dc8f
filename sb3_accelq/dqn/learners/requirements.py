"""Checks that a policy is standard enough for a learner that bypasses its modules or its optimizer."""

import torch as th
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.dqn.policies import QNetwork
from torch import nn

from sb3_accelq.dqn.learners.change_detection import ADAM_VARIANTS, GLOBAL_HOOKS, HOOKS
from sb3_accelq.dqn.networks.extractors import (
    DICT_EXTRACTORS,
    IMAGE_EXTRACTORS,
    EmbeddingExtractor,
    FlattenAndPool,
    GridCNN,
)
from sb3_accelq.dqn.networks.normalization import ObservationNormalizer, PopArtNormalizer
from sb3_accelq.dqn.networks.q_network import ExtendedQNetwork
from sb3_accelq.dqn.networks.robust_normalization import QuantileNormalizer, RobustNormalizer
from sb3_accelq.dqn.networks.value_heads import ValueHead

# Modules whose forward pass is a fixed, deterministic sequence of tensor operations.
STATIC_MODULES = {
    *(QNetwork, ExtendedQNetwork, FlattenExtractor, EmbeddingExtractor, GridCNN, *DICT_EXTRACTORS, *IMAGE_EXTRACTORS),
    *(PopArtNormalizer, ObservationNormalizer, RobustNormalizer, QuantileNormalizer, FlattenAndPool),
    *(nn.Sequential, nn.ModuleDict, nn.ModuleList, nn.Flatten, nn.Identity, nn.Linear, nn.Conv2d, nn.LayerNorm),
    *(nn.ReLU, nn.LeakyReLU, nn.ELU, nn.Tanh, nn.Sigmoid, nn.SiLU, nn.GELU, nn.Mish),
}


class UnsupportedError(Exception):
    """A learner cannot run a policy. The message is a clause that gives the reason."""


def require_static_network(network: nn.Module) -> None:
    """Require heads and modules of `STATIC_MODULES` only, without hooks, on contiguous float32 parameters.

    :param network: the online or the target network
    :raises UnsupportedError: otherwise
    """
    for module in network.modules():
        if type(module) not in STATIC_MODULES and type(module).forward is not ValueHead.forward:
            raise UnsupportedError(f"the network has a {type(module).__name__}")
        if "forward" in vars(module) or any(getattr(module, name) for name in HOOKS) or any(GLOBAL_HOOKS):
            raise UnsupportedError(f"a {type(module).__name__} has a hook or a replaced forward method")
    for name, parameter in network.named_parameters():
        if parameter.dtype != th.float32 or not parameter.is_contiguous():
            raise UnsupportedError(f"{name} is not a contiguous float32 tensor")


def require_standard_adam(optimizer: th.optim.Optimizer, network: nn.Module) -> None:
    """Require Adam or AdamW over exactly this network, with nothing that depends on its `step` method.

    :param optimizer: the policy's optimizer
    :param network: the online network
    :raises UnsupportedError: otherwise
    """
    if type(optimizer) not in (th.optim.Adam, th.optim.AdamW):
        raise UnsupportedError(f"the optimizer is {type(optimizer).__name__}")
    group, *other_groups = optimizer.param_groups
    if other_groups or list(map(id, group["params"])) != list(map(id, network.parameters())):
        raise UnsupportedError("the optimizer doesn't hold the Q-network's parameters as one group")
    if variants := [option for option in ADAM_VARIANTS if group[option]]:
        raise UnsupportedError(f"the optimizer has {variants[0]}=True")
    if "step" in vars(optimizer) or optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        raise UnsupportedError("the optimizer has a hook or a replaced step method")
    for name, parameter in network.named_parameters():
        if not parameter.requires_grad or parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
            raise UnsupportedError(f"{name} is frozen or has a hook")
