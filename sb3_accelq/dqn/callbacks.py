"""A callback that keeps a checkpoint from which a killed run can always resume."""

import signal
import threading
from contextlib import suppress
from pathlib import Path

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import SubprocVecEnv

from sb3_accelq.checks import parse_int
from sb3_accelq.dqn.collection.env_hooks import get_base_env
from sb3_accelq.dqn.fast_dqn import FastDQN
from sb3_accelq.dqn.serialization.files import resolve_destination
from sb3_accelq.errors import DivergenceError, NonFiniteInputError
from sb3_accelq.files import remove_temporary_files

_SIGTERM_STATUS = 128 + signal.SIGTERM


class CheckpointCallback(BaseCallback):
    """Keeps the model, its replay buffer and VecNormalize's statistics in one file, which is replaced atomically.

    On SIGTERM it finishes the rollout and its training, saves, and exits with status 143. It also saves on Ctrl-C and
    on any exception, unless the model has diverged.

    :param path: the file; under rl-zoo3, `checkpoint/latest.zip` in the run's directory by default
    :param save_freq: env steps between saves, summed over all envs; in `fit`, gradient steps
    :param verbose: 1 prints a line at each save
    """

    model: FastDQN

    def __init__(self, path: str | Path | None = None, save_freq: int = 100_000, verbose: int = 0) -> None:
        super().__init__(verbose)
        self.path, self.save_freq, self._is_terminating = path, parse_int("save_freq", save_freq, 1), False

    def _on_training_start(self) -> None:
        if not isinstance(self.model, FastDQN):
            raise ValueError(f"This CheckpointCallback needs an sb3_accelq model, not {type(self.model).__name__}")
        if self.path is None:
            raise ValueError("CheckpointCallback needs a path, got path=None")
        self._destination, session = resolve_destination(self.path, "zip"), self.model._session
        remove_temporary_files(self._destination)
        self.model.validate_checkpoint_path(self._destination)
        self._saved_step, self._is_terminating = self.model.num_timesteps, False
        assert session is not None
        if threading.current_thread() is threading.main_thread():  # only it may handle signals
            session.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, self._on_sigterm))
        session.push(self._on_exit)

    def _on_sigterm(self, *_: object) -> None:
        self._is_terminating = True

    def _on_step(self) -> bool:
        return True

    def _on_rollout_start(self) -> None:
        # Only between rollouts do the buffer, the counters and the weights all reflect the same steps.
        if self._is_terminating or self.model.num_timesteps - self._saved_step >= self.save_freq:
            self._save_checkpoint()

    def _on_training_end(self) -> None:
        if self.model._session is not None:  # the zoo also calls this after `learn` has raised
            self._save_checkpoint()

    def _on_exit(self, error_class: object, error: BaseException | None, traceback: object) -> None:
        # A scheduler signals every process of a job, so the envs' workers may die before the rollout ends.
        env = self.model.env and get_base_env(self.model.env)
        if isinstance(error, EOFError | ConnectionError) and self._is_terminating and isinstance(env, SubprocVecEnv):
            env.closed = True  # closing it would fail, and replace the exit status
        if error is not None and self.model.num_timesteps != self._saved_step and self._is_model_intact(error):
            with suppress(DivergenceError):  # the previous checkpoint stays, and the original error is raised
                self._save_checkpoint()
        elif self._is_terminating and not isinstance(error, SystemExit | DivergenceError):
            raise SystemExit(_SIGTERM_STATUS)

    def _is_model_intact(self, error: BaseException) -> bool:
        if isinstance(error, NonFiniteInputError):  # VecNormalize has added the value to its statistics
            return self.model.get_vec_normalize_env() is None
        return not isinstance(error, DivergenceError)

    def _save_checkpoint(self) -> None:
        self.model.check_divergence()
        self.model.save_checkpoint(self._destination)
        self._saved_step = self.model.num_timesteps
        if self.verbose:
            print(f"Saved step {self._saved_step} to {self._destination}")
        if self._is_terminating:
            raise SystemExit(_SIGTERM_STATUS)
