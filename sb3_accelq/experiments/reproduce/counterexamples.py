"""Reproduction of Fig. 2 of the coupled paper: the two counterexamples to linear Q-learning."""

import math
import warnings
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path

import pandas as pd

from sb3_accelq import linear
from sb3_accelq.envs import get_discrete_range
from sb3_accelq.experiments.reproduce.plots import save_curves
from sb3_accelq.experiments.reproduce.sections import Claim, Section, format_mean, track_progress
from sb3_accelq.experiments.tables import format_table
from sb3_accelq.linear.base import LinearLearner

PROBLEMS = {"theta -> 2 theta": "AccelQ/ThetaTwoTheta-v0", "star": "AccelQ/Star-v0"}
PAPER_STEPS = 1000
NORM = "sqrt(sum of Q^2)"

_LEARNERS: dict[str, Callable[..., LinearLearner]] = {
    "Q-learning": partial(linear.QLearning, learning_rate=0.1),
    "Greedy-GQ": partial(linear.GreedyGQ, learning_rate=0.05, auxiliary_rate=0.25),
    "Coupled, literal": partial(linear.CoupledQ, learning_rate=0.25, tau=0.05, whitening=0),
    "Coupled, default whitening": partial(linear.CoupledQ, learning_rate=0.25, tau=0.05),
}


def run_experiment(out: Path, quick: bool) -> Section:
    """Train each learner on both counterexamples, and write the curves as PNG and CSV.

    :param out: output directory
    :param quick: whether to use few seeds and short runs, as a smoke test
    :return: the report section
    """
    n_seeds, n_steps = (2, 2000) if quick else (30, 20_000)
    jobs = track_progress("counterexamples", product(PROBLEMS, _LEARNERS, range(n_seeds)))
    curves = pd.concat([_compute_curve(problem, method, seed, n_steps) for problem, method, seed in jobs])
    norms = curves.set_index(["panel", "method", "step"])[NORM].sort_index()

    def check_claim(problem: str, method: str, printed: str, predicate: Callable[[pd.Series], pd.Series]) -> Claim:
        passed = predicate(norms[problem, method, n_steps] / norms[problem, method, 0].mean())
        return Claim(f"{problem}: {method} {printed}", f"{passed.sum()} of {n_seeds} runs", bool(passed.all()))

    claims = []
    for problem in PROBLEMS:
        claims.append(check_claim(problem, "Q-learning", "diverges", lambda ratio: ratio > 1e3))
        claims.append(check_claim(problem, "Coupled, literal", "converges to zero", lambda ratio: ratio < 1e-3))
    claims.append(check_claim("theta -> 2 theta", "Greedy-GQ", "converges to zero", lambda ratio: ratio < 1e-3))
    claims.append(
        check_claim("star", "Greedy-GQ", "converges to a non-zero value", lambda ratio: ratio.between(1e-3, 1))
    )
    rows = [
        [problem, method, *(format_mean(norms[problem, method, step], ".2g") for step in (PAPER_STEPS, n_steps))]
        for problem, method in product(PROBLEMS, _LEARNERS)
    ]
    blocks = [
        f"The paper shows curves without numbers. These are {n_seeds} runs at its constant learning rates and gamma "
        f"0.99; Q* = 0. The plot covers its {PAPER_STEPS:,} steps. A verdict tests whether {NORM} has changed by a "
        f"factor of 1,000 after {n_steps:,} steps. Default whitening is not in the paper: it starts at 1 (unbiased), "
        "and decreases if the Q-values diverge.",
        save_curves(out / "counterexamples", curves[curves["step"] <= PAPER_STEPS], "step", NORM),
        format_table(["Problem", "Method", f"After {PAPER_STEPS:,} steps", f"After {n_steps:,}"], rows),
    ]
    return Section("The two counterexamples (coupled paper, Fig. 2)", claims, blocks)


def _compute_curve(problem: str, method: str, seed: int, n_steps: int) -> pd.DataFrame:
    model = _LEARNERS[method](PROBLEMS[problem], decay_steps=math.inf, seed=seed)
    states, points = get_discrete_range("observation", model.observation_space), []

    def record_norm(model: LinearLearner) -> None:
        points.append((problem, method, seed, model.num_timesteps, math.hypot(*model.q_values(states).ravel())))

    record_norm(model)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # Q-learning is expected to diverge
        model.learn(PAPER_STEPS, callback=record_norm, callback_interval=20)
        record_norm(model.learn(n_steps - PAPER_STEPS))
    return pd.DataFrame(points, columns=["panel", "method", "seed", "step", NORM])
