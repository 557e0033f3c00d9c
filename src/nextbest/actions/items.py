"""Actions that are items of a catalogue, one at a time or as slates."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import polars as pl
from pydantic import Field

from nextbest.actions import candidates
from nextbest.actions.candidates import Candidates, entry_of, holds_records
from nextbest.actions.catalogue import Catalogue, keyed_items, log_patterns, survey_catalogue
from nextbest.actions.slates import check_slates
from nextbest.actions.space import ActionSpace, LoggedActions, Schema, TimesTaken, counts_by_name
from nextbest.errors import InputError
from nextbest.tables import spellings
from nextbest.tables.columns import Columns
from nextbest.tables.kinds import Kind
from nextbest.tables.layout import ACTION, AVAILABLE, CLICKED, ITEM
from nextbest.tables.spellings import label_of
from nextbest.tables.table import Table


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


def survey_items(
    table: Table, columns: Columns, items: Table | None
) -> LoggedActions[Items | Slates]:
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
            fields = candidates.record_fields(table, str(columns.available), name)
            return candidates.record_texts(table, column, fields)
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
    candidates.forbid_unknown(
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
    return candidates.listed_whole(table, [str(columns.available), str(columns.action)], typing)


def _by_key(table: Table, columns: Columns, items: Table | None) -> Candidates:
    key = str(columns.action)
    typing = partial(survey_catalogue, key=key, columns=columns)
    known = None if items is None else typing(keyed_items(items, key))
    if holds_records(table, columns.available):
        return candidates.listed_with_keys(table, str(columns.available), key, typing, known)
    if known is None:
        keys = candidates.offered_keys(table, key, columns.available)
        known = Catalogue(keys.to_frame(key), {}, {})
    return candidates.listed_by_key(table, columns.available, known)


def for_the_log(columns: Columns, table: Table, items: Table | None) -> Columns:
    """The flags without the patterns that are meant for the features of items."""
    described = [] if items is None else [items]
    if holds_records(table, column := table.find(columns.available or "")):
        fields = candidates.record_fields(table, str(column))
        described.append(replace(table, frame=pl.LazyFrame(schema=fields)))
    return (
        columns.model_copy(update=log_patterns(columns, table, described)) if described else columns
    )
