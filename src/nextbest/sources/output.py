"""Answers as a pandas frame, for callers who work in pandas."""

from typing import Any

import polars as pl

from nextbest.errors import InputError


def check_output(output: str) -> None:
    if output not in ("polars", "pandas"):
        raise InputError(f'output is {output!r}, but it must be "polars" or "pandas".')


def to_pandas(answers: pl.DataFrame, asked: Any = None) -> Any:
    """With the index of `asked`, if that is a pandas frame. Polars' own way needs PyArrow."""
    try:
        import pandas
    except ImportError:
        raise InputError('output="pandas" needs pandas. Run: pip install pandas') from None

    def cells(column: pl.Series) -> Any:
        if column.dtype.is_nested() or (column.has_nulls() and not column.dtype.is_float()):
            return pandas.Series(column.to_list(), dtype=object)  # whole numbers stay whole
        return column.to_numpy() if column.dtype != pl.Datetime else column.to_list()

    frame = pandas.DataFrame({column.name: cells(column) for column in answers})
    return frame.set_axis(asked.index) if isinstance(asked, pandas.DataFrame) else frame
