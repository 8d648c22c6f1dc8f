"""Gradient steps and target updates on replayed data. This module knows no env."""

import math
import threading
from collections.abc import Callable
from dataclasses import astuple
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np

from sb3_accelq.dqn.augmentation import sample_shifts
from sb3_accelq.dqn.compiled_steps import CompiledSteps, get_max_step_count
from sb3_accelq.dqn.config import Config
from sb3_accelq.dqn.divergence import DivergenceDetector, create_non_finite_error
from sb3_accelq.dqn.gradient_step import Objective, SingleStep, StepMetrics, compute_target_residual, scale_batch
from sb3_accelq.dqn.learners.base import Learner
from sb3_accelq.dqn.learners.fused.learner import FusedLearner
from sb3_accelq.dqn.networks.normalization import ValueTransform
from sb3_accelq.dqn.sync.rule import Rule, TargetUpdateContext
from sb3_accelq.replay import Batch, ReplayAdapter
from sb3_accelq.spaces.tree import Observation, map_leaves

NORMALIZER_INTERVAL = 32  # gradient steps between updates of a warmed-up normalizer
CALIBRATION_BATCH_SIZE = 512  # of its first update, which decides on the link

StepResult = tuple[StepMetrics, ValueTransform]


class TrainingRequest(NamedTuple):
    """The arguments of one `Trainer.train` call.

    :param gradient_steps: number of gradient steps
    :param batch_size: transitions in each
    :param progress_remaining: from 1 at the run's start to 0 at its end
    :param step: number of transitions collected so far
    :param checks_result: whether to also check the weights that the last step leaves for divergence
    :param conservative_term: its weight and margin in the rewards' units, or None
    :param lags_actor: whether to keep the weights from before the last compiled steps in `actor_parameters`
    :param overlaps: whether a worker thread may still be taking those steps when the call returns
    :param on_steps: called with the number of steps taken or begun, when the state is consistent
    :param on_metrics: called with the metrics by their logger key, once the steps have ended
    """

    gradient_steps: int
    batch_size: int
    progress_remaining: float
    step: int
    checks_result: bool
    conservative_term: tuple[float, float] | None
    lags_actor: bool
    overlaps: bool
    on_steps: Callable[[int], None]
    on_metrics: Callable[[dict[str, float]], None]


