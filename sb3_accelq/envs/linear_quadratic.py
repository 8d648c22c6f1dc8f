"""Linear plants with quadratic costs."""

from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from sb3_accelq import checks
from sb3_accelq.envs.arrays import parse_finite_array, parse_lqr_arrays

_DOUBLE_INTEGRATOR = [[1.0, 0.1], [0.0, 1.0]], [[0.005], [0.1]], np.eye(2), [[1.0]]


class LQREnv(gym.Env):
    """The plant `x' = A x + B u + noise`, with reward `-(x'Qx + u'Ru + 2 x'Nu)` and a standard normal initial state.

    Without `A`, `B`, `Q` and `R` it is a double integrator.

    :param A: (n, n) state matrix
    :param B: (n, m) input matrix
    :param Q: (n, n) state cost
    :param R: (m, m) action cost
    :param N: (n, m) cross cost; None is zero
    :param noise_std: standard deviation of the Gaussian process noise
    :param max_action: actions are clipped to [-max_action, max_action]
    """

    reward_offset = 0.0

    def __init__(
        self,
        A: ArrayLike | None = None,
        B: ArrayLike | None = None,
        Q: ArrayLike | None = None,
        R: ArrayLike | None = None,
        N: ArrayLike | None = None,
        noise_std: float = 0.0,
        max_action: float = 1e10,
    ) -> None:
        missing = [name for name, matrix in zip("ABQR", (A, B, Q, R), strict=True) if matrix is None]
        if len(missing) == 4:
            A, B, Q, R = _DOUBLE_INTEGRATOR
        elif missing:
            raise ValueError(f"A, B, Q and R must be passed together, got None for {', '.join(missing)}")
        self._dynamics, self._cost = parse_lqr_arrays(A, B, Q, R, N)
        n = len(self._dynamics)
        self.A, self.B = self._dynamics[:, :n], self._dynamics[:, n:]
        self.Q, self.R, self.N = self._cost[:n, :n], self._cost[n:, n:], self._cost[:n, n:]
        self.noise_std = checks.parse_float("noise_std", noise_std, 0, open_high=True)
        self.max_action = checks.parse_float("max_action", max_action, 0, open_low=True, open_high=True)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (n,), np.float64)
        self.action_space = gym.spaces.Box(-self.max_action, self.max_action, (len(self.R),), np.float32)
        self.state = np.zeros(n)

    def _sample_initial_state(self) -> np.ndarray:
        return self.np_random.standard_normal(len(self.A))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """Sample an initial state.

        :param seed: seed of the environment's random generator
        :param options: unused
        :return: the (n,) state and an empty info
        """
        super().reset(seed=seed)
        self.state = self._sample_initial_state()
        return self.state.copy(), {}

    def step(self, action: ArrayLike) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        """Advance the plant by one step.

        :param action: (m,) control input
        :return: the (n,) next state, the reward, terminated and truncated (always False), and an empty info
        """
        action = parse_finite_array("action", action, (len(self.R),)).clip(-self.max_action, self.max_action)
        pair = np.concatenate([self.state, action])
        self.state = self._dynamics @ pair + self.noise_std * self.np_random.standard_normal(len(self.A))
        return self.state.copy(), self.reward_offset - float(pair @ self._cost @ pair), False, False, {}


class SpringChainEnv(LQREnv):
    """dm_control's `lqr` tasks without MuJoCo: a chain of masses joined by undamped springs.

    The state has shape (2 * n_bodies,): the joint positions, then the joint velocities.

    :param n_bodies: number of masses
    :param n_actuators: number of actuated joints, starting from the first
    :param task_seed: seed of the spring stiffnesses, as in dm_control's `task_kwargs={"random": task_seed}`
    :param kwargs: `noise_std` and `max_action` of `LQREnv`
    """

    reward_offset = 1.0

    def __init__(self, n_bodies: int = 2, n_actuators: int = 1, task_seed: int = 0, **kwargs: float) -> None:
        n, m = checks.parse_int("n_bodies", n_bodies, 1), checks.parse_int("n_actuators", n_actuators, 1)
        if m > n:
            raise ValueError(f"n_actuators must be at most n_bodies ({n}), got {m}")
        dt, sphere_mass = 0.03, 1000 * 4 / 3 * np.pi * 0.1**3
        # Every second sample is dm_control's damping coefficient, which it multiplies by zero.
        stiffness = np.random.RandomState(checks.parse_int("task_seed", task_seed)).uniform(15, 25, 2 * n)[::2]
        # Each joint accelerates all later bodies in the chain.
        inertia = sphere_mass * (n - np.maximum.outer(np.arange(n), np.arange(n)))
        acceleration = np.linalg.solve(inertia, np.hstack([-np.diag(stiffness), np.zeros((n, n)), np.eye(n, m)]))
        # Semi-implicit Euler: the position update uses the new velocity, and the cost uses the new position.
        velocity = np.eye(n, 2 * n + m, n) + dt * acceleration
        position = np.eye(n, 2 * n + m) + dt * velocity
        A, B = np.hsplit(np.vstack([position, velocity]), [2 * n])
        cost, x, u = position.T @ position / 2, slice(2 * n), slice(2 * n, None)
        super().__init__(A, B, cost[x, x], cost[u, u] + 0.05 * np.eye(m), cost[x, u], **kwargs)

    def _sample_initial_state(self) -> np.ndarray:
        direction = self.np_random.standard_normal(len(self.A) // 2)
        return np.concatenate([np.sqrt(2) * direction / np.linalg.norm(direction), np.zeros_like(direction)])
