"""Small trees that imitate a target policy, and are targets themselves, for each kind of action."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from nextbest.actions.amounts import Amounts
from nextbest.actions.catalogue import Listed
from nextbest.actions.choices import Choices, availability
from nextbest.actions.items import Described
from nextbest.arrays import Flags, Floats, Indices
from nextbest.evaluation.targets.items import ItemRule, Scored
from nextbest.evaluation.targets.target import AmountTarget, ChoiceTarget, ItemTarget, Target
from nextbest.logs.log import Log
from nextbest.logs.privacy import rounded
from nextbest.models.rankings import MOST_OPTIONS, ScoredRows
from nextbest.policies.samplers import top
from nextbest.reasons.tree import Rule, Tree, number, rules_of
from nextbest.tables.kinds import Kind
from nextbest.tables.layout import AVAILABLE, WEIGHT
from nextbest.tables.spellings import label_of

DESCRIPTION = "the nearest small tree"
EVIDENCE = 3.0  # standard errors; a sketch is better short
PAIRED = 8  # columns in the search; every run makes a report, so this must be quick
LEVELS = 8  # amounts that the search picks among, before each leaf gets its own mean
MOST_PAIRS = 200_000  # of a row and an item, to be scored

Shape = int | Tree  # a depth to search to, or a tree whose splits are only to be moved


class TreeChoices(ChoiceTarget):
    description = DESCRIPTION

    def __init__(self, tree: Tree) -> None:
        self._tree = tree

    def probabilities(self, rows: pl.DataFrame, available: Flags) -> Floats:
        best = np.where(available, self._tree.scored(rows), -np.inf).argmax(axis=1)
        return np.asarray(best[:, None] == np.arange(available.shape[1]), float)


class TreeAmounts(AmountTarget):
    """A leaf's scores are its amounts."""

    description = DESCRIPTION

    def __init__(self, tree: Tree) -> None:
        self._tree = tree

    def amounts(self, rows: pl.DataFrame, random: np.random.Generator) -> Floats:
        return np.array(self._tree.scored(rows))


class TreeItems(ItemRule):
    """A leaf scores the `named` items, and the rest come after them."""

    description = DESCRIPTION

    def __init__(self, tree: Tree, named: Indices, log: Log) -> None:
        super().__init__(log)
        self._tree, self._column = tree, np.full(len(self.keys), len(named))
        self._column[named] = np.arange(len(named))

    def scored(self, rows: pl.DataFrame) -> Scored:
        scores = self._tree.scored(rows)
        scores = np.column_stack([scores, scores.min(axis=1) - 1])
        for some, places in self.candidates(rows):
            yield some, places, {"scores": scores[some[:, None], self._column[places]]}


class Imitator(ABC):
    """Fits trees on these `rows`, over these columns."""

    def __init__(self, log: Log, rows: pl.DataFrame, kinds: Mapping[str, Kind]) -> None:
        self.log, self.rows, self.kinds = log, rows, kinds

    @abstractmethod
    def choices(self, target: Any, rows: pl.DataFrame) -> Any:
        """What the target does in each row."""

    @abstractmethod
    def moved(self, before: Any, after: Any) -> float:
        """How far two sets of choices differ: 0 if they are the same."""

    @abstractmethod
    def tree(self, choices: Any, shape: Shape) -> Tree: ...

    @abstractmethod
    def target(self, tree: Tree) -> Target: ...

    @abstractmethod
    def rules(self, tree: Tree) -> list[Rule]: ...

    def agreement(self, tree: Tree, choices: Any) -> float:
        return 1 - self.moved(choices, self.choices(self.target(tree), self.rows))

    def _worded(self, tree: Tree, names: Sequence[str], masked: bool, shown: int = 1) -> list[Rule]:
        """A summary need not say where blanks would go, in a column that has none."""
        filled = [name for name in tree.columns if not self.rows[name].has_nulls()]
        return rules_of(tree, self.kinds, names, masked, shown, filled)

    def _ranked(self, scores: Floats, available: Flags, shape: Shape) -> Tree:
        scored = ScoredRows(self.rows, scores, available, self.rows[WEIGHT].to_numpy())
        search = replace(
            scored.search(self.kinds, self.log.common_labels), paired=PAIRED, finalists=1
        )
        start = search.best(shape) if isinstance(shape, int) else shape
        return scored.ranked(search.simplified(start, EVIDENCE))


class ChoiceImitator(Imitator):
    def choices(self, target: ChoiceTarget, rows: pl.DataFrame) -> Floats:
        return target.probabilities(rows, self._available(rows))

    def moved(self, before: Floats, after: Floats) -> float:
        return float(np.abs(before - after).sum(axis=1).mean() / 2)

    def tree(self, choices: Floats, shape: Shape) -> Tree:
        return self._ranked(choices, self._available(self.rows), shape)

    def target(self, tree: Tree) -> Target:
        return TreeChoices(tree)

    def rules(self, tree: Tree) -> list[Rule]:
        assert isinstance(self.log.actions, Choices)
        names = [label_of(label) for label in self.log.actions.labels]
        return self._worded(tree, names, not self._available(self.rows).all())

    def _available(self, rows: pl.DataFrame) -> Flags:
        return availability(rows[AVAILABLE], self.log.actions.count)


