"""Sums of any outcome over any groups of episodes, by the verdict's own ratios and folds."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import polars as pl

from nextbest.evaluation.estimators.estimator import MeanEstimator
from nextbest.evaluation.estimators.sums import Mean
from nextbest.evaluation.estimators.table import DecisionTable
from nextbest.evaluation.nuisances import ValueModel
from nextbest.evaluation.scoring import Scored
from nextbest.evaluation.totals import logged_term
from nextbest.models.crossfit import CrossFit


@dataclass(frozen=True)
class OutcomeSums:
    logged: Mean
    policy: Mean
    lift: Mean  # over the other side, or else over the log


@dataclass(frozen=True)
class OutcomeModel:
    """An outcome other than the reward, with each side's model of its values."""

    outcome: pl.Expr
    gamma: float
    usual: float  # its mean over decisions
    values: Mapping[str, CrossFit[ValueModel]]

    def tables(self, sides: Mapping[str, Scored]) -> dict[str, DecisionTable]:
        return {n: sides[n].earning(self.outcome, self.gamma, v) for n, v in self.values.items()}


def of_outcomes(
    models: Mapping[str, OutcomeModel], estimator: MeanEstimator, sides: Mapping[str, Scored]
) -> dict[str, OutcomeSums]:
    return {
        name: _summed(model.tables(sides), estimator, model.usual, {None: pl.lit(True)})[None]
        for name, model in models.items()
    }


def of_groups(
    groups: Mapping[Hashable, pl.Expr],
    estimator: MeanEstimator,
    usual: float,
    sides: Mapping[str, Scored],
) -> dict[Hashable, OutcomeSums]:
    return _summed({name: side.table for name, side in sides.items()}, estimator, usual, groups)


def _summed(
    tables: Mapping[str, DecisionTable],
    estimator: MeanEstimator,
    usual: float,
    groups: Mapping[Hashable, pl.Expr],
) -> dict[Hashable, OutcomeSums]:
    seen, logged = tables["policy"].seen, logged_term(tables["policy"], usual)
    policy = estimator.term(tables["policy"])
    lift = policy - (estimator.term(tables["against"]) if "against" in tables else logged)
    found = {}
    for key, member in groups.items():
        flags = seen.rows.with_columns(member.fill_null(False).alias("@own"))["@own"].to_numpy()
        among = flags[seen.first]
        returns = logged.summed(seen, among=among)
        found[key] = OutcomeSums(
            returns, policy.summed(seen, among=among), lift.summed(seen, returns.by_group, among)
        )
    return found
