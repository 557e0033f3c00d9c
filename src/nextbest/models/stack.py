"""Stacking (Breiman, 1996): members are mixed by how well they predict rows they did not see."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import nnls

from nextbest.arrays import Floats, Indices
from nextbest.features.graph import Graph
from nextbest.models.boosting import BoostedTrees
from nextbest.models.members import (
    FOLDS,
    SCREENED_ROWS,
    Member,
    Sample,
    boosted,
    clearness,
    forest,
    lines,
)

LEVEL_PRIOR = 1 / 30  # rows; only so that an action that no row took has a level
POOLED_PRIORS = tuple(10 ** (power / 2) for power in range(-2, 9))  # rows; the evidence picks one
SHARE_PRIOR = 0.25  # how far a member's share is expected to lie from an equal one
LEAST_SHARE = 0.02  # a member with less is not worth serving
NOISE_FLOOR = 0.5  # of the mean variance; less would let quiet states speak for all the others
NOISE_ROWS = 200  # that a variance is estimated from, at least
MOST_NOISE_ROWS = 12_000  # are plenty for a few variances
TELLING_SHARE = 0.08  # of what lines explain, from which a column is offered to the trees
FEWEST_COLUMNS = 4  # that trees are offered, however little any tells
EFFECT_LEAVES, BASELINE_LEAVES = 6, 12  # an effect is simpler, and has more noise about it
MOST_TREE_OUTPUTS = 16  # each output has trees of its own, so more would take too long
USUAL_ROWS, RATE, ROUNDS = 5_000, 0.25, 36  # smaller steps and more of them did no better


@dataclass(frozen=True, eq=False)
class Stack:
    mixed: Member
    shares: dict[str, float]
    unseen: Floats  # [row, output], by the models that did not see the row


def fit_baseline(sample: Sample, target: Floats) -> Stack:
    """E[y | x], from a design of ones. Trees learn what lines left."""
    left = _levels(sample, target)[1]
    line, shares = lines(sample, left)
    narrow, missed = _telling(sample, left, shares), left - sample.predicted(line.values)
    trees = _boosted(sample.narrowed(narrow), missed, BASELINE_LEAVES)
    return stacked(sample, target, {"both": line.plus(trees.on(narrow))})


def effect_members(sample: Sample, target: Floats, deep: bool) -> dict[str, Member]:
    """Models of what actions change, from a target that has had its baseline taken off.

    A `deep` search adds a forest.
    """
    left = _levels(sample, target)[1]
    wide, shares = lines(sample, left)
    narrow = _telling(sample, left, shares)
    found = _members(sample, left, narrow, deep)
    return found | ({"lines on all columns": wide} if len(narrow) < sample.state.shape[1] else {})


def fit_plainly(sample: Sample, target: Floats) -> Stack:
    """Effects, by lines and boosted trees alone."""
    left = _levels(sample, target)[1]
    return stacked(sample, target, _members(sample, left, _telling(sample, left), deep=False))


def stacked(sample: Sample, target: Floats, members: dict[str, Member]) -> Stack:
    """Least squares with no negative share, drawn toward equal shares. Levels come last."""
    unseen = np.array([sample.out_of_fold(each.values) for each in members.values()])
    root, count, guessed = np.sqrt(sample.weight), len(members), sample.predicted(unseen)
    guesses, left = (guessed * root).T, _levels(sample, target)[1] * root
    noise = float(np.std(left - guesses @ nnls(guesses, left)[0])) + 1e-9
    shares, _ = nnls(
        np.vstack([guesses, np.eye(count) * noise / SHARE_PRIOR]),
        np.append(left, np.full(count, noise / SHARE_PRIOR / count)),
    )
    shares = np.where(shares < LEAST_SHARE, 0, shares)
    levels = _levels(sample, target - shares @ guessed)[0]
    kept = {name: float(share) for name, share in zip(members, shares, strict=True) if share}
    exports = [(members[name].to_onnx, share) for name, share in kept.items()]

    def to_onnx(graph: Graph, state: str) -> str:
        terms = (graph.op("Mul", export(graph, state), share) for export, share in exports)
        return graph.op("Sum", graph.zeros(state, len(levels)), levels, *terms)

    values = np.tile(levels, (FOLDS, len(target), 1))
    for name, share in kept.items():
        values += share * members[name].values
    return Stack(Member(values, to_onnx), kept, sample.out_of_fold(values))


def by_noise(sample: Sample, missed: Floats) -> Sample:
    """With less weight on the states whose outcomes are noisier, which biases no effect."""
    some = np.random.default_rng(0).permutation(np.flatnonzero(sample.weight))[:MOST_NOISE_ROWS]
    if len(some) < 3 * NOISE_ROWS:
        return sample
    squares = missed**2 / (np.average(missed**2, weights=sample.weight) or 1) + 1e-3
    rows, held = sample.numbers[:, list(sample.known) or [0]], sample.fold[some] == 0
    settings = {
        "num_leaves": 4,
        "learning_rate": 0.8,
        "min_data_in_leaf": NOISE_ROWS,
        "max_bin": 15,
    }
    # Under the gamma loss, Newton's step overshoots wildly where the variance is small.
    trees = BoostedTrees.fit(
        rows[some],
        squares[some],
        10,
        held,
        (),
        sample.weight[some],
        objective="poisson",
        **settings,
    )
    weight = sample.weight / (np.exp(trees(rows)) + NOISE_FLOOR)
    return replace(sample, weight=weight / weight.mean())


def _members(sample: Sample, target: Floats, columns: Indices, deep: bool) -> dict[str, Member]:
    narrow = sample.narrowed(columns)
    found = {"lines": lines(narrow, target)[0]}
    if sample.outputs <= MOST_TREE_OUTPUTS:
        found["boosted trees"] = _boosted(narrow, target, EFFECT_LEAVES)
        found |= {"forest": forest(narrow, target)} if deep else {}
    return {name: each.on(columns) for name, each in found.items()}


def _telling(sample: Sample, target: Floats, shares: Floats | float = 0.0) -> Indices:
    """Codes, the numbers that are known to matter, and those with a clear slope, bend or step.

    `shares` are what each explains in lines.
    """
    numbers = sample.numbers[:SCREENED_ROWS]
    shapes = numbers, numbers**2, np.sign(numbers)
    scores = np.max([clearness(sample, target, each) for each in shapes], axis=0)
    kept = scores > 2 * np.log(len(shapes) * scores.size * sample.outputs) + 1
    kept |= (shares > TELLING_SHARE) | np.isin(np.arange(sample.dense), sample.known)
    kept[np.argsort(np.where(kept, -np.inf, -scores))[:FEWEST_COLUMNS]] = True
    return np.append(np.flatnonzero(kept), np.arange(sample.dense, sample.state.shape[1]))


def _boosted(sample: Sample, target: Floats, leaves: int) -> Member:
    """More rows bear longer steps and larger trees, which cost far less than more rounds."""
    size = len(sample.fold) / USUAL_ROWS
    rounds = int(np.clip(ROUNDS * size ** (1 / 3), ROUNDS // 2, ROUNDS))
    growth = float(np.clip(size**0.2, 1, 2))
    pace = {"num_leaves": round(leaves * growth), "learning_rate": RATE * growth}
    return boosted(sample, target, rounds, **pace)


def _levels(sample: Sample, target: Floats) -> tuple[Floats, Floats]:
    """The best constant for each output, and what that leaves."""
    weighted = sample.design.T * sample.weight
    gram = weighted @ sample.design + LEVEL_PRIOR * np.eye(sample.outputs)
    moments, pooled = weighted @ target, np.arange(sample.outputs)[::-1] < sample.pooled

    def surprise(prior: float) -> float:
        """-2 log of the marginal likelihood, with the noise at its best fit."""
        penalised = gram + np.diag(prior * pooled)
        left = sample.weight @ target**2 - moments @ np.linalg.solve(penalised, moments)
        size = np.linalg.slogdet(penalised)[1] - sample.pooled * np.log(prior)
        return float(len(target) * np.log(max(float(left), 1e-12)) + size)

    prior: float = min(POOLED_PRIORS, key=surprise) if sample.pooled else 0
    levels = np.linalg.solve(gram + np.diag(prior * pooled), moments)
    return levels, target - sample.design @ levels
