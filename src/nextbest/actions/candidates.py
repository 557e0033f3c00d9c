"""The items that each row chose among: by key, or described in the row itself."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import polars as pl

from nextbest.actions.catalogue import Catalogue
from nextbest.errors import InputError, listing
from nextbest.tables import spellings
from nextbest.tables.layout import EVERY_ACTION, ITEM, ROW
from nextbest.tables.table import Table, find_name, reading

_RECORD = "@record"

Typing = Callable[[Table], Catalogue]  # reads the features of a table of items


@dataclass(frozen=True)
class Candidates:
    catalogue: Catalogue
    available: pl.Expr  # as AVAILABLE holds it
    # From a list of at most so many items' texts to their indices; null for an unknown item.
    indices: Callable[[pl.Expr, int], pl.Expr]


def entry_of(dtype: Any) -> Any:
    """The type of a list's entries, or else the type itself."""
    return getattr(dtype, "inner", dtype)


def holds_records(table: Table, name: str | None) -> bool:
    """Whether a column describes its items in full, in place of naming them."""
    return isinstance(entry_of(table.schema.get(name or "")), pl.Struct)


def listed_by_key(table: Table, column: str | None, catalogue: Catalogue) -> Candidates:
    indices = partial(_lookup, pl.Enum(catalogue.frame.to_series()))
    if column is None:
        return Candidates(catalogue, EVERY_ACTION, indices)
    listed = spellings.items(pl.col(column), table.schema[column]).fill_null([])
    forbid_unknown(table, column, listed, indices(listed))
    return Candidates(catalogue, indices(listed).list.unique(maintain_order=True), indices)


def forbid_unknown(
    table: Table, column: str, texts: pl.Expr, indices: pl.Expr, inline: str | None = None
) -> None:
    """`inline` is the column that describes the items, if one does."""
    home, mend = (f'"{inline}"', "there") if inline else ("the item table", "to --action-features")
    unknown = indices.list.eval(pl.element().is_null())
    table.forbid(
        table.frame,
        unknown.list.any(),
        f'"{column}" names "<cell>", which {home} lacks. Add that item {mend}, or correct the row.',
        cell=texts.list.get(unknown.list.eval(pl.element().arg_true()).list.first()),
    )


def offered_keys(table: Table, *columns: str | None) -> pl.Series:
    """Every item that these columns name."""
    lists = [spellings.items(pl.col(name), table.schema[name]) for name in columns if name]
    each = [table.frame.select(texts.explode().alias(ITEM)).unique() for texts in lists]
    return table.collect(pl.concat(each).drop_nulls().unique()).to_series().sort()


def record_texts(table: Table, column: str, fields: pl.Schema) -> pl.Expr:
    """A cell's records as a list of JSON texts, which are equal where the records are."""
    dtype = table.schema[column]
    own = {field.name for field in entry_of(dtype).fields}

    def text(record: pl.Expr) -> pl.Expr:
        values = [
            (record.struct[name] if name in own else pl.lit(None)).cast(kind).alias(name)
            for name, kind in fields.items()
        ]
        filled = pl.any_horizontal(value.is_not_null() for value in values)
        return pl.when(filled).then(pl.struct(values).struct.json_encode())

    cell = pl.col(column)
    if isinstance(dtype, pl.Struct):
        return pl.concat_list(text(cell)).list.drop_nulls()
    return cell.cast(pl.List(entry_of(dtype))).list.eval(text(pl.element())).list.drop_nulls()


def record_fields(table: Table, *columns: str) -> pl.Schema:
    """The fields of these columns' records, each with a type that fits them all."""
    each = [pl.LazyFrame(schema=entry_of(table.schema[name]).to_schema()) for name in columns]
    with reading(table.name):
        schema = pl.concat(each, how="diagonal_relaxed").collect_schema()
    return pl.Schema(sorted(schema.items()))


def records(table: Table, *columns: str) -> Table:
    """A row for each different record, which keeps the ROW where it first stood."""
    fields = record_fields(table, *columns)
    each = [table.frame.select(ROW, record_texts(table, n, fields).alias(_RECORD)) for n in columns]
    distinct = pl.concat(each).explode(_RECORD).drop_nulls().group_by(_RECORD).min()
    frame = distinct.sort(ROW, _RECORD).with_columns(
        pl.col(_RECORD).str.json_decode(pl.Struct(fields)).struct.unnest()
    )
    return replace(table, frame=frame)


