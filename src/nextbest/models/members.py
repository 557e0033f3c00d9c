"""Models of f(x) in y = z . f(x) + noise, each fitted on every fold. `stack.py` mixes them.

Where z is 1, that is plain regression. Where z is the action less its expectation, and y is the
reward less its own, it is the R-loss (Nie and Wager, 2021), and f is what actions change.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from nextbest.arrays import Floats, Indices, Matrix
from nextbest.features.graph import Graph
from nextbest.models.boosting import BoostedTrees, sum_to_onnx
from nextbest.models.linear import NormalEquations, sparse_weights
from nextbest.threads import side_by_side

FOLDS = 3
CLIP = 6  # lines level off this many deviations out
MOST_WEIGHTS = 240  # of a linear model, over all its outputs; its time grows with their cube
MOST_FACTORS, MOST_PRODUCTS = 40, 8
SCREENED_ROWS = 50_000  # are enough to find the columns and products that matter
SUMMED_ROWS = 5_000  # at a time, which stay in cache
ROUNDING = 1e-5  # of sums in single precision, which a ridge must outweigh where columns coincide
PATIENCE = 4  # rounds of boosting without a gain out of fold
LEAST_PROGRESS = 1e-4  # of the loss, for a round to count as a gain
FOREST_TREES, FOREST_LEAVES, FOREST_ROWS = 8, 32, 10_000  # in each fold; the last two at most


@dataclass(frozen=True, eq=False)
class Sample:
    state: Matrix
    dense: int  # the columns after these hold labels' codes
    design: Floats  # z, as [row, output]
    weight: Floats
    fold: Indices
    seed: int
    pooled: int = 0  # the last so many outputs' levels are taken to be small, until shown otherwise
    known: Sequence[int] = ()  # the numbers that are known to bear on the outcome

    @cached_property
    def numbers(self) -> Matrix:
        return self.state[:, : self.dense].clip(-CLIP, CLIP)

    @property
    def outputs(self) -> int:
        return int(self.design.shape[1])

    def predicted(self, values: Floats) -> Floats:
        """z . f, from f as [..., row, output]."""
        return np.asarray(np.einsum("...ro,ro->...r", values, self.design))

    def out_of_fold(self, by_fold: Floats) -> Floats:
        """From [fold, row, ...], each row's figure by the model that did not see it."""
        return np.asarray(by_fold[self.fold, np.arange(len(self.fold))])

    def narrowed(self, columns: Indices) -> "Sample":
        """With only these columns, which are in order."""
        dense = int((columns < self.dense).sum())
        known = np.flatnonzero(np.isin(columns, self.known)).tolist()
        return replace(self, state=self.state[:, columns], dense=dense, known=known)


class Member(NamedTuple):
    values: Floats  # [fold, row, output]
    to_onnx: Callable[[Graph, str], str]  # for new rows

    def on(self, columns: Indices) -> "Member":
        """For one that was fitted on a narrowed sample: the same, on the whole state."""
        inner = self.to_onnx
        return Member(self.values, lambda graph, state: inner(graph, picked(graph, state, columns)))

    def centred(self) -> "Member":
        inner, means = self.to_onnx, self.values.mean(axis=1, keepdims=True)
        return Member(
            self.values - means, lambda graph, at: graph.op("Sub", inner(graph, at), means.mean(0))
        )

    def plus(self, other: "Member") -> "Member":
        both = self.to_onnx, other.to_onnx
        return Member(
            self.values + other.values,
            lambda graph, state: graph.op("Add", *(each(graph, state) for each in both)),
        )


