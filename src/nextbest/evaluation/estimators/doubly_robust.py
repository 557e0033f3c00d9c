"""Estimators that start from the value model, and correct it by weighted errors.

Each is V(s_0) + sum_t gamma^t weight_t (r_t + gamma V(s_t+1) - Q(s_t, a_t)), for its own weight.
"""

import numpy as np

from nextbest.arrays import Floats
from nextbest.evaluation.estimators.estimator import Estimator, MeanEstimator
from nextbest.evaluation.estimators.sums import NormalisedMean, Term
from nextbest.evaluation.estimators.table import DecisionTable, arriving


def corrected(table: DecisionTable, weights: Floats) -> Term:
    """`weights` include the discount."""
    seen, start = table.seen, table.predictions.value[table.seen.first]
    return Term(start + seen.per_episode(weights * table.td_error), weights, table.td_error)


class FQE(MeanEstimator):
    """Fitted Q evaluation (Le and others, 2019): the weight is 0."""

    name, title = "fqe", "fitted Q evaluation"
    method = "A model's word alone. It has no interval and never decides."
    has_interval = False  # a model's own spread says nothing of its bias

    def term(self, table: DecisionTable) -> Term:
        return corrected(table, np.zeros(len(table.seen)))


class DR(MeanEstimator):
    """Jiang and Li (2016): the weight is the product of the episode's ratios so far."""

    name, title = "dr", "doubly robust"
    method = "The model, corrected by the reweighed log."

    def term(self, table: DecisionTable) -> Term:
        return corrected(table, table.tilted_discount * table.cumulative_ratio)


class WDR(Estimator):
    """Thomas and Brunskill (2016): DR with each step's weights divided by their mean."""

    name, title = "wdr", "weighted doubly robust"
    method = "The same, steadied by making the weights average 1."

    def sums(self, table: DecisionTable) -> NormalisedMean:
        weights = table.cumulative_ratio * table.discount * table.predictions.tilt
        return NormalisedMean.of(table, weights * table.td_error, table.predictions.value)


class MarginalDR(MeanEstimator):
    """Kallus and Uehara (2020): the weight is the state ratio times this decision's own ratio."""

    name, title = "marginal_dr", "marginal doubly robust"
    method = "The same, with weights that follow states and not whole histories."

    def term(self, table: DecisionTable) -> Term:
        return corrected(table, table.tilted_discount * table.marginal_ratio)

    def weights(self, table: DecisionTable) -> Floats:
        return table.marginal_ratio


class TwoStepDR(MeanEstimator):
    """Marginal DR with one more ratio kept as it is: a check that long episodes can afford."""

    name, title = "two_step_dr", "two-step doubly robust"

    def term(self, table: DecisionTable) -> Term:
        before = arriving(table.seen, table.marginal_ratio)
        return corrected(table, table.tilted_discount * before * table.predictions.ratio)
