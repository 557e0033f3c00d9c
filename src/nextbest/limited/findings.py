"""What a verdict says of limits, and of the volumes that a policy without any assumes."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from nextbest.actions.choices import Choices
from nextbest.errors import listing
from nextbest.evaluation.nuisances import Nuisances
from nextbest.evaluation.result import CurvePoint, LimitUse, OverSingle
from nextbest.evaluation.scores import Scores
from nextbest.evaluation.targets.staged import Staged
from nextbest.evaluation.targets.target import AT_RANDOM, Target
from nextbest.evaluation.wording import figure, span
from nextbest.limited.accounts import Accounts
from nextbest.limited.curve import curve
from nextbest.limited.targets import untargeted, volumes
from nextbest.limited.uses import limit_use
from nextbest.policies.manifest import Manifest

MULTIPLIED = 2.0  # either action of an even split can double, which surprises nobody
FEWEST_MORE = 0.02  # of decisions; a rarer action's volume hardly matters
MOST_NAMED = 3
OVER_RANDOM = {
    "better": "It beats giving the same actions out at random, by {}.",
    "worse": "It does worse than giving the same actions out at random: the lift over that is {}.",
    "unclear": "It does not clearly beat giving the same actions out at random: the lift is {}.",
}


@dataclass(frozen=True)
class JudgedLimits:
    uses: list[LimitUse] = field(default_factory=list)
    curve: list[CurvePoint] = field(default_factory=list)
    objections: list[str] = field(default_factory=list)  # any one rules out the verdict `better`
    warnings: list[str] = field(default_factory=list)


def judge_limits(nuisances: Nuisances, scores: Scores, accounts: Accounts) -> JudgedLimits:
    if not accounts.limits:
        return JudgedLimits(warnings=_multiplied(nuisances, scores))
    run = _manifest(scores.sides["policy"].target)
    uses = [limit_use(scores, accounts, limit, run) for limit in accounts.limits]
    absent = list(map(accounts.lacks, accounts.limits))
    priced = run and run.limits == tuple(accounts.limits) and run.prices
    broken = [_breach(use) for use in uses if use.holds is False]
    # A later log need not have a run's outcomes at all, and then says nothing of that limit.
    unknown = [
        use.note for use, name in zip(uses, absent, strict=True) if not (use.checked or name)
    ]
    return JudgedLimits(
        uses,
        curve(nuisances, scores, accounts, uses) if priced and not any(absent) else [],
        [*broken, *unknown],
        [] if "against" in scores.sides else _unkept(uses),
    )


def over_random(nuisances: Nuisances, scores: Scores) -> OverSingle | None:
    """Under limits, no single action may be allowed. What needs no model is then a lottery."""
    nuisances.lend(policy := scores.sides["policy"].target, lottery := untargeted(scores))
    found = nuisances.scores(policy, lottery).evaluation
    if (lift := found.lift).low is None:
        return None
    said = OVER_RANDOM[found.verdict].format(f"{figure(lift.value, lift, '+')} ({span(lift, '+')})")
    return OverSingle(lottery.description, lift, found.verdict, said)


def _manifest(target: Target) -> Manifest | None:
    served = target.served if isinstance(target, Staged) else target
    return next((policy.manifest for _, policy in served.policies), None)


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


def _breach(use: LimitUse) -> str:
    side, bound = ("most", use.at_most) if use.at_least is None else ("least", use.at_least)
    used = f"{figure(use.policy.value, use.policy)} ({span(use.policy)})"
    return (
        f'The policy breaks the limit "{use.name}" of at {side} {bound:.4g}: it comes to {used}. '
        "So its lift is not one that can be had."
    )


def _multiplied(nuisances: Nuisances, scores: Scores) -> list[str]:
    target, actions = scores.sides["policy"].target, nuisances.log.actions
    if not isinstance(actions, Choices) or target.is_single or target.description == AT_RANDOM:
        return []
    seen, side = scores.seen, "served" if "served" in scores.sample else "policy"
    taken, new = scores.sample[side].actions.taken_bar, volumes(scores, side)
    old, rows = (np.bincount(taken, each, len(new)) for each in (seen.weight, None))
    # The old count is itself noisy, by about its square root.
    clear = (rows > 0) & (new > MULTIPLIED * old * (1 + 3 / np.sqrt(np.maximum(rows, 1))))
    grown = np.flatnonzero(clear & (new - old > FEWEST_MORE * old.sum()))
    episodes, names = seen.weight[seen.first].sum(), nuisances.ratios.bars
    return [
        f'The lift assumes that "{names[index]}" can be taken {new[index] / old[index]:.1f} times '
        f"as often as the old rule took it ({new[index] / episodes:.2g} times an episode, from "
        f"{old[index] / episodes:.2g}). If it has a capacity or a cost, say so with "
        f"--limit '{names[index]}=logged' or --costs."
        for index in grown[np.argsort((old - new)[grown])][:MOST_NAMED]
    ]
