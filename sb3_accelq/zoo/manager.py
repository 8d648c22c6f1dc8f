"""The ExperimentManager that the zoo's `train` uses for this package's algorithms."""

import warnings
from collections import OrderedDict
from contextlib import suppress
from copy import copy
from functools import partial
from pathlib import Path
from pprint import pprint
from types import SimpleNamespace
from typing import Any, cast

import optuna
from rl_zoo3.exp_manager import ExperimentManager
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.utils import configure_logger
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv, VecNormalize

from sb3_accelq import checks
from sb3_accelq.dqn.callbacks import CheckpointCallback
from sb3_accelq.dqn.fast_dqn import FastDQN
from sb3_accelq.errors import DivergenceError
from sb3_accelq.zoo import config_parsing, evaluation, normalization, trials
from sb3_accelq.zoo.config_parsing import NATIVE_ATARI, ZOO_KEYS, Hyperparams
from sb3_accelq.zoo.hyperparams import resolve_hyperparams
from sb3_accelq.zoo.interrupts import InterruptGuard, InterruptibleSubprocVecEnv
from sb3_accelq.zoo.native_atari import create_native_env
from sb3_accelq.zoo.resume import PretrainedRun
from sb3_accelq.zoo.runs import CHECKPOINT_PATH, RunDirectory


