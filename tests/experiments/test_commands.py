"""Smoke tests of `bench`, `export` and the deep `reproduce` experiments."""

import inspect
import re
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
from stable_baselines3 import DQN

from sb3_accelq import NesPAQL
from sb3_accelq.cli import main
from sb3_accelq.experiments.bench import overhead, throughput, worker
from sb3_accelq.experiments.bench.workloads import PONG, WIDE, Workload
from sb3_accelq.experiments.compare.runs import Evaluation, RunResult
from sb3_accelq.experiments.reproduce import ablation, setpoints


def test_bench_speedup_uses_faster_baseline(monkeypatch, capsys):
    rates = {"SB3": [100, 400, 100], "SBX": [200, 100, 50], "NesPAQL": [600, 800, 900]}
    rates |= {"HBPAQL": [1] * 3, "CQL": [1] * 3}
    monkeypatch.setattr(throughput.importlib.util, "find_spec", lambda name: True)
    monkeypatch.setattr(throughput, "_measure_rate", lambda workload, runner, device, seed: rates[runner][seed])
    monkeypatch.setattr(throughput.peak, "measure_peak_rate", lambda: 1e12)
    main(["bench", "--only", "acrobot, zoo"])
    *_, cpu_line, _, _, _, row = capsys.readouterr().out.strip().splitlines()
    assert row.startswith("| Acrobot, zoo config | 100 | 100 | 800 (3.00x) |")
    # One update of 128 samples for each step, on a 6-256-256-3 network: 2 * 67,840 * (1 + 128 * 4) operations.
    assert row.endswith(f"| {800 * 2 * 67_840 * 513 / 1e12:.0%} |")
    assert re.fullmatch(r"(1 core|(?!1 )\d+ cores) of .+, with (AVX-512|AVX2|NEON|128-bit vectors)", cpu_line)


@pytest.mark.parametrize("runner", ["NesPAQL", "HBPAQL", "CQL"])
@pytest.mark.parametrize("env", ["CartPole-v1", PONG])
def test_bench_runners_have_equal_settings(runner, env):
    workload = Workload("", 1, env=env, settings={"batch_size": 7, "buffer_size": 50}, options={"double_q": True})
    sb3, model = (worker.create_model(workload, name, "cpu", 0) for name in ("SB3", runner))
    scalars = [name for name in inspect.signature(DQN).parameters if isinstance(getattr(sb3, name, None), int | float)]
    assert {name for name in scalars if getattr(sb3, name) != getattr(model, name)} == {"tau"}
    assert model.batch_size == 7 and model.train_freq == sb3.train_freq
    assert model.double_q and not model.prioritized_replay
    assert [p.shape for p in model.q_net.parameters()] == [p.shape for p in sb3.q_net.parameters()]


def test_bench_options_skip_baselines():
    workload = Workload("", 1, options={"dueling": True})
    sb3, model = (worker.create_model(workload, name, "cpu", 0) for name in ("SB3", "NesPAQL"))
    assert model.q_net.dueling and not sb3.policy_kwargs


def test_bench_reports_overhead_fraction(monkeypatch, capsys):
    clock, learn = SimpleNamespace(now=0.0), NesPAQL.learn

    def learn_with_fake_clock(model, *args, **kwargs):
        clock.now += 4 if model.prioritized_replay else 3
        return learn(model, *args, **kwargs)

    monkeypatch.setattr(NesPAQL, "learn", learn_with_fake_clock)
    monkeypatch.setattr(overhead, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    main(["bench", "priorities", "--only", "defaults", "--quick"])
    assert "DQN's defaults | 25% (25% to 25%)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "method", "timed_calls"),
    [
        ("Dict observations", "learn", 1),
        ("predict, one observation", "predict", 2),
        ("evaluate_policy", "predict", 2 * 200),  # an untrained policy always reaches the time limit
        ("save and load a model", "save", 2),
    ],
)
def test_bench_timing_excludes_warm_up(name, method, timed_calls, monkeypatch):
    calls, original = [], getattr(NesPAQL, method)
    monkeypatch.setattr(NesPAQL, method, lambda *args, **kwargs: calls.append(1) or original(*args, **kwargs))
    monkeypatch.setattr(worker, "time", SimpleNamespace(perf_counter=lambda: len(calls)))
    workload = next(workload for workload in WIDE if workload.name == name)
    assert worker.time_workload(replace(workload, count=2), "NesPAQL", "cpu", 0) == timed_calls < len(calls)


