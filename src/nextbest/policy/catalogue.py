"""The items that a policy can choose from: its own catalogue, or records sent with a decision."""

import json
import math
from array import array
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from operator import itemgetter
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from nextbest.data.actions.catalogue import packed
from nextbest.data.actions.choices import typed_labels
from nextbest.data.actions.items import Described
from nextbest.data.features import CellReader, flattened
from nextbest.data.kinds import KINDS
from nextbest.data.labels import KnownLabels
from nextbest.data.layout import LOGGED, MOST_ACTIONS
from nextbest.data.log import Log
from nextbest.data.privacy import common_labels, holds_labels, labels_by_row, rounded_among
from nextbest.data.spellings import items_of, label_of
from nextbest.data.table import fold
from nextbest.errors import InputError
from nextbest.policy.features.encoder import Encoder
from nextbest.policy.features.graph import Feed
from nextbest.policy.manifest import Manifest

REMEMBERED = 65_536  # keys

Records = Sequence[Mapping[str, Any]]


class EncodedCatalogue:
    """A catalogue in the form of actions/catalogue.py. What a decision needs is made once."""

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
        """Each item's index by its key, where items have keys."""
        return dict(zip(self.labels, range(len(self)), strict=True))

    @cached_property
    def label(self) -> Callable[[Any], Any]:
        """Gives a key as `labels` would hold it, whether it came as 7, 7.0 or "7"."""
        numbered = len(self) > 0 and not isinstance(self.labels[0], str)
        known = KnownLabels(self.frame.to_series())

        @lru_cache(maxsize=REMEMBERED, typed=True)
        def label(key: Any) -> Any:
            text = known.spelling(label_of(key))
            with suppress(ValueError):
                number = int(text) if text.lstrip("-").isdigit() else float(text)
                if numbered and math.isfinite(number) and label_of(number) == text:
                    return number
            return text

        return label

    def find(self, available: Any) -> tuple[list[Any], NDArray[np.intp] | None]:
        """The different labels that a cell lists, and their indices if all are known."""
        if isinstance(available, np.ndarray | pl.Series):
            available = available.tolist() if isinstance(available, np.ndarray) else list(available)
        if isinstance(available, list | tuple) and set(map(type, available)) == {
            type(self.labels[0])
        }:
            with suppress(KeyError):  # at once, where the keys come as the log had them
                return self._found(available)
        labels = list(map(self.label, items_of(available)))
        with suppress(KeyError):
            return self._found(labels)
        return list(dict.fromkeys(labels)), None

    def _found(self, labels: Sequence[Any]) -> tuple[list[Any], NDArray[np.intp]]:
        distinct = list(dict.fromkeys(labels))
        return distinct, np.fromiter(
            map(self.indices.__getitem__, distinct), np.intp, len(distinct)
        )

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("frame", "_actions", "_encoder")}


def with_catalogue(manifest: Manifest, log: Log, encoder: Encoder) -> Manifest:
    """A policy carries its items, so that it needs no file beside its own two."""
    actions, items = log.actions, log.items
    assert isinstance(actions, Described)
    assert items is not None
    items = items.drop(LOGGED)
    if actions.key is None:  # past the limit, each row had candidates of its own
        items = items.filter(log.common_items & (len(items) <= MOST_ACTIONS))
    else:
        items = _latest_records(items, actions.key)
    held = (cells for cells in items if holds_labels(cells.dtype))
    encoder = encoder.concealed({c.name: frozenset(labels_by_row(c)["label"]) for c in held})
    ignored = tuple(name for name in log.columns.ignore if log.table.matches((name,)))
    columns = log.columns.model_copy(update={"action_features": None, "ignore": ignored})
    return manifest.model_copy(
        update={"columns": columns, "item_encoder": encoder, "catalogue": packed(items)}
    )


def _latest_records(items: pl.DataFrame, key: str) -> pl.DataFrame:
    """Keep the latest record of each key.

    A field that differs by row may describe that row's customer. So its numbers are rounded, and it
    is blank where it holds a list or a label that is not common.
    """
    latest = items.unique(key, keep="last", maintain_order=True)
    if len(latest) == len(items):
        return latest
    values = items.group_by(key).agg(pl.all().n_unique()).drop(key)
    for cells in (items[each.name] for each in values if (each > 1).any()):
        own = latest[cells.name]
        if cells.dtype.is_float():
            own = pl.Series(rounded_among(own.to_numpy(), cells.to_numpy()), nan_to_null=True)
        elif cells.dtype == pl.String:
            common = common_labels(cells.to_frame())[cells.name]
            own = pl.select(pl.when(own.is_in(list(common))).then(own)).to_series()
        else:
            own = own.clear(len(own))
        latest = latest.with_columns(own.alias(cells.name))
    return latest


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
