"""The momentum recurrence of Weng, Xiong and Zhang (eqs. 9 and 20), for floats, NumPy arrays and torch tensors."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from sb3_accelq import checks

Array = Any  # a float, an array or a tensor; naming the last would import torch


class MomentumState(NamedTuple):
    """The history that the recurrence carries from one step to the next.

    :param previous: Q_{i-1}, the previous iterate
    :param plain: P_i, the current iterate before momentum was added
    """

    previous: Array
    plain: Array


@dataclass(frozen=True)
class Momentum:
    """The rule `P' = Q + tau (proposal - Q)`, `Q' = P' + beta1 (P' - P) + beta2 (Q - Q_previous)`.

    The proposal is TQ, a least-squares fit or the online weights.

    :param tau: step size, in [0, 1]
    :param beta1: Nesterov coefficient, in [0, 1); 0 gives the heavy-ball rule
    :param beta2: heavy-ball coefficient, in [0, 1)
    """

    tau: float = 0.9
    beta1: float = 0.0
    beta2: float = 0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "tau", checks.parse_float("tau", self.tau, 0, 1))
        for name in ("beta1", "beta2"):
            object.__setattr__(self, name, checks.parse_float(name, getattr(self, name), 0, 1, open_high=True))

    @cached_property
    def overshoots(self) -> bool:
        """Whether the step response overshoots by more than 5%. If not, the rule only smooths the proposals."""
        current, state = 0.0, self.init_state(0.0)
        for _ in range(100_000):
            current, state = self.update(current, 1.0, state)
            if current > 1.05 or abs(current - 1) + abs(state.previous - 1) < 1e-6:
                break
        return current > 1.05

    @staticmethod
    def init_state(current: Array) -> MomentumState:
        """Create the state for the first step.

        :param current: the initial iterate Q_0
        :return: the state with `Q_-1 = P_0 = Q_0`
        """
        return MomentumState(current, current)

    def update(self, current: Array, proposal: Array, state: MomentumState) -> tuple[Array, MomentumState]:
        """Compute the next iterate, without modifying any argument.

        :param current: the iterate Q; the new state references it without a copy
        :param proposal: the value to move towards, with the shape of `current`
        :param state: the result of `init_state` or of the previous update
        :return: the next iterate and the next state, whose `plain` is the fallback for a safeguard
        """
        plain = current + self.tau * (proposal - current)
        accelerated = plain + self.beta1 * (plain - state.plain) + self.beta2 * (current - state.previous)
        return accelerated, MomentumState(current, plain)
