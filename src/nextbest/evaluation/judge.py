"""Judge target policies on a log: fit the nuisance models on a sample, then sum over every row."""

from collections.abc import Collection, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np
import polars as pl

from nextbest import memory
from nextbest.arrays import Flags, Floats
from nextbest.errors import InputError
from nextbest.evaluation.contrast import Contrast, contrast
from nextbest.evaluation.estimators.estimator import MeanEstimator
from nextbest.evaluation.estimators.sums import added
from nextbest.evaluation.estimators.table import DecisionTable, Nuisances, arriving, products
from nextbest.evaluation.nuisances import (
    StateRatioModel,
    ValueModel,
    fit_nuisances,
    outlook,
    ratio_memory,
)
from nextbest.evaluation.ratios.kinds import RATIO_MODELS
from nextbest.evaluation.ratios.model import MOST_OPTIONS, RatioModel, TargetActions
from nextbest.evaluation.result import Evaluation
from nextbest.evaluation.targets.target import Target
from nextbest.evaluation.totals import Totals, add_up, logged_term
from nextbest.evaluation.verdict import conclude, facts_of
from nextbest.logs.log import Log
from nextbest.models.crossfit import CrossFit, cross_fit
from nextbest.models.decisions import Decisions, Describer
from nextbest.parallel import INLINE, stream
from nextbest.progress import advance
from nextbest.tables.layout import ACTION, REWARD

SAMPLE_ROWS = 200_000  # with more, the models' errors are already small beside the noise


@dataclass(frozen=True)
class FittedTarget:
    """A target policy, with its nuisance models."""

    target: Target
    models: CrossFit[tuple[ValueModel, StateRatioModel]]
    memory: float  # as `ratio_memory` gives it

    def nuisances(self, seen: Decisions, actions: TargetActions) -> Nuisances:
        value, taken, state_ratio = np.empty((3, len(seen)))
        for (values, state_ratios), own in self.models.out_of_fold(seen.fold):
            part, options = seen.where(own), actions.where(own)
            each = values(part, options.row, options.options)
            value[own] = options.corrected(each)
            taken[own] = values(part, np.arange(len(part)), options.taken)
            state_ratio[own] = state_ratios(part, outlook(options, options.expected(each)))
        state_ratio += self.memory * (arriving(seen, state_ratio * actions.ratio) - state_ratio)
        tilt = actions.tilt
        if (tilt != 1).any():
            # Signed weights have no model, and a model of the plain ones would keep their bias.
            with np.errstate(all="ignore"):
                state_ratio = arriving(seen, products(seen, actions.ratio))
                tilt = products(seen, tilt)
        return Nuisances(actions.ratio, value, taken, state_ratio, actions.unsupported, tilt)


@dataclass(frozen=True)
class Scorekeeper:
    """All that a worker needs to turn rows into totals."""

    ratios: RatioModel[Any]
    describer: Describer
    seed: int
    gamma: float
    longest: int
    usual_reward: float

    def decisions(self, rows: pl.DataFrame) -> Decisions:
        rows = rows.drop_nulls(ACTION)
        marks = self.ratios.marks(rows) if self.describer.sequential else np.empty(0, np.float32)
        return self.describer(rows, self.ratios.context(rows), marks, self.seed)

    def actions(self, seen: Decisions, target: Target) -> TargetActions:
        return self.ratios.target_actions(seen, target).thinned(MOST_OPTIONS, seen.dice)

    def table(self, seen: Decisions, side: FittedTarget, actions: TargetActions) -> DecisionTable:
        return DecisionTable(seen, side.nuisances(seen, actions), self.gamma, self.longest)

    def totals(self, tables: Sequence[DecisionTable]) -> Totals:
        with np.errstate(all="ignore"):  # a product of ratios may overflow; its figures become None
            return add_up(tables, self.usual_reward)

    def totals_of_rows(self, sides: Sequence[FittedTarget], rows: pl.DataFrame) -> Totals:
        seen = self.decisions(rows)
        return self.totals([self.table(seen, s, self.actions(seen, s.target)) for s in sides])