def lines(sample: Sample, target: Floats, sceptical: bool = False) -> tuple[Member, Floats]:
    """Slopes on the columns, and on the products of two that stand clear of chance.

    Beside them comes each column's share of what they explain.
    """
    room = max(MOST_WEIGHTS // sample.outputs - MOST_PRODUCTS, 4)
    columns = np.argsort(-clearness(sample, target, sample.numbers), kind="stable")[:room]
    numbers, pairs = sample.numbers[:, columns], np.zeros((2, 0), np.intp)
    inputs = np.column_stack([np.ones(len(numbers), np.float32), numbers])

    def solved(equations: tuple[NormalEquations, int]) -> Matrix:
        return sparse_weights(*equations, sceptical).reshape(-1, sample.outputs).astype(np.float32)

    *by_fold, whole = _equations(sample, inputs, target)
    left = target - sample.predicted(inputs @ (weights := solved(whole)))
    if (pairs := _clear_products(sample, left, numbers[:, :MOST_FACTORS])).size:
        products = (numbers[:, pairs[0]] * numbers[:, pairs[1]]).clip(-CLIP, CLIP)
        *by_fold, whole = _equations(sample, inputs := np.hstack([inputs, products]), target)
        weights = solved(whole)

    def to_onnx(graph: Graph, state: str) -> str:
        order = np.argsort(columns)  # the state's own, in which they are quickest to pick
        inputs = graph.op("Clip", picked(graph, state, columns[order]), -CLIP, CLIP)
        if pairs.size:
            factors = (picked(graph, inputs, places) for places in order.argsort()[pairs])
            inputs = graph.join([inputs, graph.op("Clip", graph.op("Mul", *factors), -CLIP, CLIP)])
        slopes = np.vstack([weights[1:][order], weights[1 + len(order) :]])
        return graph.op("Gemm", inputs, slopes, weights[0])

    sizes = weights[1:] ** 2 @ (sample.design**2).mean(axis=0) * inputs[:, 1:].var(axis=0)
    owners = np.concatenate([columns, *columns[pairs]])
    shares = np.bincount(owners, np.append(sizes, sizes[len(columns) :]), sample.dense)
    values = inputs @ np.array([solved(each) for each in by_fold])
    return Member(values, to_onnx), shares / (shares.sum() or 1)


def boosted(sample: Sample, targets: Floats, rounds: int, **settings: Any) -> Member:
    """Boosting, for as long as it helps out of fold. Each fold may have a target of its own."""
    targets = np.broadcast_to(targets, (FOLDS, len(sample.fold)))
    folds = _Folds(sample, **settings)
    values = np.zeros((FOLDS, *sample.design.shape))
    best, kept, missed = np.inf, (0, values), targets
    for done in range(rounds + 1):
        loss = float(sample.weight @ sample.out_of_fold(missed) ** 2)
        if loss < best * (1 - LEAST_PROGRESS):
            best, kept = loss, (done, values)
        if done in (rounds, kept[0] + PATIENCE):
            break
        values = folds.grown(missed)
        missed = targets - sample.predicted(values)
    return _of_trees([trees.cut(kept[0]) for trees in folds.trees], kept[1])


def forest(sample: Sample, target: Floats) -> Member:
    """The mean of deep trees that split at random (Geurts and others, 2006)."""
    size = len(sample.fold)
    folds = _Folds(
        sample,
        learning_rate=1 / FOREST_TREES,
        extra_trees=True,
        num_leaves=int(np.clip(size // 100, 8, FOREST_LEAVES)),
        bagging_fraction=min(0.7, FOREST_ROWS / size),
        bagging_freq=1,
    )
    for _ in range(FOREST_TREES):
        values = folds.grown(np.broadcast_to(target, (FOLDS, size)))
    return _of_trees(folds.trees, values)


def clearness(sample: Sample, target: Floats, inputs: Matrix) -> Floats:
    """Each input's largest squared z-score, over the outputs."""
    scores, inputs = _scores(sample, target), inputs[:SCREENED_ROWS]
    inputs = inputs - inputs.mean(axis=0)
    return np.asarray(((inputs.T @ scores) ** 2 / (inputs.T**2 @ scores**2 + 1e-12)).max(axis=1))


def picked(graph: Graph, tensor: str, places: Indices) -> str:
    """Gather copies one cell at a time, so a run of columns is sliced out."""
    if len(places) and (np.diff(places) == 1).all():
        return graph.columns(tensor, places[0], places[-1] + 1)
    return graph.op("Gather", tensor, graph.integers(places), axis=1)


class _Folds:
    """Each fold's trees hold every row, and its own at no weight, so that they predict those."""

    def __init__(self, sample: Sample, **settings: Any) -> None:
        codes = range(sample.dense, sample.state.shape[1])
        usual = {"min_gain_to_split": 0.0, "lambda_l2": 10.0, "cat_smooth": 1}
        first = BoostedTrees.start(sample.state, codes, sample.outputs, **usual | settings)
        self.trees = [first.twin(sample.seed * FOLDS + fold) for fold in range(FOLDS)]
        # As [output, row] and in single precision, which LightGBM takes without a copy.
        design = np.ascontiguousarray(sample.design.T, np.float32)
        weight = sample.weight / max(float((design**2).sum(axis=0).mean()), 1e-12)
        own = (weight * (sample.fold != np.arange(FOLDS)[:, None])).astype(np.float32)
        self._slopes, self._curvatures = own[:, None] * -design, own[:, None] * design**2

    def grown(self, missed: Floats) -> Floats:
        """One more round in each fold, and the values after it."""

        def grown(fold: int) -> Floats:
            trees = self.trees[fold]
            both = self._slopes[fold] * missed[fold].astype(np.float32), self._curvatures[fold]
            trees.grow(*(each.T.reshape(trees.fitted.shape) for each in both))
            return trees.fitted.T.reshape(both[0].shape)

        return np.array(side_by_side(grown, range(FOLDS))).mT


def _of_trees(folds: Sequence[BoostedTrees], values: Floats) -> Member:
    done = [trees.finish() for trees in folds]
    return Member(
        values, lambda graph, at: graph.op("Div", sum_to_onnx(graph, done, at), len(done))
    )


def _equations(sample: Sample, inputs: Matrix, target: Floats) -> list[tuple[NormalEquations, int]]:
    """Those of the rows outside each fold, and then of all rows, each with how many these are."""
    width = inputs.shape[1] * sample.outputs
    grams, moments = np.zeros((FOLDS + 1, width, width)), np.zeros((FOLDS + 1, width))
    root = np.sqrt(sample.weight)
    design = (sample.design * root[:, None]).astype(np.float32)
    for fold in range(FOLDS):
        rows = np.flatnonzero(sample.fold == fold)
        for part in np.array_split(rows, len(rows) // SUMMED_ROWS + 1):
            crossed = (inputs[part, :, None] * design[part, None, :]).reshape(len(part), width)
            grams[fold] += crossed.T @ crossed
            moments[fold] += (root * target)[part].astype(np.float32) @ crossed
    grams *= 1 + ROUNDING * np.eye(width)
    totals = np.bincount(sample.fold, sample.weight * target**2, FOLDS + 1)
    counts = np.bincount(sample.fold, sample.weight > 0, FOLDS + 1)
    others = (each.sum(axis=0) - each for each in (grams, moments, totals, counts))
    return [
        (NormalEquations(gram[None], moment[None], total), int(count))
        for gram, moment, total, count in zip(*others, strict=True)
    ]


def _scores(sample: Sample, target: Floats) -> Matrix:
    scores = (sample.weight * target)[:, None] * sample.design
    return scores[:SCREENED_ROWS].astype(np.float32)


def _clear_products(sample: Sample, left: Floats, inputs: Matrix) -> Indices:
    """[2, product]. Each has a z-score that the best of them all seldom reaches by chance."""
    inputs, first_second = inputs[:SCREENED_ROWS], np.triu_indices(inputs.shape[1])
    squares, found = inputs**2, np.zeros(len(first_second[0]))
    for scores in _scores(sample, left).T:
        sums, noise = (inputs.T * scores) @ inputs, (squares.T * scores**2) @ squares
        found = np.maximum(found, (sums**2 / (noise + 1e-12))[first_second])
    clear = int((found > 2 * np.log(len(found) * sample.outputs) + 2).sum())
    return np.array(first_second)[:, np.argsort(-found)[: min(clear, MOST_PRODUCTS)]]
