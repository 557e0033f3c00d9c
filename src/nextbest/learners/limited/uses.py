"""What a verdict says of limits: how much of each a policy uses, and whether the limit holds.

A policy without limits gets a warning where it assumes far more of an action than the log had.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from nextbest.arrays import Floats
from nextbest.data.outcomes import unknown_share
from nextbest.errors import listing
from nextbest.evaluation.intervals import Mean, Term
from nextbest.evaluation.kinds.choices import volumes
from nextbest.evaluation.kinds.registry import kind_of
from nextbest.evaluation.result import Effect, Estimate, LimitUse, OverSingle, figure, span
from nextbest.evaluation.scores import OutcomeSums, Scores, Tables
from nextbest.evaluation.target import Target
from nextbest.evaluation.verdict import Assessment
from nextbest.learners.limited.accounts import Accounts
from nextbest.policy.limits import COST, MOST_MARGIN, Limit, margin
from nextbest.policy.manifest import Manifest
from nextbest.significance import critical_z

# A price puts a policy right on its limit, so chance alone would often put it past. For such a
# policy, a limit holds if the use is within this share of it.
TOLERANCE = 0.05
ROUNDING = 1e-9  # the same, for any other policy
NOTICED_MARGIN = 0.02  # a smaller one costs too little to mention
MULTIPLIED = 2.0  # either action of an even split can double, which surprises nobody
FEWEST_MORE = 0.02  # of decisions; a rarer action's volume hardly matters
MOST_NAMED = 3
OVER_RANDOM = {
    "better": "It beats giving the same actions out at random, by {}.",
    "worse": "It does worse than giving the same actions out at random: the lift over that is {}.",
    "unclear": "It does not clearly beat giving the same actions out at random: the lift is {}.",
}
UNKNOWN = Effect(Estimate(), Estimate(), Estimate())


def limit_uses(assessment: Assessment, accounts: Accounts) -> list[LimitUse]:
    run = assessment.scores.target.policy
    manifest = run.manifest if run else None
    return [limit_use(assessment, accounts, limit, manifest) for limit in accounts.limits]


def objections(uses: Sequence[LimitUse], accounts: Accounts) -> list[LimitUse]:
    """Return the limits that rule out the verdict `better`: those broken, and those unchecked."""
    # A later log need not have a run's outcomes at all, and then says nothing of that limit.
    absent = map(accounts.lacks, accounts.limits)
    unchecked = [use for use, name in zip(uses, absent, strict=True) if not (use.checked or name)]
    return [use for use in uses if use.holds is False] + unchecked


def limit_use(
    assessment: Assessment, accounts: Accounts, limit: Limit, run: Manifest | None = None
) -> LimitUse:
    (price, error), bound = _priced(limit, run), limit.bound
    unchecked = _why_unchecked(assessment.scores, accounts, limit)
    effect = UNKNOWN if unchecked else _effect(assessment, accounts, limit)
    if bound is None:  # then the two are paired, since both come from the same episodes
        excess, bound = effect.lift, effect.logged.value
    else:
        ends = vars(effect.policy).values()
        excess = Estimate(*(None if end is None else end - bound for end in ends))
    holds = _holds(excess.times(limit.sign), abs(bound or 0) * (TOLERANCE if price else ROUNDING))
    at_most, at_least = (bound, None) if limit.sign > 0 else (None, bound)
    size = accounts.log.size
    vain = limit.beyond_reach(accounts.actions, accounts.costs, size.longest, size.episodes)
    note = unchecked or vain or _note(limit, price, error, holds)
    return LimitUse(
        limit.title,
        effect.logged,
        effect.policy,
        holds,
        at_most,
        at_least,
        price,
        note,
        not unchecked,
    )


def _why_unchecked(scores: Scores, accounts: Accounts, limit: Limit) -> str:
    if absent := accounts.lacks(limit):
        return f'The log has no "{absent}", so this limit was not checked.'
    for name in limit.columns:
        # Other rows may stand in for a few unknown ones, but a limit must not rest on that.
        if (share := unknown_share(scores.log, accounts.log.table.need(name, ""))) > TOLERANCE:
            return (
                f'"{name}" is unknown in {share:.0%} of the judged episodes, so the limit '
                f'"{limit.title}" could not be checked. Fill it in, with 0 where there was none; '
                "if it comes late, leave out the latest rows with --reward-wait."
            )
    return ""


def _effect(assessment: Assessment, accounts: Accounts, limit: Limit) -> Effect:
    """Return the use of the policy that is served, since each stage has prices of its own.

    The interval reaches as far as the stages' use, which no lucky fit has flattered.
    """
    scores = assessment.scores
    above = _sums(scores, accounts, limit, limit.of)
    means = _sides(above)
    if limit.per:
        below = _sides(_sums(scores, accounts, limit, limit.per))
        if min(each.value for each in below) <= 0:
            old = _ratio(means[0], below[0]).estimate() if below[0].value > 0 else Estimate()
            return replace(UNKNOWN, logged=old)
        means = list(map(_ratio, means, below))
    logged, served, staged = means
    lift = replace(served - logged, weights=above.lift.weights, beside=logged.by_group)
    if accounts.is_certain(limit):
        return Effect(logged.estimate(), served.estimate(), lift.estimate())
    return assessment.effect(OutcomeSums(logged, served, lift, above.extremes, staged - served))


def _sides(sums: OutcomeSums) -> list[Mean]:
    """Return the means of the log, of the served policy, and of its stages."""
    lead = sums.lead.by_group if sums.lead else 0
    return [sums.logged, replace(sums.policy, by_group=sums.policy.by_group + lead), sums.policy]


def _sums(scores: Scores, accounts: Accounts, limit: Limit, name: str | None) -> OutcomeSums:
    if accounts.log.size.longest > 1 or name not in (None, COST):
        return scores.outcomes({"": accounts.amount(limit, name)}, gamma=1)[""]
    each = limit.per_action(accounts.actions, accounts.costs, name)
    logged, lacking = np.split(each, [accounts.log.actions.count])
    # The verdict knows all the actions that the log lacks as one, so take the worst of them.
    worst = limit.sign * max(limit.sign * lacking, default=0)
    per_cost = limit.counted(accounts.actions) * (name == COST)
    return counted(scores, np.append(logged, worst), accounts, per_cost)


def counted(scores: Scores, amounts: Floats, accounts: Accounts, per_cost: Floats) -> OutcomeSums:
    """With one step, what actions use needs no estimate. The last amount is for unknown ones.

    Each action also uses `per_cost` times its cost by row.
    """
    known = len(amounts) - 1
    by_column = {n: np.append((x * per_cost)[:known], 0) for n, x in accounts.column_costs.items()}
    return scores.summed(partial(_counted, amounts, by_column))


def _counted(amounts: Floats, by_column: dict[str, Floats], tables: Tables) -> OutcomeSums:
    table = tables.get("served", tables["policy"])
    actions = table.actions
    old, each = amounts[actions.taken_bar], amounts[actions.bar]
    for name, per_unit in by_column.items():
        cells = table.decisions.rows[name].to_numpy()
        old = old + per_unit[actions.taken_bar] * cells
        each = each + per_unit[actions.bar] * cells[actions.row]
    new = actions.expected(each)
    logged, policy, lift = (
        Term(x, 0 * x, 0 * x).summed(table.decisions) for x in (old, new, new - old)
    )
    return OutcomeSums(logged, policy, lift, [old.min(), old.max()])


def _ratio(above: Mean, below: Mean) -> Mean:
    """Return a mean with the ratio's value and its noise, by the delta method."""
    size = below.value
    ratio = above.value / size
    linear = (above.by_group - ratio * below.by_group) / size + ratio * above.episodes
    # These are the sums of the first four powers of sizes, on either side.
    residuals = above.residuals / size ** np.tile(np.arange(1, 5), 2)
    return replace(above, by_group=linear, residuals=residuals)