class AmountImitator(Imitator):
    @cached_property
    def _amounts(self) -> Amounts:
        assert isinstance(self.log.actions, Amounts)
        return self.log.actions

    @cached_property
    def _ranges(self) -> Floats:
        ranges = np.subtract(self._amounts.high, self._amounts.low)
        return np.where(ranges > 0, ranges, 1.0)

    def choices(self, target: AmountTarget, rows: pl.DataFrame) -> Floats:
        """A random policy makes the same draws each time."""
        random, own = np.random.default_rng(0), self._amounts
        amounts = target.amounts(rows, random)
        return (
            random.uniform(own.low, own.high, (len(rows), own.count))
            if amounts is None
            else amounts
        )

    def moved(self, before: Floats, after: Floats) -> float:
        """As a share of the range."""
        return float(np.mean(np.abs(before - after) / self._ranges))

    def agreement(self, tree: Tree, choices: Floats) -> float:
        missed = np.mean(((choices - tree.scored(self.rows)) / self._ranges) ** 2)
        spread = np.var(choices / self._ranges, axis=0).mean()
        return 1.0 if spread < 1e-6 else max(0.0, float(1 - missed / spread))

    def tree(self, choices: Floats, shape: Shape) -> Tree:
        scaled = choices / self._ranges
        along = np.linalg.svd(scaled - scaled.mean(axis=0), full_matrices=False)[0][:, 0]
        slices = np.array_split(np.argsort(along), min(LEVELS, len(along)))
        levels = np.array([scaled[own].mean(axis=0) for own in slices])
        scores = -((scaled[:, None] - levels) ** 2).sum(axis=2).round(6)
        tree = self._ranked(scores, np.ones(scores.shape, bool), shape)
        step = 10 ** np.floor(np.log10(self._ranges) - 2)

        def leaf(old: Tree, own: Flags) -> Tree:
            amounts = (choices[own].mean(axis=0) / step).round() * step
            low, high = self._amounts.low, self._amounts.high  # either may be one customer's
            fine = self._ranges / 10
            amounts = amounts.clip(rounded(low, fine, np.ceil), rounded(high, fine, np.floor))
            return Tree(scores=[float(f"{each:.12g}") for each in amounts], share=old.share)

        return tree.with_leaves(self.rows, leaf)

    def target(self, tree: Tree) -> Target:
        return TreeAmounts(tree)

    def rules(self, tree: Tree) -> list[Rule]:
        names = self._amounts.names
        return [
            replace(rule, actions=[", ".join(map("{} {}".format, names, map(number, leaf.scores)))])
            for rule, (_, leaf) in zip(self._worded(tree, names, False), tree.leaves(), strict=True)
        ]


class ItemImitator(Imitator):
    """Its trees name the items that the first target it sees picks most."""

    def __init__(self, log: Log, rows: pl.DataFrame, kinds: Mapping[str, Kind]) -> None:
        assert log.items is not None
        self._keys, self._named = log.item_names, np.empty(0, np.intp)
        pairs = Listed(rows[AVAILABLE], len(self._keys)).lengths.sum()
        super().__init__(log, rows.gather_every(1 + pairs // MOST_PAIRS), kinds)

    def choices(self, target: ItemTarget, rows: pl.DataFrame) -> Indices:
        """[row, place]: the items with the best scores, and -1 where there are too few."""
        found = np.full((len(rows), target.size), -1)
        for some, places, outputs in target.scored(rows):
            best = top(outputs["scores"], places >= 0, target.size)
            found[some] = np.where(best < 0, -1, np.take_along_axis(places, best, axis=1))
        return found

    def moved(self, before: Indices, after: Indices) -> float:
        return float(1 - (before[:, :, None] == after[:, None]).any(axis=2).mean())

    def tree(self, choices: Indices, shape: Shape) -> Tree:
        if not len(self._named):
            items, counts = np.unique(choices[choices >= 0], return_counts=True)
            most = max(MOST_OPTIONS, 4 * choices.shape[1])
            self._named = items[np.argsort(-counts, kind="stable")[:most]]
        # An earlier place in a slate counts for more.
        worth = 1 / np.arange(1, choices.shape[1] + 1)
        scores = (choices[:, None] == self._named[:, None]) @ worth
        listed = self.rows[AVAILABLE].list
        open_ = [listed.contains(int(item)).fill_null(True).to_numpy() for item in self._named]
        return self._ranked(scores, np.column_stack(open_), shape)

    def target(self, tree: Tree) -> Target:
        return TreeItems(tree, self._named, self.log)

    def rules(self, tree: Tree) -> list[Rule]:
        assert isinstance(self.log.actions, Described)
        masked, shown = self.rows[AVAILABLE].null_count() < len(self.rows), self.log.actions.shown
        return self._worded(tree, self._keys[self._named].to_list(), masked, shown)


IMITATORS: dict[str, type[Imitator]] = {
    "choices": ChoiceImitator,
    "amounts": AmountImitator,
    "items": ItemImitator,
    "slates": ItemImitator,
}
