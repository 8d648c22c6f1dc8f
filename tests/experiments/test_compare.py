"""`sb3-accelq compare`: statistics against known values, and real runs locally and on a Dask cluster."""

import json
import math
import multiprocessing
import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from distributed import LocalCluster
from scipy.stats import bootstrap

from sb3_accelq.cli import main
from sb3_accelq.experiments.compare import executor, report, study
from sb3_accelq.experiments.compare.runs import AlgorithmSpec, Evaluation, RunResult, RunSpec
from sb3_accelq.experiments.statistics import bootstrap_statistic, compute_iqm, compute_median
from sb3_accelq.experiments.tables import format_number
from sb3_accelq.zoo import registry
from sb3_accelq.zoo.configs import get_default_hyperparams

SHORT_RUN = ["--envs", "CartPole-v1=5", "--seeds", "1", "-n", "512", "--eval-freq", "256", "--eval-episodes", "2"]


def test_bootstrap_statistic_matches_scipy():
    assert bootstrap_statistic(compute_iqm, [-100, 1, 2, 3, 4, 7, 9, 1000]).value == 4
    assert bootstrap_statistic(compute_median, [1, 2, 3, math.inf, math.inf]) == (3, 1, math.inf)
    values = np.random.default_rng(0).normal(size=40)
    expected = bootstrap([values], lambda v, axis: compute_iqm(v), method="percentile", rng=1)
    assert bootstrap_statistic(compute_iqm, values)[1:] == pytest.approx(expected.confidence_interval, abs=0.04)


def test_format_number_is_positional():
    expected = {59321.7: "59,320", -1.23456e-4: "-0.0001235", 0: "0", 4.5: "4.5", -1e7: "-10,000,000"}
    assert {number: format_number(number) for number in expected} == expected


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="no CPU affinity here")
@pytest.mark.parametrize(("allowed", "jobs"), [(3, 3), (64, 32)])
def test_jobs_default_to_available_cores(allowed, jobs, monkeypatch):
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 32)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(allowed)))
    monkeypatch.setattr(study, "compare_algorithms", lambda **options: pytest.fail(f"{options['jobs']} jobs"))
    with pytest.raises(pytest.fail.Exception, match=f"^{jobs} jobs"):
        main(["compare", "--algos", "dqn", *SHORT_RUN])


def test_algorithm_spec_parsing():
    policy_kwargs = "policy_kwargs:dict(net_arch=[8, 8], dueling=True)"
    parsed = AlgorithmSpec.from_string(f" my run = NesPAQL  beta2:0.1 {policy_kwargs} conf:a.yml")
    assert parsed == AlgorithmSpec("my run", "nespaql", ["beta2:0.1", policy_kwargs], "a.yml")
    assert AlgorithmSpec.from_string("cql policy_kwargs:dict(dueling=True)").label == "cql"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--algos", "nespql"], "Did you mean 'nespaql'"),
        (["--algos", "cql", "cql tau:0.1"], "Duplicate label 'cql'"),
        (["--algos", "../x=cql"], "Invalid label"),
        (["--algos", "x=cql tau 0.1"], "expected key:value"),
        (["--algos", "cql", "--envs", "Cartpole-v1"], "Did you mean 'CartPole-v1'"),
        (["--algos", "cql", "--envs", "Pendulum-v1", "--stop-when-solved"], "no reward threshold"),
        (["--algos", "cql", "--units", "small-rewards"], "--units requires --suite"),
        (["--algos", "cql", "--baseline", "cql"], "--baseline requires --suite"),
    ],
)
def test_invalid_arguments_fail_before_training(arguments, message, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["compare", *SHORT_RUN, *arguments, "--out", str(tmp_path)])
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_report_matches_known_values(tmp_path):
    runs = [RunSpec(AlgorithmSpec("a", "dqn", []), "E", seed) for seed in range(4)]
    returns = [[0, 10, 10], [10, 4, 6], [0, 0, 2], [0]]
    results = [RunResult([Evaluation(100 * i, 2.0 * i, r, None) for i, r in enumerate(rs, 1)]) for rs in returns]
    results[3].divergence = "too large"
    row = report.write_report(runs[:3], results[:3], {"E": 10}, tmp_path).read_text().splitlines()[-1]
    assert row.startswith("| a | 3 (too few for a claim) | 0 | 6 [2, 10] | 4.667 [0.6667, 6.667] |")
    assert row.endswith("| 2 | 200 [100, never] | 4.0 [2.0, never] |")
    assert "| 1 | 4 [0, 10] |" in report.write_report(runs, results, {"E": 10}, tmp_path).read_text()


