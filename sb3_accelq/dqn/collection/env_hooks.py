"""Hooks on an env's methods that validate their results and detect resets by other code."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecEnvWrapper

from sb3_accelq.spaces.validation import reshape_to_batch

_STEP_FIELDS = ("observation", "reward", "terminated", "truncated", "info")
_SCALAR_TYPES = frozenset({bool, int, float, np.bool_, np.int64, np.float32, np.float64})


def get_wrappers(env: VecEnv) -> list[Any]:
    """List the wrappers of a VecEnv.

    :param env: the VecEnv
    :return: its `VecEnvWrapper`s, outermost first
    """
    return [env, *get_wrappers(env.venv)] if isinstance(env, VecEnvWrapper) else []


def get_base_env(env: VecEnv) -> VecEnv:
    """Find the innermost VecEnv, which is a wrapper if it adapts another library's vector env.

    :param env: the VecEnv
    :return: the innermost layer that has SB3's API
    """
    return get_base_env(env.venv) if isinstance(env, VecEnvWrapper) and isinstance(env.venv, VecEnv) else env


class _CountedReset:
    """An env's `reset`, with a call count."""

    def __init__(self, reset: Callable[..., Any]) -> None:
        self.__wrapped__, self.count = reset, 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.count += 1
        return self.__wrapped__(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ([self.__wrapped__], 0)  # a copy of the env gets the plain method


class ResetDetector:
    """Detects that other code, such as an evaluation, has reset the training env.

    Its counters stay on the env, because such code also runs between `learn` calls.
    """

    def __init__(self) -> None:
        self._env: VecEnv | None = None
        self._counters: list[_CountedReset] = []
        self._count = 0

    def poll(self, env: VecEnv | None) -> bool:
        """Check for resets.

        :param env: the training env
        :return: whether it was reset since the previous call, which is False for a new env
        """
        is_same_env, previous_count = env is self._env, self._count
        if not is_same_env and env is not None:
            base_env, self._env = get_base_env(env), env
            targets = [each.unwrapped for each in base_env.envs] if isinstance(base_env, DummyVecEnv) else [base_env]
            for target in (target for target in targets if not isinstance(target.reset, _CountedReset)):
                vars(target)["reset"] = _CountedReset(target.reset)
            self._counters = [vars(target)["reset"] for target in targets]
        self._count = sum([counter.count for counter in self._counters])
        return is_same_env and self._count != previous_count


@contextmanager
def validate_env_api(env: VecEnv | None) -> Iterator[None]:
    """Validate what each env of a `DummyVecEnv` returns, before `Monitor` fails on it or NumPy broadcasts it.

    :param env: the training env
    """
    base_env = env and get_base_env(env)
    with ExitStack() as stack:
        for outer_env in base_env.envs if isinstance(base_env, DummyVecEnv) else ():
            target = outer_env.env if isinstance(outer_env, Monitor) else outer_env
            for name, validate in (("step", _validate_step), ("reset", _validate_reset)):
                stack.callback(_restore_attribute, target, name, vars(target).get(name))
                vars(target)[name] = partial(validate, getattr(target, name), target.observation_space)
        yield


def _restore_attribute(target: gym.Env, name: str, value: Any) -> None:
    vars(target).pop(name, None)
    if value is not None:
        vars(target)[name] = value


def _validate_reset(reset: Callable[..., Any], space: gym.Space, *args: Any, **kwargs: Any) -> Any:
    result = reset(*args, **kwargs)
    _validate_fields("reset", result, ("observation", "info"))
    if type(result[0]) is not np.ndarray or result[0].shape != space.shape:
        reshape_to_batch("The observation from reset()", result[0], space, 1)
    return result


def _validate_step(step: Callable[..., Any], space: gym.Space, action: Any) -> Any:
    result = step(action)
    if type(result) is not tuple or len(result) != 5 or type(result[4]) is not dict:
        _validate_fields("step", result, _STEP_FIELDS)
    if not _SCALAR_TYPES.issuperset(map(type, result[1:4])):
        for name, value in zip(_STEP_FIELDS[1:4], result[1:4], strict=True):
            if not (value is None and name != "reward") and (np.size(value) != 1 or not _is_real(value)):
                raise ValueError(f"The {name} from step() must be a single number or bool, got {value!r}")
    return result


def _is_real(value: Any) -> bool:
    return hasattr(value, "__float__") and getattr(getattr(value, "dtype", None), "kind", "f") in "biuf"


def _validate_fields(method: str, result: Any, fields: Sequence[str]) -> None:
    if not isinstance(result, tuple | list) or len(result) != len(fields):
        received = f"{len(result)} values" if isinstance(result, tuple | list) else f"a {type(result).__name__}"
        raise ValueError(f"The env's {method}() must return ({', '.join(fields)}), got {received}")
    if fields[-1] == "info" and not isinstance(result[-1], Mapping):
        raise ValueError(f"The info from {method}() must be a dict, got {result[-1]!r}")


def validate_vec_step(result: Any, n_envs: int) -> tuple[Any, np.ndarray, np.ndarray, Any]:
    """Validate the result of a third-party VecEnv's `step`.

    :param result: what `step` returned
    :param n_envs: number of envs
    :return: observations, rewards (n_envs,), dones (n_envs,) and infos
    """
    _validate_fields("step", result, ("observations", "rewards", "dones", "infos"))
    observations, rewards, dones, infos = result
    if not isinstance(infos, Sequence | np.ndarray) or len(infos) != n_envs or not isinstance(infos[0], Mapping):
        raise ValueError(f"The infos from step() must be a list of {n_envs} dicts, got {infos!r}")
    rewards = reshape_to_batch("The env's reward", rewards, np.empty(()), n_envs)
    return observations, rewards, reshape_to_batch("The env's dones", dones, np.empty(()), n_envs).astype(bool), infos
