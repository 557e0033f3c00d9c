"""Limits over the rows of one table, each of which is an episode."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from nextbest.arrays import Flags, Floats, Indices
from nextbest.errors import InputError, counted
from nextbest.features.graph import Feed
from nextbest.policies.allocation import ROUNDING, allocate
from nextbest.policies.market import Market, refusal
from nextbest.policies.prices import USES, Ledger, Prices
from nextbest.policies.samplers import Sampler

Picks = tuple[Indices, Floats]  # each row's action, and the probability that it was picked


@dataclass(frozen=True)
class ScoredTable:
    outputs: Feed
    available: Flags
    weights: Floats | None = None

    @property
    def weight(self) -> Floats:
        return np.ones(len(self.available)) if self.weights is None else self.weights

    def market(self, ledger: Ledger, missed: Sequence[float] = ()) -> Market:
        """Of the rows that have a choice. The others still count as episodes."""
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
        """At which the limits hold on average over rows like these, by what set the `old` ones."""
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
        drawn = possible[self.choosing]
        used = np.array(
            [np.where(drawn, use, -np.inf).max(axis=1).sum() for use in ledger.known[0]]
        )
        rooms = len(possible) * ledger.rooms
        over = used - rooms > ROUNDING * np.maximum(np.abs(rooms), 1)
        return list(compress(ledger.worded, over & [not each.columns for each in ledger.limits]))

    def allocated(self, ledger: Ledger, prices: Sequence[float]) -> Picks:
        """An action for each row. What cannot be counted, as outcomes, is charged its price."""
        exact = ledger.only([k for k, limit in enumerate(ledger.limits) if not limit.columns])
        if not exact.limits:
            raise InputError(
                "--allocate needs a limit on a count or on the cost. Add one, such as "
                "--limit email=0.3 or --budget 0.1, here or in train."
            )
        scores, chosen = self.outputs["scores"], np.zeros(len(self.available), np.intp)
        if (modelled := self.outputs.get(USES)) is not None:
            scores = scores - np.array(prices[: modelled.shape[1]]) @ modelled
        certain = self.choosing.astype(float)
        if not self.choosing.any():
            return chosen, certain
        counted_only = replace(self, outputs={"scores": scores})
        if (found := allocate(counted_only.market(exact))) is not None:
            chosen[self.choosing] = found
            return chosen, certain
        counted_only.check(exact, Sampler())
        raise InputError(
            f"No way was found to keep {' and '.join(exact.worded)} exactly over "
            f"{counted(len(chosen), 'row')}. Loosen a limit, or leave out --allocate."
        )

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
