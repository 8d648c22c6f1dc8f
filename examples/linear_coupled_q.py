"""Compare the linear learners on Baird's star, then train, save and load Coupled Q-learning on the mountain car."""

import tempfile
import warnings
from pathlib import Path

import numpy as np

from sb3_accelq import linear

with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # Q-learning warns that it is diverging
    for learner in (linear.QLearning, linear.GreedyGQ, linear.CoupledQ):
        q = learner("AccelQ/Star-v0", seed=0).learn(50_000).q_values(np.arange(7))
        print(f"{learner.__name__:>9} on Baird's star, where Q* = 0: max|Q| = {np.abs(q).max():.2g}")

model = linear.CoupledQ("MountainCar-v0", seed=0).learn(200_000)
with tempfile.TemporaryDirectory() as directory:
    model.save(Path(directory) / "car")
    loaded = linear.CoupledQ.load(Path(directory) / "car", env="MountainCar-v0")
print(f"mountain car: mean return {loaded.evaluate(n_episodes=100, seed=0).mean():.1f}")