class AccelQExperimentManager(ExperimentManager):
    """ExperimentManager for `fastdqn`, `hbpaql`, `nespaql` and `cql`.

    The zoo's constructor is patched to switch its instance to this class, so this class has no constructor of its own.
    Each override is listed in `patches.PATCH_TARGETS`.
    """

    _resolved: Hyperparams
    _overrides: Hyperparams
    _pretrained: PretrainedRun | None = None
    _has_explicit_timesteps = _has_normalize_gamma = False
    _saved_timestep: int | None = None

    @property
    def _run(self) -> RunDirectory:
        return RunDirectory(Path(self.params_path))

    def setup_experiment(self) -> tuple[BaseAlgorithm, Hyperparams] | None:
        """Create the run directory, the envs and the model. Remove the directory again on failure.

        :return: the model and the hyperparameters saved in config.yml, or None with `-optimize`
        """
        if self.continue_training and self.optimize_hyperparameters:
            raise ValueError("-optimize trains new models, so it cannot be combined with -i")
        if self.vec_env_class is SubprocVecEnv:
            self.vec_env_class = InterruptibleSubprocVecEnv
        self._resolved = {}
        try:
            return super().setup_experiment()
        except BaseException as error:
            self._run.remove_if_unused()
            # The model rejects an unknown key, but can only suggest its own parameters.
            for key in self._resolved.keys() - set(ZOO_KEYS):
                if isinstance(error, TypeError) and repr(key) in str(error) and "Did you mean" not in str(error):
                    error.args = (f"{error}{checks.get_spelling_hint(str(key), ZOO_KEYS)}",)
            raise

    def read_hyperparameters(self) -> tuple[Hyperparams, Hyperparams]:
        """Resolve the hyperparameters and the env's arguments.

        :return: a copy for the zoo to preprocess in place, and the hyperparameters to save in config.yml
        """
        env_id, self._has_explicit_timesteps = self.env_name.gym_id, self.n_timesteps > 0
        if self.continue_training:
            self._pretrained = PretrainedRun(Path(self.trained_agent), self.algo, env_id)
        self._overrides = config_parsing.parse_hyperparams(self.custom_hyperparams or {}, env_id)
        self._resolved = resolve_hyperparams(self, self._overrides, self._pretrained)
        self.env_kwargs = self.eval_env_kwargs = self._resolved.get("env_kwargs", {})
        if self._eval_env_kwargs_args:
            frame_skip = {key: value for key, value in self.env_kwargs.items() if key == "frameskip"}
            self.eval_env_kwargs = frame_skip | config_parsing.parse_env_kwargs(self._eval_env_kwargs_args, env_id)
        if self._resolved.get(NATIVE_ATARI) and config_parsing.get_cli_option("--n-eval-envs") is None:
            self.n_eval_envs = max(self.n_eval_envs, min(self.n_eval_episodes, evaluation.MAX_NATIVE_ENVS))
        saved = OrderedDict(sorted(self._resolved.items(), key=lambda item: str(item[0])))
        print("Hyperparameters (a study overrides those that it searches):")
        pprint(saved)
        hyperparams = {key: copy(value) if isinstance(value, dict) else value for key, value in self._resolved.items()}
        hyperparams.pop(NATIVE_ATARI, None)  # the zoo would pass it to the model
        return hyperparams, saved

    def _preprocess_normalization(self, hyperparams: Hyperparams) -> Hyperparams:
        """Keep a gamma that the config passes to VecNormalize, which the zoo overwrites with the model's."""
        normalize = hyperparams.get("normalize")
        kwargs = config_parsing.as_dict("normalize", normalize) if isinstance(normalize, str | dict) else {}
        hyperparams = super()._preprocess_normalization(hyperparams)
        self.normalize_kwargs |= kwargs
        self._has_normalize_gamma = "gamma" in kwargs
        return hyperparams

    def create_callbacks(self) -> None:
        """Create the zoo's callbacks, with masks for evaluation and normalization statistics for each saved model."""
        for callback in self.callbacks:
            if isinstance(callback, CheckpointCallback) and callback.path is None:
                # In a subdirectory, because `-i` also loads any replay_buffer.pkl beside the model.
                callback.path = self._run.path / CHECKPOINT_PATH
        start = len(self.callbacks)
        super().create_callbacks()
        if any(isinstance(callback, EvalCallback) for callback in self.callbacks[start:]):
            self.callbacks.insert(-1, evaluation.AttachMasksCallback())
        if self.normalize:
            self.callbacks[start:] = normalization.add_statistics_callbacks(self.callbacks[start:], self._run)

    def create_envs(self, n_envs: int, eval_env: bool = False, no_log: bool = False) -> VecEnv:
        """Create a vectorized env, natively for Atari if `native_atari` is set.

        :param n_envs: the number of parallel envs
        :param eval_env: whether it is for evaluation, where episodes have a step limit
        :param no_log: whether to omit the monitor files
        :return: the wrapped env
        """
        if not self._resolved.get(NATIVE_ATARI):
            manager = evaluation.copy_with_step_limit(self) if eval_env else self
            return super(AccelQExperimentManager, manager).create_envs(n_envs, eval_env, no_log)
        env_id, log_directory = self.env_name.gym_id, None if eval_env or no_log else self.save_path
        env_kwargs = evaluation.limit_native_frames(env_id, self.eval_env_kwargs) if eval_env else self.env_kwargs
        return create_native_env(self._resolved, env_id, n_envs, self.seed, log_directory, env_kwargs)

    def _maybe_normalize(self, env: VecEnv, eval_env: bool) -> VecEnv:
        """Load the statistics of the `-i` model. The zoo loads the final model's, even for a new run."""
        if not self.normalize:
            return env
        path = self._pretrained.find_statistics() if self._pretrained else None
        normalizer = VecNormalize.load(str(path), env) if path else VecNormalize(env, **self.normalize_kwargs)
        normalizer.gamma = self.normalize_kwargs.get("gamma", normalizer.gamma)  # a resumed run may change it
        if eval_env:
            normalizer.training = normalizer.norm_reward = False
        return normalizer

    def _load_pretrained_agent(self, hyperparams: Hyperparams, env: VecEnv) -> BaseAlgorithm:
        # The zoo requires the key "policy" only to delete it.
        model = cast(FastDQN, super()._load_pretrained_agent({"policy": None} | hyperparams, env))
        if model.buffer_size != (requested := hyperparams.get("buffer_size", model.buffer_size)):
            warnings.warn(
                f"buffer_size={requested} would drop transitions, so it stays {model.buffer_size}", stacklevel=1
            )
        return model

    def learn(self, model: BaseAlgorithm) -> None:
        """Train the model, and save it however training ends. With `-i`, keep its timestep count.

        :param model: the model from `setup_experiment`
        """
        if self.continue_training:
            if model.num_timesteps < model._total_timesteps and not self._has_explicit_timesteps:
                self.n_timesteps = model._total_timesteps - model.num_timesteps  # finish an interrupted run
            if model.tensorboard_log:  # SB3 would append to the latest directory, which may be another run's
                model.set_logger(configure_logger(model.verbose, model.tensorboard_log, type(model).__name__))
        # The proxy saves before the zoo closes the env, which may raise or block.
        super().learn(cast(BaseAlgorithm, SimpleNamespace(env=model.env, learn=partial(self._learn_and_save, model))))

    def _learn_and_save(self, model: BaseAlgorithm, total_timesteps: int, **kwargs: Any) -> None:
        diverged = False
        with InterruptGuard(interruptible=True) as guard:
            try:
                model.learn(total_timesteps, reset_num_timesteps=not self.continue_training, **kwargs)
            except DivergenceError:  # a non-finite reward raises it too, and leaves the weights intact
                diverged = True
                raise
            finally:
                guard.interruptible = False
                with suppress(DivergenceError):  # another exception is propagating, or save_trained_model raises it
                    if not (diverged and self._run.get_model_path().exists()):
                        self._save_run(cast(FastDQN, model))

    def save_trained_model(self, model: BaseAlgorithm) -> None:
        """Save the model and its normalization statistics, ignoring SIGINT meanwhile.

        :param model: the trained model
        :raises DivergenceError: if the weights or the statistics have diverged; no file is replaced in that case
        """
        with InterruptGuard(interruptible=False):
            self._save_run(cast(FastDQN, model))

    def _save_run(self, model: FastDQN) -> None:
        model.check_divergence()
        if self.normalize and (normalizer := model.get_vec_normalize_env()):
            normalization.check_statistics(normalizer)
            normalization.save_statistics(normalizer, self._run.get_statistics_path())
        model.save(self._run.get_model_path())
        if self._saved_timestep != model.num_timesteps:
            print(f"Saving to {self.save_path}")
            if self.save_replay_buffer:
                model.save_replay_buffer(self._run.path / "replay_buffer.pkl")
            self._saved_timestep = model.num_timesteps

    def objective(self, trial: optuna.Trial) -> float:
        """Train and evaluate one trial, and record what `--trial-id` needs to repeat it.

        :param trial: the trial to sample hyperparameters from
        :return: the mean return of the last evaluation
        """
        trials.attach_search_context(trial, self._hyperparams, self._overrides, self.n_timesteps)
        trials.record_base_hyperparams(trial, self.env_name.gym_id, self._resolved | {"n_timesteps": self.n_timesteps})
        manager = copy(self)  # trials may run in threads
        manager.specified_callbacks = trials.get_trial_callbacks(
            self.specified_callbacks, not self._has_normalize_gamma
        )
        return super(AccelQExperimentManager, manager).objective(trial)
