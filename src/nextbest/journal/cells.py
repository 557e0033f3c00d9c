"""A journal's actions as a log's columns, for each kind of action, with any table of items."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import polars as pl

from nextbest.actions.amounts import Amounts
from nextbest.actions.catalogue import unpacked
from nextbest.actions.choices import Choices, Levers
from nextbest.actions.items import Items, Slates
from nextbest.journal.features import TEXTS, FeatureTypes, Form
from nextbest.journal.format import parsed
from nextbest.tables.features import as_given
from nextbest.tables.labels import KnownLabels
from nextbest.tables.spellings import label_of
from nextbest.tables.table import fold

DTYPES = {
    frozenset({bool}): pl.Boolean,
    frozenset({int}): pl.Int64,
    frozenset({float}): pl.Float64,
    frozenset({int, float}): pl.Float64,
}


class ActionCells(Protocol):
    """Sees every batch of stored rows with `count`, and then converts each with `columns`."""

    @property
    def width(self) -> int:
        """How many actions a row may come to list."""

    def count(self, batch: pl.DataFrame) -> None: ...

    def columns(self, batch: pl.DataFrame) -> list[pl.Series]:
        """`action`, null where a policy of another kind decided, and `available` if need be."""

    def flags(self, names: Mapping[str, str]) -> dict[str, Any]:
        """The column flags that read them, given what the table calls its columns."""

    def items(self) -> pl.DataFrame | None:
        """The table for --action-features."""


def taken(batch: pl.DataFrame, policies: Mapping[str, Any]) -> list[Any]:
    """The actions that these policies took, and None for the others' rows."""
    theirs = pl.when(pl.col("policy").is_in(list(policies))).then("action")
    return parsed(batch.select(theirs).to_series())


def label_series(labels: list[Any], types: Iterable[type]) -> pl.Series:
    """The labels as a series of the one type that they all have, or else as text."""
    if dtype := DTYPES.get(frozenset(types)):
        return pl.Series(values=labels, dtype=dtype)
    return pl.Series(values=[None if x is None else label_of(x) for x in labels], dtype=pl.String)


class ChoiceCells:
    def __init__(self, actions: Mapping[str, Choices], catalogues: Mapping[str, str]) -> None:
        self.labels = {policy: choices.labels for policy, choices in actions.items()}
        self.narrowed = False  # whether any request ruled something out
        self.seen: set[str] = set()

    @property
    def width(self) -> int:
        return max(map(len, self.labels.values())) if self._listed else 1

    def count(self, batch: pl.DataFrame) -> None:
        self.narrowed |= batch["available"].count() > 0
        self.seen.update(map(self._text, parsed(batch["action"].unique())))

    def columns(self, batch: pl.DataFrame) -> list[pl.Series]:
        action = self._series(taken(batch, self.labels)).alias("action")
        if not self._listed:
            return [action]
        every = batch["policy"].replace_strict(self._texts, default=None, return_dtype=TEXTS)
        known = KnownLabels(text for texts in self._texts.values() for text in texts)
        listed = batch["available"].str.json_decode(TEXTS).list.eval(known.read(pl.element()))
        return [action, listed.fill_null(every)]

    def flags(self, names: Mapping[str, str]) -> dict[str, Any]:
        return {"available": names["available"] if self._listed else None}

    def items(self) -> None:
        return None

    def _series(self, actions: list[Any]) -> pl.Series:
        return label_series(actions, {type(one) for each in self.labels.values() for one in each})

    def _text(self, action: Any) -> str:
        return label_of(action)

    @cached_property
    def _texts(self) -> dict[str, list[str]]:
        return {policy: list(map(label_of, labels)) for policy, labels in self.labels.items()}

    @cached_property
    def _listed(self) -> bool:
        """Whether rows must list their actions: one was ruled out somewhere, or never taken."""
        return self.narrowed or any(set(texts) != self.seen for texts in self._texts.values())


