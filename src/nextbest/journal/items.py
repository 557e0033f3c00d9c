"""A journal of items or slates as a log's columns, and as a table of the items."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import polars as pl

from nextbest.actions.catalogue import unpacked
from nextbest.actions.items import Items, Slates
from nextbest.journal.actions import label_series, taken
from nextbest.journal.features import TEXTS, Census, Form
from nextbest.journal.format import parsed
from nextbest.tables.features import as_given
from nextbest.tables.spellings import label_of
from nextbest.tables.table import fold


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
        self._census = Census(known | ({self._last.key: "label"} if self._last.key else {}))
        self._types: set[type] = set()
        self._named: set[str] = set()  # every key that a request listed
        self._records = self._narrowed = False
        if self._last.key is None:
            self._records = True
            self._census.count([row for keys in self._keys.values() for row in _records(keys)])

    @property
    def width(self) -> int:
        listed = self._records or self._listed
        return max(map(len, self._keys.values())) if listed else 1

    def count(self, batch: pl.DataFrame) -> None:
        batch = batch.filter(pl.col("policy").is_in(list(self._keys)))
        self._records |= batch["candidates"].count() > 0
        self._narrowed |= batch["available"].count() > 0
        self._census.count([row for rows in parsed(batch["candidates"]) for row in rows or ()])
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
        return {key: form for key, form in self._census.forms().items() if form.dtype != pl.Null}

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
        return pl.DataFrame(self._census.columns(records, self._forms)).to_struct()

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
