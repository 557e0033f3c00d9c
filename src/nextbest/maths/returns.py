"""Sums of rewards along episodes. Rows are in order, and `linked` rows lead to the row below."""

import numpy as np
from numpy.typing import NDArray

from nextbest.arrays import Flags, Floats


def n_step(
    reward: Floats, terminal: Flags, learned: Flags, gamma: float, steps: int
) -> tuple[Floats, Floats, NDArray[np.intp]]:
    """For each learned row: the summed reward, the discount, and the row to go on from.

    The sum stops at an ending, where the discount is 0, and before a row that is not learned from.
    """
    at = np.flatnonzero(learned)
    total, discount = np.zeros(len(at)), np.ones(len(at))
    for _ in range(steps):
        going = learned[at] & (discount > 0)
        if not going.any():
            break
        total += going * discount * reward[at]
        discount = np.where(going, discount * gamma * ~terminal[at], discount)
        at = at + (going & ~terminal[at])
    return total, discount, at


def returns_to_go(reward: Floats, discount: Floats) -> Floats:
    """G[i] = reward[i] + discount[i] G[i + 1], in a number of passes that is logarithmic."""
    total, carry, stride = reward.astype(np.float64), discount.astype(np.float64), 1
    while stride < len(total) and carry.any():
        total[:-stride] += carry[:-stride] * total[stride:]
        carry[:-stride] = carry[:-stride] * carry[stride:]
        carry[-stride:] = 0
        stride *= 2
    return total
