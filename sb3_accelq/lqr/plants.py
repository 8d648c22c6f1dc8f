"""The solvers' representation of a linear plant with a quadratic cost.

The plant has n state variables x and m action variables u. With `z = (x, u)`, a Q-function is `z'Hz` (eq. 29 of the
momentum paper) and a value function is `x'Px`. Lower-order terms affect the setpoint, but not the gain.
"""

from typing import NamedTuple

import numpy as np
from scipy import linalg


class Plant(NamedTuple):
    """The plant `x' = dynamics @ z + drift`, with stage cost `z' cost z + 2 linear_cost' z`.

    The user's variables are `center + scales * z`. The solvers' tolerances assume that z is well scaled.

    :param dynamics: (n, n + m) matrix `[A B]`
    :param cost: (n + m, n + m) symmetric quadratic cost
    :param drift: (n,) constant term of the dynamics
    :param linear_cost: (n + m,) linear term of the cost
    :param center: (n + m,) origin of z in the user's variables
    :param scales: (n + m,) unit of z in the user's variables
    """

    dynamics: np.ndarray
    cost: np.ndarray
    drift: np.ndarray
    linear_cost: np.ndarray
    center: np.ndarray
    scales: np.ndarray

    @classmethod
    def from_matrices(cls, dynamics: np.ndarray, cost: np.ndarray) -> "Plant":
        """Create a plant centered on 0, scaled so that all variables have a similar n-step cost.

        :param dynamics: (n, n + m) matrix `[A B]`
        :param cost: (n + m, n + m) symmetric quadratic cost
        :return: the scaled plant
        """
        n, zeros = len(dynamics), np.zeros(len(cost))
        plant = cls(dynamics, cost, zeros[:n], zeros, zeros, zeros + 1)
        discount, q_matrix = 1 / max(plant.compute_growth_rate(np.zeros((len(cost) - n, n))), 1), cost
        for _ in range(n):
            q_matrix = plant.compute_q_matrix(q_matrix[:n, :n], discount)
        diagonal = np.abs(q_matrix.diagonal())
        return plant.rescale_variables(np.where(diagonal > 0, diagonal, 1) ** -0.5)

    def rescale_variables(self, scales: np.ndarray) -> "Plant":
        """Express the plant in the variables `z / scales`.

        :param scales: (n + m,) positive scales, which are rounded to powers of 2 so that the change is exact
        :return: the equivalent plant
        """
        scales = 2 ** np.log2(scales).round()
        state_scales = scales[: self.n_states]
        dynamics, cost = self.dynamics * scales / state_scales[:, None], self.cost * np.outer(scales, scales)
        drift, linear_cost = self.drift / state_scales, self.linear_cost * scales
        return Plant(dynamics, cost, drift, linear_cost, self.center, self.scales * scales)

    def unscale_gain(self, gain: np.ndarray) -> np.ndarray:
        """Convert gains to the user's variables.

        :param gain: (..., m, n) gains in the plant's variables
        :return: (..., m, n) gains in the user's variables
        """
        return gain * self.scales[self.n_states :, None] / self.scales[: self.n_states]

    @property
    def n_states(self) -> int:
        """The number of state variables, n."""
        return len(self.dynamics)

    def compute_q_matrix(self, value: np.ndarray, discount: float) -> np.ndarray:
        """Compute the Bellman backup of a quadratic value function.

        :param value: (n, n) matrix P of the next state's value
        :param discount: discount factor
        :return: (n + m, n + m) matrix H
        """
        return self.cost + discount * (self.dynamics.T @ value @ self.dynamics)

    def compute_growth_rate(self, gain: np.ndarray) -> float:
        """Compute the asymptotic growth per step of the squared state norm under `u = -gain @ x`.

        :param gain: (m, n) feedback gain
        :return: the squared spectral radius of the closed loop
        """
        return float(np.abs(np.linalg.eigvals(self.dynamics @ create_feedback_matrix(gain))).max()) ** 2

    def evaluate_policy(self, gain: np.ndarray, stage_cost: np.ndarray, discount: float) -> np.ndarray:
        """Solve the Lyapunov equation for the discounted sum of `x' stage_cost x` under `u = -gain @ x`.

        :param gain: (m, n) feedback gain
        :param stage_cost: (n, n) closed-loop cost per step
        :param discount: discount factor
        :return: (n, n) matrix P of the value function
        """
        closed_loop = np.sqrt(discount) * self.dynamics @ create_feedback_matrix(gain)
        return linalg.solve_discrete_lyapunov(closed_loop.T, stage_cost, method="bilinear")

    def compute_operating_point(self, gain: np.ndarray, q_matrix: np.ndarray, gamma: float) -> list[np.ndarray]:
        """Compute the optimal offset of `u = offset - gain @ x`, and the resulting equilibrium.

        :param gain: (m, n) feedback gain, in the plant's variables
        :param q_matrix: (n + m, n + m) matrix H, in the plant's variables
        :param gamma: discount factor
        :return: the (m,) offset and the (n,) equilibrium state, in the user's variables
        """
        n, feedback = self.n_states, create_feedback_matrix(gain)
        closed_loop, value = self.dynamics @ feedback, feedback.T @ q_matrix @ feedback
        linear_q = self.linear_cost + gamma * self.dynamics.T @ value @ self.drift
        # Least squares, because these matrices can be singular under a discount or before convergence.
        linear_value = np.linalg.lstsq(np.eye(n) - gamma * closed_loop.T, feedback.T @ linear_q)[0]
        offset = -np.linalg.lstsq(q_matrix[n:, n:], (linear_q + gamma * self.dynamics.T @ linear_value)[n:])[0]
        setpoint = np.linalg.lstsq(np.eye(n) - closed_loop, self.dynamics[:, n:] @ offset + self.drift)[0]
        setpoint, offset = np.split(self.center + self.scales * np.concatenate([setpoint, offset]), [n])
        return [offset + self.unscale_gain(gain) @ self.center[:n], setpoint]


def create_feedback_matrix(gain: np.ndarray) -> np.ndarray:
    """Create the matrix that maps x to `z = (x, -gain @ x)`.

    :param gain: (m, n) feedback gain
    :return: (n + m, n) matrix
    """
    return np.vstack([np.eye(gain.shape[1]), -gain])
