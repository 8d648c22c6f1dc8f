"""Offline training with `fit`, against the logged controller and d3rlpy, and online fine-tuning after it."""

import json
import multiprocessing
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch as th
from tqdm import tqdm

from sb3_accelq import NesPAQL, TransitionDataset
from sb3_accelq.experiments import statistics
from sb3_accelq.experiments.reproduce import offline_tasks
from sb3_accelq.experiments.reproduce.offline_tasks import TASKS, TEST_TASKS, Controller
from sb3_accelq.experiments.tables import format_table
from sb3_accelq.files import write_text

TASK_NAMES, KINDS = (*TEST_TASKS, "Heater", "Pendulum"), ("clean", "noisy", "detuned")
SEEDS = range(100, 105)  # tuning used seeds below 10
LOW_CAUTION = 0.1
_SCORE_COLUMNS = ("controller", "fit", f"fit, caution={LOW_CAUTION}", "fit, then learn")
_D3RLPY_NAMES = ("BC", "CQL", "IQL")
_D3RLPY_SCRIPT = Path(__file__).with_name("d3rlpy_baseline.py")


class _Budget(NamedTuple):
    row_count: int = 10_000
    n_updates: int | None = None  # the default of `fit`
    online_steps: int = 2000
    d3rlpy_seconds: int = 30  # CPU time limit of each algorithm, which runs on the test tasks with the first seed
    d3rlpy_updates: int = 5000


def run_experiment(output_dir: Path, quick: bool, jobs: int, d3rlpy_python: Path | None) -> Path:
    """Fit logs of the tasks' controllers, and write `report.md` and `runs.csv`.

    :param output_dir: directory for the output files
    :param quick: whether to use one seed and small logs, as a smoke test
    :param jobs: number of worker processes
    :param d3rlpy_python: a Python interpreter that has d3rlpy, or None to omit that baseline
    :return: path of the report
    """
    budget, seeds = (_Budget(300, 20, 40, 1, 20), SEEDS[:1]) if quick else (_Budget(), SEEDS)
    logs = [(name, kind) for kind in KINDS for name in TASK_NAMES if kind != "detuned" or TASKS[name].create_detuned]
    cases, rows = [(*log, seed) for seed in reversed(seeds) for log in logs], []
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), th.set_num_threads, (1,)) as pool:
        for row in tqdm(pool.map(partial(_run_case, budget, d3rlpy_python), cases), total=len(cases)):
            rows.append(row)
            write_text(output_dir / "runs.csv", pd.DataFrame(rows).to_csv(index=False))
    frame = pd.DataFrame(rows)
    blocks = [
        "# Offline training",
        f"{budget.row_count:,} rows and {len(seeds)} seeds, with 95% intervals. The reference scores 1. Heater and "
        "Pendulum were used in tuning, so the means omit them.",
    ]
    for kind, runs in frame.groupby("log", sort=False):
        blocks += [f"## The {kind} logs", _format_score_table(runs.dropna(axis=1))]
    if d3rlpy_python:
        runs = frame[frame.BC.notna()].reindex(columns=frame.columns.union(_D3RLPY_NAMES, sort=False))
        blocks += ["## d3rlpy on the first seed: score (CPU seconds, gradient steps)", _format_d3rlpy_table(runs)]
    write_text(output_dir / "report.md", "\n\n".join(blocks))
    return output_dir / "report.md"


def _format_score_table(runs: pd.DataFrame) -> str:
    tasks, rows = dict(list(runs.groupby("task", sort=False))), []
    names = list(runs.columns.intersection(_SCORE_COLUMNS, sort=False))
    for name in names:
        test_scores = [each[name].to_numpy() for task, each in tasks.items() if task in TEST_TASKS]
        mean = statistics.compute_interval(statistics.bootstrap_task_means(test_scores))
        rows.append([name, *(f"{each[name].mean():.2f}" for each in tasks.values()), mean.to_string(".2f")])
    rows.append(["fit, lowest seed", *(f"{each.fit.min():.2f}" for each in tasks.values()), ""])
    if "clean" not in set(runs.log):
        # The sums over the seeds, because one seed's distance may be near 0.
        fractions = (each["fit gain"].sum() / each["reference gain"].sum() for each in tasks.values())
        rows.append(["distance closed", *(f"{fraction:.0%}" for fraction in fractions), ""])
    rows.append(["CPU seconds of fit", *(f"{each['fit seconds'].mean():.1f}" for each in tasks.values()), ""])
    return format_table(["Score", *tasks, "Mean"], rows)


