"""The `fit` command: from a CSV log to a model, its ONNX file and an offline evaluation."""

from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from gymnasium import spaces

from sb3_accelq.datasets.cells import parse_column
from sb3_accelq.datasets.csv_files import read_csv
from sb3_accelq.datasets.dataset import TransitionDataset
from sb3_accelq.files import require_writable, write_text

_OUTPUT_NAMES = ("model.zip", "model.onnx", "report.txt", "report.png")
_MIN_BUFFER_SIZE = 1_000_000  # leaves room for a later `fit` or `learn`


def fit_log(args: Namespace) -> None:
    """Read a log, train a model on it, and write the model and its evaluation.

    :param args: the parsed options of `sb3-accelq fit`
    """
    try:
        dataset = read_dataset(args)
    except ValueError as error:
        raise ValueError(
            f"{error}\n`sb3-accelq fit --help` lists the options for the columns and the format."
        ) from None
    print(dataset, end="\n\n", flush=True)
    if args.dry_run:
        return
    output_directory = args.out or Path("results/fit", args.log.stem)
    model_path, onnx_path, report_path, plot_path = paths = [output_directory / name for name in _OUTPUT_NAMES]
    for path in paths:
        require_writable(path)

    from sb3_accelq.dqn.algorithms import NesPAQL  # torch takes seconds to load, so the log's errors come first

    options = {} if args.gamma is None else {"gamma": args.gamma}
    buffer_size = max(len(dataset), _MIN_BUFFER_SIZE)
    model = NesPAQL("AutoPolicy", dataset.make_env(), buffer_size=buffer_size, seed=args.seed, **options)
    model.fit(dataset, n_updates=args.n_updates, caution=args.caution, progress_bar=not args.no_progress)
    for path in paths[1:]:  # if a later step fails, an earlier run's report must not remain beside this model
        path.unlink(missing_ok=True)
    model.save(model_path)
    report = model.evaluate_offline(dataset)
    print(report, flush=True)
    write_text(report_path, f"{dataset}\n\n{report}\n")
    report.plot(plot_path)
    model.export(onnx_path)
    print(f"\nWritten to {output_directory}: {', '.join(_OUTPUT_NAMES)}")


def read_dataset(args: Namespace) -> TransitionDataset:
    """Read the log that the command's options describe.

    :param args: the parsed options of `sb3-accelq fit`
    :return: the dataset
    """
    if unused := set(args.categorical) - {*args.observations, *args.actions}:
        raise ValueError(f"--categorical names {sorted(unused)}, which are not in --observations or --actions")
    text_names = [*args.episode, *([args.time] if args.time and args.time_format else [])]
    names = [*args.observations, *args.actions, *args.episode, *filter(None, [args.time, args.terminated])]
    frame = read_csv(args.log, names, text_names, args.encoding, args.decimal, args.missing)
    for name in args.categorical:
        frame[name] = frame[name].map(_normalize_label, na_action="ignore").astype("category")
    return TransitionDataset.from_frame(
        frame,
        args.observations,
        args.actions,
        args.reward if args.reward in frame else partial(_evaluate_reward, args.reward),
        args.time,
        args.episode or None,
        args.terminated,
        _create_action_space(args),
        time_format=args.time_format,
        max_gap=args.max_gap,
    )


def _normalize_label(cell: Any) -> Any:
    """One missing value makes a column of integers float."""
    if isinstance(cell, str):
        return cell.strip() or None
    return int(cell) if float(cell).is_integer() else cell


def _evaluate_reward(expression: str, frame: pd.DataFrame) -> Any:
    """Evaluate an expression on parsed columns, in which a placeholder for a missing number is NaN and not text."""
    used = frame[[name for name in frame.columns if name and name in expression]].copy()
    for name, column in used.select_dtypes(exclude=["number", "category"]).items():
        values, labels = parse_column(column)
        used[name] = values if labels is None else column.str.strip()
    try:
        return used.eval(expression, engine="python")
    except (NameError, SyntaxError, TypeError, ValueError, AttributeError, NotImplementedError) as error:
        raise ValueError(
            f"--reward {expression!r} is neither one of the columns {list(frame.columns)} nor a valid expression of "
            f"them: {error}"
        ) from None


def _create_action_space(args: Namespace) -> spaces.Box | None:
    if args.action_low is None and args.action_high is None:
        return None
    low, high = (np.array(bound or [], np.float32) for bound in (args.action_low, args.action_high))
    if not (len(low) == len(high) == len(args.actions) and np.isfinite([low, high]).all() and (low <= high).all()):
        raise ValueError(
            f"--action-low and --action-high need one finite bound for each of {args.actions}, the lower one first, "
            f"got {args.action_low} and {args.action_high}"
        )
    return spaces.Box(low, high)
