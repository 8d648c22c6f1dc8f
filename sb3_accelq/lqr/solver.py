"""Computation of the optimal gain for a linear plant with a quadratic cost."""

import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from sb3_accelq import checks, fixed_point
from sb3_accelq.datasets.columns import count_rows, read_numbers
from sb3_accelq.envs.arrays import parse_lqr_arrays
from sb3_accelq.errors import DivergenceError
from sb3_accelq.fixed_point import AdaptiveMomentumStep, MomentumStep, StepRule, compute_sup_norm, create_momentum
from sb3_accelq.lqr.plants import Plant, create_feedback_matrix
from sb3_accelq.lqr.regression import SystemIdentification
from sb3_accelq.momentum import Momentum

METHODS = ("policy_iteration", *fixed_point.MOMENTUM_METHODS)
_STABILITY_THRESHOLD = 1 - 1e-9  # an undamped mode's growth rate is 1 only up to rounding error
_MAX_GAIN_ERROR = 0.5


@dataclass(frozen=True)
class Solution:
    """The controller `u = offset - gain @ x`, for n state variables and m action variables.

    The three errors describe the least-squares fit, and are 0 for `riccati`.

    :param gain: (m, n) feedback gain
    :param gains: (iterations, m, n) gain after each iteration
    :param q_matrix: (n + m, n + m) quadratic term H of the Q-function (eq. 29 of the momentum paper)
    :param iterations: number of iterations
    :param converged: whether `gain` is within the relative tolerance `tol` of the optimum for the fitted or given plant
    :param offset: (m,) constant term of the controller; 0 if the plant and the cost are centered on 0
    :param setpoint: (n,) equilibrium of the closed loop
    :param spectral_radius: of the closed loop, which is stable below 1. With `gamma < 1` the optimum can be unstable
    :param dynamics_error: RMS residual of a state variable's increments over their standard deviation; the maximum
        over the variables
    :param cost_error: RMS residual of the costs over their standard deviation
    :param gain_error: standard error of `gain` over its norm, assuming independent noise; NaN unless `converged`
    """

    gain: np.ndarray
    gains: np.ndarray = field(repr=False)
    q_matrix: np.ndarray = field(repr=False)
    iterations: int
    converged: bool
    offset: np.ndarray
    setpoint: np.ndarray
    spectral_radius: float
    dynamics_error: float = 0.0
    cost_error: float = 0.0
    gain_error: float = 0.0


class _Step(NamedTuple):
    q_matrix: np.ndarray
    gain: np.ndarray
    converged: bool


def fit(
    states: ArrayLike,
    actions: ArrayLike,
    costs: ArrayLike,
    next_states: ArrayLike,
    method: str = "policy_iteration",
    *,
    gamma: float = 1.0,
    tau: float = 0.9,
    beta1: float = 0.2,
    beta2: float = 0.2,
    safeguard: bool = True,
    tol: float = 1e-8,
    max_iterations: int | None = None,
) -> Solution:
    """Fit an affine plant and a quadratic cost to T transitions by least squares, and compute their optimal controller.

    :param states: (T, n) states, in any units and around any setpoint
    :param actions: (T, m) actions, which must not be a function of the state
    :param costs: (T,) costs, that is, negated rewards
    :param next_states: (T, n) next states
    :param method: "policy_iteration", or PAQL from H = 0 (eq. 20): "plain", "heavy_ball" or "nesterov"
    :param gamma: discount factor, in (0, 1]
    :param tau: step size of PAQL, in (0, 1]
    :param beta1: Nesterov coefficient, used by "nesterov"
    :param beta2: heavy-ball coefficient, used by "heavy_ball" and "nesterov"
    :param safeguard: whether to halve both betas whenever the residual doubles. Without it PAQL can diverge
    :param tol: relative tolerance of the gain
    :param max_iterations: iteration limit; None is 200 for "policy_iteration" and 100,000 otherwise
    :return: the controller and its diagnostics
    """
    step_class = AdaptiveMomentumStep if checks.parse_bool("safeguard", safeguard) else MomentumStep
    step_rule, gamma = step_class(create_momentum(method, tau, beta1, beta2)), _parse_gamma(gamma)
    states = read_numbers("states", states, None)
    columns = {
        "states": states,
        "actions": read_numbers("actions", actions, None),
        "costs": read_numbers("costs", costs),
        "next_states": read_numbers("next_states", next_states, states.shape[1:]),
    }
    count_rows(columns)
    model = SystemIdentification(**columns)
    for message in model.diagnose_residuals():
        warnings.warn(f"{message}, so the gain may be far from optimal", stacklevel=2)
    solution = _solve_plant(model.plant, method, step_rule, gamma, tol, max_iterations)
    gain_error = _estimate_gain_error(model, solution.gain, gamma) if solution.converged else math.nan
    if gain_error > _MAX_GAIN_ERROR:
        warnings.warn(
            f"the transitions are too noisy to identify the gain: gain_error is {gain_error:.2f}, above "
            f"{_MAX_GAIN_ERROR}. Use more transitions, or increase the variance of the actions",
            stacklevel=2,
        )
    return replace(solution, dynamics_error=model.dynamics_error, cost_error=model.cost_error, gain_error=gain_error)


