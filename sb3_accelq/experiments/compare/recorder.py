"""The callback that times a run, schedules its evaluations and detects divergence."""

import math
import time

import numpy as np
import torch as th
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback, EvalCallback

from sb3_accelq.dqn.policies import RecurrentPolicy
from sb3_accelq.errors import DivergenceError
from sb3_accelq.experiments.compare.runs import Evaluation, RunResult, RunSpec

DIVERGENCE_FACTOR = 100  # runs that converge can temporarily overestimate Q by a small factor


def _read_clocks() -> np.ndarray:
    return np.array([time.perf_counter(), time.process_time()])


class RecorderCallback(BaseCallback):
    """Record a run's learning curve in `result`. It must directly precede `evaluator` in the callback list.

    :param run: the run being trained
    :param evaluator: the zoo's callback, whose `eval_freq` and `callback` are overwritten
    :param total_steps: planned number of training steps
    :param eval_seed: seed for the evaluation env before each evaluation, or None not to reseed it
    """

    def __init__(self, run: RunSpec, evaluator: EvalCallback, total_steps: int, eval_seed: int | None = None) -> None:
        super().__init__()
        self._run, self._evaluator, self._total_steps, self._eval_seed = run, evaluator, total_steps, eval_seed
        self._eval_freq, self._eval_steps = evaluator.eval_freq, list(run.eval_steps or [])
        evaluator.callback = ConvertCallback(self._record_evaluation)
        self.result = RunResult()
        self.step_count = 0  # over all `learn` calls, each of which may reset the model's counter
        self._step_offset = 0
        self._max_abs_reward, self.is_stopped, self._is_q_logged = 0.0, False, False
        self._peak_q: float | None = None
        self._momentum_accepted: float | None = None

    def check_completion(self) -> None:
        """Raise `RuntimeError` if training was interrupted, or `ValueError` if it ended without an evaluation."""
        if not self.is_stopped and self.step_count < self._total_steps:  # the zoo catches KeyboardInterrupt
            raise RuntimeError(f"Training was interrupted at step {self.step_count} of {self._total_steps}")
        if not self.result.curve:
            option = f"--eval-steps {self._eval_steps}" if self._eval_steps else f"--eval-freq {self._run.eval_freq}"
            raise ValueError(f"Training ended at step {self.step_count} without an evaluation: reduce {option}")

    def _on_training_start(self) -> None:
        if self.step_count:
            self._step_offset = self.step_count - self.num_timesteps
        else:
            self._start_times = _read_clocks()

    def _on_rollout_start(self) -> None:
        metrics = self.logger.name_to_value
        self._momentum_accepted = metrics.get("train/momentum_accepted", self._momentum_accepted)
        if (mean_q := metrics.get("train/mean_abs_q")) is not None:
            self._is_q_logged = True
            self._update_peak_q(mean_q)

    def _on_step(self) -> bool:
        self.step_count = self._step_offset + self.num_timesteps
        self._max_abs_reward = max(self._max_abs_reward, *map(abs, self.locals["rewards"].tolist()))
        is_due = self.step_count >= self._eval_steps[0] if self._eval_steps else self.n_calls % self._eval_freq == 0
        self._evaluator.eval_freq = int(is_due)
        if is_due:
            self._pause_times = _read_clocks()
            if self._eval_seed is not None:
                self._evaluator.eval_env.seed(self._eval_seed)
        return True

    def _record_evaluation(self, *_: object) -> bool:
        if isinstance(self.model, DQN) and not (self._is_q_logged or isinstance(self.model.policy, RecurrentPolicy)):
            with th.no_grad():
                q_values = self.model.q_net(self.model.policy.obs_to_tensor(self.locals["new_obs"])[0])
            self._update_peak_q(q_values.abs().mean().item())
        seconds, cpu_seconds = (self._pause_times - self._start_times).tolist()
        mean_return = float(self._evaluator.last_mean_reward)
        point = Evaluation(self.step_count, seconds, mean_return, self._peak_q, cpu_seconds, self._momentum_accepted)
        self.result.curve.append(point)
        self._check_divergence()
        self._eval_steps = [steps for steps in self._eval_steps if steps > self.step_count]
        is_solved = self._run.stop_at is not None and mean_return >= self._run.stop_at
        self.is_stopped = is_solved or bool(self._run.eval_steps and not self._eval_steps)
        self._start_times += _read_clocks() - self._pause_times
        return not self.is_stopped

    def _update_peak_q(self, mean_q: float) -> None:
        self._peak_q = math.inf if math.isnan(mean_q) else max(self._peak_q or 0.0, float(mean_q))

    def _check_divergence(self) -> None:
        """Apply the same criterion to every algorithm, including those that have no divergence check."""
        if self._peak_q is None:
            return
        gamma, obs = getattr(self.model, "gamma", 1), self.locals["new_obs"]
        max_return = self._max_abs_reward * min(1 / (1 - gamma) if gamma < 1 else math.inf, self._total_steps)
        # An untrained network's outputs have about the magnitude of its inputs.
        max_input = max(np.abs(leaf, dtype=float).max() for leaf in (obs.values() if isinstance(obs, dict) else [obs]))
        if self._peak_q > DIVERGENCE_FACTOR * max(max_return, max_input, 1):
            raise DivergenceError(
                f"Mean |Q| reached {self._peak_q:.3g} by step {self.step_count}, "
                f"but the observed rewards bound the discounted return by {max_return:.3g}"
            )
