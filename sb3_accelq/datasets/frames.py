"""Conversion of a table with one row per time step to transitions."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from gymnasium import spaces

from sb3_accelq.datasets import space_inference, timestamps
from sb3_accelq.datasets.cells import ParsedColumn, factorize_text, parse_column, parse_numbers, validate_cells
from sb3_accelq.datasets.columns import Transitions
from sb3_accelq.datasets.schema import Schema, stack_columns
from sb3_accelq.datasets.space_inference import Columns, get_fields
from sb3_accelq.spaces.tree import map_leaves

DUPLICATE, CONFLICT = "duplicate of another row", "conflicts with another row of the same time step"
FINAL_STATE, INVALID_SUCCESSOR = "terminal state, merged into the previous step", "the next row is invalid"
EPISODE_END, GAP = "last row of an episode", "last row before a gap"
_MIN_CONFLICT_COUNT = 10  # below which the fraction of conflicting rows says little about the table


class FrameContents(NamedTuple):
    """The arguments of `TransitionDataset`."""

    transitions: Transitions
    observation_space: spaces.Space
    action_space: spaces.Space
    schema: Schema
    dropped_rows: dict[str, np.ndarray]


class _Timeline(NamedTuple):
    """The distinct rows, sorted by episode and time. Each array has one entry for each of them."""

    rows: np.ndarray  # positions in the table
    is_last: np.ndarray  # of its episode
    precedes_gap: np.ndarray
    is_conflicting: np.ndarray
    period: float | None  # in seconds


class _DroppedRows:
    """The first reason for which each row of the table starts no transition."""

    def __init__(self, row_count: int) -> None:
        self.is_kept = np.ones(row_count, bool)
        self.by_reason: dict[str, np.ndarray] = {}

    def add(self, reason: str, rows: np.ndarray) -> None:
        if len(rows := rows[self.is_kept[rows]]):
            self.is_kept[rows] = False
            self.by_reason[reason] = np.union1d(self.by_reason.get(reason, rows[:0]), rows)


def read_frame(
    frame: pd.DataFrame,
    observations: Any,
    actions: Any,
    reward: Any,
    time: Any,
    episode: Any,
    terminated: Any,
    action_space: spaces.Space | None,
    time_format: str | None,
    max_gap: Any,
) -> FrameContents:
    """Implement `TransitionDataset.from_frame`, which documents the parameters.

    :return: the dataset's contents
    """
    if not isinstance(frame, pd.DataFrame):
        raise TypeError(f"frame must be a pandas DataFrame, got a {type(frame).__name__}. Use pandas to read a file.")
    if frame.empty:
        raise ValueError("The table has no rows")
    if time is None and (time_format is not None or max_gap is not None):
        raise ValueError("time_format and max_gap require a time column")
    observed = {each.name: parse_column(each) for each in _get_columns(frame, "observations", observations)}
    applied = {each.name: parse_column(each) for each in _get_columns(frame, "actions", actions)}
    if shared := [name for name in applied if name in observed]:
        raise ValueError(
            f"The columns {shared} are in both observations and actions, but the policy cannot read its own output. "
            "To observe the previous action, add it as a shifted column."
        )
    outcomes = {} if callable(reward) else {reward: ParsedColumn(parse_numbers(_get_column(frame, "reward", reward)))}
    flags = np.zeros(len(frame))
    if terminated is not None:
        flags = parse_numbers(column := _get_column(frame, "terminated", terminated))
        validate_cells(column, np.isin(flags, (0, 1)) | np.isnan(flags), "be True, False, 0 or 1")
        outcomes[terminated] = ParsedColumn(flags)
    values = {name: column.values for name, column in (outcomes | observed | applied).items()}
    for name, array in values.items():
        _validate_missing_fraction(f"Column {name!r}", array)

    dropped = _DroppedRows(len(frame))
    timeline = _sort_rows(frame, time, episode, values.values(), dropped, time_format, max_gap)
    rows = timeline.rows
    rewards = _compute_rewards(frame.iloc[rows], reward) if callable(reward) else outcomes[reward].values[rows]
    missing = {f"missing or infinite {name!r}": np.isnan(array[rows]) for name, array in values.items()}
    missing |= {"missing or infinite reward": np.isnan(rewards)} if callable(reward) else {}
    has_observation = ~np.any([np.isnan(column.values[rows]) for column in observed.values()], 0)
    steps, rewards, is_terminal, is_truncated = _link_rows(
        timeline, missing, has_observation, rewards, flags[rows] == 1, dropped
    )

    observation_space = space_inference.infer_observation_space(observed)
    if action_space is None:
        action_space = space_inference.infer_action_space(applied)
    else:
        space_inference.validate_action_space(
            action_space, applied, pd.concat(_get_columns(frame, "", actions), axis=1)
        )
    transitions = Transitions(
        _gather_rows(observed, rows[steps], observation_space),
        _gather_rows(applied, rows[steps], action_space),
        rewards,
        _gather_rows(observed, rows[steps + ~is_terminal], observation_space),
        is_terminal,
        is_truncated,
    )
    schema = Schema(get_fields(observed), get_fields(applied), timeline.period)
    return FrameContents(transitions, observation_space, action_space, schema, dropped.by_reason)


def _get_column(frame: pd.DataFrame, parameter: str, name: Any) -> pd.Series:
    if not pd.api.types.is_hashable(name):
        raise TypeError(f"{parameter} must be a column name, got a {type(name).__name__}")
    if (count := frame.columns.tolist().count(name)) == 1:
        return frame[name]
    if count == 0 and name is not None and name in frame.index.names:
        return pd.Series(frame.index.get_level_values(name), frame.index, name=name)
    raise ValueError(f"{parameter} names {name!r}, but the table has {count} such columns among {list(frame.columns)}")


def _get_columns(frame: pd.DataFrame, parameter: str, names: Any) -> list[pd.Series]:
    if isinstance(names, set | frozenset | pd.DataFrame):
        raise TypeError(f"{parameter} must be a list of column names, got a {type(names).__name__}")
    names = list(names) if pd.api.types.is_list_like(names) else [names]
    columns = [_get_column(frame, parameter, name) for name in names]
    if not names or len(set(names)) < len(names):
        raise ValueError(f"{parameter} must name at least one column, and each only once, got {names}")
    return columns


def _validate_missing_fraction(description: str, values: np.ndarray) -> None:
    if (fraction := np.isnan(values).mean()) > 0.5:
        raise ValueError(
            f"{description} is missing or infinite in {fraction:.0%} of the rows. If a blank means "
            "'unchanged' or 0, fill it in, as with ffill() or fillna(0). Otherwise remove those rows."
        )


def _number_episodes(columns: list[pd.Series]) -> np.ndarray:
    """Number the episodes in sorted order, so that the result doesn't depend on the row order. NaN marks no episode."""
    keys = {}
    for index, column in enumerate(columns):
        codes, text = factorize_text(column)
        ranks = pd.factorize(column, sort=True)[0] if column.dtype.kind != "O" else pd.factorize(text, True)[0][codes]
        keys[index] = np.where(ranks < 0, np.nan, ranks)
    return pd.DataFrame(keys).groupby(list(keys)).ngroup().to_numpy(np.float64)


