"""Momentum on the target update (Weng, Xiong and Zhang, eq. 20), with the online weights as the proposal."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch as th

from sb3_accelq.dqn.array_ops import Array
from sb3_accelq.dqn.learners.base import Learner
from sb3_accelq.dqn.sync.rule import Rule, TargetUpdateContext
from sb3_accelq.dqn.sync.safeguard import Safeguard, compute_probe_size, estimate_typical_reward
from sb3_accelq.momentum import Momentum, MomentumState

_get_recurrence = lru_cache(Momentum)


def _to_numpy(parameters: Array) -> np.ndarray:
    return parameters.cpu().numpy() if isinstance(parameters, th.Tensor) else parameters


class MomentumUpdateState(NamedTuple):
    """The state of `MomentumUpdate`."""

    history: MomentumState | None = None  # in the learner's array type, so that it stays on a GPU
    safeguard: Safeguard = Safeguard()
    update_count: int = 0
    accepted_count: int = 0


@dataclass
class MomentumUpdate(Rule):
    """A Polyak step with heavy-ball or Nesterov momentum.

    :param tau: step size toward the online weights
    :param beta1: coefficient of the difference of successive Polyak steps
    :param beta2: coefficient of the target's previous step
    :param safeguard: whether to skip momentum where it increases the Bellman residual
    """

    tau: float
    beta1: float
    beta2: float
    safeguard: bool
    saved_as = "momentum"

    @property
    def samples_batches(self) -> bool:
        """See `Rule.samples_batches`."""
        return self.safeguard and _get_recurrence(self.tau, self.beta1, self.beta2).overshoots

    def start(self) -> MomentumUpdateState:
        """See `Rule.start`."""
        return MomentumUpdateState()

    def update(self, learner: Learner, state: MomentumUpdateState, context: TargetUpdateContext) -> MomentumUpdateState:
        """See `Rule.update`."""
        recurrence, current = _get_recurrence(self.tau, self.beta1, self.beta2), learner.get_flat_parameters(True)
        convert = _to_numpy if learner.xp is np else learner.asarray
        history = (
            recurrence.init_state(current) if state.history is None else MomentumState(*map(convert, state.history))
        )
        accelerated, history = recurrence.update(current, learner.get_flat_parameters(), history)
        is_accepted, safeguard = True, state.safeguard
        if self.samples_batches:
            probe = context.sample_batch(compute_probe_size(context.trained_count))

            def compute_residual(parameters: Array) -> float:
                learner.set_target_parameters(parameters)
                return context.compute_residual(probe)

            reward = estimate_typical_reward(probe.rewards, context.max_reward)
            safeguard = safeguard.advance_bound(reward, 1 - self.tau + self.tau * context.gamma)
            residual = compute_residual(accelerated)
            is_accepted, safeguard = safeguard.check_residual(residual, lambda: compute_residual(history.plain))
        learner.set_target_parameters(accelerated if is_accepted else history.plain)
        return MomentumUpdateState(history, safeguard, state.update_count + 1, state.accepted_count + is_accepted)

    def reset_history(self, state: MomentumUpdateState) -> MomentumUpdateState:
        """See `Rule.reset_history`."""
        return state._replace(history=None)

    def rescale(self, state: MomentumUpdateState, slices: list[slice], factor: float) -> MomentumUpdateState:
        """See `Rule.rescale`."""
        for parameters, indices in product(state.history or (), slices):
            parameters[indices] *= factor
        return state

    def get_metrics(self, state: MomentumUpdateState) -> dict[str, float]:
        """See `Rule.get_metrics`."""
        return {"train/momentum_accepted": state.accepted_count / state.update_count} if state.update_count else {}

    def state_dict(self, state: MomentumUpdateState) -> dict[str, Any]:
        """See `Rule.state_dict`."""
        history = list(map(_to_numpy, state.history or ()))
        return {"history": history, "guard": list(state.safeguard), "counts": list(state[2:])}

    def load_state_dict(self, saved: dict[str, Any]) -> MomentumUpdateState:
        """See `Rule.load_state_dict`."""
        history = MomentumState(*saved["history"]) if saved["history"] else None
        return MomentumUpdateState(history, Safeguard(*saved["guard"]), *saved["counts"])
