"""A small decision tree over raw columns, as a graph that runs and as a rule for each leaf."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import not_

import numpy as np
import polars as pl
from pydantic import Field

from nextbest.arrays import Flags, Floats
from nextbest.data.kinds import KINDS, Kind
from nextbest.policy.features.blocks import Numbers
from nextbest.policy.features.encoder import Encoder
from nextbest.policy.features.graph import Graph
from nextbest.policy.features.labels import Labels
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
        """Test the cells before they are scaled, so that a threshold is exact."""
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
        """Keep the splits. `leaf` makes each new leaf from the old one and its rows."""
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


@dataclass(frozen=True)
class Rule:
    conditions: list[str]  # all of which hold
    actions: list[str]  # the first that is available is taken
    share: float  # of decisions


def rules_of(
    tree: Tree,
    kinds: Mapping[str, Kind],
    actions: Sequence[str],
    masked: bool,
    shown: int = 1,
    filled: Collection[str] = (),
) -> list[Rule]:
    """Every row meets exactly one of them, so their order does not matter."""
    rules = []
    for path, leaf in tree.leaves():
        ranked = [actions[index] for index in leaf.ranking]
        fallbacks = ranked[shown:] if masked else []
        rules.append(
            Rule(
                _conditions(path, kinds, filled),
                [", ".join(ranked[:shown]), *fallbacks],
                leaf.share,
            )
        )
    return rules


def as_text(rules: Sequence[Rule]) -> str:
    blocks = []
    for rule in rules:
        first, *others = rule.actions
        lines = [f"{' AND' if n else '  IF'} {each}" for n, each in enumerate(rule.conditions)]
        share = "under 1%" if rule.share < 0.01 else f"{rule.share:.0%}"
        lines.append(f"{'THEN' if lines else 'ALWAYS'} {first}    ({share} of decisions)")
        lines += [f"     If that is not available: {', then '.join(others)}"] * bool(others)
        blocks.append("\n".join(lines))
    return "\n\n".join(blocks) + "\n"


def number(value: float) -> str:
    """Write a number with every digit that it has."""
    return f"{value:,.0f}" if value.is_integer() and abs(value) < 1e15 else repr(value)


def _conditions(path: Path, kinds: Mapping[str, Kind], filled: Collection[str]) -> list[str]:
    """Word one condition for each column, in the order that the tree asks about them."""
    order = [condition.column for condition, _ in path]
    found = []
    for column, steps in groupby(sorted(path, key=lambda s: order.index(s[0].column)), _column):
        own, kind = tuple(steps), kinds[column]
        words = (
            _of_numbers(own, kind, column in filled) if KINDS[kind].is_numeric else _of_labels(own)
        )
        found.append(f"{column} {words}")
    return found


def _column(step: tuple[Condition, bool]) -> str:
    return step[0].column


def _of_labels(steps: Path) -> str:
    named = [set(condition.labels) for condition, met in steps if met]
    barred = {label for condition, met in steps if not met for label in condition.labels}
    labels = sorted(set.intersection(*named) - barred if named else barred)
    *most, last = [f'"{label}"' if label else "blank" for label in labels]
    listed = f"{', '.join(most)} or {last}" if most else last
    return f"is {listed}" if named else f"is anything but {listed}"


def _of_numbers(steps: Path, kind: Kind, filled: bool) -> str:
    low, high, blank = -np.inf, np.inf, not (filled or any(met for _, met in steps))
    for condition, met in steps:
        if condition.low is None and condition.high is None and not met:
            return "is blank"
        if condition.low is not None:
            low, high = (max(low, condition.low), high) if met else (low, min(high, condition.low))
        if condition.high is not None:
            low, high = (
                (low, min(high, condition.high)) if met else (max(low, condition.high), high)
            )
    if low >= high:
        return "is blank"
    ends = [f"at least {number(low)}"] if low > -np.inf else []
    ends += [f"below {number(high)}"] if high < np.inf else []
    if kind == "boolean" and len(ends) == 1 and 0 < (high if low == -np.inf else low) <= 1:
        ends = ["yes" if low > 0 else "no"]
    return f"is {' but '.join(ends) or 'not blank'}{', or blank' * blank}"
