"""The table that every estimator reads, with a row for each logged decision."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nextbest.arrays import Floats
from nextbest.models.decisions import Decisions, carried


@dataclass(frozen=True)
class Predictions:
    """What the cross-fitted models say of each decision. pi is the target, mu the behaviour."""

    ratio: Floats  # pi(a | s) / mu(a | s) of the logged action
    value: Floats  # V(s)
    taken: Floats  # Q(s, a) of the logged action
    state_ratio: Floats  # w(s): how much more often pi meets this state than mu did
    unsupported: Floats  # pi's probability of what mu did not try in such states
    tilt: Floats | float = 1.0  # a signed factor of the weight, where a kernel smooths
    narrower: Floats | None = None  # as `TargetActions` has it


@dataclass(frozen=True)
class DecisionTable:
    """For one policy, on some whole episodes."""

    seen: Decisions
    predictions: Predictions
    gamma: float
    longest: int  # decisions in an episode of the whole log

    @cached_property
    def discount(self) -> Floats:
        return np.asarray(self.gamma**self.seen.step, np.float64)

    @cached_property
    def tilted_discount(self) -> Floats:
        return self.predictions.tilt * self.discount

    @cached_property
    def cumulative_ratio(self) -> Floats:
        return products(self.seen, self.predictions.ratio)

    @cached_property
    def marginal_ratio(self) -> Floats:
        return self.predictions.state_ratio * self.predictions.ratio

    @cached_property
    def td_error(self) -> Floats:
        """r + gamma V(s') - Q(s, a). Nothing follows the last logged row of an episode."""
        following = self.gamma * ~self.seen.last * np.roll(self.predictions.value, -1)
        return self.seen.reward + following - self.predictions.taken


def products(seen: Decisions, ratio: Floats) -> Floats:
    """The product of an episode's ratios, up to and including each decision."""
    return carried(seen.first * ratio, ~seen.first * ratio)


def arriving(seen: Decisions, weights: Floats) -> Floats:
    """The weight of each decision's predecessor."""
    return np.where(seen.first, 1, np.roll(weights, 1))