def listed_whole(table: Table, columns: list[str], typing: Typing) -> Candidates:
    """An item is nothing but its record. The first column lists them, and others may add some."""
    found = records(table, *columns)
    catalogue = typing(
        replace(found, frame=table.collect(found.frame).rename({_RECORD: ITEM}).lazy())
    )
    indices = partial(_lookup, pl.Enum(catalogue.frame.to_series()))
    listed = record_texts(table, columns[0], record_fields(table, *columns)).fill_null([])
    return Candidates(catalogue, indices(listed).list.unique(maintain_order=True), indices)


def listed_with_keys(
    table: Table, column: str, key: str, typing: Typing, known: Catalogue | None
) -> Candidates:
    """Records hold a key, whose features may differ by row. `known` fills what they leave out."""
    fields = record_fields(table, column)
    if (own := find_name(key, fields)) is None:
        raise InputError(
            f'{table.name}: the candidates in "{column}" have no field "{key}", only '
            f"{listing(fields)}. Give each its key, under the name of the --action column."
        )
    found = table.collect(records(table, column).frame)
    found = found.select(spellings.label(pl.col(own)).alias(key), pl.exclude(own))
    table.forbid(found, pl.col(key).is_null(), f'a candidate in "{column}" has no "{key}". Add it.')
    catalogue = typing(replace(table, frame=found.drop(_RECORD).lazy()))
    if known is not None:
        catalogue = _filled_in(catalogue, known, key)
        if set(fields) == {own}:
            lacking = ~pl.col(key).is_in(known.frame[key].implode())
            message = f'"{column}" names "<cell>", which the item table lacks. Describe that item.'
            table.forbid(found, lacking, message, cell=pl.col(key))
    texts = record_texts(table, column, fields).fill_null([])
    available = _lookup(pl.Enum(found[_RECORD]), texts)
    keys = pl.Enum(found[key].unique(maintain_order=True))
    cell = pl.col(column).cast(pl.List(entry_of(table.schema[column])))
    named = cell.list.eval(spellings.label(pl.element().struct[own])).list.drop_nulls()
    forbid_repeats(table, column, named, "a row lists each candidate once")

    def indices(wanted: pl.Expr, most: int) -> pl.Expr:
        """Each key's record is the one in this very row."""
        codes, each = _lookup(keys, wanted), []
        for place in range(most):
            gaps = _lookup(keys, named) - codes.list.get(place, null_on_oob=True)
            at = gaps.list.eval((pl.element() == 0).arg_true()).list.first()
            each.append(available.list.get(at, null_on_oob=True))
        return pl.concat_list(each).list.head(wanted.list.len().fill_null(0))

    return Candidates(catalogue, available, indices)


def forbid_repeats(table: Table, column: str, texts: pl.Expr, rule: str) -> None:
    again = texts.list.eval(pl.element().filter(~pl.element().is_first_distinct())).list.first()
    message = f'"{column}" holds "<cell>" twice, but {rule}. Correct the row.'
    table.forbid(table.frame, texts.list.n_unique() < texts.list.len(), message, cell=again)


def _filled_in(own: Catalogue, known: Catalogue, key: str) -> Catalogue:
    joined = own.frame.select(key).join(known.frame, on=key, how="left", maintain_order="left")
    stated = [name for name in own.kinds if own.frame[name].null_count() < len(own.frame)]
    if odd := [
        name
        for name in stated
        if own.frame[name].dtype != known.frame.schema.get(name, own.frame[name].dtype)
    ]:
        raise InputError(
            f"{listing(odd)} holds one kind of value in the candidates and another in the item "
            "table. Make them agree, or name it in --categorical."
        )
    frame = joined.with_columns(
        pl.coalesce(own.frame[name], name) if name in known.kinds else own.frame[name]
        for name in stated
    )
    kinds = {name: own.kinds[name] for name in stated} | known.kinds
    return Catalogue(
        frame.select(key, *kinds),
        kinds,
        own.spellings | known.spellings,
        own.warnings + known.warnings,
    )


def _lookup(known: pl.Enum, texts: pl.Expr, most: int = 0) -> pl.Expr:
    return texts.list.eval(pl.element().cast(known, strict=False).to_physical().cast(pl.Int32))
