"""A catalogue of items, and lists of indices into it as padded matrices.

A catalogue's first column is its key, as text. The others are features, typed as a Log's are. In a
matrix of indices, -1 fills the places that a row does not use.
"""

import base64
import io
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from nextbest.arrays import Indices
from nextbest.data import spellings
from nextbest.data.columns import Columns
from nextbest.data.features import declared_kinds, find_features
from nextbest.data.kinds import KIND_FLAGS, Kind
from nextbest.data.layout import ROW
from nextbest.data.survey import Wanted, survey
from nextbest.data.table import Table
from nextbest.errors import InputError

PATTERNS = ("features", "ignore", *KIND_FLAGS)  # the flags that reach item tables

Places = NDArray[np.int32]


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


class Listed:
    """A column of lists, where null stands for all `count` items without spelling them out."""

    def __init__(self, lists: pl.Series, count: int = 0) -> None:
        own = lists.list.len().fill_null(0).to_numpy().astype(np.int64)
        self._flat = np.append(
            lists.explode(empty_as_null=False, keep_nulls=False).to_numpy(), np.int32(-1)
        )
        self._starts = own.cumsum() - own
        self._every = lists.is_null().to_numpy()
        self.lengths = np.where(self._every, count, own)

    @classmethod
    def taken(cls, actions: pl.Series) -> Self:
        """An ACTION column, of single items or of slates."""
        return cls(
            actions
            if actions.dtype == pl.List
            else pl.select(pl.concat_list(actions).list.drop_nulls()).to_series()
        )

    def first(self, width: int, rows: Indices | slice = slice(None)) -> Places:
        return self._at(np.arange(width)[None], rows)

    def sample(self, width: int, random: np.random.Generator) -> Places:
        """Return all of a row's items if they fit, and else a systematic random sample."""
        stride = np.maximum(self.lengths / width, 1)[:, None]
        spots = (np.arange(width) + random.random((len(stride), 1))) * stride
        return self._at(spots.astype(np.int64), slice(None))

    def groups(self, cells: int) -> Iterator[tuple[Indices, Places]]:
        """Every row once with all of its items, about `cells` at a time, and few places empty."""
        order, start = np.argsort(-self.lengths, kind="stable"), 0
        while start < len(order):
            width = max(1, int(self.lengths[order[start]]))
            rows = order[start : (start := start + max(1, cells // width))]
            yield rows, self.first(width, rows)

    def _at(self, spots: NDArray[np.int64], rows: Indices | slice) -> Places:
        listed = self._flat.take(self._starts[rows, None] + spots, mode="clip")
        items = np.where(self._every[rows, None], spots, listed)
        return np.where(spots < self.lengths[rows, None], items, -1).astype(np.int32)


def taken_first(taken: Places, others: Places) -> Places:
    """The items that were taken, in order, then the others. As wide as `others`."""
    for column in taken.T:
        others = np.where(others == column[:, None], -1, others)
    both = np.hstack([taken, others])
    return np.take_along_axis(both, np.argsort(both < 0, axis=1, kind="stable"), 1)[
        :, : others.shape[1]
    ]