def riccati(
    A: ArrayLike,
    B: ArrayLike,
    Q: ArrayLike,
    R: ArrayLike,
    N: ArrayLike | None = None,
    *,
    gamma: float = 1.0,
    tol: float = 1e-8,
    max_iterations: int | None = None,
) -> Solution:
    """Run the Riccati iteration (eq. 27) from P = 0, for `x' = Ax + Bu` and the cost `x'Qx + u'Ru + 2 x'Nu`.

    :param A: (n, n) state matrix
    :param B: (n, m) input matrix
    :param Q: (n, n) positive semidefinite state cost
    :param R: (m, m) positive definite action cost
    :param N: (n, m) cross cost; None is zero
    :param gamma: discount factor, in (0, 1]
    :param tol: relative tolerance of the gain
    :param max_iterations: iteration limit; None is 100,000
    :return: the controller
    """
    plant, step_rule = Plant.from_matrices(*parse_lqr_arrays(A, B, Q, R, N)), MomentumStep(Momentum(tau=1))
    return _solve_plant(plant, "plain", step_rule, _parse_gamma(gamma), tol, max_iterations)


def _parse_gamma(gamma: float) -> float:
    return checks.parse_float("gamma", gamma, 0, 1, open_low=True)


def _solve_plant(plant: Plant, method: str, rule: StepRule, gamma: float, tol: float, limit: int | None) -> Solution:
    fixed_point.check_method(method, METHODS)
    tol = checks.parse_float("tol", tol, 0, open_low=True)
    n = plant.n_states
    if np.linalg.eigvalsh(plant.cost[n:, n:])[0] < -1e-6 * compute_sup_norm(plant.cost):
        raise ValueError("R must be positive definite, but has a negative eigenvalue; costs are negated rewards")
    if method == "policy_iteration":
        steps, default_limit = _run_policy_iteration(plant, gamma, tol), 200
    else:
        list(_find_stabilizing_gain(plant, gamma))  # raises early where value iteration would not terminate
        steps, default_limit = _run_value_iteration(plant, rule, gamma, tol), 100_000
    gains = []
    for step in islice(steps, default_limit if limit is None else checks.parse_int("max_iterations", limit, 1)):
        gains.append(step.gain)
        if step.converged:
            break
    if step.converged and np.linalg.eigvalsh(step.q_matrix[n:, n:])[0] <= 0:
        raise ValueError("the cost has no unique minimum: Q must be positive semidefinite and R positive definite")
    offset, setpoint = plant.compute_operating_point(step.gain, step.q_matrix, gamma)
    radius = math.sqrt(plant.compute_growth_rate(step.gain))
    history, q_matrix = plant.unscale_gain(np.array(gains)), step.q_matrix / np.outer(plant.scales, plant.scales)
    return Solution(history[-1], history, q_matrix, len(history), step.converged, offset, setpoint, radius)


def _estimate_gain_error(model: SystemIdentification, gain: np.ndarray, gamma: float) -> float:
    """Propagate small perturbations of the plant to the gain; near the optimum, one Newton step is sufficient."""
    scale, rng, plant = 1e-3, np.random.default_rng(0), model.plant
    gain = gain / plant.unscale_gain(np.ones_like(gain))
    optimum = _improve_policy(plant, gain, gamma).gain
    deltas = [_improve_policy(model.sample_plant(scale, rng), gain, gamma).gain - optimum for _ in range(32)]
    std = np.linalg.norm(plant.unscale_gain(np.array(deltas))) / math.sqrt(len(deltas)) / scale
    return float(std / np.linalg.norm(plant.unscale_gain(np.abs(optimum) + 1e-9)))  # the optimal gain can be 0


