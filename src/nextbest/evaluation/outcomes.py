"""Sums of any outcome over any groups of episodes, by the verdict's own ratios and folds."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import polars as pl

from nextbest.evaluation.estimators.estimator import MeanEstimator
from nextbest.evaluation.estimators.sums import Mean, Term
from nextbest.evaluation.estimators.table import DecisionTable
from nextbest.evaluation.figures import Allowance
from nextbest.evaluation.scoring import Scored
from nextbest.evaluation.totals import logged_term
from nextbest.evaluation.value_models import ValueModel
from nextbest.models.crossfit import CrossFit

K = TypeVar("K", bound=Hashable)


class Extremes:
    """The lowest and highest of an episode's totals. Adding two gives those of both."""

    def __init__(self, low: float, high: float) -> None:
        self.low, self.high = low, high

    def __add__(self, other: "Extremes") -> "Extremes":
        return Extremes(min(self.low, other.low), max(self.high, other.high))

    def about(self, usual: float) -> Allowance:
        return Allowance(usual - self.low, self.high - usual)


@dataclass(frozen=True)
class OutcomeSums:
    logged: Mean
    policy: Mean
    lift: Mean  # over the other side, or else over the log
    extremes: Extremes
    lead: Mean | None = None  # of the served policy over its stages, where they stand for it


@dataclass(frozen=True)
class OutcomeModel:
    """An outcome other than the reward, with each side's model of its values."""

    outcome: pl.Expr
    gamma: float
    usual: float  # its mean over decisions
    values: Mapping[str, CrossFit[ValueModel]]

    def tables(self, sides: Mapping[str, Scored]) -> dict[str, DecisionTable]:
        return {n: sides[n].earning(self.outcome, self.gamma, v) for n, v in self.values.items()}


def terms(
    tables: Mapping[str, DecisionTable], estimator: MeanEstimator, usual: float = 0.0
) -> dict[str, Term]:
    """Of each side, of the log, and of the lift."""
    found = {name: estimator.term(table) for name, table in tables.items()}
    found["logged"] = logged_term(tables["policy"], usual)
    return found | {"lift": found["policy"] - found.get("against", found["logged"])}


def of_outcomes(
    models: Mapping[str, OutcomeModel], estimator: MeanEstimator, sides: Mapping[str, Scored]
) -> dict[str, OutcomeSums]:
    return {
        name: _summed(model.tables(sides), estimator, model.usual, {None: pl.lit(True)})[None]
        for name, model in models.items()
    }


def of_groups(
    groups: Mapping[K, pl.Expr],
    estimator: MeanEstimator,
    usual: float,
    sides: Mapping[str, Scored],
) -> dict[K, OutcomeSums]:
    return _summed({name: side.table for name, side in sides.items()}, estimator, usual, groups)


def _summed(
    tables: Mapping[str, DecisionTable],
    estimator: MeanEstimator,
    usual: float,
    groups: Mapping[K, pl.Expr],
) -> dict[K, OutcomeSums]:
    seen, own = tables["policy"].seen, terms(tables, estimator, usual)
    extremes = Extremes(own["logged"].values.min(), own["logged"].values.max())
    lead = own["served"] - own["policy"] if "served" in own else None
    found = {}
    for key, member in groups.items():
        flags = seen.rows.with_columns(member.fill_null(False).alias("@own"))["@own"].to_numpy()
        among = flags[seen.first]
        logged = own["logged"].summed(seen, among=among)
        found[key] = OutcomeSums(
            logged=logged,
            policy=own["policy"].summed(seen, among=among),
            lift=own["lift"].summed(seen, logged.by_group, among),
            extremes=extremes,
            lead=lead.summed(seen, logged.by_group, among) if lead else None,
        )
    return found
