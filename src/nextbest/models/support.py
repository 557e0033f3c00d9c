"""The behaviour policy for amounts, and its support: the range that it tried in each state.

mu(a | s) is a location-scale model. An amount is centre(s) + spread(s) times a deviate, whose
distribution is taken from the log.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from nextbest.arrays import Floats, Matrix
from nextbest.models.boosting import BoostedTrees
from nextbest.policy.features.graph import ROWS, Graph, Session

BOOSTING: dict[str, Any] = {"learning_rate": 0.15, "num_leaves": 15, "min_data_in_leaf": 40}
MOST_TREES = 200
TAIL = 0.01  # the share of amounts at each end that is too thin to learn from
SLIPS = 0.0005  # the share at each end that may be mistyped, and must not bend the fit
RIDGE = 1e-4  # of the number of rows


@dataclass(frozen=True, eq=False)
class AmountBehaviour:
    """Trees alone would blur a rule that is a straight line, so they only correct one."""

    slopes: Floats
    intercept: float
    bend: BoostedTrees  # what the line misses
    log_spread: BoostedTrees
    deviates: Floats  # of the log's own amounts

    def standardised(self, state: Matrix, amount: Floats) -> tuple[Floats, Floats]:
        """Each amount's deviate, and the spread that it is measured in."""
        centre = state @ self.slopes + self.intercept + self.bend(state)
        spread = np.exp(self.log_spread(state))
        return (amount - centre) / spread, spread

    def calibrated(self, state: Matrix, amount: Floats) -> Self:
        """On rows that were not fitted, which show how far new rows will fall."""
        return replace(self, deviates=self.standardised(state, amount)[0]) if len(amount) else self

    def density(self, state: Matrix, amount: Floats) -> Floats:
        """From a histogram of the deviates, which keeps a hard edge hard. It is never 0."""
        deviates, spread = self.standardised(state, amount)
        low, high = np.quantile(self.deviates, [TAIL, 1 - TAIL])
        bins = int(np.ceil(2 * len(self.deviates) ** (1 / 3)))
        counts, edges = np.histogram(self.deviates, bins, (low, max(high, low + 1e-6)))
        heights = np.maximum(counts, 1) / len(self.deviates) / np.diff(edges)
        return np.asarray(heights[np.digitize(deviates, edges[1:-1])] / spread)


def fit_amount_behaviour(
    state: Matrix, amount: Floats, codes: Sequence[int] = ()
) -> AmountBehaviour:
    """Rows come in random order. `codes` are the columns of `state` that hold labels' codes."""
    held = np.arange(len(amount)) % 4 == 3
    amount = np.clip(amount, *np.quantile(amount, [SLIPS, 1 - SLIPS]))
    slopes, intercept = _line(state, amount, codes, held)

    def boosted(target: Floats, objective: str) -> BoostedTrees:
        rows, checked = state.astype(np.float32), held if held.any() else None
        return BoostedTrees.fit(
            rows, target, MOST_TREES, checked, codes, objective=objective, **BOOSTING
        )

    missed = amount - state @ slopes - intercept
    bend = boosted(missed, "l2")
    missed = missed - bend(state)
    usual = np.abs(missed).mean() or 1.0
    log_spread = boosted(np.abs(missed) / usual + 0.01, "gamma")  # which needs targets above 0
    behaviour = AmountBehaviour(slopes, intercept, bend, log_spread, np.zeros(1))
    return behaviour.calibrated(state[held], amount[held])


def _line(
    state: Matrix, amount: Floats, codes: Sequence[int], held: NDArray[np.bool_]
) -> tuple[Floats, float]:
    """Least squares, shrunk as far as the held rows ask."""
    middle, mean = state.mean(axis=0, dtype=np.float64), amount.mean()
    centred = state - middle
    centred[:, list(codes)] = 0
    fitted = centred[~held]
    damped = fitted.T @ fitted + RIDGE * len(fitted) * np.diag(centred.var(axis=0) + 1e-9)
    slopes = np.linalg.solve(damped, fitted.T @ (amount[~held] - mean))
    guess = centred[held] @ slopes
    slopes *= np.clip(guess @ (amount[held] - mean) / (guess @ guess + 1e-30), 0, 1)
    return slopes, float(mean - middle @ slopes)


MOST_ROWS, MOST_SLOTS = 60_000, 50  # supports are fitted on no more, and on fewer wider rows
WIDE_GAP = 0.1  # of all that was tried
DEEPEST = 4  # 16 groups, which is more than price lists and dose tables have
FEWEST_IN_GROUP = 50  # the fewest in a group
LEAST_EVIDENCE = 25.0  # the log-likelihood that a split must gain; chance gains about 10


@dataclass(frozen=True)
class RangeTree:
    """A small tree of groups, each with the least and the most that it was ever given.

    The behaviour model blurs a hard limit, such as a cap on the rate for a risk group. This finds
    it exactly. LightGBM cannot, since it splits on means and not on extremes.
    """

    low: float
    high: float
    slot: int = 0
    threshold: float = 0.0
    sides: tuple[Self, Self] | None = None  # up to the threshold, and above it

    def to_onnx(self, graph: Graph, state: str) -> str:
        if self.sides is None:
            return graph.constant([[self.low, self.high]])
        column = graph.columns(state, self.slot, self.slot + 1)
        below = graph.op("LessOrEqual", column, self.threshold)
        return graph.op("Where", below, *(side.to_onnx(graph, state) for side in self.sides))


