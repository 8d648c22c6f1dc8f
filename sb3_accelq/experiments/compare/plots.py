"""Learning curves and score curves of a comparison."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from sb3_accelq.experiments.compare.runs import Evaluation, ResultGroups, interpolate_returns
from sb3_accelq.experiments.statistics import Estimate, bootstrap_statistic, compute_interval, compute_iqm
from sb3_accelq.experiments.tables import format_number
from sb3_accelq.files import atomic_write


def plot_returns(groups: ResultGroups, thresholds: dict[str, float | None], path: Path) -> None:
    """Plot the interquartile mean return against steps and against seconds, with one row per env.

    :param groups: results by env id and label
    :param thresholds: reward threshold by env id
    :param path: the PNG file to write
    """
    figure = Figure((10, 3.2 * len(groups)), layout="constrained")
    labels = list(dict.fromkeys(label for by_label in groups.values() for label in by_label))
    for panels, (env, by_label) in zip(figure.subplots(len(groups), 2, squeeze=False), groups.items(), strict=True):
        for panel, axis, name in zip(panels, ("steps", "seconds"), ("steps", "seconds of training"), strict=True):
            for label, results in by_label.items():
                if curves := [result.curve for result in results if result.curve]:
                    grid = _create_grid(curves, axis)
                    band = [bootstrap_statistic(compute_iqm, row) for row in interpolate_returns(curves, axis, grid)]
                    _plot_band(panel, grid, band, f"{label} (n={len(curves)})", labels.index(label))
            if (threshold := thresholds.get(env)) is not None:
                panel.axhline(threshold, color="grey", linestyle=":")
            _format_axes(panel, xlabel=name, ylabel="return", title=env)
        panels[1].legend(fontsize="small")
    _save_figure(figure, path)


def plot_scores(curves: dict[str, tuple[np.ndarray, np.ndarray, np.ndarray]], path: Path) -> None:
    """Plot the mean normalized score against steps and against CPU seconds.

    :param curves: by label, the steps (n_points,), CPU seconds (n_points,) and scores (1 + n_resamples, n_points)
    :param path: the PNG file to write
    """
    figure = Figure((10, 3.6), layout="constrained")
    for axis, (panel, name) in enumerate(zip(figure.subplots(1, 2), ("steps", "CPU seconds of training"), strict=True)):
        for color_index, (label, curve) in enumerate(curves.items()):
            _plot_band(panel, curve[axis], [compute_interval(column) for column in curve[2].T], label, color_index)
        _format_axes(panel, xlabel=name, ylabel="mean score")
    panel.legend(fontsize="small")
    _save_figure(figure, path)


def _create_grid(curves: list[list[Evaluation]], axis: str) -> np.ndarray:
    """Select at most 200 quantiles of the evaluations' x values."""
    x_values = [getattr(point, axis) for curve in curves for point in curve]
    return np.unique(np.quantile(x_values, np.linspace(0, 1, min(max(map(len, curves)), 200)), method="nearest"))


def _plot_band(panel: Axes, x: np.ndarray, band: list[Estimate], label: str, color_index: int) -> None:
    value, low, high = np.array(band).T
    panel.plot(x, value, label=label, color=f"C{color_index}", marker="." if len(x) < 10 else "")
    panel.fill_between(x, low, high, color=f"C{color_index}", alpha=0.15, linewidth=0)


def _format_axes(panel: Axes, **labels: str) -> None:
    panel.set(**labels)
    panel.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))  # more 7-digit tick labels would overlap
    for axis in (panel.xaxis, panel.yaxis):
        axis.set_major_formatter(lambda value, _: format_number(round(value, 12), 7))


def _save_figure(figure: Figure, path: Path) -> None:
    with atomic_write(path) as file:
        figure.savefig(file, format="png", dpi=90)
