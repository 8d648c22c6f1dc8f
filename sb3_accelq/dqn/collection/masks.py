"""Sources of action masks. A mask is True for each legal action, as in sb3-contrib."""

import math
import operator
import warnings
from abc import ABCMeta
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_accelq.dqn.collection.env_hooks import get_base_env, get_wrappers
from sb3_accelq.spaces.actions import ActionEncoder, flatten_mask
from sb3_accelq.spaces.tree import Observation, get_leaves, is_dict

MASK_KEYS = ("action_mask", "action_masks")  # of a Dict observation, as in PettingZoo and RLlib
TERMINAL_MASK = "terminal_action_mask"  # info key of the mask before an automatic reset


def find_mask_key(observation_space: spaces.Space, mask_width: int) -> str | None:
    """Find the entry of a Dict observation that holds the action mask, or a frame stack of masks.

    :param observation_space: the model's observation space
    :param mask_width: length of one mask
    :return: the key, or None if no entry has a mask's name and size
    """
    leaves = get_leaves(observation_space)
    return next((key for key in MASK_KEYS if key in leaves and math.prod(leaves[key].shape) % mask_width == 0), None)


def read_observation_masks(observations: Any, key: str, mask_width: int) -> np.ndarray:
    """Read masks from Dict observations. PettingZoo gives an inactive agent no legal action, so zeros allow all.

    :param observations: a batch
    :param key: the entry that holds masks, or stacks of masks with the newest last
    :param mask_width: length of one mask
    :return: (batch_size, mask_width)
    """
    masks = np.reshape(observations[key], (len(observations[key]), -1))[:, -mask_width:]
    return np.where(masks.any(1, keepdims=True), masks, True)


class MaskReader:
    """Reads a VecEnv's masks from the outermost `action_masks` method, or else from its observations.

    :param env: the VecEnv
    :param mask_width: length of one mask
    """

    def __init__(self, env: VecEnv, mask_width: int) -> None:
        self._env, self._mask_width, self._normalizer = env, mask_width, unwrap_vec_normalize(env)
        self._method, self.reads_sub_envs = self._find_vec_env_method(), False
        with suppress(AttributeError, NotImplementedError):  # the adapters of SuperSuit and EnvPool have no has_attr
            if self._method is None and env.has_attr("action_masks"):
                self._method, self.reads_sub_envs = partial(env.env_method, "action_masks"), True
        self._key = None if self._method else find_mask_key(env.observation_space, mask_width)
        normalizes = self._normalizer is not None and self._normalizer.norm_obs
        self._is_normalized = normalizes and self._key in (getattr(self._normalizer, "norm_obs_keys", None) or ())
        self.has_masks = bool(self._method or self._key)
        self.is_hidden = bool(self._method or self._is_normalized)  # whether an observation does not show them

    def read_masks(self, observations: Observation) -> Any:
        """Read the current masks.

        :param observations: the env's current observations
        :return: one mask for each env, in any form that `ActionEncoder.encode_masks` accepts
        """
        if self._method:
            return self._method()
        raw = self._normalizer.old_obs if self._normalizer and self._is_normalized else observations
        return read_observation_masks(raw, str(self._key), self._mask_width)

    def read_final_mask(self, info: dict[str, Any]) -> Any:
        """Read the mask of an episode's final state.

        :param info: the info of the step that ended the episode
        :return: a batch of one mask, or None if the mask is unknown
        """
        if self._key is None or self._is_normalized:  # VecNormalize's clipping cannot be undone
            mask = info.get(TERMINAL_MASK, info.get("action_mask"))
            return None if mask is None else [mask]
        if (final := info.get("terminal_observation")) is None:
            return None
        return read_observation_masks({self._key: [final[self._key]]}, self._key, self._mask_width)

    def warn_of_unused_masks(self) -> None:
        """Warn if the env has something like a mask that this reader does not apply."""
        reset_infos, leaves = vars(get_base_env(self._env)).get("reset_infos"), get_leaves(self._env.observation_space)
        if key := next((key for key in MASK_KEYS if key in leaves), None):
            cause = f"obs[{key!r}] has shape {leaves[key].shape}, but a mask has {self._mask_width} entries"
        elif isinstance(reset_infos, list | tuple) and any("action_mask" in info for info in reset_infos):
            cause = "info['action_mask'] is applied only under sb3_accelq.InfoActionMask"
        else:
            return
        warnings.warn(f"Actions are not masked: {cause}. learn(use_masking=False) silences this.", stacklevel=2)

    def _find_vec_env_method(self) -> Callable[[], Any] | None:
        base_env = get_base_env(self._env)
        for layer in (*get_wrappers(self._env), base_env, vars(base_env).get("venv")):
            with suppress(AttributeError):  # a wrapper's own __getattr__ would search the layers below it
                if callable(method := object.__getattribute__(layer, "action_masks")):
                    return method
        return None


