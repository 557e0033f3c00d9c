"""Reasons: against exact Shapley values over the training rows, and how long they take.

python -m benchmarks.reasons accuracy | speed
"""

import sys
import tempfile
import time
from itertools import product
from math import comb

import numpy as np
import polars as pl

import nextbest


def trained(learner, rows, columns, seed):
    """Three actions, whose rewards hold slopes, steps and a product of the first columns."""
    random = np.random.default_rng(seed)
    x, action = random.normal(size=(rows, columns)), random.integers(3, size=rows)
    terms = np.column_stack([x[:, :3], x[:, :3] > random.normal(0, 0.5, 3), x[:, 0] * x[:, 1]])
    reward = (terms @ random.normal(0, 0.7, (7, 3)))[np.arange(rows), action]
    table = pl.DataFrame(x).with_columns(a=action, r=reward + random.normal(size=rows))
    with tempfile.TemporaryDirectory() as folder:
        roles = {"action": "a", "reward": "r", "propensity": 1 / 3}
        return nextbest.train(table, folder, learner=learner, holdout=0, **roles).policy, x


def exact(policy, row, behind, sides):
    """By the definition, over every set of columns."""
    width = len(row)
    sets = np.array(list(product([False, True], repeat=width)))
    mixed = np.where(sets[:, None], row, behind).reshape(-1, width)
    worth = (policy.scores(pl.DataFrame(mixed)) @ sides).reshape(len(sets), -1).mean(axis=1)
    weights = np.array([1 / (width * comb(width - 1, size)) for size in range(width)])
    return [weights[sets[~own].sum(axis=1)] @ (worth[own] - worth[~own]) for own in sets.T]


def accuracy(seed=200):
    print("learner, columns: rows with the same leading reason, of 60")
    for learner, columns in product(("auto", "trees", "rules"), (5, 3)):
        (policy, x), same = trained(learner, 3000, columns, seed + columns), 0
        for row in x[:60]:
            decision = policy.decide(pl.DataFrame(row[None]).row(0, named=True), explain=True)
            found = decision.explanation
            sides = np.array([(a == decision.action) - (a == found["over"]) for a in range(3)])
            leading = np.abs(exact(policy, row, x[-1500:], sides)).argmax()
            same += found["reasons"][0]["feature"] == f"column_{leading}"
        print(f"{learner}, {columns}: {same}", flush=True)


def speed(rows=100_000):
    for learner in ("auto", "rules"):
        policy, x = trained(learner, 5000, 30, 0)
        table = pl.DataFrame(np.random.default_rng(1).normal(size=(rows, x.shape[1])))
        some = table.head(100).to_dicts()
        policy.decide(some[0], explain=True)
        start = time.process_time()
        for row in some:
            policy.decide(row, explain=True)
        each, start, clock = (time.process_time() - start) * 10, time.process_time(), time.time()
        policy.predict(table, explain=True)
        took = f"{time.time() - clock:.1f} s, {time.process_time() - start:.1f} s of CPU"
        print(f"{learner}: {each:.1f} ms of CPU a decision; {rows:,} rows in {took}", flush=True)


if __name__ == "__main__":
    globals()[sys.argv[1]](*map(int, sys.argv[2:]))
