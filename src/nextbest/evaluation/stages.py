"""Judging a policy that learned from every episode, by forward validation.

Stages are policies that were learned in the same way from parts of the log. Each is judged on
episodes that it did not learn from, which gives a sound interval for their mean (Luedtke and van
der Laan, 2016). The saved policy's lead over them then moves that interval.

A policy's estimated value on its own episodes is too high, by an amount called its optimism (Efron,
2004). So the lead is measured twice, each time by paired scores.

- On the episodes that both learned from, it is too low by the stage's optimism less the saved
  policy's. That is a lower bound, as long as optimism does not grow with the data.
- On the whole log, the two optimisms cancel if each falls as 1 / n (Akaike, 1974). No known rate is
  faster, and at a slower one this lead is too high. So it is an upper bound.

The first counts only where it is beyond chance. Where the second is, the saved policy has found
something that the stages missed, and their optimism says nothing of its own. The upper bound is
then the lead on the judged episodes, which assumes only that optimism is not below 0.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy.special import ndtri

from nextbest.arrays import Flags, Floats
from nextbest.data.layout import ACTION, EPISODE, PROPENSITY
from nextbest.data.log import Log
from nextbest.evaluation.estimators import MARGINAL_DR
from nextbest.evaluation.intervals import USUAL, Mean, Term
from nextbest.evaluation.nuisances import Nuisances
from nextbest.evaluation.result import Allowance, Estimate
from nextbest.evaluation.target import Target, meets
from nextbest.policy.policy import Policy
from nextbest.significance import USUAL_ERRORS, critical_z


class Stage(NamedTuple):
    """One fold of forward validation."""

    learned: pl.Expr  # whether a row's episode is one that the stage's policy learns from
    judged: pl.Expr  # and one that judges it
    weight: float  # its share of the judged episodes
    policy: Policy | None = None  # if it is learned already, as a candidate that was on trial is


def staged(saved: Target, stages: Sequence[tuple[Stage, Target]]) -> Target:
    """Return the target that stands for a policy which learned from every episode."""
    return replace(
        saved,
        description=f"the earlier stages of {saved.description}",
        stages=tuple((stage.judged, target) for stage, target in stages),
        stands_for=saved,
    )


class Lead(NamedTuple):
    """Bounds on how much more the saved policy earns than its stages."""

    least: float
    most: float

    def allowance(self, stages: Estimate) -> Allowance:
        """Return what turns an estimate of the stages' lift into one of the saved policy's.

        More data is taken to do no harm, unless even the upper bound says that it did. The lower
        end rises only where it is above 0 already, so a lead never makes a verdict `better`.
        """
        if self.most < 0:
            return Allowance(down=-self.most, shift=self.most)
        rise = float(np.clip(self.least, 0, self.most)) * (stages.sign > 0)
        return Allowance(down=-rise, up=self.most, shift=rise)


def lead_over_stages(
    nuisances: Nuisances, target: Target, stages: Sequence[Stage], whole: Log
) -> Lead:
    """Measure the lead on the `whole` log, with the models that were fitted for the `target`."""
    rows, scorer = whole.sample(nuisances.most_rows), nuisances.scorer
    if not nuisances.ratios.estimated:  # an older table, beside a journal, may have no propensities
        lacking = pl.col(PROPENSITY).is_null() & pl.col(ACTION).is_not_null()
        rows = rows.filter(~lacking.any().over(EPISODE))
    decisions, models = scorer.decisions(rows), nuisances.fitted(target)[0]

    def scores(policy: Target) -> Floats:
        table = scorer.table(decisions, scorer.actions(decisions, policy), models)
        return table.term(MARGINAL_DR).values

    def mean(values: Floats, among: Flags) -> Mean:
        plain = np.zeros(len(decisions))
        return Term(values, plain, plain).summed(decisions, among=among & np.isfinite(values))

    def meeting(condition: pl.Expr) -> Flags:
        return meets(decisions.rows, condition)[decisions.first]

    saved = scores(target.served)
    everywhere, least, most = np.ones(len(saved), bool), 0.0, 0.0
    paired = np.full(len(saved), np.nan)  # of each episode, over the stage that it judged
    for stage, (_, policy) in zip(stages, target.stages, strict=True):
        lead = saved - scores(policy)
        least += stage.weight * mean(lead, meeting(stage.learned)).value
        most += stage.weight * mean(lead, everywhere).value
        paired = np.where(meeting(stage.judged), lead, paired)
    judged = mean(paired, everywhere)
    chance = critical_z() * (judged.standard_error or np.inf)
    return Lead(least * (least > chance), max(most, judged.value) if most > chance else most)


def for_selection(standard_error: float, candidates: int) -> Allowance:
    """Return the allowance for a policy that the judged episodes picked from a few fixed ones.

    By Bonferroni's bound, the lower ends of them all hold together at the verdict's level. For two
    single actions, that is the usual two-sided test of their difference.
    """
    errors = -ndtri((1 - USUAL) / max(candidates, 2))
    return Allowance(down=max(float(errors) - USUAL_ERRORS, 0) * standard_error)
