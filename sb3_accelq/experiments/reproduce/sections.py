"""Report sections, and utilities that the experiments share."""

import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

import pandas as pd
from numpy.typing import ArrayLike
from tqdm import tqdm

from sb3_accelq.experiments.statistics import Estimate, bootstrap_statistic
from sb3_accelq.experiments.tables import format_table
from sb3_accelq.files import write_text

JobT = TypeVar("JobT")


class Claim(NamedTuple):
    """A published result with the corresponding measurement.

    :param published: the paper's statement
    :param measured: the measured result
    :param is_reproduced: whether the measurement supports the statement
    """

    published: str
    measured: str
    is_reproduced: bool


@dataclass(frozen=True)
class Section:
    """One experiment's section of the report.

    :param title: heading of the section
    :param claims: rows of the summary table
    :param blocks: Markdown paragraphs, tables and images that follow the table
    """

    title: str
    claims: Sequence[Claim]
    blocks: Sequence[str]

    def to_markdown(self) -> str:
        """Format the section.

        :return: Markdown, with paragraphs wrapped at 120 columns
        """
        rows = [(claim.published, claim.measured, "yes" if claim.is_reproduced else "**no**") for claim in self.claims]
        blocks = (block if block[0] in "|!" else textwrap.fill(block, 120) + "\n" for block in self.blocks)
        return "\n".join([f"## {self.title}\n", format_table(["The paper", "Measured", "Reproduces"], rows), *blocks])


def estimate_mean(values: ArrayLike) -> Estimate:
    """Compute a mean with its 95% bootstrap interval.

    :param values: (n_runs,)
    :return: the estimate
    """
    return bootstrap_statistic(lambda sample: sample.mean(axis=-1), values)


def format_mean(values: ArrayLike, format_spec: str) -> str:
    """Format a mean with its 95% bootstrap interval.

    :param values: (n_runs,)
    :param format_spec: a format specification such as ".2f"
    :return: `mean [low, high]`
    """
    return estimate_mean(values).to_string(format_spec)


def track_progress(description: str, jobs: Iterable[JobT]) -> Iterable[JobT]:
    """Show a progress bar during iteration.

    :param description: label of the bar
    :param jobs: a finite iterable
    :return: the same items
    """
    return tqdm(list(jobs), description, mininterval=1)


def write_csv(path: Path, table: pd.DataFrame) -> None:
    """Write a table atomically, with six significant digits and no index.

    :param path: the CSV file to write
    :param table: the data
    """
    write_text(path, table.to_csv(index=False, float_format="%.6g"))
