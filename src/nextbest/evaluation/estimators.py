"""The estimators of a policy's value, and the one table of decisions that they all read.

pi is the target policy and mu the behaviour policy. Each estimator gives an episode the score

    V(s_0) + sum_t gamma^t weight_t (r_t + gamma V(s_t+1) - Q(s_t, a_t)),

with a weight of its own. For those without a model, V and Q are 0.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np

from nextbest.arrays import Floats
from nextbest.evaluation.intervals import USUAL, Mean, Term
from nextbest.evaluation.result import Estimate
from nextbest.evaluation.target import TargetActions
from nextbest.models.decisions import Decisions, carried

# The bootstrap's sums are kept by random group of episodes and by step. Later steps share the last.
STEP_GROUPS, MOST_STEPS = 256, 500
RESAMPLES = 400  # puts ten beyond each end of a 95% interval


@dataclass(frozen=True)
class DecisionTable:
    """What the cross-fitted models say of one target policy, in each decision of some episodes."""

    decisions: Decisions
    actions: TargetActions
    value: Floats  # V(s)
    action_value: Floats  # Q(s, a) of the logged action
    state_ratio: Floats  # w(s): how much more often pi meets this state than mu did
    gamma: float
    longest: int  # decisions in an episode of the whole log
    tilt: Floats | float = 1.0  # a signed factor of the weight, where a kernel smooths
    _terms: dict["Estimator", Term] = field(default_factory=dict, init=False, repr=False)

    @np.errstate(all="ignore")  # a product of ratios may overflow; its figures become None
    def term(self, estimator: "Estimator") -> Term:
        """Return each episode's score by the estimator. It is worked out once."""
        if estimator not in self._terms:
            weights = self.tilt * self.discount * estimator.weights(self)
            start, residuals = estimator.start_and_residuals(self)
            scores = start[self.decisions.first] + self.decisions.per_episode(weights * residuals)
            self._terms[estimator] = Term(scores, weights, residuals)
        return self._terms[estimator]

    def returns(self, mean_reward: float = 0.0) -> Term:
        """Return what each episode really earned."""
        reward, discount = self.decisions.reward, self.discount
        return Term(self.decisions.per_episode(discount * reward), discount, reward - mean_reward)

    @np.errstate(all="ignore")
    def powers(self, estimator: "Estimator") -> Floats:
        """Return the discounted sums of 1, of the estimator's weights and of their squares."""
        weights = self.decisions.weight * estimator.weights(self)
        return np.array([self.discount @ weights**n for n in range(3)])

    @property
    def ratio(self) -> Floats:
        """pi(a | s) / mu(a | s) of the logged action."""
        return self.actions.ratio

    @cached_property
    def discount(self) -> Floats:
        return np.asarray(self.gamma**self.decisions.step, np.float64)

    @cached_property
    def cumulative_ratio(self) -> Floats:
        return products(self.decisions, self.ratio)

    @cached_property
    def marginal_ratio(self) -> Floats:
        return self.state_ratio * self.ratio

    @cached_property
    def td_error(self) -> Floats:
        """r + gamma V(s') - Q(s, a). Nothing follows the last logged row of an episode."""
        following = self.gamma * ~self.decisions.last * np.roll(self.value, -1)
        return self.decisions.reward + following - self.action_value

    @property
    def advantage(self) -> Floats:
        """r + gamma V(s') - V(s)."""
        return self.td_error + self.action_value - self.value

    @property
    def visits(self) -> Floats:
        """How many of the policy's decisions each logged one stands for."""
        return np.asarray(self.decisions.weight * self.state_ratio.clip(0))


@np.errstate(all="ignore")
def effective_size(powers: Floats, episodes: int) -> float:
    """Return Kish's (sum w)^2 / sum w^2 over decisions, as episodes, from a table's `powers`."""
    count, total, squares = powers
    size = episodes * (total / count) * (total / squares)
    return float(size) if np.isfinite(size) else 0.0


def products(decisions: Decisions, ratio: Floats) -> Floats:
    """Return the product of an episode's ratios, up to and including each decision."""
    return carried(decisions.first * ratio, ~decisions.first * ratio)


def arriving(decisions: Decisions, weights: Floats) -> Floats:
    """Return the weight of each decision's predecessor, or 1 if it has none."""
    return np.where(decisions.first, 1, np.roll(weights, 1))


