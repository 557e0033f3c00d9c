"""Cross-fitted trees over a state and an item, and with them mu(a | s) for items and slates."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

from nextbest import memory
from nextbest.arrays import Floats, Indices, Matrix
from nextbest.data.actions.catalogue import Listed, Places, taken_first
from nextbest.data.layout import ACTION, AVAILABLE
from nextbest.models.boosting import BoostedTrees
from nextbest.models.crossfit import CrossFit, cross_fit
from nextbest.models.decisions import Decisions

# From some rows and the trees' scores in them, to the loss's gradient and curvature there.
Slopes = Callable[[Indices, Floats], tuple[Floats, Floats]]


class Descriptions(NamedTuple):
    matrix: Matrix  # a row for each item
    categorical: tuple[int, ...]


@dataclass(frozen=True)
class PairTrees:
    items: Descriptions
    folds: CrossFit[BoostedTrees]

    def __call__(self, seen: Decisions, places: Places) -> Floats:
        """A score for each place, from the trees that did not see its episode."""
        scores = np.zeros(places.shape)
        size = memory.BATCH // (self.items.matrix.shape[1] + seen.state.shape[1])
        for trees, own in self.folds.out_of_fold(seen.fold):
            rows, spots = np.nonzero((places >= 0) & own[:, None])
            for at in range(0, len(rows) if trees.rounds else 0, size):
                row, spot = rows[at : at + size], spots[at : at + size]
                pairs = np.hstack([self.items.matrix[places[row, spot]], seen.state[row]])
                scores[row, spot] = trees(pairs)
        return scores


def fit_pair_trees(
    seen: Decisions, items: Descriptions, places: Places, slopes: Slopes, rounds: int
) -> PairTrees:
    width = items.matrix.shape[1]
    codes = [*items.categorical, *(width + column for column in seen.categorical)]
    most = memory.SAMPLE * 2 // (places.shape[1] * (width + seen.state.shape[1]))

    def fit(rows: Indices) -> BoostedTrees:
        rows = rows[np.argsort(seen.uniforms[rows])[:most]]
        filled, scores = places[rows] >= 0, np.zeros(places[rows].shape)
        pairs = np.hstack(
            [items.matrix[places[rows][filled]], seen.state[rows[filled.nonzero()[0]]]]
        )
        trees = BoostedTrees.start(
            pairs, codes, learning_rate=0.3, max_delta_step=2.0, lambda_l2=1.0
        )
        for _ in range(rounds):
            scores[filled] = trees.fitted
            gradient, curvature = slopes(rows, scores)
            if not trees.grow(gradient[filled], curvature[filled] + 1e-9):
                break
        return trees.finish()

    return PairTrees(items, cross_fit(fit, np.flatnonzero, seen.fold))


RIVALS = 24  # of a row with more candidates, a sample stands for the rest


class Offers:
    """Each row's logged items, and then its other candidates or a weighted sample of them."""

    def __init__(self, seen: Decisions, count: int) -> None:
        taken, listed = Listed.taken(seen.rows[ACTION]), Listed(seen.rows[AVAILABLE], count)
        self.shown = taken.first(taken.lengths.max(initial=1))
        self.sizes, self.choices = taken.lengths, listed.lengths
        self.even = self.sizes / self.choices  # an item's chance of being shown, if all are alike
        width = min(self.choices.max(initial=1), self.shown.shape[1] + RIVALS)
        self.places = taken_first(
            self.shown, listed.sample(width, np.random.default_rng(seen.seed))
        )
        self.logged = np.arange(width) < self.sizes[:, None]
        rest = (self.places >= 0) & ~self.logged
        stands_for = (self.choices - self.sizes) / np.maximum(rest.sum(axis=1), 1)
        self.weights = self.logged + rest * stands_for[:, None]

    def shifts(self, tilts: Floats, rows: Indices | slice = slice(None)) -> Floats:
        """What to add to a row's log-odds, so that its chances add up to the number shown."""
        weights, shift = self.weights[rows], logit(self.even[rows].clip(max=1 - 1e-9))
        shift -= (weights * tilts).sum(axis=1) / weights.sum(axis=1)
        for _ in range(6):  # Newton's method
            probabilities = expit(tilts + shift[:, None])
            slope = (weights * probabilities * (1 - probabilities)).sum(axis=1) + 1e-9
            shift += ((self.sizes[rows] - (weights * probabilities).sum(axis=1)) / slope).clip(
                -2, 2
            )
        return np.asarray(shift[:, None])


def fit_item_behaviour(seen: Decisions, items: Descriptions, rounds: int) -> PairTrees:
    """The behaviour policy, item by item: the log-odds of being shown, up to `Offers.shifts`."""
    offers = Offers(seen, len(items.matrix))

    def slopes(rows: Indices, tilts: Floats) -> tuple[Floats, Floats]:
        probabilities, weights = (
            expit(tilts + offers.shifts(tilts, rows)),
            offers.weights[rows],
        )
        return weights * (probabilities - offers.logged[rows]), weights * probabilities * (
            1 - probabilities
        )

    return fit_pair_trees(seen, items, offers.places, slopes, rounds)
