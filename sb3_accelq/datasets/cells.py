"""Parsing of a DataFrame's columns as numbers or categories. Errors name the column, the row's label and the value."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

MAX_INFERRED_CATEGORIES = 100  # more distinct strings are probably identifiers or timestamps
_BOOLEAN_STRINGS = {"false": "0", "true": "1"}
_MISSING_STRINGS = ["nan", "na", "n/a", "#n/a", "null", "none"]  # only among numbers: a category can be "None"
_FORMATTED_NUMBER = r"\W*\d[\d\W]*(?:[^\W\d]{1,4}\W*)?"  # such as "21,5", "$3", "45 %" or "21.5 °C"


class ParsedColumn(NamedTuple):
    """A column as numbers.

    :param values: (row_count,) float64 numbers or category codes, with NaN for each missing or infinite value
    :param categories: the labels in the order of their codes, or None for a numeric column
    """

    values: np.ndarray
    categories: list[Any] | None = None


def parse_column(column: pd.Series) -> ParsedColumn:
    """Parse a column as categories if it has the category dtype or only non-numeric text, and otherwise as numbers.

    :param column: the column
    :return: the values. Inferred categories are sorted, and declared ones keep their order.
    """
    if isinstance(column.dtype, pd.CategoricalDtype):
        codes = column.cat.codes.to_numpy()
        return ParsedColumn(np.where(codes < 0, np.nan, codes), column.cat.categories.tolist())
    if column.dtype.kind != "O":
        return ParsedColumn(parse_numbers(column))
    codes, text = factorize_text(column)
    labels = text.dropna().drop_duplicates()
    if labels.empty or _convert_text(labels).notna().any() or labels.str.fullmatch(_FORMATTED_NUMBER).mean() > 0.5:
        return ParsedColumn(parse_numbers(column))
    if len(labels) > MAX_INFERRED_CATEGORIES:
        raise ValueError(
            f"Column {column.name!r} has {len(labels):,} distinct strings, such as {labels.iloc[0]!r}. Convert it to "
            f"numbers, or declare it categorical if it really has more than {MAX_INFERRED_CATEGORIES} categories."
        )
    spellings = labels.str.normalize("NFKC").str.casefold().str.strip(".\0")
    if (is_repeated := spellings.duplicated()).any():
        raise ValueError(
            f"Column {column.name!r} spells one category in several ways: "
            f"{labels[spellings == spellings[is_repeated].iloc[0]].tolist()!a}. Use one spelling, or declare the "
            "column categorical if they do differ."
        )
    ranks, categories = pd.factorize(text, sort=True)
    return ParsedColumn(np.where(ranks < 0, np.nan, ranks)[codes], categories.tolist())


def parse_numbers(column: pd.Series) -> np.ndarray:
    """Parse a column of numbers or booleans, or of either as text.

    :param column: the column
    :return: (row_count,) float64, with NaN for each missing or infinite value
    """
    if column.dtype.kind in "biuf":
        values = column.to_numpy(np.float64, na_value=np.nan)
    elif column.dtype.kind == "O":
        codes, text = factorize_text(column)
        numbers = _convert_text(text)
        is_valid = numbers.notna() | text.isna() | text.str.lower().isin(_MISSING_STRINGS)
        validate_cells(
            column,
            is_valid.to_numpy()[codes],
            "hold numbers",
            "If that is a number, set the decimal separator, or remove its unit or thousands separator. "
            "Otherwise mark it as missing, or declare the column categorical.",
        )
        values = numbers.to_numpy(np.float64, na_value=np.nan)[codes]
    else:
        raise ValueError(
            f"Column {column.name!r} has the dtype {column.dtype}. Derive real numbers from it, such as the hour."
        )
    values = np.where(np.isfinite(values), values, np.nan)
    is_too_large = np.abs(values) > np.finfo(np.float32).max
    validate_cells(column, ~is_too_large, "be finite as float32", "Mark such values as missing.")
    return values


def factorize_text(column: pd.Series) -> tuple[np.ndarray, pd.Series]:
    """Convert each distinct cell to text, so that it is parsed only once.

    :param column: the column
    :return: (row_count,) positions in the second result, and the stripped text, with NaN for missing and blank cells
    """
    try:
        codes, cells = pd.factorize(column)
    except TypeError:
        raise ValueError(f"Column {column.name!r} holds arrays or lists: give each element its own column") from None
    return codes, pd.Series([str(cell).strip() or None for cell in cells.tolist()] + [None], dtype=object)


def validate_cells(column: pd.Series, is_valid: ArrayLike, requirement: str, advice: str = "") -> None:
    """Raise for the first invalid cell.

    :param column: the column
    :param is_valid: (row_count,) bool
    :param requirement: completes "The column must"
    :param advice: a sentence to append
    """
    if not np.all(is_valid):
        ((label, value),) = column.iloc[[np.argmin(is_valid)]].to_dict().items()
        raise ValueError(f"Column {column.name!r} must {requirement}, but row {label} has {value!r}. {advice}".strip())


def _convert_text(text: pd.Series) -> pd.Series:
    return pd.to_numeric(text.str.lower().replace(_BOOLEAN_STRINGS), errors="coerce")
