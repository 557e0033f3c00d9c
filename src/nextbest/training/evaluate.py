"""`evaluate`: judge a run or a simple rule on a log."""

from dataclasses import replace
from typing import Any

from nextbest.errors import InputError
from nextbest.evaluation.judge import Judge
from nextbest.evaluation.lens import Always, Chosen, Subject, Uniform
from nextbest.evaluation.lenses import LENSES
from nextbest.evaluation.result import Evaluation
from nextbest.files import PathLike
from nextbest.logs.layout import Kind
from nextbest.logs.log import Log
from nextbest.logs.read import with_features
from nextbest.parallel import connect
from nextbest.policies.loading import load
from nextbest.policies.policy import Policy
from nextbest.training.config import Config, parse_config


def evaluate(
    log: Log,
    policy: Policy | PathLike | None = None,
    *,
    choice: str | None = None,
    always: Any = None,
    uniform: bool = False,
    against: Policy | PathLike | None = None,
    gamma: float | None = None,
    report: PathLike | None = None,
    cluster: str | None = None,
) -> Evaluation:
    """Say whether a policy beats the rule that made the log, or the run `against`.

    Give one of: a policy or its run folder, a `choice` column that holds an action for each row,
    one action to take `always`, or `uniform`. `report` names an HTML file to write.
    """
    if not isinstance(log, Log):
        raise InputError(
            "evaluate takes a Log. Make one with nextbest.read_log(table, action=...)."
        )
    check_one(policy, choice, always, uniform)
    subject: Subject = Uniform()
    if policy is not None:
        subject = _loaded(policy)
    elif choice is not None:
        subject = Chosen(log.table.need(choice, "--choice"))
    elif always is not None:
        subject = Always(str(always).lower() if isinstance(always, bool) else str(always))
    other = None if against is None else _loaded(against)
    runs = [each for each in (subject, other) if isinstance(each, Policy)]
    if gamma is None:
        gamma = runs[0].manifest.gamma if runs else Config().gamma
    gamma = parse_config({"gamma": gamma}).gamma

    kinds: dict[str, Kind] = {}
    spellings: dict[str, str] = {}
    for run in reversed(runs):
        kinds, spellings = kinds | run.manifest.features, spellings | run.manifest.spellings
    hidden = [subject.column] if isinstance(subject, Chosen) else []
    kinds |= dict.fromkeys(hidden, LENSES[log.actions.kind].choice_kind)
    log = with_features(log, kinds, spellings)
    with connect(cluster) as executor:
        evaluation = Judge(log, gamma, 0, executor, hidden).evaluate(subject, other)
    return replace(evaluation, warnings=[*evaluation.warnings, *log.warnings])


def check_one(policy: object, choice: object, always: object, uniform: bool) -> None:
    if sum(each is not None for each in (policy, choice, always)) + uniform != 1:
        raise InputError(
            "Name one policy to judge: --run RUN, --choice COLUMN, --always ACTION or --uniform."
        )


def _loaded(run: Policy | PathLike) -> Policy:
    if isinstance(run, Policy):
        return run
    if isinstance(run, str) or hasattr(run, "__fspath__"):
        return load(run)
    raise InputError(
        f"A policy is what nextbest.load gives, or a run folder, not a {type(run).__name__}."
    )
