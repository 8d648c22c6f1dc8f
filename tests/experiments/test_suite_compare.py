"""`sb3-accelq compare --suite`: the report on synthetic results, and a few real runs."""

import math
import re

import numpy as np
import pandas as pd
import pytest
from sb3_contrib import MaskablePPO
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_accelq.cli import main
from sb3_accelq.envs import suite
from sb3_accelq.experiments.compare import executor, suite_report, worker
from sb3_accelq.experiments.compare.runs import AlgorithmSpec, Evaluation, RunResult, RunSpec
from sb3_accelq.experiments.statistics import bootstrap_task_means
from sb3_accelq.zoo import registry

TWO_TASKS = ["--suite", "Inventory", "Maintenance"]


def run_compare(output_dir, *arguments):
    main(["compare", *arguments, "--jobs", "1", "--out", str(output_dir)])
    return (output_dir / "report.md").read_text()


@pytest.fixture
def runs(monkeypatch):
    """Linear scores: PPO's end at 0.5, the others gain 0.1 per 1,000 steps up to 0.8. Each seed adds an offset."""

    def fake_run(run, output_dir):
        runs.append(run)
        task, units = suite.VARIANTS[run.env]
        steps, is_ppo = np.array(run.eval_steps), run.algorithm.algo == "ppo"
        scores = (steps / 1e5 if is_ppo else np.minimum(steps / 1e4, 0.8)) + 0.1 * math.cos(math.pi * run.seed)
        if units == "large-rewards":
            scores -= 0.25
        returns = task.random_return + scores * (task.reference_return - task.random_return)
        returns *= suite.UNITS[units].reward_factor
        cpu, fraction = (steps / 1000, None) if is_ppo else (steps / 5000, 0.93)
        points = zip(steps.tolist(), returns, cpu, strict=True)
        return RunResult([Evaluation(step, 99.0, value, None, seconds, fraction) for step, value, seconds in points])

    runs = []
    monkeypatch.setattr(executor, "run_in_subprocess", fake_run)
    return runs


def test_bootstrap_variance_includes_tasks_and_seeds():
    tasks = np.random.default_rng(0).normal(size=(6, 5)) + np.arange(6)[:, None] / 4
    means = bootstrap_task_means(list(tasks))
    assert means[0] == pytest.approx(tasks.mean())
    assert means[1:].var() == pytest.approx((tasks.mean(1).var() + tasks.var(1).mean() / 5) / 6, rel=0.08)


def test_suite_report_matches_known_values(runs, tmp_path):
    text = run_compare(
        tmp_path, *TWO_TASKS, "--algos", "nespaql", "ppo", "--seeds", "2", "--units", "plain", "large-rewards"
    )
    assert runs[0].eval_steps == [1563, 3125, 4688, 6250, 12_500, 25_000, 50_000]
    assert "| nespaql | 2 | 4 | 0 | 0.80 [0.70, 0.90] | 0% [0%, 0%] |" in text and " (0.80) | 10.0 | 93% |" in text
    assert "| ppo | 2 | 4 | 0 | 0.50 [0.40, 0.60] | 50% [0%, 100%] |" in text
    assert "| ppo | 0.02 | 0.03 | 0.05 | 0.06 | 0.13 | 0.25 | 0.50 |" in text.replace("| 0.12 |", "| 0.13 |")
    # Pairing cancels the seed offsets, so these intervals have zero width.
    row = "| +0.30 [+0.30, +0.30] | 6,250 [6,250, 6,250] | 1.2 [1.2, 1.2] | 8.0 [8.0, 8.0] | 40.0 [40.0, 40.0] |"
    assert row in text
    assert "| Inventory | 0.80 [0.70, 0.90] | 0.50 [0.40, 0.60] | +0.30 [+0.30, +0.30] |" in text
    assert "| nespaql | large-rewards | -0.25 [-0.25, -0.25] | 2 |" in text
    assert all((tmp_path / name).exists() for name in re.findall(r"\]\((.+?)\)", text))


def test_report_gives_worst_task_and_affected_tasks(tmp_path, monkeypatch):
    returns = {"CliffWalking": -52.0, "Autoscaler": -1475.0, "Autoscaler-outliers": -2950.0}

    def fake_run(run, output_dir):
        return RunResult([Evaluation(10, 1.0, returns[run.env.split("/")[1].removesuffix("-v0")], 1.0, 1.0)])

    monkeypatch.setattr(executor, "run_in_subprocess", fake_run)
    options = ["--algos", "cql", "--seeds", "1", "--units", "plain", "outliers"]
    text = run_compare(tmp_path, "--suite", "CliffWalking", "Autoscaler", *options)
    assert "| 0.62 [0.25, 1.00] | 50% [0%, 100%] | CliffWalking (0.25) |" in text
    assert "| cql | outliers | -0.50 [-0.50, -0.50] | 1 |" in text


def test_saved_baseline_is_reused(runs, tmp_path):
    run_compare(tmp_path, *TWO_TASKS, "--algos", "ppo", "--seeds", "1")
    text = run_compare(tmp_path, *TWO_TASKS, "--algos", "cql", "--baseline", "ppo", "--eval-steps", "2000", "1000")
    assert [run.algorithm.algo for run in runs] == 2 * ["ppo"] + 2 * 5 * ["cql"]
    assert "ppo has a final score of 0.60, after 50,000 steps" in text and "| never [never, never] |" in text