def _compute_greedy_gain(q_matrix: np.ndarray, n: int) -> np.ndarray:
    """Return `Huu^-1 Hux`. The factor of 2 in the paper is a misprint."""
    try:
        return np.linalg.solve(q_matrix[n:, n:], q_matrix[n:, :n])
    except np.linalg.LinAlgError:
        return np.zeros_like(q_matrix[n:, :n])


def _improve_policy(plant: Plant, gain: np.ndarray, discount: float, extra_state_cost: float = 0.0) -> _Step:
    """Evaluate `gain` and compute the greedy gain, which is one Newton step on the Riccati equation."""
    feedback = create_feedback_matrix(gain)
    stage_cost = feedback.T @ plant.cost @ feedback + extra_state_cost * np.eye(plant.n_states)
    q_matrix = plant.compute_q_matrix(plant.evaluate_policy(gain, stage_cost, discount), discount)
    return _Step(q_matrix, _compute_greedy_gain(q_matrix, plant.n_states), converged=False)


def _has_converged(gain: np.ndarray, improved: _Step, tol: float) -> bool:
    return compute_sup_norm(improved.gain - gain) <= tol * max(compute_sup_norm(gain), 1e-3)


def _find_stabilizing_gain(plant: Plant, gamma: float) -> Iterator[_Step]:
    """Improve the zero gain at the largest discount factor with a finite cost, until that factor reaches `gamma`."""
    n = plant.n_states
    gain = np.zeros((len(plant.cost) - n, n))
    growth_rate, margin = plant.compute_growth_rate(gain), 0.01
    while True:
        discount = min(gamma, (1 - margin) / max(growth_rate, 1e-3))
        # The extra cost penalizes unstable modes that are unobservable through the plant's own cost.
        step = _improve_policy(plant, gain, discount, 1e-6 * compute_sup_norm(plant.cost))
        yield step
        gain, previous_rate, growth_rate = step.gain, growth_rate, plant.compute_growth_rate(step.gain)
        if gamma * growth_rate < _STABILITY_THRESHOLD:
            return
        if growth_rate > previous_rate * (1 - margin):
            margin /= 10
        if margin < 1e-10:
            raise ValueError(
                f"the plant is not stabilizable: the smallest closed-loop spectral radius found is "
                f"{np.sqrt(growth_rate):.6g}, and gamma={gamma:g} requires less than {gamma**-0.5:.6g}"
            )


def _run_policy_iteration(plant: Plant, gamma: float, tol: float) -> Iterator[_Step]:
    for step in _find_stabilizing_gain(plant, gamma):
        yield step
    while True:
        gain, step = step.gain, _improve_policy(plant, step.gain, gamma)
        if gamma * plant.compute_growth_rate(step.gain) >= 1:
            raise DivergenceError(
                "policy iteration produced an unstable gain: the transitions are too noisy or nonlinear, or the cost "
                "matrix is indefinite"
            )
        yield step._replace(converged=_has_converged(gain, step, tol))


def _run_value_iteration(plant: Plant, rule: StepRule, gamma: float, tol: float) -> Iterator[_Step]:
    n = plant.n_states
    gain = np.zeros((len(plant.cost) - n, n))

    def apply_operator(q_matrix: np.ndarray) -> np.ndarray:
        nonlocal gain
        gain = _compute_greedy_gain(q_matrix, n)
        value = q_matrix[:n, :n] - q_matrix[:n, n:] @ gain
        return plant.compute_q_matrix((value + value.T) / 2, gamma)

    threshold = tol
    for point in islice(fixed_point.generate_iterates(apply_operator, np.zeros_like(plant.cost), rule), 1, None):
        converged = False
        # With slow modes the error is far above the residual, so a Newton step confirms convergence.
        if point.residual <= threshold * compute_sup_norm(point.current):
            is_stable = gamma * plant.compute_growth_rate(gain) < 1
            if not is_stable and threshold <= 1e-12:
                raise ValueError("value iteration converged to an unstable gain: an unstable mode has zero cost")
            converged = is_stable and _has_converged(gain, _improve_policy(plant, gain, gamma), tol)
            threshold *= 0.8
        yield _Step(point.current, gain, converged)