def _holds(excess: Estimate, tolerance: float) -> bool | None:
    if excess.low is None or excess.high is None:
        return None
    return True if excess.high <= tolerance else False if excess.low > tolerance else None


def _priced(limit: Limit, run: Manifest | None) -> tuple[float | None, float]:
    """Return the run's price on the limit, and the standard error of the use that it was set by."""
    if run is None or run.prices is None or limit not in run.limits:
        return None, 0.0
    place = run.limits.index(limit)
    return run.prices.each[place], dict(enumerate(run.prices.errors)).get(place, 0.0)


def _note(limit: Limit, price: float | None, error: float, holds: bool | None) -> str:
    if price is None:
        return ""
    if not price and not holds:
        return (
            f'The limit "{limit.title}" does not bind by the model, but the log does not show that '
            "the policy keeps it."
        )
    if not price:
        return f'The limit "{limit.title}" does not bind: the policy keeps it without a price.'
    if limit.bound == 0 and limit.sign > 0:
        return f'"{limit.title}" is ruled out.'
    among = " or ".join(f'"{name}"' for name in limit.actions or ())
    units = {None: among or "decision", COST: "unit of cost"}
    unit = units.get(limit.of, f'unit of "{limit.of}"')
    way = "Allowing one more" if limit.sign > 0 else "Asking for one less"
    return (
        f'The limit "{limit.title}" binds. {way} {unit} would gain about {price:.3g}, by the model.'
        + _caution(error)
    )


