"""How far estimated effects are from the true ones, which no row shows.

The error has two parts. The fit's own noise shows in how it moves when a fold is left out. What it
misses is shared by like rows, whose noise is not. So the products of their residuals estimate that,
and an upper bound on it gives honest intervals (Li, 1989; Robins and van der Vaart, 2006).
"""

import numpy as np
from scipy.spatial import KDTree

from nextbest.arrays import Floats
from nextbest.models.effects import FOLDS, RLoss
from nextbest.models.linear import CLIP, LinearTerms

LIKE_ROWS, MOST_COLUMNS = 100, 6  # in a group; that rows are grouped by
UPPER = 1.64  # standard errors, for a bound that holds 19 times in 20


def squared_error(loss: RLoss, residual: Floats, effects: Floats, moved: float) -> float:
    """A bound on the mean squared error of each output of `effects`, which are out of fold.

    `moved` is their mean squared difference from those of the fit on all rows.
    """
    sample, centred = loss.sample, effects - effects.mean(axis=0)
    scores = loss.scores(residual + loss.predicted(centred))
    columns = LinearTerms.screened(sample.state, sample.numeric, scores, MOST_COLUMNS).columns
    leading = centred[:, np.argsort(-centred.std(axis=0))[:2]]
    places = np.column_stack([sample.state[:, columns].clip(-CLIP, CLIP), leading])
    places = places / np.maximum(places.std(axis=0), 1e-6)
    design, signed = loss.design * np.sqrt(sample.weight)[:, None], loss.scores(residual)
    total = size = variance = 0.0
    for fold in np.unique(sample.fold):
        rows = np.flatnonzero(sample.fold == fold)
        rows = rows[KDTree(places[rows], leafsize=LIKE_ROWS // 2).indices]
        for like in np.array_split(rows, len(rows) // LIKE_ROWS + 1):
            products, alike = (np.triu(x[like] @ x[like].T, 1) for x in (signed, design))
            total, variance = total + products.sum(), variance + (products**2).sum()
            size += (alike**2).sum()
    return FOLDS * moved + float(max(total, 0) + UPPER * np.sqrt(variance)) / (size or 1)
