"""Features extractors for images, small grids and Dicts. Saved models name these classes by module and name."""

from types import ModuleType
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_flattened_obs_dim, is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, NatureCNN
from torch import nn

from sb3_accelq.dqn.array_ops import Array

MIN_IMAGE_SIZE = 36  # pixels that NatureCNN's convolutions need
MAX_POOL_GAIN = 4.0  # without it, the network overfits the far more numerous cells before the filters learn
COMPACT_CONVOLUTIONS = ((32, 4, 4), (32, 4, 2), (64, 3, 2))  # filters, kernel size and stride; part of the saved format
EMBEDDING_WIDTH, EMBEDDING_STD = 64, 0.01  # small initial rows give all unvisited states nearly the same values


class EmbeddingExtractor(BaseFeaturesExtractor):
    """Looks up one learned row for each value of a Discrete observation. The target network shares the table.

    :param observation_space: a Discrete space
    :param features_dim: length of a row
    """

    def __init__(self, observation_space: spaces.Discrete, features_dim: int = EMBEDDING_WIDTH) -> None:
        if not isinstance(observation_space, spaces.Discrete):
            raise ValueError(f"EmbeddingExtractor needs a Discrete observation space, got {observation_space}")
        super().__init__(observation_space, features_dim)
        self.table = nn.Parameter(th.randn(int(observation_space.n), features_dim) * EMBEDDING_STD)

    def forward(self, indices: th.Tensor) -> th.Tensor:
        """Look rows up.

        :param indices: (batch_size,) or (batch_size, 1), counted from 0
        :return: (batch_size, features_dim)
        """
        return nn.functional.embedding(indices.long().reshape(-1), self.table)


class CenteredCNN(NatureCNN):
    """`NatureCNN` whose units start with zero-mean weights, so that they ignore a uniform background.

    :param observation_space: channels-first images
    :param features_dim: number of features
    :param normalized_image: whether the images are already floats in [0, 1]
    :param covers_all_pixels: whether to enlarge each kernel by the rows and columns that its stride would leave out
    """

    def __init__(
        self,
        observation_space: spaces.Box,
        features_dim: int = 512,
        normalized_image: bool = False,
        covers_all_pixels: bool = False,
    ) -> None:
        super().__init__(observation_space, features_dim, normalized_image)
        size = np.array(observation_space.shape[1:])
        for index, conv in enumerate(self.cnn if covers_all_pixels else ()):
            if isinstance(conv, nn.Conv2d):
                size, kernel_size = _cover_pixels(size, conv.kernel_size[0], conv.stride[0])
                if kernel_size != conv.kernel_size:
                    self.cnn[index] = nn.Conv2d(conv.in_channels, conv.out_channels, kernel_size, conv.stride[0])
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                _init_zero_mean_weights(layer)


class SmallCNN(NatureCNN):
    """Two small convolutions whose strides cover every pixel of an 84x84 image.

    :param observation_space: channels-first images
    :param features_dim: number of features
    :param normalized_image: whether the images are already floats in [0, 1]
    """

    def __init__(self, observation_space: spaces.Box, features_dim: int = 256, normalized_image: bool = False) -> None:
        super().__init__(observation_space, features_dim, normalized_image)  # for its checks of the space
        first, second = nn.Conv2d(observation_space.shape[0], 32, 6, stride=6), nn.Conv2d(32, 32, 4, stride=2)
        self.cnn = nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), nn.Flatten())
        linear = nn.Linear(self.cnn(th.zeros(1, *observation_space.shape)).shape[1], features_dim)
        self.linear = nn.Sequential(linear, nn.ReLU())
        for layer in (first, second, linear):
            _init_zero_mean_weights(layer)


class FlattenAndPool(nn.Module):
    """Flattens feature maps and appends each one's maximum, which generalizes across positions."""

    def forward(self, maps: th.Tensor) -> th.Tensor:
        """Compute the features.

        :param maps: (batch_size, channels, rows, columns)
        :return: (batch_size, channels * (rows * columns + 1))
        """
        return th.cat([maps.flatten(1), MAX_POOL_GAIN * maps.flatten(2).max(2).values], 1)


