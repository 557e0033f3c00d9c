"""The rule that says which estimator decides. It never looks at which way an estimate points."""

from dataclasses import dataclass
from itertools import pairwise

from nextbest.evaluation.estimators.doubly_robust import MarginalDR, TwoStepDR
from nextbest.evaluation.estimators.estimator import MeanEstimator
from nextbest.evaluation.estimators.registry import LADDER
from nextbest.evaluation.intervals import SURE
from nextbest.evaluation.totals import Totals

FEWEST_EFFECTIVE = 30  # episodes, for a verdict
FEWEST_SHOWN = 5  # the same, for an estimator to have an interval or contradict another
ONE_ERROR, LIKELY = 0.68, 0.99  # levels of intervals

# One more exact ratio removes only part of marginal DR's bias, so the gap that it opens counts
# several times. If each further ratio removed half of what is left, the bias would be twice the
# gap. Where the gap is beyond doubt, the memory is taken to be longer: a quarter for each ratio.
SUSPECTED_BIAS, SHOWN_BIAS = 2, 4


@dataclass(frozen=True)
class Pick:
    estimator: MeanEstimator
    overruled: tuple[MeanEstimator, ...] = ()
    bias: float = 0.0  # how far off the estimate may be beside its noise, and which way
    strained: bool = False  # its assumption fails, but no other estimator has enough to go on


def pick_estimator(sums: Totals, one_step: bool, estimated: bool) -> Pick:
    """The first of the ladder that the next does not contradict.

    With one step, marginal DR is DR. IPS has no model to make up for estimated propensities,
    so it then overrules nothing.
    """
    ladder = LADDER[one_step : 2 if estimated else None]
    for rung, (bolder, safer) in enumerate(pairwise(ladder)):
        size = sums.effective_size(safer)
        if size >= FEWEST_SHOWN and sums.gaps[safer].surely(SURE):
            continue
        if bolder != MarginalDR():
            return Pick(bolder, ladder[:rung])
        gap = sums.gaps[TwoStepDR()]
        if not gap.surely(LIKELY):
            return Pick(bolder, bias=SUSPECTED_BIAS * gap.surely(ONE_ERROR))
        if size < FEWEST_EFFECTIVE:
            return Pick(bolder, bias=SHOWN_BIAS * gap.value, strained=True)
    return Pick(ladder[-1], ladder[:-1])
