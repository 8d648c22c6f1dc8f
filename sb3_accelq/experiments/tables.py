"""Formatting of numbers and Markdown tables."""

from collections.abc import Iterable, Sequence

import numpy as np


def format_number(number: float, digits: int = 4) -> str:
    """Format a number in positional notation with thousands separators, such as 59,320 or 0.0001234.

    :param number: the value, which may be infinite or NaN
    :param digits: number of significant digits
    :return: the formatted number
    """
    if not np.isfinite(number):
        return str(number)
    text = np.format_float_positional(abs(number), digits, fractional=False, trim="-")
    integer_part, point, fractional_part = text.partition(".")
    return f"{'-' if number < 0 else ''}{int(integer_part):,}{point}{fractional_part}"


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Format a Markdown table, escaping pipes and replacing newlines in its cells.

    :param header: column names
    :param rows: cell values, which are converted with `str`
    :return: the table, with a trailing newline
    """
    lines = [header, ["---"] * len(header), *rows]
    cells = ((str(cell).replace("|", "\\|").replace("\n", " ") for cell in line) for line in lines)
    return "".join(f"| {' | '.join(line)} |\n" for line in cells)