def fit_range_tree(state: Matrix, amount: Floats, depth: int = DEEPEST) -> RangeTree:
    low, high = float(amount.min()), float(amount.max())
    if not depth or len(amount) < 2 * FEWEST_IN_GROUP or low == high:
        return RangeTree(low, high)
    share = (amount - low) / (high - low)
    # A cap for a pair of groups narrows neither group alone, but it does shift their means.
    for gains in (_narrowing, _shifting):
        splits = [_best_split(column, share, gains) for column in state.T]
        slot = int(np.argmax([gain for gain, _ in splits]))
        gain, threshold = splits[slot]
        if gain >= LEAST_EVIDENCE:
            break
    else:
        return RangeTree(low, high)
    below = state[:, slot] <= threshold
    left, right = (fit_range_tree(state[side], amount[side], depth - 1) for side in (below, ~below))
    return RangeTree(low, high, slot, threshold, (left, right))


def _best_split(
    column: Matrix, share: Floats, gains: Callable[[Floats], Floats]
) -> tuple[float, float]:
    """Its gain and its threshold. `gains` are those of a side with the first 1, 2... rows."""
    order = np.argsort(column)
    column, share = column[order], share[order]
    both = gains(share)[:-1] + gains(share[::-1])[-2::-1]
    both[column[:-1] == column[1:]] = both[: FEWEST_IN_GROUP - 1] = both[1 - FEWEST_IN_GROUP :] = 0
    best = both.argmax()
    return float(both[best]), float(column[best : best + 2].mean())


def _narrowing(shares: Floats) -> Floats:
    widths = np.maximum.accumulate(shares) - np.minimum.accumulate(shares)
    return np.asarray(-np.arange(1, len(shares) + 1) * np.log(np.maximum(widths, 0.01)))


def _shifting(shares: Floats) -> Floats:
    sums = np.cumsum(shares - shares.mean())
    return np.asarray(sums**2 / np.arange(1, len(shares) + 1) / (2 * shares.var()))


@dataclass(frozen=True, eq=False)
class AmountSupport:
    """Amounts are scaled, so that the bounds are -1 and 1."""

    behaviours: tuple[AmountBehaviour, ...]
    range_trees: tuple[RangeTree, ...]
    gaps: Floats  # [gap, 2, amount]: wide stretches that no state was given, as in a price list
    common: Floats  # [2, amount]: the range of all states together

    def pooled(self) -> Self:
        """With the common range for every state."""
        return replace(self, behaviours=(), range_trees=())

    def calibrated(self, state: Matrix, amounts: Floats) -> Self:
        pairs = zip(self.behaviours, amounts.T, strict=True)
        return replace(
            self, behaviours=tuple(behaviour.calibrated(state, each) for behaviour, each in pairs)
        )

    def to_onnx(self, graph: Graph, state: str, tail: float = TAIL) -> tuple[str, str]:
        """Each row's lowest amounts, and its highest."""
        if not self.behaviours:
            low, high = (graph.op("Add", graph.zeros(state, 1), end) for end in self.common)
            return low, high
        ends = []
        for behaviour, range_trees in zip(self.behaviours, self.range_trees, strict=True):
            line = graph.op("Gemm", state, behaviour.slopes[:, None], [behaviour.intercept])
            centre = graph.op("Add", line, behaviour.bend.to_onnx(graph, state))
            spread = graph.op("Exp", behaviour.log_spread.to_onnx(graph, state))
            offsets = graph.op("Mul", spread, np.quantile(behaviour.deviates, [tail, 1 - tail]))
            limits = graph.op("Clip", range_trees.to_onnx(graph, state), -1, 1)
            inside = graph.op("Max", graph.op("Add", centre, offsets), graph.columns(limits, 0, 1))
            ends.append(graph.op("Min", inside, graph.columns(limits, 1, 2)))
        low, high = (graph.join([graph.columns(end, at, at + 1) for end in ends]) for at in (0, 1))
        return low, high

    def of(self, state: Matrix, tail: float = TAIL) -> Floats:
        """An array of rows, the two ends and amounts, from the graph that is served."""
        graph, shape = Graph(), (ROWS, self.common.shape[1])
        given = graph.input("state", np.float32, (ROWS, state.shape[1]))
        low, high = self.to_onnx(graph, given, tail)
        ends = Session(graph.model({"low": (low, shape), "high": (high, shape)}))
        return np.stack(list(ends.run({"state": state}).values()), axis=1)


def fit_support(state: Matrix, amounts: Floats, codes: Sequence[int] = ()) -> AmountSupport:
    """`codes` are the columns of `state` that hold labels' codes."""
    every = -(-max(len(state), state.size // MOST_SLOTS) // MOST_ROWS)
    picks = np.random.default_rng(0).permutation(len(state))[::every]
    state, amounts = state[picks], amounts[picks]
    return AmountSupport(
        tuple(fit_amount_behaviour(state, amount, codes) for amount in amounts.T),
        tuple(fit_range_tree(state, amount) for amount in amounts.T),
        _gaps(amounts),
        np.quantile(amounts, [TAIL, 1 - TAIL], axis=0).clip(-1, 1),
    )


def _gaps(amounts: Floats) -> Floats:
    """The widest first. Where an amount has fewer than the others, the rest are empty."""
    ordered = np.sort(np.clip(amounts, -1, 1), axis=0)
    widths = np.diff(ordered, axis=0)
    wide = widths > WIDE_GAP * (ordered[-1] - ordered[0])
    widest = np.argsort(-widths, axis=0)[: wide.sum(axis=0).max()]
    starts, stops = (np.take_along_axis(ordered, widest + side, axis=0) for side in (0, 1))
    return np.stack([starts, np.where(np.take_along_axis(wide, widest, 0), stops, starts)], axis=1)
