"""Cross-fitted trees over a state and an item."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nextbest import memory
from nextbest.actions.catalogue import Places
from nextbest.arrays import Floats, Indices, Matrix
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
