"""Actions that are items of a catalogue, taken one at a time or shown as slates.

A row names its candidates by their keys in a table of items, or describes each in a record of its
own. Either way they become indices into one catalogue.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import polars as pl
from pydantic import Field

from nextbest.data import spellings
from nextbest.data.actions.catalogue import Catalogue, keyed_items, log_patterns, survey_catalogue
from nextbest.data.actions.space import (
    ActionSpace,
    LoggedActions,
    Schema,
    TimesTaken,
    counts_by_name,
)
from nextbest.data.columns import Columns
from nextbest.data.kinds import Kind
from nextbest.data.layout import ACTION, AVAILABLE, CLICKED, EVERY_ACTION, ITEM, MOST_SHOWN, ROW
from nextbest.data.spellings import label_of
from nextbest.data.table import Table, find_name, reading
from nextbest.errors import InputError, listing

_RECORD = "@record"

Typing = Callable[[Table], Catalogue]  # reads the features of a table of items


class Described(ActionSpace):
    """Actions that are drawn from a catalogue, whose items can change."""

    key: str | None  # None where an item is nothing but its features
    text_keys: bool = False  # whether the log held even keys such as 7 as text
    features: dict[str, Kind]
    spellings: dict[str, str]

    @property
    def column(self) -> str:
        """The first of a catalogue, which tells its items apart."""
        return self.key or ITEM

    @property
    def shown(self) -> int:
        """The most items in one logged decision."""
        return 1

    @property
    def item_key(self) -> str | None:
        return self.key

    @property
    def item_features(self) -> Mapping[str, Kind]:
        return self.features

    def by_index(self, items: pl.DataFrame | None) -> Sequence[Any]:
        assert items is not None
        return items.to_series().to_list()

    def is_like(self, other: ActionSpace) -> bool:
        return isinstance(other, type(self)) and other.key == self.key

    def as_served(self, action: Any, subject: str) -> Any:
        if isinstance(action, list) or isinstance(action, dict) != (self.key is None):
            wanted = f'its "{self.key}"' if self.key else "its features"
            raise InputError(f"{subject} holds {action!r:.80}, but an item is given by {wanted}.")
        return action

    def summary(self, times_taken: TimesTaken, items: pl.DataFrame | None) -> dict[str, Any]:
        assert items is not None
        return counts_by_name(items.to_series(), times_taken(len(items)))

    def metric_names(self, action: Any) -> Iterable[str]:
        """An item with no key is its record, which may describe the customer too."""
        return [label_of(action) if self.key else "(described item)"]

    def action_schema(self) -> Schema:
        return {"type": ["string", "number", "boolean", "object"]}


class Items(Described):
    """One item."""

    kind: Literal["items"] = "items"

    noun = "items with features"
    request_fields = ("available", "candidates")


class Slates(Described):
    """Several items in order, of which the user takes one or none."""

    kind: Literal["slates"] = "slates"
    size: int = Field(ge=1)  # of the log's longest

    noun = "slates"
    cell_kind = "list"
    request_fields = ("available", "candidates", "clicked")

    @property
    def shown(self) -> int:
        return self.size

    def as_served(self, action: Any, subject: str) -> Any:
        if not isinstance(action, list) or not action:
            raise InputError(f"{subject} is {action!r:.80}, but a slate is a list of items.")
        return [Described.as_served(self, item, subject) for item in action]

    def metric_names(self, action: Any) -> Iterable[str]:
        return [name for item in action for name in Described.metric_names(self, item)]

    def action_schema(self) -> Schema:
        return {"type": "array", "items": super().action_schema()}


@dataclass(frozen=True)
class Candidates:
    """A catalogue, and how a table's rows refer to it."""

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
    """Refuse an item that is not in the catalogue, or in the column `inline` if given."""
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
    """Read candidates that have no key, so that equal records are the same item.

    The first column lists the candidates, and the others may add more.
    """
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
    """Read candidates whose records hold a key, with features that may differ by row.

    The `known` catalogue fills in what the records leave out.
    """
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


