"""`evaluate`: judge a run, a function or a simple rule on a log."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from nextbest.api.findings import findings, with_warnings
from nextbest.api.read import needs, noted, read_for, refuse_columns, with_features
from nextbest.errors import InputError
from nextbest.evaluation.judge import Judge
from nextbest.evaluation.result import Evaluation
from nextbest.evaluation.targets import kinds as targets
from nextbest.evaluation.targets.function import Function, answered
from nextbest.files import PathLike
from nextbest.logs.log import Log
from nextbest.parallel import connect
from nextbest.policies.policy import Policy
from nextbest.report.page import Names, write_report
from nextbest.runs.config import merged, parse_config, read_toml
from nextbest.runs.folder import read_metrics
from nextbest.runs.learned import overlap_warning
from nextbest.runs.loading import load
from nextbest.sources.files import is_path


def evaluate(
    log: Any,
    policy: Policy | PathLike | Function | None = None,
    *,
    choice: str | None = None,
    always: Any = None,
    uniform: bool = False,
    against: Policy | PathLike | None = None,
    gamma: float | None = None,
    report: PathLike | None = None,
    config: PathLike | None = None,
    cluster: str | None = None,
    **columns: Any,
) -> Evaluation:
    """Say whether a policy beats the rule that made the log, or the run `against`.

    `log` is a Log, or a source to read with the run's columns and any column flags. Give one of: a
    policy, its run folder or a function; a `choice` column that holds an action for each row; one
    action to take `always`; or `uniform`. `report` names an HTML file to write.
    """
    if sum(each is not None for each in (policy, choice, always)) + uniform != 1:
        raise InputError(
            "Name one policy to judge: --run RUN, --choice COLUMN, --always ACTION or --uniform."
        )
    path = None if report is None else _report_path(report, log)
    run = None if policy is None or callable(policy) else _loaded(policy)
    rival = None if against is None else _loaded(against)
    runs, file = [each for each in (run, rival) if each], read_toml(config)
    usual = {"gamma": runs[0].manifest.gamma} if runs else {}
    gamma = parse_config(merged(usual, {"gamma": file.get("gamma")}, {"gamma": gamma})).gamma
    if isinstance(log, Log):
        refuse_columns("evaluate", columns)
    else:
        log = noted(read_for(runs, log, merged(file.get("columns", {}), columns)))

    hidden = [] if choice is None else [log.table.need(choice, "--choice")]
    kinds, spellings = needs(runs)
    log = with_features(log, kinds | dict.fromkeys(hidden, log.actions.cell_kind), spellings)
    log = replace(log, features={n: k for n, k in log.features.items() if n not in hidden})
    if run:
        target = targets.served(run, log)
    elif callable(policy):
        target, log = answered(policy, log)
    elif hidden:
        target = targets.chosen(hidden[0], log)
    else:
        target = targets.uniform(log) if uniform else targets.always(always, log)
    other = targets.served(rival, log) if rival else None

    with connect(cluster) as executor:
        judge = Judge(log, gamma, 0, executor, hidden)
        evaluation = findings(judge, target, other)
    seen = [warning for each in runs if (warning := overlap_warning(log, each))]
    evaluation = with_warnings(evaluation, log, seen)
    if path:
        scope, versus = (
            f"episodes of {Path(log.table.name).name}",
            other.description if other else None,
        )
        names = Names(target.description, scope, str(log.columns.reward), versus)
        records = read_metrics(run.folder) if run and run.folder else []
        write_report(path, evaluation, names, judge.contrast(target, other), records)
    return evaluation


def _report_path(report: PathLike, log: Any) -> Path:
    path = Path(report).expanduser()
    if path.is_dir():
        raise InputError(f"--report {report} is a folder. Name a file, such as report.html.")
    if is_path(log) and path.resolve() == Path(log).expanduser().resolve():
        raise InputError(f"--report {report} is the log itself. Name another file.")
    return path


def _loaded(run: Policy | PathLike) -> Policy:
    if isinstance(run, Policy):
        return run
    if is_path(run):
        return load(run)
    raise InputError(
        "A policy is what nextbest.load gives, a run folder or a function, "
        f"not a {type(run).__name__}."
    )
