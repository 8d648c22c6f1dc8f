"""Ablation of the target update rule on FastDQN's tuned hyperparameters, with an equal tuning budget per rule."""

import math
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np

from sb3_accelq.experiments.compare import executor, report
from sb3_accelq.experiments.compare.runs import AlgorithmSpec, RunResult, RunSpec
from sb3_accelq.experiments.tables import format_table

INTERVALS = {"CartPole-v1": (60, 120, 240), "Acrobot-v1": (30, 60, 120), "MountainCar-v0": (120, 240, 480)}
ALGOS = ["FastDQN=fastdqn", "Literal NesPAQL=nespaql safeguard:False", "NesPAQL=nespaql", "HBPAQL=hbpaql", "CQL=cql"]
TUNING_SEEDS, TEST_SEEDS = range(1000, 1004), range(30, 40)


def run_experiment(jobs: int, output_dir: Path, quick: bool) -> tuple[Path, int]:
    """Select each rule's `target_update_interval` on the tuning seeds, then compare the rules on the test seeds.

    :param jobs: number of concurrent runs
    :param output_dir: directory for the runs and the report
    :param quick: whether to run one short configuration, as a smoke test
    :return: the path of the report, and the number of failed runs
    """
    output_dir, thresholds = output_dir.resolve(), {env: gym.spec(env).reward_threshold for env in INTERVALS}
    algorithms = [AlgorithmSpec.from_string(f"{text} conf:fastdqn.yml") for text in ALGOS]
    templates = [RunSpec(algorithm, env, 0) for env in INTERVALS for algorithm in algorithms]
    tuning_seeds, test_seeds = (TUNING_SEEDS[:1], TEST_SEEDS[:1]) if quick else (TUNING_SEEDS, TEST_SEEDS)
    rows, runs, n_failed = [], [], 0
    for template in [replace(templates[0], n_timesteps=600, eval_freq=300)] if quick else templates:
        intervals = INTERVALS[template.env]
        trials = [
            replace(_override_interval(template, interval, f" {interval}"), seed=seed, stop_at=thresholds[template.env])
            for interval in intervals
            for seed in tuning_seeds
        ]
        results = executor.execute_runs(trials, output_dir / "tuning", jobs)
        if n_failed_trials := sum(bool(result.error) for result in results):  # the budgets would be unequal
            n_failed += n_failed_trials
            continue
        means = np.reshape([_get_steps_to_solve(result) for result in results], (-1, len(tuning_seeds))).mean(1)
        summary = "; ".join(f"{interval}: {mean:,.0f}" for interval, mean in zip(intervals, means, strict=True))
        rows.append([template.env, template.algorithm.label, summary, best_interval := intervals[means.argmin()]])
        runs += [replace(_override_interval(template, best_interval), seed=seed) for seed in test_seeds]
    results = executor.execute_runs(runs, output_dir, jobs)
    path = report.write_report(runs, results, thresholds, output_dir)
    table = format_table(["Env", "Algorithm", "Target update interval: mean steps", "Selected"], rows)
    report.append_section(path, "Tuning", table)
    return path, n_failed + sum(bool(result.error) for result in results)


def _override_interval(run: RunSpec, interval: int, label_suffix: str = "") -> RunSpec:
    params = [*run.algorithm.params, f"target_update_interval:{interval}"]
    return replace(run, algorithm=replace(run.algorithm, label=run.algorithm.label + label_suffix, params=params))


def _get_steps_to_solve(result: RunResult) -> float:
    """Get the trial's length, or infinity if it stopped early because it diverged."""
    return math.inf if result.divergence else result.curve[-1].steps
