"""The search for a small tree of rules, beside one that tries every pair of thresholds."""

import numpy as np
import polars as pl

from nextbest.models.policy_tree import RawColumn, TreeSearch


def exhaustive(x, gains):
    """The most that any tree of two levels earns, by trying every pair of thresholds."""

    def stump(own):
        best = gains[own].sum(axis=0).max()
        for column, order in zip(x.T, orders, strict=True):
            order = order[own[order]]
            below = gains[order].cumsum(axis=0)
            earned = below.max(axis=1) + (below[-1] - below).max(axis=1)
            best = max(best, earned[:-1][np.diff(column[order]) > 0].max(initial=-np.inf))
        return best

    orders = x.argsort(axis=0).T
    return max(stump(c < t) + stump(c >= t) for c in x.T for t in np.unique(c)[1:])


def searching(x, gains, fewest=1):
    return TreeSearch({cells.name: RawColumn.of(cells) for cells in pl.DataFrame(x)}, gains, fewest)


def noisy_scores(rows, columns, seed, noise=1.0):
    """Three actions, whose gains are steps, slopes and products of the first columns."""
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, columns))
    terms = np.column_stack([x[:, :3], x[:, :3] > random.normal(0, 0.5, 3), x[:, 0] * x[:, 1]])
    return x, terms @ random.normal(0, 0.5, (7, 3)) + random.normal(0, noise, (rows, 3))
