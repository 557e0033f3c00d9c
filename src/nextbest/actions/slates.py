"""What a logged slate and its click must be like."""

import polars as pl

from nextbest.actions.candidates import forbid_repeats
from nextbest.tables.columns import Columns
from nextbest.tables.limits import MOST_SHOWN
from nextbest.tables.table import Table


def check_slates(table: Table, columns: Columns, shown: pl.Expr, clicked: pl.Expr) -> None:
    """Both are lists of texts."""
    table.forbid(
        table.frame,
        shown.list.len() > MOST_SHOWN,
        f'"{columns.action}" shows more than {MOST_SHOWN} items, the limit. Keep the first ones.',
    )
    forbid_repeats(table, str(columns.action), shown, "a slate shows each item once")
    table.forbid(
        table.frame,
        clicked.list.len() > 1,
        f'"{columns.clicked}" lists several items, but at most one is taken. Keep the first.',
    )
    table.forbid(
        table.frame,
        clicked.list.set_difference(shown.fill_null([])).list.len() > 0,
        f'"{columns.clicked}" is "<cell>", which "{columns.action}" did not show. '
        "Name an item of the slate, or leave the cell empty where none was taken.",
        cell=clicked.list.first(),
    )
