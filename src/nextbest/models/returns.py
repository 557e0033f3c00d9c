"""Sums of rewards along episodes, for logs and for replay alike. Rows are in order."""

from typing import Any

import numpy as np

from nextbest.arrays import Flags, Floats, Indices

WINDOW_CELLS = 250_000  # rows times steps at a time, which stay in the cache

Values = Any  # NumPy's arrays or JAX's


def scaled_reward(reward: Values, discount: Values, offset: Values, scale: Values) -> Values:
    """The reward under which Q becomes (Q - offset) / scale, whatever the lengths of episodes."""
    return (reward - (1 - discount) * offset) / scale


def n_step(
    reward: Values, terminal: Values, stops: Values, gamma: float
) -> tuple[Values, Values, Values]:
    """From [row, step] windows: sum_k gamma^k r_k, the discount of what follows, and the last k.

    A sum takes in the first step that `stops`, and none after it.
    """
    xp, steps = reward.__array_namespace__(), reward.shape[1]
    ahead = xp.arange(steps)
    last = xp.argmax(stops | (ahead == steps - 1), axis=1)
    powers = xp.asarray(gamma ** np.arange(steps + 1), dtype=reward.dtype)
    total = xp.where(ahead <= last[:, None], reward * powers[:-1], 0).sum(axis=1)
    return total, powers[last + 1] * ~terminal[xp.arange(len(last)), last], last


def n_step_from(
    rows: Indices, reward: Floats, terminal: Flags, stops: Flags, gamma: float, steps: int
) -> tuple[Floats, Floats, Indices]:
    """`n_step` from these of some consecutive rows, with the last row that each sum takes in."""
    steps = min(steps, int(np.diff(np.flatnonzero(stops), prepend=-1).max(initial=1)))
    sums = []
    for some in np.array_split(rows, len(rows) * steps // WINDOW_CELLS + 1):
        window = np.minimum(some[:, None] + np.arange(steps), len(reward) - 1)
        sums.append(n_step(reward[window], terminal[window], stops[window], gamma))
    total, discount, last = map(np.concatenate, zip(*sums, strict=True))
    return total, discount, rows + last


def n_step_transitions(
    reward: Floats, terminal: Flags, learned: Flags, gamma: float, steps: int
) -> tuple[Floats, Floats, Indices]:
    """For each learned row: the summed reward, the discount, and the row to go on from.

    The sum stops at an ending, where the discount is 0, and before a row that is not learned from.
    """
    stops = terminal | ~np.append(learned[1:], False)
    total, discount, last = n_step_from(
        np.flatnonzero(learned), reward, terminal, stops, gamma, steps
    )
    return total, discount, last + ~terminal[last]


def returns_to_go(reward: Floats, discount: Floats) -> Floats:
    """G[i] = reward[i] + discount[i] G[i + 1], in a number of passes that is logarithmic."""
    total, carry, stride = reward.astype(np.float64), discount.astype(np.float64), 1
    while stride < len(total) and carry.any():
        total[:-stride] += carry[:-stride] * total[stride:]
        carry[:-stride] = carry[:-stride] * carry[stride:]
        carry[-stride:] = 0
        stride *= 2
    return total
