"""The directory that the zoo's `train` writes for a run.

<env>_<id>/<env>.zip, best_model.zip, rl_model_<steps>_steps.zip, checkpoint/latest.zip
<env>_<id>/<env>/config.yml, args.yml, vecnormalize.pkl      the final model's statistics
<env>_<id>/<env>/<model name>/vecnormalize.pkl               another model's statistics
"""

import glob
import importlib
import json
import re
import warnings
import zipfile
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import gymnasium as gym
import yaml

from sb3_accelq.zoo.config_parsing import Hyperparams
from sb3_accelq.zoo.families import register_family

BEST_MODEL_NAME, CHECKPOINT_PATH, STATISTICS_NAME = "best_model", Path("checkpoint", "latest.zip"), "vecnormalize.pkl"


def read_model_attributes(model_path: Path) -> dict[str, Any]:
    """Read a saved model's JSON attributes without loading it.

    :param model_path: the zip file
    :return: the attributes, with pickled values left encoded
    """
    with zipfile.ZipFile(model_path) as archive:
        return json.loads(archive.read("data"))


def find_latest_run_id(algo_directory: Path, env_name: str) -> int:
    """Find the highest id of a run that has a config.yml, which the directory of a study lacks.

    :param algo_directory: `<log folder>/<algo>`
    :param env_name: the env id, with "-" for "/"
    :return: the id, or 0 if there is no such run
    """
    configs = algo_directory.glob(f"{glob.escape(env_name)}_*/{glob.escape(env_name)}/config.yml")
    suffixes = (config.parents[1].name.removeprefix(f"{env_name}_") for config in configs)
    return max(map(int, filter(str.isdigit, suffixes)), default=0)


class RunDirectory:
    """The files of one run.

    :param config_directory: the subdirectory that is named after the env and holds config.yml
    """

    def __init__(self, config_directory: Path) -> None:
        self.config_directory = config_directory
        self.path, self.env_name = config_directory.parent, config_directory.name

    @classmethod
    def find(cls, directory: Path, env_name: str | None = None) -> Self | None:
        """Find the run in a directory.

        :param directory: `<env>_<id>`
        :param env_name: the preferred env
        :return: the run of that env, otherwise the only run, otherwise None
        """
        if env_name and (directory / env_name / "config.yml").is_file():
            return cls(directory / env_name)
        found = [path.parent for path in directory.glob("*/args.yml") if path.with_name("config.yml").is_file()]
        return cls(found[0]) if len(found) == 1 else None

    @cached_property
    def arguments(self) -> dict[str, Any]:
        """The command-line arguments of `train`."""
        return self._read_yaml("args.yml")

    @cached_property
    def hyperparams(self) -> Hyperparams:
        """The config as the zoo interpreted it in training."""
        hyperparams = self._read_yaml("config.yml")
        if env_kwargs := hyperparams.get("env_kwargs") or self.arguments.get("env_kwargs"):
            hyperparams["env_kwargs"] = env_kwargs
        if isinstance(learning_rate := hyperparams.get("learning_rate"), str):
            hyperparams["learning_rate"] = re.sub("^[^_]*_", "lin_", learning_rate)
        if hyperparams.get("normalize") == {}:
            hyperparams["normalize"] = True
        return hyperparams

    def _read_yaml(self, name: str) -> dict[str, Any]:
        path = self.config_directory / name
        try:
            return dict(yaml.unsafe_load(path.read_bytes()))  # as in the zoo, since it may name classes
        except FileNotFoundError:
            return {}
        except (yaml.YAMLError, TypeError, ValueError) as error:
            raise ValueError(f"Cannot parse {path}: {error}") from error

    def register_env(self) -> None:
        """Import the run's `--gym-packages` and its env family's package, unless the env is registered."""
        if (env_id := self.arguments.get("env", "")) not in gym.registry:
            for package in self.arguments.get("gym_packages") or []:
                importlib.import_module(package)
            register_family(env_id)

    def get_model_path(self, best: bool = False) -> Path:
        """Return the path of the final or the best model.

        :param best: whether to select the model with the best evaluation
        :return: the path, which may not exist
        """
        return self.path / f"{BEST_MODEL_NAME if best else self.env_name}.zip"

    def find_last_checkpoint(self) -> Path | None:
        """Find the checkpoint with the most timesteps, written by `--save-freq` or by CheckpointCallback.

        :return: None if the run has no checkpoint
        """
        paths = [*self.path.glob("rl_model_*_steps.zip"), *self.path.glob(str(CHECKPOINT_PATH))]
        return max(paths, key=lambda path: read_model_attributes(path)["num_timesteps"], default=None)

    def get_statistics_path(self, model_name: str = "") -> Path:
        """Return the path of a model's VecNormalize file.

        :param model_name: the stem of the model's file; by default, the final model
        :return: the path, which may not exist
        """
        return self.config_directory / ("" if model_name == self.env_name else model_name) / STATISTICS_NAME

    def find_statistics(self, model_path: Path) -> Path:
        """Find the VecNormalize file that was saved with a model, or fall back to the final model's with a warning.

        :param model_path: one of the run's models
        :return: an existing file
        """
        if (path := self.get_statistics_path(model_path.stem)).is_file():
            return path
        if not (fallback := self.get_statistics_path()).is_file():
            raise ValueError(f"{model_path} was trained with VecNormalize, but its statistics are missing: {path}")
        # Until the final model is saved, that file holds the best model's statistics.
        if model_path.stem != BEST_MODEL_NAME or self.get_model_path().is_file():
            warnings.warn(f"The run has no statistics for {model_path.name}, using {fallback}", stacklevel=2)
        return fallback

    def remove_if_unused(self) -> None:
        """Remove the directory if it holds only monitor files, so that it does not count as the latest run."""
        with suppress(OSError):  # it does not exist, or another process is using it
            self.config_directory.rmdir()
            for monitor_path in self.path.glob("*.monitor.csv"):
                monitor_path.unlink()
            self.path.rmdir()
