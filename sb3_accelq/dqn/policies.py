"""SB3's DQN policies on `ExtendedQNetwork`, and four more.

A model uses these only if it needs them, so that other models' files open in plain SB3. Saved models name these classes
by module and name.
"""

from enum import Enum, auto
from inspect import signature
from operator import mul
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, FlattenExtractor, NatureCNN
from stable_baselines3.dqn import policies as sb3

from sb3_accelq import checks
from sb3_accelq.dqn.networks import extractors, q_network
from sb3_accelq.dqn.networks.extractors import (
    MIN_IMAGE_SIZE,
    CenteredCNN,
    CompactCNN,
    EmbeddingExtractor,
    GridCNN,
    SmallCNN,
)
from sb3_accelq.dqn.networks.history import HISTORY_KEY, HistoryEncoder
from sb3_accelq.dqn.networks.q_network import NETWORK_OPTIONS, ExtendedQNetwork, has_offset
from sb3_accelq.dqn.networks.value_heads import ValueHead
from sb3_accelq.spaces.tree import get_leaves, is_dict
from sb3_accelq.spaces.validation import add_batch_axis

PolicyClass = type[sb3.DQNPolicy]
MAX_SMALL_MLP_WORK = 5_000_000  # multiplications per pass, which take a core about 0.1 ms


class MlpPolicy(sb3.DQNPolicy):
    """SB3's policy on `ExtendedQNetwork`. Derive a custom policy from it to get that network's options and spaces.

    :param args: arguments of SB3's `DQNPolicy`
    :param kwargs: those, and the options of `ExtendedQNetwork`
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._network_options = {option: kwargs.pop(option) for option in NETWORK_OPTIONS if option in kwargs}
        super().__init__(*args, **kwargs)

    def make_q_net(self) -> sb3.QNetwork:
        """Create the online or the target network.

        :return: a network with its own features extractor, unless that is an `EmbeddingExtractor`
        """
        extractor = getattr(getattr(self, "q_net", None), "features_extractor", None)
        shared = extractor if isinstance(extractor, EmbeddingExtractor) else None
        arguments = self._update_features_extractor(self.net_args, features_extractor=shared)
        return ExtendedQNetwork(**arguments, **self._network_options).to(self.device)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | self._network_options


class CnnPolicy(MlpPolicy, sb3.CnnPolicy):
    """SB3's `CnnPolicy`, with the arguments of `MlpPolicy`."""


class CenteredCnnPolicy(CnnPolicy):
    """`CnnPolicy` with `CenteredCNN` as its default extractor."""

    def __init__(self, *args: Any, features_extractor_class: type = CenteredCNN, **kwargs: Any) -> None:
        if kwargs.get("net_arch") is None:
            kwargs["net_arch"] = []  # SB3 would add two hidden layers to any extractor but NatureCNN itself
        super().__init__(*args, features_extractor_class=features_extractor_class, **kwargs)


class SmallCnnPolicy(CnnPolicy):
    """`CnnPolicy` with `SmallCNN` as its default extractor."""

    def __init__(self, *args: Any, features_extractor_class: type = SmallCNN, **kwargs: Any) -> None:
        super().__init__(*args, features_extractor_class=features_extractor_class, **kwargs)


class MultiInputPolicy(MlpPolicy, sb3.MultiInputPolicy):
    """SB3's `MultiInputPolicy` for any keys, with the arguments of `MlpPolicy`."""

    def __init__(self, observation_space: spaces.Dict, *args: Any, **kwargs: Any) -> None:
        if q_network.has_invalid_key(observation_space):
            kwargs.setdefault("features_extractor_class", extractors.MultiInputExtractor)
        super().__init__(observation_space, *args, **kwargs)


