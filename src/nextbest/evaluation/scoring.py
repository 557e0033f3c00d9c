"""From rows to the table that estimators read, by models that are already fitted."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import polars as pl

from nextbest.arrays import Flags, Floats
from nextbest.evaluation.estimators.table import DecisionTable, Predictions, arriving, products
from nextbest.evaluation.ratios.model import MOST_OPTIONS, RatioModel, TargetActions
from nextbest.evaluation.targets.target import Target
from nextbest.evaluation.value_models import StateRatioModel, ValueModel, policy_summary
from nextbest.models.crossfit import CrossFit
from nextbest.models.decisions import Decisions, Describer
from nextbest.tables.layout import ACTION

S = TypeVar("S")


class Scored(NamedTuple):
    """One target policy on some whole episodes."""

    table: DecisionTable
    actions: TargetActions

    def earning(
        self, outcome: pl.Expr, gamma: float, values: CrossFit[ValueModel]
    ) -> DecisionTable:
        """The table of another outcome. Only the values differ, so the ratios are shared."""
        seen = self.table.seen
        value, taken, _ = predicted(values, seen, self.actions)
        predictions = replace(self.table.predictions, value=value, taken=taken)
        return DecisionTable(seen.earning(outcome), predictions, gamma, self.table.longest)


@dataclass(frozen=True)
class FittedTarget:
    """A target policy, with its nuisance models."""

    target: Target
    values: CrossFit[ValueModel]
    state_ratios: CrossFit[StateRatioModel]
    memory: float  # as `ratio_memory` gives it

    def predictions(self, seen: Decisions, actions: TargetActions) -> Predictions:
        value, taken, expected = predicted(self.values, seen, actions)
        state_ratio = np.ones(len(seen))
        if not seen.first.all():
            ahead = policy_summary(actions, expected)
            for model, own in self.state_ratios.out_of_fold(seen.fold):
                state_ratio[own] = model(seen.where(own), ahead[own])
        state_ratio += self.memory * (arriving(seen, state_ratio * actions.ratio) - state_ratio)
        tilt = actions.tilt
        if (tilt != 1).any():
            # Signed weights have no model, and a model of the plain ones would keep their bias.
            with np.errstate(all="ignore"):
                state_ratio = arriving(seen, products(seen, actions.ratio))
                tilt = products(seen, tilt)
        narrower = actions.narrower if actions.narrower.size else None
        return Predictions(
            actions.ratio, value, taken, state_ratio, actions.unsupported, tilt, narrower
        )


def predicted(
    models: CrossFit[ValueModel], seen: Decisions, actions: TargetActions
) -> tuple[Floats, Floats, Floats]:
    """Out of fold: V(s), Q(s, a) of the logged action, and V(s) by the model alone."""
    value, taken, expected = np.empty((3, len(seen)))

    def fill(model: ValueModel, own: Flags) -> None:
        part, options = seen.where(own), actions.where(own)
        each = model(part, options.row, options.options)
        value[own], expected[own] = options.corrected(each), options.expected(each)
        taken[own] = model(part, np.arange(len(part)), options.taken)

    models.each(fill, seen.fold)
    return value, taken, expected


@dataclass(frozen=True)
class Scorer:
    """All that a worker needs to turn rows into sums."""

    ratios: RatioModel[Any]
    describer: Describer
    seed: int
    gamma: float
    longest: int
    clock: tuple[pl.Expr, ...] = ()  # when a row was logged, which the models see
    markov: int | None = None  # how many columns of the state they see, if the rest are idle

    def decisions(self, rows: pl.DataFrame) -> Decisions:
        rows = rows.drop_nulls(ACTION)
        marks = self.ratios.marks(rows) if self.describer.sequential else np.empty(0, np.float32)
        context = self.ratios.context(rows)
        if self.clock:
            context = np.hstack([context, rows.select(self.clock).to_numpy()], dtype=np.float32)
        seen = self.describer(rows, context, marks, self.seed)
        return seen if self.markov is None else seen.forgetting(self.markov)

    def actions(self, seen: Decisions, target: Target) -> TargetActions:
        return self.ratios.target_actions(seen, target).thinned(MOST_OPTIONS, seen.uniforms)

    def scored(self, seen: Decisions, side: FittedTarget, actions: TargetActions) -> Scored:
        table = DecisionTable(seen, side.predictions(seen, actions), self.gamma, self.longest)
        return Scored(table, actions)

    def summed(
        self,
        sums: Callable[[Mapping[str, Scored]], S],
        sides: Mapping[str, FittedTarget],
        rows: pl.DataFrame,
    ) -> S:
        seen = self.decisions(rows)
        scored = {n: self.scored(seen, s, self.actions(seen, s.target)) for n, s in sides.items()}
        with np.errstate(all="ignore"):  # a product of ratios may overflow; its figures become None
            return sums(scored)
