"""Read a table's columns as the features that a policy already has."""

from collections.abc import Collection, Iterable, Iterator, Mapping

import polars as pl

from nextbest.errors import InputError, counted, listing, suggestion
from nextbest.progress import note
from nextbest.tables.columns import Columns, flag
from nextbest.tables.kinds import KIND_FLAGS, KINDS, Kind
from nextbest.tables.layout import ROW
from nextbest.tables.limits import MOST_COLUMNS
from nextbest.tables.printed import decoded, places, printed_columns
from nextbest.tables.survey import survey
from nextbest.tables.table import Table, fold


def find_features(table: Table, kinds: Mapping[str, Kind], *whole: str | None) -> Table:
    """The table with its structs flattened, and each feature under the name that it has here."""
    nested = [name for name, kind in kinds.items() if KINDS[kind].is_nested]
    kept = [name for name in (*nested, *whole) if name]
    table = table.flattened(map(table.find, kept))
    needed = [table.find(name) or name for name in kinds]
    vectors, structs = printed_columns(table, needed, set(map(table.find, kept)))
    table = table.with_columns([*map(places, vectors), *(decoded(table, n) for n in structs)])
    table = table.flattened(map(table.find, kept))
    table = _with_vectors_spread(table, kinds, vectors, set(map(table.find, kept)))
    found = {name: table.find(name) for name in kinds}
    # Where x and X are both features, neither stands in for the other.
    found = {name: None if own != name and own in kinds else own for name, own in found.items()}
    if lacking := [name for name, own in found.items() if own is None]:
        spare = [n for n in table.schema if n not in found.values() and not n.startswith("@")]
        hint = suggestion(lacking[0], spare)
        raise InputError(
            f"{table.name} lacks {listing(lacking)}, which the policy uses. "
            + (hint if hint.startswith("Did") else "Add each column; its cells may be blank.")
        )
    return table.with_columns(pl.col(str(own)).alias(n) for n, own in found.items() if own != n)


def _with_vectors_spread(
    table: Table, needed: Iterable[str], printed: list[str], whole: set[str | None]
) -> Table:
    """A list of floats is a vector rather than ids: its places are columns, named list.0 and on."""
    for name, dtype in table.schema.items():
        if dtype not in (pl.List, pl.Array) or name in whole:
            continue
        parts = (other.rpartition(".") for other in needed)
        width = max(
            (int(at) + 1 for own, _, at in parts if own == name and at.isdecimal()), default=0
        )
        inner = dtype.inner  # type: ignore[attr-defined]
        if width or name in printed or inner.is_float():
            # Text is left to the survey, which names a cell that is no number.
            cell = pl.col(name).cast(
                pl.List(inner if inner == pl.String else pl.Float64), strict=False
            )
            width = width or table.collect(table.frame.select(cell.list.len().max())).item() or 1
            fields = [str(place) for place in range(min(width, MOST_COLUMNS + 1))]
            table = table.with_columns([cell.list.to_struct(fields=fields)]).flattened(whole)
    return table


def typed_features(
    table: Table, kinds: Mapping[str, Kind], spellings: Mapping[str, str], *whole: str | None
) -> tuple[Table, list[pl.Expr]]:
    """`find_features`, and an expression for each feature in the form of layout.py."""
    wholes = {fold(name).partition(".")[0] for name in kinds}
    kept = [
        name
        for name, dtype in table.schema.items()
        if name.startswith("@keep ")
        or (dtype != pl.Struct and fold(name).partition(".")[0] not in wholes)
    ]
    table = find_features(table, kinds, *kept, *whole)
    readings = survey(table, kinds, spellings)
    for reading in readings.values():
        if reading.warning:
            note(f"warning: {reading.warning}")
    return table, [reading.value.alias(name) for name, reading in readings.items()]


def noting_blanks(
    batches: Iterable[pl.DataFrame], table: Table, names: Collection[str]
) -> Iterator[pl.DataFrame]:
    """Rows without any feature are answered, but they may be a spreadsheet's leftovers."""
    count, first = 0, 0
    for batch in batches:
        if names and all(batch[name].has_nulls() for name in names):
            rows = batch.filter(pl.all_horizontal(pl.col(names).is_null()))[ROW]
            first = rows[0] if len(rows) and not count else first
            count += len(rows)
        yield batch
    if count:
        note(
            f"warning: every feature is blank in {counted(count, 'row')}, first at "
            f"{table.place(first)}. Such rows get an answer too."
        )


def as_given(rows: pl.DataFrame, kinds: Mapping[str, Kind]) -> pl.DataFrame:
    """Features in the form of layout.py, with booleans and dates as such again."""
    others = [name for name in rows.columns if name not in kinds]
    return rows.select(
        *(KINDS[kind].native(pl.col(name)) for name, kind in kinds.items()), *others
    ).drop(others)


def declared_kinds(table: Table, columns: Columns, strict: bool = True) -> dict[str, Kind]:
    """Return the kind of each column that --categorical or another flag of a kind names.

    If `strict`, a pattern that matches no column is refused.
    """
    kinds: dict[str, Kind] = {}
    for role, kind in KIND_FLAGS.items():
        patterns = getattr(columns, role)
        names = table.matching(patterns, flag(role)) if strict else table.matches(patterns)
        kinds |= dict.fromkeys(names, kind)
    return kinds
