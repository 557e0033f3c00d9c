"""From sums to a verdict."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from nextbest.evaluation import support, wording
from nextbest.evaluation.ladder import FEWEST_SHOWN, Pick, pick_estimator
from nextbest.evaluation.nuisances import return_bounds
from nextbest.evaluation.ratios.model import RatioModel
from nextbest.evaluation.result import Estimate, Evaluation, Verdict
from nextbest.evaluation.support import MOST_UNSUPPORTED, Doubt
from nextbest.evaluation.totals import Totals
from nextbest.logs.log import Log
from nextbest.models.decisions import Decisions
from nextbest.tables.layout import ACTION, REWARD

POWER = (2.8 / 1.96) ** 2  # a log this many times the bare minimum settles it four times in five
VERDICTS: dict[int, Verdict] = {1: "better", -1: "worse", 0: "unclear"}


@dataclass(frozen=True)
class Facts:
    """What a verdict takes from the log beside the sums."""

    gamma: float
    longest: int
    cut_off: int
    rewards: tuple[float, float]  # the lowest and highest of a decision
    returns: tuple[float, float]  # the same of an episode, in the sample
    ratios: RatioModel[Any]
    sign: int = 1  # -1 where the reward was turned over to be maximised

    @property
    def bounds(self) -> tuple[float, float]:
        return return_bounds(*self.rewards, self.longest, self.gamma)


def facts_of(log: Log, ratios: RatioModel[Any], sample: Decisions, gamma: float) -> Facts:
    rewards = log.parts.extremes(pl.col(REWARD).filter(pl.col(ACTION).is_not_null()))
    returns = sample.per_episode(gamma**sample.step * sample.reward)
    cut_off = log.size.episodes - log.size.terminal
    ends = returns.min(), returns.max()
    return Facts(gamma, log.size.longest, cut_off, rewards, ends, ratios, log.sign)


def conclude(sums: Totals, facts: Facts) -> Evaluation:
    ratios, logged = facts.ratios, sums.logged.estimate()
    pick = pick_estimator(sums, facts.longest == 1, ratios.estimated)
    size = sums.effective_size(pick.estimator)
    gaps = {side: support.unsupported(sums, side, ratios) for side in sums.sides}
    constant = np.ptp(facts.returns) == 0 and np.ptp(facts.rewards) == 0
    doubts = support.doubts(sums, ratios, gaps, size, bool(constant))
    figures = _figures(sums, facts, pick, gaps)
    if doubts:
        figures = {name: Estimate(found.value) for name, found in figures.items()}
    lift, estimates = figures["lift"], _estimates(sums, doubts)
    estimates[pick.estimator.name] = figures["policy"]

    objections = _objections(sums, pick, lift, figures["policy"], facts.bounds)
    verdict = "unclear" if objections else VERDICTS[lift.sign]
    more = None if objections else _more_episodes(sums.episodes, lift, doubts)
    logged = logged.times(sign := facts.sign)
    figures, estimates = (
        {n: e.times(sign) for n, e in each.items()} for each in (figures, estimates)
    )
    lift = figures["lift"]
    reasons = [*(doubt.reason for doubt in doubts), *objections]
    reason = reasons[0] if reasons else wording.finding(lift, "against" in figures)
    reason += wording.settling(more)
    warnings = [reason, *reasons[1:]] if verdict == "unclear" else []
    if not objections:
        warnings += [wording.overruled(bolder, pick.estimator) for bolder in pick.overruled]
    warnings += [wording.STRAINED] * pick.strained
    warnings += [wording.gap(s, gap) for s, gap in gaps.items() if 0 < gap <= MOST_UNSUPPORTED]
    warnings += wording.out_of_range(estimates, sorted(sign * end for end in facts.bounds))
    warnings += wording.cautions(ratios.estimated, facts.cut_off, sums.episodes)
    assumptions = wording.assumptions(ratios.estimated, pick.estimator, facts.gamma, facts.longest)
    return Evaluation(
        verdict=verdict,
        logged=logged if sums.episodes >= FEWEST_SHOWN else Estimate(logged.value),
        policy=figures["policy"],
        lift=lift,
        estimator=pick.estimator.name,
        estimates=estimates,
        episodes=sums.episodes,
        effective_sample_size=size,
        warnings=[*warnings, *ratios.warnings],
        reason=reason,
        more_episodes=more,
        against=figures.get("against"),
        unsupported=gaps["policy"],
        propensities="estimated" if ratios.estimated else "logged",
        gamma=facts.gamma,
        assumptions=[*assumptions, *ratios.assumptions],
        minimize=sign < 0,
    )


def _figures(sums: Totals, facts: Facts, pick: Pick, gaps: dict[str, float]) -> dict[str, Estimate]:
    """The lift and each side's value, with room for all that is not noise."""
    # What the log never tried may earn as little, or as much, as anything in it.
    usual = sums.logged.value
    span = np.abs(np.array(facts.returns) - usual) * sums.length
    room = {side: gap * span for side, gap in gaps.items()}
    room["lift"] = sums.differs() * (room["policy"] + room.get("against", np.zeros(2))[::-1])
    for name in ("policy", "lift"):
        room[name] = room[name] + np.maximum([-pick.bias, pick.bias], 0)
    figures = {}
    for name, (down, up) in room.items():
        by_estimator = sums.lifts if name == "lift" else sums.sides[name].estimates
        found = figures[name] = by_estimator[pick.estimator].estimate()
        if found.low is not None and found.high is not None:
            figures[name] = Estimate(found.value, float(found.low - down), float(found.high + up))
    return figures


def _estimates(sums: Totals, doubts: list[Doubt]) -> dict[str, Estimate]:
    """The policy's value by each estimator, with an interval only where that can be trusted."""
    biased = any(doubt.growth is None for doubt in doubts) or sums.earning < support.FEWEST_EARNING
    estimates = {}
    for each, own in sums.sides["policy"].estimates.items():
        found, enough = own.estimate(), sums.effective_size(each, ["policy"]) >= FEWEST_SHOWN
        trusted = each.has_interval and enough and not biased
        estimates[each.name] = found if trusted else Estimate(found.value)
    return estimates


def _objections(
    sums: Totals, pick: Pick, lift: Estimate, value: Estimate, bounds: tuple[float, float]
) -> list[str]:
    """Reasons to withhold the verdict that the interval alone would give."""
    found = []
    for bolder in pick.overruled:
        other = sums.lifts[bolder].value
        if not lift.sign or np.sign(other) != lift.sign:
            found.append(wording.disagreement(bolder, other, pick.estimator, lift.value or 0))
    if lift.sign and ((value.low or 0) > bounds[1] or (value.high or 0) < bounds[0]):
        found.append("The estimate lies outside what the logged rewards allow.")
    return found


def _more_episodes(episodes: int, lift: Estimate, doubts: list[Doubt]) -> int | None:
    """To two figures, if the lift is what it seems. None where more of the same cannot help."""
    if doubts:
        growth = max(doubt.growth or math.inf for doubt in doubts)
    elif lift.value and lift.low is not None and lift.high is not None and not lift.sign:
        half_width = lift.value - lift.low if lift.value > 0 else lift.high - lift.value
        growth = POWER * min(half_width / abs(lift.value), 1e3) ** 2
    else:
        return None
    return math.ceil(float(f"{episodes * (growth - 1):.2g}")) if growth < 1e6 else None
