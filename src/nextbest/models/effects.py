"""Models of treatment effects that minimise the R-loss (Nie and Wager, 2021), and their stacking.

The R-loss is the weighted squared error of y = z . f(x) + noise. There y is the outcome less its
mean given x, z is the action less its mean given x, and f is the effect of each of z's numbers.
A sparse linear model and boosted trees each estimate f. They are mixed by how well they predict
rows that they did not see (Breiman, 1996).
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from scipy.optimize import nnls

from nextbest.arrays import Flags, Floats, Indices, Matrix
from nextbest.models.boosting import BoostedTrees, sum_to_onnx
from nextbest.models.linear import (
    MOST_PRODUCTS,
    LinearTerms,
    NormalEquations,
)
from nextbest.models.outcome import Sample
from nextbest.parallel import side_by_side
from nextbest.policy.features.graph import Graph

FOLDS = 3
SHARE_PRIOR = 0.25  # how far a member's share is expected to lie from an equal one
LEAST_SHARE = 0.02  # a member with less is not worth serving
# Boosting on this many rows. Smaller steps and more of them did no better.
USUAL_ROWS, LEAVES, RATE, ROUNDS = 5_000, 6, 0.25, 36
PATIENCE = 4  # rounds of boosting without a gain out of fold
NOISE_FLOOR = 0.5  # of the mean variance; less would let quiet states speak for all the others
NOISE_ROWS = 200  # that a variance is estimated from, at least

MOST_NOISE_ROWS = 12_000  # are plenty for a few variances
MOST_TREE_OUTPUTS = 16  # each output has trees of its own, so more would take too long
MOST_WEIGHTS = 240  # of a linear model, over all its outputs; its time grows with their cube
SUMMED_ROWS = 5_000  # at a time, which stay in cache
ROUNDING = 1e-5  # of sums in single precision, which a ridge must outweigh where columns coincide


@dataclass(frozen=True, eq=False)
class RLoss:
    """All of the R-loss but its target y."""

    sample: Sample  # x, with the rows' weights and their FOLDS folds
    design: Floats  # z, as [row, output]
    seed: int
    pooled: int = 0  # the last so many outputs have average effects that are shrunk together

    @property
    def outputs(self) -> int:
        return int(self.design.shape[1])

    def predicted(self, effects: Floats) -> Floats:
        """z . f, from f as [..., row, output]."""
        return np.asarray(np.einsum("...ro,ro->...r", effects, self.design))

    def scores(self, residual: Floats) -> Matrix:
        """The negative gradient of the loss in each row's f."""
        return ((self.sample.weight * residual)[:, None] * self.design).astype(np.float32)

    def out_of_fold(self, by_fold: Floats) -> Floats:
        """From [fold, row, ...], each row's figure by the model that did not see it."""
        return np.asarray(by_fold[self.sample.fold, np.arange(len(self.sample))])

    def average_effects(self, target: Floats) -> Floats:
        """The constant f that minimises the loss."""
        pooled = np.arange(self.outputs)[::-1] < self.pooled
        equations = NormalEquations.of(self.design, target, self.sample.weight)
        least = 0.03  # rows; only so that an action that no row took has an effect, of 0
        penalty = equations.evidence_penalties(
            lambda each: np.where(pooled, each[:, pooled].sum(), each[0]),
            least,
            np.where(pooled, 1e4, least),
            steps=9 if self.pooled else 0,
        )
        return np.asarray(equations.solve(penalty)[0][0])

    def precision_weighted(self, residual: Floats) -> Self:
        """Weighted least squares: states with noisier outcomes count less, which biases no effect.

        The variance is a Poisson regression of the squared residuals on the relevant columns.
        """
        sample = self.sample
        rows = np.random.default_rng(0).permutation(np.flatnonzero(sample.weight))[:MOST_NOISE_ROWS]
        if len(rows) < FOLDS * NOISE_ROWS:
            return self
        squares = residual**2 / (np.average(residual**2, weights=sample.weight) or 1) + 1e-3
        state = sample.state[:, list(sample.relevant) or [0]]
        log_variance = BoostedTrees.fit(
            state[rows],
            squares[rows],
            rounds=10,
            held=sample.fold[rows] == 0,
            weight=sample.weight[rows],
            objective="poisson",  # under the gamma loss, a step overshoots where noise is small
            num_leaves=4,
            learning_rate=0.8,
            min_data_in_leaf=NOISE_ROWS,
            max_bin=15,
        )
        return self.weighted(1 / (np.exp(log_variance(state)) + NOISE_FLOOR))

    def weighted(self, factor: Floats | Flags) -> Self:
        """With each row's weight times this factor."""
        weight = self.sample.weight * factor
        return replace(self, sample=replace(self.sample, weight=weight / weight.mean()))

    def centred(self, target: Floats) -> Floats:
        """The target less what the average effects explain."""
        return target - self.design @ self.average_effects(target)