class Trainer:
    """Trains the networks, and holds the training state apart from the weights.

    :param config: the model's own config, so that a changed option takes effect at once
    :param rule: the target update, for its initial state
    """

    def __init__(self, config: Config, rule: Rule) -> None:
        self.config, self.sync_state, self.divergence_detector = config, rule.start(), DivergenceDetector()
        self.steps_since_sync = self.steps_since_normalizer_update = 0
        self._checksums: tuple[int | None, int | None] = None, None  # of the online and target weights
        self._has_external_weights = True
        self.actor_parameters: np.ndarray | None = None
        self._pending: list[Callable[[], None]] = []  # the end of the latest steps, and then a target update
        self._lock = threading.RLock()  # `predict` may finish the steps from another thread

    def train(self, learner: Learner, replay: ReplayAdapter, rule: Rule, request: TrainingRequest) -> None:
        """Take gradient steps. With `request.overlaps`, the last of them end only in `finish_steps`.

        :param learner: runs the networks
        :param replay: provides the batches
        :param rule: the target update, whose state follows a rescaling
        :param request: what to do
        """
        if not self._pending:
            self.detect_weight_changes(learner, rule)
        learner.set_training(True)
        config, remaining, results = self.config, request.gradient_steps, list[StepResult]()
        exponent = (
            1 - (1 - config.importance_exponent) * request.progress_remaining if config.prioritized_replay else None
        )
        compiled_count = 0 if config.random_shift else get_max_step_count(learner, request.batch_size)
        # Priorities change at every step, and a custom buffer may count its calls.
        max_count = 1 if config.prioritized_replay or replay.uses_global_rng else max(compiled_count, 1)

        def record_steps(steps: CompiledSteps | SingleStep, batch: Batch, transform: ValueTransform) -> None:
            metrics, errors, offset = steps.finish()
            if config.prioritized_replay:
                replay.update_priorities(batch, learner.to_numpy(errors))
            if transform.offset_rate:
                learner.set_value_offset(offset)
            results.extend((each, transform) for each in metrics)  # read later, because reading waits for a GPU
            if len(results) == request.gradient_steps:
                self._checksums = learner.compute_checksums()
                request.on_metrics(self._summarize(results, batch, request.step) | rule.get_metrics(self.sync_state))

        try:
            while remaining:
                batch, count = self._sample_steps(learner, replay, rule, request, min(remaining, max_count), exponent)
                steps = (
                    CompiledSteps(cast(FusedLearner, learner), batch, count, request.batch_size)
                    if compiled_count
                    else SingleStep(learner, batch)
                )
                self.finish_steps()
                self.actor_parameters = learner.get_flat_parameters() if request.lags_actor and compiled_count else None
                transform, objective = self._create_objective(learner, request.conservative_term)
                overlaps = request.overlaps and self.actor_parameters is not None and not config.prioritized_replay
                steps.start(objective, transform, overlaps)
                self._pending.append(partial(record_steps, steps, batch, transform))
                self.steps_since_sync, remaining = self.steps_since_sync + count, remaining - count
                try:
                    if not overlaps:
                        self.finish_steps()
                finally:
                    request.on_steps(count)
        except BaseException:
            self.finish_steps()
            self._checksums = learner.compute_checksums()
            raise
        if request.checks_result:
            self._check_q_values(learner, map_leaves(np.asarray, batch.observations), request.step)

    def finish_steps(self) -> None:
        """Wait for the gradient steps that a worker thread is taking, and do the work that was deferred until then."""
        with self._lock:
            if self._pending:
                pending, self._pending = self._pending, []
                for function in pending:
                    function()

    def _sample_steps(
        self,
        learner: Learner,
        replay: ReplayAdapter,
        rule: Rule,
        request: TrainingRequest,
        count: int,
        exponent: float | None,
    ) -> tuple[Batch, int]:
        """Sample one batch for up to `count` steps, and prepare the learner for it. Also return their number."""
        config, elapsed = self.config, self.steps_since_normalizer_update
        normalizer = learner.normalizer
        is_due = normalizer is not None and not (elapsed and normalizer.is_warmed_up())
        if normalizer is not None and is_due and config.network_version > 1:  # from independent, uniform transitions
            batch = replay.sample_batch(config.batch_size if normalizer.statistics[0] else CALIBRATION_BATCH_SIZE)
            self._update_normalizer(learner, rule, batch)
        if normalizer is not None:  # only the first of the steps can update it
            is_due_again = is_due and (config.network_version == 1 or not normalizer.is_warmed_up())
            count = 1 if is_due_again else min(count, NORMALIZER_INTERVAL - elapsed)
            # This counts during the warm-up too, so that later updates coincide with the start of a `train` call.
            self.steps_since_normalizer_update = (elapsed + count) % NORMALIZER_INTERVAL
        if config.trace_lambda and config.n_steps > 1:
            batch = replay.sample_sequences(request.batch_size, config.n_steps, exponent, count)
            actions = learner.action_encoder.encode_actions(cast(np.ndarray, batch.sequence_actions))
            batch = Batch._make((batch[0], actions[: len(batch.actions)], *batch[2:-2], actions, batch.continues))
        else:
            batch = _sample_batch(learner, replay, count * request.batch_size, exponent, learner.assembles_frames)
        if is_due and config.network_version == 1:
            self._update_normalizer(learner, rule, batch)
        if self._has_external_weights:
            self._update_baseline(learner, batch.observations)
        if config.random_shift:
            batch = batch._replace(shifts=sample_shifts(replay.rng, len(batch.rewards), config.random_shift))
        return batch, count

    def update_target(self, learner: Learner, replay: ReplayAdapter, rule: Rule) -> None:
        """Update the target network, after any steps that a worker thread is taking.

        :param learner: runs the networks
        :param replay: provides batches for the rule
        :param rule: the target update
        """
        learner.copy_batch_statistics()
        if rule.needs_training and not (self.steps_since_sync and replay.transition_count):
            return

        def compute_residual(batch: Batch) -> float:
            (scale, *_), objective = self._create_objective(learner, None)
            return compute_target_residual(learner, scale_batch(batch, scale, 0.0), objective) * scale

        def apply_rule(trained_count: int) -> None:
            context = TargetUpdateContext(
                lambda size: scale_batch(
                    _sample_batch(learner, replay, size), 1.0, learner.get_value_transform().offset
                ),
                compute_residual,
                trained_count,
                # These batches hold n-step returns, whereas sequences have shown the detector only single rewards.
                self.divergence_detector.max_reward * (self.config.n_steps if self.config.trace_lambda else 1),
                self.config.gamma,
            )
            self.sync_state = rule.update(learner, self.sync_state, context)
            self._checksums = learner.compute_checksums()

        with self._lock:
            if not self._pending:
                self.detect_weight_changes(learner, rule)
            self._pending.append(partial(apply_rule, self.steps_since_sync * self.config.batch_size))
            if len(self._pending) != 2 or rule.samples_batches:
                self.finish_steps()
        self.steps_since_sync = 0

    def check_divergence(self, learner: Learner, rule: Rule, observations: Observation | None, step: int) -> None:
        """Raise `DivergenceError` if the current weights are non-finite or give implausible Q-values.

        :param learner: runs the networks
        :param rule: the target update
        :param observations: a batch to compute Q-values on, if there is one
        :param step: the env step
        """
        if not all(np.isfinite(learner.to_numpy(learner.get_flat_parameters(each))).all() for each in (False, True)):
            raise create_non_finite_error("weights", step)
        self.detect_weight_changes(learner, rule)
        if observations is not None and not self._has_external_weights:
            self._check_q_values(learner, observations, step)

    def reset_history(self, rule: Rule) -> None:
        """Discard the state that belonged to the previous weights.

        :param rule: the target update
        """
        self.sync_state, self._has_external_weights = rule.reset_history(self.sync_state), True
        self.actor_parameters = None

    def detect_weight_changes(self, learner: Learner, rule: Rule) -> None:
        """Respond to any change that the user has made to the weights.

        :param learner: runs the networks
        :param rule: the target update
        """
        if (checksums := learner.compute_checksums()) != self._checksums:
            self._has_external_weights = True
            if self._checksums[0] is not None:
                self.actor_parameters = None
            if self._checksums[1] not in (None, checksums[1]):
                self.reset_history(rule)
            self._checksums = checksums

    def state_dict(self, rule: Rule) -> dict[str, Any]:
        """Export the state. Its keys are part of the saved format.

        :param rule: the target update
        :return: plain data and NumPy arrays
        """
        return {
            "unsynced_updates": self.steps_since_sync,
            "unobserved_updates": self.steps_since_normalizer_update,
            "watchdog": list(astuple(self.divergence_detector)),
            "actor": self.actor_parameters,
            "sync": {rule.saved_as: rule.state_dict(self.sync_state)},
        }

    def load_state_dict(self, rule: Rule, state: dict[str, Any]) -> None:
        """Restore the state.

        :param rule: the target update
        :param state: the result of `state_dict`, possibly for another rule
        """
        self.steps_since_sync, self.steps_since_normalizer_update = (
            state["unsynced_updates"],
            state["unobserved_updates"],
        )
        self.divergence_detector, self.actor_parameters = DivergenceDetector(*state["watchdog"]), state.get("actor")
        if rule.saved_as in state["sync"]:
            self.sync_state = rule.load_state_dict(state["sync"][rule.saved_as])

    def _create_objective(self, learner: Learner, term: tuple[float, float] | None) -> tuple[ValueTransform, Objective]:
        config, transform = self.config, learner.get_value_transform()
        options = (
            config.double_q,
            config.advantage_learning,
            config.max_grad_norm,
            config.auto_scale,
            config.trace_lambda,
        )
        return transform, Objective(*options, transform.link_scale, *(value / transform.scale for value in term or ()))

    def _update_normalizer(self, learner: Learner, rule: Rule, batch: Batch) -> None:
        if learner.get_value_transform().offset_rate:  # the pending steps change the offset
            self.finish_steps()
        slices, factor = learner.update_normalizer(batch, self.finish_steps)
        if slices:
            self.sync_state = rule.rescale(self.sync_state, slices, factor)

    def _update_baseline(self, learner: Learner, observations: Observation) -> None:
        observations = map_leaves(np.asarray, observations)
        magnitudes = (_compute_q_magnitude(learner, observations, target) for target in (False, True))
        self.divergence_detector.update_baseline(max(magnitudes))
        self._has_external_weights = False

    def _check_q_values(self, learner: Learner, observations: Observation, step: int) -> None:
        magnitude = _compute_q_magnitude(learner, observations)
        self.divergence_detector.check_q_values(magnitude, observations, step, learner.get_value_transform().scale)

    def _summarize(self, results: list[StepResult], batch: Batch, step: int) -> dict[str, float]:
        """Average the metrics in the rewards' units, and check them for divergence."""
        loss = residual = q_sum = max_q = max_reward = norm_sum = 0.0
        for metrics, (scale, offset, *_) in results:
            mean_abs_q = float(metrics.mean_abs_q) * scale + abs(offset)
            loss, residual = loss + float(metrics.loss) * scale**2, residual + float(metrics.mean_abs_error) * scale
            q_sum, max_q, norm_sum = q_sum + mean_abs_q, max(max_q, mean_abs_q), norm_sum + float(metrics.gradient_norm)
            max_reward = max(max_reward, float(metrics.max_abs_reward) * scale)
        if offset:  # those rewards were centered, and would follow a diverging offset
            max_reward = float(abs(batch.rewards).max())
        if not math.isfinite(loss + norm_sum):
            raise create_non_finite_error("Q-values or their gradients", step)
        self.divergence_detector.update_return_bound(max_reward, self.config.gamma, step)
        self.divergence_detector.check_q_values(max_q, batch.observations, step, scale)
        count = len(results)
        return {
            "train/loss": loss / count,
            "train/bellman_residual": residual / count,
            "train/mean_abs_q": q_sum / count,
        }


def _compute_q_magnitude(learner: Learner, observations: Observation, target: bool = False) -> float:
    with np.errstate(over="ignore"):
        return float(np.abs(learner.compute_q_values(observations, target)).max(1).mean())


def _sample_batch(learner: Learner, replay: ReplayAdapter, batch_size: int, *options: Any) -> Batch:
    batch = replay.sample_batch(batch_size, *options)
    return Batch(batch.observations, learner.action_encoder.encode_actions(batch.actions), *batch[2:])
