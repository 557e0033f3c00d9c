"""How much of each limit a policy uses, and whether the limit holds."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from nextbest.arrays import Floats
from nextbest.evaluation.estimators.sums import Mean, Term
from nextbest.evaluation.outcomes import Extremes, OutcomeSums
from nextbest.evaluation.result import Effect, Estimate, LimitUse
from nextbest.evaluation.scores import Scores
from nextbest.evaluation.scoring import Scored
from nextbest.limited.accounts import Accounts
from nextbest.logs.outcomes import unknown_share
from nextbest.policies.limits import COST, MOST_MARGIN, Limit, margin
from nextbest.policies.manifest import Manifest

# A price puts a policy right on its limit, so chance alone would often put it past. For such a
# policy, a limit holds if the use is within this share of it.
TOLERANCE = 0.05
ROUNDING = 1e-9  # the same, for any other policy
NOTICED_MARGIN = 0.02  # a smaller one costs too little to mention
UNKNOWN = Effect(Estimate(), Estimate(), Estimate())


def limit_use(
    scores: Scores, accounts: Accounts, limit: Limit, run: Manifest | None = None
) -> LimitUse:
    (price, error), bound = _priced(limit, run), limit.bound
    unchecked = _why_unchecked(scores, accounts, limit)
    effect = UNKNOWN if unchecked else _effect(scores, accounts, limit)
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


def _effect(scores: Scores, accounts: Accounts, limit: Limit) -> Effect:
    """Of the policy that is served, since each stage has prices of its own. The interval reaches
    as far as the stages' use, which no lucky fit to the judged episodes has flattered.
    """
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
    return scores.effect(OutcomeSums(logged, served, lift, above.extremes, staged - served))


def _sides(sums: OutcomeSums) -> list[Mean]:
    """Of the log, of the served policy, and of its stages."""
    lead = sums.lead.by_group if sums.lead else 0
    return [sums.logged, replace(sums.policy, by_group=sums.policy.by_group + lead), sums.policy]


def _sums(scores: Scores, accounts: Accounts, limit: Limit, name: str | None) -> OutcomeSums:
    if accounts.log.size.longest > 1 or name not in (None, COST):
        return scores.outcomes({"": accounts.amount(limit, name)}, gamma=1)[""]
    each = limit.per_action(accounts.actions, accounts.costs, name)
    own, lacking = np.split(each, [accounts.log.actions.count])
    # The verdict knows all the actions that the log lacks as one, so take the worst of them.
    worst = limit.sign * max(limit.sign * lacking, default=0)
    return counted(scores, np.append(own, worst))


def counted(scores: Scores, amounts: Floats) -> OutcomeSums:
    """With one step, what actions use needs no estimate. The last amount is for unknown ones."""
    return scores.summed(partial(_counted, amounts))


def _counted(amounts: Floats, sides: Mapping[str, Scored]) -> OutcomeSums:
    table, actions = sides.get("served", sides["policy"])
    old, new = amounts[actions.taken_bar], actions.expected(amounts[actions.bar])
    logged, policy, lift = (Term(x, 0 * x, 0 * x).summed(table.seen) for x in (old, new, new - old))
    return OutcomeSums(logged, policy, lift, Extremes(old.min(), old.max()))


def _ratio(above: Mean, below: Mean) -> Mean:
    """By the delta method: a mean whose value is the ratio, and whose noise is the ratio's."""
    size = below.value
    ratio = above.value / size
    linear = (above.by_group - ratio * below.by_group) / size + ratio * above.episodes
    # These are the sums of the first four powers of sizes, on either side.
    surprises = above.surprises / size ** np.tile(np.arange(1, 5), 2)
    return replace(above, by_group=linear, surprises=surprises)


def _holds(excess: Estimate, tolerance: float) -> bool | None:
    if excess.low is None or excess.high is None:
        return None
    return True if excess.high <= tolerance else False if excess.low > tolerance else None


def _priced(limit: Limit, run: Manifest | None) -> tuple[float | None, float]:
    """The run's price on the limit, and the standard error of the use that it was set by."""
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
