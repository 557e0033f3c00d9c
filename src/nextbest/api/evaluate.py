"""`evaluate`: judge a run, a function or a simple rule on a log."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import polars as pl

from nextbest.api.read import noted, paths_read, read_for, refuse_columns, with_outcomes
from nextbest.api.scored import compared_alone, with_scores
from nextbest.api.verdict import Baseline, loaded, no_verdict, verdict, with_choices
from nextbest.data.log import Log
from nextbest.errors import Finding, InputError, counted
from nextbest.evaluation.actions import Compared
from nextbest.evaluation.diagnostics.diagnose import diagnosed, leaks_used
from nextbest.evaluation.kinds import registry as targets
from nextbest.evaluation.kinds.registry import Function, answered
from nextbest.evaluation.nuisances import Nuisances
from nextbest.evaluation.result import Evaluation
from nextbest.evaluation.scores import Scores
from nextbest.files import PathLike
from nextbest.learners.limited.accounts import Accounts
from nextbest.outputs import check_report
from nextbest.parallel import connect, one_blas_thread
from nextbest.policy.learned import learned_by, unseen_by
from nextbest.policy.limits import Costs, Limit, Terms
from nextbest.policy.policy import Policy
from nextbest.policy.run_folder import read_metrics, stored_request
from nextbest.progress import reworded
from nextbest.report.contents import ReportContents
from nextbest.report.page import write_report
from nextbest.significance import FEWEST_EFFECTIVE
from nextbest.spec import merged, parse_spec, read_toml


def evaluate(
    log: Any,
    policy: Policy | PathLike | Function | None = None,
    *,
    choice: str | None = None,
    always: Any = None,
    uniform: bool = False,
    score: Any = None,
    against: Policy | PathLike | Function | None = None,
    against_always: Any = None,
    against_choice: str | None = None,
    hidden_bias: float | None = None,
    costs: Costs | str | None = None,
    budget: float | str | None = None,
    limit: str | Sequence[str] | None = None,
    limits: Sequence[Mapping[str, Any]] | None = None,
    gamma: float | None = None,
    report: PathLike | None = None,
    title: str | None = None,
    units: str | None = None,
    config: PathLike | None = None,
    cluster: str | None = None,
    **columns: Any,
) -> Evaluation:
    """Say whether a policy beats the rule that made a log, or another baseline.

    Name one thing to judge: `policy`, `choice`, `always` or `uniform`. A run brings its own
    columns, costs, limits and gamma, unless others are given. Episodes that it or a baseline run
    learned from are left out.

    Args:
        log: A `Log`, or a source as `read_log` takes it.
        policy: A policy, its run folder, or a function from a frame of features to actions.
        choice: The name of a column that holds an action for each row.
        always: One action, taken in every row.
        uniform: Whether to judge choosing among the available actions at random.
        score: Columns in which other models ranked the rows for treatment, highest first. It may
            also hold functions from a frame of features to numbers, or map names to either.
        against: A policy, run folder or function to take the lift over, in place of the old rule.
        against_always: Or one action, taken in every row.
        against_choice: Or the name of a column that holds an action for each row.
        hidden_bias: The most that something unlogged may have changed the odds of an action, as a
            factor. The interval is widened to allow for it.
        costs: What each action costs in the reward's units, as a mapping or as "email=0.25,call=4".
            A cost may also be a column, or a number times one, as in "0.05*basket".
        budget: The most that an episode may cost, on average.
        limit: The most times that actions may be taken in an episode, on average, as "call=0.3" or
            a list of such texts.
        limits: Limits in their general form: mappings with `actions`, `of`, `per`, and `at_most`
            or `at_least`.
        gamma: What a reward one step later is worth. By default that is 1 where most episodes end
            and their totals differ, and otherwise 0.99.
        report: An HTML file to write.
        title: Of the report.
        units: Of the reward, such as "€" or "days".
        config: A TOML file of settings, which the keywords override.
        cluster: The address of a Dask scheduler to share the work with.
        **columns: The roles of a source's columns, as `read_log` takes them.

    Returns:
        An `Evaluation`.

    Example:
        >>> def by_membership(rows):
        ...     return ["email" if member else "call" for member in rows["member"]]
        >>> found = nextbest.evaluate(offers, by_membership, **columns)
        >>> found.verdict, round(found.lift.value, 1)
        ('better', 1.0)
    """
    named = sum(each is not None for each in (policy, choice, always)) + uniform
    if named > 1 or (not named and score is None):
        raise InputError(
            "Name one policy to judge: --run RUN, --choice COLUMN, --always ACTION or --uniform. "
            "Or name rankings with --score."
        )
    path = None if report is None else check_report(report, [*paths_read(log), config])
    run = None if policy is None or callable(policy) else loaded(policy)
    file = read_toml(config)
    given = {"against_always": against_always, "against_choice": against_choice}
    # A baseline that is given replaces the file's, of whatever sort that is.
    if against is None and not merged(given):
        given = {key: file.get(key) for key in ("against", *given)}
    own = {"gamma": gamma, "hidden_bias": hidden_bias, "title": title, "units": units}
    stored = stored_request(run.folder).get("settings", {}) if run and run.folder else {}
    kept = {key: stored.get(key) for key in ("title", "units")}
    settings = parse_spec(merged(kept, {key: file.get(key) for key in own}, given, own))
    asked = {"costs": costs, "budget": budget, "limit": limit, "limits": limits}
    terms = Terms.parse(merged({key: file.get(key) for key in asked}, asked))
    baseline = Baseline.asked(settings, against)
    runs = [*([run] if run else []), *baseline.runs]
    if isinstance(log, Log):
        refuse_columns("evaluate", columns)
    else:
        log = noted(read_for(runs, log, merged(file.get("columns", {}), columns), terms.all_limits))

    as_the_run = runs and "gamma" not in settings.model_fields_set
    gamma = runs[0].manifest.gamma if as_the_run else settings.gamma_for(log)
    if uniform and log.columns.bound_columns:
        raise InputError("--uniform takes the same bounds in every row. Give --bounds as numbers.")
    run_limits = run.manifest.limits if run else ()
    log = with_outcomes(log, terms.all_limits, run_limits)
    hidden = [] if choice is None else [log.table.need(choice, "--choice")]
    log = with_choices(log, runs, [*hidden, *baseline.hidden(log)])
    log, too_few = _new_to(runs, log)
    compared = Compared(baseline.always, parse_spec({"against_always": always}).against_always)
    log = log if score is None else with_scores(log, score)
    baseline, log = baseline.asking(log)
    if run:
        target = targets.served(run, log)
    elif callable(policy):
        target, log = answered(policy, log)
    elif not named:
        compared, target, log = compared_alone(log, baseline.always)
    elif hidden:
        target = targets.chosen(hidden[0], log)
    else:
        target = targets.uniform(log) if uniform else targets.always(always, log)
    other = baseline.target(log)

    log, read = diagnosed(log, runs), log
    if callable(policy):
        log = log.with_findings(*leaks_used(policy, read, log))
    accounts = _accounts(log, terms, runs, run_limits)
    with connect(cluster) as executor, reworded(log.worded), one_blas_thread():
        net, assessment = accounts.net(log), None
        if too_few:
            evaluation = no_verdict(too_few, log, run, [])
        else:
            nuisances = Nuisances(net, gamma, 0, executor, [*hidden, *baseline.hidden(log)])
            scores = Scores(nuisances, target, other)
            evaluation, assessment = verdict(
                scores,
                accounts,
                hidden_bias=settings.hidden_bias,
                units=settings.units,
                compared=compared,
            )
        scope = "" if too_few else "episodes"
        contents = path and ReportContents.of(net, scope, target, other, assessment)
    if path and contents:
        records = read_metrics(run.folder) if run and run.folder else []
        write_report(path, evaluation, replace(contents, title=settings.title), records)
    return evaluation


def evaluate_in_sample(
    log: Log,
    run: Policy,
    against: Policy | None,
    costs: Costs,
    gamma: float | None = None,
) -> Evaluation:
    """Judge a run on all of a log that was read for it, even on the episodes that it learned from.

    Those flatter it, so the result can show the run to be worse, but never better.
    """
    baseline = Baseline(against)
    log = diagnosed(with_choices(log, runs := [run, *baseline.runs], []), runs)
    accounts = Accounts.of(log, costs, (), run.manifest.actions)
    nuisances = Nuisances(accounts.net(log), run.manifest.gamma if gamma is None else gamma)
    return verdict(Scores(nuisances, targets.served(run, log), baseline.target(log)), accounts)[0]


def _new_to(runs: list[Policy], log: Log) -> tuple[Log, str]:
    """Return the episodes that no run learned from. If too few, return all, and the reason."""
    if not (known := [run for run in runs if learned_by(run)]):
        return log, ""
    new = log.where(pl.all_horizontal(unseen_by(run, log) for run in known))
    if (count := new.size.episodes) == log.size.episodes:
        return log, ""
    left = f"{count:,} of the {counted(log.size.episodes, 'episode')}"
    who = "the run" if len(runs) == 1 else "both runs"
    if count < FEWEST_EFFECTIVE:
        return log, (
            f"Only {left} are surely new to {who}, and a run is never judged on what it learned "
            "from. Its own verdict, in its evaluation.json and report.html, allows for that. Or "
            "judge it on a newer log."
        )
    message = (
        f"Only the {left} that are surely new to {who} judge, since a run is flattered by what it "
        "learned from. To keep more for judging, train with --holdout."
    )
    return new.with_findings(Finding("learned", message, effect="decided")), ""


def _accounts(log: Log, terms: Terms, runs: list[Policy], run_limits: Sequence[Limit]) -> Accounts:
    """Costs and limits that are given replace the run's."""
    first = runs[0].manifest if runs else None
    costs = first.costs if first and terms.costs is None else terms.costs
    return Accounts.of(
        log, costs or {}, terms.all_limits or run_limits, first.actions if first else None
    )
