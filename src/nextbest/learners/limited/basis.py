"""The regression behind the linear model of a log: hinge functions, and a ridge fit on them.

The hinges are picked by forward selection, as in MARS (Friedman, 1991). Each outcome is then shrunk
as far as its own noise calls for. A rare one is first smoothed by a Poisson regression.
"""

from dataclasses import dataclass

import numpy as np

from nextbest.arrays import Floats, Indices, Matrix
from nextbest.models.linear import NormalEquations
from nextbest.policy.features.graph import Graph

CLIP = 4.0  # slopes level off this many deviations out
MOST_COLUMNS, HINGES = 100, 250  # candidates
MOST_SHARED, MOST_OWN = 40, 16  # picks
MOST_WEIGHTS = 300  # of all the actions' own slopes together
CLEAR = 10.0  # a squared z-score, which few of the candidates reach by chance
SELECTING_ROWS = 12_000


@dataclass(frozen=True)
class Hinges:
    """relu(state @ slopes + offsets). The first is a constant."""

    slopes: Matrix  # [dense slot, hinge]
    offsets: Matrix
    own: int  # the first so many have a weight for each action, and the rest one for all

    def __call__(self, state: Matrix) -> Matrix:
        clipped = state[:, : len(self.slopes)].clip(-CLIP, CLIP)
        return np.asarray(np.maximum(clipped @ self.slopes + self.offsets, 0))

    def to_onnx(self, graph: Graph, state: str, width: int) -> str:
        """`state` has `width` slots, of which the dense ones come first."""
        if not len(self.slopes):
            return graph.op("Add", graph.zeros(state, 1), self.offsets)
        dense = graph.columns(state, 0, len(self.slopes)) if width > len(self.slopes) else state
        clipped = graph.op("Clip", dense, -CLIP, CLIP)
        return graph.op("Relu", graph.op("Gemm", clipped, self.slopes, self.offsets))