class Effects(NamedTuple):
    """An estimate of f."""

    out_of_fold: Floats  # [row, output], each row by the model that did not see it
    to_onnx: Callable[[Graph, str], str]  # for new rows

    def times(self, factor: float) -> "Effects":
        export = self.to_onnx
        return Effects(
            factor * self.out_of_fold, lambda graph, x: graph.op("Mul", export(graph, x), factor)
        )

    def less(self, other: "Effects | None") -> "Effects":
        if other is None:
            return self
        return Effects(
            self.out_of_fold - other.out_of_fold,
            lambda graph, x: graph.op("Sub", self.to_onnx(graph, x), other.to_onnx(graph, x)),
        )

    def centred(self) -> "Effects":
        export, mean = self.to_onnx, self.out_of_fold.mean(axis=0)
        return Effects(
            self.out_of_fold - mean, lambda graph, x: graph.op("Sub", export(graph, x), mean)
        )


def effect_members(loss: RLoss, target: Floats) -> dict[str, Effects]:
    """Estimates of how effects vary around their average, by the names that a run prints."""
    target = loss.centred(target)
    columns = loss.sample.screened(loss.scores(target))
    members = {"lines": linear_effects(loss, target, columns)}
    if loss.outputs <= MOST_TREE_OUTPUTS:
        members["boosted trees"] = boosted_effects(loss, target, columns)
    return members


def stack(
    loss: RLoss, target: Floats, members: Mapping[str, Effects]
) -> tuple[Effects, dict[str, float]]:
    """The mix of the members plus the average effects, and each member's share in it.

    The shares come from non-negative least squares, drawn toward equal ones.
    """
    each = np.array([member.out_of_fold for member in members.values()])
    root, count, predicted = np.sqrt(loss.sample.weight), len(members), loss.predicted(each)
    inputs, wanted = (predicted * root).T, loss.centred(target) * root
    prior = (float(np.std(wanted - inputs @ nnls(inputs, wanted)[0])) + 1e-9) / SHARE_PRIOR
    shares, _ = nnls(
        np.vstack([inputs, prior * np.eye(count)]), np.append(wanted, [prior / count] * count)
    )
    shares = np.where(shares < LEAST_SHARE, 0, shares)
    # The one-standard-error rule (Breiman and others, 1984): else the average effects stand alone.
    gains = wanted**2 - (wanted - inputs @ shares) ** 2
    shares *= gains.sum() > np.linalg.norm(gains)
    average = loss.average_effects(target - shares @ predicted)
    kept = {name: float(share) for name, share in zip(members, shares, strict=True) if share}
    exports = [(members[name].to_onnx, share) for name, share in kept.items()]

    def to_onnx(graph: Graph, state: str) -> str:
        terms = (graph.op("Mul", export(graph, state), share) for export, share in exports)
        return graph.op("Sum", graph.zeros(state, len(average)), average, *terms)

    return Effects(average + np.tensordot(shares, each, 1), to_onnx), kept


def fit_effects(loss: RLoss, target: Floats) -> Effects:
    """The usual members, stacked."""
    return stack(loss, target, effect_members(loss, target))[0]


