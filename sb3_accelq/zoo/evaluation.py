"""Evaluation envs: a step limit for episodes that never end, and action masks."""

import warnings
from collections.abc import Callable
from copy import copy
from functools import partial
from typing import TYPE_CHECKING, Any, SupportsFloat, TypeVar

import gymnasium as gym
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.monitor import Monitor

import sb3_accelq

if TYPE_CHECKING:
    from rl_zoo3.exp_manager import ExperimentManager

MAX_EVALUATION_STEPS = 30_000  # above the 27,000 steps of a full Atari game
MAX_NATIVE_ENVS = 16  # by default, native Atari evaluation plays up to this many episodes at once
_LIMIT_ATTRIBUTES = ("_max_episode_steps", "max_episode_steps", "max_episode_length", "max_steps")
_FRAME_LIMIT = "max_num_frames_per_episode"

Manager = TypeVar("Manager", bound="ExperimentManager")
StepResult = tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]


class _Truncation(gym.Wrapper):
    """Truncates below the Monitor, so that the Monitor and wrappers such as EpisodicLifeEnv see a real episode end."""

    truncate = False
    reset_count = 0

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        self.truncate, self.reset_count = False, self.reset_count + 1
        return self.env.reset(**kwargs)

    def step(self, action: Any) -> StepResult:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated, truncated or self.truncate, info


class EvaluationStepLimit(gym.Wrapper):
    """Guarantee that `evaluate_policy`, which waits for `info["episode"]`, sees every episode end.

    An episode is truncated after `MAX_EVALUATION_STEPS` agent steps, unless the env declares a higher limit.

    :param env: the zoo's Monitor
    :param env_wrapper: applies the config's wrappers, which go between the Monitor and this wrapper
    """

    def __init__(self, env: Monitor, env_wrapper: Callable[[gym.Env], gym.Env] | None = None) -> None:
        declared = [(env.unwrapped.spec.kwargs if env.unwrapped.spec else {}).get(_FRAME_LIMIT)]
        self._monitor, self._truncation = env, _Truncation(env.env)
        env.env = self._truncation
        super().__init__(env_wrapper(env) if env_wrapper else env)
        declared += [self.get_wrapper_attr(name) for name in _LIMIT_ATTRIBUTES if self.has_wrapper_attr(name)]
        self._limit = max([MAX_EVALUATION_STEPS, *(limit + 1 for limit in declared if isinstance(limit, int))])
        self._step_count = 0
        self._unreported: tuple[dict[str, Any], dict[str, Any]] | None = None

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        """Reset the env, and complete the last `info` if the Monitor did not report that episode.

        :param kwargs: `seed` and `options`
        :return: the observation and the info
        """
        reset_count = self._truncation.reset_count
        result = self.env.reset(**kwargs)
        if self._truncation.reset_count > reset_count:  # not so after a lost life in an Atari game
            self._step_count = 0
            if self._unreported:  # a wrapper above the Monitor ended it; the VecEnv has yet to return that info
                info, info["episode"] = self._unreported
        self._unreported = None
        return result

    def step(self, action: Any) -> StepResult:
        """Step the env, and truncate the episode with a warning at the limit.

        :param action: the agent's action
        :return: the observation, reward, terminated, truncated and info
        """
        self._step_count += 1
        self._truncation.truncate = at_limit = self._step_count >= self._limit
        rewards = self._monitor.rewards
        observation, reward, terminated, truncated, info = self.env.step(action)
        if at_limit and not terminated:
            truncated = True
            warnings.warn(
                f"An evaluation episode reached the cap of {self._limit:,} steps and was truncated. "
                "To choose the time limit, pass --env-kwargs max_episode_steps:N",
                stacklevel=1,
            )
        if (terminated or truncated) and "episode" not in info:
            info = dict(info)
            self._unreported = info, {"r": round(sum(rewards), 6), "l": len(rewards)}
        return observation, reward, terminated, truncated, info


def copy_with_step_limit(manager: Manager) -> Manager:
    """Copy an ExperimentManager so that its `create_envs` applies `EvaluationStepLimit`.

    :param manager: the manager, which stays unchanged
    :return: a shallow copy
    """
    manager = copy(manager)
    manager.env_wrapper = partial(EvaluationStepLimit, env_wrapper=manager.env_wrapper)
    return manager


def limit_native_frames(env_id: str, env_kwargs: dict[str, Any]) -> dict[str, Any]:
    """Give a native Atari evaluation env a frame limit if it has none.

    :param env_id: the Atari game
    :param env_kwargs: the evaluation env's arguments
    :return: `env_kwargs` with a positive `max_num_frames_per_episode`
    """
    from sb3_accelq.envs.atari import FRAME_SKIP

    if (gym.spec(env_id).kwargs | env_kwargs).get(_FRAME_LIMIT):
        return env_kwargs
    warnings.warn(
        f"{env_id} has no {_FRAME_LIMIT}, so evaluation episodes get a cap of {MAX_EVALUATION_STEPS:,} steps",
        stacklevel=1,
    )
    return env_kwargs | {_FRAME_LIMIT: MAX_EVALUATION_STEPS * FRAME_SKIP}


class AttachMasksCallback(BaseCallback):
    """Attach action masks to the env of the last EvalCallback, which is the zoo's.

    It runs at the start of training, because EvalCallback warns if the env's type differs during its initialization.
    """

    def _on_training_start(self) -> None:
        evaluator = [callback for callback in self.locals["callback"].callbacks if isinstance(callback, EvalCallback)][
            -1
        ]
        evaluator.eval_env = sb3_accelq.attach_masks(evaluator.eval_env)

    def _on_step(self) -> bool:
        return True
