"""The fixed-point iteration shared by the tabular, LQR and linear solvers, and its step rules."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np

from sb3_accelq import checks
from sb3_accelq.errors import DivergenceError
from sb3_accelq.momentum import Momentum, MomentumState

MOMENTUM_METHODS = ("plain", "heavy_ball", "nesterov")


class Iterate(NamedTuple):
    """One point of a fixed-point iteration. The three arrays have the same shape.

    :param current: the point x
    :param proposal: the operator's value T(x)
    :param difference: T(x) - x
    :param residual: the sup norm of `difference`
    """

    current: np.ndarray
    proposal: np.ndarray
    difference: np.ndarray
    residual: float


class StepRule(Protocol):
    """A rule that maps one iterate to the next point. It may keep a history."""

    def compute_next_point(self, point: Iterate) -> np.ndarray:
        """Take one step.

        :param point: the current iterate
        :return: the next point, with the shape of `point.current`
        """


def compute_sup_norm(array: np.ndarray) -> float:
    """Compute the largest absolute value, without a temporary array.

    :param array: a non-empty array of any shape
    :return: the sup norm
    """
    return float(max(array.max(), -array.min()))


def create_iterate(current: np.ndarray, proposal: np.ndarray) -> Iterate:
    """Compute the residual of a point, and raise `DivergenceError` if it is not finite.

    :param current: the point x
    :param proposal: T(x), with the same shape
    :return: both, with their difference and its sup norm
    """
    difference = proposal - current
    residual = compute_sup_norm(difference)
    if not math.isfinite(residual):
        raise DivergenceError(f"the fixed-point iteration diverged: expected a finite residual, got {residual}")
    return Iterate(current, proposal, difference, residual)


def generate_iterates(
    operator: Callable[[np.ndarray], np.ndarray], current: np.ndarray, step_rule: StepRule
) -> Iterator[Iterate]:
    """Run a fixed-point iteration, with one operator call per iterate.

    :param operator: the map T, which preserves the shape
    :param current: the initial point
    :param step_rule: the rule that chooses each next point
    :return: an infinite iterator over iterates 0, 1, 2, ...
    """
    while True:
        with np.errstate(over="ignore", invalid="ignore"):
            point = create_iterate(current, operator(current))
        yield point
        with np.errstate(over="ignore", invalid="ignore"):
            current = step_rule.compute_next_point(point)


def check_method(method: str, methods: tuple[str, ...]) -> None:
    """Raise `ValueError` for an unknown method.

    :param method: the user's argument
    :param methods: the valid names
    """
    if method not in methods:
        raise ValueError(f"method must be one of {', '.join(methods)}, got {method!r}")


def create_momentum(method: str, tau: float, beta1: float, beta2: float) -> Momentum:
    """Validate the coefficients, and set to zero those that `method` does not use.

    :param method: "nesterov" uses both betas, "heavy_ball" only `beta2`, and any other method neither
    :param tau: step size, in (0, 1]
    :param beta1: Nesterov coefficient, in [0, 1)
    :param beta2: heavy-ball coefficient, in [0, 1)
    :return: the momentum rule
    """
    momentum = Momentum(checks.parse_float("tau", tau, 0, 1, open_low=True), beta1, beta2)
    if method == "nesterov":
        return momentum
    return replace(momentum, beta1=0.0, beta2=momentum.beta2 if method == "heavy_ball" else 0.0)


class MomentumStep:
    """The paper's momentum rule, without a safeguard.

    :param momentum: the coefficients
    """

    def __init__(self, momentum: Momentum) -> None:
        self.momentum = momentum
        self._state: MomentumState | None = None

    def compute_next_point(self, point: Iterate) -> np.ndarray:
        """Take the accelerated step, or the plain step if a subclass's safeguard rejects the residual.

        :param point: the current iterate
        :return: the next point, with the shape of `point.current`
        """
        is_accepted = self._check_residual(point.residual)
        state = self._state or self.momentum.init_state(point.current)
        accelerated, self._state = self.momentum.update(point.current, point.proposal, state)
        return accelerated if is_accepted else self._state.plain

    def _check_residual(self, residual: float) -> bool:
        return True


class Envelope:
    """The bound `r_0 * rate**i` that plain steps of a contraction guarantee on the residual of iterate i.

    :param rate: contraction rate of one plain step
    :param limit: the current bound; None takes the first residual that is checked
    """

    def __init__(self, rate: float, limit: float | None = None) -> None:
        self.rate, self.limit = rate, limit

    def check_residual(self, residual: float) -> bool:
        """Compare a residual with the bound, then advance the bound by one step.

        :param residual: the residual of the current iterate
        :return: whether it is within the bound
        """
        self.limit = limit = residual if self.limit is None else self.limit
        self.contract()
        return residual <= limit * (1 + 1e-9)  # plain steps can attain the bound exactly

    def contract(self) -> None:
        """Advance the bound by one step."""
        if self.limit is not None:
            self.limit *= self.rate

    def undo_contraction(self) -> None:
        """Move the bound back by one step."""
        if self.limit is not None and self.rate > 0:
            self.limit /= self.rate

    def widen(self, amount: float) -> None:
        """Increase the bound after a change of the operator.

        :param amount: the sup norm of that change
        """
        if self.limit is not None:
            self.limit += amount


class SafeguardedMomentumStep(MomentumStep):
    """Momentum that applies only while the residual is within the envelope, so it converges on any contraction.

    :param momentum: the coefficients
    :param gamma: contraction modulus of the operator
    """

    def __init__(self, momentum: Momentum, gamma: float) -> None:
        super().__init__(momentum)
        self.envelope = Envelope(1 - momentum.tau + momentum.tau * gamma)

    def _check_residual(self, residual: float) -> bool:
        return self.envelope.check_residual(residual)


def create_momentum_step(momentum: Momentum, gamma: float, safeguard: bool) -> MomentumStep:
    """Create the momentum step rule for a contraction.

    :param momentum: the coefficients
    :param gamma: contraction modulus of the operator
    :param safeguard: whether to bound the residual by an envelope
    :return: the step rule
    """
    return SafeguardedMomentumStep(momentum, gamma) if safeguard else MomentumStep(momentum)


class AdaptiveMomentumStep(MomentumStep):
    """Momentum for an unknown contraction rate: both betas halve whenever the residual doubles from its minimum.

    :param momentum: the initial coefficients
    """

    _min_residual = math.inf

    def _check_residual(self, residual: float) -> bool:
        self._min_residual = min(self._min_residual, residual)
        if residual <= 2 * self._min_residual:
            return True
        self.momentum = replace(self.momentum, beta1=self.momentum.beta1 / 2, beta2=self.momentum.beta2 / 2)
        self._min_residual = residual
        return False


class AndersonStep:
    """Anderson acceleration: the affine combination of recent proposals that minimizes the combined residual.

    :param memory: number of past differences, so that `memory + 1` proposals are combined
    :param envelope: the safeguard, or None. A residual above it causes a plain step
    :param backtrack: take that plain step from the last point within the envelope. This is required if the operator
        contracts no faster than the envelope, because plain steps would then never re-enter it
    """

    def __init__(self, memory: int, envelope: Envelope | None, backtrack: bool = False) -> None:
        self.memory, self.envelope, self.backtrack = memory, envelope, backtrack
        self._fallback: np.ndarray | None = None
        self._previous: Iterate | None = None
        self._stored_count = 0
        self._gram = np.zeros((memory, memory))

    def compute_next_point(self, point: Iterate) -> np.ndarray:
        """Take an Anderson step, or a plain step if the safeguard rejects the residual.

        :param point: the current iterate
        :return: the next point, with the shape of `point.current`
        """
        is_accepted = self.envelope is None or self.envelope.check_residual(point.residual)
        previous, self._previous = self._previous, point
        fallback, self._fallback = self._fallback, point.proposal if is_accepted and self.backtrack else None
        if previous is None:
            self._residual_deltas, self._proposal_deltas = np.empty((2, self.memory, point.current.size))
            return point.proposal
        count = self._store_deltas(point, previous)
        gram = self._gram[:count, :count]
        if self.envelope is not None and not is_accepted and fallback is not None:
            self.envelope.undo_contraction()
            return fallback
        if not is_accepted or not np.isfinite(gram).all():
            return point.proposal
        projections = self._residual_deltas[:count] @ point.difference.ravel()
        norms = np.sqrt(gram.diagonal()) + np.finfo(float).tiny ** 0.5
        coefficients = np.linalg.lstsq(gram / np.outer(norms, norms), projections / norms, rcond=1e-13)[0] / norms
        return point.proposal - (coefficients @ self._proposal_deltas[:count]).reshape(point.proposal.shape)

    def _store_deltas(self, point: Iterate, previous: Iterate) -> int:
        """Add the latest differences to the ring buffer and the Gram matrix, and return the number of valid rows."""
        row = self._stored_count % self.memory
        self._stored_count += 1
        count = min(self._stored_count, self.memory)
        np.subtract(point.difference.ravel(), previous.difference.ravel(), out=self._residual_deltas[row])
        np.subtract(point.proposal.ravel(), previous.proposal.ravel(), out=self._proposal_deltas[row])
        self._gram[row, :count] = self._gram[:count, row] = self._residual_deltas[:count] @ self._residual_deltas[row]
        return count
