"""Reward against amount: what a decision would earn if everyone were given about that much."""

from dataclasses import dataclass

import numpy as np

from nextbest.actions.amounts import Amounts
from nextbest.arrays import Floats, Indices
from nextbest.evaluation.nuisances import Nuisances
from nextbest.evaluation.result import Estimate
from nextbest.evaluation.targets.kinds import uniform
from nextbest.evaluation.targets.target import AmountTarget, Target
from nextbest.logs.privacy import rounded
from nextbest.tables.layout import ACTION

STRETCHES = 10  # of an amount's range
FEWEST_EFFECTIVE = 20  # decisions in a stretch, for its mean to be near enough to normal


@dataclass(frozen=True)
class DoseResponse:
    name: str
    amounts: list[float]  # the middle of each stretch
    rewards: list[Estimate]  # of one decision, in the user's sign
    old: list[float]  # the share of decisions in each
    new: list[float]


def responses(nuisances: Nuisances, target: Target) -> list[DoseResponse]:
    """Logged decisions are weighted as if amounts had been drawn evenly, whatever the state."""
    actions, seen = nuisances.log.actions, nuisances.sample
    if not isinstance(actions, Amounts) or not isinstance(target, AmountTarget):
        return []
    weight = seen.weight * nuisances.actions(uniform(nuisances.log)).ratio
    logged, reward = seen.rows[ACTION].to_numpy(), seen.reward * nuisances.log.sign
    own = target.amounts(seen.rows, np.random.default_rng(0))
    found = []
    for at, (name, low, high) in enumerate(actions.bounds):
        edges = np.linspace(low, high, STRETCHES + 1)
        stretch = np.searchsorted(edges[1:-1], logged[:, at])
        rewards = [
            _mean(reward, weight * (stretch == each), seen.episode) for each in range(STRETCHES)
        ]
        old = np.bincount(stretch, seen.weight, STRETCHES)
        new: np.ndarray = np.ones(STRETCHES)
        if own is not None:
            new = np.bincount(np.searchsorted(edges[1:-1], own[:, at]), seen.weight, STRETCHES)
        middles = rounded((edges[:-1] + edges[1:]) / 2, high - low)
        shares = (each / each.sum() for each in (old, new))
        found.append(DoseResponse(name, middles.tolist(), rewards, *(s.tolist() for s in shares)))
    return found


def _mean(values: Floats, weight: Floats, episode: Indices) -> Estimate:
    """Its interval takes episodes, and not decisions, to be independent."""
    if weight.sum() ** 2 <= FEWEST_EFFECTIVE * (weight @ weight):
        return Estimate()
    mean = float(weight @ values / weight.sum())
    half = 2 * float(np.linalg.norm(np.bincount(episode, weight * (values - mean))) / weight.sum())
    return Estimate(mean, mean - half, mean + half)
