"""Give each row one action, so that limits hold exactly over the table.

Prices settle most rows. Those nearest to changing their action form a smaller problem of the same
kind, until it is small enough for dynamic programming: the core method of knapsack solvers.
SciPy's integer solver would do for that last step, but it takes seconds, lets a limit be passed by
its tolerance, and writes to standard output, where the table goes.
"""

from dataclasses import replace

import numpy as np

from nextbest.arrays import Floats, Indices
from nextbest.policies.market import Market

CORE_CELLS = 2000  # of rows and actions; searching them takes about a second
SHRINKS = (8, 2)  # how much smaller each core is; the second is tried if the first finds nothing
BEAM = 1000  # totals that the search keeps, twice over; it is exact while there are no more
ROUNDING = 1e-12  # of a total: three times 0.1 is 0.3


def allocate(market: Market) -> Indices | None:
    """All rows have the same uses and a weight of 1. None if no allocation was found."""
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
