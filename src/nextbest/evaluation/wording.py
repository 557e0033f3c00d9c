"""A verdict's sentences, for readers who know their table and not the statistics."""

import math
from collections.abc import Mapping, Sequence

from nextbest.errors import counted
from nextbest.evaluation.estimators.doubly_robust import MarginalDR
from nextbest.evaluation.estimators.estimator import Estimator
from nextbest.evaluation.estimators.registry import ESTIMATORS
from nextbest.evaluation.result import Estimate

TITLES = {each.name: each.title for each in ESTIMATORS}
STRAINED = (
    "The estimate moves when it follows episodes further back, so the rows may hide something "
    "from earlier in the episode. The interval was widened to allow for that."
)
NAMES = {"policy": "the policy", "against": "the other run"}


def figure(value: float | None, beside: Estimate | None = None, sign: str = "") -> str:
    """A number with the digits that the interval `beside` it can vouch for."""
    if value is None:
        return "unknown"
    unit = abs(value) / 10
    if beside and beside.low is not None and beside.high is not None:
        unit = max((beside.high - beside.low) / 2, abs(value) / 1e4)
    if unit < 1e-8 or abs(value) >= 1e15:
        return f"{value:{sign}.3g}" if abs(value) > 1e-8 else "0"
    return f"{value:{sign}z,.{max(0, 1 - math.floor(math.log10(unit)))}f}"


def span(found: Estimate, sign: str = "") -> str:
    if found.low is None or found.high is None:
        return "no interval"
    return f"{figure(found.low, found, sign)} to {figure(found.high, found, sign)}"


def percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.095 else f"{100 * share:.2g}%"


def finding(lift: Estimate, against: bool) -> str:
    other = "the other run" if against else "the old rule"
    if lift.value is None or lift.low is None or lift.high is None:
        return "The weights are too extreme for any estimate to be worked out."
    ends = span(lift, "+")
    if not lift.sign:
        return f"The log cannot tell the policy from {other}: the lift's interval, {ends}, holds 0."
    way = "more" if lift.sign > 0 else "less"
    amount = figure(abs(lift.value), lift)
    return f"The policy earns about {amount} {way} per episode than {other} (95% interval {ends})."


def settling(more: int | None) -> str:
    return f" Roughly {counted(more, 'more episode')} might settle it." if more else ""


def leaves(side: str, share: float, estimated: bool) -> str:
    other = "" if estimated else " If the log did try them, its propensities are too high."
    return (
        f"{_untried(side, share)}, so that part of the estimate rests on a model's word. "
        f"Try those actions on a small share of decisions first.{other}"
    )


def gap(side: str, share: float) -> str:
    return f"{_untried(side, share)}. The interval allows for the worst and best that the log saw."


def _untried(side: str, share: float) -> str:
    return (
        f"In {percent(share)} of rows {NAMES[side]} picks an action that the log never or hardly "
        "ever took in such states"
    )


def too_alike(side: str, times: float) -> str:
    return (
        f"The log agrees with {NAMES[side]} {times:.2f} times as often as its propensities allow. "
        "Either they are too low, or the choices were made knowing the logged action."
    )


def lopsided(size: float, episodes: int) -> str:
    return (
        f"A few episodes carry the weight: the log seldom acts as the policy would, so its "
        f"{episodes:,} episodes count as about {size:,.0f} (the effective sample size)."
    )


def disagreement(bolder: Estimator, its: float, safer: Estimator, own: float) -> str:
    return (
        f"The estimators disagree: the lift is {figure(its, sign='+')} by {bolder.title} "
        f"and {figure(own, sign='+')} by {safer.title}. {_cause(bolder)}"
    )


def overruled(bolder: Estimator, safer: Estimator) -> str:
    return (
        f"The {bolder.title} estimate disagrees with the {safer.title} one, which "
        f"assumes less and was used instead. {_cause(bolder)}"
    )


def _cause(bolder: Estimator) -> str:
    if bolder == MarginalDR():
        return "The rows may hide something from earlier in the episode."
    return "A column may have been recorded after the action; leave it out with --ignore."


def out_of_range(estimates: Mapping[str, Estimate], bounds: Sequence[float]) -> list[str]:
    low, high = bounds
    slack = 1e-6 * max(abs(low), abs(high))
    wild = [
        f"{name} ({figure(found.value)})"
        for name, found in estimates.items()
        if found.value is not None and not low - slack <= found.value <= high + slack
    ]
    if not wild:
        return []
    return [
        f"Outside the range that the logged rewards allow, {figure(low)} to {figure(high)}, "
        f"and so not to be trusted: {', '.join(wild)}."
    ]


def cautions(estimated: bool, cut_off: int, episodes: int) -> list[str]:
    found = []
    if estimated:
        found.append(
            "The old rule's propensities were estimated from the log's columns. If it saw "
            "something else that bears on the reward, add that with --confounders."
        )
    if cut_off > episodes / 10:
        found.append(
            f"{percent(cut_off / episodes)} of the episodes were cut off. Both sides stop where "
            "the log stops, so what would have been earned later is not counted."
        )
    return found


def assumptions(estimated: bool, estimator: Estimator, gamma: float, longest: int) -> list[str]:
    found = [
        "Future cases resemble those in the log, and one episode does not affect another.",
        "The old rule used nothing that bears on the reward beyond the log's columns and each "
        "episode's history."
        if estimated
        else "The logged propensities are the chances with which the actions were really chosen.",
        "Every column was known before the decision in its row was made.",
    ]
    if longest > 1:
        found.append(
            f"A reward one step later counts {gamma:g} times as much, and nothing counts after "
            "an episode's last logged row."
        )
    if estimator == MarginalDR():
        found.append(
            "A row, with the episode's earlier actions and rewards, holds all of the past that "
            "matters. An estimator that does not need this did not contradict it."
        )
    return found