def _format_d3rlpy_table(runs: pd.DataFrame) -> str:
    def format_cell(run: pd.Series, name: str) -> str:
        if np.isnan(run[name]):
            return ""
        return f"{run[name]:.2f} ({run[f'{name} seconds']:.1f}, {run[f'{name} updates']:,.0f})"

    names, rows = ["fit", *_D3RLPY_NAMES], []
    runs = runs.assign(best=runs[list(_D3RLPY_NAMES)].max(axis=1))
    for _, run in runs.iterrows():
        rows.append([f"{run.task}, {run.log}", *(format_cell(run, name) for name in names), f"{run.best:.2f}"])
    means = runs.mean(numeric_only=True)
    rows.append(["Mean", *(format_cell(means, name) for name in names), f"{means.best:.2f}"])
    return format_table(["Log", *names, "Best of d3rlpy"], rows)


def _run_case(budget: _Budget, d3rlpy_python: Path | None, case: tuple[str, str, int]) -> dict[str, Any]:
    """Return the row of `runs.csv` for one task, kind of log and seed."""
    name, kind, seed = case
    task = TASKS[name]
    dataset = offline_tasks.collect_log(task, kind, budget.row_count, seed)
    measure_return = partial(offline_tasks.measure_return, task, seed=seed)
    reference = measure_return(task.create_reference)
    logged = measure_return(offline_tasks.create_logged_controller(task, kind, seed))

    def fit_model(n_updates: int | None = budget.n_updates, **options: Any) -> NesPAQL:
        model = NesPAQL("AutoPolicy", task.make_env(), seed=seed)
        return model.fit(dataset, n_updates=n_updates, progress_bar=False, **options)

    def measure_model(model: NesPAQL) -> float:
        return measure_return(lambda _: lambda observation: model.predict(observation, deterministic=True)[0][()])

    fit_model(10)  # compiles the kernels before the timing
    start_time, model = time.process_time(), fit_model()
    row = {"task": name, "log": kind, "seed": seed, "fit seconds": time.process_time() - start_time}
    returns = {"controller": logged, "fit": measure_model(model)}
    row |= {"fit updates": model._n_updates, "fit gain": returns["fit"] - logged, "reference gain": reference - logged}
    if kind == "clean":
        returns["fit, then learn"] = measure_model(model.learn(budget.online_steps))
    if kind == "detuned":
        returns[f"fit, caution={LOW_CAUTION}"] = measure_model(fit_model(caution=LOW_CAUTION))
    elif d3rlpy_python and seed == SEEDS[0] and name in TEST_TASKS:
        arguments = budget.d3rlpy_updates, budget.d3rlpy_seconds, seed
        for algorithm, seconds, update_count, policy in _fit_d3rlpy(d3rlpy_python, dataset, arguments):
            row |= {f"{algorithm} seconds": seconds, f"{algorithm} updates": update_count}
            returns[algorithm] = measure_return(lambda _, policy=policy: policy)  # type: ignore[misc]
    return row | {label: task.compute_score(value, reference) for label, value in returns.items()}


def _fit_d3rlpy(
    python: Path, dataset: TransitionDataset, arguments: tuple[Any, ...]
) -> Iterator[tuple[str, float, int, Controller]]:
    """Run `d3rlpy_baseline.py`, and yield each algorithm's name, CPU seconds, gradient steps and greedy policy."""

    def select_action(network: Any, observation: np.ndarray) -> Any:
        return network(th.tensor(observation, dtype=th.float32)[None])[0].detach().numpy()[()]

    data = dataset.transitions
    columns = {name: getattr(data, name).astype(np.float32) for name in ("observations", "rewards")}
    columns |= {"actions": data.actions, "terminals": data.terminated, "timeouts": data.truncated & ~data.terminated}
    with tempfile.TemporaryDirectory() as directory:
        np.savez(Path(directory, "dataset.npz"), **columns)
        command = [str(python), "-P", str(_D3RLPY_SCRIPT), directory, *map(str, arguments)]
        process = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
        if process.returncode:
            raise ValueError(f"--d3rlpy {python} failed to run d3rlpy: {process.stderr.strip().splitlines()[-1]}")
        for name, (seconds, update_count) in json.loads(Path(directory, "costs.json").read_text()).items():
            yield name, seconds, update_count, partial(select_action, th.jit.load(Path(directory, f"{name}.pt")))
