"""Conversion of a torch Q-network to the tables that the kernels read."""

from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.dqn.policies import QNetwork
from torch import nn

from sb3_accelq.dqn.learners.requirements import UnsupportedError, require_static_network
from sb3_accelq.dqn.networks.extractors import (
    DICT_EXTRACTORS,
    IMAGE_EXTRACTORS,
    EmbeddingExtractor,
    FlattenAndPool,
    GridCNN,
)
from sb3_accelq.dqn.networks.q_network import list_dense_parameters
from sb3_accelq.dqn.networks.value_heads import ValueHead
from sb3_accelq.kernels import activations, mlp
from sb3_accelq.kernels.matmul import LANES

ACTIVATIONS = {
    nn.ReLU: activations.RELU,
    nn.LeakyReLU: activations.LEAKY_RELU,
    nn.ELU: activations.ELU,
    nn.Tanh: activations.TANH,
    nn.Sigmoid: activations.SIGMOID,
    nn.SiLU: activations.SILU,
    nn.GELU: activations.GELU,
}


class Layout(NamedTuple):
    """Structure of a Q-network, as integer tables.

    :param layers: (layer_count, 7) layer table of `kernels.mlp`
    :param conv_sizes: `layers` of `kernels.convolution` or `sizes` of `kernels.grid_convolution`; empty for an MLP
    :param conv_indices: `orders` or `indices` of the same module; empty for an MLP
    """

    layers: np.ndarray
    conv_sizes: np.ndarray
    conv_indices: np.ndarray


def create_layout(network: nn.Module) -> Layout:
    """Create the layout of an MLP on the CPU, with or without a supported CNN before it.

    :param network: the online or the target Q-network
    :return: the kernels' tables
    :raises UnsupportedError: if the kernels cannot run the network
    """
    require_static_network(network)
    if not isinstance(network, QNetwork) or type(network.q_net) is not nn.Sequential:
        raise UnsupportedError("the network is not a QNetwork whose q_net is an nn.Sequential")
    if not all(parameter.is_cpu and not parameter.is_shared() for parameter in network.parameters()):
        raise UnsupportedError("the network's parameters are in shared memory or not on the CPU")
    extractor: Any = network.features_extractor
    shape: Any = network.observation_space.shape
    if type(extractor) in IMAGE_EXTRACTORS and type(extractor.cnn) is type(extractor.linear) is nn.Sequential:
        convs, dense = list(extractor.cnn), [*extractor.linear, *network.q_net]
        tables = _create_conv_tables(convs, shape)
    elif type(extractor) is GridCNN:
        convs, dense = [extractor.cnn], list(network.q_net)
        units = np.arange(np.prod(shape)).reshape(1, *shape)
        tables = _create_grid_tables(extractor.cnn, extractor.move_channels_first(units, np)[0])
    else:
        parts = extractor.extractors.values() if type(extractor) in DICT_EXTRACTORS else [extractor]
        convs, dense = [], list(network.q_net)
        only_flattens = all(type(part) in (FlattenExtractor, nn.Flatten) for part in parts)
        only_flattens |= type(extractor) is EmbeddingExtractor
        tables = (np.empty(0), np.empty(0)) if only_flattens else None
    layers = _create_mlp_table(dense, _count_parameters(convs))
    dense_count = sum(parameter.numel() for parameter in list_dense_parameters(network))
    if not (layers and tables and _count_parameters(convs + dense) == dense_count):
        raise UnsupportedError(f"the kernels do not support this {'q_net' if tables else 'features_extractor'}")
    return Layout(np.array(layers), *tables)


def _count_parameters(modules: list[nn.Module]) -> int:
    return sum(parameter.numel() for module in modules for parameter in module.parameters())


