"""The rule that says which estimator decides. It never looks at which way an estimate points."""

from dataclasses import dataclass
from itertools import pairwise

from nextbest.evaluation.intervals import SURE
from nextbest.evaluation.totals import LADDER, Totals

FEWEST_EFFECTIVE = 30  # episodes, for a verdict
FEWEST_SHOWN = 5  # the same, for an estimator to have an interval or contradict another
ONE_ERROR, LIKELY = 0.68, 0.99  # levels of intervals


@dataclass(frozen=True)
class Pick:
    estimator: str
    overruled: tuple[str, ...] = ()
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
        if size >= FEWEST_SHOWN and sums.surely(f"gap {safer}", SURE):
            continue
        if bolder != "marginal_dr":
            return Pick(bolder, ladder[:rung])
        # One more exact ratio removes only part of any bias, so the gap counts several times.
        if not sums.surely("gap deeper", LIKELY):
            return Pick(bolder, bias=2 * sums.surely("gap deeper", ONE_ERROR))
        if size < FEWEST_EFFECTIVE:
            return Pick(bolder, bias=4 * (sums.mean("gap deeper").value or 0), strained=True)
    return Pick(ladder[-1], ladder[:-1])
