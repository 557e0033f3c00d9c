"""Smoothing around an amount. A window runs from -1 to 1 along each amount."""

import numpy as np
from numpy.typing import NDArray

from nextbest.arrays import Floats


def half_widths(ranges: Floats, decisions: int) -> Floats:
    """Of the windows, given the width of each row's tried range along each amount.

    Bias grows with the fourth power of a window's width, which gives the exponent.
    """
    amounts = ranges.shape[-1]
    return ranges * min(0.3 * amounts**0.5 * decisions ** (-1 / (8 + amounts)), 0.5)


def tilt(target: Floats, points: Floats, varies: NDArray[np.bool_]) -> Floats:
    """Weights for points spread evenly over the window, whose mean gives the value at `target`.

    A plain mean would lower a peak, and lean at the edge of what was tried. These weights are
    exact for any quadratic, wherever the target is: they sum products of Legendre's polynomials.
    """
    lines = varies * 3 * target * points
    bends = varies * 5 / 4 * (3 * target**2 - 1) * (3 * points**2 - 1)
    twists = (lines.sum(axis=-1) ** 2 - (lines**2).sum(axis=-1)) / 2
    return np.asarray(1 + lines.sum(axis=-1) + bends.sum(axis=-1) + twists)


def scattered(rows: int, count: int, amounts: int, random: np.random.Generator) -> Floats:
    """[row, point, amount]: each point is uniform in the window, and together they fill it."""
    strata = np.broadcast_to(np.arange(count)[:, None], (rows, count, amounts))
    shifted = random.permuted(strata, axis=1) + random.random((rows, 1, amounts))
    return np.asarray(2 * shifted / count - 1)
