"""A random list that keeps its limits exactly, and whose stated probabilities are true.

The probabilities keep the limits on average. The draw is then balanced, by the cube method (Deville
and Tille, 2004): a random walk pushes the probabilities to 0 or 1 by steps that have a mean of 0,
and that change no total. It leaves at most one row undecided for each limit.
"""

from dataclasses import replace

import numpy as np
from numpy.random import Generator

from nextbest.arrays import Floats, Indices
from nextbest.policy.market import Market
from nextbest.policy.samplers import Sampler, sample_index

ROUNDING = 1e-12  # of a total: three times 0.1 is 0.3
EXPLORED_ROOM = 0.5  # of a limit, that exploring may use up, or its share of the rows if more
WALKED_ROWS = 20_000  # at a time, which stay in the cache
DRAWS = 5  # only the solver's rounding can make one pass a limit, and that very seldom


def safe_rooms(market: Market) -> Floats:
    """What the probabilities may use on average, so that no balanced draw passes a limit."""
    if (steps := _steps(market.uses)) is not None:
        return np.floor(market.rooms / steps * (1 + ROUNDING * np.sign(market.rooms))) * steps
    spare = len(market.rooms) * np.ptp(market.uses, axis=2).max(axis=0, initial=0)
    least = market.weight @ np.where(market.available[:, None], market.uses, np.inf).min(axis=2)
    return np.asarray(np.maximum(market.rooms - spare, np.minimum(least, market.rooms)))


def _steps(uses: Floats) -> Floats | None:
    """What one decision uses of each limit, if all are counts of nested or separate actions.

    Such limits are totally unimodular, so the walk leaves no row undecided.
    """
    steps, counts = np.abs(uses[0]).max(axis=1), uses[0] != 0
    shared, sizes = counts @ counts.T.astype(int), counts.sum(axis=1)
    is_nested = (shared == 0) | (shared == np.minimum.outer(sizes, sizes))
    is_count = np.abs(uses[0].sum(axis=1)) >= sizes * steps * (1 - ROUNDING)
    is_plain = len(uses) == 1 and is_nested.all() and is_count.all()
    return np.where(steps > 0, steps, 1) if is_plain else None


def stated_probabilities(market: Market, sampler: Sampler) -> Floats:
    """The sampler's, at prices that keep the rooms on average over these very rows."""
    own = Sampler(name="softmax", temperature=sampler.temperature)
    own = own if sampler.name == "softmax" else Sampler()
    prices = market.sample().solve(own)
    explored = _affordable(market, sampler.explored(market.priced(prices), market.available))
    left = (1 - explored.sum(axis=1)).clip(0)
    rest = replace(market, rooms=market.rooms - market.used(explored), weight=market.weight * left)
    if rest.weight.sum() > ROUNDING * market.weight.sum():
        prices = rest.solve(own, near=prices)
    return np.asarray(explored + left[:, None] * rest.probabilities(prices, own))


def _affordable(market: Market, explored: Floats) -> Floats:
    """What is explored, tilted toward cheap actions as far as a tight limit demands."""
    mass, soft = explored.sum(axis=1), Sampler(name="softmax")
    share = market.weight @ mass / market.weight.sum()
    # A lower bound has a negative room, and exploring need do no more than its share toward it.
    rooms = market.rooms * np.where(market.rooms > 0, max(share, EXPLORED_ROOM), share)
    if not share or (market.used(explored) <= rooms).all():
        return explored
    logs = np.log(explored + ROUNDING)
    tilted = replace(market, scores=logs, rooms=rooms, weight=market.weight * mass)
    return np.asarray(mass[:, None] * tilted.probabilities(tilted.solve(soft), soft))


