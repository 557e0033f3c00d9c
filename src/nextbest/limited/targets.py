"""Policies that a limited one is set beside: itself at other levels, and itself without aim."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from nextbest.actions.choices import Choices
from nextbest.arrays import Flags, Floats
from nextbest.evaluation.scores import Scores
from nextbest.evaluation.targets.target import AmountTarget, ChoiceTarget, Target
from nextbest.policies.amounts import AmountPolicy

ANOTHER_LEVEL = "the policy at another level of its first limit"
UNTARGETED = "the same actions, given out at random"


def meeting(rows: pl.DataFrame, condition: pl.Expr) -> Flags:
    return rows.with_columns(condition.alias("@own"))["@own"].to_numpy()


class Repriced(ChoiceTarget):
    description = ANOTHER_LEVEL

    def __init__(self, targets: Sequence[tuple[pl.Expr, ChoiceTarget]]) -> None:
        self._targets = targets

    def probabilities(self, rows: pl.DataFrame, available: Flags) -> Floats:
        found = np.zeros(available.shape)
        for answered, target in self._targets:
            own = meeting(rows, answered)
            found[own] = target.probabilities(rows.filter(own), available[own])
        return found


class Stretched(AmountTarget):
    """Each amount goes its share of the way to the top of its row's range, or else the bottom."""

    description = ANOTHER_LEVEL

    def __init__(self, policies: Sequence[tuple[pl.Expr, AmountPolicy]], shares: Floats) -> None:
        self._policies, self._shares = policies, shares

    def amounts(self, rows: pl.DataFrame, random: np.random.Generator) -> Floats:
        found = np.zeros((len(rows), len(self._shares)))
        for answered, policy in self._policies:
            own = meeting(rows, answered)
            amounts, _ = policy.sample(outputs := policy.outputs(rows.filter(own)), random)
            end = np.where(self._shares > 0, outputs["high"], outputs["low"])
            found[own] = amounts + np.abs(self._shares) * (end - amounts)
        return found


class Untargeted(ChoiceTarget):
    description = UNTARGETED

    def __init__(self, shares: Floats) -> None:
        self._shares = shares

    def probabilities(self, rows: pl.DataFrame, available: Flags) -> Floats:
        odds = available * self._shares
        odds = np.where(odds.any(axis=1, keepdims=True), odds, available)
        return np.asarray(odds / odds.sum(axis=1, keepdims=True))


class Shuffled(AmountTarget):
    description = UNTARGETED

    def __init__(self, amounts: Floats, visits: Floats) -> None:
        self._amounts, self._chances = amounts, visits / visits.sum()

    def amounts(self, rows: pl.DataFrame, random: np.random.Generator) -> Floats:
        return random.choice(self._amounts, len(rows), p=self._chances)


def visits(scores: Scores, side: str = "policy") -> Floats:
    """How many of the policy's decisions each of the sample's rows stands for."""
    table = scores.sample[side].table
    return np.asarray(table.seen.weight * table.predictions.state_ratio.clip(0))


def volumes(scores: Scores, side: str = "policy") -> Floats:
    """How often the policy would take each of the log's labels, in the sample's episodes."""
    actions, count = scores.sample[side].actions, scores.log.actions.count
    taken = visits(scores, side)[actions.row] * actions.probability
    return np.bincount(actions.bar, taken, count + 1)[:count].astype(float)


def untargeted(scores: Scores) -> Target:
    """For labels and for amounts."""
    if isinstance(scores.log.actions, Choices):
        return Untargeted(volumes(scores))
    target = scores.sides["policy"].target
    assert isinstance(target, AmountTarget)
    amounts = target.amounts(scores.seen.rows, np.random.default_rng(0))
    assert amounts is not None
    return Shuffled(amounts, visits(scores))
