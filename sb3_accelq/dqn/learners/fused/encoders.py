"""Encoders, which compute the inputs of the fused MLP. Each corresponds to one kind of torch features extractor."""

import math
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.dqn.policies import QNetwork

from sb3_accelq.dqn.array_ops import Array
from sb3_accelq.dqn.learners.fused.layout import Layout
from sb3_accelq.dqn.learners.fused.preprocessing import create_preprocessor
from sb3_accelq.dqn.networks.extractors import MAX_POOL_GAIN, EmbeddingExtractor, FlattenAndPool, GridCNN
from sb3_accelq.kernels import convolution, embedding, grid_convolution, pooling
from sb3_accelq.kernels.matmul import LANES
from sb3_accelq.kernels.thread_pool import get_task_queue
from sb3_accelq.spaces.tree import Observation

ForwardPass = tuple[np.ndarray, Observation]  # a network's flat parameters, and a batch of observations


def allocate_float32(*shape: int) -> np.ndarray:
    """Allocate an uninitialized array through torch, which unlike NumPy aligns it to a cache line.

    :param shape: size of each axis
    :return: a float32 array
    """
    return th.empty(shape, dtype=th.float32).numpy()


_NO_ROWS, _POOL_GAIN = allocate_float32(0, 0), np.float32(MAX_POOL_GAIN)


class FlattenEncoder:
    """Encoder for `FlattenExtractor` and for Dict extractors that only flatten. It has no parameters.

    :param network: the online Q-network
    """

    grad_features = _NO_ROWS  # (block_count, n * LANES) buffer for the MLP's gradient with respect to n features

    def __init__(self, network: QNetwork) -> None:
        normalizers = network.scaling.get_input_normalizers() if getattr(network, "auto_scale", False) else {}  # type: ignore[operator, union-attr]
        self._preprocess = create_preprocessor(network.observation_space, network.normalize_images, normalizers)

    def forward(self, first: ForwardPass, second: ForwardPass | None, record: bool) -> tuple[np.ndarray, np.ndarray]:
        """Compute the features of one or two batches.

        :param first: parameters and observations of the first pass
        :param second: those of the second pass, if any
        :param record: whether to record the first pass for `backward`
        :return: (batch_size, n_features) for each pass; the second has no rows if `second` is None
        """
        return self._preprocess(first[1]), self._preprocess(second[1]) if second else _NO_ROWS

    def backward(self, parameters: np.ndarray, gradient: np.ndarray) -> None:
        """Backpropagate `grad_features`, which the MLP's backward pass must have written.

        :param parameters: (parameter_count,) of the online network
        :param gradient: (parameter_count,) receives the gradient with respect to the encoder's parameters
        """


