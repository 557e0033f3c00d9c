"""A linear model of a log, in which any policy's totals take one small solve.

It is LSTDQ (Lagoudakis and Parr, 2003) for the reward and each limit's use at once. It is quick
and rough: it says which way prices should move, and the doubly robust estimate says where they are.
"""

from dataclasses import dataclass

import numpy as np
import polars as pl

from nextbest.arrays import Flags, Floats, Matrix
from nextbest.features.encoder import Encoder
from nextbest.limited.accounts import Accounts
from nextbest.limited.basis import Ridge, fit_hinges
from nextbest.models.decisions import Decisions
from nextbest.models.returns import returns_to_go
from nextbest.tables.layout import REWARD

SHARED_PRIOR, OWN_PRIOR = 1.0, 10.0  # rows that a slope of 0 is worth


@dataclass(frozen=True)
class Forecast:
    """Of one policy. Outcomes are the reward, each limit's use, and each limit's denominator."""

    weights: Floats  # [hinge, outcome, action]: of an episode's total from a decision on
    totals: Floats  # [outcome], of a whole episode
    visits: Floats  # [row]: how many of the policy's decisions each logged one stands for
    start: Floats  # the mean inputs of an episode's first decision
    carried: Floats  # turns the coefficients of one decision into those of all that follow too

    def values(self, hinges: Floats) -> Floats:
        """[row, outcome, action]."""
        return np.tensordot(hinges, self.weights, 1)


class Flow:
    """`taken` is [row, action], and for amounts it shares each row among the nearest knots."""

    def __init__(
        self,
        accounts: Accounts,
        rows: pl.DataFrame,
        encoder: Encoder,
        gamma: float,
        taken: Floats,
        available: Flags,
    ) -> None:
        self.encoder = encoder
        seen = Decisions(rows, self._state(rows))
        self.rows, self.gamma, self.taken, self.available = rows, gamma, taken, available
        self.first, self.weight = seen.first, seen.weight / seen.weight.mean()
        self.episodes, self.longest = self.weight[self.first].sum(), seen.step.max() + 1
        self.uses = slice(1, 1 + len(accounts.limits))
        named = [pl.col(REWARD), *accounts.uses, *map(accounts.below, accounts.limits)]
        outcomes = rows.select(each.alias(str(n)) for n, each in enumerate(named)).to_numpy()
        now = outcomes[:, : self.uses.stop]
        whole = np.column_stack(
            [returns_to_go(each, np.where(seen.last, 0.0, 1.0)) for each in now.T]
        )
        # The standard error of each use, had the policy been the old rule.
        self.noise = whole[self.first, 1:].std(axis=0) / np.sqrt(self.first.sum())
        self.basis = fit_hinges(seen.state, np.column_stack([now, whole, seen.last]), taken)
        self.hinges = self.basis(seen.state).astype(float)
        self._centre = np.append(0, self.hinges[:, 1:].mean(axis=0))
        actions, own, shared = taken.shape[1], self.basis.own, len(self._centre) - 1
        prior = np.repeat([1e-6, OWN_PRIOR, SHARED_PRIOR], [actions, (own - 1) * actions, shared])
        # The actions' own slopes on one hinge are shrunk together.
        group = np.append(np.repeat(np.arange(own), actions), own + np.arange(shared))
        self.ridge = Ridge(self._inputs(taken), now, self.weight, prior, group)
        below = self.ridge.solver @ outcomes[:, self.uses.stop :]
        self._now = np.hstack([self.ridge.coefficients, below])
        self._onward = np.ascontiguousarray(self.ridge.solver[:, ~seen.last])

    def forecast(self, probabilities: Floats) -> Forecast:
        inputs = self._inputs(probabilities)
        start = self.weight[self.first] @ inputs[self.first] / self.episodes
        weights, visits = self._now, self.weight.copy()
        carried: Floats = np.eye(len(start))
        if self.longest > 1:
            moves = self._onward @ inputs[~self.first]
            # Off the log, a linear model may take episodes to go on for ever.
            moves /= max(1, np.abs(np.linalg.eigvals(moves)).max() / (1 - 0.5 / self.longest))
            same = np.eye(len(moves))
            carried = np.asarray(np.linalg.inv(same - moves), float)
            weights = carried @ self._now
            weights[:, 0] = np.linalg.solve(same - self.gamma * moves, self._now[:, 0])
            visits[~self.first] = np.maximum(self.episodes * start @ carried @ self._onward, 1e-3)
        return Forecast(self.by_action(weights), start @ weights, visits, start, carried)

    def influence(self, forecast: Forecast) -> Floats:
        """How far a unit of outcome in each row moves the policy's total, by the plain fit."""
        return np.asarray(forecast.start @ forecast.carried @ self.ridge.solver)

    def hinges_of(self, rows: pl.DataFrame) -> Floats:
        return self.basis(self._state(rows)).astype(float)

    def _state(self, rows: pl.DataFrame) -> Matrix:
        return self.encoder.encode(rows)[:, : self.encoder.dense]

    def _inputs(self, probabilities: Floats) -> Floats:
        """Each action's own slopes, times its probability, and then those that all share."""
        centred = self.hinges - self._centre
        own = centred[:, : self.basis.own, None] * probabilities[:, None]
        return np.hstack([own.reshape(len(own), -1), centred[:, 1:]])

    def by_action(self, weights: Floats) -> Floats:
        """From [coefficient, outcome] to [hinge, outcome, action]."""
        actions, own = self.taken.shape[1], self.basis.own
        found = np.zeros((len(self._centre), weights.shape[1], actions))
        found[:own] = weights[: own * actions].reshape(own, actions, -1).swapaxes(1, 2)
        found[1:] += weights[own * actions :, :, None]
        found[0] -= np.tensordot(self._centre, found, 1)
        return found
