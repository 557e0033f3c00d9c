"""Each episode's doubly robust scores, for a policy and its baseline.

A score is an unbiased, noisy estimate of what the episode would have returned under a policy. The
verdict, other outcomes, segments and limits are all means of scores. A log may not fit in memory,
so `summed` works them out a part at a time, and keeps only what a function of them adds up to.
"""

from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from typing import TypeVar

import numpy as np
import polars as pl

from nextbest import memory
from nextbest.arrays import Flags
from nextbest.evaluation.estimators.estimator import MeanEstimator
from nextbest.evaluation.estimators.sums import added
from nextbest.evaluation.facts import Facts
from nextbest.evaluation.figures import Allowance, for_served_policy, stage_gap, widened
from nextbest.evaluation.outcomes import OutcomeModel, OutcomeSums, of_groups, of_outcomes, terms
from nextbest.evaluation.ratios.model import TargetActions
from nextbest.evaluation.result import Effect, Estimate, Evaluation
from nextbest.evaluation.scoring import FittedTarget, Scored, Scorer
from nextbest.evaluation.targets.staged import Staged
from nextbest.evaluation.totals import SIDES, add_up
from nextbest.evaluation.value_models import ValueModel, fit_outcome
from nextbest.evaluation.verdict import Assessment
from nextbest.logs.log import Log
from nextbest.models.crossfit import CrossFit, cross_fit
from nextbest.models.decisions import Decisions
from nextbest.parallel import INLINE, stream
from nextbest.progress import advance, tracked
from nextbest.tables.layout import EPISODE, METRIC, ROW

S = TypeVar("S")
K = TypeVar("K", bound=Hashable)


