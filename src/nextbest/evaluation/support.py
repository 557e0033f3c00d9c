"""Whether a log can carry an interval at all."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from nextbest.errors import Finding, counted
from nextbest.evaluation import wording
from nextbest.evaluation.facts import Facts
from nextbest.evaluation.intervals import SURE
from nextbest.evaluation.ladder import FEWEST_EFFECTIVE, LIKELY
from nextbest.evaluation.ratios.model import RatioModel
from nextbest.evaluation.totals import Totals

FEWEST_EARNING = 10  # episodes
FEWEST_JUDGING = 20  # units; with fewer, intervals that cluster by them are known to be too short
MOST_UNSUPPORTED = 0.02  # of decisions; a smaller share widens the interval by its worst case
MOST_EXCESS = 0.1  # how far ratios may average from 1 by rounding, or by a model's error


@dataclass(frozen=True)
class Doubt(Finding):
    """A reason to give no interval."""

    growth: float | None = None  # how many times larger a log would remove it, if any would


def unsupported(sums: Totals, side: str, ratios: RatioModel[Any]) -> float:
    """The share of decisions that leave what the log tried, where it is surely above 0."""
    shares, own = [0.0], sums.sides[side]
    if own.unsupported.surely(LIKELY) > 0:
        shares.append(own.unsupported.value)
    # Ratios average below 1 by the share of the policy that the behaviour policy never follows.
    slack = MOST_EXCESS if ratios.estimated else MOST_UNSUPPORTED / 2
    if own.excess.surely(SURE) < -slack * sums.length:
        shares.append(-own.excess.value)
    return min(max(shares) / sums.length, 1.0)


def doubts(sums: Totals, facts: Facts, gaps: dict[str, float], size: float) -> list[Doubt]:
    """`size` is the effective one."""
    ratios, constant = facts.ratios, np.ptp(facts.returns) == 0 and np.ptp(facts.rewards) == 0
    growth = 2 * FEWEST_EFFECTIVE / max(size, 1)
    found = [Doubt("misfit", facts.misfit)] if facts.misfit else []
    for side, gap in gaps.items():
        if gap > MOST_UNSUPPORTED:
            found.append(Doubt("unsupported", wording.leaves(side, gap, ratios.estimated)))
        if (excess := sums.sides[side].excess).surely(SURE) > MOST_EXCESS * sums.length:
            found.append(
                Doubt("too_alike", wording.too_alike(side, 1 + excess.value / sums.length))
            )
    if sums.episodes < FEWEST_EFFECTIVE:
        reason = f"The log has only {counted(sums.episodes, 'episode')}, too few to judge."
        return [Doubt("few_episodes", reason, growth=growth), *found]
    if facts.unit and (facts.units < FEWEST_JUDGING or not sums.logged.is_ample):
        reason = wording.few_units(facts.unit, facts.units, sums.logged.units)
        found.insert(0, Doubt("few_units", reason, growth=2 * FEWEST_JUDGING / sums.logged.units))
    elif (weighed := sums.weighed_size) < FEWEST_EFFECTIVE:
        reason = wording.few_weights(weighed, sums.episodes)
        found.insert(0, Doubt("few_weights", reason, growth=growth))
    elif size < FEWEST_EFFECTIVE:
        reason = wording.lopsided(size, sums.episodes)
        found.append(Doubt("lopsided", reason, growth=growth if size > 1 else None))
    if sums.differs() and constant:
        reason = "Every episode earned the same, so no action shows an effect."
        found.append(Doubt("constant", reason))
    elif sums.differs() and sums.earning < FEWEST_EARNING:
        reason = f"Only {counted(sums.earning, 'episode')} earned anything, too few to judge."
        found.append(Doubt("few_rewards", reason, growth=3 * FEWEST_EARNING / max(sums.earning, 1)))
    return found
