"""Reproduction of Fig. 2 of the momentum paper: tabular Q-learning on FrozenLake."""

from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from sb3_accelq import tabular
from sb3_accelq.experiments.reproduce.plots import save_curves
from sb3_accelq.experiments.reproduce.sections import Claim, Section, estimate_mean, format_mean, track_progress
from sb3_accelq.experiments.tables import format_table

LAKES = {"4x4": "FrozenLake-v1", "8x8": "FrozenLake8x8-v1"}
GAMMA, BATCH_SIZE = 0.95, 2000
ERROR = "RMS of Q - Q*"

_RATES = {"tau": 0.1, "beta1": 0.1, "beta2": 0.1}
_PAPER_METHODS = {"Q-learning": "plain", "HBAQL": "heavy_ball", "NesAQL": "nesterov"}
_SAMPLED_METHODS = _PAPER_METHODS | {"Double Q": "double", "Speedy Q": "speedy"}
_EXACT_SETTINGS: dict[str, dict[str, Any]] = {
    **{label: {"method": method, "safeguard": False, **_RATES} for label, method in _PAPER_METHODS.items()},
    "Value iteration": {"method": "plain", "tau": 1},
    "Nesterov, tau 0.9, betas 0.2": {"method": "nesterov"},
    "Anderson": {"method": "anderson"},
    "Gauss-Seidel with Anderson (default; two passes each)": {},
}


def run_experiment(out: Path, quick: bool) -> Section:
    """Run each method with the exact and the sampled Bellman operator, and write the curves as PNG and CSV.

    :param out: output directory
    :param quick: whether to use few seeds and short runs, as a smoke test
    :return: the report section
    """
    n_seeds, n_updates = (2, 10) if quick else (10, 500)
    cases = list(product(LAKES, [GAMMA] if quick else [GAMMA, 0.99]))
    exact = {(label, *case): _run_exact_method(label, *case) for label in _EXACT_SETTINGS for case in cases}
    counts = {key: [int(np.argmax(errors[:, 0] <= tol)) for tol in (1e-3, 1e-6)] for key, errors in exact.items()}
    jobs = track_progress("frozen_lake", product(LAKES, _SAMPLED_METHODS, range(n_seeds)))
    sampled = {(lake, label, seed): _run_sampled_method(lake, label, seed, n_updates) for lake, label, seed in jobs}
    curves = [
        _create_curve(f"{lake}, exact", label, 0, exact[label, lake, GAMMA][: n_updates + 1])
        for lake, label in product(LAKES, _PAPER_METHODS)
    ]
    curves += [_create_curve(f"{lake}, sampled", label, i, errors) for (lake, label, i), errors in sampled.items()]
    rms = {
        (lake, label): np.array([sampled[lake, label, seed][:, 1] for seed in range(n_seeds)])
        for lake, label in product(LAKES, _SAMPLED_METHODS)
    }

    claims = []
    for label in ("HBAQL", "NesAQL"):
        ratios = [counts[label, *case][1] / counts["Q-learning", *case][1] for case in cases]
        measured = f"at most {max(ratios):.2f} of the iterations"
        claims.append(Claim(f"{label} is faster than Q-learning (exact operator)", measured, max(ratios) < 1))
        for lake in LAKES:
            paired = rms[lake, label].mean(axis=1) / rms[lake, "Q-learning"].mean(axis=1)
            measured = f"{format_mean(paired, '.2f')} of the error over the run"
            claims.append(Claim(f"{label} is faster from samples on {lake}", measured, estimate_mean(paired).high < 1))
    count_rows = [[label, *("{} / {}".format(*counts[label, *case]) for case in cases)] for label in _EXACT_SETTINGS]
    error_rows = [
        [label, *(format_mean(rms[lake, label][:, -1], ".4f") for lake in LAKES)] for label in _SAMPLED_METHODS
    ]
    blocks = [
        "The paper shows curves without numbers and does not state gamma. Its three methods run without the safeguard, "
        f"at its tau and betas of 0.1, from Q = 0. The plots use gamma {GAMMA}.",
        save_curves(out / "frozen_lake", pd.concat(curves), "iteration", ERROR),
        "Iterations of the exact operator until the maximum error is at most 1e-3 / 1e-6:",
        format_table(["Method", *(f"{lake}, gamma {gamma}" for lake, gamma in cases)], count_rows),
        f"RMS error after {n_updates} sampled updates, over {n_seeds} seeds. Each uses {BATCH_SIZE:,} new steps at "
        "epsilon 0.5. With a constant tau the error plateaus, and momentum acts as a larger step size. "
        "Speedy Q uses its own step size of 1 / n.",
        format_table(["Method", *LAKES], error_rows),
    ]
    return Section("FrozenLake (momentum paper, Fig. 2)", claims, blocks)


def _compute_errors(tables: list[np.ndarray], lake: str, gamma: float) -> np.ndarray:
    """Return the (n_tables, 2) maximum and RMS errors."""
    errors = np.abs(np.array(tables) - tabular.solve(LAKES[lake], gamma, tol=1e-11).q)
    return np.column_stack([errors.max(axis=(1, 2)), np.sqrt(np.square(errors).mean(axis=(1, 2)))])


def _run_exact_method(label: str, lake: str, gamma: float) -> np.ndarray:
    tables: list[np.ndarray] = []
    tabular.solve(LAKES[lake], gamma, tol=1e-7, callback=tables.append, **_EXACT_SETTINGS[label])
    return _compute_errors(tables, lake, gamma)


def _run_sampled_method(lake: str, label: str, seed: int, n_updates: int) -> np.ndarray:
    tables: list[np.ndarray] = []
    settings: dict[str, Any] = {"batch_size": BATCH_SIZE, "reuse": False, "safeguard": False, "seed": seed, **_RATES}
    settings |= {"total_timesteps": n_updates * BATCH_SIZE, "callback": tables.append}
    tabular.learn(LAKES[lake], GAMMA, _SAMPLED_METHODS[label], **settings)
    return _compute_errors([np.zeros_like(tables[0]), *tables], lake, GAMMA)


def _create_curve(panel: str, method: str, seed: int, errors: np.ndarray) -> pd.DataFrame:
    columns = {"iteration": np.arange(len(errors)), ERROR: errors[:, 1]}
    return pd.DataFrame({"panel": panel, "method": method, "seed": seed, **columns})[::5]