@dataclass(frozen=True)
class Estimator:
    name: str  # in JSON
    title: str  # in sentences
    method: str  # for the report's reader
    weights: Callable[[DecisionTable], Floats]  # of each decision, before the discount
    has_model: bool = True
    is_normalised: bool = False  # whether each step's weights are divided by their mean
    has_interval: bool = True

    def start_and_residuals(self, table: DecisionTable) -> tuple[Floats, Floats]:
        if self.has_model:
            return table.value, table.td_error
        return np.zeros(len(table.value)), table.decisions.reward

    def sums(self, table: DecisionTable) -> "Mean | NormalisedMean":
        """Return sums that `added` can join, and whose `estimate()` is the policy's value."""
        if not self.is_normalised:
            return table.term(self).summed(table.decisions)
        start, residuals = self.start_and_residuals(table)
        tilt = table.tilt if self.has_model else 1.0
        return NormalisedMean.of(
            table, self.weights(table) * table.discount * tilt * residuals, start
        )


def _cumulative(table: DecisionTable) -> Floats:
    return table.cumulative_ratio


def _marginal(table: DecisionTable) -> Floats:
    return table.marginal_ratio


def _two_steps(table: DecisionTable) -> Floats:
    return arriving(table.decisions, table.marginal_ratio) * table.ratio


def _none(table: DecisionTable) -> Floats:
    return np.zeros(len(table.ratio))


IPS = Estimator(  # Precup, Sutton and Singh, 2000
    "ips",
    "importance sampling",
    "Reweighs what the log earned. Needs no model, but is noisy.",
    _cumulative,
    has_model=False,
)
SNIPS = Estimator(
    "snips",
    "self-normalised importance sampling",
    "The same, steadied by making the weights average 1.",
    _cumulative,
    has_model=False,
    is_normalised=True,
)
FQE = Estimator(  # Le, Voloshin and Yue, 2019
    "fqe",
    "fitted Q evaluation",
    "A model's word alone. It has no interval and never decides.",
    _none,
    has_interval=False,  # a model's own spread says nothing of its bias
)
DR = Estimator(  # Jiang and Li, 2016
    "dr", "doubly robust", "The model, corrected by the reweighed log.", _cumulative
)
WDR = Estimator(  # Thomas and Brunskill, 2016
    "wdr",
    "weighted doubly robust",
    "The same, steadied by making the weights average 1.",
    _cumulative,
    is_normalised=True,
)
MARGINAL_DR = Estimator(  # Kallus and Uehara, 2020
    "marginal_dr",
    "marginal doubly robust",
    "The same, with weights that follow states and not whole histories.",
    _marginal,
)
# Marginal DR with one more exact ratio. It is never shown: it is a check that long episodes afford.
TWO_STEP_DR = Estimator("two_step_dr", "two-step doubly robust", "", _two_steps)

ESTIMATORS = IPS, SNIPS, FQE, DR, WDR, MARGINAL_DR  # in the order that a verdict shows them
LADDER = MARGINAL_DR, DR, IPS  # may decide; each assumes less than the one before, and is noisier
TITLES = {estimator.name: estimator.title for estimator in ESTIMATORS}


@dataclass(frozen=True)
class NormalisedMean:
    """A start, plus at each step a weighted mean whose weights are made to average 1."""

    sums: Floats  # [4, group, step]: weights, those that end there, weighted figures, starts
    episodes: Floats

    @classmethod
    def of(cls, table: DecisionTable, weighted: Floats, start: Floats) -> Self:
        decisions, steps = table.decisions, min(table.longest, MOST_STEPS)
        groups, weights = (
            decisions.groups(STEP_GROUPS),
            table.cumulative_ratio * (decisions.step < steps),
        )
        cell = groups * steps + np.minimum(decisions.step, steps - 1)
        figures = weights, weights * decisions.last, weighted, start * decisions.first
        sums = [
            np.bincount(cell, decisions.weight * figure, STEP_GROUPS * steps) for figure in figures
        ]
        episodes = np.bincount(groups, decisions.weight * decisions.first, STEP_GROUPS).astype(
            float
        )
        return cls(np.reshape(sums, (len(figures), STEP_GROUPS, steps)), episodes)

    @np.errstate(all="ignore")
    def estimate(self) -> Estimate:
        """Use the Bayesian bootstrap (Rubin, 1981), and normalise each resample by its own weights.

        An episode that is over keeps its last weight and earns nothing, so that uneven lengths
        do not inflate the later steps.
        """
        draws = np.random.default_rng(0).exponential(size=(1 + RESAMPLES, STEP_GROUPS))
        draws[0] = 1  # the log itself
        going, ending, weighted, start = draws @ self.sums
        over = np.cumsum(np.pad(ending[:, :-1], ((0, 0), (1, 0))), axis=1)
        total = np.where(going + over == 0, np.inf, going + over)
        values = start[:, 0] / (draws @ self.episodes) + (weighted / total).sum(axis=1)
        if not (np.isfinite(values) & (going[:, 0] > 0)).all():
            return Estimate()
        value, (low, high) = values[0], np.quantile(values[1:], [(1 - USUAL) / 2, (1 + USUAL) / 2])
        return Estimate(float(value), float(min(low, value)), float(max(high, value)))
