"""Find the least prices at which all limits hold: the dual of a linear programme over rows.

The dual is smoothed by the softmax with which a served policy splits ties. So its gradient is each
limit's slack under that very policy, and Newton's method finds where that is 0.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from nextbest.arrays import Flags, Floats, Indices
from nextbest.policy.samplers import ActionValues, Sampler

TIE = 1e-4  # of the usual gap between a row's two best scores; so little is lost by splitting
ROUNDING = 4e-6  # of the scores' size: float32's error must not move a tie's shares
COOLING = 10  # each solve starts from one that was this much smoother
DEAREST = 1e3  # times all that the scores span; a limit that is broken at that price cannot hold
SLACK = 1e-4  # of the span of a row's uses: a limit that is passed by more is broken
SETTLED = 1e-8  # the same, for where the search stops
MOST_STEPS = 80  # of Newton's method, which usually takes five
UNDERFLOW = -50.0  # exp is slow on what is far below this
PRICED_CELLS = 400_000  # of rows and actions; with more, prices hardly move

Dual = Callable[[Floats], tuple[float, Floats, Floats]]  # its value, gradient and Hessian
Nearest = Callable[[int, Floats], str]  # words a limit at the level that these probabilities reach


@dataclass(frozen=True)
class Market:
    """The linear programme: maximise sum(weight * score), with sum(weight * use) <= room.

    Its variables are the probabilities of each row's actions. There is one constraint for each
    limit.
    """

    scores: ActionValues  # [row, action]
    available: Flags  # at least one in each row
    uses: Floats  # [row, limit, action], with a single row where all are alike
    rooms: Floats
    weight: Floats

    def where(self, rows: Indices | Flags) -> "Market":
        uses = self.uses[rows] if len(self.uses) > 1 else self.uses
        return Market(self.scores[rows], self.available[rows], uses, self.rooms, self.weight[rows])

    def sample(self, cells: int = PRICED_CELLS) -> "Market":
        """Return a random sample of the rows, weighted to stand for all of them."""
        rows, most = len(self.scores), max(cells // self.scores.shape[1], 1000)
        if rows <= most:
            return self
        some = self.where(np.random.default_rng(0).choice(rows, most, replace=False))
        return replace(some, weight=some.weight * (self.weight.sum() / some.weight.sum()))

    def only(self, limits: Sequence[int]) -> "Market":
        return replace(self, uses=self.uses[:, list(limits)], rooms=self.rooms[list(limits)])

    def priced(self, prices: Floats | None = None) -> Floats:
        scores = self.scores.astype(float) if prices is None else self.scores - prices @ self.uses
        scores[~self.available] = -np.inf
        return scores

    def probabilities(self, prices: Floats, sampler: Sampler, tie: float | None = None) -> Floats:
        priced = self.scores - prices @ self.uses
        return sampler.probabilities(priced, self.available, self.tie if tie is None else tie)

    def used(self, probabilities: Floats) -> Floats:
        if len(self.uses) == 1:
            return np.asarray(self.uses[0] @ (self.weight @ probabilities))
        return np.asarray(np.einsum("ra,rla->l", self.weight[:, None] * probabilities, self.uses))

    @cached_property
    def units(self) -> Floats:
        """For each limit, how far a row's choice of action can move its use."""
        spans = np.ptp(self.uses, axis=2).mean(axis=0)
        return np.where(spans > 0, spans, 1.0)

    @cached_property
    def gap(self) -> float:
        """The usual one between a row's two best scores."""
        ranked = np.sort(np.where(self.available, self.scores, np.nan) * -1.0, axis=1)
        gaps = np.ptp(ranked[:, :2], axis=1)
        return float(np.median(gaps[gaps > 0])) if (gaps > 0).any() else 1.0

    @cached_property
    def tie(self) -> float:
        return max(TIE * self.gap, ROUNDING * float(np.median(np.abs(self.priced().max(axis=1)))))

    def solve(
        self, sampler: Sampler | None = None, tie: float | None = None, near: Floats | None = None
    ) -> Floats:
        """The prices under this sampler. Those of limits that cannot hold come out very high."""
        sampler, prices = sampler or Sampler(), np.zeros(len(self.rooms))
        if (share := sampler.random_share) == 1 or not len(prices):
            return prices
        uniform = self.available / self.available.sum(axis=1, keepdims=True)
        rooms = (self.rooms - share * self.used(uniform)) / (1 - share) / self.weight.sum()
        # With rows last, each reduction runs over long vectors, which is several times quicker.
        scores = self.priced().T.copy()
        scores -= scores.max(axis=0)
        uses = np.moveaxis(self.uses / self.units[:, None], 0, 2).copy()
        dual = partial(_dual, uses, rooms / self.units, self.weight / self.weight.sum())
        dearest = DEAREST * max(-scores[np.isfinite(scores)].min(), self.gap)
        last = sampler.temperature if sampler.name == "softmax" else tie or self.tie
        first = max(self.gap, last)
        if near is not None:
            first, prices = min(first, COOLING * last), near * self.units
        coolings = max(round(np.log(first / last) / np.log(COOLING)), first > last)
        for smooth in np.geomspace(first, last, 1 + coolings):
            # Only the last of them needs to be exact.
            enough = SETTLED if smooth < 2 * last else SLACK
            found = _newton(
                partial(dual, scores / smooth), prices / smooth, dearest / smooth, enough
            )
            prices = smooth * found
        # What is ruled out must be so for rows that gain more from it than any of these.
        shut = (self.rooms == 0) & (self.uses.min(axis=(0, 2)) == 0)
        return np.asarray(np.where(shut, dearest, prices) / self.units)

    def lottery(self, sampler: Sampler) -> tuple[float, ...]:
        """The log odds of the evenest rule that ignores the rows and keeps the limits, if any.

        A sampler that already explores gets none, since the prices allow for its even draws.
        """
        uses = self.uses if len(self.uses) == 1 else np.average(self.uses, 0, self.weight)[None]
        blind, soft = (
            replace(self, scores=np.zeros(self.scores.shape), uses=uses),
            Sampler(name="softmax"),
        )
        if sampler.random_share or blind.broken(prices := blind.solve(soft), soft).any():
            return ()
        return tuple((-prices @ uses[0]).tolist())

    def broken(self, prices: Floats, sampler: Sampler, tie: float | None = None) -> Flags:
        excess = self.used(self.probabilities(prices, sampler, tie)) - self.rooms
        return np.asarray(excess > SLACK * self.units * self.weight.sum())

    def holds(self, sampler: Sampler) -> bool:
        """Whether any choice of actions keeps all the limits."""
        blind = replace(self, scores=np.zeros(self.scores.shape))
        return not blind.broken(blind.solve(sampler), sampler).any()

    def clash(self, sampler: Sampler) -> list[int]:
        """Limits that cannot hold together, though without any one of them the rest could."""
        kept = list(range(len(self.rooms)))
        for limit in reversed(range(len(self.rooms))):
            if (rest := [k for k in kept if k != limit]) and not self.only(rest).holds(sampler):
                kept = rest
        return kept

    def sparing(self, limit: int, others: Sequence[int], sampler: Sampler) -> Floats:
        """The probabilities that use least of one limit while the others hold."""
        scores = np.broadcast_to(-self.uses[:, limit], self.scores.shape)
        market = replace(self.only(others), scores=scores)
        sharp = Sampler(name="epsilon", epsilon=sampler.random_share)
        return market.probabilities(market.solve(sharp), sharp)


