"""Doubly robust scores of one-step decisions (Athey and Wager, 2021).

An action's score is Q(s, a), plus (r - Q(s, a)) / mu(a | s) if it was the one taken. The mean score
of any policy's actions is unbiased for its value, if either Q or mu is right.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from nextbest.actions.choices import availability
from nextbest.arrays import Floats, Indices, Matrix
from nextbest.logs.log import Log
from nextbest.models.behaviour.choices import fit_choice_behaviour
from nextbest.models.boosting import FEWEST_IN_LEAF, BoostedTrees
from nextbest.models.crossfit import cross_fit
from nextbest.models.decisions import Decisions, Describer
from nextbest.models.linear import sparse_ridge, telling_columns
from nextbest.tables.layout import ACTION, AVAILABLE, PROPENSITY, TIME

MOST_ROUNDS, MOST_SLOPES = 100, 40  # Q only takes noise off the scores, so it may be rough
FARTHEST = 4.0  # deviations, beyond which a slope levels off
# Nothing is known of an action that was this much rarer than its fair share in such states, and no
# row counts for more than it would there.
RARE = 0.02
FEWEST_TAKEN = 5  # nor of one that the whole log took less often


def doubly_robust_scores(log: Log, rows: pl.DataFrame, seed: int) -> Floats:
    """[row, action]. The models also see the confounders, and when a row was logged."""
    clock = rows.select(pl.col(TIME).rank() / pl.len()).to_numpy()[:, : bool(log.columns.time)]
    describer = Describer(rows, log.features | log.confounders, sequential=False)
    seen = describer(rows, clock, np.empty(0, np.float32), seed)
    count, action = log.actions.count, rows[ACTION].to_numpy()
    available, taken = availability(rows[AVAILABLE], count), (np.arange(len(rows)), action)

    level, values = seen.reward.mean(), np.empty(available.shape)
    models = cross_fit(lambda own: RewardModel.fit(own, level, count), seen.where, seen.fold)
    for model, own in models.out_of_fold(seen.fold):
        values[own] = model(seen.state[own])
    errors = seen.reward - values[taken]

    usual = fit_choice_behaviour(seen, count, rough=True).probabilities(seen, available)
    rare = RARE / available.sum(axis=1)
    propensity = usual[taken] if log.columns.propensity is None else rows[PROPENSITY].to_numpy()
    unknown = (usual < rare[:, None]) | (np.bincount(action, minlength=count) < FEWEST_TAKEN)
    logged = (usual * values).sum(axis=1, keepdims=True)
    values[taken] += errors / np.maximum(propensity, rare)
    return np.where(unknown, logged - errors.std(), values)


@dataclass(frozen=True)
class RewardModel:
    """Q: a line for all actions, one for each, and trees for what those leave."""

    columns: Indices
    slopes: Floats  # [action, input]
    trees: BoostedTrees

    @classmethod
    def fit(cls, seen: Decisions, level: float, count: int) -> Self:
        action, weight = seen.rows[ACTION].to_numpy(), seen.weight / (seen.weight.mean() or 1)
        left, numbers = (
            seen.reward - level,
            np.setdiff1d(range(seen.state.shape[1]), seen.categorical),
        )
        columns = numbers[telling_columns(seen.state[:, numbers], left, action, MOST_SLOPES)]
        inputs = _inputs(seen.state, columns)
        shared = sparse_ridge(inputs, left, weight, np.zeros_like(action), 1)
        slopes = shared + sparse_ridge(inputs, left - inputs @ shared[0], weight, action, count)
        left, trees = left - (inputs * slopes[action]).sum(axis=1), BoostedTrees(None)
        if (held := seen.groups(5) == 0).sum() > 2 * FEWEST_IN_LEAF and not held.all():
            pairs = np.column_stack([seen.state, action]).astype(np.float32)
            coded = (*seen.categorical, seen.state.shape[1])
            settings = {"num_leaves": 12, "learning_rate": 0.2, "max_bin": 63}
            trees = BoostedTrees.fit(pairs, left, MOST_ROUNDS, held, coded, weight, **settings)
        slopes[:, 0] += level
        return cls(columns, slopes, trees)

    def __call__(self, state: Matrix) -> Floats:
        pairs = np.pad(state, ((0, 0), (0, 1)))
        values = _inputs(state, self.columns) @ self.slopes.T
        for action in range(len(self.slopes)):
            pairs[:, -1] = action
            values[:, action] += self.trees(pairs)
        return np.asarray(values)


def _inputs(state: Matrix, columns: Indices) -> Floats:
    return np.column_stack([np.ones(len(state)), state[:, columns].clip(-FARTHEST, FARTHEST)])
