"""All that is said about a policy on a log, for `train` and `evaluate` alike."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from nextbest.evaluation import wording
from nextbest.evaluation.hidden_bias import with_hidden_bias
from nextbest.evaluation.judge import Judge
from nextbest.evaluation.result import Evaluation
from nextbest.evaluation.segments import seen_protected, segments, unnamed_groups
from nextbest.evaluation.sequential import live_episodes
from nextbest.evaluation.single import over_single
from nextbest.evaluation.targets.target import Target
from nextbest.limited.accounts import Accounts
from nextbest.limited.findings import over_random, with_limits
from nextbest.logs.log import Log
from nextbest.logs.metrics import unknown_share


def findings(
    judge: Judge,
    accounts: Accounts,
    target: Target,
    against: Target | None = None,
    hidden_bias: float | None = None,
) -> Evaluation:
    """The verdict, and what stands beside it."""
    comparison = judge.compare(target, against)
    evaluation = with_hidden_bias(comparison, judge.kinds, hidden_bias)
    evaluation = replace(
        evaluation,
        warnings=[
            *evaluation.warnings,
            *seen_protected(judge.log, target),
            *unnamed_groups(judge.log),
        ],
        against_policy=against.policies[0][1].id if against and against.policies else None,
        live_episodes=live_episodes(evaluation.lift, evaluation.logged, evaluation.episodes),
    )
    evaluation = with_limits(evaluation, judge, comparison, accounts)
    priced = any(use.price for use in evaluation.limits)
    simplest = over_random if priced else partial(over_single, hidden_bias=hidden_bias)
    single = None if target.is_single else simplest(judge, comparison)
    # Where most of a metric is unknown, its figures would be those of the rows that stand in.
    metrics = {n: e for n, e in comparison.metrics().items() if unknown_share(judge.log, n) <= 0.5}
    found = replace(evaluation, metrics=metrics, single=single, segments=segments(comparison))
    unwidened = (hidden_bias or 1) > 1 and any((found.metrics, found.segments, found.limits))
    return replace(found, warnings=[*found.warnings, *[wording.UNWIDENED] * unwidened])


def with_warnings(evaluation: Evaluation, log: Log, more: Sequence[str] = ()) -> Evaluation:
    """With what is wrong with the log itself."""
    warnings = [*evaluation.warnings, *more, *log.warnings, *log.suspicions]
    proxies = list(log.diagnosis.proxies)
    return replace(evaluation, warnings=list(dict.fromkeys(warnings)), proxies=proxies)
