"""The CSV file, learning curves and Markdown report of a comparison."""

import math
from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd

from sb3_accelq.experiments.compare import plots, suite_report
from sb3_accelq.experiments.compare.runs import Evaluation, ResultGroups, RunResult, RunSpec, interpolate_returns
from sb3_accelq.experiments.statistics import bootstrap_statistic, compute_iqm, compute_median
from sb3_accelq.experiments.tables import format_number, format_table
from sb3_accelq.files import write_text

MIN_SEEDS = 10  # rows with fewer seeds are flagged
_METHOD = (
    "Returns are interquartile means over seeds. Steps and seconds are medians, to the first evaluation at or above "
    "the threshold; seconds exclude startup and evaluations. Brackets are 95% bootstrap confidence intervals. "
    "A run that stopped early keeps its last return."
)


def write_report(
    runs: list[RunSpec],
    results: list[RunResult],
    thresholds: dict[str, float | None],
    output_dir: Path,
    units: list[str] | None = None,
    baseline: str | None = None,
) -> Path:
    """Write `report.md`, `evaluations.csv` and the plots.

    :param runs: the runs of the comparison
    :param results: one result per run
    :param thresholds: reward threshold by env id
    :param output_dir: the comparison's output directory
    :param units: for a comparison on the suite, its units. The report then gives normalized scores instead of returns
    :param baseline: for a comparison on the suite, the label that the others are compared with
    :return: path of `report.md`
    """
    rows, failures = [], []
    groups: ResultGroups = defaultdict(lambda: defaultdict(list))
    for run, result in zip(runs, results, strict=True):
        if result.error:
            failures.append([run.algorithm.label, run.env, run.seed, result.error])
        else:
            groups[run.env][run.algorithm.label].append(result)
            rows += [[run.algorithm.label, run.algorithm.algo, run.env, run.seed, *point] for point in result.curve]
    table = pd.DataFrame(rows, columns=["label", "algo", "env", "seed", *Evaluation._fields])
    write_text(output_dir / "evaluations.csv", table.to_csv(index=False))
    blocks = suite_report.create_blocks(groups, units, baseline, output_dir) if units else [_METHOD]
    if groups:
        plots.plot_returns(groups, thresholds, output_dir / "curves.png")
        blocks.append(f"{'' if units else '!'}[Learning curves](curves.png)")
    if not units:
        for env, by_label in groups.items():
            blocks += [f"## {env}", _format_env_table(by_label, thresholds[env])]
    if failures:
        blocks += ["## Failed runs", "These runs are excluded from the results. Repeat the command to retry them."]
        blocks.append(format_table(["Algorithm", "Env", "Seed", "Error"], failures))
    write_text(output_dir / "report.md", "\n\n".join(block.strip() for block in ["# Comparison", *blocks]) + "\n")
    return output_dir / "report.md"


def append_section(path: Path, title: str, text: str) -> None:
    """Append a section to a Markdown report.

    :param path: an existing report
    :param title: heading of the section
    :param text: body of the section
    """
    write_text(path, f"{path.read_text(encoding='utf-8')}\n## {title}\n\n{text}")


def _format_env_table(by_label: dict[str, list[RunResult]], threshold: float | None) -> str:
    header, rows = ["Algorithm", "Seeds", "Diverged", "Final return", "Mean return over training"], []
    for label, results in by_label.items():
        n_seeds = f"{len(results)}{'' if len(results) >= MIN_SEEDS else ' (too few for a claim)'}"
        row = [label, n_seeds, sum(bool(result.divergence) for result in results), "", ""]
        if curves := [result.curve for result in results if result.curve]:
            returns = interpolate_returns(curves, "steps", np.unique([p.steps for curve in curves for p in curve]))
            row[3:] = (bootstrap_statistic(compute_iqm, x).to_string() for x in (returns[-1], returns.mean(0)))
        if threshold is not None:
            steps, seconds = np.array([_find_time_to_threshold(threshold, result.curve) for result in results]).T
            row += [np.isfinite(steps).sum(), bootstrap_statistic(compute_median, steps).to_string(",.0f")]
            row.append(bootstrap_statistic(compute_median, seconds).to_string(".1f"))
        rows.append(row)
    if threshold is not None:
        header += [f"Reached {format_number(threshold, 6)}", "Steps", "Seconds"]
    return format_table(header, rows)


def _find_time_to_threshold(threshold: float, curve: list[Evaluation]) -> tuple[float, float]:
    return next(((p.steps, p.seconds) for p in curve if p.mean_return >= threshold), (math.inf, math.inf))
