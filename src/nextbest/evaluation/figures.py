"""Allowances: how an interval is widened or shifted for errors that are not sampling noise."""

from typing import NamedTuple

import numpy as np

from nextbest.evaluation.result import Estimate

# The most that the served policy is likely to lead its stages, as a share of their gain. A learner
# that finds nothing on new episodes may lead only by fitting noise.
LIKELY_LEAD = 0.2
SURE_LEAD = 0.7  # the share of a likely lead that moves the whole interval
# Where the stages gain nothing, a lead is mostly noise that was learned by heart, and only this
# share of it counts. All of it does once they gain as much as their interval is wide.
UNPROVEN_LEAD = 0.4


class Allowance(NamedTuple):
    """How much further down and up the truth may lie."""

    down: float = 0.0
    up: float = 0.0

    @classmethod
    def towards(cls, bias: float) -> "Allowance":
        return cls(max(-bias, 0), max(bias, 0))

    def turned(self) -> "Allowance":
        return Allowance(self.up, self.down)


def widened(found: Estimate, *allowances: Allowance) -> Estimate:
    if found.low is None or found.high is None:
        return found
    down, up = map(sum, zip(Allowance(), *allowances, strict=True))
    return Estimate(found.value, float(found.low - down), float(found.high + up))


class StageGap(NamedTuple):
    """How far the served policy is truly ahead of its stages."""

    likely: float
    most: float
    seeming: float  # on its own episodes, which no real lead passes


def stage_gap(lead: float, carried: float, gained: float) -> StageGap:
    """Estimate how much better the served policy is than the stages that were judged for it.

    `lead` is its estimated advantage over them on episodes that it learned from, and `gained` is
    the stages' lift over the old rule. Those episodes flatter it, so only the `carried` share of a
    positive lead may be real, while a negative one counts in full.
    """
    if lead < 0:
        return StageGap(lead, 0, 0)
    return StageGap(min(carried * lead, LIKELY_LEAD * abs(gained)), carried * lead, lead)


def for_served_policy(found: Estimate, lead: StageGap, baseline: float = 0.0) -> Estimate:
    """From the estimate of the stages to that of the served policy.

    The lower end is never lifted past the `baseline`, so a lead cannot make a verdict `better`.
    And the stages alone cannot make it `worse`: they may have had too few episodes to learn at all.
    """
    if found.value is None or found.low is None or found.high is None:
        return found
    shift = min(SURE_LEAD * lead.likely, max(found.low - baseline, 0))
    proof = (found.value - baseline) / (found.high - found.low or 1)
    most = max(lead.most * float(np.interp(proof, (0, 1), (UNPROVEN_LEAD, 1))), shift)
    high = found.high + (most if found.high + most >= baseline else lead.seeming)
    return Estimate(found.value + shift, found.low + min(shift, lead.likely), high)


def within(found: Estimate, low: float, high: float) -> Estimate:
    """Without what the rewards rule out."""
    slack = 1e-6 * max(abs(low), abs(high))
    if found.value is None:
        return found
    if found.low is None or found.high is None:
        return found if low - slack <= found.value <= high + slack else Estimate()
    if found.high < low - slack or found.low > high + slack:
        return Estimate()
    return Estimate(*(min(max(x, low), high) for x in (found.value, found.low, found.high)))
