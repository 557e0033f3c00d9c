"""A small decision tree over raw columns, which a person can read and a graph can run."""

from collections.abc import Callable, Iterator
from operator import not_

import numpy as np
import polars as pl
from pydantic import Field

from nextbest.arrays import Flags, Floats
from nextbest.features.encoder import Encoder
from nextbest.features.graph import Graph
from nextbest.features.labels import Labels
from nextbest.features.numbers import Numbers
from nextbest.settings import Settings


def lower_twin(threshold: float) -> float:
    """A Float32 column holds 0.7 as 0.69999999, which must also count as at least 0.7."""
    if threshold.is_integer() or float(str(single := np.float32(threshold))) != threshold:
        return threshold
    return min(threshold, float(single))


class Condition(Settings):
    """The cell is one of `labels`, or else a number from `low` up to but not including `high`.

    A blank number never meets it. A blank label is the empty text. Booleans are 0 and 1.
    """

    column: str
    labels: tuple[str, ...] = Field((), exclude_if=not_)
    low: float | None = Field(None, exclude_if=lambda end: end is None)
    high: float | None = Field(None, exclude_if=lambda end: end is None)

    @property
    def ends(self) -> tuple[float, float]:
        most = np.finfo(float).max  # infinite cells count as blank
        low, high = self.low, self.high
        return -most if low is None else lower_twin(low), most if high is None else lower_twin(high)

    def holds(self, rows: pl.DataFrame) -> Flags:
        if self.labels:
            return rows[self.column].fill_null("").is_in(self.labels).to_numpy()
        return self.holds_for(rows[self.column].to_numpy())

    def holds_for(self, numbers: Floats) -> Flags:
        low, high = self.ends
        return np.asarray((low <= numbers) & (numbers < high))

    def to_onnx(self, graph: Graph, encoder: Encoder) -> str:
        """It reads the cells before they are scaled, so a threshold is exact."""
        block, tensor, place = encoder.packed_place(self.column)
        cells = graph.columns(tensor, place, place + 1)
        if isinstance(block, Labels):
            codes = block.vocabularies[place].code_each(self.labels)
            matches = graph.cast(graph.op("Equal", cells, graph.integers(codes)), np.float32)
            return graph.cast(graph.op("ReduceSum", matches, graph.integers([1])), np.bool_)
        assert isinstance(block, Numbers)
        low, high = (graph.constant(end, np.float64) for end in self.ends)
        below = graph.op("Less", cells, high)
        return graph.op("And", below, graph.op("Not", graph.op("Less", cells, low)))


Path = tuple[tuple[Condition, bool], ...]  # conditions, and whether each is met


class Tree(Settings):
    """A `split` with two branches, or a leaf that has a score for each action."""

    split: "tuple[Condition, Tree, Tree] | None" = Field(None, exclude_if=not_)  # if, then, else
    scores: tuple[float, ...] = Field((), exclude_if=not_)
    share: float = Field(0.0, exclude_if=not_)  # of the decisions that it was fitted on

    @property
    def ranking(self) -> list[int]:
        """A leaf's actions, best first."""
        return sorted(range(len(self.scores)), key=lambda action: -self.scores[action])

    @property
    def conditions(self) -> list[Condition]:
        return list(dict.fromkeys(condition for path, _ in self.leaves() for condition, _ in path))

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(condition.column for condition in self.conditions))

    def leaves(self, path: Path = ()) -> Iterator[tuple[Path, "Tree"]]:
        if self.split is None:
            yield path, self
            return
        condition, yes, no = self.split
        yield from yes.leaves((*path, (condition, True)))
        yield from no.leaves((*path, (condition, False)))

    def scored(self, rows: pl.DataFrame) -> Floats:
        """[row, action], for rows in the form of layout.py."""
        if self.split is None:
            return np.broadcast_to(self.scores, (len(rows), len(self.scores)))
        condition, yes, no = self.split
        return np.where(condition.holds(rows)[:, None], yes.scored(rows), no.scored(rows))

    def with_leaves(
        self,
        rows: pl.DataFrame,
        leaf: Callable[["Tree", Flags], "Tree"],
        among: Flags | None = None,
    ) -> "Tree":
        """The same splits. `leaf` makes each new leaf, from the old one and which rows reach it."""
        among = np.ones(len(rows), bool) if among is None else among
        if self.split is None:
            return leaf(self, among)
        condition, yes, no = self.split
        holds = condition.holds(rows)
        branches = (
            yes.with_leaves(rows, leaf, among & holds),
            no.with_leaves(rows, leaf, among & ~holds),
        )
        return Tree(split=(condition, *branches))

    def to_onnx(self, graph: Graph, encoder: Encoder, state: str) -> str:
        if self.split is None:
            return graph.op("Add", graph.zeros(state, len(self.scores)), self.scores)
        condition, *branches = self.split
        either = (branch.to_onnx(graph, encoder, state) for branch in branches)
        return graph.op("Where", condition.to_onnx(graph, encoder), *either)
