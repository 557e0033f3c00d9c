"""All that is said about a policy on a log, for `train` and `evaluate` alike."""

from collections.abc import Sequence
from dataclasses import replace

from nextbest.evaluation.judge import Judge
from nextbest.evaluation.result import Evaluation
from nextbest.evaluation.targets.target import Target
from nextbest.logs.log import Log


def findings(judge: Judge, target: Target, against: Target | None = None) -> Evaluation:
    """The verdict, and what stands beside it."""
    comparison = judge.compare(target, against)
    return replace(comparison.evaluation, metrics=comparison.metrics())


def with_warnings(evaluation: Evaluation, log: Log, more: Sequence[str] = ()) -> Evaluation:
    """With what is wrong with the log itself."""
    warnings = [*evaluation.warnings, *more, *log.warnings, *log.suspicions]
    return replace(evaluation, warnings=list(dict.fromkeys(warnings)))
