"""Reproduction of Table 1 of the coupled paper: linear learners on the mountain car."""

import math
import warnings
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from sb3_accelq import linear
from sb3_accelq.errors import DivergenceError
from sb3_accelq.experiments.reproduce.sections import Claim, Section, format_mean, track_progress, write_csv
from sb3_accelq.experiments.tables import format_table
from sb3_accelq.linear.base import LinearLearner

Grid = tuple[int, float]  # the paper's l and eta

# Mean returns of Q-learning, Greedy-GQ and Coupled Q-learning
PUBLISHED: dict[Grid, tuple[float, float, float]] = {
    (2, 0.125): (-190.95, -167.93, -172.66),
    (2, 0.25): (-181.67, -187.02, -168.03),
    (2, 0.5): (-175.54, -180.55, -166.48),
    (2, 1): (-167.98, -174.15, -148.99),
    (4, 0.125): (-181.10, -173.75, -175.51),
    (4, 0.25): (-174.48, -168.26, -175.55),
    (4, 0.5): (-158.12, -163.31, -150.59),
    (4, 1): (-159.80, -169.76, -164.58),
    (8, 0.125): (-149.12, -133.38, -163.42),
    (8, 0.25): (-121.43, -143.83, -144.94),
    (8, 0.5): (-181.59, -171.11, -182.81),
    (8, 1): (-187.21, -193.46, -184.57),
}
TIME_LIMIT = 200
_FIRST_TUNING_SEED = 1000

LearnerFactory = Callable[..., LinearLearner]

# Each learner, and the names of its learning rates.
_METHODS: dict[str, tuple[LearnerFactory, tuple[str, ...]]] = {
    "Q-learning": (linear.QLearning, ("learning_rate",)),
    "Greedy-GQ": (linear.GreedyGQ, ("learning_rate", "auxiliary_rate")),
    "Coupled, literal": (partial(linear.CoupledQ, whitening=0), ("learning_rate", "tau")),
    "Coupled, default whitening": (linear.CoupledQ, ("learning_rate", "tau")),
}
_PAPER_METHODS = list(_METHODS)[:3]

# The defaults were chosen on seeds from _FIRST_TUNING_SEED. An eta of None is the default, 1 / 12.
_DECAYING_RATE_CONFIGS: list[tuple[LearnerFactory, tuple[int, float | None], dict[str, float]]] = [
    (linear.CoupledQ, (8, None), {}),
    (linear.QLearning, (8, None), {}),
    (linear.QLearning, (8, None), {"learning_rate": 0.25}),
    (linear.CoupledQ, (8, None), {"whitening": 0}),
    (linear.CoupledQ, (8, 0.125), {}),
]


class _Budget(NamedTuple):
    episodes: int
    test_episodes: int
    seeds: int
    tuning_seeds: int
    rates: tuple[float, ...]


