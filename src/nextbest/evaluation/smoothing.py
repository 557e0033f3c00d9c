"""The bias of a window around an amount, found by narrowing it (Lepski, 1991)."""

from dataclasses import dataclass

from nextbest.evaluation.estimators.estimator import MeanEstimator
from nextbest.evaluation.estimators.sums import Mean
from nextbest.evaluation.figures import Allowance
from nextbest.evaluation.result import Estimate
from nextbest.evaluation.totals import Totals

DIFFERENT = 0.99  # the level at which a narrower window overrules a wider one
# Times the step to the next narrower window. That window keeps a little of the bias itself.
BIAS_LEFT = 1.25


@dataclass(frozen=True)
class Smoothing:
    """How many times the window is halved. Other kinds of action have no narrower windows."""

    halvings: int = 0

    @property
    def sharp(self) -> bool:
        return self.halvings > 0

    def of(self, sums: Totals, name: str, estimator: MeanEstimator) -> tuple[Estimate, Allowance]:
        """The lift or a side's value by this window, and the allowance for its bias."""
        widest = sums.lifts[estimator] if name == "lift" else sums.sides[name].estimates[estimator]
        if not (steps := _steps(sums, name)):
            return widest.estimate(), Allowance()
        assert isinstance(widest, Mean)
        own = (widest + steps[self.halvings]).estimate()
        if self.halvings + 1 < len(steps):
            left = steps[self.halvings + 1] - steps[self.halvings]
        else:
            left = steps[-1] - steps[-2]
        return own, Allowance.towards(BIAS_LEFT * left.value)


def pick_smoothing(sums: Totals) -> Smoothing:
    """The widest window that no narrower one contradicts."""
    steps = _steps(sums, "lift")
    for halvings, own in enumerate(steps):
        if not any((each - own).surely(DIFFERENT) for each in steps[halvings + 1 :]):
            return Smoothing(halvings)
    return Smoothing()


def _steps(sums: Totals, name: str) -> list[Mean]:
    """What each window adds to the widest, which comes first."""
    steps = list(sums.sides["policy" if name == "lift" else name].narrower.values())
    if name == "lift" and "against" in sums.sides:
        others = sums.sides["against"].narrower.values()
        steps = [own - other for own, other in zip(steps, others, strict=True)]
    return steps
