"""The verdict's own model of which item of a slate a user takes: a conditional logit."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import softmax

from nextbest.actions.catalogue import Places
from nextbest.arrays import Flags, Floats, Indices
from nextbest.models.decisions import Decisions
from nextbest.models.pairs import Descriptions, PairTrees, fit_pair_trees

ROUNDS = 40


@dataclass(frozen=True)
class ClickModel:
    """A logit is the sum of its place's, a multiple of the policy's own guess, and trees."""

    places: Floats
    trust: float
    trees: PairTrees

    def probabilities(self, seen: Decisions, slates: Places, own_logits: Floats) -> Floats:
        """For each place of a slate, and then for taking nothing."""
        places = self.places.take(np.arange(slates.shape[1]), mode="clip")
        return outcomes(places + self.trust * own_logits + self.trees(seen, slates), slates >= 0)


def outcomes(logits: Floats, shown: Flags) -> Floats:
    options = np.column_stack([np.where(shown, logits, -np.inf), np.zeros(len(logits))])
    return np.asarray(softmax(options, axis=1))


def fit_clicks(
    seen: Decisions, items: Descriptions, slates: Places, own_logits: Floats, clicked: Flags
) -> ClickModel:
    shown, size = slates >= 0, slates.shape[1]
    happened = np.column_stack([clicked, ~clicked.any(axis=1)])

    def loss(weights: Floats) -> tuple[float, Floats]:
        probabilities = outcomes(weights[:size] + weights[size] * own_logits, shown)
        errors = probabilities[:, :size] - clicked
        gradient = np.append(errors.sum(axis=0), (errors * own_logits).sum())
        # A weak prior keeps the weights finite where everyone clicks, or nobody.
        value = -np.log(probabilities[happened] + 1e-300).sum() + 0.05 * weights @ weights
        return value / len(seen), (gradient + 0.1 * weights) / len(seen)

    weights = minimize(loss, np.zeros(size + 1), jac=True, method="L-BFGS-B").x
    linear = weights[:size] + weights[size] * own_logits

    def slopes(rows: Indices, scores: Floats) -> tuple[Floats, Floats]:
        probabilities = outcomes(linear[rows] + scores, shown[rows])[:, :size]
        return probabilities - clicked[rows], probabilities * (1 - probabilities)

    trees = fit_pair_trees(seen, items, slates, slopes, ROUNDS)
    return ClickModel(weights[:size], float(weights[size]), trees)