def _sort_rows(
    frame: pd.DataFrame,
    time: Any,
    episode: Any,
    columns: Iterable[np.ndarray],
    dropped: _DroppedRows,
    time_format: str | None,
    max_gap: Any,
) -> _Timeline:
    """Sort the rows, remove duplicates, and find the gaps and the rows that share a time step."""
    episodes = np.zeros(len(frame)) if episode is None else _number_episodes(_get_columns(frame, "episode", episode))
    if time is not None:
        times, is_seconds = timestamps.parse_times(_get_column(frame, "time", time), time_format)
    elif isinstance(frame.index, pd.DatetimeIndex):
        times, is_seconds = timestamps.parse_times(frame.index.to_series())
    else:
        times, is_seconds = pd.Series(episodes).groupby(episodes).cumcount().to_numpy(np.float64), False
    for parameter, array in (("episode", episodes), ("time", times)):
        _validate_missing_fraction(f"The {parameter}", array)
        dropped.add(f"missing {parameter}", np.flatnonzero(np.isnan(array)))
    rows = np.lexsort((times, episodes))
    rows = rows[dropped.is_kept[rows]]

    previous, repeated = rows[:-1], rows[1:]
    for array in (times, episodes, *columns):
        is_equal = (array[previous] == array[repeated]) | (np.isnan(array[previous]) & np.isnan(array[repeated]))
        previous, repeated = previous[is_equal], repeated[is_equal]
    dropped.add(DUPLICATE, repeated)
    rows = rows[dropped.is_kept[rows]]

    is_last = np.diff(episodes[rows], append=np.nan) != 0
    intervals = np.where(is_last, np.nan, np.diff(times[rows], append=np.nan))
    period = timestamps.estimate_period(intervals)
    min_gap, longest = 0.0, np.inf
    if max_gap is not None:
        longest = timestamps.parse_max_gap(max_gap, is_seconds)
    elif period is not None:
        timestamps.validate_period(period, intervals, episodes[rows], frame.index[rows])
        min_gap, longest = period * (1 - timestamps.PERIOD_TOLERANCE), period * (1 + timestamps.PERIOD_TOLERANCE)
    # Nothing says which of two rows in one time step is right, as in the repeated hour of a local clock.
    is_too_close = (intervals == 0) | (intervals < min_gap)
    is_conflicting = is_too_close | np.roll(is_too_close, 1)
    if is_conflicting.sum() > max(len(rows) / 2, min(_MIN_CONFLICT_COUNT, len(rows) - 1)):
        first, second = frame.index[rows[np.argmax(is_too_close) + np.arange(2)]]
        raise ValueError(
            f"{is_conflicting.mean():.0%} of the rows share their time step with a different row, as rows {first} and "
            f"{second} do. If the table has several machines or runs, set episode to the column that identifies them. "
            "Otherwise the times are too coarse to order the rows."
        )
    return _Timeline(rows, is_last, intervals > longest, is_conflicting, period if is_seconds else None)