def _create_mlp_table(modules: list[nn.Module], offset: int) -> list[list[int]] | None:
    """Return the rows of the layer table, whose parameters start at `offset`, or None if a module is unsupported."""
    layers: list[list[int]] = []
    for module in modules:
        awaits_activation = bool(layers) and layers[-1][mlp.ACTIVATION] == activations.IDENTITY
        if type(module) is nn.Linear and module.bias is not None and not awaits_activation:
            n_out, n_in = module.weight.shape
            if (layers and n_in != layers[-1][mlp.OUTPUTS]) or module.bias.shape != (n_out,):
                return None
            unit = n_in + (layers[-1][mlp.FIRST_UNIT] if layers else 0)
            layers.append([n_in, n_out, offset, offset + n_in * n_out, -1, unit, activations.IDENTITY])
        elif not awaits_activation:
            return None
        elif type(module) is nn.LayerNorm and module.bias is not None and module.eps == activations.NORM_EPS:
            if layers[-1][mlp.NORM] >= 0 or module.weight.shape != (layers[-1][mlp.OUTPUTS],):
                return None
            layers[-1][mlp.NORM] = offset
        elif type(module) in ACTIVATIONS and module.extra_repr() == type(module)().extra_repr():
            layers[-1][mlp.ACTIVATION] = ACTIVATIONS[type(module)]
        elif not (isinstance(module, ValueHead) and module is modules[-1] and not _count_parameters([module])):
            return None
        offset += _count_parameters([module])
    return layers


def _is_supported_conv(conv: nn.Conv2d, channels: int) -> bool:
    is_standard = type(conv) is nn.Conv2d and (conv.dilation, conv.groups, conv.in_channels) == ((1, 1), 1, channels)
    return is_standard and conv.bias is not None and not conv.out_channels % LANES


def _create_grid_tables(conv: nn.Conv2d, units: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """`units` (channels, rows, columns) holds each input's index in the flat observation."""
    if not _is_supported_conv(conv, len(units)):
        return None
    window = conv.kernel_size[0] | 1
    if (conv.kernel_size, conv.padding, conv.stride) != ((window,) * 2, (window // 2,) * 2, (1, 1)):
        return None
    (channel, row, column), indices = np.indices(units.shape), np.empty((2, units.size), np.int64)
    indices[:, units] = channel, row * (units.shape[2] + window - 1) + column
    return (np.array([conv.out_channels, *units.shape, window]), indices) if conv.padding_mode == "zeros" else None


def _create_conv_tables(modules: list[Any], shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray] | None:
    """`shape` is that of one image, channels first. Return None if a module is unsupported."""
    if list(map(type, modules[:-1])) != [nn.Conv2d, nn.ReLU] * max(len(modules) // 2, 1):
        return None
    if type(modules[-1]) not in (nn.Flatten, FlattenAndPool) or shape[1] * shape[2] < LANES:
        return None
    layers: list[list[int]] = []
    orders: list[np.ndarray] = []
    (channels, height, width), offset, tape_offsets = shape, 0, np.zeros(4, np.int64)
    for conv in modules[:-1:2]:
        is_unpadded = _is_supported_conv(conv, channels) and conv.padding == (0, 0)
        if not is_unpadded or np.less((height, width), conv.kernel_size).any():
            return None
        rows, columns = np.subtract((height, width), conv.kernel_size) // conv.stride + 1
        weights = offset + np.arange(conv.weight.numel()).reshape(conv.weight.shape).transpose(0, 2, 3, 1)
        by_vector = weights.reshape(-1, LANES, weights[0].size).transpose(0, 2, 1)
        biases = offset + weights.size + np.arange(conv.out_channels)
        by_tile = by_vector.reshape(-1, LANES, LANES).transpose(0, 2, 1) if layers else by_vector
        orders += [np.stack([by_vector.ravel(), by_tile.ravel()]), np.stack([biases, biases])]
        inputs = channels, width, height * width, *conv.kernel_size, *conv.stride
        layers.append([*inputs, conv.out_channels, columns, rows * columns, offset, biases[0], *tape_offsets])
        sizes = height * width, rows * columns
        tape_offsets += channels * sizes[0], sizes[0] + 1, conv.out_channels * sizes[1], sizes[1] + 1
        offset, channels, height, width = biases[-1] + 1, conv.out_channels, rows, columns
    return np.array(layers), np.concatenate(orders, 1).astype(np.int32)
