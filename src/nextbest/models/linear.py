"""Sparse Bayesian linear regression, and the screening of its inputs.

Ridge penalties are learned by maximising the evidence (MacKay, 1992). With a penalty
for each input, that is automatic relevance determination, which drops the useless ones.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse

from nextbest.arrays import Floats, Indices, Matrix
from nextbest.policy.features.graph import Graph
from nextbest.significance import critical_square

# Multiplies each learned penalty. At 1, a third of the useless inputs stay (Tipping, 2001).
STRICTNESS = 1.5
SCEPTICAL_STRICTNESS = 5  # the same, for groups that are taken to be alike until shown otherwise
MOST_LEVEL_PENALTY = 30  # in rows; a group's own level is never doubted more than this
CLIP = 6  # inputs are standardised, and a line levels off this many deviations out

SUMMED_ROWS = 20_000  # at a time, so that the weighted copy stays small
SCREENED_ROWS = 50_000  # are enough to find the columns and products that matter
MOST_FACTORS, MOST_PRODUCTS = 40, 8  # columns among which products are sought; products kept

Gradients = Any  # [row, output], dense or sparse: the gradient of a loss in each output


class NormalEquations(NamedTuple):
    """X'WX and X'Wy of each group of rows, y'Wy of them all, and the number of rows."""

    grams: Floats
    moments: Floats
    total: float
    rows: int

    @classmethod
    def of(
        cls,
        inputs: Matrix | Floats,
        target: Floats,
        weight: Floats,
        group: Indices | None = None,
        count: int = 1,
    ) -> Self:
        """`group` numbers each row's group, of `count`. Without it, all rows are in one."""
        width = inputs.shape[1]
        grams, moments = np.zeros((count, width, width)), np.zeros((count, width))
        groups = [np.arange(len(target))] if group is None else by_group(group, count)
        for at, rows in enumerate(groups):
            for part in np.array_split(rows, len(rows) // SUMMED_ROWS + 1):
                root = np.sqrt(weight[part])
                scaled = inputs[part] * root[:, None]
                grams[at] += scaled.T @ scaled
                moments[at] += (root * target[part]) @ scaled
        return cls(grams, moments, float(weight @ target**2), int(np.count_nonzero(weight)))

    def pooled(self, grouping: Indices) -> Self:
        """With the groups that share a number in `grouping` taken as one."""
        grams, moments = (np.zeros((grouping.max() + 1, *x.shape[1:])) for x in self[:2])
        np.add.at(grams, grouping, self.grams)
        np.add.at(moments, grouping, self.moments)
        return self._replace(grams=grams, moments=moments)

    def less(self, weights: Floats) -> Self:
        """Those of the residuals that these weights, [group, input], leave."""
        moments = self.moments - np.einsum("gij,gj->gi", self.grams, weights)
        total = self.total - float((weights * (self.moments + moments)).sum())
        return self._replace(moments=moments, total=max(total, 0))

    def solve(self, penalty: Floats) -> tuple[Floats, Floats, float]:
        """Ridge regression.

        Returns the weights [group, input], the effective degrees of freedom of each (MacKay's
        gamma), and the variance of the noise.
        """
        grams, moments, _, rows = self
        inverse = np.linalg.inv(grams + np.eye(grams.shape[1]) * penalty[..., None, :])
        weights = np.einsum("gij,gj->gi", inverse, moments)
        freedom = np.maximum(np.einsum("gij,gji->gi", inverse, grams), 1e-12)
        return weights, freedom, self.less(weights).total / max(rows - freedom.sum(), 1)

    def evidence_penalties(
        self,
        pool: Callable[[Floats], Floats],
        least: Floats | float,
        most: Floats | float,
        steps: int = 9,
        strictness: float = 1.0,
    ) -> Floats:
        """MacKay's fixed-point updates: penalty = noise * sum(gamma) / sum(weight^2).

        `pool` takes those sums, from an array [group, input], over the weights that share a
        penalty. Each penalty is held between `least` and `most`.
        """
        penalty = np.clip(np.ones(self.moments.shape[1]), least, most)
        least_noise = 1e-6 * self.total / max(self.rows, 1) + 1e-300  # for an exact fit
        for _ in range(steps):
            weights, freedom, noise = self.solve(penalty)
            noise = strictness * max(noise, least_noise)
            variance = np.maximum(pool(weights**2) / pool(freedom), 1e-18 * noise)
            penalty = np.clip(noise / variance, least, most)
        return penalty

    def sparse_weights(self, sceptical: bool = False) -> Floats:
        """The weights [group, input] under a penalty for each, where the first input is a constant.

        The groups lend each other evidence, so that an input which matters to none drops out of
        all. A `sceptical` fit also shrinks each group's level, and asks for more evidence.
        """
        if self.total < 1e-18:
            return np.zeros(self.moments.shape)
        most = np.full(self.moments.shape[1], 1e9)
        most[0] = 1e9 if sceptical else MOST_LEVEL_PENALTY
        strictness = SCEPTICAL_STRICTNESS if sceptical else STRICTNESS
        penalty = self.evidence_penalties(lambda x: x + x.mean(0), 0, most, strictness=strictness)
        return self.solve(penalty)[0]


def by_group(group: Indices, count: int) -> list[Indices]:
    """The rows of each group."""
    order = np.argsort(group, kind="stable")
    return np.split(order, np.bincount(group, minlength=count).cumsum()[:-1])


def score_test(inputs: Matrix, scores: Gradients) -> Floats:
    """Rao's score test of a slope on each input: its largest squared z-score over the outputs."""
    inputs = inputs - inputs.mean(axis=0)
    sums, variances = scores.T @ inputs, (scores * scores).T @ inputs**2
    return np.asarray((sums**2 / (variances + 1e-12)).max(axis=0))


def product_test(factors: Matrix, scores: Gradients) -> Floats:
    """`score_test` of each product of two factors, as [factor, factor], without forming any."""
    mean = factors.T @ factors / len(factors)
    strength, by_output = np.zeros(mean.shape), sparse.csc_array(scores)
    for start, stop in pairwise(by_output.indptr):
        some, score = factors[by_output.indices[start:stop]], by_output.data[start:stop]
        scored = some * score[:, None]
        sums, squares = scored.T @ some - mean * score.sum(), scored * some
        variances = squares.T @ squares - 2 * mean * (scored.T @ scored) + mean**2 * (score @ score)
        # Where a product hardly varies, all that is left of its variance is rounding.
        floor = 1e-4 * mean**2 * (score @ score) + 1e-12
        strength = np.maximum(strength, sums**2 / np.maximum(variances, floor))
    return strength


def screened_rows(count: int) -> Indices | slice:
    """The rows on which inputs are screened: all of them, or a fixed sample."""
    if count <= SCREENED_ROWS:
        return slice(None)
    return np.sort(np.random.default_rng(0).permutation(count)[:SCREENED_ROWS])


@dataclass(frozen=True, eq=False)
class LinearTerms:
    """The inputs of a linear model: a constant, some of the state's columns, and their products."""

    columns: Indices  # the most relevant first
    pairs: Indices = field(default_factory=lambda: np.zeros((2, 0), np.intp))  # among `columns`

    @classmethod
    def screened(cls, state: Matrix, numeric: Indices, scores: Gradients, most: int) -> Self:
        """The `most` of these columns that do best in the score test."""
        rows = screened_rows(len(state))
        strength = score_test(state[rows][:, numeric].clip(-CLIP, CLIP), scores[rows])
        return cls(numeric[np.argsort(-strength, kind="stable")[:most]])

    def with_products(self, state: Matrix, scores: Gradients) -> Self:
        """With the squares and products of columns that pass the score test."""
        rows = screened_rows(len(state))
        reach = CLIP**0.5  # so that products level off about where the model's do
        factors = state[rows][:, self.columns[:MOST_FACTORS]].clip(-reach, reach)
        if not (count := factors.shape[1]):
            return self
        strength = product_test(factors, scores[rows])[np.triu_indices(count)]
        passed = int((strength > critical_square(len(strength) * scores.shape[1])).sum())
        best = np.argsort(-strength)[: min(passed, MOST_PRODUCTS)]
        return replace(self, pairs=np.array(np.triu_indices(count))[:, best])

    def __call__(self, state: Matrix) -> Matrix:
        """The design matrix, [row, term]."""
        numbers = state[:, self.columns].clip(-CLIP, CLIP)
        products = (numbers[:, self.pairs[0]] * numbers[:, self.pairs[1]]).clip(-CLIP, CLIP)
        return np.hstack([np.ones((len(state), 1), np.float32), numbers, products])

    def to_onnx(self, graph: Graph, state: str, weights: Floats | Matrix) -> str:
        """The design matrix times `weights`, which are [term, output]."""
        if not len(self.columns):
            return graph.op("Add", graph.zeros(state, weights.shape[1]), weights[0])
        order = np.argsort(self.columns)  # the state's own, in which they are quickest to pick
        inputs = graph.op("Clip", picked(graph, state, self.columns[order]), -CLIP, CLIP)
        if self.pairs.size:
            factors = (picked(graph, inputs, places) for places in order.argsort()[self.pairs])
            inputs = graph.join([inputs, graph.op("Clip", graph.op("Mul", *factors), -CLIP, CLIP)])
        slopes = np.vstack([weights[1:][order], weights[1 + len(order) :]])
        return graph.op("Gemm", inputs, slopes, weights[0])


def picked(graph: Graph, tensor: str, places: Indices) -> str:
    """These columns of a tensor. Gather copies one cell at a time, so a run of them is sliced."""
    if len(places) and (np.diff(places) == 1).all():
        return graph.columns(tensor, places[0], places[-1] + 1)
    return graph.op("Gather", tensor, graph.integers(places), axis=1)
