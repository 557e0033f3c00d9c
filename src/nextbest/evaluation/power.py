"""How many episodes a test needs, and intervals for a live test that hold however often one looks.

Those are the asymptotic confidence sequence of Waudby-Smith and others (2021), which is Robbins'
normal mixture (1970) with an estimated variance.
"""

import math

from nextbest.evaluation.result import Estimate
from nextbest.significance import FEWEST_EFFECTIVE, USUAL_ERRORS

POWER_ERRORS = 0.84  # the normal quantile of 0.8, so a test finds a lift four times in five
ALPHA = 0.05
MOST_GROWTH = 1_000  # times the log; a test that needs more is not worth naming
TIGHTEST_AT = 3_000  # episodes. From a tenth to a hundred times that, it is within a sixth of this


def growth_needed(errors: float, critical: float = USUAL_ERRORS) -> float:
    """Return the factor by which a sample must grow, if the lift is this many standard `errors`.

    The test finds a lift that is estimated at `critical` standard errors or more.
    """
    return ((critical + POWER_ERRORS) / errors) ** 2


def standard_errors(episodes: float) -> float:
    """Return the half-width, in standard errors. A single look would need 1.96."""
    spent = -2 * math.log(ALPHA)
    scaled = (spent + math.log(spent + 1)) * episodes / TIGHTEST_AT
    return math.sqrt(2 * (scaled + 1) / scaled * math.log(math.sqrt(scaled + 1) / ALPHA))


def anytime_interval(value: float, variance: float, episodes: int) -> Estimate:
    half_width = standard_errors(episodes) * math.sqrt(variance)
    return Estimate(value, value - half_width, value + half_width)


def live_episodes(lift: float | None, error: float | None, episodes: int) -> int | None:
    """Return to two figures how many episodes a live test with equal arms needs to find this lift.

    `error` is the standard error of the mean return of a log that has this many `episodes`.
    """
    if not lift or not error:
        return None
    # A difference of two halves of these episodes has twice the standard error of their mean.
    errors = max(abs(lift) / error, 1e-6) / 2
    needed = TIGHTEST_AT
    for _ in range(20):  # the width depends a little on the size
        enough = episodes * growth_needed(errors, standard_errors(needed))
        needed = math.ceil(math.sqrt(needed * max(enough, 2 * FEWEST_EFFECTIVE)))
    return int(float(f"{needed:.2g}")) if needed < MOST_GROWTH * episodes else None
