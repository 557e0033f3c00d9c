"""Search for the small tree that earns most, as policytree does (Zhou, Athey and Wager, 2023).

`gains` say what each row would earn under each option, and a leaf takes one option. Two levels are
searched in full, on bins, and each split is then moved to its exact best place. For a deeper tree,
each column of the best tree so far is tried on top, with a new search on either side.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property
from itertools import combinations_with_replacement
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from nextbest.arrays import Flags, Floats, Indices
from nextbest.policy.reasons.tree import Condition, Tree

BINS = 32  # of a column, in the search over pairs. `best_condition` then tries every value.
EVERY_SUBSET = 6  # up to this many labels, every way to part them is tried


@dataclass(frozen=True)
class RawColumn:
    """Plain arrays, since a search makes thousands of small selections."""

    name: str
    values: NDArray[Any]  # numbers; or places among `labels`, and just past them for any other
    labels: Sequence[str] | None = None  # those that a condition may name

    @classmethod
    def of(cls, cells: pl.Series, labels: Sequence[str] | None = None) -> "RawColumn":
        if labels is None:
            return cls(cells.name, cells.to_numpy())
        places = cells.fill_null("").cast(pl.Enum(labels), strict=False).to_physical()
        return cls(cells.name, places.cast(pl.Int64).fill_null(len(labels)).to_numpy(), labels)

    def where(self, rows: Flags) -> "RawColumn":
        return RawColumn(self.name, self.values[rows], self.labels)

    def meets(self, condition: Condition) -> Flags:
        if self.labels is None:
            return condition.holds_for(self.values)
        named = set(condition.labels)
        return np.asarray(np.array([*(each in named for each in self.labels), False])[self.values])


@dataclass(frozen=True)
class Binned:
    """A column's rows in at most BINS bins, and the ways to part those."""

    column: str
    codes: Indices
    sides: Flags  # [condition, bin]: whether the bin's rows meet it
    values: Sequence[float] | Sequence[str]  # each bin's lowest, but for the last: blank or rare

    def condition(self, index: int) -> Condition:
        met = np.flatnonzero(self.sides[index]).tolist()
        if isinstance(self.values[0], str):
            return Condition(column=self.column, labels=sorted(self.values[each] for each in met))
        after = met[-1] + 1
        return Condition(
            column=self.column,
            low=self.values[met[0]] if met[0] else None,
            high=self.values[after] if after < len(self.values) else None,
        )


