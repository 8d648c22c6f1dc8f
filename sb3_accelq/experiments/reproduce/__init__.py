"""The two papers' tabular, LQR and linear experiments, with published values compared to measured ones."""

import importlib
from collections.abc import Sequence
from pathlib import Path

from sb3_accelq.files import write_text

NAMES = ("frozen_lake", "lqr", "counterexamples", "mountain_car")

_PREAMBLE = """\
# Reproduction of the two papers

Written by `sb3-accelq reproduce`. The *momentum paper* is Weng, Xiong and Zhang, "Accelerated Target Updates for
Q-learning". The *coupled paper* is Carvalho, Melo and Santos, "A new convergent variant of Q-learning with linear
function approximation". Brackets hold the 95% bootstrap interval of a mean over seeds. Plots show the median over
seeds, in a band from the 10th to the 90th percentile. Each verdict is computed from the run.
"""
_QUICK_NOTICE = "**Quick mode: few seeds and short runs. This is a smoke test, and its results are not valid.**\n"


def run_experiments(names: Sequence[str], output_dir: str | Path, quick: bool = False) -> Path:
    """Run experiments, and write their CSV files, their plots and one report.

    :param names: elements of `NAMES`, of which an empty sequence selects all
    :param output_dir: directory for the output files
    :param quick: whether to use few seeds and short runs, as a smoke test
    :return: path of the report
    """
    names = [names] if isinstance(names, str) else list(names or NAMES)
    if unknown := [name for name in names if name not in NAMES]:
        raise ValueError(f"Unknown experiment {unknown[0]!r}: expected one of {', '.join(NAMES)}")
    output_dir = Path(output_dir)
    output_dir.mkdir(parents=True, exist_ok=True)
    report, blocks = output_dir / "report.md", [_PREAMBLE, _QUICK_NOTICE] if quick else [_PREAMBLE]
    for name in dict.fromkeys(names):
        blocks.append(importlib.import_module(f"{__name__}.{name}").run_experiment(output_dir, quick).to_markdown())
        write_text(report, "\n".join(blocks))  # finished sections survive an interrupt
    return report
