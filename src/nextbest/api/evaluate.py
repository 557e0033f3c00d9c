"""`evaluate`: judge a run or a simple rule on a log."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from nextbest.errors import InputError
from nextbest.evaluation.judge import Judge
from nextbest.evaluation.ratios.kinds import RATIO_MODELS
from nextbest.evaluation.ratios.model import Always, Chosen, Subject, Uniform
from nextbest.evaluation.result import Evaluation
from nextbest.files import PathLike
from nextbest.logs.log import Log
from nextbest.logs.read import with_features
from nextbest.parallel import connect
from nextbest.policies.policy import Policy
from nextbest.report.page import Names, write_report
from nextbest.runs.config import Config, parse_config
from nextbest.runs.folder import read_metrics
from nextbest.runs.learned import overlap_warning
from nextbest.runs.loading import load
from nextbest.tables.layout import Kind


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

    kinds, spellings = needs(runs)
    hidden = [subject.column] if isinstance(subject, Chosen) else []
    kinds |= dict.fromkeys(hidden, RATIO_MODELS[log.actions.kind].choice_kind)
    log = with_features(log, kinds, spellings)
    log = replace(log, features={n: k for n, k in log.features.items() if n not in hidden})
    if report is not None and Path(report).expanduser().is_dir():
        raise InputError(f"--report {report} is a folder. Name a file, such as report.html.")
    with connect(cluster) as executor:
        judge = Judge(log, gamma, 0, executor, hidden)
        evaluation = judge.evaluate(subject, other)
    seen = [warning for run in runs if (warning := overlap_warning(log, run))]
    evaluation = with_warnings(evaluation, log, seen)
    if report is not None:
        folder = subject.folder if isinstance(subject, Policy) else None
        scope, versus = (
            f"episodes of {Path(log.table.name).name}",
            describe(other) if other else None,
        )
        names = Names(describe(subject), scope, str(log.columns.reward), versus)
        records = read_metrics(folder) if folder else []
        differences = judge.contrast(subject, other)
        write_report(Path(report).expanduser(), evaluation, names, differences, records)
    return evaluation


def with_warnings(evaluation: Evaluation, log: Log, more: Sequence[str] = ()) -> Evaluation:
    """With what is wrong with the log itself."""
    warnings = [*evaluation.warnings, *more, *log.warnings, *log.suspicions]
    return replace(evaluation, warnings=list(dict.fromkeys(warnings)))


def describe(subject: Subject) -> str:
    if isinstance(subject, Policy):
        folder = f' "{subject.folder.resolve().name}"' if subject.folder else ""
        return f"the run{folder} (policy {subject.id}, learned by {subject.manifest.learner})"
    if isinstance(subject, Chosen):
        return f'the choices in the column "{subject.column}"'
    return f'always "{subject.action}"' if isinstance(subject, Always) else "choosing at random"


def needs(runs: Sequence[Policy]) -> tuple[dict[str, Kind], dict[str, str]]:
    """The features that these runs read, and how their logs spelled them."""
    kinds: dict[str, Kind] = {}
    spellings: dict[str, str] = {}
    for run in runs:
        for name, kind in run.manifest.features.items():
            if {kinds.setdefault(name, kind), kind} not in ({kind}, {"number", "boolean"}):
                raise InputError(
                    f'One run reads "{name}" as a {kinds[name]} and the other as a {kind}, so '
                    "they cannot be compared. Train both with the same --categorical and --lists."
                )
        spellings = run.manifest.spellings | spellings
    return kinds, spellings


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
