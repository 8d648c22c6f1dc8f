"""Median curves with percentile bands over seeds."""

from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from sb3_accelq.experiments.reproduce.sections import write_csv
from sb3_accelq.files import atomic_write


def save_curves(path: Path, curves: pd.DataFrame, x: str, y: str, log_x: bool = False) -> str:
    """Plot the median and the 10th to 90th percentile over seeds, and save the plot and its data.

    :param path: output path without a suffix, to which .png and .csv are added
    :param curves: a table with the columns panel, method, seed, `x` and `y`
    :param x: name of the x-axis column
    :param y: name of the y-axis column, which is plotted on a log scale
    :param log_x: whether the x-axis has a log scale
    :return: a Markdown image link
    """
    write_csv(path.with_suffix(".csv"), curves)
    panels, methods = curves.groupby("panel", sort=False), list(curves["method"].unique())
    n_rows = (len(panels) + 1) // 2
    figure = Figure(figsize=(9, 0.6 + 3 * n_rows), layout="constrained")
    lines = {}
    for index, (title, panel) in enumerate(panels, 1):
        axes = figure.add_subplot(n_rows, 2, index, title=title, xlabel=x, ylabel=y, yscale="log")
        axes.set_xscale("log" if log_x else "linear")
        axes.grid(alpha=0.3)
        for method, runs in panel.groupby("method", sort=False):
            band, order = runs.groupby(x)[y].quantile([0.1, 0.5, 0.9]).unstack(), methods.index(method)
            style = ("-", "--", "-.")[order % 3]  # keeps overlapping curves distinguishable
            (lines[method],) = axes.plot(band.index, band[0.5], style, color=f"C{order}", linewidth=1.3)
            axes.fill_between(band.index, band[0.1], band[0.9], color=f"C{order}", alpha=0.2, linewidth=0)
    figure.legend(lines.values(), lines.keys(), loc="outside lower center", ncols=min(len(lines), 5), frameon=False)
    with atomic_write(path.with_suffix(".png")) as file:
        figure.savefig(file, format="png", dpi=90)
    return f"![{y} against {x}]({path.name}.png)\n"