def run_experiment(out: Path, quick: bool) -> Section:
    """Tune and evaluate each learner on each feature grid, and write the returns as CSV.

    :param out: output directory
    :param quick: whether to use few seeds and short runs, as a smoke test
    :return: the report section
    """
    budget = _Budget(3, 2, 2, 1, (0.1,)) if quick else _Budget(1000, 100, 10, 3, (0.1, 0.01, 0.001, 0.0001))
    grids = list(PUBLISHED)[:2] if quick else list(PUBLISHED)
    returns = {}
    rows: list[tuple[object, ...]] = []
    for grid, method in track_progress("mountain_car", product(grids, _METHODS)):
        rates, returns[grid, method] = _tune_and_evaluate(method, grid, budget)
        rows += [(*grid, method, _format_kwargs(rates), *run) for run in enumerate(returns[grid, method])]
    decay_table = []
    for learner, shape, settings in track_progress("mountain_car, decaying rates", _DECAYING_RATE_CONFIGS):
        scores = [_run_trial(partial(learner, **settings), shape, seed, budget) for seed in range(2 * budget.seeds)]
        rows += [(*shape, learner.__name__, _format_kwargs(settings), *run) for run in enumerate(scores)]
        call = f"`{learner.__name__}({_format_kwargs(settings)})`"
        decay_table.append([shape[0], shape[1] or "default", call, format_mean(scores, ".1f")])
    columns = ["l", "eta", "method", "settings", "seed", "return"]
    write_csv(out / "mountain_car.csv", pd.DataFrame(rows, columns=columns))

    table = []
    for grid in grids:
        published = [f"{value:.0f} / " for value in PUBLISHED[grid]] + [""] * (len(_METHODS) - len(_PAPER_METHODS))
        table.append(
            [*grid, *(p + format_mean(returns[grid, m], ".0f") for p, m in zip(published, _METHODS, strict=True))]
        )
    blocks = [
        f"Published / measured mean return of the greedy policy over {budget.test_episodes} episodes, after "
        f"{budget.episodes:,} online episodes at epsilon 0.3 and gamma 0.99. An episode that does not reach the goal "
        f"scores -{TIME_LIMIT}, as does a run that overflows. Each constant learning rate is selected from "
        f"{', '.join(map(str, budget.rates))} on {budget.tuning_seeds} seeds, and evaluated on {budget.seeds} others. "
        "All pairs of rates are searched, because the paper's search grid makes the slow rate the larger one. The "
        "paper mentions no separate tuning seeds. The last column is not in the paper.",
        format_table(["l", "eta", *_METHODS], table),
        f"With this package's decaying learning rates and the same budget, over {2 * budget.seeds} held-out seeds:",
        format_table(["l", "eta", "Learner", "Return"], decay_table),
    ]
    return Section("Mountain car (coupled paper, Table 1)", _check_claims(returns, grids), blocks)


def _check_claims(returns: dict[tuple[Grid, str], list[float]], grids: list[Grid]) -> list[Claim]:
    claims = []
    for column, method in enumerate(_PAPER_METHODS):
        deltas = np.array([np.mean(returns[grid, method]) - PUBLISHED[grid][column] for grid in grids])
        close = np.abs(deltas) <= 10
        measured = f"{close.sum()} of {len(grids)} entries within 10; mean measured - published is {deltas.mean():+.0f}"
        claims.append(Claim(f"The column for {method}", measured, bool(close.all())))
    published_wins = [grid for grid in grids if np.argmax(PUBLISHED[grid]) == 2]
    wins = sum(
        np.mean(returns[grid, _PAPER_METHODS[2]]) > max(np.mean(returns[grid, other]) for other in _PAPER_METHODS[:2])
        for grid in published_wins
    )
    text = f"Coupled Q-learning is the best of the three in {len(published_wins)} rows"
    return [*claims, Claim(text, f"in {wins} of those", wins == len(published_wins))]


def _tune_and_evaluate(method: str, grid: Grid, budget: _Budget) -> tuple[dict[str, float], list[float]]:
    learner, names = _METHODS[method]

    def evaluate_rates(rates: dict[str, float], seeds: range) -> list[float]:
        return [_run_trial(partial(learner, decay_steps=math.inf, **rates), grid, seed, budget) for seed in seeds]

    candidates = [dict(zip(names, rates, strict=True)) for rates in product(budget.rates, repeat=len(names))]
    tuning_seeds = range(_FIRST_TUNING_SEED, _FIRST_TUNING_SEED + budget.tuning_seeds)
    best = max(candidates, key=lambda rates: sum(evaluate_rates(rates, tuning_seeds)))
    return best, evaluate_rates(best, range(budget.seeds))


def _run_trial(learner: LearnerFactory, grid: tuple[int, float | None], seed: int, budget: _Budget) -> float:
    model = learner("MountainCar-v0", linear.GaussianGrid(*grid), seed=seed)
    try:
        with warnings.catch_warnings(action="ignore"):  # some of the candidate learning rates diverge
            model.learn(TIME_LIMIT * budget.episodes, max_episodes=budget.episodes)
    except DivergenceError:
        return -TIME_LIMIT
    return float(model.evaluate(budget.test_episodes, seed=seed).mean())


def _format_kwargs(settings: dict[str, float]) -> str:
    return ", ".join(f"{name}={value}" for name, value in settings.items())
