"""From a score for each row and action to a tree whose leaves rank the actions.

A row gets the first action of its leaf's ranking that is available to it. So where actions can be
closed, the options of the search are rankings, and its gains are what each ranking would earn.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise, permutations

import numpy as np
import polars as pl

from nextbest.arrays import Flags, Floats, Indices
from nextbest.data.kinds import Kind
from nextbest.data.privacy import CommonLabels, rounded_among
from nextbest.models.policy_tree import RawColumn, TreeSearch
from nextbest.policy.reasons.tree import Tree

MOST_OPTIONS = 16  # the search's time grows with them
MOST_RIVALS = 4  # actions that are also tried in each order of two, where some can be closed
MOST_NAMED = 60  # labels of a column; a longer list is no rule that a person can read
APART = 1e-5  # of the scores' size: the least gap that single precision is sure to keep
FITS = 10  # rounds of fitting a level for each row and a value for each action, in turn
# No leaf, and no label that a rule names, stands for fewer rows: that would be a list of people.
FEWEST_ROWS, LEAST_SHARE = 10, 0.005


@dataclass(frozen=True)
class ScoredRows:
    """Decisions in the form of layout.py, with what each action would have earned in each."""

    rows: pl.DataFrame
    scores: Floats  # [row, action]
    available: Flags
    weight: Floats

    def search(self, kinds: Mapping[str, Kind], common: CommonLabels) -> TreeSearch:
        """Over numbers, booleans and the `common` labels.

        Numbers are rounded down first, so that no threshold is one customer's exact value.
        """
        columns = {}
        for name, kind in kinds.items():
            if kind in ("number", "boolean"):
                values = self.rows[name].to_numpy()
                columns[name] = RawColumn(name, rounded_among(values, values, np.floor))
            elif kind == "label":
                counts = self.rows[name].fill_null("").alias("label").value_counts()
                named = pl.col("label").is_in(["", *common.get(name, ())])
                counts = counts.filter(named, pl.col("count") >= FEWEST_ROWS).sort("count", "label")
                labels = counts["label"].tail(MOST_NAMED).to_list()
                columns[name] = RawColumn.of(self.rows[name], labels)
        fewest = max(FEWEST_ROWS, round(LEAST_SHARE * len(self.rows)))
        return TreeSearch(columns, self.gains(self.scores), fewest)

    def gains(self, scores: Floats) -> Floats:
        """[row, option], for these [row, action] figures."""
        return self.weight[:, None] * np.take_along_axis(scores, self._taken, axis=1)

    def ranked(self, tree: Tree, charges: Floats | float = 0.0, size: float = 0.0) -> Tree:
        """From leaves that pick an option to leaves that score each action, less any `charges`.

        Scores fall along a leaf's ranking, even if numbers of this `size` come and go.
        """

        net = replace(self, scores=self.scores - charges)

        def leaf(old: Tree, own: Flags) -> Tree:
            values, ranking = net._values(own), self.options[np.argmax(old.scores)]
            lead = ranking[: 1 if self.available[own].all() else None]
            ranking = np.append(lead, [a for a in np.argsort(-values) if a not in lead]).astype(int)
            scores, gap = values.copy(), APART * (np.abs(values).max() + size or 1)
            for higher, lower in pairwise(ranking):
                scores[lower] = min(scores[lower], scores[higher] - gap)
            share = self.weight[own].sum() / self.weight.sum()
            return Tree(scores=scores.tolist(), share=round(share, 6))

        return tree.with_leaves(self.rows, leaf)

    @cached_property
    def options(self) -> Indices:
        """[option, place]: rankings that differ in their first action, or their first two."""
        order = np.argsort(-self._values(np.ones(len(self.rows), bool)), kind="stable").tolist()
        leads: list[tuple[int, ...]] = [(action,) for action in order[:MOST_OPTIONS]]
        if not self.available.all():
            leads += permutations(order[:MOST_RIVALS], 2)
        rankings = (tuple(dict.fromkeys([*lead, *order])) for lead in leads)
        return np.array(list(dict.fromkeys(rankings)))

    @cached_property
    def _taken(self) -> Indices:
        return np.column_stack([own[self.available[:, own].argmax(axis=1)] for own in self.options])

    def _values(self, own: Flags) -> Floats:
        """Each action's mean in these rows, allowing for which of them it was available in."""
        scores, weights = self.scores[own], self.available[own] * self.weight[own, None]
        counts, values = weights.sum(axis=0), np.zeros(scores.shape[1])
        for _ in range(1 if self.available[own].all() else FITS):
            level = ((scores - values) * weights).sum(axis=1) / np.maximum(
                weights.sum(axis=1), 1e-12
            )
            values = ((scores - level[:, None]) * weights).sum(axis=0) / np.maximum(counts, 1e-12)
        values += level @ self.weight[own] / max(self.weight[own].sum(), 1e-12)
        return np.where(
            counts > 0, values, values[counts > 0].min(initial=values.max()) - values.std()
        )