def survey_items(
    table: Table, columns: Columns, items: Table | None
) -> LoggedActions[Items | Slates]:
    """Build the catalogue of a table's items, and read each row's as indices into it."""
    name = str(columns.action)
    if isinstance(table.schema[name], pl.List | pl.Array) and not columns.clicked:
        raise InputError(
            f'{table.name}: "{name}" holds lists, not one item. Pass --clicked for slates.'
        )
    whole = holds_records(table, name)
    offered = _whole(table, columns, items) if whole else _by_key(table, columns, items)

    def texts(column: str, listing: bool) -> pl.Expr:
        cell, dtype = pl.col(column), table.schema[column]
        if holds_records(table, column):
            fields = record_fields(table, str(columns.available), name)
            return record_texts(table, column, fields)
        if listing or dtype.is_nested():
            return spellings.items(cell, dtype)
        return pl.concat_list(spellings.label(cell)).list.drop_nulls()

    taken = texts(name, listing=bool(columns.clicked))
    size = table.collect(table.frame.select(taken.list.len().max())).item()
    if not size:
        raise InputError(f'{table.name}: "{name}" is empty. Name the column of actions.')
    catalogue, cells = offered.catalogue, [offered.available.alias(AVAILABLE)]
    described = {
        "key": None if whole else name,
        "text_keys": table.typed and not entry_of(table.schema[name]).is_numeric(),
        "features": catalogue.kinds,
        "spellings": catalogue.spellings,
    }
    if columns.clicked:
        clicked = texts(columns.clicked, listing=False)
        check_slates(table, columns, taken, clicked)
        shown = pl.when(taken.list.len() > 0).then(offered.indices(taken, size))
        cells += [shown.alias(ACTION), offered.indices(clicked, 1).list.first().alias(CLICKED)]
        actions: Items | Slates = Slates(size=size, **described)
    else:
        cells.append(offered.indices(taken, 1).list.first().alias(ACTION))
        actions = Items(**described)
    inline = holds_records(table, columns.available)
    forbid_unknown(
        table, name, taken, offered.indices(taken, size), columns.available if inline else None
    )
    return LoggedActions(actions, cells, catalogue.warnings, catalogue.frame)


def _whole(table: Table, columns: Columns, items: Table | None) -> Candidates:
    if items is not None or not holds_records(table, columns.available):
        raise InputError(
            f'{table.name}: "{columns.action}" describes its items in full, so --available must '
            "name a column that lists the candidates alike, with no --action-features."
        )
    typing = partial(survey_catalogue, key=ITEM, columns=columns)
    return listed_whole(table, [str(columns.available), str(columns.action)], typing)


def _by_key(table: Table, columns: Columns, items: Table | None) -> Candidates:
    key = str(columns.action)
    typing = partial(survey_catalogue, key=key, columns=columns)
    known = None if items is None else typing(keyed_items(items, key))
    if holds_records(table, columns.available):
        return listed_with_keys(table, str(columns.available), key, typing, known)
    if known is None:
        keys = offered_keys(table, key, columns.available)
        known = Catalogue(keys.to_frame(key), {}, {})
    return listed_by_key(table, columns.available, known)


def for_the_log(columns: Columns, table: Table, items: Table | None) -> Columns:
    """Return the column flags without the patterns that name only features of items."""
    described = [] if items is None else [items]
    if holds_records(table, column := table.find(columns.available or "")):
        fields = record_fields(table, str(column))
        described.append(replace(table, frame=pl.LazyFrame(schema=fields)))
    return (
        columns.model_copy(update=log_patterns(columns, table, described)) if described else columns
    )


def check_slates(table: Table, columns: Columns, shown: pl.Expr, clicked: pl.Expr) -> None:
    """Refuse slates and clicks that cannot be right. Both are given as lists of texts."""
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
