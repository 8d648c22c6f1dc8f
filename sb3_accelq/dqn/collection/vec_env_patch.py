"""A faster `step_wait` for `DummyVecEnv`, which also keeps what an episode's final state showed."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecFrameStack, unwrap_vec_wrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from sb3_accelq.dqn.collection.env_hooks import get_base_env
from sb3_accelq.dqn.collection.masks import TERMINAL_MASK
from sb3_accelq.spaces.actions import flatten_mask
from sb3_accelq.spaces.tree import Key, is_dict
from sb3_accelq.spaces.validation import find_non_finite_row, reshape_to_batch

NON_FINITE_END = "non_finite_terminal_observation"  # info key; VecNormalize would clip the value into a plausible one
_IMMUTABLE_TYPES = frozenset({bool, int, float, str, type(None), np.bool_, np.int64, np.float32, np.float64})


@contextmanager
def patch_dummy_vec_env(env: VecEnv, has_masks: bool) -> Iterator[None]:
    """Temporarily replace `step_wait` of the `DummyVecEnv` under an env's wrappers, if there is one.

    :param env: the VecEnv
    :param has_masks: whether to record each sub-env's `action_masks()` at a timeout
    """
    with ExitStack() as stack:
        wrapper: Any = unwrap_vec_wrapper(env, VecFrameStack)
        if wrapper and len(wrapper.observation_space.shape or ()) == 3 and not wrapper.stacked_obs.channels_first:
            # Store each frame contiguously. The values stay the same, and each later copy is faster.
            frames = wrapper.stacked_obs
            frames.stacked_obs = np.moveaxis(np.moveaxis(frames.stacked_obs, -1, 1).copy(), 1, -1)
            stack.callback(lambda: setattr(frames, "stacked_obs", np.ascontiguousarray(frames.stacked_obs)))
        if type(base_env := get_base_env(env)) is DummyVecEnv and "step_wait" not in vars(base_env):
            vars(base_env)["step_wait"] = partial(_step_envs, base_env, has_masks)
            stack.callback(vars(base_env).pop, "step_wait")
        yield


def _step_envs(venv: Any, has_masks: bool) -> VecEnvStepReturn:
    buffers, rewards, dones, infos = venv.buf_obs, venv.buf_rews, venv.buf_dones, []
    for index, env in enumerate(venv.envs):
        observation, rewards[index], terminated, truncated, info = env.step(venv.actions[index])
        info = _copy_info(info) if info else {}
        info["TimeLimit.truncated"] = truncated and not terminated
        dones[index] = done = terminated or truncated
        _write_observation(buffers, index, observation)
        if done:
            if any(find_non_finite_row(buffer[index : index + 1]) == 0 for buffer in buffers.values()):
                info[NON_FINITE_END] = True
            info["terminal_observation"] = _copy_value(observation)  # the reset may write into the same array
            if has_masks and not terminated:
                info[TERMINAL_MASK] = np.array(flatten_mask(env.get_wrapper_attr("action_masks")()))
            observation, venv.reset_infos[index] = env.reset()
            _write_observation(buffers, index, observation)
        infos.append(info)
    venv.buf_infos = infos
    observations = buffers[None].copy() if None in buffers else {key: leaf.copy() for key, leaf in buffers.items()}
    return observations, rewards.copy(), dones.copy(), infos


def _copy_info(info: Mapping[Any, Any]) -> dict[Any, Any]:
    return {key: value if type(value) in _IMMUTABLE_TYPES else _copy_value(value) for key, value in info.items()}


def _copy_value(value: Any) -> Any:
    """Do what `deepcopy` does, several times faster for a numeric array or a flat dict."""
    if type(value) is np.ndarray and not value.dtype.hasobject:
        return value.copy("K")
    is_flat = type(value) is dict and _IMMUTABLE_TYPES.issuperset(map(type, value.values()))
    return value.copy() if is_flat else deepcopy(value)


def _write_observation(buffers: dict[Key, np.ndarray], index: int, observation: Any) -> None:
    for key, buffer in buffers.items():
        if key is not None and not (is_dict(observation) and key in observation):
            raise ValueError(f"Env {index}'s observation must be a dict with the key {key!r}, got {observation!r}")
        value = observation if key is None else observation[key]
        if getattr(value, "shape", ()) != buffer.shape[1:]:  # a list, or what NumPy might broadcast
            value = reshape_to_batch(f"Env {index}'s observation", value, buffer[index], 1)[0]
        buffer[index] = value
