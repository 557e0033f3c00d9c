"""mu(a | s) for items and slates: the probability that each candidate was shown."""

import numpy as np
from scipy.special import expit, logit

from nextbest.actions.catalogue import Listed, taken_first
from nextbest.arrays import Floats, Indices
from nextbest.models.decisions import Decisions
from nextbest.models.pairs import Descriptions, PairTrees, fit_pair_trees
from nextbest.tables.layout import ACTION, AVAILABLE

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
