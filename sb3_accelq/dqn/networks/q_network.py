"""SB3's Q-network, extended with value heads, layer normalization, `auto_scale` and further spaces."""

from functools import partial
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space, preprocess_obs
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, FlattenExtractor, NatureCNN, create_mlp
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.dqn.policies import DQNPolicy, QNetwork
from torch import nn

from sb3_accelq.dqn import splines
from sb3_accelq.dqn.networks.extractors import (
    DICT_EXTRACTORS,
    IMAGE_EXTRACTORS,
    EmbeddingExtractor,
    GridCNN,
    escape_key,
)
from sb3_accelq.dqn.networks.history import HISTORY_KEY
from sb3_accelq.dqn.networks.normalization import ObservationNormalizer, PopArtNormalizer
from sb3_accelq.dqn.networks.robust_normalization import QuantileNormalizer, RobustNormalizer
from sb3_accelq.dqn.networks.value_heads import DuelingHead, ValueHead
from sb3_accelq.spaces.actions import DEFAULT_BINS, ActionEncoder, Bins, create_action_encoder
from sb3_accelq.spaces.tree import build_tree, get_leaf, get_leaves

NETWORK_OPTIONS = ("dueling", "layer_norm", "auto_scale", "action_bins", "head_class", "network_version")
NETWORK_VERSION = 2  # of new models
INITIAL_OUTPUT_GAIN = 0.1
HISTORY_GAIN = 0.01  # with more, the network memorizes histories that have no bearing on the task