class LeverCells(ChoiceCells):
    """An action is a struct, with a field for each lever."""

    def __init__(self, actions: Mapping[str, Levers], catalogues: Mapping[str, str]) -> None:
        super().__init__(actions, catalogues)
        self.levers = list(actions.values())

    def _series(self, actions: list[Any]) -> pl.Series:
        levels = zip(*(each for own in self.levers for each in own.levels), strict=True)
        fields = {
            name: label_series([action and action[name] for action in actions], map(type, known))
            for name, known in zip(self.levers[-1].levers, levels, strict=True)
        }
        return pl.DataFrame(fields).to_struct()

    def _text(self, action: Any) -> str:
        return self.levers[-1].text_of(action)


class AmountCells:
    width = 1

    def __init__(self, actions: Mapping[str, Amounts], catalogues: Mapping[str, str]) -> None:
        self.amounts, self._last = actions, list(actions.values())[-1]

    def count(self, batch: pl.DataFrame) -> None:
        pass

    def items(self) -> None:
        return None

    def columns(self, batch: pl.DataFrame) -> list[pl.Series]:
        names, actions = self._last.names, taken(batch, self.amounts)
        if len(names) == 1:  # one policy may have given it bare, and another by name
            actions = [next(iter(a.values())) if isinstance(a, dict) else a for a in actions]
            action = pl.Series(names[0], actions, pl.Float64)
            action = action.to_frame().to_struct() if self._last.struct else action
        else:
            action = pl.Series(values=actions, dtype=pl.Struct(dict.fromkeys(names, pl.Float64)))
        return [action.alias("action")]

    def flags(self, names: Mapping[str, str]) -> dict[str, Any]:
        """The bounds span those of every policy."""
        ends = [
            [(a.low[at], a.high[at]) for at in _places(self._last.names, a.names)]
            for a in self.amounts.values()
        ]
        low, high = np.min(ends, axis=(0, 2)), np.max(ends, axis=(0, 2))
        bounds = tuple(np.column_stack([low, high]).ravel().tolist())
        return {"continuous": True, "bounds": bounds if (low < high).all() else None}


def _places(names: tuple[str, ...], among: tuple[str, ...]) -> list[int]:
    return [among.index(name) for name in names] if len(names) > 1 else [0]


