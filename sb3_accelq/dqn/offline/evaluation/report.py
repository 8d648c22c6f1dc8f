"""The result of an offline evaluation, as numbers, text and a plot."""

import math
import os
import textwrap
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_accelq.dqn.offline.evaluation.intervals import Estimate
from sb3_accelq.files import atomic_write

MIN_COVERAGE = 0.8
MAX_PLOTTED_ROW_COUNT = 2000


@dataclass(frozen=True, eq=False, repr=False)
class OfflineReport:
    """What a log says about a policy. Print it for a summary. A number that the log cannot provide is NaN.

    :param unit: of every value: "reward per step", or "return per episode" if the log has terminations
    :param controller_value: the logged controller's value
    :param row_count: number of rows in the log
    :param held_out_count: number of evaluated rows, none of which the policy was trained on
    :param block_count: number of episodes, or blocks of long ones, among them
    :param difference: the policy's value minus the controller's, with `value`, and `low` and `high` at 95% confidence
    :param estimates: the difference according to each estimator
    :param limitation: why the log supports no interval, or None. The interval of `difference` is then infinite.
    :param coverage: fraction of the policy's steps that resemble a logged step
    :param action_space: space of one action
    :param logged_actions: (held_out_count, *action_space.shape) the controller's actions
    :param policy_actions: the policy's actions for the same observations
    """

    unit: str
    controller_value: float
    row_count: int
    held_out_count: int
    block_count: int
    difference: Estimate = field(default_factory=lambda: Estimate(math.nan, math.inf))
    estimates: dict[str, Estimate] = field(default_factory=dict)
    limitation: str | None = None
    coverage: float = math.nan
    action_space: spaces.Space | None = None
    logged_actions: np.ndarray = field(default_factory=lambda: np.empty(0))
    policy_actions: np.ndarray = field(default_factory=lambda: np.empty(0))

    @property
    def verdict(self) -> str:
        """One of "better", "worse" and "cannot tell"."""
        return "better" if self.difference.low > 0 else "worse" if self.difference.high < 0 else "cannot tell"

    @property
    def is_improvement(self) -> bool:
        """Whether the log supports that the policy is better than the controller."""
        return self.verdict == "better"

    @property
    def policy_value(self) -> float:
        """The policy's estimated value."""
        return self.controller_value + self.difference.value

    @property
    def action_distance(self) -> float:
        """The mean distance from the logged action: a fraction of a Box's range, or else the fraction that differ."""
        return float(self._compute_action_distances().mean()) if self.estimates else math.nan

    def __repr__(self) -> str:
        rows = {"Logged controller": f"{self._format_value(self.controller_value)} {self.unit}"}
        if self.estimates:
            if not self.limitation:
                rows["Policy"] = f"{self._format_value(self.policy_value)} {self.unit}"
                rows["Difference"] = f"{_format_estimate(self.difference)} (95% interval)"
                rows |= {f"  by {name}": _format_estimate(each) for name, each in self.estimates.items()}
            is_box = isinstance(self.action_space, spaces.Box)
            quantity = (
                "of the range from the logged actions, on average" if is_box else "differ from the logged actions"
            )
            rows["Actions"] = f"{self.action_distance:.1%} {quantity}"
            rows["Coverage"] = f"{self.coverage:.0%} of the policy's steps resemble a logged step"
        rows["Held out"] = (
            f"{self.held_out_count:,} of {self.row_count:,} rows, in {self.block_count:,} episodes or blocks"
        )
        width = max(map(len, rows))
        return "\n".join([self._describe_verdict(100), "", *(f"{key:{width}}  {text}" for key, text in rows.items())])

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Plot the intervals, the policy's actions against the logged ones, and the coverage.

        :param path: the file to write. Its suffix selects the format, such as .png (the default), .svg or .pdf.
        """
        from matplotlib.figure import Figure

        figure = Figure(figsize=(11, 4.2) if self.estimates else (11, 1), layout="constrained")
        figure.suptitle(self._describe_verdict(130), fontsize=11)
        if self.estimates:
            panels = figure.subplots(1, 3, width_ratios=(4, 4, 1))
            self._plot_intervals(panels[0])
            self._plot_actions(panels[1])
            panels[2].bar(0, 100 * self.coverage, color="C0" if self.coverage >= MIN_COVERAGE else "C3")
            panels[2].axhline(100 * MIN_COVERAGE, color="black", linestyle="--", linewidth=1)
            panels[2].set(title="Coverage", ylabel="% of the policy's steps", ylim=(0, 100), xlim=(-1, 1), xticks=[])
        with atomic_write(path) as file:
            figure.savefig(file, format=Path(path).suffix[1:] or "png", dpi=110)

    def _describe_verdict(self, line_width: int) -> str:
        if self.verdict != "cannot tell":
            return f"The policy is {self.verdict} than the logged controller."
        if self.action_distance == 0:
            cause = "The policy repeats the logged actions."
        else:
            cause = self.limitation or "The interval of the difference includes 0."
        return (
            f"The log cannot tell whether the policy is better than the controller.\n{textwrap.fill(cause, line_width)}"
        )

    def _format_value(self, value: float) -> str:
        """Use enough digits to show the difference beside an offset."""
        scale = max(abs(self.difference.value), self.difference.radius)
        digits = 2 + math.log10(abs(value) / scale) if value and 0 < scale < math.inf else 0
        return f"{value:.{min(max(math.ceil(digits), 4), 12)}g}"

    def _compute_action_distances(self) -> np.ndarray:
        """Return (held_out_count, dimension_count) distances."""
        return compute_action_distances(self.action_space, self.policy_actions, self.logged_actions)

    def _plot_intervals(self, axes: Any) -> None:
        estimates = {"difference": self.difference} | {f"by {name}": each for name, each in self.estimates.items()}
        axes.set(title="Policy minus controller", xlabel=f"{self.unit}, with 95% intervals")
        axes.set(yticks=range(len(estimates)), yticklabels=estimates, ylim=(len(estimates) - 0.5, -0.5))
        axes.axvline(0, color="black", linewidth=1)
        for index, (value, radius) in enumerate(estimates.values()):
            if self.limitation or math.isinf(radius):
                axes.text(0.02, index, "not supported by the log", va="center", transform=axes.get_yaxis_transform())
            else:
                axes.errorbar(value, index, xerr=radius, fmt="o", capsize=4, color="gray" if index else "C0")
        if self.limitation:
            axes.set(xlim=(-1, 0.1), xticks=[0])
        elif (limit := 3 * (abs(self.difference.value) + self.difference.radius)) > 0:
            axes.set_xlim(np.clip(axes.get_xlim(), -limit, limit))  # one wide interval would hide the others

    def _plot_actions(self, axes: Any) -> None:
        distances, rng = self._compute_action_distances(), np.random.default_rng(0)
        dimension, rows = distances.mean(0).argmax(), rng.permutation(len(distances))[:MAX_PLOTTED_ROW_COUNT]
        pairs = np.reshape([self.logged_actions, self.policy_actions], (2, *distances.shape))[:, rows, dimension]
        if not isinstance(self.action_space, spaces.Box):
            pairs = pairs + rng.uniform(-0.25, 0.25, pairs.shape)  # the jitter shows each combination's frequency
            axes.locator_params(integer=True)
        axes.scatter(*pairs, s=6, alpha=0.3, linewidths=0)
        axes.axline((pairs.min(),) * 2, slope=1, color="black", linewidth=1)
        title = f"Action {dimension}, which differs most" if distances.shape[1] > 1 else "Actions"
        axes.set(title=title, xlabel="logged", ylabel="policy")


def compute_action_distances(space: spaces.Space | None, actions: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Compare two batches of actions.

    :param space: space of one action
    :param actions: (row_count, *space.shape)
    :param others: the same shape
    :return: (row_count, dimension_count) fractions of a Box's range, or else whether the actions differ
    """
    distances = actions != others
    if isinstance(space, spaces.Box):
        ranges = np.where(space.high > space.low, space.high.astype(float) - space.low, 1)
        distances = abs(actions.astype(float) - others) / ranges
    return distances.reshape(len(distances), -1)


def _format_estimate(estimate: Estimate) -> str:
    if math.isinf(estimate.radius):
        return "too few relevant rows"
    return f"{estimate.value:+.3g} [{estimate.low:+.3g}, {estimate.high:+.3g}]"
