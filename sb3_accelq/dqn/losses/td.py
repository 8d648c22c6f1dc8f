"""The TD loss and its gradient with respect to the Q-values.

A *score* ranks actions as a Q-value does, and is minus infinity for an illegal action.
"""

import math

import numpy as np
from numba.extending import register_jitable

from sb3_accelq.compilation import kernel
from sb3_accelq.dqn.array_ops import (
    Array,
    absolute,
    array_function,
    find_greedy,
    gather_mean,
    scatter_gradient,
    sinh,
)
from sb3_accelq.dqn.losses.conservative import compute_conservative_gradient

OFF_POLICY_CUT = 0.5  # fraction of the trace that a non-greedy action removes; 1 would be Watkins's Q(lambda)


@kernel
def scale_rewards(rewards: np.ndarray, discounts: np.ndarray, scale: float, offset: float) -> np.ndarray:
    """Convert rewards to those of the task whose Q-values are `(Q - offset) / scale`.

    :param rewards: (batch_size,) in the user's units
    :param discounts: (batch_size,)
    :param scale: the unit of the values
    :param offset: the part of the Q-values that all states share
    :return: (batch_size,) float32
    """
    result = np.empty(len(rewards), np.float32)
    for row in range(len(rewards)):
        result[row] = np.float32(rewards[row] - offset * (1.0 - discounts[row])) / np.float32(scale)
    return result


def restore_action_gaps(q_values: np.ndarray, offsets: np.ndarray, advantage_learning: float) -> np.ndarray:
    """Convert the fixed point of advantage learning to expected returns.

    :param q_values: (batch_size, n_values), with minus infinity for illegal actions
    :param offsets: (n_branches + 1,) branch offsets
    :param advantage_learning: see `compute_td_loss`
    :return: (batch_size, n_values) with the same maximum in each branch
    """
    highest = np.maximum.reduceat(q_values, offsets[:-1], 1).repeat(np.diff(offsets), 1)
    return highest + (1 - advantage_learning) * (q_values - highest)


@register_jitable
def compute_greedy_values(q_values: Array, scores: Array, offsets: np.ndarray, actions: Array) -> Array:
    """Evaluate the action with the highest score. With another network's scores, this is Double Q-learning.

    :param q_values: (batch_size, n_values)
    :param scores: (batch_size, n_values or more)
    :param offsets: (n_branches + 1,) branch offsets
    :param actions: any encoded actions, whose dtype tells levels from splines
    :return: (batch_size,)
    """
    return gather_mean(q_values, find_greedy(scores, offsets, actions))


@register_jitable
def compute_huber_loss(errors: Array, weights: Array, threshold: float) -> tuple[Array, Array]:
    """Compute the weighted mean Huber loss.

    :param errors: (batch_size,)
    :param weights: (batch_size,)
    :param threshold: where the loss becomes linear; infinity gives half the squared error
    :return: the loss, and its gradient (batch_size,) with respect to `errors`
    """
    clipped = errors.clip(-threshold, threshold)
    grad_errors = weights * clipped / len(errors)
    return (grad_errors * (errors - clipped / 2)).sum(), grad_errors


@register_jitable
def apply_link(values: Array, link_scale: float) -> Array:
    """Apply `link_scale * sinh(values / link_scale)` in place, unless `link_scale` is 0.

    :param values: (batch_size,)
    :param link_scale: the magnitude up to which the link is nearly linear
    :return: `values`
    """
    if link_scale:
        linked = link_scale * sinh((values / link_scale).clip(-30.0, 30.0))
        values -= values  # an assignment to a slice would take Numba seconds to compile
        values += linked
    return values


@register_jitable
def accumulate_lambda_returns(targets: Array, next_values: Array, traces: Array, n_sequences: int) -> None:
    """Turn one-step targets into lambda-returns in place, by `G[k] = targets[k] + traces[k] * (G[k + 1] - V[k + 1])`.

    :param targets: (length * n_sequences,) position by position
    :param next_values: the same shape; the value of each next observation
    :param traces: at least ((length - 1) * n_sequences,) each step's discount times its trace coefficient
    :param n_sequences: number of sequences
    """
    for stop in range(len(targets) - n_sequences, 0, -n_sequences):
        start = stop - n_sequences
        position_targets = targets[start:stop]
        position_targets += traces[start:stop] * (targets[stop : stop + n_sequences] - next_values[start:stop])