class AutoPolicy(MlpPolicy):
    """`MlpPolicy` that selects its default extractor from the observation space."""

    def __init__(self, observation_space: spaces.Space, *args: Any, **kwargs: Any) -> None:
        version, is_automatic = kwargs.get("network_version", 1), "features_extractor_class" not in kwargs
        extractor = kwargs.setdefault("features_extractor_class", _select_extractor(observation_space, version))
        if is_automatic and version > 1 and extractor in (CenteredCNN, extractors.MixedExtractor):
            kwargs["features_extractor_kwargs"] = {"covers_all_pixels": True} | (
                kwargs.get("features_extractor_kwargs") or {}
            )
        if kwargs.get("net_arch") is None and extractor in (CenteredCNN, CompactCNN, GridCNN):
            kwargs["net_arch"] = [128, 64] if extractor is GridCNN else []
        super().__init__(observation_space, *args, **kwargs)

    def describe_network(self) -> str:
        """Describe the selected network.

        :return: one sentence
        """
        extractor, encoder = type(self.q_net.features_extractor), q_network.get_action_encoder(self)
        noun = "spline control points" if encoder.is_continuous else "Q-values"
        outputs = f"{encoder.n_values} {noun}" + f" in {encoder.n_branches} branches" * (encoder.n_branches > 1)
        reading = _EXTRACTOR_INPUTS.get(extractor, "the observation")
        return f"AutoPolicy reads {reading} with {extractor.__name__}, then net_arch={self.net_arch} and {outputs}."


