"""First prices, from constrained policy iteration in a linear model of the log.

The model is LSTDQ (Lagoudakis and Parr, 2003) for the reward and each limit's use at once, so any
policy's totals take one small solve. It is quick and rough: it says which way prices should move,
and the audit's doubly robust estimate says where they are.
"""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from nextbest.arrays import Flags, Floats, Matrix
from nextbest.data.layout import REWARD
from nextbest.errors import InputError
from nextbest.learners.limited.accounts import Accounts
from nextbest.learners.limited.basis import Rate, Ridge, fit_hinges
from nextbest.models.decisions import Decisions
from nextbest.models.returns import returns_to_go
from nextbest.policy.features.encoder import Encoder
from nextbest.policy.market import Market, refusal
from nextbest.policy.samplers import ActionValues, Sampler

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
        inputs, self.rates = self._inputs(taken), dict[int, Rate]()
        self.smoothed_off = np.zeros((len(rows), len(accounts.limits)))
        for place, limit in enumerate(accounts.limits):
            counts = accounts.amount(limit, None) if limit.actions else pl.lit(1.0)
            per = accounts.below(limit) if limit.per else counts
            outcome, exposure = rows.select(of=accounts.above(limit), per=per).to_numpy().T
            if limit.of in limit.columns and Rate.suits(outcome, exposure):
                rate = Rate.fit(inputs, outcome, exposure, self.weight, prior, group)
                self.rates[place] = rate
                self.smoothed_off[:, place] = limit.sign * (outcome - rate.fitted)
        now = now - np.pad(self.smoothed_off, ((0, 0), (1, 0)))
        self.ridge = Ridge(inputs, now, self.weight, prior, group)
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


ROUNDS = 8  # each goes half of the way
SAMPLE_CELLS = 30_000  # of rows and actions, for each round's prices
SMOOTH = 0.05  # of the usual gap between scores: ties this wide keep the rounds from swinging
DEAREST = 10  # times what the scores span; a dearer price would drown the reward for the learner
NEARLY = 0.02  # of a limit: the linear model's word is not enough to refuse it for less


def _linearised(
    flow: Flow,
    forecast: Forecast,
    policy: Floats,
    scores: ActionValues,
    uses: Floats,
    rooms: Floats,
) -> Market:
    """The choice of a policy near this one, whose episodes must keep within `rooms`.

    A change of action moves an episode's total by its effect on the total from there on, in
    proportion to how often the state is met (Kakade and Langford, 2002).
    """
    market = Market(scores, flow.available, uses, rooms, forecast.visits)
    slack = rooms - forecast.totals[flow.uses]
    return replace(market, rooms=market.used(policy) + flow.episodes * slack)


def _dearest(market: Market) -> Floats:
    return np.asarray(DEAREST * (np.ptp(market.scores, axis=1).mean() or 1) / market.units)


@dataclass(frozen=True)
class Plan:
    accounts: Accounts
    flow: Flow
    sampler: Sampler
    market: Market  # the last round's
    found: Floats  # its prices
    forecast: Forecast  # of the policy at those

    @classmethod
    def of(cls, accounts: Accounts, flow: Flow, sampler: Sampler | None) -> "Plan":
        sampler = Sampler(name="epsilon", epsilon=sampler.random_share if sampler else 0)
        policy, prices = flow.available / flow.available.sum(axis=1, keepdims=True), None
        for _ in range(ROUNDS if flow.longest > 1 else 1):
            values = (forecast := flow.forecast(policy)).values(flow.hinges)
            rooms = accounts.ledger.rooms
            market = _linearised(flow, forecast, policy, values[:, 0], values[:, flow.uses], rooms)
            tie = max(SMOOTH * market.gap, market.tie)
            prices = market.sample(SAMPLE_CELLS).solve(sampler, tie, prices)
            prices = np.where(accounts.ledger.ruled_out, _dearest(market), prices)
            policy = (policy + (last := market.probabilities(prices, sampler, tie))) / 2
        assert prices is not None
        return cls(accounts, flow, sampler, market, prices, flow.forecast(last))

    @property
    def prices(self) -> Floats:
        """For the learner."""
        return np.minimum(self.found, self.dearest)

    @property
    def dearest(self) -> Floats:
        return _dearest(self.market)

    def check(self) -> None:
        """Refuse limits that are clearly out of reach."""
        accounts, flow, market = self.accounts, self.flow, self.market.sample(SAMPLE_CELLS)
        doubt = np.where(
            list(map(accounts.is_certain, accounts.limits)), 0, NEARLY * accounts.sizes + flow.noise
        )
        if replace(market, rooms=market.rooms + flow.episodes * doubt).holds(self.sampler):
            return

        def nearest(place: int, probabilities: Floats) -> str:
            limit, totals = accounts.limits[place], flow.forecast(probabilities).totals
            excess = totals[flow.uses][place] - accounts.ledger.rooms[place]
            below = totals[flow.uses.stop + place] if limit.per else 1
            return limit.worded(accounts.ledger.bounds[place] + limit.sign * excess / below)

        raise InputError(refusal(self.market, accounts.ledger.worded, nearest, self.sampler))
