"""The small tree that earns most while each of its uses stays within a room.

Prices come from column generation (Dantzig and Wolfe, 1960): the best mixture of the trees found so
far sets them, and the search at those prices adds a tree. Rules cannot be a mixture, so each tree
in it then has a few splits moved or added until it fits the rooms, and the best of them is kept.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.optimize import linprog

from nextbest.arrays import Flags, Floats
from nextbest.models.policy_tree import LEAST_ADDED, ROUNDING, TreeSearch, binned
from nextbest.policy.reasons.tree import Condition, Tree

MOST_ROUNDS = 8  # of pricing; one limit usually needs four
FINE = 100  # times all that the gains span, for using as much too much as the uses span
FILLED = 0.02  # of a room: a split that uses this much more of it needs no evidence


@dataclass(frozen=True)
class LimitedSearch:
    search: TreeSearch
    uses: Floats  # [limit, row, option], weighted as the gains are
    rooms: Floats

    def tree(self, depth: int, evidence: float) -> tuple[Tree, Floats]:
        """And the prices. Where no tree keeps the limits, it is the one that comes nearest."""
        free = self.search.tree(depth, evidence)
        if (self.totals(free)[1:] <= self.rooms).all():
            return free, np.zeros(len(self.rooms))
        trees = [free, *self._leaves]
        for _ in range(MOST_ROUNDS):
            totals = np.array([self.totals(tree) for tree in trees])
            shares, prices = self._mixture(totals)
            trees.append(self._at(prices).tree(min(depth, 2), evidence))
            priced = np.vstack([totals, self.totals(trees[-1])]) @ np.append(1, -prices)
            if priced[-1] <= priced[:-1].max() + ROUNDING * np.ptp(totals[:, 0]):
                break
        starts = [tree for tree, share in zip(trees, shares, strict=False) if share > 0]
        starts.append(self._at(prices).tree(depth, evidence))
        fitted = [self._fitted(tree, depth, evidence, prices) for tree in starts]
        worths = [self._worth(self.totals(tree)) for tree in fitted]
        enough = max(worths) - LEAST_ADDED * self._gain(fitted[int(np.argmax(worths))])
        near = (tree for tree, worth in zip(fitted, worths, strict=True) if worth >= enough)
        return self._rounded(min(near, key=lambda tree: len(list(tree.leaves())))), prices

    def adjusted(self, tree: Tree, depth: int, evidence: float, prices: Floats) -> Tree:
        """A tree that was found for other rooms, made to fit these."""
        return self._rounded(self._fitted(tree, depth, evidence, prices))

    def totals(self, tree: Tree) -> Floats:
        """The gain, and then each use."""
        return np.asarray(self._each(tree).sum(axis=1))

    @cached_property
    def _channels(self) -> Floats:
        return np.concatenate([self.search.gains[None], self.uses])

    @cached_property
    def _leaves(self) -> list[Tree]:
        return [Tree(scores=own.tolist()) for own in np.eye(self.search.gains.shape[1])]

    @cached_property
    def _fines(self) -> Floats:
        spans = np.ptp(self._channels, axis=2).sum(axis=1)
        return np.asarray(FINE * (spans[0] or 1) / np.where(spans[1:] > 0, spans[1:], 1))

    def _each(self, tree: Tree) -> Floats:
        """[channel, row]."""
        if tree.split is None:
            return self._channels[:, :, np.argmax(tree.scores)]
        condition, yes, no = tree.split
        return np.where(self.search.meets(condition), self._each(yes), self._each(no))

    def _worth(self, totals: Floats) -> Floats:
        """Channels are the last axis."""
        return np.asarray(totals[..., 0] - (totals[..., 1:] - self.rooms).clip(0) @ self._fines)

    def _gain(self, tree: Tree) -> float:
        """Over the best single option that keeps the limits, or that comes nearest."""
        totals = self._channels.sum(axis=1).T
        return abs(float(self.totals(tree)[0] - totals[self._worth(totals).argmax(), 0]))

    def _at(self, prices: Floats) -> TreeSearch:
        return replace(self.search, gains=np.tensordot(np.append(1, -prices), self._channels, 1))

    def _mixture(self, totals: Floats) -> tuple[Floats, Floats]:
        """Each tree's share in the best one, and the price of each limit."""
        count, scale = len(totals), np.ptp(totals[:, 0]) or 1
        best = linprog(
            np.append(totals[:, 0].min() - totals[:, 0], self._fines) / scale,
            np.hstack([totals[:, 1:].T, -np.eye(len(self.rooms))]),
            self.rooms,
            [np.arange(count + len(self.rooms)) < count],
            [1],
        )
        return best.x[:count], np.abs(best.ineqlin.marginals) * scale

    def _fitted(self, tree: Tree, depth: int, evidence: float, prices: Floats) -> Tree:
        """Each move must mend a limit, fill one that has a price, or stand clear of the noise."""
        for _ in range(2 * len(self.rooms) + 1):
            own = self._each(tree)
            before, everyone = own.sum(axis=1), np.ones(own.shape[1], bool)
            moves = self._moves(tree, everyone, depth, own)
            worth, moved = max(moves, key=lambda move: move[0], default=(-np.inf, tree))
            change, added = self._each(moved) - own, worth - self._worth(before)
            fills = (change[1:].sum(axis=1) > FILLED * np.abs(self.rooms)) & (prices > 0)
            clear = added > evidence * np.linalg.norm(change[0])
            mends = added > 0 and (before[1:] > self.rooms).any()
            if not (mends or (added > LEAST_ADDED * self._gain(tree) and (clear or fills.any()))):
                break
            tree = moved
        return self._tidied(tree, np.ones(len(self.search.gains), bool))

    def _moves(
        self, tree: Tree, among: Flags, depth: int, own: Floats
    ) -> Iterator[tuple[float, Tree]]:
        """What this node could become, with the worth of the whole tree, whose rows earn `own`."""
        rest, channels = own[:, ~among].sum(axis=1), self._channels[:, among]
        for leaf, totals in zip(self._leaves, channels.sum(axis=1).T, strict=True):
            yield float(self._worth(rest + totals)), leaf
        if tree.split is not None:
            condition, yes, no = tree.split
            pairs, holds = [(yes, no), (no, yes)], self.search.meets(condition)
            for worth, other in self._moves(yes, among & holds, depth - 1, own):
                yield worth, Tree(split=(condition, other, no))
            for worth, other in self._moves(no, among & ~holds, depth - 1, own):
                yield worth, Tree(split=(condition, yes, other))
        else:
            pairs = [pair for leaf in self._leaves for pair in ((tree, leaf), (leaf, tree))]
        if not depth or among.sum() < 2 * self.search.fewest:
            return
        earned = [[self._each(branch)[:, among] for branch in pair] for pair in pairs]
        for cells in self.search.columns.values():
            if (column := binned(cells.where(among), channels[0])) is None:
                continue
            sizes = column.sides @ np.bincount(column.codes, minlength=column.sides.shape[1])
            large = np.minimum(sizes, among.sum() - sizes) >= self.search.fewest
            for pair, (met, unmet) in zip(pairs, earned, strict=True):
                sums = [
                    np.bincount(column.codes, each, column.sides.shape[1]) for each in met - unmet
                ]
                totals = rest + unmet.sum(axis=1) + column.sides @ np.transpose(sums)
                worths = np.where(large, self._worth(totals), -np.inf)
                yield worths.max(), Tree(split=(column.condition(int(worths.argmax())), *pair))

    def _tidied(self, tree: Tree, among: Flags) -> Tree:
        """Without splits that no longer part any rows, or part them to no purpose."""
        if tree.split is None:
            return self._leaves[np.argmax(tree.scores)]
        condition, yes, no = tree.split
        holds = self.search.meets(condition)
        if not (among & holds).any() or not (among & ~holds).any():
            return self._tidied(yes if (among & holds).any() else no, among)
        yes, no = self._tidied(yes, among & holds), self._tidied(no, among & ~holds)
        return yes if yes == no else Tree(split=(condition, yes, no))

    def _rounded(self, tree: Tree) -> Tree:
        enough = self._worth(self.totals(tree)) - LEAST_ADDED * self._gain(tree)
        for condition in tree.conditions:
            shorter = (_with(tree, condition, short) for short in _shortened(condition))
            tree = next((t for t in shorter if self._worth(self.totals(t)) >= enough), tree)
        return tree


def _shortened(condition: Condition) -> Iterator[Condition]:
    """With its threshold to one digit, then two and so on, rounded to either side."""
    for end, value in condition.model_dump(include={"low", "high"}).items():
        for digits in range(1, 10) if value else ():
            step = 10 ** (np.floor(np.log10(abs(value))) + 1 - digits)
            for whole in sorted(
                (value // step, value // step + 1), key=lambda n: abs(n * step - value)
            ):
                yield condition.model_copy(update={end: float(f"{whole * step:.12g}")})


def _with(tree: Tree, old: Condition, new: Condition) -> Tree:
    if tree.split is None:
        return tree
    condition, yes, no = tree.split
    return Tree(
        split=(new if condition == old else condition, _with(yes, old, new), _with(no, old, new))
    )