class Judge:
    """Holds what does not depend on the target, so that several can be judged at less cost.

    The log must have each target's features. The models do not see the `hidden` columns.
    """

    def __init__(
        self,
        log: Log,
        gamma: float,
        seed: int = 0,
        executor: Executor = INLINE,
        hidden: Collection[str] = (),
        rows: int = SAMPLE_ROWS,
    ) -> None:
        advance("Modelling the logging rule")
        model = RATIO_MODELS[log.actions.kind]
        log = model.affordable(log)
        self.log, self.gamma, self.executor = log, gamma, executor
        kinds = {n: k for n, k in (log.features | log.confounders).items() if n not in hidden}
        self.kinds, sequential = kinds, log.size.longest > 1
        self._recent: list[tuple[Target, TargetActions]] = []
        width = len(kinds) + 10 + 20 * sequential  # with the log's own columns, and a history
        sample = log.sample(min(rows, memory.SAMPLE // width), seed)
        self.whole, sample = len(sample) == log.size.rows, sample.drop_nulls(ACTION)
        if sample.is_empty():
            raise InputError(f"{log.table.name} holds no decision to judge. Check --action.")
        self.ratios, describer = model(log, sample), Describer(sample, kinds, sequential)
        usual = float(sample[REWARD].to_numpy().mean())
        self._keeper = Scorekeeper(self.ratios, describer, seed, gamma, log.size.longest, usual)
        self.sample = self._keeper.decisions(sample)
        self.ratios.fit(self.sample, executor)
        self._memory = 1.0
        if sequential:
            columns = describer.encoder.plain + self.ratios.context(sample[:1]).shape[1]
            self._memory = ratio_memory(self.sample, self.ratios.marks(sample), columns)

    def evaluate(self, target: Target, against: Target | None = None) -> Evaluation:
        targets = [target] if against is None else [target, against]
        if self.whole:
            totals = self._keeper.totals([self.table(each) for each in targets])
        else:
            chunks = self.log.chunks(memory.BATCH // (self.sample.state.shape[1] + 30))
            task = partial(self._keeper.totals_of_rows, [self._fit(each) for each in targets])
            totals = reduce(_add, stream(self.executor, task, chunks))
        with np.errstate(all="ignore"):
            return conclude(totals, facts_of(self.log, self.ratios, self.sample, self.gamma))

    def table(self, target: Target) -> DecisionTable:
        """Of the sample."""
        return self._keeper.table(self.sample, self._fit(target), self.actions(target))

    def lifts(self, target: Target, estimator: MeanEstimator) -> Floats:
        """The lift over the log, in each episode of the sample."""
        table = self.table(target)
        with np.errstate(all="ignore"):
            return (estimator.term(table) - logged_term(table)).values

    def contrast(self, target: Target, against: Target | None = None) -> Contrast:
        """Where the target departs from the log or from the other target, in the sample."""
        other = None if against is None else self.actions(against)
        return contrast(self.sample.rows, self.kinds, self.ratios.bars, self.actions(target), other)

    def actions(self, target: Target) -> TargetActions:
        """What the target would do in the sample. That of the last two targets is kept."""
        for known, actions in self._recent:
            if known is target:
                return actions
        self._recent = [*self._recent[-1:], (target, self._keeper.actions(self.sample, target))]
        return self._recent[-1][1]

    def _fit(self, target: Target) -> FittedTarget:
        actions = self.actions(target)
        advance("Modelling the policy's values")

        def subset(kept: Flags) -> tuple[Decisions, TargetActions]:
            return self.sample.where(kept), actions.where(kept)

        fit = partial(fit_nuisances, gamma=self.gamma, categorical=self.ratios.categorical)
        models = cross_fit(fit, subset, self.sample.fold, self.executor)
        return FittedTarget(target, models, self._memory)


def _add(totals: Totals, more: Totals) -> Totals:
    totals = added(totals, more)
    advance("Judging episodes", totals.episodes)
    return totals