@dataclass(frozen=True)
class Scores:
    """`Nuisances.scores` makes these. Sums cover every episode of the log."""

    log: Log
    facts: Facts
    scorer: Scorer
    executor: Executor
    # "policy"; "against", if there is one; and "served", where the policy's stages stand for it.
    sides: Mapping[str, FittedTarget]
    sample: Mapping[str, Scored]  # by side

    @property
    def seen(self) -> Decisions:
        return self.sample["policy"].table.seen

    @cached_property
    def assessment(self) -> Assessment:
        target = self.sides["policy"].target
        carried = target.carried if isinstance(target, Staged) else 0.0
        return Assessment(self.summed(partial(add_up, _usual(self.seen))), self.facts, carried)

    @cached_property
    def evaluation(self) -> Evaluation:
        with np.errstate(all="ignore"):
            return self.assessment.conclude()

    def by_episode(self) -> pl.DataFrame:
        """Each episode's scores by the estimator that decides, in the user's sign and ids."""
        local = replace(self, executor=INLINE)  # a cluster may have been closed by now
        found = pl.concat(local.summed(partial(_by_episode, self.assessment.pick.estimator)))
        found, columns = found.sort(ROW), self.log.columns

        def ids(name: str | None, otherwise: pl.Series) -> pl.Series:
            named = name and self.log.table.find(name)
            return self.log.cells([named], found).to_series() if named else otherwise

        episode = ids(columns.episode, found[EPISODE])
        seeming = self.log.diagnosis.first("unit")
        unit = ids(columns.unit or (seeming.column if seeming else None), episode)
        signed = pl.col("baseline", "policy") * self.log.sign
        return found.select(episode.alias("episode"), unit.alias("unit"), "weight", signed)

    def metrics(self) -> dict[str, Effect]:
        """The log's --metrics, discounted as the reward is."""
        named = {name: pl.col(METRIC + name) for name in self.log.columns.metrics}
        return {name: self.effect(sums) for name, sums in self.outcomes(named).items()}

    def outcomes(
        self, outcomes: Mapping[str, pl.Expr], gamma: float | None = None
    ) -> dict[str, OutcomeSums]:
        """An episode's total of each outcome, which is a number for each of the log's rows."""
        gamma = self.scorer.gamma if gamma is None else gamma
        models = {}
        for name, outcome in tracked("Modelling other outcomes", outcomes.items()):
            seen = self.seen.earning(outcome)
            values = {n: self._fit(seen, self.sample[n], gamma) for n in SIDES if n in self.sides}
            values |= {"served": values["policy"]} if "served" in self.sides else {}
            models[name] = OutcomeModel(outcome, gamma, _usual(seen), values)
        sums = partial(of_outcomes, models, self.assessment.pick.estimator)
        return self.summed(sums) if models else {}

    def groups(self, groups: Mapping[K, pl.Expr]) -> dict[K, tuple[float, Effect]]:
        """The share and the reward of the episodes whose first row meets each condition."""
        estimator, whole = (
            self.assessment.pick.estimator,
            self.assessment.sums.logged.episodes.sum(),
        )
        found = self.summed(partial(of_groups, groups, estimator, _usual(self.seen)))
        shares = {key: float(found[key].logged.episodes.sum() / whole) for key in groups}
        return {
            key: (share, self.effect(found[key], reward=True).times(self.log.sign))
            for key, share in shares.items()
        }

    def effect(self, sums: OutcomeSums, reward: bool = False) -> Effect:
        """Where the log cannot carry the verdict's interval, it cannot carry these either."""
        with np.errstate(all="ignore"):
            logged, policy, lift = (m.estimate() for m in (sums.logged, sums.policy, sums.lift))
        if self.assessment.doubts or not sums.lift.is_ample:
            return Effect(logged, Estimate(policy.value), Estimate(lift.value))
        untried = self.assessment.untried(sums.extremes.about(sums.logged.value))
        policy, lift = widened(policy, untried["policy"]), widened(lift, untried["lift"])
        if sums.lead is None:
            return Effect(logged, policy, lift)
        lead, carried = sums.lead.value, self.assessment.carried
        if reward:
            usual = sums.logged.value
            real = stage_gap(lead, carried, sums.policy.value - usual)
            return Effect(
                logged, for_served_policy(policy, real, usual), for_served_policy(lift, real)
            )
        # Nothing tells how far another outcome is flattered, so all of the lead may be real.
        return Effect(logged, *(widened(each, Allowance.towards(lead)) for each in (policy, lift)))

    def summed(self, sums: Callable[[Mapping[str, Scored]], S]) -> S:
        """Over every episode of the log."""
        if len(self.seen) == self.log.size.decisions:
            with np.errstate(all="ignore"):
                return sums(self.sample)
        chunks = self.log.chunks(memory.BATCH // (self.seen.state.shape[1] + 30))
        advance("Judging episodes")
        task = partial(self.scorer.summed, sums, self.sides)
        return reduce(added, stream(self.executor, task, chunks))

    def _fit(self, seen: Decisions, side: Scored, gamma: float) -> CrossFit[ValueModel]:
        def subset(kept: Flags) -> tuple[Decisions, TargetActions]:
            return seen.where(kept), side.actions.where(kept)

        fit = partial(fit_outcome, gamma=gamma, categorical=self.scorer.ratios.categorical)
        return cross_fit(fit, subset, seen.fold, self.executor)


def _by_episode(estimator: MeanEstimator, sides: Mapping[str, Scored]) -> list[pl.DataFrame]:
    """A list, so that adding those of two parts of a log puts one after the other."""
    tables = {name: sides[name].table for name in SIDES if name in sides}
    seen, each = tables["policy"].seen, terms(tables, estimator)
    rows = seen.rows.select(ROW, EPISODE).filter(seen.first)
    baseline, policy = each.get("against", each["logged"]).values, each["policy"].values
    return [rows.with_columns(weight=seen.weight[seen.first], baseline=baseline, policy=policy)]


def _usual(seen: Decisions) -> float:
    return float(seen.weight @ seen.reward / (seen.weight.sum() or 1))
