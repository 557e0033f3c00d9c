"""First prices, from constrained policy iteration in the linear model."""

from dataclasses import dataclass, replace

import numpy as np

from nextbest.arrays import Floats
from nextbest.errors import InputError
from nextbest.limited.accounts import Accounts
from nextbest.limited.flow import Flow, Forecast
from nextbest.policies.market import Market, refusal
from nextbest.policies.samplers import ActionValues, Sampler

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
