"""A table that describes items: its key as text, then its features in the form of layout.py."""

import base64
import io
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import polars as pl

from nextbest.errors import InputError
from nextbest.tables import spellings
from nextbest.tables.columns import Columns
from nextbest.tables.counting import Wanted
from nextbest.tables.features import declared_kinds, find_features
from nextbest.tables.kinds import KIND_FLAGS, Kind
from nextbest.tables.layout import ROW
from nextbest.tables.survey import survey
from nextbest.tables.table import Table

PATTERNS = ("features", "ignore", *KIND_FLAGS)  # the flags that reach item tables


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
    chosen = [name for name in table.matches(columns.features or ()) if name != key] or table.schema
    unused = {key, *table.matches(columns.ignore)}
    declared = declared_kinds(table, columns, strict=False)
    return _read(table, key, {n: declared.get(n) for n in chosen if n not in unused}, {})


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


def log_patterns(columns: Columns, log: Table, items: list[Table]) -> dict[str, Any]:
    """The flags' patterns, without those that name only features of items."""
    log, items = log.flattened(), [table.flattened() for table in items]

    def of_items(pattern: str) -> bool:
        return not log.matches((pattern,)) and any(each.matches((pattern,)) for each in items)

    given = {role: getattr(columns, role) for role in PATTERNS if getattr(columns, role)}
    return {role: tuple(p for p in patterns if not of_items(p)) for role, patterns in given.items()}


def packed(frame: pl.DataFrame) -> str:
    """A catalogue as policy.json holds it."""
    frame.write_parquet(content := io.BytesIO(), statistics=False)
    return base64.b64encode(content.getvalue()).decode()


def unpacked(text: str) -> pl.DataFrame:
    return pl.read_parquet(base64.b64decode(text))
