"""The verdict and all that stands beside it, for `train` and `evaluate` alike.

Each part is a function of the scores. The Evaluation is put together here, and nowhere changed.
"""

from collections.abc import Sequence
from dataclasses import replace

from nextbest.auto.cautious import advice_on_caution
from nextbest.evaluation import wording
from nextbest.evaluation.hidden_bias import with_hidden_bias
from nextbest.evaluation.nuisances import Nuisances
from nextbest.evaluation.result import Effect, Evaluation
from nextbest.evaluation.scores import Scores
from nextbest.evaluation.segments import seen_protected, segments, unnamed_groups
from nextbest.evaluation.sequential import live_episodes
from nextbest.evaluation.single import over_single
from nextbest.evaluation.targets.staged import Staged
from nextbest.evaluation.targets.target import Target
from nextbest.limited.accounts import Accounts
from nextbest.limited.findings import judge_limits, over_random
from nextbest.logs.log import Log
from nextbest.logs.outcomes import unknown_share
from nextbest.policies.policy import Policy


def verdict(
    nuisances: Nuisances,
    accounts: Accounts,
    target: Target,
    against: Target | None = None,
    *,
    hidden_bias: float | None = None,
    remarks: Sequence[str] = (),
    suggests_caution: bool = False,
) -> Evaluation:
    """Judge the `target` policy over the policy `against`, or over the old rule.

    `remarks` are the caller's own warnings. `suggests_caution` says whether --cautious is a way
    out that an unclear verdict may name.
    """
    scores = nuisances.scores(target, against)
    lift = with_hidden_bias(scores, nuisances.kinds, hidden_bias)
    limits = judge_limits(nuisances, scores, accounts)
    if target.is_single:
        single = None
    elif any(use.price for use in limits.uses):
        single = over_random(nuisances, scores)
    else:
        single = over_single(nuisances, scores, hidden_bias)
    metrics, groups = _metrics(scores), segments(scores)

    outcome, reason, objections = lift.verdict, lift.reason, [*limits.objections]
    if outcome == "better" and objections:
        outcome, reason = "unclear", objections[0]
    advice = advice_on_caution(outcome, scores) if suggests_caution else ""
    unwidened = (hidden_bias or 1) > 1 and any((metrics, groups, limits.uses))
    warnings = [
        *objections,
        *lift.warnings,
        *seen_protected(nuisances.log, target),
        *unnamed_groups(nuisances.log),
        *limits.warnings,
        *[wording.UNWIDENED] * unwidened,
        *remarks,
    ]
    return replace(
        lift,
        verdict=outcome,
        reason=reason + advice,
        warnings=_with_the_logs([w + advice * (w == reason) for w in warnings], accounts.log),
        metrics=metrics,
        single=single,
        segments=groups,
        proxies=list(accounts.log.diagnosis.proxies),
        limits=limits.uses,
        curve=limits.curve,
        policy_id=_id_of(target.served if isinstance(target, Staged) else target),
        against_policy=_id_of(against) if against else None,
        live_episodes=live_episodes(lift.lift, lift.logged, lift.episodes),
        # Those of a small log are worked out now, so that the verdict need not keep its models.
        episode_scores=scores.by_episode().clone if nuisances.whole else scores.by_episode,
    )


def no_verdict(reason: str, log: Log, policy: Policy, remarks: Sequence[str]) -> Evaluation:
    """Where no episode could judge the policy."""
    warnings, proxies = _with_the_logs([reason, *remarks], log), list(log.diagnosis.proxies)
    return Evaluation(warnings=warnings, reason=reason, proxies=proxies, policy_id=policy.id)


def _metrics(scores: Scores) -> dict[str, Effect]:
    """Where most of a metric is unknown, its figures would be those of the rows that stand in."""
    return {n: each for n, each in scores.metrics().items() if unknown_share(scores.log, n) <= 0.5}


def _with_the_logs(warnings: Sequence[str], log: Log) -> list[str]:
    return list(dict.fromkeys([*warnings, *log.warnings, *log.diagnosis.warnings]))


def _id_of(target: Target) -> str | None:
    return target.policies[0][1].id if target.policies else None
