"""A table that describes items: its key as text, then its features in the form of layout.py."""

import base64
import io
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import polars as pl

from nextbest.errors import InputError
from nextbest.tables import spellings
from nextbest.tables.columns import Columns
from nextbest.tables.counting import Wanted
from nextbest.tables.features import find_features
from nextbest.tables.layout import ROW, Kind
from nextbest.tables.survey import survey
from nextbest.tables.table import Table

PATTERNS = ("features", "ignore", "categorical", "lists")  # the flags that reach item tables


@dataclass(frozen=True)
class Catalogue:
    frame: pl.DataFrame
    kinds: dict[str, Kind]
    spellings: dict[str, str]
    warnings: tuple[str, ...] = ()


def keyed_items(table: Table, key: str) -> Table:
    """The table with its key as text, under that name. Each row must have a key of its own."""
    own = table.need(key, "the key of --action-features, named as the --action column is")
    if table.schema[own].is_nested():
        raise InputError(f'{table.name}: "{own}" holds {table.schema[own]}, not one item\'s key.')
    if not table.rows:
        raise InputError(f"{table.name} has no rows. Describe at least one item.")
    frame = table.frame.select(spellings.label(pl.col(own)).alias(key), pl.exclude(own))
    keys, text = table.collect(frame.select(ROW, key)), pl.col(key)
    table.forbid(keys, text.is_null(), f'"{own}" is blank, but every item needs a key. Add one.')
    repeated = f'"{own}" is "<cell>" again, but an item has one row. Remove one of the two.'
    table.forbid(keys, ~text.is_first_distinct(), repeated, cell=text)
    return replace(table, frame=frame)


def survey_catalogue(table: Table, key: str, columns: Columns) -> Catalogue:
    """Every column beside the key is a feature, unless the flags say otherwise."""
    table = find_features(table, {}, key, *columns.lists)
    named = {role: matches(table, getattr(columns, role) or ()) for role in PATTERNS}
    chosen = [name for name in named["features"] if name != key] or table.schema
    wanted: dict[str, Wanted] = {n: None for n in chosen if n != key and n not in named["ignore"]}
    for kind, role in (("label", "categorical"), ("list", "lists")):
        wanted |= {name: kind for name in named[role] if name in wanted}
    return _read(table, key, wanted, {})


def read_catalogue(
    table: Table, key: str, kinds: Mapping[str, Kind], spelled: Mapping[str, str]
) -> Catalogue:
    """Items with the features that a policy already has."""
    return _read(find_features(table, kinds, key), key, kinds, spelled)


def _read(
    table: Table, key: str, wanted: Mapping[str, Wanted], known: Mapping[str, str]
) -> Catalogue:
    readings = survey(table, wanted, known)
    query = table.frame.select(key, *(each.value.alias(name) for name, each in readings.items()))
    return Catalogue(
        table.collect(query),
        {name: each.kind for name, each in readings.items()},
        {n: how for n, each in readings.items() if (how := each.spelling) and how != "plain"},
        tuple(each.warning for each in readings.values() if each.warning),
    )


def matches(table: Table, patterns: tuple[str, ...]) -> list[str]:
    """The columns that the patterns name. A pattern may be meant for another table."""
    found = []
    for pattern in patterns:
        with suppress(InputError):
            found += table.matching([pattern], "")
    return found


def log_patterns(columns: Columns, log: Table, items: list[Table]) -> dict[str, Any]:
    """The flags' patterns, without those that name only features of items."""
    log, items = log.flattened(), [table.flattened() for table in items]

    def of_items(pattern: str) -> bool:
        return not matches(log, (pattern,)) and any(matches(each, (pattern,)) for each in items)

    given = {role: getattr(columns, role) for role in PATTERNS if getattr(columns, role)}
    return {role: tuple(p for p in patterns if not of_items(p)) for role, patterns in given.items()}


def packed(frame: pl.DataFrame) -> str:
    """A catalogue as policy.json holds it."""
    frame.write_parquet(content := io.BytesIO(), statistics=False)
    return base64.b64encode(content.getvalue()).decode()


def unpacked(text: str) -> pl.DataFrame:
    return pl.read_parquet(base64.b64decode(text))
