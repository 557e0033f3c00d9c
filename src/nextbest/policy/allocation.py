"""Limits over the rows of one table, each of which is an episode: on average, or exactly.

To hold exactly, each row gets one action, which is a multiple-choice knapsack problem. Prices
settle most rows. Those nearest to changing their action form a smaller problem of the same kind,
until it is small enough for dynamic programming: the core method of knapsack solvers.

SciPy's integer solver would do for that last step, but it takes seconds, lets a limit be passed by
its tolerance, and writes to standard output, where the table goes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
from numpy.random import Generator

from nextbest.arrays import Flags, Floats, Indices
from nextbest.errors import InputError, counted
from nextbest.policy.balanced import ROUNDING, balanced_draw, safe_rooms, stated_probabilities
from nextbest.policy.features.graph import Feed
from nextbest.policy.limits import USES, Ledger, Prices
from nextbest.policy.market import Market, refusal
from nextbest.policy.samplers import Sampler

Picks = tuple[Indices, Floats]  # each row's action, and the probability that it was picked

CORE_CELLS = 2000  # of rows and actions; searching them takes about a second
SHRINKS = (8, 2)  # how much smaller each core is; the second is tried if the first finds nothing
BEAM = 1000  # totals that the search keeps, twice over; it is exact while there are no more


@dataclass(frozen=True)
class ScoredTable:
    """A model's outputs for every row of a table, with the actions that were available."""

    outputs: Feed
    available: Flags
    weights: Floats | None = None

    @property
    def weight(self) -> Floats:
        return np.ones(len(self.available)) if self.weights is None else self.weights

    def market(self, ledger: Ledger, missed: Sequence[float] = ()) -> Market:
        """Return the programme over the rows with a choice. The others count as episodes."""
        rooms = ledger.rooms - np.pad(missed, (0, len(ledger.limits) - len(missed)))
        rooms, uses = self.weight.sum() * rooms, ledger.uses(self.outputs)
        market = Market(self.outputs["scores"], self.available, uses, rooms, self.weight)
        return market if self.choosing.all() else market.where(self.choosing)

    @property
    def choosing(self) -> Flags:
        return np.asarray(self.available.any(axis=1))

    def check(self, ledger: Ledger, sampler: Sampler) -> None:
        if not (market := self.market(ledger).sample()).holds(sampler):
            raise InputError(self._refusal(market, ledger, sampler))

    def prices(self, ledger: Ledger, sampler: Sampler, old: Prices | None = None) -> Prices:
        """Solve for the prices at which the limits hold on average over rows like these.

        The corrections that the `old` prices carry are kept.
        """
        missed, errors = (old.missed, old.errors) if old else ((), ())
        if not self.choosing.any():
            raise InputError("The table has no row with an action to choose, so it sets no price.")
        market = self.market(ledger, missed).sample()
        if market.broken(each := market.solve(sampler), sampler).any():
            raise InputError(self._refusal(market, ledger, sampler))
        missed = np.pad(missed, (0, len(each) - len(missed))).tolist()
        found = {"each": each.tolist(), "tie": market.tie, "lottery": market.lottery(sampler)}
        return Prices(**found, bounds=ledger.bounds, missed=missed, errors=errors)

    def broken(self, ledger: Ledger, sampler: Sampler, prices: Prices) -> list[str]:
        """The limits, in words, that these prices do not keep on average over the table."""
        if not self.choosing.any():
            return []
        market = self.market(ledger, prices.missed)
        broken = market.broken(np.array(prices.each), sampler, prices.tie)
        return list(compress(ledger.worded, broken))

    def passed(self, ledger: Ledger, possible: Flags) -> list[str]:
        """The limits on counts and costs, in words, that some draw of these actions passes."""
        most = np.where(possible[:, None], ledger.uses(self.outputs), -np.inf).max(axis=2)
        used = most[self.choosing].sum(axis=0)
        rooms = len(possible) * ledger.rooms
        over = used - rooms > ROUNDING * np.maximum(np.abs(rooms), 1)
        return list(compress(ledger.worded, over & [not each.columns for each in ledger.limits]))

    def counted_only(self, ledger: Ledger, prices: Sequence[float]) -> "ScoredTable":
        """For the limits on counts and costs. What cannot be counted is charged its price."""
        outputs = {name: each for name, each in self.outputs.items() if name != USES}
        if (modelled := self.outputs.get(USES)) is not None:
            outputs["scores"] = outputs["scores"] - np.array(prices[: modelled.shape[1]]) @ modelled
        return replace(self, outputs=outputs)

    def allocated(
        self, ledger: Ledger, prices: Sequence[float], sampler: Sampler, random: Generator
    ) -> Picks:
        """An action for each row, which keep the limits on counts and costs exactly."""
        if not (exact := ledger.only(ledger.counted)).limits:
            raise InputError(
                "--allocate needs a limit on a count or on the cost. Add one, such as "
                "--limit email=0.3 or --budget 0.1, here or in train."
            )
        chosen, chance = np.zeros(len(self.available), np.intp), self.choosing.astype(float)
        if not self.choosing.any():
            return chosen, chance
        market = (table := self.counted_only(ledger, prices)).market(exact)
        if sampler.explores or len(market.uses) > 1:
            stated = stated_probabilities(replace(market, rooms=safe_rooms(market)), sampler)
            if (found := balanced_draw(stated, market, random)) is not None:
                chance[self.choosing] = stated[np.arange(len(found)), found]
        else:
            found = allocate(market)
        if found is None:
            table.check(exact, Sampler())
            raise InputError(
                f"No way was found to keep {' and '.join(exact.worded)} exactly over "
                f"{counted(len(chosen), 'row')}. Loosen a limit, or leave out --allocate."
            )
        chosen[self.choosing] = found
        return chosen, chance

    def _refusal(self, market: Market, ledger: Ledger, sampler: Sampler) -> str:
        def nearest(place: int, probabilities: Floats) -> str:
            limit, bound = ledger.limits[place], ledger.bounds[place]
            excess = limit.sign * (market.used(probabilities) - market.rooms)[place]
            if limit.per and limit.columns:
                return f'a looser "{limit.title}"'
            below = None
            if limit.per:
                each = limit.per_action(ledger.actions, ledger.costs, limit.per)
                below = each @ (market.weight @ probabilities)
            return limit.worded(bound + excess / (below or self.weight.sum()))

        return refusal(market, ledger.worded, nearest, sampler)


