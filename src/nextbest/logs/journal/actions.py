"""A journal's actions as a log's columns, for each kind of action."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import polars as pl

from nextbest.logs.actions import Amounts, Choices, Label
from nextbest.logs.journal.format import Description, parsed
from nextbest.logs.spellings import label_of

TEXTS = pl.List(pl.String)
DTYPES = {
    frozenset({bool}): pl.Boolean,
    frozenset({int}): pl.Int64,
    frozenset({float}): pl.Float64,
    frozenset({int, float}): pl.Float64,
}


class ActionCells(Protocol):
    """Sees every batch of stored rows with `count`, and then converts each with `columns`."""

    def count(self, batch: pl.DataFrame) -> None: ...

    def columns(self, batch: pl.DataFrame) -> list[pl.Series]:
        """`action`, null where a policy of another kind decided, and `available`."""

    def flags(self, names: Mapping[str, str]) -> dict[str, Any]:
        """The column flags that read them, given what the table calls its columns."""


def action_cells(
    policies: Mapping[str, Description], items: Mapping[str, str | None]
) -> ActionCells:
    """The policy that decided last says what kind of action the journal is about."""
    actions = {policy: described.actions for policy, described in policies.items()}
    last = list(actions.values())[-1]
    if isinstance(last, Amounts):
        return AmountCells(
            {p: a for p, a in actions.items() if isinstance(a, Amounts) and _alike(a, last)}
        )
    return ChoiceCells({p: a.labels for p, a in actions.items() if isinstance(a, Choices)})


def _alike(one: Amounts, other: Amounts) -> bool:
    return set(one.names) == set(other.names) or len(one.names) == len(other.names) == 1


def taken(batch: pl.DataFrame, policies: Mapping[str, Any]) -> list[Any]:
    """The actions that these policies took, and None for the others' rows."""
    theirs = pl.when(pl.col("policy").is_in(list(policies))).then("action")
    return parsed(batch.select(theirs).to_series())


@dataclass
class ChoiceCells:
    labels: dict[str, tuple[Label, ...]]  # of each policy
    narrowed: bool = False  # whether any request ruled something out
    seen: set[str] = field(default_factory=set)

    def count(self, batch: pl.DataFrame) -> None:
        self.narrowed |= batch["available"].count() > 0
        self.seen.update(map(label_of, parsed(batch["action"].unique())))

    def columns(self, batch: pl.DataFrame) -> list[pl.Series]:
        types = frozenset(type(label) for labels in self.labels.values() for label in labels)
        actions = taken(batch, self.labels)
        if types not in DTYPES:
            actions = [None if action is None else label_of(action) for action in actions]
        available = batch["available"].str.json_decode(TEXTS)
        if self._listed:
            own = batch["policy"].replace_strict(self._texts, default=None, return_dtype=TEXTS)
            available = available.fill_null(own)
        return [pl.Series("action", actions, DTYPES.get(types, pl.String)), available]

    def flags(self, names: Mapping[str, str]) -> dict[str, Any]:
        return {"available": names["available"] if self._listed else None}

    @cached_property
    def _texts(self) -> dict[str, list[str]]:
        return {policy: list(map(label_of, labels)) for policy, labels in self.labels.items()}

    @cached_property
    def _listed(self) -> bool:
        """Rows need lists, unless every action was open to every decision and was taken."""
        return self.narrowed or any(set(texts) != self.seen for texts in self._texts.values())


@dataclass
class AmountCells:
    amounts: dict[str, Amounts]  # of each policy

    def count(self, batch: pl.DataFrame) -> None:
        pass

    @cached_property
    def _last(self) -> Amounts:
        return list(self.amounts.values())[-1]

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
