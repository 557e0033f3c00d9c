"""Candidates that come with one decision, each as a record of its features."""

from array import array
from collections.abc import Mapping, Sequence
from contextlib import suppress
from operator import itemgetter
from typing import Any

import numpy as np
import polars as pl

from nextbest.actions.items import Described
from nextbest.errors import InputError
from nextbest.policies.catalogue import EncodedCatalogue
from nextbest.tables.cells import CellReader, flattened
from nextbest.tables.kinds import KINDS
from nextbest.tables.spellings import label_of
from nextbest.tables.table import fold

Records = Sequence[Mapping[str, Any]]


def is_records(listed: Any) -> bool:
    """Whether a cell describes its candidates, in place of naming them."""
    sized = isinstance(listed, list | tuple | np.ndarray) and len(listed) > 0
    return sized and isinstance(listed[0], Mapping)


class RecordReader:
    """A column that a record lacks comes from the catalogue, if that knows its key."""

    def __init__(self, actions: Described, catalogue: EncodedCatalogue) -> None:
        self._actions, self._catalogue = actions, catalogue
        self._cells = CellReader(actions.features, actions.spellings)

    def read(self, candidates: Any) -> tuple[Sequence[Any], pl.DataFrame]:
        """Each one's label, and all of them as a catalogue. It takes a frame too."""
        if hasattr(candidates, "iloc"):
            candidates = candidates.to_dict("records")
        if isinstance(candidates, str | Mapping) or not hasattr(candidates, "__iter__"):
            raise InputError('"candidates" must be a list of rows, each of an item\'s features.')
        given = candidates if isinstance(candidates, pl.DataFrame | list) else list(candidates)
        try:
            labels = self._keys(given) if self._actions.key else _rows(given)
            features = self._by_column(given) or self._by_row(_rows(given), labels)
        except (AttributeError, TypeError):
            raise InputError(
                'Each of "candidates" must map an item\'s column names to single values.'
            ) from None
        keys = pl.Series(
            self._actions.column, labels if self._actions.key else range(len(labels)), strict=False
        )
        return labels, pl.DataFrame([keys.cast(pl.String), *features])

    def _keys(self, given: Records | pl.DataFrame) -> list[Any]:
        name = str(self._actions.key)
        try:
            keys = _column(given, name)
        except KeyError:
            keys = [flattened(row).get(fold(name)) for row in _rows(given)]
        labels = list(map(self._catalogue.label, keys))
        if "" in (distinct := set(labels)):
            place = labels.index("") + 1
            raise InputError(f'Candidate {place:,} has no "{name}". Give it its key.')
        if len(distinct) < len(labels):
            place = pl.Series(list(map(str, labels))).is_first_distinct().arg_min() or 0
            raise InputError(
                f'Candidate {place + 1:,} is "{labels[place]}" again. List each candidate once.'
            )
        return labels

    def _by_column(self, given: Records | pl.DataFrame) -> list[pl.Series] | None:
        """The quick way, for records that all have plain numbers and labels in every column."""
        columns = []
        with suppress(LookupError, TypeError, OverflowError):
            for name, kind in self._actions.features.items():
                if KINDS[kind].is_quantity:
                    columns.append(_numbers(given, name))
                elif kind == "label":
                    values = _column(given, name)
                    texts = {value: label_of(value) for value in set(values)}
                    if not all(value is None or isinstance(value, str) for value in texts):
                        texts = {value: self._cells.read({name: value})[name] for value in texts}
                    columns.append(pl.Series(name, list(map(texts.get, values)), pl.String))
                else:
                    return None
            return columns
        return None

    def _by_row(self, records: Records, labels: Sequence[Any]) -> list[pl.Series]:
        rows = []
        for place, (record, label) in enumerate(zip(records, labels, strict=True), start=1):
            try:
                cells = self._cells.read(record)
            except InputError as error:
                raise InputError(f"Candidate {place:,}: {error}") from None
            rows.append(cells)
            absent = [name for name in cells if name not in record]
            if absent and self._actions.key and label in self._catalogue.indices:
                known = self._catalogue.frame.row(self._catalogue.indices[label], named=True)
                stated = flattened(record)
                rows[-1] |= {name: known[name] for name in absent if fold(name) not in stated}
        return [
            KINDS[kind].series(name, (row[name] for row in rows))
            for name, kind in self._actions.features.items()
        ]


def _rows(given: Records | pl.DataFrame) -> Records:
    return given.to_dicts() if isinstance(given, pl.DataFrame) else given


def _column(given: Records | pl.DataFrame, name: str) -> list[Any]:
    if not isinstance(given, pl.DataFrame):
        with suppress(KeyError):
            return list(map(itemgetter(name), given))
    elif name in given.columns:
        return given[name].to_list()
    whole, _, part = name.rpartition(".")  # a struct's field, or a vector's place
    if not whole:
        raise KeyError(name)
    return list(map(itemgetter(int(part) if part.isdigit() else part), _column(given, whole)))


def _numbers(given: Records | pl.DataFrame, name: str) -> pl.Series:
    """Raises TypeError at text, which may be spelled in any of several ways."""
    if isinstance(given, pl.DataFrame) and given.schema.get(name) == pl.Float64:
        return given[name]
    values = _column(given, name)
    try:
        numbers = array("d", values)
    except TypeError:
        numbers = array("d", [np.nan if value is None else value for value in values])
    return pl.Series(name, np.frombuffer(numbers))
