"""What each action is worth in a state, given its own visits and what the other states show.

This is empirical Bayes (Morris, 1983). The prior mean of an advantage has two parts. One rises
with how often the old rule took the action, if its usual actions did clearly better, so that a good
rule is left only on evidence. The other is a model of the effects, from the state's columns.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from nextbest.arrays import Floats
from nextbest.learners.examples import FEWEST_TO_HOLD
from nextbest.learners.pessimism import deference
from nextbest.learners.table.counts import EmpiricalModel
from nextbest.learners.table.landmarks import Landmarks
from nextbest.models.effects import FOLDS, RLoss, fit_effects
from nextbest.models.outcome import Sample
from nextbest.significance import CHEAP_FALSE_ALARMS, is_positive

# The prior counts for at most so many visits for each pair that it was learned from, and in all.
PRIOR_VISITS, MOST_PRIOR_VISITS = 10, 100
MOST_SHRUNK = 3  # standard errors, so that a plain difference is never explained away
EXACT = 1e-12  # the variance that stands for none
WIDEST = 4.0  # the variance of a prior that says nothing, in squared spreads of returns


@dataclass(frozen=True, eq=False)
class Posterior:
    """Arrays are [state, action]."""

    visits: Floats
    variance: Floats  # of one visit's outcome
    prior: Floats  # the mean, up to a level for each state
    spread: float  # the variance of true values around it
    deference: float = 1.0  # to the old rule, which multiplies pessimism

    @classmethod
    def flat(cls, model: EmpiricalModel, values: Floats) -> Self:
        variance = model.variance(values) + EXACT
        return cls(model.visits, variance, np.zeros(variance.shape), WIDEST)

    @cached_property
    def precision(self) -> Floats:
        """Of each pair's own mean, as evidence on the prior. It is 0 for one that was not tried."""
        return np.asarray(self.visits / (self.variance + self.visits * self.spread))

    @cached_property
    def shares(self) -> Floats:
        total = self.precision.sum(axis=1, keepdims=True)
        return np.asarray(self.precision / np.where(total > 0, total, 1))

    def centred(self, q: Floats) -> Floats:
        return np.asarray(q - (self.shares * q).sum(axis=1, keepdims=True))

    def spread_by(self, q: Floats) -> Self:
        """With the spread under which these values are likeliest."""
        compared = (self.shares > 0) & (self.shares < 1)
        if not compared.any():
            return self
        squares = self.centred(q - self.prior)[compared] ** 2 / (1 - self.shares[compared])
        noise = self.variance[compared] / self.visits[compared]
        worth = min(PRIOR_VISITS * compared.sum(), MOST_PRIOR_VISITS)
        least = min(self.variance[compared].mean() / worth, WIDEST)

        def surprise(spread: float) -> float:
            return float((np.log(noise + spread) + squares / (noise + spread)).sum())

        return replace(self, spread=float(min(np.geomspace(least, WIDEST, 50), key=surprise)))

    def fitted(self, q: Floats, landmarks: Landmarks, seed: int) -> Self:
        """With a prior that is learned from these values."""
        count = self.visits.shape[1]
        habit = (self.visits + 1 / count) / (self.visits.sum(axis=1, keepdims=True) + 1)
        habit = self.centred(habit)
        scores, size = self.precision * habit * self.centred(q), (self.precision * habit**2).sum()
        slope = scores.sum() / size if is_positive(scores.sum(axis=1), CHEAP_FALSE_ALARMS) else 0.0
        prior = slope * habit + self._effects(q - slope * habit, landmarks, seed)
        found = replace(self, prior=prior).spread_by(q)
        explained = slope**2 * size / (self.precision.sum() or 1)
        return replace(found, deference=deference(explained, found.spread))

    def _effects(self, q: Floats, landmarks: Landmarks, seed: int) -> Floats:
        """An R-learner on the pairs. Each state gets the word of models that did not see it."""
        (state, action), found = np.nonzero(self.visits), np.zeros(q.shape)
        if np.count_nonzero(self.shares[state, action] < 1) < FEWEST_TO_HOLD:
            return found
        encoder, weight = landmarks.encoder, self.precision[state, action]
        sample = Sample(
            landmarks.states[state, : encoder.plain],
            range(encoder.dense, encoder.plain),
            weight / weight.mean(),
            np.random.default_rng(seed).permutation(len(q))[state] % FOLDS,
            relevant=range(encoder.dense),
        )
        loss = RLoss(sample, np.eye(q.shape[1])[action] - self.shares[state], seed)
        target = self.centred(q)[state, action]
        effects = fit_effects(loss, target).out_of_fold
        if is_positive(weight * (target**2 - (target - loss.predicted(effects)) ** 2)):
            found[state] = effects
        return found

    def lower_bound(self, q: Floats, pessimism: float) -> Floats:
        """The posterior mean, less some of its standard errors.

        It is never above the pair's own value, so that going round in a circle never gains.
        """
        most = MOST_SHRUNK * self._noise
        pull = np.clip(-self._doubt * self.centred(q - self.prior), -most, most)
        return np.asarray(q + np.minimum(pull - pessimism * self._margin, 0))

    @cached_property
    def _doubt(self) -> Floats:
        return np.asarray(1 - self.spread * self.precision)

    @cached_property
    def _noise(self) -> Floats:
        return np.asarray(np.sqrt(self.variance / np.maximum(self.visits, 1)))

    @cached_property
    def _margin(self) -> Floats:
        return np.asarray(self.deference * np.sqrt(self.spread * self._doubt.clip(0)))