def test_resume_retries_only_failed_run(tmp_path, monkeypatch, capsys):
    command = ["compare", "--algos", "dqn", "typo=nespaql beta:0.1", *SHORT_RUN, "--jobs", "2", "--out", str(tmp_path)]
    with pytest.raises(SystemExit, match="1 of the runs failed"):
        main(command)
    assert "NesPAQL has no argument 'beta'" in (tmp_path / "report.md").read_text()
    table, run_dir = pd.read_csv(tmp_path / "evaluations.csv"), tmp_path / "dqn" / "dqn" / "CartPole-v1_1"
    assert table.steps.tolist() == [256, 512] and (run_dir / "CartPole-v1.zip").exists()
    assert table.mean_return.tolist() == np.load(run_dir / "evaluations.npz")["results"].mean(1).tolist()

    retried = []
    monkeypatch.setattr(
        executor, "run_in_subprocess", lambda run, out: retried.append(run) or RunResult(divergence="!")
    )
    main(command)
    assert [run.algorithm.label for run in retried] == ["typo"]
    with pytest.raises(SystemExit):
        main([*command, "--eval-episodes", "3"])
    assert "has eval_episodes=2, expected 3" in capsys.readouterr().err


def test_divergence_detected_for_sb3_dqn(tmp_path):
    linear = "dqn learning_starts:10 train_freq:64 gradient_steps:8 policy_kwargs:'dict(activation_fn=nn.Identity)'"
    algos = [f"unstable={linear} learning_rate:1e4", f"stable={linear}"]
    main(["compare", "--algos", *algos, *SHORT_RUN, "--jobs", "1", "--out", str(tmp_path)])
    text, table = (tmp_path / "report.md").read_text(), pd.read_csv(tmp_path / "evaluations.csv")
    assert "| unstable | 1 (too few for a claim) | 1 |" in text and "| stable | 1 (too few for a claim) | 0 |" in text
    assert table.steps.tolist() == [256, 256, 512] and (table.peak_abs_q > 1e4).tolist() == [True, False, False]


def test_killed_run_is_isolated(tmp_path):
    (tmp_path / "conf.py").write_text("import os\nos.kill(os.getpid(), 9)")
    killed_run, valid_run = (
        RunSpec(AlgorithmSpec.from_string(text), "CartPole-v1", 0, eval_steps=[8])
        for text in (f"a=dqn conf:{tmp_path}/conf.py", "dqn")
    )
    first, second = executor.execute_runs([killed_run, valid_run], tmp_path, jobs=1)
    assert "killed by signal 9" in first.error and [point.steps for point in second.curve] == [8]


def test_gym_packages_register_algorithm(tmp_path, monkeypatch):
    (tmp_path / "adds_alias.py").write_text("from rl_zoo3 import ALGOS\nALGOS['alias'] = ALGOS['a2c']")
    (tmp_path / "alias.yml").write_text("default: {policy: MlpPolicy, n_timesteps: 20}")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(registry.get_algorithms(), "alias", None)  # removes the entry at teardown
    options = ["--envs", "CartPole-v1", "--seeds", "1", "--eval-freq", "20", "--gym-packages", "adds_alias"]
    main(["compare", "--algos", "alias conf:alias.yml", *options, "--out", "out"])
    assert pd.read_csv("out/evaluations.csv")[["algo", "steps"]].values.tolist() == [["alias", 20]]