def linear_effects(
    loss: RLoss, target: Floats, columns: Indices, sceptical: bool = False
) -> Effects:
    """A sparse linear f in these columns, and in the products of two that pass the score test."""
    state, room = loss.sample.state, max(MOST_WEIGHTS // loss.outputs - MOST_PRODUCTS, 4)

    def solved(equations: NormalEquations) -> Matrix:
        return equations.sparse_weights(sceptical).reshape(-1, loss.outputs).astype(np.float32)

    terms = LinearTerms.screened(
        state, np.intersect1d(loss.sample.numeric, columns), loss.scores(target), room
    )
    *by_fold, whole = _equations(loss, inputs := terms(state), target)
    weights = solved(whole)
    residual = target - loss.predicted((inputs @ weights).astype(float))
    if (terms := terms.with_products(state, loss.scores(residual))).pairs.size:
        *by_fold, whole = _equations(loss, inputs := terms(state), target)
        weights = solved(whole)
    values = loss.out_of_fold(inputs @ np.array([solved(each) for each in by_fold]))
    return Effects(values, lambda graph, x: terms.to_onnx(graph, x, weights))


def boosted_effects(loss: RLoss, target: Floats, columns: Indices) -> Effects:
    """Gradient boosting on these columns, for as long as it helps out of fold.

    The folds grow in step, on one binning of the rows. Each holds its own rows at no weight, and so
    predicts them as it goes. New rows get the mean of the folds.
    """
    sample, size = loss.sample, len(loss.sample) / USUAL_ROWS
    # More rows bear longer steps and larger trees, which cost far less than more rounds.
    rounds = int(np.clip(ROUNDS * size ** (1 / 3), ROUNDS // 2, ROUNDS))
    growth = float(np.clip(size**0.2, 1, 2))
    first = BoostedTrees.start(
        sample.state[:, columns],
        np.flatnonzero(np.isin(columns, sample.categorical)).tolist(),
        loss.outputs,
        num_leaves=round(LEAVES * growth),
        learning_rate=RATE * growth,
        min_gain_to_split=0.0,
        lambda_l2=10.0,
        cat_smooth=1,
    )
    folds = [first.twin(loss.seed * FOLDS + fold) for fold in range(FOLDS)]
    # As [output, row] and in single precision, which LightGBM takes without a copy.
    design = np.ascontiguousarray(loss.design.T, np.float32)
    weight = sample.weight / max(float((design**2).sum(axis=0).mean()), 1e-12)
    weights = (weight * (sample.fold != np.arange(FOLDS)[:, None])).astype(np.float32)
    slopes, curvatures = weights[:, None] * -design, weights[:, None] * design**2
    values = np.zeros((FOLDS, *loss.design.shape))

    def grown(fold: int) -> Floats:
        trees, residual = folds[fold], (target - loss.predicted(values[fold])).astype(np.float32)
        derivatives = slopes[fold] * residual, curvatures[fold]
        trees.grow(*(each.T.reshape(trees.fitted.shape) for each in derivatives))
        return trees.fitted.reshape(loss.design.shape)

    least, best_round, best = np.inf, 0, values[0]
    for done in range(rounds + 1):
        held_out = loss.out_of_fold(values)
        error = float(sample.weight @ (target - loss.predicted(held_out)) ** 2)
        if error < least * (1 - 1e-4):
            least, best_round, best = error, done, held_out
        if done in (rounds, best_round + PATIENCE):
            break
        values = np.array(side_by_side(grown, range(FOLDS)))
    models = [trees.cut(best_round).finish() for trees in folds]
    return Effects(
        best, lambda graph, x: graph.op("Div", sum_to_onnx(graph, models, x, columns), FOLDS)
    )


def _equations(loss: RLoss, inputs: Matrix, target: Floats) -> list[NormalEquations]:
    """For f linear in the inputs: those of the rows outside each fold, and then of all rows."""
    fold, weight, width = loss.sample.fold, loss.sample.weight, inputs.shape[1] * loss.outputs
    grams, moments = np.zeros((FOLDS + 1, width, width)), np.zeros((FOLDS + 1, width))
    root = np.sqrt(weight)
    design = (loss.design * root[:, None]).astype(np.float32)
    for index in range(FOLDS):
        rows = np.flatnonzero(fold == index)
        for part in np.array_split(rows, len(rows) // SUMMED_ROWS + 1):
            crossed = (inputs[part, :, None] * design[part, None, :]).reshape(len(part), width)
            grams[index] += crossed.T @ crossed
            moments[index] += (root * target)[part].astype(np.float32) @ crossed
    grams *= 1 + ROUNDING * np.eye(width)
    totals = np.bincount(fold, weight * target**2, FOLDS + 1)
    counts = np.bincount(fold, weight > 0, FOLDS + 1)
    others = (each.sum(axis=0) - each for each in (grams, moments, totals, counts))
    return [
        NormalEquations(gram[None], moment[None], total, int(count))
        for gram, moment, total, count in zip(*others, strict=True)
    ]