def binned(cells: RawColumn, gains: Floats) -> Binned | None:
    """None if nothing parts the rows. `gains` is [row, option]."""
    values = cells.values
    if cells.labels is not None:
        counts = np.bincount(values, minlength=len(cells.labels) + 1)
        common = np.argsort(-counts[:-1], kind="stable")[
            : min(BINS - 1, np.count_nonzero(counts[:-1]))
        ]
        places = np.full(len(counts), len(common))
        places[common] = np.arange(len(common))
        labels, codes = [cells.labels[each] for each in common], places[values]
        return (
            Binned(cells.name, codes, _subsets(codes, len(labels), gains), labels)
            if labels
            else None
        )
    known = np.sort(values[filled := np.isfinite(values)])
    lowest = np.unique(known)
    if len(lowest) >= BINS:
        lowest = np.unique(known[np.arange(BINS - 1) * len(known) // (BINS - 1)])
    if len(lowest) < 1 + filled.all():
        return None
    below = np.tri(len(lowest), len(lowest) + 1, dtype=bool)
    above = below[-1] & ~below[:-1]
    sides = below[:-1] if filled.all() else np.vstack([below, above])
    codes = np.where(filled, np.searchsorted(lowest, values, "right") - 1, len(lowest))
    return Binned(cells.name, codes, sides, lowest.tolist())


def _subsets(codes: Indices, count: int, gains: Floats) -> Flags:
    """Every set of a few labels. Of more: each alone, and those that gain most from an option."""
    if count <= EVERY_SUBSET:
        return np.asarray(np.arange(1, 2**count)[:, None] >> np.arange(count + 1) & 1, bool)
    advantages = (gains - gains.mean(axis=1, keepdims=True)).T
    means = np.array([np.bincount(codes, each)[:count] for each in advantages])
    ranks = (-means / np.bincount(codes)[:count]).argsort(axis=1).argsort(axis=1)
    sizes = np.unique(np.linspace(2, count, max(2, 2 * BINS // len(ranks))).round())
    sets = np.vstack([np.eye(count, dtype=bool), *(ranks < size for size in sizes)])
    return np.pad(np.unique(sets, axis=0), ((0, 0), (0, 1)))


def best_condition(
    cells: RawColumn, gain: Floats, fewest: int, slack: float = 0.0
) -> tuple[Condition, bool] | None:
    """The one that best picks out the rows with a `gain`, and whether they are those that meet it.

    Each side keeps `fewest` rows. With `slack`, a threshold is the roundest that loses no more.
    What the rows never held, be it a blank or a label, goes with the larger side.
    """
    if cells.labels is not None:
        return _best_labels(cells, cells.labels, gain, fewest, slack)
    values = cells.values
    filled = np.isfinite(values)
    distinct, place = np.unique(values[filled], return_inverse=True)
    below, rows_below = np.bincount(place, gain[filled]).cumsum(), np.bincount(place).cumsum()
    if not len(distinct):
        return None
    # [blanks go up or down, the highest value that goes down]
    sums = np.array([below, below + gain[~filled].sum()])
    counts = np.array([rows_below, rows_below + (~filled).sum()])
    allowed = np.minimum(counts, len(gain) - counts) >= fewest
    earned = np.where(allowed, np.array([sums, gain.sum() - sums]), -np.inf)
    up, blanks_down, last = np.unravel_index(earned.argmax(), earned.shape)
    if not allowed[blanks_down, last]:
        return None
    if last == len(distinct) - 1:
        return Condition(column=cells.name), not up
    curve = earned[up, blanks_down]
    threshold = distinct[last + 1]
    if slack:
        threshold = _roundest(distinct, curve >= curve[last] - slack, int(last))
    if blanks_down if not filled.all() else 2 * rows_below[last] > len(gain):
        return Condition(column=cells.name, low=threshold), bool(up)
    return Condition(column=cells.name, high=threshold), not up


def _best_labels(
    cells: RawColumn, labels: Sequence[str], gain: Floats, fewest: int, slack: float
) -> tuple[Condition, bool] | None:
    sums, counts = (np.bincount(cells.values, each, len(labels) + 1) for each in (gain, None))
    rest_gains = sums[-1] > 0 if counts[-1] else 2 * counts[sums > 0].sum() > len(gain)
    named = (-sums if rest_gains else sums)[:-1] > slack / len(sums)
    if not fewest <= counts[:-1][named].sum() <= len(gain) - fewest:
        return None
    chosen = sorted(label for label, each in zip(labels, named, strict=True) if each)
    return Condition(column=cells.name, labels=chosen), not rest_gains


def _roundest(distinct: Floats, good: Flags, best: int) -> float:
    """The number with the fewest digits, near the `best` value, that parts them just after a
    `good` one."""
    near, size = Decimal(distinct[best + 1]), Decimal(np.abs(distinct[best : best + 2]).max())
    for power in range(size.adjusted() + 2, size.adjusted() - 15, -1):
        for step in (Decimal(10) ** power, Decimal(10) ** power / 2):
            whole = (near / step).to_integral_value()
            for threshold in (float((whole + more) * step) + 0.0 for more in (0, -1, 1)):
                last = int(np.searchsorted(distinct, threshold)) - 1
                if 0 <= last < len(distinct) - 1 and good[last]:
                    return threshold
    return float(near)


MOST_PAIRED = 40  # columns in the search over pairs, whose time grows with their square
FINALISTS = 4  # the best trees on bins, each from another top column, that are then made exact
MOST_POLISHES = 4  # passes over a tree's splits; nearly always, the second changes nothing
# Shares of a tree's gain over the best single option: what a split must add to be worth a reader's
# time, and what a round threshold may lose.
LEAST_ADDED, ROUNDING = 0.01, 0.002


@dataclass(frozen=True)
class TreeSearch:
    columns: Mapping[str, RawColumn]
    gains: Floats  # [row, option]
    fewest: int = 1  # rows in a leaf
    paired: int = MOST_PAIRED
    finalists: int = FINALISTS

    def tree(self, depth: int, evidence: float = 0.0) -> Tree:
        """With round thresholds, and only splits that add this many standard errors."""
        return self.simplified(self.best(depth), evidence)

    def simplified(self, tree: Tree, evidence: float) -> Tree:
        tree = self.settled(tree)
        gain = self.value(tree) - self.value(self.leaf)
        tree = self.pruned(tree, evidence, (LEAST_ADDED if evidence else 0) * gain)
        return self.pruned(self._for(tree).polished(self.settled(tree), ROUNDING * gain), 0, 0)

    def best(self, depth: int) -> Tree:
        if not depth or not self._binned:
            return self.leaf
        if depth == 1:
            return max(map(self.settled, self._stumps), key=self.value)
        if depth == 2:
            return max(map(self.settled, [self._stumps[0], *self._pairs()]), key=self.value)
        best, tried = self.best(2), set[str]()
        for _ in range(2 * self.finalists - 1):
            if (top := next((c for c in best.conditions if c.column not in tried), None)) is None:
                break
            tried.add(top.column)
            yes, no = (side.best(depth - 1) for side in self._sides(top))
            best = max(best, self.settled(Tree(split=(top, yes, no))), key=self.value)
        return best

    def earned(self, tree: Tree) -> Floats:
        """By each row."""
        if tree.split is None:
            return self.gains[:, np.argmax(tree.scores)]
        condition, yes, no = tree.split
        return np.where(self.meets(condition), self.earned(yes), self.earned(no))

    def meets(self, condition: Condition) -> Flags:
        return self.columns[condition.column].meets(condition)

    def value(self, tree: Tree) -> float:
        return float(self.earned(tree).sum())

    @cached_property
    def leaf(self) -> Tree:
        return Tree(scores=self.gains.sum(axis=0).tolist())

    def refitted(self, tree: Tree) -> Tree:
        """The same splits, with each leaf's best option."""
        if tree.split is None:
            return self.leaf
        condition, yes, no = tree.split
        met, unmet = self._sides(condition)
        return Tree(split=(condition, met.refitted(yes), unmet.refitted(no)))

    def settled(self, tree: Tree) -> Tree:
        """Polished for as long as that helps."""
        search = self._for(tree)
        tree = search.refitted(tree)
        for _ in range(MOST_POLISHES):
            before, tree = search.value(tree), search.polished(tree)
            if search.value(tree) <= before:
                break
        return tree

    def polished(self, tree: Tree, slack: float = 0.0) -> Tree:
        """From the top down, each split moves within its column to suit the branches below it."""
        if tree.split is None or len(self.gains) < 2 * self.fewest:
            return self.leaf
        condition, yes, no = tree.split
        gain, cells = self.earned(yes) - self.earned(no), self.columns[condition.column]
        if found := best_condition(cells, gain, self.fewest, slack):
            condition, (yes, no) = found[0], (yes, no) if found[1] else (no, yes)
        met, unmet = self._sides(condition)
        if min(len(met.gains), len(unmet.gains)) < self.fewest:
            return self.polished(yes if len(met.gains) > len(unmet.gains) else no, slack)
        return Tree(split=(condition, met.polished(yes, slack), unmet.polished(no, slack)))

    def pruned(self, tree: Tree, evidence: float, least: float) -> Tree:
        """From the bottom up, a split gives way to a leaf or a branch that it does not beat."""
        if tree.split is None:
            return self.leaf
        condition, *branches = tree.split
        sides = zip(self._for(tree)._sides(condition), branches, strict=True)
        yes, no = (side.pruned(branch, evidence, least) for side, branch in sides)
        tree = Tree(split=(condition, yes, no))
        own = self.earned(tree)

        def is_beaten(simpler: Tree) -> bool:
            added = own - self.earned(simpler)
            return bool(added.sum() > max(least, evidence * np.linalg.norm(added)))

        raised = [self.settled(branch) for branch in (yes, no) if branch.split]
        simpler = [self.leaf, *raised, *self._turned(tree, evidence, least)]
        rivals = [each for each in simpler if not is_beaten(each)]
        return self.pruned(max(rivals, key=self.value), evidence, least) if rivals else tree

    def _turned(self, tree: Tree, evidence: float, least: float) -> list[Tree]:
        """Where both branches ask about one column, asking that first may save a rule."""
        assert tree.split is not None
        top, *branches = tree.split
        below = [branch.conditions[0] for branch in branches if len(branch.conditions) == 1]
        if len(below) != 2 or below[0].column != below[1].column:
            return []
        stump = Tree(split=(top, self.leaf, self.leaf))
        sides = self._for(tree)._sides(below[0])
        yes, no = (side.pruned(side.refitted(stump), evidence, least) for side in sides)
        return [] if yes.split and no.split else [self.settled(Tree(split=(below[0], yes, no)))]

    def _for(self, tree: Tree) -> "TreeSearch":
        return replace(self, columns={name: self.columns[name] for name in tree.columns})

    def _sides(self, condition: Condition) -> tuple["TreeSearch", "TreeSearch"]:
        def where(own: Flags) -> TreeSearch:
            columns = {name: cells.where(own) for name, cells in self.columns.items()}
            return replace(self, columns=columns, gains=self.gains[own])

        return where(holds := self.meets(condition)), where(~holds)

    @cached_property
    def _channels(self) -> Floats:
        """[channel, row]: a count, then what each other option gains over the first."""
        return np.vstack([np.ones(len(self.gains)), (self.gains[:, 1:] - self.gains[:, :1]).T])

    @cached_property
    def _binned(self) -> list[Binned]:
        """Of a wide table, those along which the options' gains vary most."""
        if len(self.gains) < 2 * self.fewest or self.gains.shape[1] < 2:
            return []

        def variation(column: Binned) -> float:
            counts, *sums = self._sums(column.codes, column.sides.shape[1])
            centred = sums - np.outer(np.sum(sums, axis=1), counts / counts.sum())
            return float(np.abs(centred @ column.sides.T).max())

        columns = [found for cells in self.columns.values() if (found := binned(cells, self.gains))]
        return sorted(columns, key=variation, reverse=True)[: self.paired]

    def _sums(self, codes: np.ndarray, bins: int) -> Floats:
        return np.array([np.bincount(codes, channel, bins) for channel in self._channels])

    def _worth(self, sums: Floats) -> Floats:
        """Of leaves with these sums of the channels, which are the first axis."""
        return np.where(sums[0] >= self.fewest, sums[1:].max(axis=0, initial=0), -np.inf)

    @cached_property
    def _stumps(self) -> list[Tree]:
        """The best trees of one split, best first."""
        found = []
        for column in self._binned:
            sums = self._sums(column.codes, column.sides.shape[1])
            worth = self._worth(sums @ column.sides.T) + self._worth(sums @ ~column.sides.T)
            found.append((worth.max(), column.condition(int(worth.argmax()))))
        found.sort(key=lambda each: -each[0])
        return [Tree(split=(top, self.leaf, self.leaf)) for _, top in found[: self.finalists]]

    def _pairs(self) -> list[Tree]:
        """The best trees of two levels. Every pair of columns has a table of sums by their bins."""
        columns, count = self._binned, len(self._binned)
        sides = np.zeros((count, max(len(each.sides) for each in columns), BINS), np.float32)
        for own, column in zip(sides, columns, strict=True):
            own[: len(column.sides), : column.sides.shape[1]] = column.sides
        tables = np.empty((count, len(self._channels), count, BINS, BINS), np.float32)
        for one, other in combinations_with_replacement(range(count), 2):
            sums = self._sums(columns[one].codes * BINS + columns[other].codes, BINS**2)
            tables[one, :, other] = sums = sums.reshape(-1, BINS, BINS)
            tables[other, :, one] = sums.swapaxes(1, 2)

        def branch(sums: np.ndarray) -> tuple[Floats, np.ndarray]:
            """From [channel, column, top, bin]: for each top, its worth and its split, or -1."""
            whole, met = sums[:, :1].sum(axis=3, keepdims=True), sums @ sides.swapaxes(1, 2)
            worth = (self._worth(met) + self._worth(whole - met)).swapaxes(0, 1)
            worth = np.hstack([self._worth(whole)[0], worth.reshape(len(worth), -1)])
            return worth.max(axis=1), worth.argmax(axis=1) - 1

        def stump(place: int) -> Tree:
            if place < 0:
                return self.leaf
            column, index = divmod(place, sides.shape[1])
            return Tree(split=(columns[column].condition(index), self.leaf, self.leaf))

        found = []
        for column, own, table in zip(columns, sides, tables, strict=True):
            tops = own[: len(column.sides)]
            (met, yes), (unmet, no) = branch(tops @ table), branch((1 - tops) @ table)
            top = int((met + unmet).argmax())
            tree = Tree(split=(column.condition(top), stump(yes[top]), stump(no[top])))
            found.append((met[top] + unmet[top], tree))
        return [tree for _, tree in sorted(found, key=lambda each: -each[0])[: self.finalists]]