@pytest.mark.slow
def test_zoo_workload_uses_dqn_hyperparams(tmp_path):
    worker._prepare_zoo_command(Workload("", 1, "zoo"), "NesPAQL", "cpu", str(tmp_path))()
    model = NesPAQL.load(next(tmp_path.rglob("CartPole-v1.zip")))
    assert (model.batch_size, model.n_steps, model.double_q, model.prioritized_replay) == (64, 1, False, False)
    assert [len(weights) for weights in model.q_net.parameters()] == [256, 256, 256, 256, 2, 2]


def test_export_forwards_options(monkeypatch, capsys):
    exporting = SimpleNamespace(export_run=lambda run_dir, path, best: run_dir / f"{path}-{best}")
    monkeypatch.setitem(sys.modules, "sb3_accelq.zoo.export", exporting)
    main(["export", "run"])
    main(["export", "run", "--out", "a.onnx", "--best"])
    assert capsys.readouterr().out.split() == [str(Path("run", name)) for name in ("None-False", "a.onnx-True")]


def test_reproduce_safeguard(tmp_path):
    main(["reproduce", "safeguard", "--quick", "--out", str(tmp_path)])
    errors = pd.read_csv(tmp_path / "safeguard/errors.csv")
    assert errors.variant.nunique() == 5 and errors.steps.max() == 1200 and errors.error.between(0.3, 2).all()


def test_reproduce_levels(tmp_path, monkeypatch):
    """After 20 steps the policy is untrained, so its cost is well above the optimum."""
    monkeypatch.setattr(setpoints, "N_EVAL_EPISODES", 4)
    main(["reproduce", "levels", "--quick", "--out", str(tmp_path)])
    rows = re.findall(r"^\| AccelQ/\S+ \| (\w+) \| ([\d.]+)", (tmp_path / "levels/report.md").read_text(), re.M)
    assert [bins for bins, _ in rows] == ["None", "None", "None", "9"] and all(float(cost) > 1.5 for _, cost in rows)


@pytest.mark.slow
def test_reproduce_logs(tmp_path):
    main(["reproduce", "logs", "--quick", "--out", str(tmp_path)])
    runs = pd.read_csv(tmp_path / "logs/runs.csv")
    means = runs.groupby("log").controller.mean()
    assert len(runs) == 15 and runs.fit.notna().all() and means.detuned < means.noisy < means.clean == 1


def test_ablation_evaluates_best_interval_on_held_out_seeds(tmp_path, monkeypatch):
    runs = []

    def fake_run(run, output_dir):
        runs.append(run)
        run.get_directory(output_dir).mkdir(parents=True)
        interval = int(run.algorithm.params[-1].partition(":")[2])
        steps = 1000 + abs(interval - (240 if run.algorithm.algo == "cql" else 60))
        diverged = "diverged" if interval == 30 else None
        return RunResult([Evaluation(1 if diverged else steps, 1.0, 500.0, 1.0)], diverged)

    monkeypatch.setattr(ablation, "INTERVALS", {"CartPole-v1": (30, 60, 120, 240)})
    monkeypatch.setattr(ablation.executor, "run_in_subprocess", fake_run)
    main(["reproduce", "ablation", "--out", str(tmp_path)])
    tuning_runs, test_runs = ([run for run in runs if (run.stop_at is None) == is_test] for is_test in (False, True))
    assert len(tuning_runs) == 5 * 16 and len(test_runs) == 5 * 10
    assert not {run.seed for run in tuning_runs} & {run.seed for run in test_runs}
    assert {run.algorithm.label: " ".join(run.algorithm.params) for run in test_runs} == {
        "FastDQN": "target_update_interval:60",
        "Literal NesPAQL": "safeguard:False target_update_interval:60",
        "NesPAQL": "target_update_interval:60",
        "HBPAQL": "target_update_interval:60",
        "CQL": "target_update_interval:240",
    }


@pytest.mark.slow
def test_reproduce_ablation(tmp_path):
    main(["reproduce", "ablation", "--quick", "--out", str(tmp_path)])
    text = (tmp_path / "ablation/report.md").read_text()
    assert "| CartPole-v1 | FastDQN | 60: 600; 120: 600; 240: 600 | 60 |" in text


@pytest.mark.slow
def test_reproduce_atari(tmp_path):
    main(["reproduce", "atari", "--quick", "--control", "--out", str(tmp_path)])
    assert "| No momentum | 192 | -2" in (tmp_path / "atari/report.md").read_text()
