"""Search for the small tree that earns most, as policytree does (Zhou, Athey and Wager, 2023).

`gains` say what each row would earn under each option, and a leaf takes one option. Two levels are
searched in full, on bins, and each split is then moved to its exact best place. For a deeper tree,
each column of the best tree so far is tried on top, with a new search on either side.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations_with_replacement

import numpy as np

from nextbest.arrays import Flags, Floats
from nextbest.models.splits import BINS, Binned, RawColumn, best_condition, binned
from nextbest.reasons.tree import Condition, Tree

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