def _compute_rewards(frame: pd.DataFrame, function: Callable[[pd.DataFrame], Any]) -> np.ndarray:
    index, result = frame.index, function(frame)
    if np.shape(result) != (len(index),):
        raise ValueError(f"The reward function must return shape ({len(index)},), got {np.shape(result)}")
    if not isinstance(result, pd.Series):
        result = pd.Series(result, index)
    elif not result.index.equals(index):
        if not (result.index.is_unique and index.is_unique and index.isin(result.index).all()):
            raise ValueError("The reward function must return an array, or a Series with the index of its argument")
        result = result.reindex(index)
    _validate_missing_fraction("The reward function's result", rewards := parse_numbers(result.rename("reward")))
    return rewards


def _link_rows(
    timeline: _Timeline,
    missing: dict[str, np.ndarray],
    has_observation: np.ndarray,
    rewards: np.ndarray,
    is_terminal: np.ndarray,
    dropped: _DroppedRows,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the timeline's indices that start a transition, with their rewards, terminations and truncations.

    The last row is never linked, so no value that `np.roll` wraps around has an effect.
    """
    rows, is_conflicting = timeline.rows, timeline.is_conflicting
    is_complete = ~np.any(list(missing.values()), 0) & ~is_conflicting
    is_linked = ~(timeline.is_last | timeline.precedes_gap | is_terminal)
    # A terminal row that is no step itself records the outcome of the previous step, often with its penalty.
    is_final_state = is_terminal & ~is_complete & ~is_conflicting & np.roll(is_linked & is_complete, 1)
    rewards = rewards + np.roll(np.where(is_final_state, np.nan_to_num(rewards), 0), -1)
    is_terminal = is_terminal | np.roll(is_final_state, -1)

    dropped.add(CONFLICT, rows[is_conflicting])
    dropped.add(FINAL_STATE, rows[is_final_state])
    dropped.add(EPISODE_END, rows[timeline.is_last & ~is_terminal])
    dropped.add(GAP, rows[timeline.precedes_gap & ~is_terminal])
    for reason, is_missing in missing.items():
        dropped.add(reason, rows[is_missing])
    dropped.add(INVALID_SUCCESSOR, rows[np.roll(~has_observation | is_conflicting, -1) & ~is_terminal])
    if not (is_step := dropped.is_kept[rows]).any():
        counts = {reason: len(positions) for reason, positions in dropped.by_reason.items()}
        raise ValueError(f"The table has no two consecutive valid rows. Dropped rows: {counts}")
    is_truncated = ~is_terminal & ~np.roll(is_step, -1)
    return np.flatnonzero(is_step), rewards[is_step], is_terminal[is_step], is_truncated[is_step]


def _gather_rows(columns: Columns, rows: np.ndarray, space: spaces.Space) -> Any:
    batch = stack_columns(get_fields(columns), {name: column.values[rows] for name, column in columns.items()}, space)
    return map_leaves(lambda leaf, array: array.astype(leaf.dtype, copy=False), space, batch)
