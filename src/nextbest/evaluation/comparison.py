"""One policy set against the log or another policy, and all that can be asked about that."""

from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from typing import TypeVar

import numpy as np
import polars as pl

from nextbest import memory
from nextbest.arrays import Flags
from nextbest.evaluation.estimators.estimator import MeanEstimator
from nextbest.evaluation.estimators.sums import added
from nextbest.evaluation.ladder import pick_estimator
from nextbest.evaluation.nuisances import ValueModel, fit_outcome
from nextbest.evaluation.outcomes import OutcomeModel, OutcomeSums, of_groups, of_outcomes
from nextbest.evaluation.ratios.model import TargetActions
from nextbest.evaluation.result import Effect, Estimate, Evaluation
from nextbest.evaluation.scoring import FittedTarget, Scored, Scorekeeper
from nextbest.evaluation.totals import Totals, add_up
from nextbest.evaluation.verdict import Facts, conclude
from nextbest.logs.log import Log
from nextbest.models.crossfit import CrossFit, cross_fit
from nextbest.models.decisions import Decisions
from nextbest.parallel import stream
from nextbest.progress import advance, tracked
from nextbest.tables.layout import METRIC

S = TypeVar("S")
K = TypeVar("K", bound=Hashable)


@dataclass(frozen=True)
class Comparison:
    """`Judge.compare` makes one. Sums cover every episode of the log, and models its sample."""

    log: Log
    facts: Facts
    keeper: Scorekeeper
    executor: Executor
    sides: Mapping[str, FittedTarget]  # "policy", and "against" if there is one
    sample: Mapping[str, Scored]  # by side

    @cached_property
    def evaluation(self) -> Evaluation:
        with np.errstate(all="ignore"):
            return conclude(self._totals, self.facts)

    def metrics(self) -> dict[str, Effect]:
        """The log's --metrics, discounted as the reward is."""
        named = {name: pl.col(METRIC + name) for name in self.log.columns.metrics}
        return {name: self.effect(sums) for name, sums in self.outcomes(named).items()}

    def outcomes(
        self, outcomes: Mapping[str, pl.Expr], gamma: float | None = None
    ) -> dict[str, OutcomeSums]:
        """An episode's total of each outcome, which is a number for each of the log's rows."""
        gamma = self.keeper.gamma if gamma is None else gamma
        models = {}
        for name, outcome in tracked("Modelling other outcomes", outcomes.items()):
            seen = self._seen.earning(outcome)
            values = {side: self._fit(seen, each, gamma) for side, each in self.sample.items()}
            models[name] = OutcomeModel(outcome, gamma, _usual(seen), values)
        return self._summed(partial(of_outcomes, models, self._estimator)) if models else {}

    def groups(self, groups: Mapping[K, pl.Expr]) -> dict[K, tuple[float, Effect]]:
        """The share and the reward of the episodes whose first row meets each condition."""
        found = self._summed(partial(of_groups, groups, self._estimator, _usual(self._seen)))
        whole = self._totals.logged.episodes.sum()
        return {
            key: (float(found[key].logged.episodes.sum() / whole), self._signed(found[key]))
            for key in groups
        }

    def effect(self, sums: OutcomeSums) -> Effect:
        """Where the log cannot carry the verdict's interval, it cannot carry these either."""
        with np.errstate(all="ignore"):
            logged, policy, lift = (m.estimate() for m in (sums.logged, sums.policy, sums.lift))
        if self.evaluation.lift.low is None or not sums.lift.is_ample:
            policy, lift = Estimate(policy.value), Estimate(lift.value)
        return Effect(logged, policy, lift)

    def _signed(self, sums: OutcomeSums) -> Effect:
        return self.effect(sums).times(self.log.sign)

    @property
    def _seen(self) -> Decisions:
        return self.sample["policy"].table.seen

    @cached_property
    def _totals(self) -> Totals:
        return self._summed(partial(add_up, _usual(self._seen)))

    @cached_property
    def _estimator(self) -> MeanEstimator:
        one_step, estimated = self.facts.longest == 1, self.facts.ratios.estimated
        with np.errstate(all="ignore"):
            return pick_estimator(self._totals, one_step, estimated).estimator

    def _summed(self, sums: Callable[[Mapping[str, Scored]], S]) -> S:
        if len(self._seen) == self.log.size.decisions:
            with np.errstate(all="ignore"):
                return sums(self.sample)
        chunks = self.log.chunks(memory.BATCH // (self._seen.state.shape[1] + 30))
        advance("Judging episodes")
        task = partial(self.keeper.summed, sums, self.sides)
        return reduce(added, stream(self.executor, task, chunks))

    def _fit(self, seen: Decisions, side: Scored, gamma: float) -> CrossFit[ValueModel]:
        def subset(kept: Flags) -> tuple[Decisions, TargetActions]:
            return seen.where(kept), side.actions.where(kept)

        fit = partial(fit_outcome, gamma=gamma, categorical=self.keeper.ratios.categorical)
        return cross_fit(fit, subset, seen.fold, self.executor)


def _usual(seen: Decisions) -> float:
    return float(seen.weight @ seen.reward / (seen.weight.sum() or 1))
