"""An SB3 DQN program with one line changed: the import."""

import tempfile
from pathlib import Path

from stable_baselines3.common.evaluation import evaluate_policy

from sb3_accelq import HBPAQL as DQN  # was: from stable_baselines3 import DQN

model = DQN("MlpPolicy", "CartPole-v1", seed=0).learn(12_000)

with tempfile.TemporaryDirectory() as directory:
    model.save(Path(directory, "cartpole"))
    loaded_model = DQN.load(Path(directory, "cartpole"))

mean_return, std_return = evaluate_policy(loaded_model, model.get_env())
print(f"Return: {mean_return:.0f} +- {std_return:.0f}")
