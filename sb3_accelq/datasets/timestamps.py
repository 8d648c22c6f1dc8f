"""Parsing of a time column, and classification of the intervals between rows."""

import warnings
from datetime import timedelta
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from sb3_accelq.checks import parse_float
from sb3_accelq.datasets.cells import factorize_text, validate_cells

PERIOD_TOLERANCE = 0.5  # an interval within this fraction of the period is one step
_MIN_INTERVAL_COUNT = 10  # from which an episode's own period is estimated
_TIME_OF_DAY_FORMATS = ("%H:%M:%S", "%H:%M:%S.%f", "%H:%M", "%I:%M:%S %p", "%I:%M %p")
_DATE_FORMATS = ("%m/%d/%Y", "%d/%m/%Y", "%m/%d/%y", "%d/%m/%y", "%d.%m.%y")
_FORMAT_ADVICE = "Set the time format, such as '%d/%m/%Y %H:%M:%S'."


class Times(NamedTuple):
    """A parsed time column.

    :param values: (row_count,) float64 time since the earliest row, with NaN for each missing value
    :param is_seconds: whether the unit is seconds. A numeric column keeps its own unit.
    """

    values: np.ndarray
    is_seconds: bool


def parse_times(column: pd.Series, time_format: str | None = None) -> Times:
    """Parse a column of timestamps, durations or numbers, or of timestamps or numbers as text.

    :param column: the column
    :param time_format: a `strptime` format, or None to infer one that is unambiguous
    :return: the times
    """
    if column.dtype.kind in "Mm":
        return Times(_convert_to_seconds(column), True)
    if column.dtype.kind in "iuf" and time_format is None:
        return Times(_subtract_minimum(column), False)
    codes, text = factorize_text(column.convert_dtypes() if column.dtype.kind == "f" else column)
    if text.isna().all():
        return Times(np.full(len(column), np.nan), False)
    first = text.dropna().iloc[0]
    if time_format is None and pd.notna(pd.to_numeric(first, errors="coerce")):
        numbers = pd.to_numeric(text, errors="coerce", dtype_backend="numpy_nullable")
        validate_cells(column, (numbers.notna() | text.isna()).to_numpy()[codes], f"hold numbers, like {first!r}")
        return Times(_subtract_minimum(numbers)[codes], False)
    formats = [time_format] if time_format else _list_formats(first)
    candidates = [_convert_to_seconds(pd.to_datetime(text, format=each, utc=True, errors="coerce")) for each in formats]
    failures = [np.isnan(seconds) & text.notna().to_numpy() for seconds in candidates]
    best = int(np.argmin([failure.sum() for failure in failures]))
    validate_cells(column, ~failures[best][codes], f"hold times in one format ({formats[best]})", _FORMAT_ADVICE)
    for other, seconds, failure in zip(formats, candidates, failures, strict=True):
        if not failure.any() and not np.array_equal(seconds, candidates[best], equal_nan=True):
            raise ValueError(
                f"Column {column.name!r} is ambiguous: times such as {first!r} match both {formats[best]!r} and "
                f"{other!r}. Set the time format to one of them."
            )
    return Times(candidates[best][codes], True)


def parse_max_gap(max_gap: Any, is_seconds: bool) -> float:
    """Convert the argument `max_gap` to the unit of the times.

    :param max_gap: a number, or for timestamps also a duration such as "5min"
    :param is_seconds: whether the times are timestamps
    :return: the longest interval that is one step
    """
    is_number = isinstance(max_gap, str) and pd.notna(pd.to_numeric(max_gap, errors="coerce"))
    if is_seconds and isinstance(max_gap, str | timedelta | np.timedelta64) and not is_number:
        duration = pd.to_timedelta(max_gap, errors="coerce")
        max_gap = max_gap if pd.isna(duration) else duration.total_seconds()
    return parse_float("max_gap", max_gap, 0, open_low=True)


def estimate_period(intervals: np.ndarray) -> float | None:
    """Estimate the sampling period.

    :param intervals: (row_count,) time to the episode's next row, or NaN
    :return: the lower median of the positive intervals, or None if there are none
    """
    positive = intervals[intervals > 0]
    return float(np.quantile(positive, 0.5, method="lower")) if len(positive) else None


def validate_period(period: float, intervals: np.ndarray, episodes: np.ndarray, labels: pd.Index) -> None:
    """Raise if the rows have no common period, because gap detection would then discard much of the table.

    :param period: the result of `estimate_period`
    :param intervals: (row_count,) time to the episode's next row, or NaN
    :param episodes: (row_count,) episode index of each row
    :param labels: (row_count,) the rows' labels
    """
    advice = "Resample the table, or set max_gap to treat every interval up to that length as one step."
    positive = pd.Series(intervals)[intervals > 0]
    is_regular = (positive / period - 1).abs() <= PERIOD_TOLERANCE
    groups = is_regular.groupby(episodes[intervals > 0])
    fractions = groups.mean()[groups.size() >= _MIN_INTERVAL_COUNT]
    if (fractions < 0.5).any():
        is_in_episode = episodes == fractions.idxmin()
        raise ValueError(
            f"The table has no regular period: its median interval is {period:g}, but {1 - fractions.min():.0%} of "
            f"the intervals in the episode that starts at row {labels[is_in_episode][0]} differ from that by more than "
            f"{PERIOD_TOLERANCE:.0%}. If it has several machines, set episode to their column. {advice}"
        )


def _list_formats(example: str) -> list[str]:
    """List the formats that match one timestamp."""

    def is_match(time_format: str) -> bool:
        return pd.notna(pd.to_datetime(example, format=time_format, errors="coerce"))

    if is_match("ISO8601"):
        return ["ISO8601"]
    with warnings.catch_warnings(action="ignore"):  # pandas warns if it overrides `dayfirst`
        guesses = [guess_datetime_format(example, dayfirst) for dayfirst in (False, True)]
    # Pandas guesses no two-digit years, and not every 12-hour time.
    combinations = [f"{date} {time}" for date in _DATE_FORMATS for time in _TIME_OF_DAY_FORMATS]
    formats = dict.fromkeys([*guesses, *combinations, *_DATE_FORMATS, *_TIME_OF_DAY_FORMATS])
    return [each for each in formats if each and not each.startswith("%Y/%d") and is_match(each)] or ["ISO8601"]


def _convert_to_seconds(times: pd.Series) -> np.ndarray:
    if times.isna().all():
        return np.full(len(times), np.nan)
    return ((times - times.min()) / pd.Timedelta(seconds=1)).to_numpy(np.float64, na_value=np.nan)


def _subtract_minimum(numbers: pd.Series) -> np.ndarray:
    """Subtract before the conversion to float64, which would round nanoseconds since 1970."""
    numbers = numbers.replace([np.inf, -np.inf], np.nan) if numbers.dtype.kind == "f" else numbers
    numbers = numbers.astype("Float64" if numbers.dtype.kind == "f" else "Int64")
    return (numbers - numbers.min()).to_numpy(np.float64, na_value=np.nan)
