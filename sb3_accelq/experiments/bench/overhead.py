"""Overhead of one option. It is smaller than the drift in CPU speed, so two models train in interleaved slices."""

import time
from dataclasses import replace
from statistics import median

from sb3_accelq.experiments.bench.worker import create_model, warm_up_model
from sb3_accelq.experiments.bench.workloads import Workload
from sb3_accelq.experiments.tables import format_table

N_SLICES = 20
OPTION_BY_SUITE = {"priorities": "prioritized_replay", "scaling": "auto_scale"}


def run_benchmark(suite: str, workloads: list[Workload], repeats: int, device: str) -> str:
    """Measure the fraction of NesPAQL's throughput that an option costs.

    :param suite: a key of `OPTION_BY_SUITE`
    :param workloads: training workloads
    :param repeats: number of seeds
    :param device: torch device
    :return: a Markdown table of the median and the range over seeds
    """
    rows = []
    for workload in workloads:
        costs = [_measure_overhead(workload, OPTION_BY_SUITE[suite], device, seed) for seed in range(repeats)]
        rows.append([workload.name, f"{median(costs):.0%} ({min(costs):.0%} to {max(costs):.0%})"])
    return format_table(["Workload", f"NesPAQL's throughput lost to {suite} (range)"], rows)


def _measure_overhead(workload: Workload, option: str, device: str, seed: int) -> float:
    variants, seconds = (replace(workload, options={option: enabled}) for enabled in (False, True)), [0.0, 0.0]
    models = [warm_up_model(create_model(variant, "NesPAQL", device, seed), workload) for variant in variants]
    for _ in range(N_SLICES):
        for index, model in enumerate(models):
            start_time = time.perf_counter()
            model.learn(max(workload.count // N_SLICES, 1), reset_num_timesteps=False)
            seconds[index] += time.perf_counter() - start_time
    return 1 - seconds[0] / seconds[1]