@array_function
def compute_td_loss(
    q_values: Array,
    next_q_values: Array,
    scores: Array,
    next_scores: Array,
    actions: Array,
    rewards: Array,
    discounts: Array,
    weights: Array,
    sequence_actions: Array,
    continues: Array,
    offsets: np.ndarray,
    trace_lambda: float,
    link_scale: float,
    advantage_learning: float,
    conservative_weight: float,
    conservative_margin: float,
    huber_threshold: float,
) -> tuple[Array, Array, tuple[Array, ...]]:
    """Compute the TD errors and the loss's gradient.

    :param q_values: (batch_size, n_values) of the online network
    :param next_q_values: (batch_size, n_values) of the target network, for the next observations
    :param scores: (batch_size, n_values or more) for the observations
    :param next_scores: the same for the next observations; they select the bootstrap action
    :param actions: (batch_size, n_branches) the encoded actions
    :param rewards: (batch_size,) discounted sums of rewards
    :param discounts: (batch_size,) factors of the bootstrap
    :param weights: (batch_size,) importance weights
    :param sequence_actions: the encoded actions at every position of a batch of sequences, where `next_q_values`,
        `next_scores`, `rewards` and `discounts` have a row for every position too
    :param continues: (length, n_sequences) 1 where the next position is the trajectory's next step
    :param offsets: (n_branches + 1,) branch offsets
    :param trace_lambda: 0 unless the batch holds sequences
    :param link_scale: see `apply_link`, which gives the values that `q_values` stand for
    :param advantage_learning: fraction of the action gap that is subtracted from the target (Bellemare et al., 2016)
    :param conservative_weight: see `compute_conservative_gradient`
    :param conservative_margin: see `compute_conservative_gradient`
    :param huber_threshold: see `compute_huber_loss`
    :return: the errors (batch_size,), the gradient with respect to `q_values`, and five scalars: the loss, the mean
        error, the mean absolute error, the mean absolute Q-value and the largest absolute reward
    """
    taken = apply_link(gather_mean(q_values, actions), link_scale)
    next_values = apply_link(compute_greedy_values(next_q_values, next_scores, offsets, actions), link_scale)
    # Under the link, 0 is the best return seen. Overestimates above it would grow exponentially.
    bootstrap = next_values.clip(-math.inf, 0.0 if link_scale else math.inf)
    targets = rewards + discounts * bootstrap
    if trace_lambda:
        count = continues.shape[1]
        next_taken = apply_link(gather_mean(next_q_values, sequence_actions[count:]), link_scale)
        # Where all steps pay the same, no action has cost anything, and uncut traces speed up optimistic exploration.
        is_informative = (rewards.min() < rewards.max()) | (discounts.min() < discounts.max())
        is_cut = (next_taken != next_values[:-count]) & is_informative
        traces = (discounts * continues.ravel())[:-count] * trace_lambda * (1 - OFF_POLICY_CUT * is_cut)
        accumulate_lambda_returns(targets, bootstrap, traces, count)
    errors = taken - targets[: len(taken)]
    if advantage_learning:
        errors += advantage_learning * (
            apply_link(compute_greedy_values(q_values, scores, offsets, actions), link_scale) - taken
        )
    mean_error, mean_abs_error = (errors * weights).mean(), absolute(errors).mean()
    if link_scale:  # this weight depends only on the prediction, so the fixed point is still the mean
        errors /= (1 + (taken / link_scale) ** 2) ** 0.5
    loss, grad_errors = compute_huber_loss(errors, weights, huber_threshold)
    grad_q = scatter_gradient(grad_errors, actions, q_values)
    if conservative_weight:
        grad_q += compute_conservative_gradient(
            scores, actions, weights, offsets, conservative_weight, conservative_margin
        )
    return errors, grad_q, (loss, mean_error, mean_abs_error, absolute(taken).mean(), absolute(rewards).max())
