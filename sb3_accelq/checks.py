"""Parsing and validation of scalar hyperparameters."""

import difflib
import math
from collections.abc import Iterable
from typing import Any

import numpy as np


def parse_float(
    name: str,
    value: Any,
    low: float = -math.inf,
    high: float = math.inf,
    *,
    open_low: bool = False,
    open_high: bool = False,
) -> float:
    """Convert a value to a float within an interval.

    :param name: parameter name for error messages
    :param value: a number or a numeric string, as YAML reads `2e-1` as a string
    :param low: lower bound
    :param high: upper bound
    :param open_low: whether to exclude `low`
    :param open_high: whether to exclude `high`
    :return: the parsed value
    """
    try:
        parsed = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError):
        parsed = math.nan
    is_above_low = parsed > low if open_low else parsed >= low
    is_below_high = parsed < high if open_high else parsed <= high
    if not (is_above_low and is_below_high):
        interval = f"{'(' if open_low else '['}{low:g}, {high:g}{')' if open_high else ']'}"
        raise ValueError(f"{name} must be a number in {interval}, not {value!r}")
    return parsed


def parse_int(name: str, value: Any, low: float = 0) -> int:
    """Convert a value to an integer with a lower bound.

    :param name: parameter name for error messages
    :param value: an integral number or numeric string, such as `1e5`
    :param low: inclusive lower bound
    :return: the parsed value
    """
    parsed = parse_float(name, value, low)
    if not parsed.is_integer():
        raise ValueError(f"{name} must be an integer, not {value!r}")
    return int(parsed)


def parse_bool(name: str, value: Any) -> bool:
    """Convert a value to a boolean.

    :param name: parameter name for error messages
    :param value: a boolean, 0, 1, or "true" or "false" in any case
    :return: the parsed value
    """
    if isinstance(value, str) and value.strip().lower() in ("true", "false"):
        return value.strip().lower() == "true"
    if isinstance(value, int | np.integer | np.bool_) and value in (0, 1):
        return bool(value)
    raise ValueError(f"{name} must be True or False, not {value!r}")


def get_spelling_hint(name: str, known: Iterable[str]) -> str:
    """Suggest the closest valid name.

    :param name: the unknown name
    :param known: the valid names
    :return: a sentence to append to an error message, or an empty string
    """
    matches = difflib.get_close_matches(name, known, n=1)
    return f" Did you mean {matches[0]!r}?" if matches else ""
