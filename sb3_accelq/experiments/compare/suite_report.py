"""Report sections for the task suite: normalized scores across tasks, and differences from a baseline."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from sb3_accelq.envs import suite
from sb3_accelq.experiments.compare.plots import plot_scores
from sb3_accelq.experiments.compare.runs import ResultGroups, RunResult
from sb3_accelq.experiments.statistics import bootstrap_task_means, compute_interval
from sb3_accelq.experiments.tables import format_table

FAILURE_SCORE = 0.5  # a run with a lower final score counts as failed
STEP_TOLERANCE = 0.01  # relative, within a column; with several envs, an evaluation waits for the vector step's end
_METHOD = (
    "The random policy scores 0, and a task's reference 1. An unbounded cost scores the reference's cost over the "
    "agent's. Scores and fractions of runs are means over seeds, and then over tasks. Brackets "
    "are 95% bootstrap intervals that resample both. Differences are paired by task, and by seed where two algorithms "
    "have the same seeds. A run that ended early keeps its last score, or 0 if it had none. CPU seconds exclude "
    "startup and evaluations."
)


@dataclass
class SuiteResults:
    """One algorithm's results on a set of tasks. In each mean, row 0 is the point estimate and the rest are resamples.

    :param by_task: one result per seed, by task name
    :param units: the units of the returns
    """

    by_task: dict[str, list[RunResult]]
    units: str

    @cached_property
    def runs(self) -> list[RunResult]:
        """The results of all tasks and seeds."""
        return [run for runs in self.by_task.values() for run in runs]

    @cached_property
    def steps(self) -> np.ndarray:
        """(n_points,) sorted steps at which any run was evaluated."""
        return np.unique([point.steps for run in self.runs for point in run.curve] or [0])

    @cached_property
    def run_scores(self) -> dict[str, np.ndarray]:
        """(n_runs, n_points) normalized scores, by task name."""
        returns = {task: self._align_field(task, "mean_return") for task in self.by_task}
        return {task: np.nan_to_num(suite.TASKS[task].score(values, self.units)) for task, values in returns.items()}

    @cached_property
    def scores(self) -> np.ndarray:
        """(1 + n_resamples, n_points) mean normalized score."""
        return bootstrap_task_means(list(self.run_scores.values()))

    @cached_property
    def cpu_seconds(self) -> np.ndarray:
        """(1 + n_resamples, n_points) mean CPU time of training."""
        return bootstrap_task_means([np.nan_to_num(self._align_field(task, "cpu_seconds")) for task in self.by_task])

    def select_tasks(self, tasks: list[str]) -> "SuiteResults":
        """Restrict the results to some tasks.

        :param tasks: keys of `by_task`
        :return: the results on those tasks
        """
        return SuiteResults({task: self.by_task[task] for task in tasks}, self.units)

    def _align_field(self, task: str, field_name: str) -> np.ndarray:
        """Forward-fill a field of `Evaluation` onto `steps`: (n_runs, n_points), with NaN before the first value."""
        rows = []
        for run in self.by_task[task]:
            values = np.array([None, *(getattr(point, field_name) for point in run.curve)], float)
            rows.append(values[np.searchsorted([point.steps for point in run.curve], self.steps, "right")])
        return np.array(rows)


def create_blocks(groups: ResultGroups, units: list[str], baseline: str | None, output_dir: Path) -> list[str]:
    """Format the suite's sections of the report, and write the score plots that they link to.

    :param groups: results by env id and label
    :param units: keys of `suite.UNITS`, each of which gets a section
    :param baseline: the label that the others are compared with
    :param output_dir: directory for the plots
    :return: Markdown headings, paragraphs, images and tables
    """
    blocks, by_units = [_METHOD], {}
    for unit in units:
        results_by_label: dict[str, dict[str, list[RunResult]]] = defaultdict(dict)
        for task in suite.TASKS.values():
            for label, runs in groups.get(task.get_env_id(unit), {}).items():
                results_by_label[label][task.name] = runs
        by_units[unit] = {label: SuiteResults(by_task, unit) for label, by_task in results_by_label.items()}
    for unit, by_label in by_units.items():
        if not by_label:
            continue
        blocks.append("## Scores" if unit == "plain" else f"## Scores with {unit}")
        tasks = [task for task in suite.TASKS if any(task in results.by_task for results in by_label.values())]
        if complete := {label: results for label, results in by_label.items() if len(results.by_task) == len(tasks)}:
            path = output_dir / ("scores.png" if unit == "plain" else f"scores-{unit}.png")
            plot_scores({label: (r.steps, r.cpu_seconds[0], r.scores) for label, r in complete.items()}, path)
            blocks += [f"![Mean score]({path.name})", _format_summary_table(complete), _format_curve_table(complete)]
            if baseline in complete and len(complete) > 1:
                blocks += _format_baseline_comparison(baseline, complete)
        if incomplete := [label for label in by_label if label not in complete]:
            blocks.append(f"No aggregate score, because a task has no finished run: {', '.join(incomplete)}.")
        blocks.append(_format_task_table(by_label, tasks, baseline))
    return blocks + _format_units_section(by_units)


def _format_final_score(results: SuiteResults) -> str:
    return compute_interval(results.scores[:, -1]).to_string(".2f")


def _format_difference(results: SuiteResults, reference: SuiteResults) -> str:
    return compute_interval(results.scores[:, -1] - reference.scores[:, -1]).to_string("+.2f")


def _format_summary_table(by_label: dict[str, SuiteResults]) -> str:
    rows = []
    for label, results in by_label.items():
        final_points = [run.curve[-1] for run in results.runs if run.curve]
        fractions = [point.momentum_accepted for point in final_points if point.momentum_accepted is not None]
        n_diverged = sum(bool(run.divergence) for run in results.runs)
        row = [label, len(results.by_task), len(results.runs), n_diverged, _format_final_score(results)]
        final_scores = {task: scores[:, -1] for task, scores in results.run_scores.items()}
        failed = bootstrap_task_means([scores < FAILURE_SCORE for scores in final_scores.values()])
        worst_score, worst_task = min((scores.mean(), task) for task, scores in final_scores.items())
        row += [compute_interval(failed).to_string(".0%"), f"{worst_task} ({worst_score:.2f})"]
        rows.append([*row, f"{results.cpu_seconds[0, -1]:,.1f}", f"{np.mean(fractions):.0%}" if fractions else ""])
    header = ["Algorithm", "Tasks", "Runs", "Diverged", "Final score", f"Failed (score under {FAILURE_SCORE})"]
    return format_table([*header, "Worst task", "CPU seconds per run", "Momentum accepted"], rows)


def _format_curve_table(by_label: dict[str, SuiteResults]) -> str:
    points = [(*pair, label) for label, r in by_label.items() for pair in zip(r.steps, r.scores[0], strict=True)]
    columns: dict[int, dict[str, str]] = {}
    column_step = 0
    for step, score, label in sorted(points):
        if not columns or step > column_step * (1 + STEP_TOLERANCE) or label in columns[column_step]:
            column_step = step
        columns.setdefault(column_step, {})[label] = f"{score:.2f}"
    rows = [[label, *(cells.get(label, "") for cells in columns.values())] for label in by_label]
    return format_table(["Score after steps", *(f"{step:,}" for step in columns)], rows)


def _format_baseline_comparison(baseline: str, by_label: dict[str, SuiteResults]) -> list[str]:
    reference, rows = by_label[baseline], []
    for label, results in by_label.items():
        if label != baseline:
            reached = results.scores >= reference.scores[:, -1:]
            steps, seconds = (np.where(reached, cost, np.inf).min(1) for cost in (results.steps, results.cpu_seconds))
            with np.errstate(divide="ignore", invalid="ignore"):
                columns = seconds, reference.steps[-1] / steps, reference.cpu_seconds[:, -1] / seconds
            row = [label, _format_difference(results, reference), compute_interval(steps).to_string(",.0f")]
            rows.append([*row, *(compute_interval(column).to_string(".1f") for column in columns)])
    caption = (
        f"{baseline} has a final score of {reference.scores[0, -1]:.2f}, after {reference.steps[-1]:,} steps and "
        f"{reference.cpu_seconds[0, -1]:,.1f} CPU seconds per run. The costs below are measured at the first "
        "evaluation whose mean score reaches it."
    )
    header = ["Algorithm", f"Final score minus {baseline}'s", "Steps", "CPU seconds", "Step speedup", "CPU speedup"]
    return [caption, format_table(header, rows)]


def _format_task_table(by_label: dict[str, SuiteResults], tasks: list[str], baseline: str | None) -> str:
    others, rows = [label for label in by_label if label != baseline] if baseline in by_label else [], []
    for task in tasks:
        subset = {k: r.select_tasks([task]) for k, r in by_label.items() if task in r.by_task}
        row = [task, *(_format_final_score(subset[label]) if label in subset else "" for label in by_label)]
        reference = subset.get(baseline or "")
        for label in others:
            row.append(_format_difference(subset[label], reference) if label in subset and reference else "")
        rows.append(row)
    return format_table(["Final score", *by_label, *(f"{label} minus {baseline}" for label in others)], rows)


def _format_units_section(by_units: dict[str, dict[str, SuiteResults]]) -> list[str]:
    plain, rows = by_units.get("plain", {}), []
    for unit, by_label in by_units.items():
        for label, results in by_label.items():
            # A task to which the units do not apply would add an exact 0 to the mean difference.
            tasks = [k for k in results.by_task if suite.TASKS[k].get_env_id(unit) != suite.TASKS[k].get_env_id()]
            if tasks and label in plain and results.by_task.keys() == plain[label].by_task.keys():
                difference = _format_difference(results.select_tasks(tasks), plain[label].select_tasks(tasks))
                rows.append([label, unit, difference, len(tasks)])
    header = ["Algorithm", "Units", "Final score minus that in plain units", "Tasks affected"]
    return ["## Units", format_table(header, rows)] if rows else []