def _dual(
    uses: Floats, rooms: Floats, weight: Floats, scores: Floats, prices: Floats
) -> tuple[float, Floats, Floats]:
    """mean(logsumexp(scores - prices . uses)) + prices . rooms, where rows are the last axis."""
    priced = scores - np.tensordot(prices, uses, 1)
    priced -= (best := priced.max(axis=0))
    chance = np.exp(priced.clip(UNDERFLOW, out=priced), out=priced)
    chance /= (total := chance.sum(axis=0))
    if uses.shape[2] == 1:
        means, mass = uses[:, :, 0] @ chance, chance @ weight
    else:
        means, mass = np.einsum("lar,ar->lr", uses, chance), (chance * weight).ravel()
    flat = uses.reshape(len(uses), -1)
    covariance = (flat * mass) @ flat.T - (means * weight) @ means.T
    value = weight @ (best + np.log(total)) + prices @ rooms
    return float(value), rooms - means @ weight, covariance


def _newton(dual: Dual, start: Floats, dearest: float, enough: float) -> Floats:
    """The minimum between 0 and `dearest`. Where it is flat, steps are kept within a radius."""
    prices, radius = start.clip(0, dearest), float(COOLING)
    value, slack, curvature = dual(prices)
    for _ in range(MOST_STEPS):
        free = np.where(slack > 0, prices > 0, prices < dearest)
        if (size := np.abs(slack[free]).max(initial=0)) < enough:
            break
        damped = curvature[np.ix_(free, free)] + size / radius * np.eye(free.sum())
        tried = prices.copy()
        tried[free] = (prices[free] - np.linalg.solve(damped, slack[free])).clip(0, dearest)
        # Near the minimum the value is lost in rounding, but its slope still tells.
        if (found := dual(tried))[0] < value or found[1] @ (tried - prices) <= 0:
            prices, (value, slack, curvature), radius = tried, found, 3 * radius
        else:
            radius = min(radius, float(np.abs(tried - prices).max())) / 4
    return prices


def refusal(market: Market, worded: Sequence[str], nearest: Nearest, sampler: Sampler) -> str:
    """Say which limits clash, and how far each alone would have to give."""
    clash = market.clash(sampler)
    ways = [
        nearest(limit, market.sparing(limit, [k for k in clash if k != limit], sampler))
        for limit in clash
    ]
    return clash_message([worded[limit] for limit in clash], ways, sampler)


def clash_message(clashing: Sequence[str], ways: Sequence[str], sampler: Sampler) -> str:
    named, share = " and ".join(clashing), sampler.random_share
    start = f"limits {named} cannot all hold" if clashing[1:] else f"limit {named} cannot hold"
    exploring = f", with {share:.0%} of decisions made at random" if share else ""
    return (
        f"The {start}{exploring}. The nearest that could is {', or '.join(ways)}. "
        "Loosen or drop a limit."
    )
