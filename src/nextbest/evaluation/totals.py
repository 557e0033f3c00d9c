"""All that a verdict keeps of a log."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np

from nextbest.arrays import Floats
from nextbest.evaluation.estimators.doubly_robust import DR, MarginalDR, TwoStepDR
from nextbest.evaluation.estimators.estimator import Estimator, MeanEstimator, Sums
from nextbest.evaluation.estimators.registry import ESTIMATORS, LADDER
from nextbest.evaluation.estimators.sums import Mean, Term
from nextbest.evaluation.estimators.table import DecisionTable, arriving
from nextbest.evaluation.scoring import Scored

SIDES = ("policy", "against")


@dataclass(frozen=True)
class PolicyTotals:
    estimates: dict[Estimator, Sums]
    spreads: dict[Estimator, Floats]  # the discounted sums of 1, the weights and their squares
    # These two are 0 on average, where the log covers the policy and its propensities are right.
    excess: Mean  # of the ratios, over 1
    unsupported: Mean
    narrower: dict[int, Mean]  # what each halving of an amount's window adds, from none on

    @classmethod
    def of(cls, table: DecisionTable) -> Self:
        seen, ones = table.seen, np.ones(len(table.seen))
        ratio, unsupported = table.predictions.ratio, table.predictions.unsupported

        def spread(weights: Floats) -> Floats:
            return np.array([table.discount @ (seen.weight * weights) ** n for n in range(3)])

        return cls(
            {each: each.sums(table) for each in ESTIMATORS},
            {each: spread(each.weights(table)) for each in ESTIMATORS},
            Term(seen.per_episode(ratio - 1), ratio, ones).summed(seen),
            Term(seen.per_episode(unsupported), unsupported, ones).summed(seen),
            {halvings: term.summed(seen) for halvings, term in enumerate(_narrower(table))},
        )


def _narrower(table: DecisionTable) -> Iterator[Term]:
    """Each window's weights average 1, so the state's value only steadies the difference."""
    seen, own = table.seen, table.predictions
    if own.narrower is None:
        return
    arrived = table.discount * arriving(seen, table.cumulative_ratio * own.tilt)
    advantage = table.td_error + own.taken - own.value
    for change in own.narrower.T:
        yield Term(seen.per_episode(arrived * change * advantage), arrived * change, advantage)


@dataclass(frozen=True)
class Totals:
    """`added` gives those of two parts of a log together."""

    episodes: int
    decisions: int
    earning: int  # episodes that returned anything but 0
    logged: Mean
    sides: dict[str, PolicyTotals]  # by SIDES
    lifts: dict[MeanEstimator, Mean]  # over the other side, or else over the log
    gaps: dict[MeanEstimator, Mean]  # an estimator's lift, less that of the next bolder one
    leads: dict[MeanEstimator, Mean]  # of the served policy over its stages, if they stand for it
    squares: float  # of the episodes' sampling weights

    @property
    def weighed_size(self) -> float:
        """Kish's effective number of episodes, by their sampling weights alone."""
        return float(self.logged.episodes.sum() ** 2 / (self.squares or 1))

    @property
    def length(self) -> float:
        """An episode's mean number of decisions."""
        return self.decisions / self.episodes

    def differs(self) -> bool:
        """Whether the two sides ever weigh a decision differently."""
        return bool(self.lifts[DR()].weights.max() > 1e-6)

    def effective_size(self, estimator: Estimator, sides: Sequence[str] = ()) -> float:
        """Kish's (sum w)^2 / sum w^2 over decisions, as episodes, for the poorest of the sides."""
        spreads = [self.sides[side].spreads[estimator] for side in sides or self.sides]
        count, total, squares = np.transpose(spreads)
        size = np.min(self.episodes * (total / count) * (total / squares))
        return float(size) if np.isfinite(size) else 0.0


def logged_term(table: DecisionTable, usual_reward: float = 0.0) -> Term:
    """What each episode really returned."""
    seen, discount = table.seen, table.discount
    return Term(seen.per_episode(discount * seen.reward), discount, seen.reward - usual_reward)


def add_up(usual_reward: float, scored: Mapping[str, Scored]) -> Totals:
    own, *other = tables = [scored[side].table for side in SIDES if side in scored]
    seen, returns = own.seen, logged_term(own, usual_reward)
    logged = returns.summed(seen)
    lifts = {
        each: each.term(own) - (each.term(other[0]) if other else returns)
        for each in (*LADDER, TwoStepDR())
    }
    rungs = (*pairwise(LADDER), (MarginalDR(), TwoStepDR()))
    return Totals(
        episodes=len(returns.values),
        decisions=len(seen),
        earning=int(np.count_nonzero(returns.values)),
        logged=logged,
        sides={side: PolicyTotals.of(table) for side, table in zip(SIDES, tables, strict=False)},
        lifts={each: lifts[each].summed(seen, logged.by_group) for each in LADDER},
        gaps={
            safer: (lifts[safer] - lifts[bolder]).summed(seen, logged.by_group)
            for bolder, safer in rungs
        },
        leads={
            each: (each.term(scored["served"].table) - each.term(own)).summed(seen, logged.by_group)
            for each in LADDER
            if "served" in scored
        },
        squares=float((seen.weight[seen.first] ** 2).sum()),
    )