class RecurrentPolicy(MlpPolicy):
    """`MlpPolicy` that also reads a summary of the episode's previous observations and actions.

    Its `observation_space`, and so that of a custom extractor, is the Dict `history_encoder.input_space`.

    :param observation_space: the env's observation space
    :param action_space: its action space
    :param args: further arguments of `MlpPolicy`
    :param memory_window: number of previous steps that are kept exactly
    :param kwargs: further arguments of `MlpPolicy`
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        *args: Any,
        memory_window: int | None = None,
        **kwargs: Any,
    ) -> None:
        encoder = HistoryEncoder(observation_space, action_space, memory_window)
        if kwargs.setdefault("features_extractor_class", extractors.MixedExtractor) is extractors.MixedExtractor:
            options = kwargs.get("features_extractor_kwargs") or {}
            kwargs["features_extractor_kwargs"] = {"covers_all_pixels": True} | options
        super().__init__(encoder.input_space, action_space, *args, **kwargs)
        self.history_encoder = encoder

    def predict(
        self, observation: Any, state: Any = None, episode_start: Any = None, deterministic: bool = False
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """Select the greedy action.

        :param observation: one of the env's observations, or a batch
        :param state: what the previous call returned, or None at the start
        :param episode_start: (batch_size,) True for each observation that starts an episode
        :param deterministic: unused
        :return: the action, and the next state
        """
        if is_dict(observation) and HISTORY_KEY in observation:  # the model has already added it
            return super().predict(observation)
        encoder = self.history_encoder
        batch, batch_size = add_batch_axis(observation, encoder.observation_space)
        inputs, stack = encoder.observe(batch, encoder.read_state(state, episode_start, batch_size or 1))
        actions = super().predict(inputs)[0]
        return actions[0] if batch_size is None else actions, (encoder.advance(stack, actions),)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        encoder = self.history_encoder
        own = {"observation_space": encoder.observation_space, "memory_window": encoder.window}
        return super()._get_constructor_parameters() | own


class NetworkKind(Enum):
    """The kinds of network that have their own default settings."""

    MLP = auto()
    GRID = auto()
    IMAGE = auto()


_EXTRACTOR_INPUTS: dict[type, str] = {FlattenExtractor: "a feature vector", GridCNN: "a grid"}
_EXTRACTOR_INPUTS |= dict.fromkeys(extractors.IMAGE_EXTRACTORS, "an image")
ALIASES = {policy.__name__: policy for policy in (AutoPolicy, CenteredCnnPolicy, SmallCnnPolicy, RecurrentPolicy)}
_EXTENDED: dict[type, type] = {
    sb3.MlpPolicy: MlpPolicy,
    sb3.CnnPolicy: CnnPolicy,
    sb3.MultiInputPolicy: MultiInputPolicy,
}


def classify_network(policy_class: PolicyClass, policy_kwargs: dict[str, Any], space: spaces.Space) -> NetworkKind:
    """Determine which kind of network a policy will build.

    :param policy_class: the policy's class
    :param policy_kwargs: its arguments
    :param space: the observation space
    :return: IMAGE for any network that reads a large image
    """
    extractor = policy_kwargs.get("features_extractor_class")
    uses_cnn = issubclass(policy_class, sb3.CnnPolicy) and issubclass(extractor or NatureCNN, NatureCNN)
    images = (leaf for leaf in get_leaves(space).values() if is_image_space(leaf))
    if uses_cnn or any(min(sorted(image.shape)[1:]) >= MIN_IMAGE_SIZE for image in images):
        return NetworkKind.IMAGE
    uses_grid = (
        issubclass(policy_class, AutoPolicy)
        and (extractor or _select_extractor(space, policy_kwargs["network_version"])) is GridCNN
    )
    return NetworkKind.GRID if uses_grid else NetworkKind.MLP


def is_small_mlp(
    policy_class: PolicyClass, policy_kwargs: dict[str, Any], space: spaces.Space, batch_size: int
) -> bool:
    """Check for a network so small that a GPU would mostly wait for kernel launches and transfers.

    :param policy_class: the policy's class
    :param policy_kwargs: its arguments
    :param space: the observation space
    :param batch_size: transitions in one gradient step
    :return: False for a custom policy or extractor, and for convolutions
    """
    is_built_in = policy_class.__module__ in (__name__, sb3.__name__)
    if not is_built_in or policy_kwargs.get("features_extractor_class") not in (None, EmbeddingExtractor):
        return False
    has_table = policy_kwargs.get("features_extractor_class") is EmbeddingExtractor
    widths = [
        extractors.EMBEDDING_WIDTH if has_table else spaces.flatdim(space),
        *(policy_kwargs.get("net_arch") or (64, 64)),
    ]
    kind = classify_network(policy_class, {"network_version": 1} | policy_kwargs, space)
    return kind is NetworkKind.MLP and batch_size * sum(map(mul, widths, widths[1:])) <= MAX_SMALL_MLP_WORK


def get_input_space(
    policy_class: PolicyClass,
    policy_kwargs: dict[str, Any],
    observation_space: spaces.Space,
    action_space: spaces.Space,
) -> spaces.Space:
    """Get the space of what a policy's network reads, which is also what the replay buffer stores.

    :param policy_class: the policy's class
    :param policy_kwargs: its arguments
    :param observation_space: the env's observation space
    :param action_space: its action space
    :return: `observation_space`, unless the policy is recurrent
    """
    if not issubclass(policy_class, RecurrentPolicy):
        return observation_space
    return HistoryEncoder(observation_space, action_space, policy_kwargs.get("memory_window")).input_space


def unwrap_compiled(policy: sb3.DQNPolicy) -> sb3.DQNPolicy:
    """Remove the wrapper that `torch.compile` returns, without the cost of a failed attribute lookup on a module.

    :param policy: a policy, compiled or not
    :return: the original policy
    """
    return vars(policy)["_modules"].get("_orig_mod", policy)


def supports_network_options(policy_class: PolicyClass) -> bool:
    """Check whether a policy passes `NETWORK_OPTIONS` on to `ExtendedQNetwork`.

    :param policy_class: the policy's class
    :return: True for SB3's policies, this module's, and subclasses that don't build the network themselves
    """
    extended = _EXTENDED.get(policy_class, policy_class)
    if not issubclass(extended, MlpPolicy):
        return False
    inherits_builder = (extended.make_q_net, extended._build) == (MlpPolicy.make_q_net, MlpPolicy._build)
    return inherits_builder and any(each.kind is each.VAR_KEYWORD for each in signature(extended).parameters.values())


def parse_policy_kwargs(name: str, policy_kwargs: object) -> dict[str, Any]:
    """Validate `policy_kwargs`.

    :param name: name in error messages
    :param policy_kwargs: a dict or None
    :return: a copy without the options that are off, which SB3's own policies would reject
    """
    if not isinstance(policy_kwargs, dict | None):
        raise ValueError(f"{name} must be a dict, not {policy_kwargs!r}")
    parsed = dict(policy_kwargs or {})
    for option in ("dueling", "layer_norm", "auto_scale"):
        if checks.parse_bool(option, parsed.pop(option, False)):
            parsed[option] = True
    head_class = parsed.get("head_class") or ValueHead
    if not (isinstance(head_class, type) and issubclass(head_class, ValueHead)):
        raise ValueError(f"head_class must be a subclass of ValueHead, got {head_class!r}")
    if isinstance(parsed.get("net_arch"), list | tuple):
        parsed["net_arch"] = [checks.parse_int("net_arch", width, 1) for width in parsed["net_arch"]]
    return parsed


def select_policy_class(
    policy_class: PolicyClass,
    policy_kwargs: dict[str, Any],
    observation_space: spaces.Space,
    action_space: spaces.Space,
) -> PolicyClass:
    """Replace one of SB3's policies by its extended version, if the options or spaces require that.

    :param policy_class: the requested class
    :param policy_kwargs: its arguments
    :param observation_space: the observation space
    :param action_space: the action space
    :return: the class to instantiate
    """
    _validate_image_size(policy_class, policy_kwargs, observation_space)
    features = {
        "auto_scale": "auto_scale" in policy_kwargs,
        "EmbeddingExtractor": policy_kwargs.get("features_extractor_class") is EmbeddingExtractor,
        "a space that doesn't start at 0": has_offset(observation_space) or has_offset(action_space),
        f"the action space {action_space}": not isinstance(action_space, spaces.Discrete),
    }
    required = [feature for feature, is_required in features.items() if is_required]
    if required or q_network.requires_extended_network(observation_space) or policy_kwargs.keys() & NETWORK_OPTIONS:
        policy_class = _EXTENDED.get(policy_class, policy_class)
    if required and not issubclass(policy_class, MlpPolicy):
        raise ValueError(f"For {required[0]}, derive {policy_class.__name__} from sb3_accelq.dqn.policies.MlpPolicy")
    return policy_class


def _select_extractor(space: spaces.Space, network_version: int) -> type[BaseFeaturesExtractor]:
    if is_dict(space):
        return extractors.MixedExtractor
    if extractors.is_large_image_space(space):
        return CenteredCNN
    return GridCNN if extractors.is_grid_space(space, network_version) else FlattenExtractor


def _validate_image_size(policy_class: PolicyClass, policy_kwargs: dict[str, Any], space: spaces.Space) -> None:
    """Torch's own error for an image that is too small for NatureCNN names only a kernel size."""
    base_class = next((base for base, extended in _EXTENDED.items() if extended is policy_class), policy_class)
    default = getattr(signature(base_class).parameters.get("features_extractor_class"), "default", None)
    if policy_kwargs.get("features_extractor_class", default) in (
        NatureCNN,
        CenteredCNN,
        CompactCNN,
        CombinedExtractor,
    ):
        for leaf in get_leaves(space).values():
            if is_image_space(leaf) and min(leaf.shape[1:]) < MIN_IMAGE_SIZE:
                raise ValueError(
                    f"{policy_class.__name__} needs images of at least {MIN_IMAGE_SIZE}x{MIN_IMAGE_SIZE} pixels, "
                    f'got shape {leaf.shape}. Use "AutoPolicy", which has a network for small grids.'
                )