def _caution(error: float) -> str:
    if (inside := margin(np.array(error))) < NOTICED_MARGIN:
        return ""
    fate = (
        "so it may leave some unused, and gain less"
        if inside < MOST_MARGIN
        else "and may still pass it"
    )
    return (
        f" The log measures its use only to about {2 * error:.0%} either way. To keep the limit, "
        f"the policy aims up to {inside:.0%} inside it, {fate}. More episodes would narrow that."
    )


def untargeted(scores: Scores) -> Target:
    """Return the policy's own actions, given out at random."""
    make = kind_of(scores.log).untargeted
    assert make is not None
    return make(scores.target, scores.tables["policy"], scores.log)


def over_random(scores: Scores) -> OverSingle | None:
    """Under limits, no single action may be allowed. What needs no model is then a lottery."""
    paired = Assessment(scores.against(lottery := untargeted(scores)))
    if (lift := paired.lift).low is None:
        return None
    said = OVER_RANDOM[paired.verdict].format(
        f"{figure(lift.value, lift, '+')} ({span(lift, '+')})"
    )
    return OverSingle(lottery.description, lift, paired.verdict, said)


def objection(use: LimitUse) -> str:
    """Say why one of the `objections` is one."""
    if not use.checked:
        return use.note
    side, bound = ("most", use.at_most) if use.at_least is None else ("least", use.at_least)
    used = f"{figure(use.policy.value, use.policy)} ({span(use.policy)})"
    return (
        f'The policy breaks the limit "{use.name}" of at {side} {bound:.4g}: it comes to {used}. '
        "So its lift is not one that can be had."
    )


def limit_warnings(scores: Scores, uses: Sequence[LimitUse]) -> list[str]:
    if not uses:
        return _multiplied(scores)
    return [] if scores.baseline else _unkept(uses)


def _unkept(uses: Sequence[LimitUse]) -> list[str]:
    """A policy may lose to an old rule that was allowed more, and still be the one to serve."""
    names = [
        use.name
        for use in uses
        if use.price and use.logged.low is not None and use.logged.high is not None
        if (
            use.logged.low > use.at_most
            if use.at_most is not None
            else use.logged.high < (use.at_least or 0)
        )
    ]
    if not names:
        return []
    return [
        f"The old rule did not keep {listing(names)}, so the lift over it includes what keeping "
        "that costs. The lift over giving the same actions out at random does not."
    ]


def _multiplied(scores: Scores) -> list[str]:
    target, actions = scores.target, scores.log.actions
    if not actions.is_labelled or target.is_single or target.is_uniform:
        return []
    decisions, taken = scores.sample, scores.served.actions.taken_bar
    new = volumes(scores.served, actions.count)
    old, rows = (np.bincount(taken, each, len(new)) for each in (decisions.weight, None))
    # The old count is itself noisy, by about its square root.
    clear = (rows > 0) & (
        new > MULTIPLIED * old * (1 + critical_z() / np.sqrt(np.maximum(rows, 1)))
    )
    grown = np.flatnonzero(clear & (new - old > FEWEST_MORE * old.sum()))
    episodes, names = decisions.weight[decisions.first].sum(), scores.nuisances.ratios.bars
    return [
        f'The lift assumes that "{names[index]}" can be taken {new[index] / old[index]:.1f} times '
        f"as often as the old rule took it ({new[index] / episodes:.2g} times an episode, from "
        f"{old[index] / episodes:.2g}). If it has a capacity or a cost, say so with "
        f"--limit '{names[index]}=logged' or --costs."
        for index in grown[np.argsort((old - new)[grown])][:MOST_NAMED]
    ]