class InfoActionMask(gym.Wrapper):
    """Provides `action_masks()` from `info["action_mask"]`, as Gymnasium's Taxi returns it.

    :param env: the env to wrap
    """

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        """See `gymnasium.Env.reset`."""
        observation, info = self.env.reset(**kwargs)
        self._mask = info["action_mask"]
        return observation, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        """See `gymnasium.Env.step`."""
        result = self.env.step(action)
        self._mask = result[4]["action_mask"]
        return result

    def action_masks(self) -> np.ndarray:
        """Get the current mask.

        :return: (mask_width,) True for each legal action
        """
        return np.array(flatten_mask(self._mask), dtype=bool)


class _ArrayWithMasks(np.ndarray):
    action_masks: Any = None


class _DictWithMasks(dict):
    action_masks: Any = None


def attach_masks(env: VecEnv) -> VecEnv:
    """Make an env's observations carry their masks to `predict`, for evaluation loops that pass none.

    The result is a second view of the env's state and not a wrapper, because SB3 pairs an evaluation env's wrappers
    with the training env's.

    :param env: the VecEnv, which is not modified
    :return: the view, or `env` if `predict` needs no further masks
    """
    if not isinstance(env, VecEnv):
        raise ValueError(f"attach_masks needs a VecEnv, such as make_vec_env returns, got a {type(env).__name__}")
    if isinstance(env, _MaskCarrier) or not _create_reader(env).is_hidden:
        return env
    return _create_view(env, _derive_carrier_class(type(env)))


class _CarrierMeta(ABCMeta):
    def __instancecheck__(cls, instance: object) -> bool:
        """SB3's `EvalCallback` warns unless the training env is an instance of the evaluation env's class."""
        return isinstance(instance, cls.__bases__[1])


class _MaskCarrier:
    def reset(self: Any) -> Any:
        return self._attach_masks(super().reset())  # type: ignore[misc]

    def step_wait(self: Any) -> tuple[Any, ...]:
        observations, *rest = super().step_wait()  # type: ignore[misc]
        return self._attach_masks(observations), *rest

    def _attach_masks(self: Any, observations: Any) -> Any:
        carrier = _DictWithMasks(observations) if is_dict(observations) else observations.view(_ArrayWithMasks)
        carrier.action_masks = self._mask_reader.read_masks(observations)
        return carrier

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Pickle the plain env, so that the file opens without this package."""
        return operator.getitem, ([_create_view(self, type(self).__bases__[1])], 0)


def _create_reader(env: VecEnv) -> MaskReader:
    return MaskReader(env, ActionEncoder(env.action_space).mask_width)


@cache
def _derive_carrier_class(env_class: type) -> type:
    # A slot keeps the reader out of the dict that the view shares with the env.
    return _CarrierMeta(env_class.__name__, (_MaskCarrier, env_class), {"__slots__": ("_mask_reader",)})


def _create_view(env: Any, view_class: type) -> Any:
    view: Any = object.__new__(view_class)
    view.__dict__ = vars(env)
    if isinstance(view, _MaskCarrier):
        view._mask_reader = _create_reader(env)  # type: ignore[attr-defined]
    return view
