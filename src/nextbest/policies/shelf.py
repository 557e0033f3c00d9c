"""The items that a policy can choose from, ready for its graph."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from operator import itemgetter
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from nextbest.errors import InputError
from nextbest.features.cells import CellReader, flattened
from nextbest.features.encoder import Encoder
from nextbest.features.graph import Feed
from nextbest.logs.actions import Described
from nextbest.logs.catalogue import matches, packed
from nextbest.logs.choices import typed_labels
from nextbest.logs.layout import LOGGED
from nextbest.logs.limits import MOST_ACTIONS
from nextbest.logs.log import Log
from nextbest.logs.spellings import items_of, label_of
from nextbest.logs.survey import MAP
from nextbest.logs.table import fold
from nextbest.policies.manifest import Manifest

DTYPES = {"label": pl.String, "list": pl.List(pl.String), "map": MAP}


class Shelf:
    """A catalogue in the form of logs/catalogue.py. What a decision needs is made once."""

    def __init__(self, frame: pl.DataFrame, actions: Described, encoder: Encoder) -> None:
        self.frame, self._actions, self._encoder = frame, actions, encoder

    def __len__(self) -> int:
        return len(self.frame)

    @cached_property
    def feed(self) -> Feed:
        return self._encoder.pack(self.frame)

    def feed_of(self, indices: NDArray[np.integer]) -> Feed:
        return {name: tensor.take(indices, axis=0) for name, tensor in self.feed.items()}

    @cached_property
    def labels(self) -> list[Any]:
        """Each item as the log had it: its key, or its record."""
        texts = self.frame.to_series()
        if self._actions.key is None:
            return [json.loads(text) for text in texts]
        return typed_labels(texts, pl.String(), self._actions.text_keys)

    @cached_property
    def series(self) -> pl.Series:
        """`labels`, for a table."""
        if self._actions.key is None and len(self):
            return self.frame.to_series().str.json_decode(infer_schema_length=None)
        return pl.Series(self.labels, dtype=None if len(self) else pl.String)

    @cached_property
    def indices(self) -> dict[Any, int]:
        """By an item's key, as text and as the log had it."""
        each = range(len(self))
        typed = zip(self.labels, each, strict=True) if self._actions.key else ()
        return dict(zip(self.frame.to_series().to_list(), each, strict=True)) | dict(typed)

    def index(self, key: Any) -> int | None:
        return self.indices.get(label_of(key))


def with_catalogue(manifest: Manifest, log: Log, encoder: Encoder) -> Manifest:
    """A policy carries its items, so that it needs no file beside its own two."""
    actions, items = log.actions, log.items
    assert isinstance(actions, Described)
    assert items is not None
    items = items.drop(LOGGED).unique(actions.column, keep="last", maintain_order=True)
    if actions.key is None and len(items) > MOST_ACTIONS:  # each row had candidates of its own
        items = items.clear()
    ignored = tuple(name for name in log.columns.ignore if matches(log.table, (name,)))
    columns = log.columns.model_copy(update={"action_features": None, "ignore": ignored})
    return manifest.model_copy(
        update={"columns": columns, "item_encoder": encoder, "catalogue": packed(items)}
    )


def is_records(listed: Any) -> bool:
    """Whether a cell describes its candidates, in place of naming them."""
    sized = isinstance(listed, list | tuple | np.ndarray) and len(listed) > 0
    return sized and isinstance(listed[0], Mapping)


def distinct_keys(available: Any) -> list[str]:
    if isinstance(available, Mapping):
        available = list(available)
    return list(dict.fromkeys(items_of(available)))


def as_records(candidates: Any) -> Sequence[Mapping[str, Any]]:
    if isinstance(candidates, pl.DataFrame):
        return candidates.to_dicts()
    if hasattr(candidates, "iloc"):
        return list(candidates.to_dict("records"))
    if isinstance(candidates, str | Mapping) or not hasattr(candidates, "__iter__"):
        raise InputError('"candidates" must be a list of rows, each of an item\'s features.')
    return list(candidates)


class RecordReader:
    """Reads the candidates that come with one decision. Lacking columns come from the shelf."""

    def __init__(self, actions: Described, shelf: Shelf) -> None:
        self._actions, self._shelf = actions, shelf
        self._cells = CellReader(actions.features, actions.spellings)

    def read(self, records: Sequence[Mapping[str, Any]]) -> pl.DataFrame:
        """As a catalogue."""
        try:
            keys = self._keys(records)
            features = self._plain(records) or self._each(records, keys)
        except (AttributeError, TypeError):
            raise InputError(
                'Each of "candidates" must map an item\'s column names to values.'
            ) from None
        return pl.DataFrame([pl.Series(self._actions.column, keys, pl.String), *features])

    def _keys(self, records: Sequence[Mapping[str, Any]]) -> list[str]:
        if (name := self._actions.key) is None:
            return [""] * len(records)
        given = [row[name] if name in row else flattened(row).get(fold(name)) for row in records]
        keys = [str(key) if type(key) is int else label_of(key) for key in given]
        if "" in keys:
            raise InputError(f'Candidate {keys.index("") + 1:,} has no "{name}". Give it its key.')
        if len(set(keys)) < len(keys):
            place = pl.Series(keys).is_first_distinct().arg_min() or 0
            raise InputError(
                f'Candidate {place + 1:,} is "{keys[place]}" again. List each candidate once.'
            )
        return keys

    def _plain(self, records: Sequence[Mapping[str, Any]]) -> list[pl.Series] | None:
        """A column at a time, where every record has every column."""
        try:
            cells = {name: list(map(itemgetter(name), records)) for name in self._actions.features}
        except KeyError:
            return None
        columns = []
        for name, kind in self._actions.features.items():
            values, types = cells[name], set(map(type, cells[name]))
            if kind in ("number", "boolean") and types <= {float, int, bool}:
                try:
                    columns.append(pl.Series(name, np.array(values, np.float64)))
                except OverflowError:  # `_each` says where
                    return None
            elif kind == "label" and types in ({str}, {int}):
                texts = {value: label_of(value) for value in set(values)}
                columns.append(pl.Series(name, list(map(texts.get, values)), pl.String))
            else:
                return None
        return columns

    def _each(self, records: Sequence[Mapping[str, Any]], keys: list[str]) -> list[pl.Series]:
        rows = []
        for place, (record, key) in enumerate(zip(records, keys, strict=True), start=1):
            try:
                cells = self._cells.read(record)
            except InputError as error:
                raise InputError(f"Candidate {place:,}: {error}") from None
            rows.append({name: _stored(cell) for name, cell in cells.items()})
            if key and (index := self._shelf.index(key)) is not None:
                stated, known = flattened(record), self._shelf.frame.row(index, named=True)
                rows[-1] |= {name: known[name] for name in cells if fold(name) not in stated}
        return [
            pl.Series(name, [row[name] for row in rows], DTYPES.get(kind, pl.Float64))
            for name, kind in self._actions.features.items()
        ]


def _stored(cell: Any) -> Any:
    """A cell as CellReader gives it, in the form of layout.py."""
    if isinstance(cell, dict):
        return [{"key": key, "value": value} for key, value in cell.items()]
    return cell
