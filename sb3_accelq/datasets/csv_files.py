"""Reading of a CSV log for the `fit` command. Errors name the command's options."""

import csv
import warnings
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import TextIO

import pandas as pd

_SEPARATORS = ",;\t|"
_MAX_HEADER_LINE = 100
_MISSING_VALUES = ("", "NaN", "nan", "N/A", "#N/A", "NULL", "null")  # pandas would add "None", a common category


def read_csv(
    path: Path,
    names: Sequence[str],
    text_names: Sequence[str] = (),
    encoding: str = "utf-8-sig",
    decimal: str = ".",
    missing_values: Sequence[str] = (),
) -> pd.DataFrame:
    """Read a log. Its header is the first line that has all `names`, which also determines the separator.

    :param path: the file
    :param names: the required columns
    :param text_names: columns that must not be converted to numbers
    :param encoding: the file's text encoding
    :param decimal: its decimal separator
    :param missing_values: further cells that denote a missing value
    :return: the table without its empty rows, indexed by the row numbers that a spreadsheet shows
    """
    try:
        with path.open(encoding=encoding) as file, warnings.catch_warnings():
            warnings.simplefilter("error", pd.errors.ParserWarning)  # pandas would discard a row's surplus fields
            line_number, separator, header = _read_header(file, names)
            frame = pd.read_csv(
                file,
                sep=separator,
                decimal=decimal,
                header=None,
                names=range(len(header)),
                index_col=False,
                dtype={header.index(name): str for name in text_names},
                keep_default_na=False,
                na_values=[*_MISSING_VALUES, *missing_values],
                skipinitialspace=True,
                skip_blank_lines=False,
                low_memory=False,
            )
    except UnicodeError as error:
        raise ValueError(
            f"{path} is not text in the encoding {encoding} ({error}). Pass --encoding, such as utf-16 or cp1252, or "
            "save the table as a UTF-8 CSV file."
        ) from None
    except (pd.errors.ParserError, pd.errors.ParserWarning, csv.Error) as error:
        raise ValueError(
            f"{path} has an unclosed quote, or a row with more fields than its header. Quote each value that contains "
            f"the separator. Counting lines from below the header: {error}"
        ) from None
    frame.columns, frame.index = pd.Index(header), frame.index + line_number + 1
    if decimal != ".":
        _validate_decimal_separator(frame[[name for name in dict.fromkeys(names) if name not in text_names]], decimal)
    return frame.dropna(how="all")


def _read_header(file: TextIO, names: Sequence[str]) -> tuple[int, str, list[str]]:
    """Advance past the header, and return its line number, its separator and its fields."""
    closest: list[str] = []
    for line_number, line in enumerate(islice(file, _MAX_HEADER_LINE), 1):
        if "\0" in line:
            raise UnicodeError("it has NUL characters")
        for separator in _SEPARATORS:
            fields = [field.strip() for field in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
            if set(names) <= set(fields):
                return line_number, separator, fields
            closest = max(closest, fields, key=lambda each: (len(set(names).intersection(each)), len(each)))
    missing = [name for name in dict.fromkeys(names) if name not in closest]
    raise ValueError(
        f"{file.name} has no columns {missing}. " + (f"Its header is {closest}." if closest else "It is empty.")
    )


def _validate_decimal_separator(frame: pd.DataFrame, decimal: str) -> None:
    """Pandas leaves "1.234" as text, which would later be parsed with a decimal point."""
    for name, column in frame.select_dtypes(exclude=["number", "bool"]).items():
        if (is_ambiguous := column.astype(str).str.fullmatch(r"\s*[-+]?\d*\.\d+\s*", na=False)).any():
            row = is_ambiguous.idxmax()
            raise ValueError(
                f"Column {name!r} has {column[row]!r} in row {row}, but --decimal is {decimal!r}. "
                "Remove the thousands separators, or correct --decimal."
            )