class ItemCells:
    """Rows list their items by key, or as records once any request brought its own candidates."""

    def __init__(
        self, actions: Mapping[str, Items | Slates], catalogues: Mapping[str, str]
    ) -> None:
        self._last = list(actions.values())[-1]
        self._slates = self._last.cell_kind == "list"
        self._catalogues = {p: _as_logged(unpacked(catalogues[p]), a) for p, a in actions.items()}
        self._keys = {
            policy: catalogue.to_series().to_list()
            for policy, catalogue in self._catalogues.items()
        }
        known = {name: kind for each in actions.values() for name, kind in each.features.items()}
        self._feature_types = FeatureTypes(
            known | ({self._last.key: "label"} if self._last.key else {})
        )
        self._types: set[type] = set()
        self._named: set[str] = set()  # every key that a request listed
        self._records = self._narrowed = False
        if self._last.key is None:
            self._records = True
            self._feature_types.count(
                [row for keys in self._keys.values() for row in _records(keys)]
            )

    @property
    def width(self) -> int:
        listed = self._records or self._listed
        return max(map(len, self._keys.values())) if listed else 1

    def count(self, batch: pl.DataFrame) -> None:
        batch = batch.filter(pl.col("policy").is_in(list(self._keys)))
        self._records |= batch["candidates"].count() > 0
        self._narrowed |= batch["available"].count() > 0
        self._feature_types.count(
            [row for rows in parsed(batch["candidates"]) for row in rows or ()]
        )
        self._named.update(
            batch["available"].str.json_decode(TEXTS).explode().drop_nulls().unique()
        )
        for action in parsed(batch["action"].unique()):
            self._types.update(map(type, action if isinstance(action, list) else [action]))

    @cached_property
    def _listed(self) -> bool:
        return self._narrowed or len({frozenset(keys) for keys in self._keys.values()}) > 1

    @cached_property
    def _forms(self) -> dict[str, Form]:
        return {
            key: form for key, form in self._feature_types.forms().items() if form.dtype != pl.Null
        }

    def columns(self, batch: pl.DataFrame) -> list[pl.Series]:
        actions, slates = taken(batch, self._keys), self._slates
        each = [action if slates or action is None else [action] for action in actions]
        flat = [item for items in each for item in items or ()]
        items = label_series(flat, self._types) if self._last.key else self._structs(flat)
        action = _lists(items, each)
        columns = [(action if slates else action.list.first()).alias("action")]
        if self._records or self._listed:
            columns.append(self._available(batch).alias("available"))
        return columns

    def _available(self, batch: pl.DataFrame) -> pl.Series:
        listed, key = parsed(batch["available"]), self._last.key
        keys = [own or self._keys.get(p) for own, p in zip(listed, batch["policy"], strict=True)]
        if not self._records:
            return pl.Series(values=keys, dtype=TEXTS)
        rows = []
        for own, texts, candidates in zip(listed, keys, parsed(batch["candidates"]), strict=True):
            if candidates is None:
                rows.append([{key: text} for text in texts or ()] if key else _records(texts or []))
            elif key and (allowed := set(own or ())):
                rows.append([row for row in candidates if _key_of(row, key) in allowed])
            else:
                rows.append(candidates)
        return _lists(self._structs([row for each in rows for row in each]), rows)

    def _structs(self, records: list[Any]) -> pl.Series:
        return pl.DataFrame(self._feature_types.columns(records, self._forms)).to_struct()

    def flags(self, names: Mapping[str, str]) -> dict[str, Any]:
        kinds = self._last.features
        stated = [name for name in kinds if self._records and kinds[name] == "label"]
        return {
            "available": names["available"] if self._records or self._listed else None,
            "clicked": names["clicked"] if self._slates else None,
            "categorical": tuple(stated),
        }

    def items(self) -> pl.DataFrame | None:
        """The table of items, each described as in the latest policy that knew it."""
        if (key := self._last.key) is None:
            return None
        catalogues = [
            catalogue.rename({catalogue.columns[0]: key}) for catalogue in self._catalogues.values()
        ]
        if not self._last.features:  # a key is all that there is to know, so any may be listed
            catalogues.append(pl.DataFrame({key: sorted(self._named)}, {key: pl.String}))
        catalogue = pl.concat(catalogues, how="diagonal_relaxed")
        return catalogue.unique(key, keep="last", maintain_order=True)


def _as_logged(catalogue: pl.DataFrame, actions: Items | Slates) -> pl.DataFrame:
    """Cast a catalogue's columns so that a log's reader finds the same kinds as in training."""
    labels = [name for name, kind in actions.features.items() if kind == "label"]
    typed = catalogue.with_columns(as_given(catalogue, actions.features).get_columns())
    return typed.cast(dict.fromkeys(labels, pl.Categorical))


def _records(texts: list[str]) -> list[Any]:
    """A catalogue whose items have no key holds each as JSON."""
    return parsed(pl.Series(texts, dtype=pl.String))


def _key_of(record: Mapping[str, Any], key: str) -> str:
    own = key if key in record else next((name for name in record if fold(name) == fold(key)), key)
    return label_of(record.get(own))


def _lists(flat: pl.Series, rows: list[Any]) -> pl.Series:
    """Split `flat` into lists with the lengths of `rows`. An empty list becomes null."""
    lengths = pl.Series([len(row or ()) for row in rows], dtype=pl.Int64)
    places = pl.DataFrame({"row": range(len(rows))})
    owners = places.select(pl.col("row").repeat_by(lengths).explode(empty_as_null=False))
    grouped = owners.with_columns(values=flat).group_by("row").agg("values")
    return places.join(grouped, on="row", how="left", maintain_order="left")["values"]
