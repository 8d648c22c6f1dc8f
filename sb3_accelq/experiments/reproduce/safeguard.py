"""Convergence to a known Q* with and without momentum: an MLP on the slippery FrozenLake 8x8, with random actions."""

import math
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import pandas as pd
import torch as th
from tqdm import tqdm

from sb3_accelq import HBPAQL, FastDQN, NesPAQL, tabular
from sb3_accelq.experiments.baseline_settings import get_baseline_settings
from sb3_accelq.experiments.statistics import bootstrap_statistic, compute_median
from sb3_accelq.experiments.tables import format_table
from sb3_accelq.files import write_text

INTERVAL, GAMMA, MAX_SYNCS = 400, 0.99, 150
ERRORS = (0.5, 0.3)  # |Q - Q*| / |Q*|, over the non-terminal states
SEEDS = range(200, 220)  # the safeguard was designed on seeds below 110
VARIANTS: dict[str, tuple[type[FastDQN], dict[str, Any]]] = {
    "FastDQN": (FastDQN, {}),
    "FastDQN, tau 0.9": (FastDQN, {"tau": 0.9}),
    "HBPAQL": (HBPAQL, {}),
    "NesPAQL": (NesPAQL, {}),
    "NesPAQL, literal": (NesPAQL, {"safeguard": False}),
}


def compute_error_curve(algorithm: type[FastDQN], seed: int, max_syncs: int, **overrides: Any) -> list[float]:
    """Train one model until its relative error is at most the smallest of `ERRORS`.

    :param algorithm: the model's class
    :param seed: random seed
    :param max_syncs: maximum number of target updates
    :param overrides: constructor arguments that replace the experiment's
    :return: |Q - Q*| / |Q*| after each target update
    """
    env: Any = gym.make("FrozenLake8x8-v1")
    non_terminal = np.isin(env.unwrapped.desc.ravel(), [b"S", b"F"])
    env.unwrapped.initial_state_distrib = non_terminal / non_terminal.sum()
    states = np.flatnonzero(non_terminal)
    q_star = tabular.solve(tabular.MDP.from_env(env), gamma=GAMMA).q[states]
    settings: dict[str, Any]
    settings = {"learning_rate": 3e-4, "batch_size": 128, "gradient_steps": 4, "exploration_final_eps": 1.0}
    settings = (
        get_baseline_settings(algorithm.__name__) | settings | {"gamma": GAMMA, "target_update_interval": INTERVAL}
    )
    model = algorithm("MlpPolicy", env, seed=seed, device="cpu", **settings | overrides)
    errors: list[float] = []
    while len(errors) < max_syncs and min(errors, default=math.inf) > min(ERRORS):
        q = model.learn(INTERVAL, reset_num_timesteps=False).q_net(th.as_tensor(states)).detach().numpy()
        errors.append(float(np.linalg.norm(q - q_star) / np.linalg.norm(q_star)))
    return errors


def run_experiment(out: Path, quick: bool) -> Path:
    """Measure the steps that each variant needs to reach `ERRORS`, and write `errors.csv` and `report.md`.

    :param out: output directory
    :param quick: whether to use few seeds and short runs, as a smoke test
    :return: the report's path
    """
    seeds, max_syncs = (SEEDS[:2], 3) if quick else (SEEDS, MAX_SYNCS)
    curves = {
        name: [compute_error_curve(algorithm, seed, max_syncs, **overrides) for seed in seeds]
        for name, (algorithm, overrides) in tqdm(VARIANTS.items())
    }
    points = [
        (name, seed, INTERVAL * sync, error)
        for name, runs in curves.items()
        for seed, curve in zip(seeds, runs, strict=True)
        for sync, error in enumerate(curve, 1)
    ]
    table = pd.DataFrame(points, columns=["variant", "seed", "steps", "error"])
    write_text(out / "errors.csv", table.to_csv(index=False))
    rows = [[name] for name in curves]
    for threshold in ERRORS:
        steps = np.array([[_count_steps_to(threshold, curve) for curve in runs] for runs in curves.values()])
        for row, variant_steps in zip(rows, steps, strict=True):
            speedups = np.divide(steps[0], variant_steps, out=np.ones(len(seeds)), where=steps[0] != variant_steps)
            row += [
                bootstrap_statistic(compute_median, variant_steps).to_string(",.0f"),
                bootstrap_statistic(compute_median, speedups).to_string(".2f"),
            ]
    header = ["Variant", *(title for threshold in ERRORS for title in (f"Steps to {threshold}", "Gain on FastDQN"))]
    caption = f"Medians over {len(seeds)} paired seeds, with 95% bootstrap intervals."
    write_text(out / "report.md", f"# Relative distance from Q*\n\n{caption}\n\n{format_table(header, rows)}")
    return out / "report.md"


def _count_steps_to(threshold: float, curve: list[float]) -> float:
    return next((INTERVAL * sync for sync, error in enumerate(curve, 1) if error <= threshold), math.inf)
