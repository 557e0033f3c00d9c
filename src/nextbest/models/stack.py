"""Stacking (Breiman, 1996): members are mixed by how well they predict rows they did not see."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import nnls

from nextbest.arrays import Flags, Floats, Indices
from nextbest.features.graph import Graph
from nextbest.models.boosting import BoostedTrees
from nextbest.models.members import Member, Sample, boosted, clearness, forest, lines

NETWORK = "network"
LEVEL_PRIOR = 1 / 30  # rows; only so that an action that no row took has a level
POOLED_PRIORS = tuple(10 ** (power / 2) for power in range(-2, 9))  # rows; the evidence picks one
SHARE_PRIOR = 0.25  # how far a member's share is expected to lie from an equal one
LEAST_SHARE = 0.02  # a member with less is not worth serving
NOISE_FLOOR = 0.3  # of the mean variance, so that no row's weight rests on a lucky estimate
NOISE_ROWS = 200  # that a variance is estimated from, at least
TELLING_SHARE = 0.08  # of what lines explain, from which a column is offered to the trees
FEWEST_COLUMNS = 4  # that trees are offered, however little any tells
LEAVES = 6  # an effect is simpler than a baseline, and has more noise about it
MOST_TREE_OUTPUTS = 16  # each output has trees of its own, so more would take too long
ROUNDS_AT, ROUNDS = 5_000, (20, 40, 120)  # at most: the least, that at so many rows, and the most


@dataclass(frozen=True, eq=False)
class Stack:
    levels: Floats  # for each output
    members: dict[str, Callable[[Graph, str], str]]
    shares: dict[str, float]
    unseen: Floats  # [row, output], by the models that did not see the row

    def to_onnx(self, graph: Graph, state: str, network: str = "") -> str:
        """`network` is that member's output, which the caller has already worked out."""
        terms = (
            graph.op("Mul", self.members[name](graph, network if name == NETWORK else state), share)
            for name, share in self.shares.items()
        )
        return graph.op("Sum", graph.zeros(state, len(self.levels)), self.levels, *terms)


def fit_baseline(sample: Sample, target: Floats, relevant: Flags) -> Stack:
    """E[y | x], from a design of ones. Trees learn what lines left."""
    levels, left = _levels(sample, target)
    line, shares = lines(sample, left)
    columns = _telling(sample, left, relevant | (shares > TELLING_SHARE))
    missed, settings = left - sample.predicted(line.values), {"learning_rate": 0.3}
    trees = boosted(sample.narrowed(columns), missed, _rounds(sample), **settings)
    return _stacked(sample, levels, left, {"both": line.plus(trees.on(columns))})


def fit_effects(sample: Sample, target: Floats, relevant: Flags, network: Floats) -> Stack:
    """What actions change, from a target that has had its baseline taken off.

    `relevant` are the numbers known to bear on the outcome, which the baseline shows far more
    clearly than any effect can. `network` holds the values of a member that was fitted elsewhere.
    """
    levels, left = _levels(sample, target)
    wide, shares = lines(sample, left)
    columns = _telling(sample, left, relevant | (shares > TELLING_SHARE))
    narrow = sample.narrowed(columns)
    found = {"lines": lines(narrow, left)[0]}
    if sample.outputs <= MOST_TREE_OUTPUTS:
        settings = {"num_leaves": LEAVES, "learning_rate": 0.25}
        found["boosted trees"] = boosted(narrow, left, _rounds(sample), **settings)
        found["forest"] = forest(narrow, left)
    found = {name: each.on(columns) for name, each in found.items()}
    if len(columns) < sample.state.shape[1]:
        found["lines on all columns"] = wide
    means = network.mean(axis=1, keepdims=True)  # levels are fitted apart, free of confounding
    found[NETWORK] = Member(network - means, lambda graph, at: graph.op("Sub", at, means.mean(0)))
    return _stacked(sample, levels, left, found)


def by_noise(sample: Sample, missed: Floats, relevant: Flags) -> Sample:
    """With less weight on the states whose outcomes are noisier, which biases no effect."""
    if len(missed) < 3 * NOISE_ROWS:
        return sample
    squares = missed**2 / (np.average(missed**2, weights=sample.weight) or 1) + 1e-3
    rows = sample.numbers[:, relevant]
    settings = {"num_leaves": 4, "learning_rate": 0.5, "min_data_in_leaf": NOISE_ROWS}
    trees = BoostedTrees.fit(
        rows,
        squares,
        10,
        sample.fold == 0,
        (),
        sample.weight,
        objective="gamma",
        max_bin=15,
        **settings,
    )
    weight = sample.weight / (np.exp(trees(rows)) + NOISE_FLOOR)
    return replace(sample, weight=weight / weight.mean())


def _telling(sample: Sample, target: Floats, known: Flags) -> Indices:
    """Codes, the numbers that are known to matter, and those with a clear slope, bend or step."""
    numbers = sample.numbers
    shapes = numbers, numbers**2, np.sign(numbers)
    scores = np.max([clearness(sample, target, each) for each in shapes], axis=0)
    kept = known | (scores > 2 * np.log(len(shapes) * scores.size * sample.outputs) + 1)
    kept[np.argsort(np.where(kept, -np.inf, -scores))[:FEWEST_COLUMNS]] = True
    return np.append(np.flatnonzero(kept), np.arange(sample.dense, sample.state.shape[1]))


def _rounds(sample: Sample) -> int:
    least, usual, most = ROUNDS
    return int(np.clip(usual * (len(sample.fold) / ROUNDS_AT) ** (1 / 3), least, most))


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


def _stacked(sample: Sample, levels: Floats, target: Floats, members: dict[str, Member]) -> Stack:
    """Least squares with no negative share, drawn toward equal shares."""
    unseen = np.array([sample.out_of_fold(each.values) for each in members.values()])
    root, count = np.sqrt(sample.weight), len(members)
    guesses, target = (sample.predicted(unseen) * root).T, target * root
    noise = float(np.std(target - guesses @ nnls(guesses, target)[0])) + 1e-9
    shares, _ = nnls(
        np.vstack([guesses, np.eye(count) * noise / SHARE_PRIOR]),
        np.append(target, np.full(count, noise / SHARE_PRIOR / count)),
    )
    shares = np.where(shares < LEAST_SHARE, 0, shares)
    kept = {name: float(share) for name, share in zip(members, shares, strict=True) if share}
    exports = {name: members[name].to_onnx for name in kept}
    return Stack(levels, exports, kept, levels + np.tensordot(shares, unseen, 1))
