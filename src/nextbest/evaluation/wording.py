"""A verdict's sentences, for readers who know their table and not the statistics.

Everything has been decided by now, and no code reads what is written here.
"""

from collections.abc import Sequence

from nextbest.errors import counted, listing
from nextbest.evaluation.estimators import MARGINAL_DR, Estimator
from nextbest.evaluation.hidden_bias import LONGEST, MOST_LISTED, HiddenBias
from nextbest.evaluation.result import (
    RATE,
    Balance,
    Evaluation,
    figure,
    percent,
    span,
    worded,
    worded_span,
)
from nextbest.evaluation.verdict import Assessment, Doubt, Obstacle
from nextbest.significance import critical_z

STRAINED = (
    "The estimate moves when it follows episodes further back, so the rows may hide something "
    "from earlier in the episode. The interval was widened to allow for that."
)
SHARP = (
    "The reward changes sharply near the policy's amounts, so only the nearest logged amounts were "
    "used, and the interval is wider."
)
UNWIDENED = "Only the verdict allows for hidden bias. The intervals of the other figures do not."
STAGED = (
    "The policy learned from every episode, so policies that were learned in the same way from "
    "parts of the log were judged in its place. The interval allows for what the rest added, and "
    "takes more data to do no harm unless the log shows that it did."
)
PICKED = (
    "The policy takes one action for everyone, so every episode judged it. The interval allows for "
    "its having been picked as the best of the actions."
)
NAMES = {"policy": "the policy", "against": "the baseline"}
OBSTACLES: dict[Obstacle, str] = {
    "slates": "for slates",
    "amounts": "for amounts over several steps",
    "long_episodes": f"for episodes of more than {LONGEST} steps",
    "few_paths": "where so few whole episodes went as the policy would have gone",
}
UNBALANCED = 0.1  # a standardised difference above this is the usual sign of imbalance
MOST_CUT_OFF = 0.1  # of the episodes, before it is remarked on


def baseline(assessment: Assessment) -> str:
    """Name what the lift is taken over."""
    if (target := assessment.scores.baseline) is None:
        return "the old rule"
    return "the other run" if target.policy else target.description


def reasons(assessment: Assessment, units: str | None = None) -> list[str]:
    """Say why the verdict is what it is. The first sentence is the main reason."""
    said = [_doubt(assessment, doubt) for doubt in assessment.doubts]
    said += [assessment.left_out.question] * assessment.left_out.changes_verdict
    said += [_disagreement(assessment, bolder) for bolder in assessment.contradicting]
    if assessment.is_impossible:
        said.append("The estimate lies outside what the logged rewards allow.")
    first, *others = said or [_finding(assessment, units)]
    if more := assessment.more_episodes:
        first += f" Roughly {counted(more, 'more episode')} might settle it."
    return [first, *others]


def smaller_step(step: Evaluation, folder: str) -> str:
    if step.verdict != "better":
        return "A smaller step from the old rule was tried too, and could not be proved either."
    ready = "It is ready for a live test" if step.is_provisional else "It is ready to promote"
    return (
        f"A smaller step is {step.headline}: its lift is {figure(step.lift.value, step.lift, '+')} "
        f"({span(step.lift, '+')}). {ready}, in the run's folder {folder}."
    )


def _finding(assessment: Assessment, units: str | None) -> str:
    lift, other = assessment.lift, baseline(assessment)
    if lift.value is None or lift.low is None or lift.high is None:
        return "The weights are too extreme for any estimate to be worked out."
    ends = worded_span(lift, units, "+")
    if assessment.is_hidden_by_untried:
        side = max(assessment.missing, key=assessment.missing.__getitem__)
        logged = not assessment.scores.nuisances.ratios.estimated
        return (
            f"{_untried(assessment, side)}. With the worst and the best that those could earn, the "
            f"lift's interval, {ends}, holds 0. Try those actions on a small share of decisions; "
            "nextbest plan sizes such an experiment."
        ) + " If the log did try them, its propensities are too high." * logged
    if not lift.sign:
        return f"The log cannot tell the policy from {other}: the lift's interval, {ends}, holds 0."
    way = "more" if lift.sign > 0 else "less"
    amount, base = worded(abs(lift.value), lift, units, "+").removeprefix("+"), assessment.base
    if units == RATE:
        reward = assessment.scores.log.columns.reward
        share = f", or {percent(abs(lift.value) / base)}," if base > 0 else ""
        way = "higher" if lift.sign > 0 else "lower"
        said = f'With the policy, the rate of "{reward}" is about {amount}{share} {way} than with'
        return f"{said} {other} (95% interval {ends})."
    verb = "has" if assessment.scores.log.sign < 0 else "earns"
    return f"The policy {verb} about {amount} {way} per episode than {other} (95% interval {ends})."


