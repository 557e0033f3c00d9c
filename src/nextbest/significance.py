"""How often an interval or a check may be wrong, and the thresholds that follow from that."""

from statistics import NormalDist

import numpy as np

from nextbest.arrays import Floats

USUAL_ERRORS = 1.96  # the half-width of a 95% interval, in standard errors
# The chance that one check accuses a sound log, withholds its verdict, or calls for a person.
FALSE_ALARMS = 0.001
# The same for a check whose alarm only makes an estimate more careful. With the rate above in its
# place, the scoreboard's `traps/*` lose right verdicts and gain no coverage (`interval/one-level`).
CHEAP_FALSE_ALARMS = 0.01
# The usual rule of thumb for the independent cases whose mean is near enough to normal.
FEWEST_EFFECTIVE = 30
# The share by which logged propensities may be off without an alarm. Rounding to two places moves
# one of 0.25 by this much.
ROUNDED_PROPENSITY = 0.02
# The chance that a search among a model's inputs keeps a useless one, which costs very little. It
# gives about the universal threshold, z^2 = 2 log(inputs) (Donoho and Johnstone, 1994).
SCREENING_RATE = 0.1
# The independent tests that a search over all the cuts in time amounts to (Andrews, 1993).
CUTS = 40


def critical_z(tests: int = 1, rate: float = FALSE_ALARMS) -> float:
    """Return the z that any of this many one-sided tests passes by chance at most at this rate.

    This is Bonferroni's correction. One test needs 3.1, and a thousand need 4.8.
    """
    return -NormalDist().inv_cdf(rate / max(tests, 1))


def critical_square(tests: int, rate: float = SCREENING_RATE) -> float:
    """Return the same for two-sided tests, as a squared z."""
    return critical_z(2 * max(tests, 1), rate) ** 2


def is_positive(terms: Floats, rate: float = FALSE_ALARMS) -> bool:
    """Test, on one side, whether independent terms have a mean above 0."""
    return bool(terms.sum() > critical_z(1, rate) * np.linalg.norm(terms))
