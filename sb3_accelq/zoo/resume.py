"""Resuming with `-i`: a model keeps the hyperparameters that it was trained with, whatever the defaults are now."""

import warnings
from functools import cached_property
from pathlib import Path

from stable_baselines3.common.vec_env import VecNormalize

from sb3_accelq.dqn.serialization.archive import read_statistics
from sb3_accelq.zoo.config_parsing import ZOO_KEYS, Hyperparams, as_dict, get_parameters, parse_hyperparams
from sb3_accelq.zoo.configs import get_default_hyperparams
from sb3_accelq.zoo.frame_skip import resolve_frame_skip
from sb3_accelq.zoo.runs import CHECKPOINT_PATH, STATISTICS_NAME, RunDirectory, read_model_attributes

_NETWORK_KEYS = ("policy", "policy_kwargs")


class PretrainedRun:
    """The model that `-i` selects, and its run directory unless it is a standalone file.

    :param model_path: the model's file
    :param algo: the `--algo` name
    :param env_id: the env to continue on, which may differ from the run's
    """

    def __init__(self, model_path: Path, algo: str, env_id: str) -> None:
        self._model_path, self._algo, self._env_id = model_path, algo, env_id
        directory = model_path.parent
        directory = directory.parent if directory.name == CHECKPOINT_PATH.parent.name else directory
        env_name = env_id.replace("/", "-")
        self._run = RunDirectory.find(directory, env_name)
        self._adjacent_statistics = directory / env_name / STATISTICS_NAME
        # On another env, the run's env_kwargs and frame skip do not apply.
        self._is_same_env = self._run is not None and self._run.env_name == env_name

    @cached_property
    def _embeds_statistics(self) -> bool:
        return read_statistics(self._model_path) is not None

    def _has_statistics(self) -> bool:
        return self._embeds_statistics or self._adjacent_statistics.is_file()

    def find_statistics(self) -> Path | None:
        """Find the model's VecNormalize file.

        :return: None if the model's own file holds the statistics, or if a standalone model has none
        """
        if self._embeds_statistics:
            return None
        if self._run:
            return self._run.find_statistics(self._model_path)
        return self._adjacent_statistics if self._adjacent_statistics.is_file() else None

    def get_hyperparams(self, config: Hyperparams | None) -> Hyperparams:
        """Return the hyperparameters to resume with, before `-params` are applied.

        :param config: the entry of `-conf`, which replaces the run's hyperparameters except for its `env_kwargs`
        :return: the hyperparameters
        """
        if self._run is None:
            return self._get_standalone_hyperparams() if config is None else config
        saved = self._run.hyperparams if self._is_same_env else self._run.hyperparams | {"env_kwargs": None}
        if config is None:
            return saved
        return config | {"env_kwargs": (saved.get("env_kwargs") or {}) | (config.get("env_kwargs") or {})}

    def _get_standalone_hyperparams(self) -> Hyperparams:
        """The model holds its own arguments, so the defaults supply only the keys that the zoo reads."""
        defaults = get_default_hyperparams(self._algo, self._env_id) or {}
        hyperparams = parse_hyperparams({key: defaults[key] for key in ZOO_KEYS if key in defaults}, self._env_id)
        if not self._has_statistics():
            hyperparams["normalize"] = False
        return hyperparams | {"n_envs": read_model_attributes(self._model_path)["n_envs"]}

    def restore_fixed_hyperparams(self, hyperparams: Hyperparams, overrides: Hyperparams) -> Hyperparams:
        """Restore `policy`, `policy_kwargs` and `normalize`, on which the weights depend.

        :param hyperparams: the merged hyperparameters; a conflicting value causes a warning
        :param overrides: `-params`; a conflicting value raises ValueError
        :return: `hyperparams` with the saved values
        """
        if self._run:
            fixed = {key: self._run.hyperparams.get(key) for key in (*_NETWORK_KEYS, "normalize")}
        else:
            fixed = dict.fromkeys(_NETWORK_KEYS)
            if self._has_statistics():
                fixed["normalize"] = hyperparams.get("normalize") or True
        for key, saved in fixed.items():
            if key not in hyperparams or _canonicalize(key, hyperparams[key]) == _canonicalize(key, saved):
                continue
            if key in overrides and (self._run or key not in _NETWORK_KEYS):  # a standalone model's are not known here
                raise ValueError(f"-i cannot change {key} to {overrides[key]!r}: {self._model_path} has {saved!r}")
            warnings.warn(f"Ignoring {key}={hyperparams[key]!r}: {self._model_path} keeps its own", stacklevel=2)
        return hyperparams | fixed

    def skips_frames_twice(self) -> bool:
        """Check whether both the emulator and a wrapper skipped frames in training, as in runs of version 0.4.0.

        :return: True if the resumed run must do so too
        """
        saved = self._run.hyperparams if self._run and self._is_same_env else None
        return saved is not None and resolve_frame_skip(saved, self._env_id) != saved


def _canonicalize(key: str, value: object) -> object:
    if key == "normalize" and value:
        defaults = {name: parameter.default for name, parameter in get_parameters(VecNormalize).items()}
        return defaults | ({} if value is True else as_dict(key, value)) | {"gamma": None}  # it follows the model's
    return as_dict(key, value) if key == "policy_kwargs" else value or None