class EmbeddingEncoder(FlattenEncoder):
    """Encoder for `EmbeddingExtractor`. Its table is no part of the flat parameters, and has its own optimizer step.

    :param network: the online Q-network
    """

    def __init__(self, network: Any) -> None:
        self._table, self._start = network.features_extractor.table.detach().numpy(), network.observation_space.start

    def forward(self, first: ForwardPass, second: ForwardPass | None, record: bool) -> tuple[np.ndarray, np.ndarray]:
        """See `FlattenEncoder.forward`."""
        indices = self._compute_indices(first[1])
        if record:
            self._indices = indices
            if len(self.grad_features) != (block_count := -(-len(indices) // LANES)):
                self.grad_features = allocate_float32(block_count, self._table.shape[1] * LANES)
        return self._table[indices], self._table[self._compute_indices(second[1])] if second else _NO_ROWS

    def update_table(self, exp_avg_sq: np.ndarray, options: tuple[float, ...]) -> None:
        """Apply `grad_features` to the rows of the recorded pass.

        :param exp_avg_sq: see `embedding.update_rows`
        :param options: see `embedding.update_rows`
        """
        order = self._indices.argsort(kind="stable")
        embedding.update_rows(self._table, exp_avg_sq, self._indices, order, self.grad_features, options)

    def _compute_indices(self, observations: Any) -> np.ndarray:
        indices = observations.astype(np.int64).ravel() - self._start
        if indices.view(np.uint64).max(initial=0) >= len(self._table):
            raise ValueError("A discrete observation is outside the observation space's range [start, start + n)")
        return indices


class GridEncoder(FlattenEncoder):
    """Encoder for `GridCNN`.

    :param network: the online Q-network
    :param layout: the network's layout
    """

    def __init__(self, network: QNetwork, layout: Layout) -> None:
        super().__init__(network)
        self._config = layout.conv_sizes, layout.conv_indices, MAX_POOL_GAIN
        self._filters = int(layout.conv_sizes[grid_convolution.FILTERS])

    def forward(self, first: ForwardPass, second: ForwardPass | None, record: bool) -> tuple[np.ndarray, np.ndarray]:
        """See `FlattenEncoder.forward`."""
        grids, grids2 = super().forward(first, second, record)
        passes = (first[0], grids), ((second or first)[0], grids2)
        argmax = np.empty((len(grids) + len(grids2), self._filters), np.int32)
        features = grid_convolution.forward(get_task_queue(grids.size * self._filters), *self._config, *passes, argmax)
        if record:
            self._tape = grids, argmax
            if len(self.grad_features) != (block_count := -(-len(grids) // LANES)):
                self.grad_features = allocate_float32(block_count, self._filters * LANES)
        return features[: len(grids)], features[len(grids) :]

    def backward(self, parameters: np.ndarray, gradient: np.ndarray) -> None:
        """See `FlattenEncoder.backward`."""
        grid_convolution.backward(*self._config, *self._tape, self.grad_features, gradient)


class ConvEncoder:
    """Encoder for the convolutions of `NatureCNN` and its variants. Their linear layer runs as part of the MLP.

    :param network: the online Q-network
    :param layout: the network's layout
    """

    def __init__(self, network: QNetwork, layout: Layout) -> None:
        space = network.observation_space
        self._tables, self._pixel_count = (layout.conv_sizes, layout.conv_indices), math.prod(space.shape or ())
        self._scale = np.float32(1 / 255 if network.normalize_images and is_image_space(space) else 1)
        sizes = convolution.IN_CHANNELS, convolution.KERNEL_HEIGHT, convolution.KERNEL_WIDTH, convolution.CHANNELS
        self._work_per_image = int(layout.conv_sizes[:, [*sizes, convolution.POSITIONS]].prod(1).sum())
        has_pooling = type(network.features_extractor.cnn[-1]) is FlattenAndPool  # type: ignore[index]
        self._pooled_count = int(layout.conv_sizes[-1, convolution.CHANNELS]) * has_pooling
        self._allocate_tapes(0)
        self._no_tapes = self._tapes

    def forward(self, first: ForwardPass, second: ForwardPass | None, record: bool) -> tuple[np.ndarray, np.ndarray]:
        """See `FlattenEncoder.forward`."""
        images = self._flatten_images(first[1])
        second = (second[0], self._flatten_images(second[1])) if second else (first[0], images[:0])
        if record and len(self.grad_features) != (block_count := -(-len(images) // LANES)):
            self._allocate_tapes(block_count)
        queue, tapes = get_task_queue(len(images) * self._work_per_image), self._tapes if record else self._no_tapes
        features = convolution.forward(queue, *self._tables, tapes, self._scale, (first[0], images), second)
        if self._pooled_count:
            features, maxima = pooling.forward(features, self._pooled_count, _POOL_GAIN)
        if record:
            self._count, self._maxima = len(images), maxima[: len(images)] if self._pooled_count else None
        return features[: len(images)], features[len(images) :]

    def backward(self, parameters: np.ndarray, gradient: np.ndarray) -> None:
        """See `FlattenEncoder.backward`."""
        queue = get_task_queue(len(self.grad_features) * LANES * self._work_per_image)
        if self._maxima is not None:
            pooling.backward(self.grad_features, self._maxima, _POOL_GAIN)
        convolution.backward(queue, *self._tables, self._tapes, self._count, parameters, self.grad_features, gradient)

    def _flatten_images(self, images: Array) -> np.ndarray:
        dtype = np.uint8 if images.dtype in (np.uint8, np.bool_) else np.float32
        return np.require(images, dtype, ("C", "W")).reshape(-1, self._pixel_count)

    def _allocate_tapes(self, block_count: int) -> None:
        self._tapes = convolution.allocate_tapes(layers := self._tables[0], block_count * convolution.BLOCK_ROWS)
        n_features = int(layers[-1, convolution.CHANNELS] * layers[-1, convolution.POSITIONS]) + self._pooled_count
        self.grad_features = allocate_float32(block_count, n_features * LANES)


def create_encoder(network: QNetwork, layout: Layout) -> FlattenEncoder | ConvEncoder:
    """Create the encoder that corresponds to a network's features extractor.

    :param network: the online Q-network
    :param layout: the network's layout
    :return: the encoder, which serves the target network too
    """
    if type(network.features_extractor) is EmbeddingExtractor:
        return EmbeddingEncoder(network)
    if type(network.features_extractor) is GridCNN:
        return GridEncoder(network, layout)
    return ConvEncoder(network, layout) if len(layout.conv_sizes) else FlattenEncoder(network)