def test_config_imports_from_working_directory(tmp_path, monkeypatch):
    (tmp_path / "local_wrappers.py").write_text("from gymnasium.wrappers import FlattenObservation")
    monkeypatch.chdir(tmp_path)
    algorithm = AlgorithmSpec("a", "dqn", ["env_wrapper:'local_wrappers.FlattenObservation'"])
    assert executor.run_in_subprocess(RunSpec(algorithm, "CartPole-v1", 0, eval_steps=[8]), tmp_path).error is None


def test_daemonic_process_starts_runs(tmp_path, monkeypatch):
    """Dask's worker processes are daemonic."""
    monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)
    run = RunSpec(AlgorithmSpec("a", "dqn", []), "CartPole-v1", 0, eval_steps=[8])
    assert executor.run_in_subprocess(run, tmp_path).error is None


@pytest.mark.parametrize("processes", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_dask_cluster_executes_runs(processes, tmp_path):
    network = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None}
    with LocalCluster(n_workers=1, threads_per_worker=1, processes=processes, **network) as cluster:
        options = ["--stop-when-solved", "--scheduler", cluster.scheduler_address, "--out", str(tmp_path)]
        main(["compare", "--algos", "hbpaql learning_starts:100", *SHORT_RUN, *options])
        assert any("run_in_subprocess" in name for name in cluster.scheduler.task_prefixes)
    table = pd.read_csv(tmp_path / "evaluations.csv")
    assert table.steps.tolist() == [256] and 0.01 < table.peak_abs_q[0] < 100  # the reward is 1 per step


def copy_result_fixture(version, run, output_dir):
    (directory := run.get_directory(output_dir)).mkdir(parents=True)
    return shutil.copy(Path(__file__).parents[1] / f"fixtures/result_format_{version}.json", directory / "result.json")


def test_result_format_2_round_trip(tmp_path):
    algorithm = AlgorithmSpec("a", "nespaql", ["learning_starts:10", "target_update_interval:8"])
    run = RunSpec(algorithm, "AccelQSuite/Queues-v0", 1, 50_000, eval_episodes=2, eval_steps=[50, 100])
    expected = json.loads((path := copy_result_fixture(2, run, tmp_path)).read_text())
    run.save_result(tmp_path, run.load_result(tmp_path))
    saved = json.loads(path.read_text())
    assert saved.pop("recipe") and expected.pop("recipe") and saved == expected  # the defaults may have changed


def test_load_result_reads_format_1_and_rejects_newer_format(tmp_path):
    run = RunSpec(AlgorithmSpec("a", "dqn", ["gamma:0.9"]), "CartPole-v1", 3)
    path = copy_result_fixture(1, run, tmp_path)
    assert run.load_result(tmp_path) == RunResult([Evaluation(2500, 1.5, 20.0, None)])
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 3}))
    with pytest.raises(ValueError, match=r"result\.json: format 3 is newer"):
        run.load_result(tmp_path)


@pytest.mark.parametrize("saved_defaults", [{}, {"recipe": {"gamma": 0.5}}])
def test_outdated_results_are_reported_but_not_extended(saved_defaults, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(executor, "run_in_subprocess", lambda *_: RunResult([Evaluation(256, 1.0, 7.0, None)]))
    command = ["compare", "--algos", "nespaql", *SHORT_RUN, "--out", str(tmp_path)]
    main(command)
    main([*command, "--seeds", "2"])
    assert "default hyperparameters" not in capsys.readouterr().err
    path = tmp_path / "nespaql/nespaql/CartPole-v1_1/result.json"
    record = json.loads(path.read_text())
    assert record["recipe"].pop("defaults")["n_steps"] == "5"
    assert record.pop("recipe") == get_default_hyperparams("nespaql", "CartPole-v1")
    path.write_text(json.dumps(record | saved_defaults))
    main([*command, "--seeds", "2"])
    assert "earlier version's default hyperparameters" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="2"):
        main([*command, "--seeds", "3"])
    assert "would not be comparable" in capsys.readouterr().err
    assert pd.read_csv(tmp_path / "evaluations.csv").seed.tolist() == [0, 1]
