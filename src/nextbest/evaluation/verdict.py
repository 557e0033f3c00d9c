"""From sums to a verdict: which estimator speaks, and when the log cannot tell."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import polars as pl

from nextbest.errors import counted
from nextbest.evaluation import wording
from nextbest.evaluation.decisions import Decisions
from nextbest.evaluation.intervals import SURE
from nextbest.evaluation.lens import Lens
from nextbest.evaluation.models import return_bounds
from nextbest.evaluation.result import Estimate, Evaluation, Verdict
from nextbest.evaluation.tally import LADDER, Tally
from nextbest.logs.layout import ACTION, REWARD
from nextbest.logs.log import Log

FEWEST_EFFECTIVE = 30  # episodes, for a verdict
FEWEST_SHOWN = 5  # the same, for the interval of an estimator that does not decide
FEWEST_EARNING = 10
MOST_UNSUPPORTED = 0.02  # of decisions; a smaller share widens the interval by its worst case
MOST_EXCESS = 0.1  # how far the ratios may average from 1, where no gap in the log explains it
POWER = (2.8 / 1.96) ** 2  # an interval that just excludes 0 does so four times in five
VERDICTS: dict[int, Verdict] = {1: "better", -1: "worse", 0: "unclear"}


@dataclass(frozen=True)
class Facts:
    """What a verdict takes from the log beside the sums."""

    gamma: float
    longest: int
    cut_off: int
    rewards: tuple[float, float]  # the lowest and highest of a decision
    returns: tuple[float, float]  # the same of an episode, in the sample
    lens: Lens


@dataclass(frozen=True)
class Doubt:
    """A reason to give no interval."""

    reason: str
    growth: float | None = None  # how many times larger a log would remove it


def facts_of(log: Log, lens: Lens, sample: Decisions, gamma: float) -> Facts:
    reward = pl.col(REWARD).filter(pl.col(ACTION).is_not_null())
    ends = log.parts.select(reward.min().alias("low"), reward.max().alias("high"))
    rewards = ends.select(pl.min("low"), pl.max("high")).row(0)
    returns = sample.per_episode(gamma**sample.step * sample.reward)
    cut_off = log.size.episodes - log.size.terminal
    return Facts(gamma, log.size.longest, cut_off, rewards, (returns.min(), returns.max()), lens)


def conclude(sums: Tally, facts: Facts) -> Evaluation:
    estimator, overruled = choose_estimator(sums, facts)
    logged, estimates = sums.mean("logged"), _estimates(sums)
    gaps = {side: _unsupported(sums, side, facts) for side in sums.sides}
    values = {side: sums.mean(f"{side} {estimator}") for side in sums.sides}
    lift = sums.mean(f"lift {estimator}")
    size = min(sums.effective_size(side, estimator) for side in sums.sides)
    doubts = _doubts(sums, facts, gaps, size)

    # What the log never tried may earn as little, or as much, as anything in it.
    worst, best = (abs(end - (logged.value or 0)) * sums.length for end in facts.returns)
    values = {s: _widened(values[s], gaps[s] * worst, gaps[s] * best) for s in values}
    own, other = gaps["policy"], gaps.get("against", 0)
    rounding = 1e-9 * max(map(abs, facts.returns))
    if sums.differs():
        lift = _widened(lift, own * worst + other * best, own * best + other * worst)
    lift = _widened(lift, rounding, rounding)
    if doubts or lift.low is None:
        lift, values = Estimate(lift.value), {s: Estimate(values[s].value) for s in values}
        estimates = {name: Estimate(found.value) for name, found in estimates.items()} | (
            {} if facts.lens.misfit or own > MOST_UNSUPPORTED else estimates
        )
    estimates[estimator] = values["policy"]

    bounds = return_bounds(*facts.rewards, facts.longest, facts.gamma)
    objections = _objections(sums, estimator, overruled, lift, values["policy"], bounds)
    verdict = "unclear" if objections else VERDICTS[lift.sign]
    more = _more_episodes(sums.episodes, lift, doubts) if not lift.sign else None
    reasons = [doubt.reason for doubt in doubts] + objections
    reason = reasons[0] if reasons else wording.finding(lift, "against" in values)
    reason += wording.settling(more)
    warnings = [reason, *reasons[1:]] if verdict == "unclear" else []
    warnings += [wording.overruled(name, estimator) for name in overruled if not objections]
    warnings += [wording.gap(s, gap) for s, gap in gaps.items() if 0 < gap <= MOST_UNSUPPORTED]
    warnings += wording.out_of_range(estimates, bounds)
    warnings += wording.cautions(facts.lens.estimated, facts.cut_off, sums.episodes)
    return Evaluation(
        verdict=verdict,
        logged=logged if sums.episodes >= FEWEST_SHOWN else Estimate(logged.value),
        policy=values["policy"],
        lift=lift,
        estimator=estimator,
        estimates=estimates,
        episodes=sums.episodes,
        effective_sample_size=size,
        warnings=[*warnings, *facts.lens.warnings],
        reason=reason,
        more_episodes=more,
        against=values.get("against"),
        unsupported=own,
        propensities="estimated" if facts.lens.estimated else "logged",
        gamma=facts.gamma,
        assumptions=[
            *wording.assumptions(facts.lens.estimated, estimator, facts.gamma, facts.longest),
            *facts.lens.assumptions,
        ],
    )


def choose_estimator(sums: Tally, facts: Facts) -> tuple[str, list[str]]:
    """The first of the ladder that the next does not contradict, and those that were passed over.

    The rule never looks at which way an estimate points. With one step, marginal DR is DR.
    IPS has no model to make up for estimated propensities, so it then overrules nothing.
    """
    ladder = LADDER[facts.longest == 1 : 2 if facts.lens.estimated else None]
    overruled = []
    for bolder, safer in pairwise(ladder):
        size = min(sums.effective_size(side, safer) for side in sums.sides)
        gap = _widened(sums.mean(f"gap {bolder}", SURE), *[1e-9 * max(map(abs, facts.returns))] * 2)
        if size < FEWEST_SHOWN or not gap.sign:
            return bolder, overruled
        overruled.append(bolder)
    return ladder[-1], overruled


def _estimates(sums: Tally) -> dict[str, Estimate]:
    found = {name: sums.mean(f"policy {name}") for name in LADDER} | sums.self_normalised()
    for name, estimate in found.items():
        if sums.effective_size("policy", name) < FEWEST_SHOWN:
            found[name] = Estimate(estimate.value)
    # A model's own spread says nothing of its bias, so its value has no interval.
    found["fqe"] = Estimate(sums.mean("policy fqe").value)
    return {name: found[name] for name in wording.ESTIMATORS}


def _unsupported(sums: Tally, side: str, facts: Facts) -> float:
    """The share of decisions that leave what the log tried, where it is surely above 0."""
    rare, excess = sums.mean(f"{side} unsupported", 0.99), sums.mean(f"{side} excess", SURE)
    shares = [rare.value if rare.sign > 0 and rare.value else 0.0]
    # Ratios average below 1 by the share of the policy that the logging rule never follows.
    slack = MOST_EXCESS if facts.lens.estimated else MOST_UNSUPPORTED / 2
    if excess.value and excess.high is not None and excess.high < -slack * sums.length:
        shares.append(-excess.value)
    return min(max(shares) / sums.length, 1.0)


def _doubts(sums: Tally, facts: Facts, gaps: dict[str, float], size: float) -> list[Doubt]:
    doubts = []
    if sums.episodes < FEWEST_EFFECTIVE:
        reason = f"The log has only {counted(sums.episodes, 'episode')}, too few to judge."
        doubts.append(Doubt(reason, 2 * FEWEST_EFFECTIVE / max(size, 1)))
    if facts.lens.misfit:
        doubts.append(Doubt(facts.lens.misfit))
    for side, gap in gaps.items():
        if gap > MOST_UNSUPPORTED:
            doubts.append(Doubt(wording.leaves(side, gap, facts.lens.estimated)))
        excess = sums.mean(f"{side} excess", SURE)
        if excess.value and (excess.low or 0) > MOST_EXCESS * sums.length:
            doubts.append(Doubt(wording.too_alike(side, 1 + excess.value / sums.length)))
    if size < FEWEST_EFFECTIVE <= sums.episodes:
        growth = 2 * FEWEST_EFFECTIVE / max(size, 1)
        doubts.append(Doubt(wording.lopsided(size, sums.episodes), growth))
    if sums.differs() and sums.episodes >= FEWEST_EFFECTIVE:
        if sums.earning < FEWEST_EARNING:
            reason = f"Only {counted(sums.earning, 'episode')} earned anything, too few to judge."
            doubts.append(Doubt(reason, 3 * FEWEST_EARNING / max(sums.earning, 1)))
        elif facts.returns[0] == facts.returns[1] and facts.rewards[0] == facts.rewards[1]:
            doubts.append(Doubt("Every episode earned the same, so no action shows an effect."))
    return doubts


def _objections(
    sums: Tally,
    estimator: str,
    overruled: list[str],
    lift: Estimate,
    value: Estimate,
    bounds: tuple[float, float],
) -> list[str]:
    """Reasons to withhold the verdict that the interval alone would give."""
    found = []
    for name in overruled:
        other = sums.mean(f"lift {name}").value or 0
        if not lift.sign or np.sign(other) != lift.sign:
            found.append(wording.disagreement(name, other, estimator, lift.value or 0))
    if lift.sign and ((value.low or 0) > bounds[1] or (value.high or 0) < bounds[0]):
        found.append("The estimate lies outside what the logged rewards allow.")
    return found


def _widened(estimate: Estimate, down: float, up: float) -> Estimate:
    if estimate.low is None or estimate.high is None:
        return estimate
    return replace(estimate, low=float(estimate.low - down), high=float(estimate.high + up))


def _more_episodes(episodes: int, lift: Estimate, doubts: list[Doubt]) -> int | None:
    """To two figures, if the lift is what it seems. None where more of the same cannot help."""
    if doubts:
        if any(doubt.growth is None for doubt in doubts):
            return None
        growth = max(doubt.growth or 0 for doubt in doubts)
    elif lift.value and lift.low is not None and lift.high is not None:
        reach = lift.value - lift.low if lift.value > 0 else lift.high - lift.value
        growth = POWER * min(reach / abs(lift.value), 1e3) ** 2
    else:
        return None
    return math.ceil(float(f"{episodes * (growth - 1):.2g}")) if growth < 1e6 else None