class CompactCNN(NatureCNN):
    """Three narrow convolutions and `FlattenAndPool`. Kernels are enlarged to cover every pixel at any image size.

    :param observation_space: channels-first images
    :param features_dim: number of features
    :param normalized_image: whether the images are already floats in [0, 1]
    """

    def __init__(self, observation_space: spaces.Box, features_dim: int = 256, normalized_image: bool = False) -> None:
        super().__init__(observation_space, features_dim, normalized_image)  # for its checks of the space
        channels, size, layers = observation_space.shape[0], np.array(observation_space.shape[1:]), list[nn.Module]()
        for filters, window, stride in COMPACT_CONVOLUTIONS:
            size, kernel_size = _cover_pixels(size, window, stride)
            layers += [nn.Conv2d(channels, filters, kernel_size, stride), nn.ReLU()]
            channels = filters
        self.cnn = nn.Sequential(*layers, FlattenAndPool())
        self.linear = nn.Sequential(nn.Linear(int(channels * (size.prod() + 1)), features_dim), nn.ReLU())
        for layer in (*layers[::2], self.linear[0]):
            _init_zero_mean_weights(layer)  # type: ignore[arg-type]


class GridCNN(BaseFeaturesExtractor):
    """One convolution with global max pooling, concatenated with the flattened grid.

    The pooled features generalize across positions, and the cells say where things are.

    :param observation_space: a small grid, with its channels first, last or absent
    :param filters: number of filters
    :param window: kernel size
    """

    def __init__(self, observation_space: spaces.Box, filters: int = 64, window: int = 3) -> None:
        super().__init__(observation_space, filters + get_flattened_obs_dim(observation_space))
        self.cell_axes = find_spatial_axes(observation_space.shape)
        channels = self.move_channels_first(np.empty((1, *observation_space.shape), bool), np).shape[1]
        self.cnn = nn.Conv2d(channels, filters, window, padding=window // 2)

    def move_channels_first(self, grids: Array, xp: ModuleType) -> Array:
        """Reorder a batch for the convolution.

        :param grids: (batch_size, *observation_space.shape)
        :param xp: `numpy` or `torch`
        :return: (batch_size, channels, rows, columns)
        """
        if grids.ndim == 3:
            return grids[:, None]
        return xp.moveaxis(grids, 3, 1) if self.cell_axes == (0, 1) else grids

    def forward(self, observations: th.Tensor) -> th.Tensor:
        """Compute the features.

        :param observations: (batch_size, *observation_space.shape)
        :return: (batch_size, features_dim)
        """
        pooled = self.cnn(self.move_channels_first(observations, th)).flatten(2).max(2).values.relu()
        return th.cat([MAX_POOL_GAIN * pooled, observations.flatten(1)], 1)


class MultiInputExtractor(CombinedExtractor):
    """SB3's `CombinedExtractor`, for a Dict with keys that torch rejects as module names.

    :param observation_space: the Dict space
    :param kwargs: further arguments of `CombinedExtractor`
    """

    _observation_space: spaces.Dict

    def __init__(self, observation_space: spaces.Dict, **kwargs: Any) -> None:
        super().__init__(spaces.Dict([(escape_key(key), leaf) for key, leaf in observation_space.items()]), **kwargs)
        self._observation_space = observation_space

    def forward(self, observations: dict[str, th.Tensor]) -> th.Tensor:
        """Compute and concatenate the features of all entries.

        :param observations: a batch for each key
        :return: (batch_size, features_dim)
        """
        pairs = zip(self._observation_space, self.extractors.values(), strict=True)
        return th.cat([extractor(observations[key]) for key, extractor in pairs], 1)


class MixedExtractor(MultiInputExtractor):
    """Reads a Dict's large images with `CenteredCNN`, and flattens all other entries.

    :param observation_space: the Dict space
    :param cnn_output_dim: number of features of each image
    :param normalized_image: unused; accepted as by `CombinedExtractor`
    :param covers_all_pixels: see `CenteredCNN`
    """

    def __init__(
        self,
        observation_space: spaces.Dict,
        cnn_output_dim: int = 256,
        normalized_image: bool = False,
        covers_all_pixels: bool = False,
    ) -> None:
        leaves: dict[str, Any] = observation_space.spaces
        cnns = {
            key: CenteredCNN(leaf, cnn_output_dim, False, covers_all_pixels)
            for key, leaf in leaves.items()
            if is_large_image_space(leaf)
        }
        sizes = (cnn_output_dim if key in cnns else get_flattened_obs_dim(leaf) for key, leaf in leaves.items())
        BaseFeaturesExtractor.__init__(self, observation_space, int(sum(sizes)))
        self.extractors = nn.ModuleDict({escape_key(key): cnns.get(key, nn.Flatten()) for key in leaves})


def escape_key(key: str) -> str:
    """Convert a Dict key into a name that `nn.ModuleDict` accepts. The name is part of the saved state dict.

    :param key: any string
    :return: `key` if it is valid, or else its hexadecimal form
    """
    is_valid = isinstance(key, str) and key and "." not in key and not hasattr(nn.ModuleDict(), key)
    return key if is_valid else f"%{str(key).encode().hex()}"


def find_spatial_axes(shape: tuple[int, ...]) -> tuple[int, int]:
    """Find a grid's row and column axes: two adjacent axes of equal length, or else the longer two.

    :param shape: two or three lengths
    :return: (0, 1) or (1, 2)
    """
    if len(shape) == 2 or shape[0] == shape[1]:
        return 0, 1
    return (1, 2) if shape[1] == shape[2] or shape[0] < shape[2] else (0, 1)


def is_large_image_space(space: spaces.Space) -> bool:
    """Check for channels-first uint8 images that are large enough for `NatureCNN`.

    :param space: any space
    :return: whether it holds such images
    """
    shape = space.shape or ()
    return is_image_space(space) and find_spatial_axes(shape) == (1, 2) and min(shape[1:]) >= MIN_IMAGE_SIZE


def is_grid_space(space: spaces.Space, network_version: int) -> bool:
    """Check for a grid of at least 3x3 cells of one kind, as opposed to stacked features or one row for each vehicle.

    :param space: any space
    :param network_version: version 1 decided by the number of axes and the dtype alone
    :return: whether `GridCNN` suits it
    """
    if not isinstance(space, spaces.Box | spaces.MultiBinary) or len(space.shape) not in (2, 3):
        return False
    axes, is_float = find_spatial_axes(space.shape), np.dtype(space.dtype).kind == "f"
    shorter, longer = sorted(space.shape[axis] for axis in axes)
    if network_version == 1 or shorter < 3:
        return shorter >= 3 and (len(space.shape) == 3 or not is_float)
    low, high = (
        np.broadcast_to(getattr(space, *bound), space.shape).astype(float) for bound in (("low", 0), ("high", 1))
    )
    if any((bound != bound.max(axes, keepdims=True)).any() for bound in (low, high)):  # the cells differ in kind
        return False
    # Without channels, only a board's shape and its few codes tell it from a short stack of features.
    has_board_shape = shorter >= 6 or (shorter == longer and not is_float)
    return len(space.shape) == 3 or (has_board_shape and high.max() - low.min() <= 255)


def _cover_pixels(size: np.ndarray, window: int, stride: int) -> tuple[np.ndarray, Any]:
    """Return a convolution's output size, and the kernel size at which its last window ends at the input's edge."""
    output_size, remainder = np.divmod(size - window + stride, stride)
    return output_size, tuple((window + remainder).tolist())


@th.no_grad()
def _init_zero_mean_weights(layer: nn.Conv2d | nn.Linear) -> None:
    """With torch's initialization, an image's background outweighs its few moving pixels, and most ReLUs die."""
    weights = nn.init.kaiming_normal_(layer.weight).flatten(1)
    weights -= weights.mean(1, keepdim=True)
    layer.bias.fill_(0.01)  # type: ignore[union-attr]


# Compared by exact type, because a subclass may override the forward pass.
IMAGE_EXTRACTORS = (NatureCNN, CenteredCNN, SmallCNN, CompactCNN)
DICT_EXTRACTORS = (CombinedExtractor, MultiInputExtractor, MixedExtractor)