class ExtendedQNetwork(QNetwork):
    """A Q-network for every supported action space. It returns Q-values in the rewards' units.

    :param observation_space: the observation space
    :param action_space: the action space
    :param args: further arguments of SB3's `QNetwork`
    :param dueling: whether to use `DuelingHead`
    :param layer_norm: whether to normalize each hidden layer
    :param auto_scale: whether to normalize observations and values
    :param action_bins: number of levels of all Box dimensions or of each, or None for a continuous action
    :param head_class: a `ValueHead` subclass, which overrides `dueling`
    :param network_version: 2 has the robust statistics and the higher limit on joint actions; older files have 1
    :param kwargs: further arguments of SB3's `QNetwork`
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: Any,
        *args: Any,
        dueling: bool = False,
        layer_norm: bool = False,
        auto_scale: bool = False,
        action_bins: Bins = DEFAULT_BINS,
        head_class: type[ValueHead] | None = None,
        network_version: int = 1,
        **kwargs: Any,
    ) -> None:
        encoder = create_action_encoder(action_space, action_bins, network_version)
        super().__init__(observation_space, spaces.Discrete(encoder.n_values), *args, **kwargs)
        self.action_space, self.action_encoder, self.action_bins = action_space, encoder, action_bins
        self.dueling, self.layer_norm, self.auto_scale, self.head_class = dueling, layer_norm, auto_scale, head_class
        self.network_version = network_version
        if auto_scale:
            self.scaling = _create_normalizer(self.observation_space, self.features_extractor, network_version)
        if dueling or layer_norm or head_class:
            self._rebuild_layers((head_class or (DuelingHead if dueling else ValueHead))(encoder))
        if auto_scale and network_version > 1 and (layer := find_output_layer(self)):
            for parameter in layer.parameters():  # or the initial values would hide the differences between actions
                parameter.detach().mul_(INITIAL_OUTPUT_GAIN)

    def _rebuild_layers(self, head: ValueHead) -> None:
        norms: list[type[nn.Module]] = [nn.LayerNorm] if self.layer_norm else []
        sizes = self.features_dim, head.output_size, self.net_arch
        modules = create_mlp(*sizes, self.activation_fn, post_linear_modules=norms)
        if self.layer_norm and type(self.features_extractor) in IMAGE_EXTRACTORS:
            hidden: Any = self.features_extractor.linear
            if not isinstance(hidden[1], nn.LayerNorm):  # a saved extractor has it already
                hidden.insert(1, nn.LayerNorm(self.features_dim))
        elif self.layer_norm and not self.net_arch:  # the hidden layers are the extractor's
            modules.insert(0, nn.LayerNorm(self.features_dim))
        self.q_net = nn.Sequential(*modules, *[head] * (type(head) is not ValueHead))

    def forward(self, obs: PyTorchObs, normalized: bool = False) -> th.Tensor:
        """Compute the Q-values.

        :param obs: a batch of observations
        :param normalized: whether to return the head's result instead, which has no offset to lose precision to
        :return: (batch_size, n_values), for a continuous action the control points of its splines
        """
        values = super().forward(obs)
        return self.scaling.decode_values(values) if self.auto_scale and not normalized else values

    def extract_features(self, obs: PyTorchObs, features_extractor: BaseFeaturesExtractor) -> th.Tensor:
        """Preprocess observations and compute their features.

        :param obs: a batch of observations
        :param features_extractor: the extractor to apply
        :return: (batch_size, features_dim)
        """
        normalizers = self.scaling.get_input_normalizers() if self.auto_scale else {}
        leaves = get_leaves(self.observation_space).items()
        inputs = {key: self._preprocess(get_leaf(obs, key), space, normalizers.get(key)) for key, space in leaves}
        return features_extractor(build_tree(inputs))

    def _preprocess(self, obs: th.Tensor, space: Any, normalizer: nn.Module | None) -> PyTorchObs:
        if isinstance(space, spaces.Box) and not space.shape:
            obs = obs.reshape(-1, 1)
        elif has_offset(space):
            obs = obs.long() - th.as_tensor(space.start, device=obs.device)
        if isinstance(self.features_extractor, EmbeddingExtractor):
            return obs
        return preprocess_obs(obs, space, self.normalize_images) if normalizer is None else normalizer(obs)

    def compute_values_and_scores(self, obs: PyTorchObs) -> tuple[th.Tensor, th.Tensor]:
        """Compute the Q-values, and the numbers to pass to the head's `select_greedy`.

        For a continuous action, those are the spline's values at evenly spaced levels, and its control points before
        the value transform.

        :param obs: a batch of observations
        :return: two tensors (batch_size, n_values)
        """
        if not self.action_encoder.is_continuous:
            return (q_values := self(obs)), q_values
        if not self.auto_scale:
            return splines.evaluate_levels(scores := self(obs)), scores
        is_standard = type(self).forward is ExtendedQNetwork.forward
        scores = self(obs, True) if is_standard else self.scaling.encode_values(self(obs))
        return self.scaling.decode_values(splines.evaluate_levels(scores)), scores

    def _predict(self, observation: PyTorchObs, deterministic: bool = True) -> th.Tensor:
        return find_head(self).select_greedy(self.compute_values_and_scores(observation)[1])

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | {option: getattr(self, option) for option in NETWORK_OPTIONS}


def has_offset(space: spaces.Space) -> bool:
    """Check for a discrete space that does not start at 0.

    :param space: any space
    :return: whether it is or contains one
    """
    return any(np.any(getattr(leaf, "start", 0)) for leaf in get_leaves(space).values())


def has_invalid_key(space: spaces.Space) -> bool:
    """Check whether SB3's `CombinedExtractor` would reject one of a Dict's keys.

    :param space: the observation space
    :return: False for any other space than a Dict
    """
    return any(key is not None and escape_key(key) != key for key in get_leaves(space))


def requires_extended_network(space: spaces.Space) -> bool:
    """Check whether SB3's own networks would fail on an observation space.

    :param space: the observation space
    :return: True for an offset, a Box without axes or an invalid key
    """
    has_scalar = any(isinstance(leaf, spaces.Box) and not leaf.shape for leaf in get_leaves(space).values())
    return has_offset(space) or has_scalar or has_invalid_key(space)


def get_action_encoder(policy: DQNPolicy) -> ActionEncoder:
    """Get the action encoder of a policy's network.

    :param policy: any DQN policy
    :return: its encoder, or a new one for SB3's own networks
    """
    return getattr(policy.q_net, "action_encoder", None) or ActionEncoder(policy.action_space)


def list_dense_parameters(network: nn.Module) -> list[nn.Parameter]:
    """List the parameters that a target update concerns.

    :param network: any Q-network
    :return: all but an `EmbeddingExtractor`'s table, which the online and the target network share
    """
    extractor = getattr(network, "features_extractor", None)
    table = extractor.table if isinstance(extractor, EmbeddingExtractor) else None
    return [parameter for parameter in network.parameters() if parameter is not table]


def find_head(network: nn.Module, encoder: ActionEncoder | None = None) -> ValueHead:
    """Find a Q-network's head.

    :param network: any Q-network
    :param encoder: its action encoder, unless it is an `ExtendedQNetwork`
    :return: its last module if that is a head, or else a new `ValueHead`
    """
    last = _list_leaf_modules(network)[-1]
    return last if isinstance(last, ValueHead) else ValueHead(encoder or network.action_encoder)  # type: ignore[arg-type]


def find_output_layer(network: nn.Module) -> nn.Linear | None:
    """Find the linear layer whose outputs the head decodes.

    :param network: any Q-network
    :return: that layer, or None if the network ends in anything else
    """
    *hidden, last = _list_leaf_modules(network)
    layer = hidden[-1] if isinstance(last, ValueHead) else last
    return layer if isinstance(layer, nn.Linear) else None


def _list_leaf_modules(network: nn.Module) -> list[nn.Module]:
    """A head counts as a leaf, even if it has submodules."""
    module = getattr(network, "q_net", network)
    if isinstance(module, ValueHead) or not module._modules:
        return [module]
    return [leaf for child in module.children() for leaf in _list_leaf_modules(child)]


def _create_normalizer(space: spaces.Space, extractor: Any, version: int) -> PopArtNormalizer:
    leaves = get_leaves(space)
    extractors = extractor.extractors.values() if type(extractor) in DICT_EXTRACTORS else [extractor] * len(leaves)
    normalizers = zip(leaves, map(partial(_create_input_normalizer, version), leaves.values(), extractors), strict=True)
    inputs = {key: normalizer for key, normalizer in normalizers if normalizer is not None}
    if isinstance(inputs.get(HISTORY_KEY), QuantileNormalizer):
        inputs[HISTORY_KEY] = QuantileNormalizer(leaves[HISTORY_KEY].shape, HISTORY_GAIN)
    return RobustNormalizer(inputs) if version > 1 else PopArtNormalizer(inputs)


def _create_input_normalizer(version: int, space: spaces.Space, extractor: nn.Module) -> nn.Module | None:
    """Booleans and images are not normalized. A custom extractor may threshold or index by its raw inputs."""
    if not isinstance(space, spaces.Box) or space.dtype == bool or isinstance(extractor, NatureCNN):
        return None
    if type(extractor) is GridCNN:
        return ObservationNormalizer(space.shape, extractor.cell_axes)
    if version > 1:
        only_flattens = type(extractor).forward in (FlattenExtractor.forward, nn.Flatten.forward)
        return QuantileNormalizer(space.shape) if only_flattens else None
    is_float_data = np.dtype(space.dtype).kind == "f" and not is_image_space(space, normalized_image=True)
    is_flattened = isinstance(extractor, FlattenExtractor | nn.Flatten)
    return ObservationNormalizer(space.shape) if is_flattened or is_float_data else None
