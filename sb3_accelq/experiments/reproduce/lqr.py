"""Reproduction of Figs. 3 and 4 and Table I of the momentum paper: linear-quadratic control."""

import math
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import linalg

from sb3_accelq import lqr
from sb3_accelq.envs.linear_quadratic import SpringChainEnv
from sb3_accelq.errors import DivergenceError
from sb3_accelq.experiments.reproduce.plots import save_curves
from sb3_accelq.experiments.reproduce.sections import Claim, Section, track_progress, write_csv
from sb3_accelq.experiments.tables import format_table

TASKS = {"LQR_2_1": (2, 1), "LQR_6_2": (6, 2)}
PUBLISHED = {"Riccati": (769, 2768), "Q-learning": (515, 1094), "HBPAQL": (229, 235), "NesPAQL": (205, 241)}
ERROR = "|K - K*|"

_FIT_SETTINGS: dict[str, dict[str, Any]] = {
    "Q-learning": {"method": "plain"},
    "HBPAQL": {"method": "heavy_ball", "safeguard": False},
    "NesPAQL": {"method": "nesterov", "safeguard": False},
    "HBPAQL, guarded": {"method": "heavy_ball"},
    "NesPAQL, guarded": {"method": "nesterov"},
    "Policy iteration": {"method": "policy_iteration"},
}
_METHODS = ("Riccati", *_FIT_SETTINGS)
_MIN_ERROR = 1e-5  # lower limit of the plotted error


def run_experiment(out: Path, quick: bool) -> Section:
    """Solve the two spring chains with each method, and write the curves and the iteration counts.

    :param out: output directory
    :param quick: whether to use few seeds and short runs, as a smoke test
    :return: the report section
    """
    n_seeds, limit = (1, 200) if quick else (10, 15_000)
    rows, curves = [], []
    for task, seed in track_progress("lqr", product(TASKS, range(n_seeds))):
        for method, converged, errors in _solve_chain(task, seed, limit):
            rows.append((task, method, seed, converged, *_summarize_errors(errors)))
            if len(errors):
                curves.append(_create_curve(task, method, seed, errors, min(limit, 5000)))
    table = pd.DataFrame(rows, columns=["task", "method", "seed", "converged", "first", "settled", "final_error"])
    write_csv(out / "lqr_iterations.csv", table)
    runs = dict(iter(table.groupby(["task", "method"])))

    claims = []
    for (method, counts), (column, task) in product(PUBLISHED.items(), enumerate(TASKS)):
        settled, published = runs[task, method]["settled"], counts[column]
        holds = 0.9 * settled.min() <= published <= 1.1 * settled.max()
        claims.append(Claim(f"{method} on {task}: {published} iterations", _format_range(settled), holds))
    summary = []
    for task, method in product(TASKS, _METHODS):
        group = runs[task, method]
        ratio = (group["settled"] / runs[task, "Q-learning"]["settled"].to_numpy()).max()
        cells = [
            f"{group['converged'].sum()} of {n_seeds}",
            _format_range(group["first"]),
            _format_range(group["settled"]),
        ]
        summary.append(
            [task, method, *cells, _format_number(ratio, ".3f"), _format_number(group["final_error"].max(), ".0e")]
        )
    header = "Task", "Method", "Converged", "First within 0.1", "Stays within 0.1", "Worst ratio", "Worst final error"
    blocks = [
        f"Measured is the range, over {n_seeds} task seeds from 0, of the iteration from which |K - K*| stays at most "
        "0.1, at gamma 1, tau 0.9 and betas of 0.2. K* is SciPy's solution. The paper does not give its spring "
        "stiffnesses, so a count reproduces if it is within 10% of that range. The plants are undamped, and constant "
        f"momentum amplifies their oscillation. The plot shows errors below {_MIN_ERROR:g} as {_MIN_ERROR:g}.",
        save_curves(out / "lqr", pd.concat(curves), "iteration", ERROR, log_x=True),
        f"Runs stop at convergence or after {limit:,} iterations. Ratios are to Q-learning on the same plant.",
        format_table(header, summary),
    ]
    return Section("Linear-quadratic control (momentum paper, Figs. 3 and 4, Table I)", claims, blocks)


def _solve_chain(task: str, seed: int, limit: int) -> Iterator[tuple[str, bool, np.ndarray]]:
    """Yield each method's name, convergence status and error per iteration, which is empty after an overflow."""
    env = SpringChainEnv(*TASKS[task], task_seed=seed)
    value = linalg.solve_discrete_are(env.A, env.B, env.Q, env.R, s=env.N)
    optimal_gain = np.linalg.solve(env.R + env.B.T @ value @ env.B, env.N.T + env.B.T @ value @ env.A)
    data = lqr.collect(env, seed=seed)
    for method in _METHODS:
        try:
            if method == "Riccati":
                solution = lqr.riccati(env.A, env.B, env.Q, env.R, env.N, max_iterations=limit)
            else:
                solution = lqr.fit(*data, max_iterations=limit, **_FIT_SETTINGS[method])
        except DivergenceError:
            yield method, False, np.zeros(0)
        else:
            yield method, solution.converged, np.linalg.norm(solution.gains - optimal_gain, 2, axis=(1, 2))


def _summarize_errors(errors: np.ndarray) -> tuple[float, float, float]:
    """Return the first iteration with an error of at most 0.1, the settling iteration and the final error, or NaN."""
    is_near = errors <= 0.1
    stays_near = np.logical_and.accumulate(is_near[::-1])[::-1]
    first, settled = (float(mask.argmax() + 1) if mask.any() else math.nan for mask in (is_near, stays_near))
    return first, settled, errors[-1] if len(errors) else math.nan


def _format_range(counts: pd.Series) -> str:
    if counts.isna().all():
        return "never"
    text = " to ".join(dict.fromkeys(f"{count:.0f}" for count in (counts.min(), counts.max())))
    return text + (f"; never on {counts.isna().sum()}" if counts.isna().any() else "")


def _format_number(value: float, format_spec: str) -> str:
    return "-" if math.isnan(value) else format(value, format_spec)


def _create_curve(task: str, method: str, seed: int, errors: np.ndarray, limit: int) -> pd.DataFrame:
    iterations = np.unique(np.geomspace(1, limit, 150).round().astype(int))
    iterations = iterations[iterations <= len(errors)]
    clipped = np.maximum(errors[iterations - 1], _MIN_ERROR)
    return pd.DataFrame({"panel": task, "method": method, "seed": seed, "iteration": iterations, ERROR: clipped})
