"""Small trees: against exhaustive search on the same scores, and where the truth is one.

python -m benchmarks.rules search | truth | speed
"""

import sys
import tempfile
import time
from itertools import product

import numpy as np
import polars as pl

import nextbest
from nextbest.models.policy_tree import TreeSearch
from nextbest.models.splits import RawColumn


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


def search(first=100):
    print("rows, noise: share of the exhaustive gain over the best single action, mean and least")
    for rows, noise in product((300, 1000), (1, 3)):
        shares = []
        for seed in range(first, first + 5):
            x, gains = noisy_scores(rows, 3, seed, noise)
            found, single = searching(x, gains), gains.sum(axis=0).max()
            shares.append((found.value(found.tree(2)) - single) / (exhaustive(x, gains) - single))
        print(f"{rows}, {noise}: {np.mean(shares):.4f} {min(shares):.4f}", flush=True)


def world(seed, depth, rows, columns=10):
    """The best of three actions follows a random tree. It gains 1, beside noise of 2."""
    random = np.random.default_rng(seed)
    asked, cuts = random.choice(columns, 2**depth, replace=False), random.normal(0, 0.4, 2**depth)
    best = np.concatenate([random.permutation(3)[:2] for _ in range(2 ** (depth - 1))])
    x, node = random.normal(size=(rows, columns)), np.ones(rows, int)
    for _ in range(depth):
        node = 2 * node + (x[np.arange(rows), asked[node]] > cuts[node])
    best, action = best[node - 2**depth], random.integers(3, size=rows)
    reward = (action == best) + 2 * np.sin(x[:, 0]) + x[:, 1] + random.normal(0, 2, rows)
    return pl.DataFrame(x).with_columns(a=action, r=reward), best


def trained(table, **settings):
    with tempfile.TemporaryDirectory() as folder:
        roles = {"action": "a", "reward": "r", "propensity": 1 / 3, "holdout": 0}
        return nextbest.train(table, folder, learner={"name": "rules", **settings}, **roles).policy


def truth(first=100):
    print("true depth, rows: share of the gain over the best single action in each world; leaves")
    for depth, rows in ((1, 5000), (2, 5000), (2, 20_000), (3, 20_000)):
        shares, leaves = [], []
        for seed in range(first, first + 4):
            table, best = world(seed, depth, rows + 20_000)
            policy, best = trained(table[:rows]), best[rows:]
            right = (policy.predict(table[rows:])["action"].to_numpy() == best).mean()
            single = np.bincount(best).max() / len(best)
            shares.append(round(float((right - single) / (1 - single)), 2))
            leaves.append(len(list(policy.manifest.rules.leaves())))
        print(f"{depth}, {rows}: {shares}; {leaves}", flush=True)


def speed():
    table, _ = world(0, 2, 100_000, 30)
    for depth in (2, 3):
        start, clock = time.process_time(), time.time()
        trained(table, depth=depth)
        took = f"{time.time() - clock:.1f} s, {time.process_time() - start:.1f} s of CPU"
        print(f"train --holdout 0 at depth {depth}: {took}", flush=True)


if __name__ == "__main__":
    globals()[sys.argv[1]](*map(int, sys.argv[2:]))
