"""VecNormalize statistics, which are saved with each of a run's models."""

import pickle
from collections.abc import Callable
from pathlib import Path

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback, CallbackList, CheckpointCallback, EvalCallback
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecNormalize

from sb3_accelq.dqn.serialization.archive import read_statistics
from sb3_accelq.errors import DivergenceError
from sb3_accelq.files import atomic_write
from sb3_accelq.zoo.runs import BEST_MODEL_NAME, RunDirectory


def check_statistics(normalizer: VecNormalize) -> None:
    """Raise DivergenceError if a running mean or variance is non-finite.

    :param normalizer: the training env's wrapper
    """
    obs_rms = vars(normalizer).get("obs_rms", {})
    for moments in [normalizer.ret_rms, *(obs_rms.values() if isinstance(obs_rms, dict) else [obs_rms])]:
        if not np.isfinite([moments.mean, moments.var]).all():
            raise DivergenceError("VecNormalize's statistics are non-finite, so the model was not saved")


def save_statistics(normalizer: VecNormalize | None, path: Path) -> None:
    """Write the file of `VecNormalize.save` atomically.

    :param normalizer: the training env's wrapper
    :param path: the file to replace
    """
    with atomic_write(path) as file:
        pickle.dump(normalizer, file)


def read_checkpoint_statistics(path: Path) -> dict[str, RunningMeanStd | dict[str, RunningMeanStd]]:
    """Read the statistics in a checkpoint without loading its replay buffer.

    :param path: a file written by `save_checkpoint` under VecNormalize
    :return: VecNormalize's attributes `obs_rms` and `ret_rms`
    """
    return {name: value for name, value in (read_statistics(path) or {}).items() if name.endswith("_rms")}


class SaveStatisticsCallback(BaseCallback):
    """Save the training env's VecNormalize periodically.

    :param get_path: maps the timestep count to the file
    :param save_freq: the number of callback calls between saves
    """

    def __init__(self, get_path: Callable[[int], Path], save_freq: int = 1) -> None:
        super().__init__()
        self._get_path, self._save_freq = get_path, save_freq

    def _on_step(self) -> bool:
        if self.n_calls % self._save_freq == 0:
            save_statistics(self.model.get_vec_normalize_env(), self._get_path(self.num_timesteps))
        return True


def add_statistics_callbacks(callbacks: list[BaseCallback], run: RunDirectory) -> list[BaseCallback]:
    """Save the statistics whenever one of the zoo's callbacks saves a model.

    :param callbacks: the callbacks that the zoo created; its EvalCallback is modified in place
    :param run: the run to write to
    :return: the extended list
    """

    def create_callback(name_template: str, save_freq: int = 1) -> BaseCallback:
        return SaveStatisticsCallback(lambda steps: run.get_statistics_path(name_template.format(steps)), save_freq)

    extended: list[BaseCallback] = []
    for callback in callbacks:
        if isinstance(callback, EvalCallback):
            callback.callback_on_new_best = CallbackList([create_callback(BEST_MODEL_NAME), create_callback("")])
        elif isinstance(callback, CheckpointCallback):
            extended.append(create_callback("rl_model_{}_steps", callback.save_freq))
        extended.append(callback)
    return extended
