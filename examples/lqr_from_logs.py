"""Find the optimal gain of an unstable plant from logged transitions, and compare it with the Riccati solution."""

import numpy as np

from sb3_accelq import lqr

# An inverted pendulum, linearized at the upright position. lqr.fit receives only transitions.
A, B = np.array([[1.0, 0.05], [0.5, 1.0]]), np.array([[0.0], [0.05]])
Q, R = np.eye(2), np.array([[0.1]])

rng = np.random.default_rng(0)
states, actions = rng.normal(size=(100, 2)), rng.normal(size=(100, 1))
costs = (states @ Q * states).sum(axis=1) + (actions @ R * actions).sum(axis=1)
next_states = states @ A.T + actions @ B.T

for method in ("policy_iteration", "plain", "nesterov"):
    solution = lqr.fit(states, actions, costs, next_states, method=method)
    print(f"{method:>16}: gain {solution.gain[0]} after {solution.iterations} iterations")
print(f"{'riccati':>16}: gain {lqr.riccati(A, B, Q, R).gain[0]}")

# The same plant, logged around a setpoint and with noise.
noisy = lqr.fit(states + 20, actions, costs, next_states + 20 + rng.normal(0, 0.002, states.shape))
print(f"with noise: gain {noisy.gain[0]} +- {noisy.gain_error:.1%}, which holds the state at {noisy.setpoint}")

chain = lqr.learn("AccelQ/LQR_6_2-v0", seed=0)
print(f"six masses, from the environment: converged={chain.converged} after {chain.iterations} iterations")
