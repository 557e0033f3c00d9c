"""Small trees: against exhaustive search on the same scores, and where the truth is one.

python -m benchmarks.rules search | truth | speed
"""

import sys
import time

import numpy as np
import polars as pl

from nextbest.models.policy_tree import TreeSearch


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


def noisy_scores(rows, columns, seed, noise=1.0):
    """Three actions, whose gains are steps, slopes and products of the first columns."""
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, columns))
    terms = np.column_stack([x[:, :3], x[:, :3] > random.normal(0, 0.5, 3), x[:, 0] * x[:, 1]])
    return x, terms @ random.normal(0, 0.5, (7, 3)) + random.normal(0, noise, (rows, 3))


def search(first=100):
    print("rows noise: share of the exhaustive gain over the best single action, mean and least")
    for rows, noise in ((500, 1), (500, 3), (2000, 1), (2000, 3)):
        shares = []
        for seed in range(first, first + 5):
            x, gains = noisy_scores(rows, 4, seed, noise)
            found, single = TreeSearch(pl.DataFrame(x), gains, {}), gains.sum(axis=0).max()
            shares.append((found.value(found.tree(2)) - single) / (exhaustive(x, gains) - single))
        print(f"{rows} {noise}: {np.mean(shares):.4f} {min(shares):.4f}", flush=True)


def speed():
    x, gains = noisy_scores(100_000, 30, 0)
    for depth in (2, 3):
        start = time.process_time()
        TreeSearch(pl.DataFrame(x), gains, {}, 500).tree(depth, 2)
        print(f"depth {depth}: {time.process_time() - start:.1f} s of CPU")


if __name__ == "__main__":
    globals()[sys.argv[1]](*map(int, sys.argv[2:]))
