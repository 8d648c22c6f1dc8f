"""Solve FrozenLake from its model, solve a custom MDP, and learn FrozenLake from sampled episodes."""

import numpy as np

from sb3_accelq import tabular

lake = tabular.MDP.from_env("FrozenLake8x8-v1")
for method in ("plain", "heavy_ball", "nesterov", "anderson", "gauss_seidel"):
    solution = tabular.solve(lake, gamma=0.99, method=method, tol=1e-6)
    print(f"{method:>12}: V(start) = {solution.values[0]:.6f} after {solution.operator_calls} operator calls")

# A machine is new, worn or broken. Action 0 runs it and action 1 replaces it.
transitions = np.zeros((3, 2, 3))
transitions[:, 0] = [[0.8, 0.2, 0.0], [0.0, 0.7, 0.3], [0.0, 0.0, 1.0]]
transitions[:, 1, 0] = 1
rewards = [[10, -15], [6, -15], [0, -15]]
print("replace when new, worn, broken:", tabular.solve(tabular.MDP(transitions, rewards), gamma=0.95).policy)
legal = [[True, False], [True, False], [True, True]]
print("replace only when broken:", tabular.solve(tabular.MDP(transitions, rewards, legal=legal), gamma=0.95).policy)

learned, exact = tabular.learn("FrozenLake-v1", seed=0), tabular.solve("FrozenLake-v1")
print(f"4x4 V(start): {learned.values[0]:.3f} from episodes, {exact.values[0]:.3f} from the model")
