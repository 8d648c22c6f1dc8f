"""Computation of Q* for a known MDP, with a guaranteed error bound."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from sb3_accelq import checks, fixed_point
from sb3_accelq.envs.arrays import parse_finite_array, parse_real_array
from sb3_accelq.fixed_point import MOMENTUM_METHODS, AndersonStep, Envelope, StepRule, generate_iterates
from sb3_accelq.tabular.mdp import MDP, compute_state_values

METHODS = ("gauss_seidel", "anderson", *MOMENTUM_METHODS)
_MACHINE_EPSILON = float(np.finfo(float).eps)


@dataclass(frozen=True)
class Solution:
    """The result of `solve` or `learn`.

    :param q: (S, A) Q-values, with -inf for illegal actions
    :param iterations: number of updates
    :param operator_calls: number of passes over the transitions; None for `learn`
    :param converged: whether `error_bound <= tol`
    :param error_bound: an upper bound on max|q - Q*|, including rounding error
    """

    q: np.ndarray = field(repr=False)
    iterations: int
    operator_calls: int | None
    converged: bool
    error_bound: float

    @property
    def policy(self) -> np.ndarray:
        """(S,) greedy actions."""
        return self.q.argmax(axis=1)

    @property
    def values(self) -> np.ndarray:
        """(S,) state values."""
        return self.q.max(axis=1)


def solve(
    mdp: MDP | gym.Env | str,
    gamma: float = 0.99,
    method: str = "gauss_seidel",
    tau: float = 0.9,
    beta1: float = 0.2,
    beta2: float = 0.2,
    tol: float = 1e-6,
    *,
    safeguard: bool = True,
    memory: int = 5,
    max_iterations: int | None = None,
    initial_q: ArrayLike | None = None,
    callback: Callable[[np.ndarray], object] | None = None,
) -> Solution:
    """Iterate the Bellman operator until max|q - Q*| <= `tol` is guaranteed.

    :param mdp: an MDP with S states and A actions, or an environment or id for `MDP.from_env`
    :param gamma: discount factor, in [0, 1)
    :param method: "gauss_seidel" (Anderson acceleration of in-place sweeps), "anderson" (Anderson acceleration of TQ),
        or "plain", "heavy_ball" or "nesterov" (eq. 9 of the momentum paper)
    :param tau: step size of the last three methods, in (0, 1]
    :param beta1: Nesterov coefficient, used by "nesterov"
    :param beta2: heavy-ball coefficient, used by "heavy_ball" and "nesterov"
    :param tol: required bound on max|q - Q*|
    :param safeguard: whether to accelerate only while the residual is within the bound of plain steps. Without it the
        iteration can diverge
    :param memory: Anderson acceleration combines `memory + 1` iterates
    :param max_iterations: iteration limit; None is three times the worst case of plain steps, plus 100
    :param initial_q: (S, A) initial Q-values, whose entries for illegal actions are ignored; None is zero
    :param callback: called with each (S, A) iterate, starting with Q_0
    :return: the solution
    """
    mdp = mdp if isinstance(mdp, MDP) else MDP.from_env(mdp)
    fixed_point.check_method(method, METHODS)
    gamma = checks.parse_float("gamma", gamma, 0, 1, open_high=True)
    tol = checks.parse_float("tol", tol, 0, open_low=True)
    momentum = fixed_point.create_momentum(method, tau, beta1, beta2)
    limit = None if max_iterations is None else checks.parse_int("max_iterations", max_iterations, 1)
    q = _parse_initial_q(mdp, initial_q)

    uses_sweeps = method == "gauss_seidel"
    modulus = gamma**2 if uses_sweeps else gamma  # a sweep backs up every state twice
    safeguard = checks.parse_bool("safeguard", safeguard)
    step_rule: StepRule
    if method in MOMENTUM_METHODS:
        step_rule = fixed_point.create_momentum_step(momentum, gamma, safeguard)
    else:
        envelope = Envelope(modulus) if safeguard else None
        step_rule = AndersonStep(checks.parse_int("memory", memory, 1), envelope, backtrack=not uses_sweeps)
    problem = _StateValueProblem(mdp, gamma) if uses_sweeps else _QValueProblem(mdp, gamma)
    # The rounding error of a sum of n terms is typically sqrt(n) ulps.
    relative_rounding_error = _MACHINE_EPSILON * (2 + math.sqrt(np.diff(mdp.transitions.indptr).max()))

    for iterations, point in enumerate(generate_iterates(problem.apply_operator, problem.from_q(q), step_rule), 1):
        if callback is not None:
            callback(problem.to_q(point.current))
        if limit is None:
            step_size = momentum.tau if method in MOMENTUM_METHODS else 1
            limit = _compute_iteration_limit(point.residual, tol, gamma, step_size)
        rounding_error = relative_rounding_error * fixed_point.compute_sup_norm(point.proposal)
        error_bound = modulus * point.residual / (1 - modulus) + rounding_error / (1 - gamma)
        is_precision_limited = rounding_error / (1 - gamma) > tol and point.residual <= rounding_error
        if error_bound <= tol or is_precision_limited or iterations >= limit:
            break
    operator_calls = 2 * iterations + 1 if uses_sweeps else iterations
    return Solution(problem.to_q(point.proposal), iterations, operator_calls, error_bound <= tol, error_bound)


def _parse_initial_q(mdp: MDP, initial_q: ArrayLike | None) -> np.ndarray:
    """Ignore the entries of illegal actions, so that an earlier solution is a valid `initial_q`."""
    q = np.zeros_like(mdp.rewards) if initial_q is None else parse_real_array("initial_q", initial_q)
    q = np.where(mdp.legal, q, 0) if q.shape == mdp.rewards.shape else q
    return np.where(mdp.legal, parse_finite_array("initial_q", q, mdp.rewards.shape), -np.inf)


class _StateValueProblem:
    """The fixed-point problem of Gauss-Seidel sweeps, over state values."""

    def __init__(self, mdp: MDP, gamma: float) -> None:
        self.apply_operator = partial(mdp.sweep_states, gamma=gamma)
        self.from_q, self.to_q = compute_state_values, partial(mdp.compute_q_values, gamma=gamma)


class _QValueProblem:
    """The fixed-point problem over the legal entries of Q, because -inf cannot be extrapolated."""

    def __init__(self, mdp: MDP, gamma: float) -> None:
        self.mdp, self.gamma = mdp, gamma
        self.legal = None if mdp.legal.all() else mdp.legal

    def from_q(self, q: np.ndarray) -> np.ndarray:
        """Select the legal entries of (S, A) Q-values."""
        return q if self.legal is None else q[self.legal]

    def to_q(self, vector: np.ndarray) -> np.ndarray:
        """Expand the legal entries to (S, A) Q-values."""
        if self.legal is None:
            return vector
        q = np.full(self.legal.shape, -np.inf)
        q[self.legal] = vector
        return q

    def apply_operator(self, vector: np.ndarray) -> np.ndarray:
        """Apply the Bellman operator to the legal entries."""
        return self.from_q(self.mdp.apply_bellman_operator(self.to_q(vector), self.gamma))


def _compute_iteration_limit(first_residual: float, tol: float, gamma: float, tau: float) -> int:
    """Return three times the worst-case iteration count of the plain method, plus 100."""
    log_reduction = math.log(max(first_residual, tol) / tol / (1 - gamma))
    return 100 + math.ceil(3 * log_reduction / (tau * (1 - gamma)))
