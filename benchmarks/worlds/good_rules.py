"""Small worlds under a rule that is already the best, but for a tenth of random actions.

Little can be gained, and any needless step away from the rule loses more than that.
"""

from benchmarks.worlds import small

RANDOM = 0.1


class Good:
    def rule(self, x):
        return (1 - RANDOM) * self.ideal(x) + RANDOM / self.actions


class Steps(Good, small.Steps): ...


class Smooth(Good, small.Smooth): ...


class Rare(Good, small.Rare): ...


class Offers(Good, small.Offers): ...


class Regulars(Good, small.Regulars): ...
