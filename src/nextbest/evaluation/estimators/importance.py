"""Estimators that reweigh the logged rewards. rho_t is the product of ratios up to step t."""

from nextbest.evaluation.estimators.estimator import Estimator, MeanEstimator
from nextbest.evaluation.estimators.sums import NormalisedMean, Term
from nextbest.evaluation.estimators.table import DecisionTable


class IPS(MeanEstimator):
    """Per-decision importance sampling (Precup and others, 2000): sum_t gamma^t rho_t r_t."""

    name, title = "ips", "importance sampling"
    method = "Reweighs what the log earned. Needs no model, but is noisy."

    def term(self, table: DecisionTable) -> Term:
        seen, weights = table.seen, table.tilted_discount * table.cumulative_ratio
        return Term(seen.per_episode(weights * seen.reward), weights, seen.reward)


class SNIPS(Estimator):
    """IPS with each step's rho_t divided by its mean (Precup and others, 2000)."""

    name, title = "snips", "self-normalised importance sampling"
    method = "The same, steadied by making the weights average 1."

    def sums(self, table: DecisionTable) -> NormalisedMean:
        return NormalisedMean.of(table, table.cumulative_ratio * table.discount * table.seen.reward)
