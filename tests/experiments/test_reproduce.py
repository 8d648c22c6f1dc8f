"""Smoke tests of the solver experiments, the solver benchmark and the solver examples."""

import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from sb3_accelq.experiments import reproduce
from sb3_accelq.experiments.bench import solvers
from sb3_accelq.experiments.reproduce.evaluation import _format_rates
from sb3_accelq.experiments.reproduce.lqr import _summarize_errors

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.slow
def test_quick_mode_writes_report_plots_and_csv(tmp_path):
    report = reproduce.run_experiments(reproduce.NAMES, tmp_path / "new", quick=True)
    text = report.read_text()
    assert text.count("\n## ") == len(reproduce.NAMES) and "Quick mode" in text and "nan" not in text.split()
    assert "| Value iteration | 74 / 158 | 90 / 181 |" in text
    assert "| HBPAQL on LQR_2_1: 229 iterations | never | **no** |" in text
    for name in reproduce.NAMES:
        assert pd.read_csv(report.with_name(f"{name}.csv"))["method"].nunique() >= 4
    for name in ("frozen_lake", "lqr", "counterexamples"):
        assert f"({name}.png)" in text and report.with_name(f"{name}.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_evaluation_does_not_approve_on_tiny_logs(tmp_path):
    report = reproduce.run_experiments(["evaluation"], tmp_path, quick=True)
    runs = pd.read_csv(report.with_name("runs.csv"))
    assert len(runs) == 24 and set(runs.verdict) == {"cannot tell"}
    assert f"| All | 0 of {(runs.score_gain < 0).sum()} |" in report.read_text()


def test_evaluation_rates_separate_worse_and_clearly_better_policies():
    """Ten logs each have an approved and a rejected worse policy, and an approved clearly better one."""
    runs = pd.DataFrame({"score_gain": [-1, -1, 0.05, 1], "verdict": ["better", "worse", "worse", "better"]})
    runs = runs.assign(task="Tank", log="noisy", policy="fit", is_continuous=True, low=0, high=1)
    frame = pd.concat(
        [runs.assign(seed=seed, true_difference=runs.score_gain) for seed in range(10)], ignore_index=True
    )
    expected = "| All | 10 of 20: 50% [27, 73] | 10 of 10: 100% [69, 100] | 20 of 40: 50% [34, 66] |"
    assert expected in _format_rates(frame)


def test_unknown_experiment_fails_before_running(tmp_path):
    with pytest.raises(ValueError, match="'pong': expected one of frozen_lake"):
        reproduce.run_experiments(["lqr", "pong"], tmp_path, quick=True)
    assert not list(tmp_path.iterdir())


def test_lqr_convergence_ignores_transient_minimum():
    assert _summarize_errors(np.array([1, 0.05, 0.3, 0.08, 0.01])) == (2, 4, 0.01)
    assert np.isnan(_summarize_errors(np.array([1, 0.05, 0.3]))[1])


@pytest.mark.slow
def test_solver_benchmark_uses_equal_tolerance():
    rows = [line.strip("| ").split(" | ") for line in solvers.run_benchmark(quick=True).splitlines()]
    errors = [float(row[-1]) for row in rows if row[0] in ("random", "slippery grid")]
    assert len(errors) >= 2 and max(errors) <= solvers.TOL
    assert any(row[0] == "star" for row in rows)


def test_solver_examples_converge():
    tabular, lqr, linear = (
        runpy.run_path(str(EXAMPLES / f"{name}.py"))
        for name in ("tabular_frozen_lake", "lqr_from_logs", "linear_coupled_q")
    )
    assert tabular["solution"].values[0] == pytest.approx(0.4146, abs=1e-4)
    assert lqr["solution"].converged and lqr["chain"].converged
    assert linear["loaded"].evaluate(10, seed=0).mean() > -130