def fit_hinges(state: Matrix, outcomes: Floats, taken: Floats) -> Hinges:
    """Those that tell of any outcome, and then those that tell how actions differ in one."""
    rows = np.random.default_rng(0).permutation(len(state))[:SELECTING_ROWS]
    state, outcomes, taken = state[rows].clip(-CLIP, CLIP), outcomes[rows], taken[rows]
    targets = _standard(outcomes - taken @ np.linalg.lstsq(taken, outcomes)[0])
    pool = _candidates(state, targets)
    inputs = _standard(pool(state))
    gram = (inputs.T @ inputs).astype(float)
    shared = _selected(gram, inputs.T @ targets, MOST_SHARED, len(rows))
    left = targets - inputs[:, shared] @ np.linalg.lstsq(inputs[:, shared], targets)[0]
    common = taken[:, np.argsort(-taken.sum(axis=0))[:MOST_OWN]]
    by_action = _standard(
        (left[:, None] * (common - common.mean(axis=0))[..., None]).reshape(len(rows), -1)
    )
    most = min(MOST_OWN, MOST_WEIGHTS // taken.shape[1])
    own = _selected(gram, inputs.T @ by_action, most, len(rows))
    kept = list(dict.fromkeys([0, *own, *shared]))
    # With a deviation of 1 each, one penalty suits them all.
    spread = np.append(1, pool(state)[:, kept[1:]].std(axis=0)).astype(np.float32)
    return Hinges(pool.slopes[:, kept] / spread, pool.offsets[kept] / spread, 1 + len(own))


def _candidates(state: Matrix, targets: Matrix) -> Hinges:
    """A constant, lines, and hinges on one or two columns, mostly of those that seem to matter."""
    (rows, width), random = state.shape, np.random.default_rng(0)
    if not width:
        return Hinges(np.zeros((0, 1), np.float32), np.ones(1, np.float32), 0)
    telling = ((_standard(state).T @ targets) ** 2).max(axis=1) / rows
    lines = np.eye(width)[:, np.argsort(-telling)[:MOST_COLUMNS]]
    odds, bends = np.sqrt(telling + 1), np.zeros((width, HINGES))
    for hinges in (np.arange(HINGES), np.arange(HINGES // 3, HINGES)):
        columns = random.choice(width, len(hinges), p=odds / odds.sum())
        signs = random.choice([-1, 1], len(hinges))
        bends[columns, hinges] = signs / np.maximum(state.std(axis=0)[columns], 0.1)
    knots = (state[random.integers(rows, size=HINGES)].T * bends).sum(axis=0)
    slopes = np.hstack([np.zeros((width, 1)), lines, bends], dtype=np.float32)
    lowest = np.full(lines.shape[1], CLIP)  # so that a line never bends
    return Hinges(slopes, np.hstack([1, lowest, -knots], dtype=np.float32), 0)


def _selected(gram: Floats, moments: Matrix, most: int, rows: int) -> list[int]:
    """Orthogonal least squares: each pick is taken out of the other candidates."""
    gram, left, picks = gram.copy(), moments.astype(float), list[int]()
    while len(picks) < most:
        sizes = np.diag(gram)
        gains = np.where(sizes > 0.01 * rows, (left**2).max(axis=1) / np.maximum(sizes, 1e-9), 0)
        if gains[best := int(gains.argmax())] < CLEAR:
            break
        picks.append(best)
        share = gram[:, best] / sizes[best]
        left, gram = left - np.outer(share, left[best]), gram - np.outer(share, gram[best])
    return picks


def _standard(columns: Floats | Matrix) -> Matrix:
    """A column that varies only by rounding becomes 0."""
    spread = columns.std(axis=0, dtype=float)
    varies = spread > 1e-9 + 1e-5 * np.abs(columns).max(axis=0)
    return np.asarray(
        (columns - columns.mean(axis=0)) / np.where(varies, spread, np.inf), np.float32
    )


EXACT = 1e-4  # of an outcome's size: with residuals this small it is a count, and has no noise


class Ridge:
    """A plain fit has only the small `prior`, and so is all but unbiased. A shrunken one is better
    to decide by. Inputs of one `group` share its further penalty, and group 0 has none.
    """

    def __init__(
        self, inputs: Floats, outcomes: Floats, weight: Floats, prior: Floats, group: Indices
    ) -> None:
        weighted = inputs.T * weight
        gram = weighted @ inputs
        self.solver = np.linalg.solve(gram + np.diag(prior), weighted)  # [coefficient, row]
        plain = self.solver @ outcomes
        missed = outcomes - inputs @ plain
        noisy = missed.std(axis=0) > EXACT * np.abs(outcomes).max(axis=0)
        self._shrinkers = {}
        for place in np.flatnonzero(noisy):
            penalised = gram + np.diag(_penalty(inputs, outcomes[:, place], weight, prior, group))
            self._shrinkers[place] = np.linalg.solve(penalised, gram + np.diag(prior))
        self.coefficients = self.shrunk(plain)
        # Each is [row, outcome], and 0 for an outcome without noise.
        self.plain_residuals = missed * noisy
        self.residuals = (outcomes - inputs @ self.coefficients) * noisy

    def shrunk(self, plain: Floats) -> Floats:
        """Of [coefficient, outcome]."""
        found = plain.copy()
        for place, shrinker in self._shrinkers.items():
            found[:, place] = shrinker @ plain[:, place]
        return found


def _penalty(
    inputs: Floats, target: Floats, weight: Floats, prior: Floats, group: Indices
) -> Floats:
    """For each input, the one that makes the target likeliest."""
    weighted, total = inputs.T * weight, float(weight @ target**2)
    rows = int(np.count_nonzero(weight))
    sums = NormalEquations((weighted @ inputs)[None], (weighted @ target)[None], total, rows)
    return sums.evidence_penalties(
        lambda each: np.bincount(group, each[0]).astype(float)[group],
        least=prior,
        most=np.where(group > 0, 1e9, prior),
    )


RARE = 1_000  # events; more measure a rate to 3%, and need no model of their own
NEWTON_STEPS = 5
MOST_LOG_RATE = 5.0  # over the mean's, either way; it bounds the first steps


@dataclass(frozen=True)
class Rate:
    """Poisson regression of a rare outcome, in proportion to each row's exposure.

    Risks multiply, so this needs few weights where a linear model needs many noisy ones.
    """

    fitted: Floats
    slopes: Floats  # [row, weight]: of the fitted values
    solver: Floats  # [weight, row]: how far a unit of outcome in each row moves the weights

    def smoothed(self, noise: Floats) -> Floats:
        """How far this noise in the outcome would move the fitted values."""
        return np.asarray(self.slopes @ (self.solver @ noise))

    def influence(self, weights: Floats) -> Floats:
        """How far a unit of outcome in each row moves this weighted sum of the fitted values."""
        return np.asarray(weights @ self.slopes @ self.solver)

    @staticmethod
    def suits(outcome: Floats, exposure: Floats) -> bool:
        is_rate = min(outcome.min(), exposure.min()) >= 0 and not outcome[exposure == 0].any()
        return bool(is_rate and 0 < outcome.sum() ** 2 < RARE * (outcome @ outcome))

    @classmethod
    def fit(
        cls,
        inputs: Floats,
        outcome: Floats,
        exposure: Floats,
        weight: Floats,
        prior: Floats,
        group: Indices,
    ) -> "Rate":
        """By iteratively reweighted least squares, with penalties as in `Ridge`."""
        usual = exposure * (weight @ outcome) / (weight @ exposure)
        weight = weight * outcome.sum() / (outcome @ outcome)  # so that an event counts as one
        fitted, log_rate, prior = usual, np.zeros(len(usual)), np.maximum(prior, 1)
        for _ in range(NEWTON_STEPS):
            target = log_rate + (outcome - fitted) / np.where(fitted > 0, fitted, 1)
            penalty = np.diag(_penalty(inputs, target, weight * fitted, prior, group))
            weighted = inputs.T * weight
            solver = np.linalg.solve((weighted * fitted) @ inputs + penalty, weighted)
            log_rate = (inputs @ (solver @ (fitted * target))).clip(-MOST_LOG_RATE, MOST_LOG_RATE)
            fitted = usual * np.exp(log_rate)
        return cls(fitted, fitted[:, None] * inputs, solver)
