"""The convergence results of Weng, Xiong and Zhang for their momentum rule."""

import math

from sb3_accelq import checks
from sb3_accelq.momentum import Momentum


def contraction_rate(gamma: float, tau: float, beta1: float = 0.0, beta2: float = 0.0) -> float:
    """Compute the worst-case convergence rate `c` of Theorems 2.3 and 3.2.

    :param gamma: discount factor
    :param tau: step size
    :param beta1: Nesterov coefficient
    :param beta2: heavy-ball coefficient
    :return: the rate, which is below 1 if and only if condition (10) holds
    """
    momentum = Momentum(tau, beta1, beta2)
    plain_rate = 1 - momentum.tau + momentum.tau * checks.parse_float("gamma", gamma, 0, 1)
    a1, a2 = (1 + momentum.beta1) * plain_rate + momentum.beta2, momentum.beta1 * plain_rate + momentum.beta2
    return (a1 + math.sqrt(a1**2 + 4 * a2)) / 2


def satisfies_condition(gamma: float, tau: float, beta1: float = 0.0, beta2: float = 0.0) -> bool:
    """Evaluate condition (10), under which the rule converges on every MDP without a safeguard.

    :param gamma: discount factor
    :param tau: step size
    :param beta1: Nesterov coefficient
    :param beta2: heavy-ball coefficient
    :return: whether the condition holds
    """
    return contraction_rate(gamma, tau, beta1, beta2) < 1


def approximation_bound(epsilon: float, gamma: float, tau: float, beta1: float = 0.0, beta2: float = 0.0) -> float:
    """Bound the asymptotic distance to Q* under an approximate Bellman operator (eq. 23).

    :param epsilon: upper bound on the sup-norm error of each TQ
    :param gamma: discount factor
    :param tau: step size
    :param beta1: Nesterov coefficient
    :param beta2: heavy-ball coefficient
    :return: the bound, or infinity if condition (10) does not hold
    """
    momentum, rate = Momentum(tau, beta1, beta2), contraction_rate(gamma, tau, beta1, beta2)
    error = momentum.tau * (1 + 2 * momentum.beta1) * checks.parse_float("epsilon", epsilon, 0)
    return error / (1 - rate) if rate < 1 else math.inf
