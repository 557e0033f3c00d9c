"""A verdict's sentences, for readers who know their table and not the statistics."""

import math
from collections.abc import Sequence

from nextbest.errors import counted, listing
from nextbest.evaluation.estimators.doubly_robust import MarginalDR
from nextbest.evaluation.estimators.estimator import Estimator
from nextbest.evaluation.estimators.registry import ESTIMATORS
from nextbest.evaluation.result import Balance, Estimate, Evaluation, Verdict

TITLES = {each.name: each.title for each in ESTIMATORS}
STRAINED = (
    "The estimate moves when it follows episodes further back, so the rows may hide something "
    "from earlier in the episode. The interval was widened to allow for that."
)
SHARP = (
    "The reward changes sharply near the policy's amounts, so only the nearest logged amounts were "
    "used, and the interval is wider."
)
UNWIDENED = (
    "Only the verdict allows for hidden bias. The intervals of metrics, segments and limits do not."
)
STAGED = (
    "The policy learned from every episode, so policies that were learned in the same way from "
    "parts of the log were judged in its place. The interval allows for what the rest added."
)
OTHER_RUN = "the other run"
NAMES = {"policy": "the policy", "against": "the baseline"}
# A standardised difference above a tenth is the usual sign of imbalance. Chance adds up to about
# three standard errors, each 2 / sqrt(episodes) or more.
UNBALANCED, CHANCE_IMBALANCE = 0.1, 8
ROUNDING = 1e-15  # what is left of a figure that is 0, such as the lift of the old rule itself


def figure(value: float | None, beside: Estimate | None = None, sign: str = "") -> str:
    """A number with the digits that the interval `beside` it can vouch for."""
    if value is None:
        return "unknown"
    unit = abs(value) / 10
    if beside and beside.low is not None and beside.high is not None:
        unit = max((beside.high - beside.low) / 2, abs(value) / 1e4)
    if unit < 1e-8 or abs(value) >= 1e15:
        return f"{value:{sign}.3g}" if abs(value) > ROUNDING or (beside and beside.sign) else "0"
    return f"{value:{sign}z,.{max(0, 1 - math.floor(math.log10(unit)))}f}"


def span(found: Estimate, sign: str = "") -> str:
    if found.low is None or found.high is None:
        return "no interval"
    return f"{figure(found.low, found, sign)} to {figure(found.high, found, sign)}"


def percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.095 else f"{100 * share:.2g}%"


def finding(lift: Estimate, other: str, minimize: bool = False) -> str:
    if lift.value is None or lift.low is None or lift.high is None:
        return "The weights are too extreme for any estimate to be worked out."
    ends = span(lift, "+")
    if not lift.sign:
        return f"The log cannot tell the policy from {other}: the lift's interval, {ends}, holds 0."
    way = "more" if lift.sign > 0 else "less"
    amount, verb = figure(abs(lift.value), lift), "has" if minimize else "earns"
    return f"The policy {verb} about {amount} {way} per episode than {other} (95% interval {ends})."


def single(action: str, verdict: Verdict, lift: Estimate) -> str:
    best = f'the best single action, "{action}"'
    if lift.low is None:
        return f"The log cannot set the policy against {best}."
    if lift.low == lift.high == 0:
        return f"The policy always takes {best}, so no model is needed."
    figures = f"lift {figure(lift.value, lift, '+')}, 95% interval {span(lift, '+')}"
    if verdict == "better":
        return f"The policy beats {best} ({figures})."
    if verdict == "worse":
        return f"The policy does worse than {best} ({figures}). Take that action, with no model."
    return (
        f"The log cannot tell whether the policy beats {best} ({figures}). If that gain is too "
        "small to matter, no model is needed."
    )


def proviso(found: Evaluation, obstacle: str | None) -> str:
    """For the headline."""
    if found.hidden_bias and not obstacle:
        return (
            "This allows for something unlogged that moved the odds of an action by up to "
            f"{found.hidden_bias:g} times, and assumes nothing stronger.{_strongest(found.balance)}"
        )
    if found.propensities != "estimated":
        return ""
    said = (
        "This assumes that nothing outside the log's columns bore on both the action and the "
        "reward."
    )
    if found.verdict == "unclear":
        return said
    if obstacle:
        return f"{said} No bound on such hidden bias is available {obstacle}."
    if found.breaks_at:
        said += (
            " Something unlogged that moved the odds of an action by "
            f"{found.breaks_at:,.2f} times would undo the verdict."
        )
    return said + _strongest(found.balance)


def _strongest(balance: Sequence[Balance]) -> str:
    if not balance:
        return ""
    first = balance[0]
    return (
        f' The strongest recorded column, "{first.column}", moves them by {first.odds:,.2f} times.'
    )


def no_bound(obstacle: str) -> str:
    return f"No bound on hidden bias is available {obstacle}. Leave out --hidden-bias."


def unbalanced(balance: Sequence[Balance], episodes: int) -> list[str]:
    limit = UNBALANCED + CHANCE_IMBALANCE / episodes**0.5
    names = [each.column for each in balance if each.after > limit]
    said = (
        f"Even with the estimated propensities, the rows that got each action differ in "
        f"{listing(names)}. The estimate leans on the model of the reward to make up for that."
    )
    return [said] if names else []


def few_units(column: str, units: int, effective: float) -> str:
    counts = f", which by their sizes count as {effective:.0f}" if effective < 0.8 * units else ""
    return (
        f'Only {counted(units, "unit")} of "{column}" could judge{counts}. That is too few, since '
        "the rows of one unit are no separate evidence."
    )


def few_weights(size: float, episodes: int) -> str:
    return (
        f"A few weights carry the log: by --weight, its {episodes:,} episodes count as about "
        f"{size:,.0f}, too few to judge."
    )


def off_balance(side: str, mean: float, estimated: bool) -> str:
    cause = "estimated propensities are rough" if estimated else "propensities may be wrong"
    return (
        f"The weights of {NAMES[side]} average {mean:.2f}, where 1 is expected. The log may hold "
        f"too few of its actions, or the {cause}. Estimates that only reweigh the log are off by "
        "about that factor."
    )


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


def with_value(name: str, found: Estimate) -> str:
    return name if found.value is None else f"{name} ({figure(found.value)})"


def out_of_range(wild: Sequence[str], bounds: Sequence[float]) -> list[str]:
    low, high = bounds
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
        less = f"{100 * (1 - gamma):.3g}% less for each decision that comes before it"
        found.append(
            f"A later reward counts {'in full' if gamma == 1 else less}, and nothing counts after "
            "an episode's last logged row."
        )
    if estimator == MarginalDR():
        found.append(
            "A row, with the episode's earlier actions and rewards, holds all of the past that "
            "matters. A second method, which does not assume this, did not contradict it."
        )
    return found
