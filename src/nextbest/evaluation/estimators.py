"""The estimators, as sums over episodes that can be added up part by part."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from nextbest.arrays import Floats
from nextbest.evaluation.intervals import tails
from nextbest.models.decisions import Decisions, carried

GROUPS = 4096  # episodes are summed in random groups, so memory does not grow with the log
STEP_GROUPS, MOST_STEPS = 256, 500  # the same for sums by step; later steps share the last


@dataclass(frozen=True)
class Nuisances:
    """What the cross-fitted models say of each decision."""

    ratio: Floats  # pi / mu of the logged action
    value: Floats  # V(s)
    taken: Floats  # Q(s, a) of the logged action
    state_ratio: Floats  # w(s)
    unsupported: Floats
    tilt: Floats | float = 1.0


@dataclass(frozen=True)
class Term:
    """A figure for each episode, which each decision's surprise moves by its weight."""

    values: Floats
    weights: Floats
    surprises: Floats

    def __sub__(self, other: "Term") -> "Term":
        return Term(self.values - other.values, self.weights - other.weights, self.surprises)

    def sums(self, groups: np.ndarray) -> Floats:
        by_group = np.bincount(groups, self.values, GROUPS)
        return np.concatenate([by_group, tails(self.weights), tails(self.surprises)])


def logged_term(seen: Decisions, gamma: float, usual_reward: float) -> Term:
    discount = np.asarray(gamma**seen.step, np.float64)
    return Term(seen.per_episode(discount * seen.reward), discount, seen.reward - usual_reward)


def products(seen: Decisions, ratio: Floats) -> Floats:
    """The product of an episode's ratios, up to and including each decision."""
    return carried(seen.first * ratio, ~seen.first * ratio)


def arriving(seen: Decisions, weights: Floats) -> Floats:
    """The weight of each decision's predecessor."""
    return np.where(seen.first, 1, np.roll(weights, 1))


def errors(seen: Decisions, nuisances: Nuisances, gamma: float) -> Floats:
    """Nothing follows the last logged row, so the policy's horizon is the log's."""
    return seen.reward + gamma * ~seen.last * np.roll(nuisances.value, -1) - nuisances.taken


def terms(seen: Decisions, nuisances: Nuisances, gamma: float) -> dict[str, Term]:
    discount, error = nuisances.tilt * gamma**seen.step, errors(seen, nuisances, gamma)
    ordinary = discount * products(seen, nuisances.ratio)
    start, marginal = nuisances.value[seen.first], nuisances.state_ratio * nuisances.ratio

    def corrected(weights: Floats) -> Term:
        return Term(start + seen.per_episode(weights * error), weights, error)

    return {
        "ips": Term(seen.per_episode(ordinary * seen.reward), ordinary, seen.reward),
        "fqe": corrected(np.zeros(len(seen))),
        "dr": corrected(ordinary),
        "marginal_dr": corrected(discount * marginal),
        # Marginal DR with one more ratio kept as it is: a check that long episodes can afford.
        "deeper": corrected(discount * arriving(seen, marginal) * nuisances.ratio),
    }


def checks(seen: Decisions, nuisances: Nuisances) -> dict[str, Term]:
    """Figures whose mean is 0 where the log covers the policy and its propensities are right."""
    ones = np.ones(len(seen))
    return {
        "excess": Term(seen.per_episode(nuisances.ratio - 1), nuisances.ratio, ones),
        "unsupported": Term(seen.per_episode(nuisances.unsupported), nuisances.unsupported, ones),
    }


def spreads(seen: Decisions, nuisances: Nuisances, gamma: float) -> Mapping[str, Floats]:
    """The discounted sums of 1, the weights and their squares, for effective sample sizes."""
    discount = gamma**seen.step
    each = {
        "dr": products(seen, nuisances.ratio),
        "marginal_dr": nuisances.state_ratio * nuisances.ratio,
    }
    return {name: np.array([discount @ w**power for power in range(3)]) for name, w in each.items()}


def step_sums(seen: Decisions, nuisances: Nuisances, gamma: float, steps: int) -> Floats:
    """[5, group, step]: what the self-normalised estimators need."""
    steps = min(steps, MOST_STEPS)
    weights, discount = products(seen, nuisances.ratio), gamma**seen.step
    cell = seen.groups(STEP_GROUPS) * steps + np.minimum(seen.step, steps - 1)
    figures = (
        weights * (seen.step < steps),
        weights * seen.last * (seen.step < steps),
        weights * discount * seen.reward,
        weights * discount * nuisances.tilt * errors(seen, nuisances, gamma),
        nuisances.value * seen.first,
    )
    sums = [np.bincount(cell, figure, STEP_GROUPS * steps) for figure in figures]
    return np.reshape(sums, (len(figures), STEP_GROUPS, steps))


def self_normalised(sums: Floats, episodes: Floats, resamples: Floats) -> dict[str, Floats]:
    """SNIPS and weighted DR on each resample, which is normalised by its own weights.

    An episode that is over keeps its last weight and earns nothing, so that uneven lengths
    do not inflate the later steps.
    """
    going, ending, rewards, corrections, start = resamples @ sums
    over = np.cumsum(np.pad(ending[:, :-1], ((0, 0), (1, 0))), axis=1)
    total = np.where(going + over == 0, np.inf, going + over)
    return {
        "snips": np.where(going[:, 0] > 0, (rewards / total).sum(axis=1), np.nan),
        "wdr": start[:, 0] / (resamples @ episodes) + (corrections / total).sum(axis=1),
    }
