"""Adapter from Gymnasium's vector API to SB3's."""

import time
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.wrappers.vector import DictInfoToList
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn
from stable_baselines3.common.vec_env.patch_gym import _patch_env

from sb3_accelq.dqn.collection.masks import TERMINAL_MASK
from sb3_accelq.dqn.collection.transition_queue import TransitionQueue
from sb3_accelq.spaces.actions import validate_action_space
from sb3_accelq.spaces.tree import Observation, map_leaves
from sb3_accelq.spaces.validation import validate_observation_space

RESET_STEP = "reset_step"  # info key of a step that only resets its env, and so is no transition


class GymnasiumVecEnv(VecEnv):
    """SB3 `VecEnv` around a `gymnasium.vector.VectorEnv` in any autoreset mode.

    In next-step mode, the step that ends an episode returns its final observation, and the following step has
    `info[RESET_STEP]` set.

    :param env: the vector env
    """

    def __init__(self, env: VectorEnv) -> None:
        for name in ("num_envs", "single_observation_space", "single_action_space"):
            if getattr(env, name, None) is None:
                raise ValueError(f"The vector env {type(env).__name__} has no {name}, which Gymnasium's API requires")
        # The attribute comes first, because Gymnasium's own vector envs write the mode into a shared metadata dict.
        mode = getattr(env.unwrapped, "autoreset_mode", env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self.autoreset_mode = AutoresetMode(mode)
        self.vector_env = env if isinstance(env, DictInfoToList) else DictInfoToList(env)
        self._needs_reset = np.zeros(env.num_envs, bool)
        self._returns, self._lengths = np.zeros(env.num_envs), np.zeros(env.num_envs, np.int64)
        self._start_time, self.transition_queue = time.time(), TransitionQueue(env.num_envs)
        super().__init__(env.num_envs, env.single_observation_space, env.single_action_space)
        self._has_masks = self.has_attr("action_masks")

    def reset(self) -> Observation:
        """See `VecEnv.reset`."""
        observations, self.reset_infos = self.vector_env.reset(seed=self._seeds[0], options=self._options[0] or None)  # type: ignore[assignment]
        self._reset_seeds()
        self._reset_options()
        self._needs_reset[:] = self._returns[:] = self._lengths[:] = 0
        return observations

    def step_async(self, actions: np.ndarray) -> None:
        """See `VecEnv.step_async`."""
        self._actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        """See `VecEnv.step_wait`."""
        infos: Any
        observations, rewards, terminated, truncated, infos = self.vector_env.step(self._actions)
        dones, is_transition = np.logical_or(terminated, truncated), ~self._needs_reset
        self._returns += rewards * is_transition
        self._lengths += is_transition
        for index in np.flatnonzero(self._needs_reset).tolist():
            infos[index][RESET_STEP] = True
        for index in np.flatnonzero(dones).tolist():
            self._finish_episode(index, infos[index], observations, bool(truncated[index] and not terminated[index]))
        if self.autoreset_mode is AutoresetMode.NEXT_STEP:
            self._needs_reset = dones.copy()
        elif self.autoreset_mode is AutoresetMode.DISABLED and dones.any():
            observations, _ = self.vector_env.reset(options={"reset_mask": dones.copy()})
        return observations, np.array(rewards, np.float32), dones, infos

    def _finish_episode(self, index: int, info: dict[str, Any], observations: Observation, is_timeout: bool) -> None:
        if self.autoreset_mode is AutoresetMode.SAME_STEP:
            if "final_obs" not in info:
                raise ValueError(f"Env {index} ended an episode without info['final_obs'], which same-step mode needs")
            info |= info.pop("final_info", {})
            info["terminal_observation"] = map_leaves(np.array, info.pop("final_obs"))
        else:
            info["terminal_observation"] = map_leaves(lambda leaf: np.array(leaf[index]), observations)
            if is_timeout and self._has_masks:
                info[TERMINAL_MASK] = self.vector_env.unwrapped.call("action_masks")[index]  # type: ignore[attr-defined]
        seconds = round(time.time() - self._start_time, 6)
        info.setdefault("episode", {"r": float(self._returns[index]), "l": int(self._lengths[index]), "t": seconds})
        info["TimeLimit.truncated"] = is_timeout
        self._returns[index] = self._lengths[index] = 0

    def close(self) -> None:
        """See `VecEnv.close`."""
        self.vector_env.close()

    def has_attr(self, attr_name: str) -> bool:
        """See `VecEnv.has_attr`."""
        env = self.vector_env.unwrapped
        # A failed lookup would shut down an AsyncVectorEnv's workers.
        return all(env.call("has_wrapper_attr", attr_name)) if hasattr(env, "call") else hasattr(env, attr_name)

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        """See `VecEnv.get_attr`."""
        env = self.vector_env.unwrapped
        if not self.has_attr(attr_name):
            raise AttributeError(f"{env} has no attribute {attr_name!r}")
        if not hasattr(env, "call"):
            return [getattr(env, attr_name) for _ in self._get_indices(indices)]
        return self.env_method("get_wrapper_attr", attr_name, indices=indices)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        """See `VecEnv.set_attr`."""
        values = self.get_attr(attr_name) if indices is not None else [value] * self.num_envs
        for index in self._get_indices(indices):
            values[index] = value
        self.vector_env.unwrapped.set_attr(attr_name, values)  # type: ignore[attr-defined]

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        """Call a method of every sub-env, as Gymnasium cannot select some, and return the results at `indices`."""
        env: Any = self.vector_env.unwrapped
        has_sub_envs = hasattr(env, "call")
        results = env.call(method_name, *args, **kwargs) if has_sub_envs else getattr(env, method_name)(*args, **kwargs)
        selected = self._get_indices(indices)
        if method_name == "action_masks":  # a final state may have no legal action, and its action is ignored
            results = [None if ignored else mask for mask, ignored in zip(results, self._needs_reset, strict=True)]
        return [results[index] for index in selected]

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        """See `VecEnv.env_is_wrapped`."""
        return [wrapper_class is Monitor for _ in self._get_indices(indices)]


def adapt_env(env: Any) -> gym.Env | VecEnv:
    """Give an env an API that SB3 can wrap, and validate its spaces, on which SB3's wrappers would fail obscurely.

    :param env: a Gymnasium or OpenAI Gym env, a Gymnasium vector env or a VecEnv
    :return: a Gymnasium env or a VecEnv
    """
    if not isinstance(env, VecEnv):
        env = GymnasiumVecEnv(env) if isinstance(env, VectorEnv) else _patch_env(env)
    validate_observation_space(env.observation_space)
    validate_action_space(env.action_space)
    return env