def allocate(market: Market) -> Indices | None:
    """Return an action for each row that keeps the limits exactly, or None if none was found.

    All rows must have the same uses, and a weight of 1.
    """
    leeway = ROUNDING * np.maximum(np.abs(market.rooms), market.units)
    for shrink in SHRINKS:
        if (chosen := _settle(replace(market, rooms=market.rooms + leeway), shrink)) is not None:
            return chosen
    return None


def _settle(market: Market, shrink: int) -> Indices | None:
    rows, actions = market.scores.shape
    fewest = max(CORE_CELLS // actions, 8 * len(market.rooms))
    sample = market.sample()
    regret = market.priced(prices := sample.solve())
    # The largest of scores plus Gumbel noise is a draw from their softmax, which splits ties.
    random = np.random.default_rng(0)
    for column in regret.T:
        column += sample.tie * random.gumbel(size=rows)
    chosen = regret.argmax(axis=1)
    if rows <= fewest:
        return _search(market, prices, chosen)
    np.subtract(regret.max(axis=1, keepdims=True), regret, out=regret)
    uses = market.uses[0]
    spent = uses[:, chosen]

    # Each limit gets rows that could cheaply use more of it, and rows that could use less.
    core, each = np.zeros(rows, bool), max(rows // shrink, fewest) // (2 * len(spent))
    for use, own in zip(uses, spent, strict=True):
        for differs in (np.less, np.greater):
            least = regret.min(axis=1, where=differs(use, own[:, None]), initial=np.inf)
            least[core] = np.inf
            core[np.argpartition(least, each)[:each]] = True
    del regret
    left = market.rooms - spent[:, ~core].sum(axis=1)
    if (inner := _settle(replace(market.where(core), rooms=left), shrink)) is None:
        return None
    chosen[core] = inner
    return np.asarray(chosen)


def _search(market: Market, prices: Floats, start: Indices) -> Indices | None:
    """Let each row in turn depart from `start`, and keep the best way to each total of uses."""
    scores, rows = market.priced(), np.arange(len(start))
    uses = np.broadcast_to(market.uses[0].T, (*scores.shape, len(prices)))
    gains, more = scores - scores[rows, start, None], uses - uses[rows, start, None]
    nearness = np.where(more.any(axis=2), gains - more @ prices, -np.inf).max(axis=1)
    slack, gained = market.rooms - uses[rows, start].sum(axis=0, keepdims=True), np.zeros(1)
    mixing = np.random.default_rng(0).uniform(1, 2, len(prices)) / market.units
    steps = []
    for row in np.argsort(-nearness, kind="stable"):
        offered = np.flatnonzero(market.available[row])
        slack = (slack[:, None] - more[row, offered]).reshape(-1, len(prices))
        gained = (gained[:, None] + gains[row, offered]).ravel()
        best = np.argsort(-gained, kind="stable")
        kept = best[np.sort(np.unique((slack[best] @ mixing).round(9), return_index=True)[1])]
        if len(kept) > 2 * BEAM:
            # Some are kept for keeping the limits, and some for what they promise at the prices.
            over = np.maximum(-slack[kept], 0)
            promise = gained[kept] - over @ (2 * prices)
            ranks = np.argsort(over @ mixing, kind="stable"), np.argsort(-promise, kind="stable")
            kept = kept[np.union1d(*(rank[:BEAM] for rank in ranks))]
        slack, gained = slack[kept], gained[kept]
        steps.append((row, kept // len(offered), offered[kept % len(offered)]))
    if not (within := (slack >= 0).all(axis=1)).any():
        return None
    place, chosen = np.where(within, gained, -np.inf).argmax(), start.copy()
    for row, before, action in reversed(steps):
        place, chosen[row] = before[place], action[place]
    return chosen