def next_step(assessment: Assessment, is_assumed: bool) -> str:
    """Say what to do about the verdict. The reason has said what an unclear one lacks."""
    is_run, other = assessment.scores.target.policy is not None, baseline(assessment)
    if assessment.verdict == "worse":
        return f"Keep {other}."
    if assessment.verdict == "unclear":
        is_flawed = any(not doubt.growth for doubt in assessment.doubts) or assessment.is_vetoed
        todo = "mend what is said above" if is_flawed else "log more decisions, some at random"
        return f"Keep {other} for now, {todo}, and judge again."
    if is_assumed:
        return "Confirm it in a live test, where chance decides who gets the policy."
    if is_run:
        return (
            "Put it to use: nextbest predict makes a list, and nextbest promote puts it in service."
        )
    return "Put it to use, and keep a small control to confirm it."


def _doubt(assessment: Assessment, doubt: Doubt) -> str:
    totals, log = assessment.totals, assessment.scores.log
    match doubt.kind:
        case "few_episodes":
            return f"The log has only {counted(totals.episodes, 'episode')}, too few to judge."
        case "few_units":
            effective = totals.logged.units
            uneven = f", which by their sizes count as {effective:.0f}" * (
                effective < 0.8 * log.units
            )
            named = f' of "{log.unit}"' if log.unit else ""
            return (
                f"Only {counted(log.units, 'unit')}{named} could judge{uneven}. "
                "That is too few, since the rows of one unit are no separate evidence."
            )
        case "few_weights":
            return (
                f"A few weights carry the log: by --weight, its {totals.episodes:,} episodes count "
                f"as about {totals.weighed_size:,.0f}, too few to judge."
            )
        case "wrong_propensities":
            return str(assessment.misfit)
        case "finding":
            return doubt.message
        case "too_alike":
            times = _mean_ratio(assessment, doubt.side)
            return (
                f"The log agrees with {NAMES[doubt.side]} {times:.2f} "
                "times as often as its propensities allow. Either they are too low, or the choices "
                "were made knowing the logged action."
            )
        case "little_overlap":
            return (
                "A few episodes carry the weight: the log seldom acts as the policy would, so its "
                f"{totals.episodes:,} episodes count as about "
                f"{assessment.effective_sample_size:,.0f} (the effective sample size)."
            )
        case "constant":
            return "Every episode earned the same, so no action shows an effect."
        case "few_rewards":
            return f"Only {counted(totals.rewarded, 'episode')} earned anything, too few to judge."
        case "no_bound":
            assert assessment.unbounded is not None
            where = OBSTACLES[assessment.unbounded]
            return f"No bound on hidden bias is available {where}. Leave out --hidden-bias."


def _untried(assessment: Assessment, side: str) -> str:
    if (missing := assessment.missing[side]) > assessment.unsupported[
        side
    ] * assessment.totals.length:
        return (
            f"In {percent(missing)} of its episodes {NAMES[side]} takes a series of actions that "
            "the log never or hardly ever took"
        )
    return (
        f"In {percent(assessment.unsupported[side])} of rows {NAMES[side]} picks an action that "
        "the log never or hardly ever took in such states"
    )


def _mean_ratio(assessment: Assessment, side: str) -> float:
    return 1 + assessment.totals.sides[side].excess.value / assessment.totals.length


def _disagreement(assessment: Assessment, bolder: Estimator) -> str:
    lifts, sign, safer = assessment.totals.lifts, assessment.scores.log.sign, assessment.estimator
    by_bolder, by_safer = (figure(sign * lifts[each].value, sign="+") for each in (bolder, safer))
    return (
        f"The estimators disagree: the lift is {by_bolder} by {bolder.title} "
        f"and {by_safer} by {safer.title}. {_cause(bolder)}"
    )


def _cause(bolder: Estimator) -> str:
    if bolder == MARGINAL_DR:
        return "The rows may hide something from earlier in the episode."
    return "A column may have been recorded after the action; name it in --after."


def on_estimators(assessment: Assessment) -> list[str]:
    """Return the warnings that are about single estimators, and so for analysts alone."""
    sign, safer = assessment.scores.log.sign, assessment.estimator
    said = [_disagreement(assessment, bolder) for bolder in assessment.contradicting] or [
        f"The {bolder.title} estimate disagrees with the {safer.title} one, which "
        f"assumes less and was used instead. {_cause(bolder)}"
        for bolder in assessment.overruled
        if not assessment.is_impossible
    ]
    values = {each.name: assessment.estimates[each].value for each in assessment.out_of_range}
    if named := [name if x is None else f"{name} ({figure(x)})" for name, x in values.items()]:
        low, high = sorted(sign * end for end in assessment.bounds)
        said.append(
            f"Outside the range that the logged rewards allow, {figure(low)} to {figure(high)}, "
            f"and so not to be trusted: {', '.join(named)}."
        )
    return said


