"""The training loop of `fit`, with its callbacks and its logs."""

import time
from copy import copy
from typing import Any

import numpy as np
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.utils import configure_logger
from tqdm.auto import tqdm

from sb3_accelq.datasets.columns import Transitions
from sb3_accelq.dqn.offline.caution import Term, strengthen_term
from sb3_accelq.dqn.offline.inference import measure_action_distance, measure_bellman_residual
from sb3_accelq.dqn.offline.reading import Masks, select_rows
from sb3_accelq.dqn.serialization import pickling, preflight
from sb3_accelq.dqn.session import Session

MIN_UPDATES, MAX_UPDATES = 10_000, 100_000  # bounds of the default length, which is half the number of rows
LOG_COUNT = 20  # writes of the logs in one call
MAX_SAMPLE_SIZE = 1024  # rows that a metric is computed on
ADJUSTMENT_INTERVAL = 200  # gradient steps between adjustments of the conservative term


def select_update_count(row_count: int) -> int:
    """Select the default number of gradient steps.

    :param row_count: rows of the log
    :return: the number
    """
    return min(max(row_count // 2, MIN_UPDATES), MAX_UPDATES)


class FitLoop:
    """Runs the gradient steps of one `fit` call.

    SB3's callbacks and logs measure progress in `num_timesteps`, so that counts the model's gradient steps while the
    loop runs. `env_step_count` keeps its actual value.

    :param model: a `FastDQN`
    :param data: the whole log
    :param masks: its action masks
    :param is_held_out: (row_count,) bool
    :param callback: its `on_step` follows each gradient step
    :param tb_log_name: name of the TensorBoard run
    """

    def __init__(
        self,
        model: Any,
        data: Transitions,
        masks: Masks | None,
        is_held_out: np.ndarray,
        callback: MaybeCallback,
        tb_log_name: str,
    ) -> None:
        self.model, self.env_step_count, self._tb_log_name = model, model.num_timesteps, tb_log_name
        self.training_sample, self._held_out_sample = (
            _sample_rows(data, masks, each) for each in (~is_held_out, is_held_out)
        )
        self._start_time, self._first_update = time.perf_counter(), model._n_updates
        self._callback, self._has_callback = model._init_callback(callback), callback is not None
        with pickling.use_current_model(model):
            preflight.validate_save_paths(self._callback, model._get_saved_attributes(), False)

    def run(self, session: Session, n_updates: int, term: Term | None, progress_bar: bool) -> None:
        """Train until `n_updates` gradient steps are done or the callback returns False.

        :param session: the call's session
        :param n_updates: number of gradient steps
        :param term: the conservative term
        :param progress_bar: whether to show a progress bar
        """
        model, callback, call = self.model, self._callback, session.guard.call_interruptible
        record = model._run_state.fit_record
        record.conservative_term = term
        if not model._custom_logger:
            model._logger = configure_logger(model.verbose, model.tensorboard_log, self._tb_log_name)
        model._run_state.fit_loop, model.num_timesteps = self, model._n_updates
        session.callback(self._restore_model)
        variables = {"self": model, "n_updates": n_updates, "total_timesteps": model.num_timesteps + n_updates}
        call(callback.on_training_start, variables, {})
        bar = session.enter_context(tqdm(desc="fit", total=n_updates, unit="update", disable=not progress_bar))

        def take_steps(count: int) -> bool:
            self._take_gradient_steps(session, count, record.conservative_term)
            model.num_timesteps = record.last_update = model._n_updates
            bar.update(count)
            return bool(call(callback.on_step))

        # A chunk has one learning rate, and is a rollout to the callbacks.
        for start in range(0, n_updates, chunk_size := min(n_updates // 100 + 1, 100)):
            model._current_progress_remaining, stop = 1 - start / n_updates, min(start + chunk_size, n_updates)
            call(callback.on_rollout_start)
            if not all(map(take_steps, [1] * (stop - start) if self._has_callback else [stop - start])):
                self.dump_logs()
                break
            call(callback.on_rollout_end)
            if term and stop // ADJUSTMENT_INTERVAL > start // ADJUSTMENT_INTERVAL:
                record.conservative_term = strengthen_term(term, measure_action_distance(model, *self.training_sample))
            if stop * LOG_COUNT // n_updates > start * LOG_COUNT // n_updates:
                self.dump_logs()
        model.check_divergence()
        call(callback.on_training_end)

    def dump_logs(self) -> None:
        """Record the speed and the held-out metrics, and write the logs."""
        model, seconds = self.model, max(time.perf_counter() - self._start_time, 1e-9)
        if len((sample := self._held_out_sample)[0].rewards):
            model.logger.record("held_out/action_distance", measure_action_distance(model, *sample))
            model.logger.record("held_out/bellman_residual", measure_bellman_residual(model, *sample))
        model.logger.record("time/updates_per_second", int((model._n_updates - self._first_update) / seconds))
        model.logger.record("time/time_elapsed", int(seconds), exclude="tensorboard")
        model.logger.dump(step=model._n_updates)

    def _take_gradient_steps(self, session: Session, count: int, term: Term | None) -> None:
        model, trainer = self.model, self.model._trainer
        if model.n_steps == model._run_state.default_n_steps:
            # The log then has one-step returns, so sampling sequences would only cost time and correlate a batch.
            trainer.config = copy(model._config)
            trainer.config.trace_lambda = 0.0
        try:
            model._train_with_target_updates(session, count, model.batch_size, term)
        finally:
            trainer.config = model._config

    def _restore_model(self) -> None:
        self.model._run_state.fit_loop, self.model.num_timesteps = None, self.env_step_count


def _sample_rows(data: Transitions, masks: Masks | None, is_selected: np.ndarray) -> tuple[Transitions, Masks | None]:
    rows = np.flatnonzero(is_selected & (True if masks is None else masks[1].any(1) | data.terminated))
    rows = np.random.default_rng(0).permutation(rows)[:MAX_SAMPLE_SIZE]
    return select_rows(data, rows), masks and (masks[0][rows], masks[1][rows])
