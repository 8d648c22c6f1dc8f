"""Throughput in paired runs: each repetition times every runner in turn, and the report gives the median speedup."""

import importlib.util
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from statistics import median

from tqdm import tqdm

from sb3_accelq.experiments.bench import overhead, peak
from sb3_accelq.experiments.bench.worker import BASELINES, time_workload
from sb3_accelq.experiments.bench.workloads import SUITES, Workload
from sb3_accelq.experiments.tables import format_table


def run_benchmark(suite: str, only: str = "", repeats: int = 3, device: str = "cpu", scale: float = 1.0) -> str:
    """Time the workloads of a benchmark suite.

    :param suite: a key of `SUITES`
    :param only: case-insensitive substring that selects workloads by name
    :param repeats: number of paired runs
    :param device: torch device
    :param scale: multiplier of each workload's length
    :return: a Markdown table
    """
    workloads = [workload for workload in SUITES[suite] if only.lower() in workload.name.lower()]
    if not workloads:
        raise ValueError(f"--only {only!r} matches no workload name in the {suite} suite")
    workloads = [replace(workload, count=max(1, round(workload.count * scale))) for workload in workloads]
    if suite in overhead.OPTION_BY_SUITE:
        return overhead.run_benchmark(suite, workloads, repeats, device)
    missing = () if importlib.util.find_spec("sbx") else ("SBX",)
    columns = [name for name in dict.fromkeys(n for w in workloads for n in w.runners) if name not in missing]
    columns.sort(key=lambda name: name not in BASELINES)
    rows, peak_rate = [], peak.measure_peak_rate() if suite == "main" and device == "cpu" else None
    for workload in tqdm(workloads, desc=f"bench {suite}"):
        runners = [name for name in workload.runners if name in columns]
        rates = [{name: _measure_rate(workload, name, device, seed) for name in runners} for seed in range(repeats)]
        rows.append([workload.name, *(_format_rate(rates, name) if name in runners else "" for name in columns)])
        if peak_rate:
            operation_rate = median(each["NesPAQL"] for each in rates) * peak.count_step_operations(workload)
            rows[-1].append(f"{operation_rate / peak_rate:.0%}")
        tqdm.write(" | ".join(rows[-1]))
    columns += [f"NesPAQL's fraction of {peak_rate / 1e9:.0f} GFLOP/s"] if peak_rate else []
    return format_table(["Per second (speedup over the faster baseline)", *columns], rows)


def _measure_rate(workload: Workload, runner: str, device: str, seed: int) -> float:
    context = multiprocessing.get_context("spawn" if os.name == "nt" else "forkserver")
    context.set_forkserver_preload(["stable_baselines3", "torch._dynamo"])  # importing takes longer than most workloads
    n_processes = 2 if workload.task == "concurrent" else 1
    with context.Manager() as manager, ProcessPoolExecutor(n_processes, context) as pool:
        barrier = manager.Barrier(n_processes, timeout=600)
        futures = [pool.submit(time_workload, workload, runner, device, seed, barrier) for _ in range(n_processes)]
        return workload.count / max(future.result() for future in futures)


def _format_rate(rates_by_seed: list[dict[str, float]], runner: str) -> str:
    rate = median(rates[runner] for rates in rates_by_seed)
    text = f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"
    if runner in BASELINES:
        return text
    speedup = median(rates[runner] / max(rates.get(name, 0.0) for name in BASELINES) for rates in rates_by_seed)
    return f"{text} ({speedup:.2f}x)"
