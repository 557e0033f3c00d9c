"""A basis for a mixed table: the bends and products of columns that the samples support.

Each round fits the current terms, and treats r + d V(s') as a target to regress on. Candidates
that explain what is left of it join, and each term gets the damping that its evidence calls for.
"""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.special import chdtri

from nextbest.arrays import Floats, Indices
from nextbest.data.privacy import is_count, rounded_among
from nextbest.models.linear import NormalEquations, by_group
from nextbest.rl.lspi.basis import Basis, Joined, Lookup
from nextbest.rl.lspi.batch import DAMPING, Model
from nextbest.rl.lspi.numbers import Products, Ramp
from nextbest.rl.lspi.samples import Samples

ROUNDS = 4
KNOTS = (0.1, 0.3, 0.5, 0.7, 0.9)  # quantiles at which a number may bend
MOST_COLUMNS = 60  # of a wide table, those most related to the target
MOST_NEW = 24  # terms in a round
MOST_WEIGHTS = 4000
USELESS = 100  # a term whose damping is this many times its own sum of squares is dropped

Term = tuple[int, ...]
Fit = Callable[[Joined, Floats, Floats | None], Model]  # from a basis, damping and start


def select(
    samples: Samples, actions: int, dense: int, codes: Sequence[int], fit: Fit
) -> tuple[Joined, Floats]:
    """The basis and its damping. The first `dense` columns are numbers or flags."""
    most = max(2, MOST_WEIGHTS // actions)
    ramps, straight = _ramps(samples, actions, dense, min(MOST_COLUMNS, most - 1))
    width = samples.state.shape[1]
    factors = Products(width, ramps, [(), *((at,) for at in range(len(ramps)))])(samples.state)
    terms: list[Term] = [(), *((at,) for at in range(straight))]
    damping = np.array([DAMPING] + [1.0] * straight)
    basis = Products(width, ramps, terms)
    model = fit(Joined([(basis, range(width))]), damping, None)
    for _ in range(ROUNDS):
        target, old = _target(samples, model), terms
        left = target - _taken(samples, model)
        found = _candidates(samples, actions, factors, straight, left, terms)
        terms = [*terms, *found[: min(MOST_NEW, most - len(terms))]]
        damping = _evidence(samples, actions, Products(width, ramps, terms), target)
        kept = np.flatnonzero(np.isfinite(damping))
        start = np.pad(model.weights, ((0, 0), (0, len(terms) - len(old))))[:, kept]
        terms, damping = [terms[at] for at in kept], damping[kept]
        basis = Products(width, ramps, terms)
        model = fit(Joined([(basis, range(width))]), damping, start)
        if set(terms) == set(old):
            break
    parts: list[tuple[Basis, Sequence[int]]] = [(basis, range(width))]
    left = _target(samples, model) - _taken(samples, model)
    for column in codes:
        lookup = Lookup(samples.state[:, [column]], np.array([True]))
        pairs = lookup.cells(samples.state[:, [column]]) * actions + samples.action
        if np.isfinite(shrink := _label_damping(pairs, left, samples.weight)):
            parts.append((lookup, [column]))
            damping = np.append(damping, np.full(lookup.size, shrink))
    return Joined(parts), damping


def _taken(samples: Samples, model: Model) -> Floats:
    return model.values(samples.state)[np.arange(len(samples)), samples.action]


def _target(samples: Samples, model: Model) -> Floats:
    best = model.act(samples.next_state, samples.next_available)
    following = model.values(samples.next_state)[np.arange(len(samples)), best]
    return samples.reward + samples.discount * following


def _ramps(samples: Samples, actions: int, dense: int, most: int) -> tuple[list[Ramp], int]:
    """Each column as it is, and how many those are; then the bends of the numbers."""
    states = samples.state[:, :dense].astype(np.float64)
    low, high = states.min(axis=0).tolist(), states.max(axis=0).tolist()
    columns = np.flatnonzero(np.less(low, high))
    if len(columns) > most:
        centred = states[:, columns] - states[:, columns].mean(axis=0)
        left = samples.reward - samples.reward.mean()
        scores = _scores(samples, actions, np.ones((len(samples), 1)), centred, left)[0]
        columns = np.sort(columns[np.argsort(-scores, kind="stable")[:most]])
    straight, bends = [], []
    for at in columns.tolist():
        column, ends = states[:, at], (low[at], high[at])
        flag, middle = np.isin(column, ends).all(), float(np.median(column))
        knots = set(np.quantile(column, KNOTS, method="inverted_cdf").tolist()) - set(ends)
        bent = [(knot, knot >= middle) for knot in sorted(knots)]
        if not is_count(column):  # ramps are stored, and each of these is one row's value
            ends = (_outwards(low[at], column, np.floor), _outwards(high[at], column, np.ceil))
            middle, bent = _beside(middle, column), [(_beside(k, column), up) for k, up in bent]
        if flag:  # it counts as 0 or 1
            straight.append(Ramp(at, *ends, ends[0], 1 / (ends[1] - ends[0])))
            continue
        straight.append(Ramp(at, *ends, middle))
        for knot, up in bent:
            span = (knot, ends[1]) if up else (ends[0], knot)
            bends.append(Ramp(at, *span, knot, bends=True))
    return straight + bends, len(straight)


def _outwards(end: float, column: Floats, how: np.ufunc) -> float:
    return float(rounded_among(end, column, how))


def _beside(value: float, column: Floats) -> float:
    """A value rounded, but no further than halfway to the next on either side."""
    below, above = column[column < value], column[column > value]
    nearest = (below.max() if len(below) else value, above.min() if len(above) else value)
    return float(np.clip(rounded_among(value, column), *(np.add(nearest, value) / 2)))


def _scores(samples: Samples, actions: int, first: Floats, second: Floats, left: Floats) -> Floats:
    """For each product of a column of `first` and one of `second`, how well it explains `left`.

    Where a product explains nothing, its score is about chi-squared in the number of actions.
    """
    scores = np.zeros((first.shape[1], second.shape[1]))
    for rows in by_group(samples.action, actions):
        one, other, error = first[rows], second[rows], (samples.weight * left)[rows]
        spread = (one.T * error) ** 2 @ other**2
        scores += ((one.T * error) @ other) ** 2 / np.where(spread > 0, spread, 1)
    return scores


def _candidates(
    samples: Samples, actions: int, factors: Floats, straight: int, left: Floats, terms: list[Term]
) -> list[Term]:
    """New terms that pass what chance would give, best first."""
    scores = _scores(samples, actions, factors[:, : 1 + straight], factors, left)
    # Of the two orders of a product, only one counts.
    scores = np.triu(scores)
    passing = np.argwhere(scores > chdtri(actions, 1 / scores.size))
    ranked = passing[np.argsort(-scores[tuple(passing.T)], kind="stable")]
    found = (tuple(at - 1 for at in pair if at) for pair in ranked.tolist())
    return [term for term in found if term not in terms]


def _evidence(samples: Samples, actions: int, basis: Basis, target: Floats) -> Floats:
    """MacKay's updates, with one prior for all actions of a term. A useless term gets infinity."""
    features = basis(samples.state)
    equations = NormalEquations.of(features, target, samples.weight, samples.action, actions)
    own = np.einsum("aii->i", equations.grams) + DAMPING
    bounds = DAMPING + 1e-9 * own, 2 * USELESS * own
    damping = equations.evidence_penalties(lambda each: each.sum(axis=0), *bounds, steps=25)
    damping[0] = DAMPING
    return np.where(damping < USELESS * own, damping, np.inf)


def _label_damping(pairs: Indices, left: Floats, weight: Floats) -> float:
    """The variance within labels over that between them, or infinity if chance explains that."""
    totals, sums = np.bincount(pairs, weight), np.bincount(pairs, weight * left)
    seen = totals > 0
    count, between = int(seen.sum()), np.sum(sums[seen] ** 2 / totals[seen])
    noise = max(float(weight @ left**2 - between), 0) / max(len(pairs) - count, 1)
    if count == len(pairs) or between <= noise * chdtri(count, 0.01):
        return np.inf
    return float(max(noise * totals.sum() / (between - count * noise), DAMPING))
