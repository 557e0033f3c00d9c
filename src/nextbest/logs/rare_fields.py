"""The key of a JSON field is data too: {"ann@example.org": "spouse"} must not name a feature."""

from collections.abc import Collection
from dataclasses import replace

import polars as pl

from nextbest.errors import counted
from nextbest.logs.log import Log
from nextbest.logs.privacy import ADDRESS, FEWEST_CUSTOMERS
from nextbest.tables.layout import EPISODE, UNIT
from nextbest.tables.table import fold

FEWEST_ROWS = 100  # in a smaller log, an ordinary field may be filled in only a few


def without_rare_fields(log: Log, kept: Collection[str]) -> Log:
    """Fields and requests' keys that few customers fill are dropped, unless they are `kept`."""
    headed = (piece for piece in log.table.pieces if not piece.sparse)
    columns = {name for piece in headed for name in piece.frame.collect_schema()}
    own = set(map(fold, (*columns, *kept)))
    if not (fields := [name for name in log.features if fold(name) not in own]):
        return log
    rare = {name for name in fields if ADDRESS.search(name)}
    if log.size.rows >= FEWEST_ROWS:
        customer = pl.col(UNIT if log.has_units else EPISODE)
        each = (customer.filter(pl.col(n).is_not_null()).n_unique().alias(n) for n in fields)
        counts = log.parts.select(*each).sum().row(0, named=True)
        fewest = min(FEWEST_CUSTOMERS, log.units, max(2, log.units // 4))
        rare |= {name for name in fields if counts[name] < fewest}
    if not rare:
        return log
    note = (
        f"{counted(len(rare), 'field')} of JSON, structs or requests, which few customers fill, "
        "will not be used. To use one, name it in --features."
    )
    return replace(
        log,
        table=replace(log.table, frame=log.table.frame.drop(rare)),
        features={name: kind for name, kind in log.features.items() if name not in rare},
        spellings={name: how for name, how in log.spellings.items() if name not in rare},
        notes=(*log.notes, note),
        warnings=tuple(w for w in log.warnings if not any(f'"{name}"' in w for name in rare)),
    )