def warnings(assessment: Assessment, balance: Sequence[Balance]) -> list[str]:
    """Return what to know before acting on the verdict, beside the reasons for it."""
    scores, episodes = assessment.scores, assessment.episodes
    ratios, size = scores.nuisances.ratios, scores.log.size
    said = [STRAINED] * scores.choice.strained + [SHARP] * (assessment.halvings > 0)
    if (left_out := assessment.left_out).question and not left_out.changes_verdict:
        said.append(left_out.question)
    for side, share in assessment.missing.items():
        if share and not assessment.is_hidden_by_untried:
            said.append(
                f"{_untried(assessment, side)}. The interval allows for the worst and best that "
                "the log saw."
            )
        if assessment.is_off_balance(side):
            cause = (
                "estimated propensities are rough"
                if ratios.estimated
                else "propensities may be wrong"
            )
            said.append(
                f"The weights of {NAMES[side]} average {_mean_ratio(assessment, side):.2f}, where "
                f"1 is expected. The log may hold too few of its actions, or the {cause}. "
                "Estimates that only reweigh the log are off by about that factor."
            )
    if ratios.estimated:
        said.append(
            "The old rule's propensities were estimated from the log's columns. If it saw "
            "something else that bears on the reward, add that with --confounders."
        )
    if (cut_off := size.episodes - size.terminal) > MOST_CUT_OFF * episodes:
        said.append(
            f"{percent(cut_off / episodes)} of the episodes were cut off. Both sides stop where "
            "the log stops, so what would have been earned later is not counted."
        )
    said += ratios.warnings(scores.tables["policy"].actions)
    # The standard error of a standardised difference is 2 / sqrt(episodes) or more.
    most = UNBALANCED + critical_z(2 * MOST_LISTED) * 2 / episodes**0.5
    # Where ranges of amounts differ by row, no weights balance them, and windows need none.
    if ratios.discrete and (names := [row.column for row in balance if row.after > most]):
        said.append(
            f"Even with the estimated propensities, the rows that got each action differ in "
            f"{listing(names)}. The estimate leans on the model of the reward to make up for that."
        )
    return said


def proviso(
    assessment: Assessment,
    bias: HiddenBias,
    allowed: float | None,
    breaks_at: float | None,
    balance: Sequence[Balance],
) -> str:
    """Say what the verdict takes on trust about hidden bias, given the odds that it `allowed`."""
    strongest = "".join(
        f' The strongest recorded column, "{row.column}", moves them by {row.odds:,.2f} times.'
        for row in balance[:1]
    )
    if allowed and not bias.obstacle:
        return (
            "This allows for something unlogged that moved the odds of an action by up to "
            f"{allowed:g} times, and assumes nothing stronger.{strongest}"
        )
    if not assessment.scores.nuisances.ratios.estimated:
        return ""
    said = (
        "This assumes that nothing outside the log's columns bore on both the action and the "
        "reward."
    )
    if assessment.verdict == "unclear":
        return said
    if obstacle := bias.obstacle:
        return f"{said} No bound on such hidden bias is available {OBSTACLES[obstacle]}."
    if breaks_at:
        said += (
            " Something unlogged that moved the odds of an action by "
            f"{breaks_at:,.2f} times would undo the verdict."
        )
    return said + strongest


def assumptions(assessment: Assessment) -> list[str]:
    scores = assessment.scores
    ratios, gamma = scores.nuisances.ratios, scores.nuisances.gamma
    said = [
        "Future cases resemble those in the log, and one episode does not affect another.",
        "The old rule used nothing that bears on the reward beyond the log's columns and each "
        "episode's history."
        if ratios.estimated
        else "The logged propensities are the chances with which the actions were really chosen.",
        "Every column was known before the decision in its row was made.",
    ]
    if scores.log.size.longest > 1:
        less = f"{100 * (1 - gamma):.3g}% less for each decision that comes before it"
        said.append(
            f"A later reward counts {'in full' if gamma == 1 else less}, and nothing counts after "
            "an episode's last logged row."
        )
    if assessment.estimator == MARGINAL_DR:
        said.append(
            "A row, with the episode's earlier actions and rewards, holds all of the past that "
            "matters. A second method, which does not assume this, did not contradict it."
        )
    return [
        *said,
        *ratios.assumptions,
        *[STAGED] * bool(scores.target.stands_for),
        *[PICKED] * (scores.target.picked_from > 1),
    ]


def over_single(action: str, assessment: Assessment, units: str | None) -> str:
    """Say how the policy fares against the best single action."""
    verdict, lift = assessment.verdict, assessment.lift
    best = f'the best single action, "{action}"'
    if lift.low is None:
        return f"The log cannot set the policy against {best}."
    if lift.low == lift.high == 0:
        return f"The policy always takes {best}, so no model is needed."
    value, ends = worded(lift.value, lift, units, "+"), worded_span(lift, units, "+")
    figures = f"lift {value}, 95% interval {ends}"
    if verdict == "better":
        return f"The policy beats {best} ({figures})."
    if verdict == "worse":
        return f"The policy does worse than {best} ({figures}). Take that action, with no model."
    return (
        f"The log cannot tell whether the policy beats {best} ({figures}). Keep the model, "
        "unless even the best end of that interval is too small to matter."
    )
