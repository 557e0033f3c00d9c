"""Read a table's columns as the features that a policy already has."""

from collections.abc import Mapping

import polars as pl

from nextbest.errors import InputError, listing, suggestion
from nextbest.logs.layout import Kind
from nextbest.logs.survey import survey
from nextbest.logs.table import Table


def find_features(table: Table, kinds: Mapping[str, Kind], *whole: str | None) -> Table:
    """The table with its structs flattened, and each feature under the name that it has here."""
    maps = [name for name, kind in kinds.items() if kind == "map"]
    table = table.flattened(table.find(name) for name in (*maps, *whole) if name)
    found = {name: table.find(name) for name in kinds}
    if lacking := [name for name, own in found.items() if own is None]:
        spare = [n for n in table.schema if n not in found.values() and not n.startswith("@")]
        hint = suggestion(lacking[0], spare)
        raise InputError(
            f"{table.name} lacks {listing(lacking)}, which the policy uses. "
            + (hint if hint.startswith("Did") else "Add each column; its cells may be blank.")
        )
    return table.with_columns(pl.col(str(own)).alias(n) for n, own in found.items() if own != n)


def typed_features(
    table: Table, kinds: Mapping[str, Kind], spellings: Mapping[str, str], *whole: str | None
) -> tuple[Table, list[pl.Expr]]:
    """`find_features`, and an expression for each feature in the form of layout.py."""
    kept = [name for name in table.schema if name.startswith("@keep ")]
    table = find_features(table, kinds, *kept, *whole)
    readings = survey(table, kinds, spellings)
    return table, [reading.value.alias(name) for name, reading in readings.items()]
