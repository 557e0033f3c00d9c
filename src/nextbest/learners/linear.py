"""Linear models that decide for themselves which columns matter."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from nextbest.arrays import Floats, Indices
from nextbest.features.graph import Graph
from nextbest.learners.examples import Examples
from nextbest.models.linear import sparse_ridge, telling_columns

MOST_SLOPES, MOST_PRODUCTS = 100, 8
MOST_FACTORS = 8  # products are sought among the columns that matter most by themselves
CLEAR = 14  # a squared z-score, which the best of all those products seldom reaches by chance
CLIP = 6  # lines level off this many deviations out


@dataclass(frozen=True, eq=False)
class LinearModel:
    """For each action, a constant and a slope on each of some columns and products of two."""

    columns: Indices
    pairs: Indices  # [2, product], of places among the columns
    weights: Floats  # [action, 1 + column + product]
    means: Floats  # each action's, over the rows
    left: Floats  # what is not explained of each target

    def to_onnx(self, graph: Graph, state: str) -> str:
        def picked(tensor: str, places: Indices) -> str:
            return graph.op("Gather", tensor, graph.integers(places), axis=1)

        if not len(self.columns):
            return graph.op("Add", graph.zeros(state, len(self.weights)), self.weights[:, 0])
        inputs = graph.op("Clip", picked(state, self.columns), -CLIP, CLIP)
        if self.pairs.size:
            products = graph.op("Mul", *(picked(inputs, places) for places in self.pairs))
            inputs = graph.join([inputs, graph.op("Clip", products, -CLIP, CLIP)])
        return graph.op("Gemm", inputs, self.weights[:, 1:].T, self.weights[:, 0])


def fit_linear(
    examples: Examples, target: Floats, sloped: bool = True, sceptical: bool = False
) -> LinearModel:
    dense = examples.state[:, : examples.problem.encoder.dense if sloped else 0]
    most = min(MOST_SLOPES, int((1e6 / examples.problem.action_count) ** 0.5))
    columns = telling_columns(dense, target, examples.action, most)
    inputs = dense[:, columns].clip(-CLIP, CLIP)
    linear = LinearModel(
        columns, np.zeros((2, 0), np.intp), *_solved(examples, inputs, target, sceptical)
    )
    if examples.held is None or not len(columns):
        return linear
    sizes = np.linalg.norm(linear.weights[:, 1:], axis=0) * inputs.std(axis=0)
    pairs = np.argsort(-sizes)[np.array(np.triu_indices(min(MOST_FACTORS, len(columns))))]
    products = (inputs[:, pairs[0]] * inputs[:, pairs[1]]).clip(-CLIP, CLIP)
    scores = np.array([_clearness(each, linear.left, examples.action) for each in products.T])
    kept = np.argsort(-scores)[: min(MOST_PRODUCTS, int((scores > CLEAR).sum()))]
    if not len(kept):
        return linear
    inputs = np.hstack([inputs, products[:, kept]])
    return LinearModel(columns, pairs[:, kept], *_solved(examples, inputs, target, sceptical))


def _clearness(column: NDArray[np.float32], left: Floats, group: Indices) -> float:
    """The largest squared z-score of a slope on this column, in one group or in all."""
    terms = (column - column.mean()) * left
    sums, squares = np.bincount(group, terms), np.bincount(group, terms**2) + 1e-12
    return float(max((sums**2 / squares).max(), sums.sum() ** 2 / squares.sum()))


def _solved(
    examples: Examples, inputs: NDArray[np.float32], target: Floats, sceptical: bool
) -> tuple[Floats, Floats, Floats]:
    """First what all actions share, then what each lever's levels do, and then what is left."""
    action, count, weight = examples.action, examples.problem.action_count, examples.weight
    centre, mean = inputs.mean(axis=0), weight @ target / examples.size
    inputs = np.column_stack([np.ones(examples.size, np.float32), inputs - centre])
    weights, left = np.zeros((count, inputs.shape[1])), target - mean
    *levers, each = examples.problem.actions.groupings()
    for grouping in (0 * each, *levers, each):
        group, groups = grouping[action], grouping.max() + 1
        # A combination is taken to be the sum of its levers, until it clearly is not.
        doubted = groups > 1 and (sceptical or (grouping is each and len(levers) > 1))
        found = sparse_ridge(inputs, left, weight, group, groups, doubted)
        weights = weights + found[grouping]
        left = left - np.einsum("ri,ri->r", inputs, found.astype(np.float32)[group])
    means = weights[:, 0] + mean
    weights[:, 0] = means - weights[:, 1:] @ centre
    return weights, means, left