def test_diverged_run_keeps_last_score_or_zero(tmp_path, monkeypatch):
    best = suite.TASKS["Inventory"].reference_return
    curves = [[], [Evaluation(10, 1.0, best, 1.0, 1.0)], [Evaluation(n, 1.0, best, 1.0, 1.0) for n in (10, 20)]]
    monkeypatch.setattr(executor, "run_in_subprocess", lambda run, _: RunResult(curves[run.seed], "!" * (run.seed < 2)))
    text = run_compare(tmp_path, "--suite", "Inventory", "--algos", "cql", "--seeds", "3")
    assert "| cql | 1 | 3 | 2 | 0.67 [" in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--suite", "tunning"], "Did you mean 'tuning'"),
        ([*TWO_TASKS, "--baseline", "ppo"], "--baseline 'ppo' is not one of --algos"),
        ([*TWO_TASKS, "--eval-steps", "60000"], "at most -n=50,000, got 60,000"),
    ],
)
def test_invalid_suite_arguments_fail_before_training(arguments, message, runs, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        run_compare(tmp_path, *arguments, "--algos", "cql")
    assert message in capsys.readouterr().err and not runs


def test_ppo_uses_masks_flat_grids_and_fixed_eval_seeds(tmp_path):
    pytest.importorskip("minigrid")
    options = ["--seeds", "1", "--eval-steps", "3", "7", "--eval-episodes", "2"]
    run_compare(tmp_path, "--suite", "Queues", "DoorKey", "Maintenance", "--algos", "ppo", *options)
    queues, grid, maintenance = (
        tmp_path / f"ppo/ppo/AccelQSuite-{name}-v0_1/best_model.zip" for name in ("Queues", "DoorKey", "Maintenance")
    )
    assert type(MaskablePPO.load(queues).policy).__name__.startswith("Maskable")
    assert PPO.load(grid).observation_space.shape == (7 * 7 * 3,)
    assert len(list(tmp_path.rglob("vecnormalize.pkl"))) == 3
    env = make_vec_env("AccelQSuite/Maintenance-v0", 2, seed=1_000_000)
    table = pd.read_csv(tmp_path / "evaluations.csv").query("env == 'AccelQSuite/Maintenance-v0'")
    assert table.steps.tolist() == [3, 7]
    assert table.mean_return.tolist() == 2 * [evaluate_policy(PPO.load(maintenance), env, 2)[0]]


@pytest.mark.parametrize("algo", ["nespaql", "dqn"])
def test_training_units_keep_total_steps(algo, tmp_path, monkeypatch):
    def run_in_units(units):
        run = RunSpec(spec, suite.TASKS["Battery"].get_env_id(units), 0, 400, eval_episodes=1, eval_steps=[128, 256])
        assert [point.steps for point in worker.execute_run(run, tmp_path).curve] == [128, 256]

    def learn(model, total_timesteps, callback, **kwargs):
        eval_env = callback[-1].eval_env
        calls.append(
            (total_timesteps, model.n_envs, *(env.get_attr("spec")[0].kwargs["units"] for env in (model.env, eval_env)))
        )
        return learn_once(model, total_timesteps, callback, **kwargs)

    spec, algorithm_class = (
        AlgorithmSpec.from_string(f"{algo} learning_starts:1000 buffer_size:1000 train_freq:4"),
        registry.get_algorithms()[algo],
    )
    calls, learn_once = [], algorithm_class.learn
    monkeypatch.setattr(algorithm_class, "learn", learn)
    for units in ("outliers", "64-envs", "100-learn-calls"):
        run_in_units(units)
    assert calls[:2] == [(400, 1, "outliers", "plain"), (400, 64, "64-envs", "64-envs")]
    assert calls[2:] == 64 * [(4, 1, "100-learn-calls", "100-learn-calls")]


def test_cpu_seconds_exclude_evaluation_and_sleep(tmp_path):
    (tmp_path / "conf.py").write_text(
        "import time\n"
        "from stable_baselines3.common.callbacks import ConvertCallback\n"
        "sleep_callback = ConvertCallback(lambda *_: time.sleep(0.02) or True)\n"
        "hyperparams = {'default': dict(policy='MlpPolicy', n_timesteps=1, callback=[sleep_callback])}"
    )
    options = ["--seeds", "1", "--eval-steps", "5", "10", "--eval-episodes", "8"]
    run_compare(tmp_path, "--suite", "Maintenance", "--algos", f"dqn conf:{tmp_path}/conf.py", *options)
    last = pd.read_csv(tmp_path / "evaluations.csv").iloc[-1]
    assert last.cpu_seconds < 0.03 and last.seconds >= 0.2


def test_momentum_acceptance_rate_is_recorded(tmp_path):
    algorithm = "nespaql safeguard:False learning_starts:10 target_update_interval:8"
    options = ["--seeds", "1", "--eval-steps", "100", "--eval-episodes", "1"]
    assert "| 100% |" in run_compare(tmp_path, "--suite", "Inventory", "--algos", algorithm, *options)


def test_curve_table_merges_nearly_equal_steps_of_different_algorithms(tmp_path):
    task = suite.TASKS["Inventory"]
    steps_by_label = {"one env": [3125, 6250, 6260], "eight envs": [3128, 6256]}
    results = {
        label: [RunResult([Evaluation(step, 1.0, task.reference_return, None, 1.0, None) for step in steps])]
        for label, steps in steps_by_label.items()
    }
    blocks = suite_report.create_blocks({task.get_env_id(): results}, ["plain"], None, tmp_path)
    (table,) = (block for block in blocks if "Score after steps" in block)
    header, _, *rows = (re.findall(r"\d[\d,.]*", line) for line in table.splitlines())
    assert header == ["3,125", "6,250", "6,260"] and rows == [["1.00"] * 3, ["1.00"] * 2]
