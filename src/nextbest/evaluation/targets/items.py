"""Target policies that choose items, one at a time or as slates."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from nextbest import memory
from nextbest.actions.catalogue import Listed, Places
from nextbest.actions.items import Described
from nextbest.arrays import Floats, Indices
from nextbest.errors import InputError
from nextbest.evaluation.targets.target import (
    AT_RANDOM,
    BEST_SINGLE,
    NONE_AVAILABLE,
    ItemTarget,
    Naming,
    Stating,
    decisions_of,
    describe,
)
from nextbest.features.graph import Feed
from nextbest.logs.log import Log
from nextbest.policies.items import ItemPolicy
from nextbest.policies.samplers import Sampler
from nextbest.tables import spellings
from nextbest.tables.layout import AVAILABLE, LOGGED, ROW

Scored = Iterator[tuple[Indices, Places, Feed]]


class ServedItems(ItemTarget):
    def __init__(self, policy: ItemPolicy, log: Log) -> None:
        assert isinstance(log.actions, Described)
        assert log.items is not None
        self.policy, self.description = policy, describe(policy)
        self.sampler, self.size = policy.manifest.sampler, policy.size
        self._catalogue = policy.catalogue_of(log.items.drop(LOGGED), log.actions.features)

    def scored(self, rows: pl.DataFrame) -> Scored:
        return self.policy.scored(rows, self._catalogue)


class ItemRule(ItemTarget):
    """A target without a model, which knows items by their keys."""

    def __init__(self, log: Log) -> None:
        assert isinstance(log.actions, Described)
        assert log.items is not None
        self.actions, self.keys, self.size = log.actions, log.items.to_series(), log.actions.shown

    def candidates(self, rows: pl.DataFrame) -> Iterator[tuple[Indices, Places]]:
        return Listed(rows[AVAILABLE], len(self.keys)).groups(memory.SMALL_BATCH // 8)

    def open_items(self, rows: pl.DataFrame) -> Indices:
        """How many each row has."""
        found = np.zeros(len(rows), np.intp)
        for some, places, _ in self.scored(rows):
            found[some] = (places >= 0).sum(axis=1)
        return found


class UniformItems(ItemRule):
    description, sampler = AT_RANDOM, Sampler(name="epsilon", epsilon=1)

    def scored(self, rows: pl.DataFrame) -> Scored:
        for some, places in self.candidates(rows):
            yield some, places, {"scores": np.zeros(places.shape)}


class RankedItems(ItemRule):
    description = BEST_SINGLE

    def __init__(self, scores: Floats, log: Log) -> None:
        super().__init__(log)
        self._scores = scores

    def scored(self, rows: pl.DataFrame) -> Scored:
        for some, places in self.candidates(rows):
            yield some, places, {"scores": self._scores[places]}


class StatedItems(ItemRule):
    sampler = Sampler(name="softmax")  # of log-probabilities

    def __init__(self, rule: Stating, log: Log) -> None:
        super().__init__(log)
        self._rule, self.description = rule, rule.description
        self._places = rule.places(self.keys.to_list(), log)
        for rows in decisions_of(log):
            log.table.forbid(rows.filter(self.open_items(rows) == 0), pl.lit(True), NONE_AVAILABLE)

    def scored(self, rows: pl.DataFrame) -> Scored:
        for some, places in self.candidates(rows):
            stated = self._rule.of(rows[some], self._places[places])
            scores = np.log(np.where(stated > 0, stated, 1))
            yield some, np.where(stated > 0, places, -1), {"scores": scores}


class NamedItems(ItemRule):
    def __init__(self, rule: Naming, log: Log) -> None:
        super().__init__(log)
        if self.actions.key is None:
            raise InputError("These items have no key for --always or --choice to name. Use --run.")
        self._rule, self.description, self.size = rule, rule.description, 1
        for rows in decisions_of(log):
            wanted, found = self._wanted(rows), self.open_items(rows)
            self.size = max(self.size, int(found.max()))
            wrong = (found == 0) | (found != wanted.list.len().to_numpy())
            log.table.forbid(
                rows.select(ROW, wanted=wanted).filter(wrong),
                pl.lit(True),
                f'{rule.subject} is "<cell>", but it must name items that are available here, '
                f"each once. {rule.way_out}",
                cell=pl.col("wanted").list.join("|"),
            )

    def scored(self, rows: pl.DataFrame) -> Scored:
        """Only the named items are open, and they score in the order that they are named."""
        known = pl.Enum(self.keys.unique())
        codes = self.keys.cast(known).to_physical().to_numpy()
        coded = pl.element().cast(known, strict=False).to_physical().cast(pl.Int32).fill_null(-1)
        listed = Listed(self._wanted(rows).list.eval(coded))
        wanted = listed.first(listed.lengths.max(initial=1))
        for some, places in self.candidates(rows):
            hits = codes[places][..., None] == wanted[some, None]
            scores = -hits.argmax(axis=2) * 1.0
            yield some, np.where(hits.any(axis=2), places, -1), {"scores": scores}

    def _wanted(self, rows: pl.DataFrame) -> pl.Series:
        cell, dtype = self._rule.cell, rows.schema.get(self._rule.column or "", pl.String())
        texts = pl.concat_list(spellings.label(cell)).list.drop_nulls()
        if self.actions.cell_kind == "list":
            texts = spellings.items(cell, dtype)
        return rows.select(ROW, wanted=texts.fill_null([]))["wanted"]
