"""Results as frames, and as the HTML that a notebook shows."""

from collections.abc import Iterable, Mapping
from html import escape
from typing import Any, Literal

import polars as pl

from nextbest.errors import InputError

Output = Literal["polars", "pandas"]

MOST_SHOWN = 40  # rows of a table


def check_output(output: str) -> None:
    if output not in ("polars", "pandas"):
        raise InputError(f'output is {output!r}, but it must be "polars" or "pandas".')


def as_output(frame: pl.DataFrame, output: Output, asked: Any = None) -> Any:
    """With the index of `asked`, if both are pandas frames. Polars' own way needs PyArrow."""
    check_output(output)
    if output == "polars":
        return frame
    try:
        import pandas
    except ImportError:
        raise InputError('output="pandas" needs pandas. Run: pip install pandas') from None

    def cells(column: pl.Series) -> Any:
        if column.dtype.is_nested() or (column.has_nulls() and not column.dtype.is_float()):
            return pandas.Series(column.to_list(), dtype=object)  # whole numbers stay whole
        return column.to_list() if column.dtype == pl.Datetime else column.to_numpy()

    converted = pandas.DataFrame({column.name: cells(column) for column in frame})
    return converted.set_axis(asked.index) if isinstance(asked, pandas.DataFrame) else converted


def as_tables(records: Mapping[str, list[dict[str, Any]]], output: Output) -> dict[str, Any]:
    """A frame for each list that is not empty."""
    check_output(output)
    return {
        name: as_output(pl.DataFrame(rows, infer_schema_length=None), output)
        for name, rows in records.items()
        if rows
    }


def as_html(title: str, said: Iterable[str], tables: Mapping[str, pl.DataFrame]) -> str:
    """It takes the notebook's own style. Dollar signs would otherwise be typeset."""
    parts = [f"<h3>{escape(title)}</h3>", *(f"<p>{escape(each)}</p>" for each in said if each)]
    for name, frame in tables.items():
        rows = [_row("th", frame.columns), *(_row("td", r) for r in frame.head(MOST_SHOWN).rows())]
        more = f", the first {MOST_SHOWN} of {len(frame):,}" * (len(frame) > MOST_SHOWN)
        parts.append(f"<h4>{escape(name)}{more}</h4><table>{''.join(rows)}</table>")
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _row(tag: str, cells: Iterable[Any]) -> str:
    texts = (f"{c:,.4g}" if isinstance(c, float) else "" if c is None else str(c) for c in cells)
    return "<tr>" + "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts) + "</tr>"
