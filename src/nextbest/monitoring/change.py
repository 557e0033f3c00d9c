"""Finding the moment at which the mean of a series moved."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

FEWEST_ON_A_SIDE = 50  # so that each side's mean is near enough to normal


@dataclass(frozen=True)
class Shift:
    at: int  # the first place after it
    size: float  # the later mean less the earlier
    z: float


def largest_shift(series: NDArray[Any], earliest: int = 0) -> Shift | None:
    """The split with the largest two-sample z (the CUSUM scan), or None in too short a series."""
    count = len(series)
    places = np.arange(max(FEWEST_ON_A_SIDE, earliest), count - FEWEST_ON_A_SIDE + 1)
    if not len(places) or not np.ptp(values := series.astype(float)):
        return None
    values -= values.mean()
    sums, squares = np.cumsum(values)[places - 1], np.cumsum(values**2)
    sizes = np.array([places, count - places])
    means = np.array([sums, -sums]) / sizes
    spreads = np.array([squares[places - 1], squares[-1] - squares[places - 1]]) / sizes - means**2
    # A short side may have missed the rare large values, so it has at least the pooled variance.
    pooled = (spreads * sizes).sum(axis=0) / count
    variance = (np.maximum(spreads, pooled) / sizes).sum(axis=0)
    moved = means[1] - means[0]
    z = moved / np.sqrt(np.maximum(variance, squares[-1] / count**3))
    # Least squares places it better than z, whose variances move with the split.
    best = int(np.argmax(moved**2 * sizes.prod(axis=0)))
    return Shift(int(places[best]), float(moved[best]), float(z[best]))
