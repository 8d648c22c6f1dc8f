"""One gradient step of DQN, written once for every learner."""

import math
from typing import NamedTuple

from sb3_accelq.dqn.array_ops import Array
from sb3_accelq.dqn.augmentation import apply_shifts
from sb3_accelq.dqn.learners.base import Learner
from sb3_accelq.dqn.losses.td import compute_td_loss, scale_rewards
from sb3_accelq.dqn.networks.normalization import ValueTransform
from sb3_accelq.dqn.networks.value_heads import ValueHead
from sb3_accelq.replay import Batch


class Objective(NamedTuple):
    """The constants of a gradient step. A CUDA graph is captured again when one changes."""

    double_q: bool
    advantage_learning: float
    max_grad_norm: float
    auto_scale: bool
    trace_lambda: float = 0.0
    link_scale: float = 0.0
    conservative_weight: float = 0.0  # these two are in units of the learner's value scale
    conservative_margin: float = 1.0

    def get_loss_options(self, has_sequences: bool) -> tuple[float, ...]:
        """List the scalar arguments of `compute_td_loss`.

        :param has_sequences: whether the batch holds sequences
        :return: those from `trace_lambda` on
        """
        # The Huber loss fits a median, which ignores a rare catastrophe.
        options = self.advantage_learning, *self[-2:], math.inf if self.auto_scale else 1.0
        return self.trace_lambda * has_sequences, self.link_scale, *options


class StepMetrics(NamedTuple):
    """Scalars of one gradient step, in units of the learner's value scale."""

    loss: Array
    mean_error: Array
    mean_abs_error: Array
    mean_abs_q: Array
    max_abs_reward: Array
    gradient_norm: Array  # before clipping


class SingleStep:
    """One call of `take_gradient_step`, with the methods of `CompiledSteps`.

    :param learner: runs the networks
    :param batch: transitions with encoded actions, and rewards in the user's units
    """

    def __init__(self, learner: Learner, batch: Batch) -> None:
        self._learner, self._batch = learner, batch

    def start(self, objective: Objective, transform: ValueTransform, in_background: bool) -> None:
        """See `CompiledSteps.start`. The step is always taken at once."""
        scale, self._offset, _, offset_rate = transform
        batch = scale_batch(self._batch, scale, self._offset)
        self._errors, self._metrics = self._learner.run_update(take_gradient_step, batch, objective)
        if offset_rate and math.isfinite(error := float(self._metrics.mean_error) * scale):
            self._offset -= offset_rate * error

    def finish(self) -> tuple[list[StepMetrics], Array, float]:
        """See `CompiledSteps.finish`."""
        return [self._metrics], self._errors, self._offset


def scale_batch(batch: Batch, scale: float, offset: float) -> Batch:
    """Apply `scale_rewards` to a batch.

    :param batch: transitions in the user's units
    :param scale: the unit of the values
    :param offset: the part of the Q-values that all states share
    :return: a batch with other rewards
    """
    if scale == 1 and not offset:
        return batch
    return batch._replace(rewards=scale_rewards(batch.rewards, batch.discounts, scale, offset))


def take_gradient_step(learner: Learner, batch: Batch, objective: Objective) -> tuple[Array, StepMetrics]:
    """Update the online network on one batch.

    :param learner: runs the networks
    :param batch: transitions with encoded actions, and rewards in units of the value scale
    :param objective: the step's constants
    :return: the TD errors (batch_size,) and the metrics
    """
    if batch.shifts is not None:
        batch = apply_shifts(learner, batch)
    selector_outputs = learner.compute_outputs(batch.next_observations) if objective.double_q else None
    outputs, next_outputs = learner.forward_with_target(batch.observations, batch.next_observations)
    selector_outputs = next_outputs if selector_outputs is None else selector_outputs
    errors, grad_q, metrics = _compute_loss(learner, batch, objective, outputs, next_outputs, selector_outputs)
    # The conservative term's weight is calibrated against the squared error.
    if learner.head.has_own_loss and not objective.conservative_weight:
        actions, weights = learner.asarray(batch.actions), learner.asarray(batch.weights)
        grad_outputs = learner.head.compute_loss_gradient(outputs, actions, errors, weights)
    else:
        grad_outputs = learner.head.backpropagate(grad_q, outputs)
    gradient_norm = learner.apply_gradient_step(grad_outputs, objective.max_grad_norm)
    return errors, StepMetrics._make((*metrics, gradient_norm))


def compute_target_residual(learner: Learner, batch: Batch, objective: Objective) -> float:
    """Compute the target network's mean absolute Bellman residual.

    :param learner: runs the networks
    :param batch: as for `take_gradient_step`
    :param objective: determines the TD target
    :return: the residual, in units of the value scale
    """
    outputs, next_outputs = (
        learner.compute_outputs(obs, True) for obs in (batch.observations, batch.next_observations)
    )
    errors = _compute_loss(learner, batch, objective, outputs, next_outputs, next_outputs)[0]
    return float(abs(learner.to_numpy(errors) * batch.weights).mean())


def _compute_loss(
    learner: Learner, batch: Batch, objective: Objective, outputs: Array, next_outputs: Array, selector_outputs: Array
) -> tuple[Array, Array, tuple[Array, ...]]:
    head, asarray = learner.head, learner.asarray
    actions, weights, has_sequences = asarray(batch.actions), asarray(batch.weights), batch.continues is not None
    needs_scores = objective.advantage_learning or objective.conservative_weight
    q_values, next_q_values = head.decode(outputs), head.decode(next_outputs)
    if type(head).compute_scores is ValueHead.compute_scores and selector_outputs is next_outputs:
        scores, next_scores = q_values, next_q_values
    else:
        scores, next_scores = head.compute_scores(outputs), head.compute_scores(selector_outputs)
    return compute_td_loss(
        q_values,
        next_q_values,
        _mask_scores(learner, scores, batch.masks) if needs_scores else scores,
        _mask_scores(learner, next_scores, batch.next_masks),
        actions,
        asarray(batch.rewards),
        asarray(batch.discounts),
        weights,
        asarray(batch.sequence_actions) if has_sequences else actions,
        asarray(batch.continues) if has_sequences else weights[None],
        head.branch_offsets,
        *objective.get_loss_options(has_sequences),
    )


def _mask_scores(learner: Learner, scores: Array, masks: Array | None) -> Array:
    if masks is None:
        return scores
    return learner.xp.where(learner.asarray(masks), scores[:, : masks.shape[1]], -math.inf)
