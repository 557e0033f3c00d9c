"""Forward validation (Luedtke and van der Laan, 2016) as one target policy.

Each stage of a log is judged with a policy that was learned on the stages before it.
"""

from collections.abc import Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import polars as pl

from nextbest.actions.catalogue import Places
from nextbest.arrays import Flags, Floats, Indices
from nextbest.evaluation.targets.target import AmountTarget, ChoiceTarget, ItemTarget, Target
from nextbest.features.graph import Feed
from nextbest.policies.policy import Policy

T = TypeVar("T", bound=Target)


class Stage(NamedTuple):
    learned: pl.Expr  # whether a row's episode is one that the stage's policy learns from
    judged: pl.Expr  # and one that judges it
    share: float  # of the log, that it learns from
    weight: float  # its share of the judged episodes
    policy: Policy | None = None  # if it is learned already, as a candidate that was on trial is


class Staged(Target, Generic[T]):
    """Stands for the `served` policy, which learned from every episode and so cannot be judged."""

    def __init__(self, served: T, stages: Sequence[tuple[Stage, T]]) -> None:
        self.served, self.stages = served, stages
        self.description = f"the earlier stages of {served.description}"
        self.policies = [(stage.judged, run) for stage, own in stages for _, run in own.policies]

    @property
    def carried(self) -> float:
        """The share of the served policy's lead on its own episodes that is real.

        A policy from n episodes falls short of the best by about c / n, and on those episodes it
        seems to pass it by as much (Akaike, 1974). The stages fall short by m c / n.
        """
        m = sum(stage.weight / stage.share for stage, _ in self.stages)
        return (m - 1) / (m + 1)

    def _each(self, rows: pl.DataFrame) -> Iterator[tuple[T, Indices]]:
        for stage, target in self.stages:
            if len(own := np.flatnonzero(rows.select(stage.judged).to_series().to_numpy())):
                yield target, own


class StagedChoices(Staged[ChoiceTarget], ChoiceTarget):
    def probabilities(self, rows: pl.DataFrame, available: Flags) -> Floats:
        found = np.zeros(available.shape)
        for target, own in self._each(rows):
            found[own] = target.probabilities(rows[own], available[own])
        return found


class StagedAmounts(Staged[AmountTarget], AmountTarget):
    def amounts(self, rows: pl.DataFrame, random: np.random.Generator) -> Floats:
        parts = [(own, target.amounts(rows[own], random)) for target, own in self._each(rows)]
        places, amounts = map(np.concatenate, zip(*parts, strict=True))
        return np.asarray(amounts[np.argsort(places)])


class StagedItems(Staged[ItemTarget], ItemTarget):
    def __init__(self, served: ItemTarget, stages: Sequence[tuple[Stage, ItemTarget]]) -> None:
        super().__init__(served, stages)
        self.sampler, self.size = served.sampler, served.size

    def scored(self, rows: pl.DataFrame) -> Iterator[tuple[Indices, Places, Feed]]:
        for target, own in self._each(rows):
            for some, places, outputs in target.scored(rows[own]):
                yield own[some], places, outputs
