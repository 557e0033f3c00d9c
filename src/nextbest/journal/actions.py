"""A journal's actions as a log's columns, for each kind of action."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import polars as pl

from nextbest.actions.amounts import Amounts
from nextbest.actions.choices import Choices
from nextbest.actions.levers import Levers
from nextbest.journal.features import TEXTS
from nextbest.journal.format import parsed
from nextbest.tables.labels import KnownLabels
from nextbest.tables.spellings import label_of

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
