"""From a mean and its noise to the figure that is shown, with room for all that is not noise."""

from typing import NamedTuple

from nextbest.evaluation.result import Estimate


class Room(NamedTuple):
    """How much further down and up the truth may lie."""

    down: float = 0.0
    up: float = 0.0

    @classmethod
    def towards(cls, bias: float) -> "Room":
        return cls(max(-bias, 0), max(bias, 0))

    def turned(self) -> "Room":
        return Room(self.up, self.down)


def widened(found: Estimate, *rooms: Room) -> Estimate:
    if found.low is None or found.high is None:
        return found
    down, up = map(sum, zip(Room(), *rooms, strict=True))
    return Estimate(found.value, float(found.low - down), float(found.high + up))


def caught_up(found: Estimate, lead: float, carried: float, baseline: float = 0.0) -> Estimate:
    """From the estimate of the stages to that of the served policy, which learned from more.

    `lead` is how far the served policy is ahead on episodes that it learned from. That flatters
    it, so only the `carried` share may be real, while falling behind there counts in full.
    Flattery never lifts the lower end past the `baseline`, so it cannot make a verdict `better`.
    """
    if found.value is None or found.low is None or found.high is None:
        return found
    if lead < 0:
        return Estimate(found.value + lead / 2, found.low + lead, found.high)
    gain = carried * lead
    shift = min(gain / 2, max(found.low - baseline, 0))
    return Estimate(found.value + shift, found.low + shift, found.high + gain)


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