def balanced_draw(probabilities: Floats, market: Market, random: Generator) -> Indices | None:
    """An action for each row, or None if the probabilities do not keep the market's rooms."""
    if not len(market.rooms):
        return sample_index(probabilities, random)
    uses = np.broadcast_to(market.uses, (len(probabilities), *market.uses.shape[1:]))
    leeway = ROUNDING * np.maximum(np.abs(market.rooms), market.units)
    for _ in range(DRAWS):
        chances, undecided = probabilities.copy(), np.empty(0, np.intp)
        for rows in np.array_split(random.permutation(len(uses)), len(uses) // WALKED_ROWS + 1):
            undecided = _flight(chances, np.append(undecided, rows), uses, random)
        landed = _landing(chances[undecided], uses[undecided], _steps(market.uses), random)
        chosen = chances.argmax(axis=1)
        chosen[undecided] = sample_index(landed, random)
        used = np.ascontiguousarray(uses[np.arange(len(chosen)), :, chosen].T).sum(axis=1)
        if (used <= market.rooms + leeway).all():
            return np.asarray(chosen)
    return None


def _flight(chances: Floats, rows: Indices, uses: Floats, random: Generator) -> Indices:
    """Decide these rows in place, many small groups at once. Returns the few that are left.

    Each row of a group trades chance between two of its actions. A group has one row more than
    there are limits, so some mix of its trades changes no total.
    """
    size = uses.shape[1] + 1
    while len(rows := rows[(chances[rows] > 0).sum(axis=1) > 1]) >= size:
        own = rows[: len(rows) // size * size]
        possible = chances[own] > 0
        first, last = possible.argmax(axis=1), -1 - possible[:, ::-1].argmax(axis=1)
        changes = (uses[own, :, first] - uses[own, :, last]).reshape(-1, size, size - 1)
        way = _orthogonal(changes, random)
        pairs = np.hstack([chances[own, end].reshape(way.shape) for end in (first, last)])
        moved = _stepped(pairs, np.hstack([way, -way]), random)
        chances[own, first], chances[own, last] = moved[:, :size].ravel(), moved[:, size:].ravel()
    return rows


def _orthogonal(columns: Floats, random: Generator) -> Floats:
    """For each [row, column] matrix, a random vector that is orthogonal to all of its columns."""
    way, basis = random.standard_normal(columns.shape[:2]), list[Floats]()
    for column in np.moveaxis(columns, 2, 0):
        before = np.linalg.norm(column, axis=1, keepdims=True)
        for each in basis:  # Gram and Schmidt
            column = column - each * (each * column).sum(axis=1, keepdims=True)
        length = np.linalg.norm(column, axis=1, keepdims=True)
        basis.append(column / np.where(length > 1e3 * ROUNDING * before, length, np.inf))
        way -= basis[-1] * (basis[-1] * way).sum(axis=1, keepdims=True)
    return way


def _stepped(chances: Floats, way: Floats, random: Generator) -> Floats:
    """Move each group along its way or against it until a chance is 0, with a mean move of 0."""
    reach = chances / np.maximum(np.abs(way), 1e-300)
    forth, back = (np.where(side, reach, np.inf).min(axis=1) for side in (way < 0, way > 0))
    step = np.where(random.random(len(way)) * (forth + back) < back, forth, -back)
    moved = chances + step[:, None] * way
    return np.asarray(moved * (moved > ROUNDING))


def _landing(chances: Floats, uses: Floats, steps: Floats | None, random: Generator) -> Floats:
    """Walk on among the last rows. Each count first gets a spare row that makes it whole."""
    count = len(chances)
    if count and steps is not None:
        lacking = -np.einsum("ra,rla->l", chances, uses) / steps % 1
        spare, used = (
            np.zeros((len(steps), chances.shape[1])),
            np.zeros((len(steps), *uses[0].shape)),
        )
        spare[:, 0], spare[:, 1], used[:, :, 0] = lacking, 1 - lacking, np.diag(steps)
        chances, uses = np.vstack([chances, spare]), np.vstack([uses, used])
    while count:
        row, action = np.nonzero(chances)
        kept = np.vstack([row == np.arange(len(chances))[:, None], uses[row, :, action].T])
        if np.linalg.matrix_rank(kept) == len(row):
            break
        way = np.linalg.svd(kept)[2][-1:]
        chances[row, action] = _stepped(chances[row, action][None], way, random)[0]
    return chances[:count]
