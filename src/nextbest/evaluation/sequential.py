"""Intervals that hold however often one looks.

They are the asymptotic confidence sequence of Waudby-Smith and others (2021), which is Robbins'
normal mixture (1970) with an estimated variance.
"""

import math

from nextbest.evaluation.power import growth_needed
from nextbest.evaluation.result import Estimate

ALPHA = 0.05
TIGHTEST_AT = 3_000  # episodes. From a tenth to a hundred times that, it is within a sixth of this
FEWEST_IN_ARM = 30  # episodes; a variance from fewer cannot be trusted


def standard_errors(episodes: float) -> float:
    """The half-width, in standard errors. A single look would need 1.96."""
    spent = -2 * math.log(ALPHA)
    scaled = (spent + math.log(spent + 1)) * episodes / TIGHTEST_AT
    return math.sqrt(2 * (scaled + 1) / scaled * math.log(math.sqrt(scaled + 1) / ALPHA))


def anytime_interval(value: float, variance: float, episodes: int) -> Estimate:
    half_width = standard_errors(episodes) * math.sqrt(variance)
    return Estimate(value, value - half_width, value + half_width)


def live_episodes(lift: Estimate, logged: Estimate, episodes: int) -> int | None:
    """To two figures, how many a test with equal arms would need if the lift is what it seems."""
    if not lift.value or not (error := logged.standard_error):
        return None
    # A difference of two halves of these episodes has twice the standard error of their mean.
    errors = max(abs(lift.value) / error, 1e-6) / 2
    needed = TIGHTEST_AT
    for _ in range(20):  # the width depends a little on the size
        enough = episodes * growth_needed(errors, standard_errors(needed))
        needed = math.ceil(math.sqrt(needed * max(enough, 2 * FEWEST_IN_ARM)))
    return int(float(f"{needed:.2g}"))
