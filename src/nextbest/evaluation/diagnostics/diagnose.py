"""Work out how a log was made, and act on it: its order, unit, time, period and features.

Each step sees a sample of bounded size, so together they take about a second on any log.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from operator import methodcaller

import polars as pl

from nextbest.data.log import Log
from nextbest.errors import Finding
from nextbest.evaluation.diagnostics.evidence import (
    FEW_VALUES,
    Evidence,
    Feature,
    evidence_of,
    unused_columns,
)
from nextbest.evaluation.diagnostics.fixed_rule import fixed_rule
from nextbest.evaluation.diagnostics.leaks import Leak, leak, telling_words
from nextbest.evaluation.diagnostics.left_out import suspects
from nextbest.evaluation.diagnostics.order import in_own_order
from nextbest.evaluation.diagnostics.periods import (
    asked,
    drifts,
    find_clock,
    in_current_period,
    with_clock,
)
from nextbest.evaluation.diagnostics.propensities import check_propensities
from nextbest.evaluation.diagnostics.proxies import proxies
from nextbest.evaluation.diagnostics.units import (
    MANY_UNITS,
    find_clusters,
    repeated_steps,
    with_units,
)
from nextbest.evaluation.kinds.registry import ANSWER, Function, answered
from nextbest.evaluation.unseen.ripeness import ripe
from nextbest.parallel import side_by_side
from nextbest.policy.policy import Policy
from nextbest.sources.journals import origin_of

LEADING_NUMBER = r"^\s*(-?[0-9]+\.?[0-9]*)(?: ?[^0-9\s]{0,8})\s*$"  # as in "12.5" and "12.5 kg"
# Checks that depend on no other. A new one is a function, and its name here.
CHECKS: tuple[Callable[[Evidence, Log], list[Finding]], ...] = (drifts, repeated_steps)


def diagnosed(
    log: Log, runs: Sequence[Policy] = (), *, learns: bool = False, whole_period: bool = False
) -> Log:
    """Return the log as it should be learned from and judged, with what was found.

    Args:
        log: As it was read.
        runs: The policies that will be judged on it.
        learns: Whether a policy will learn from it, and so see any date among the features.
        whole_period: Whether the caller has chosen the period already.
    """
    log = in_own_order(log, unused_columns(log))
    overruled = log.columns.overrule
    if evidence := evidence_of(log):
        steady: set[str] = set()
        if "unit" not in overruled and (clusters := find_clusters(evidence)):
            log, steady = log.with_findings(clusters.finding), clusters.steady
            if not log.has_units:
                log = with_units(log, clusters.key)
            evidence = replace(evidence, unit=clusters.of_rows(evidence))
        cuts = is_sure = bool(log.time)
        if not log.time and "time" not in overruled and (clock := find_clock(evidence)):
            log, evidence = with_clock(log, evidence, clock)
            is_learned = learns and clock.column.kind == "date" and log.time in log.features
            cuts, is_sure = clock.may_be and not is_learned, clock.is_sure
            if is_sure:  # as reading does with --time
                log, every = ripe(log), log.size.episodes
                evidence = evidence if log.size.episodes == every else evidence_of(log) or evidence
            elif clock.may_be and clock.column.kind == "date" and _seems_unripe(log):
                log = asked(log, "unripe", "Its latest rows look as if outcomes had yet to come.")
        log = log.with_findings(*(each for check in CHECKS for each in check(evidence, log)))
        log = _with_misread_numbers(log, evidence)
        log, evidence = _with_sound_columns(log, evidence, steady, runs)
        if cuts and not (whole_period or "period" in overruled or log.diagnosis.doubts):
            log = in_current_period(log, evidence, is_sure)
    return replace(log, diagnosis=replace(log.diagnosis, proxies=tuple(proxies(log))))


def _seems_unripe(log: Log) -> bool:
    return len(ripe(log).diagnosis.findings) > len(log.diagnosis.findings)


def leaks_used(function: Function, answers: Log, understood: Log) -> list[Finding]:
    """Doubt a function whose `answers` change once a column that leaks is turned upside down."""
    doubts = []
    for each in understood.diagnosis.decided:
        if each.kind.startswith("leaks_") and (name := each.column):
            turned = answers.with_parts(methodcaller("with_columns", pl.col(name).reverse()))
            again = answered(function, turned)[1]
            if not again.parts.select(ANSWER).equals(answers.parts.select(ANSWER)):
                sign = f"gives away the {each.kind.removeprefix('leaks_')}"
                doubts.append(Leak("leaks_reward", name, sign).finding(named=False, read=True))
    return list(filter(None, doubts))


def as_released(log: Log) -> Log:
    """Return the log as releases without `decided` learned from it, for a run that one began.

    Its checkpoint needs the same rows, order and features. So what would be decided now is a doubt.
    """
    now = diagnosed(log, learns=True).diagnosis
    if not log.has_units and (evidence := evidence_of(log)):
        clusters = find_clusters(evidence)
        log = with_units(log, clusters.key) if clusters and clusters.is_whole else log
    kept = [each for each in now.findings if each.effect != "decided"]
    for each in (each for each in now.findings if each.effect == "decided"):
        if each.kind == "unit" and log.has_units:
            kept.append(each)
            continue
        said = (
            "An earlier release began this run, which goes on as it was. Train it again with "
            f"--overwrite, and then: {each.message}"
        )
        kept.append(Finding("released", said, each.column, "doubt"))
    return replace(log, diagnosis=replace(now, findings=tuple(kept), unasked={}))


def _with_misread_numbers(log: Log, evidence: Evidence) -> Log:
    """Let the verdict go by the numbers in a column that stray text turned into many labels.

    As labels they tell its models next to nothing, and the old rule may have gone by them.
    """
    if log.has_propensities:
        return log
    declared, numbers = log.table.matches(log.columns.categorical), {}
    for each in (*evidence.features, *evidence.context):
        if each.kind == "label" and each.distinct > FEW_VALUES and each.name not in declared:
            number = pl.col(each.name).str.extract(LEADING_NUMBER).cast(pl.Float64)
            if evidence.rows.select(number.is_not_null().mean()).item() >= 1 / 2:
                numbers[f"{each.name}, as a number"] = number
    if not numbers:
        return log
    log = log.with_parts(lambda part: part.with_columns(**numbers))
    return replace(log, confounders=log.confounders | dict.fromkeys(numbers, "number"))


def _with_sound_columns(
    log: Log, evidence: Evidence, steady: set[str], runs: Sequence[Policy]
) -> tuple[Log, Evidence]:
    """Find leaks, wrong propensities and a rule that never varied, each of which mimics another."""
    # What describes a whole unit goes with the action by the design, and not by a leak.
    whole = (each for each in evidence.features if log.has_units and each.is_steady(evidence.unit))
    spared = steady | {each.name for each in whole if not evidence.rows_are_units}
    misfit = check_propensities(evidence, log)
    explained = bool(misfit and misfit.explains)
    spared |= {misfit.column.name} if misfit and misfit.column and explained else set()
    tried = [each for each in evidence.features if each.name not in spared]
    tried += telling_words(evidence, log)
    leaks = [each for each in side_by_side(partial(leak, evidence, explained), tried) if each]
    leaks = list({each.name: each for each in leaks}.values())  # one for each column
    leaks += [Leak.of_unit(each) for each in evidence.features if _only_names_units(each, log)]
    if (origin := origin_of(log.table)) and origin.beside is None:
        leaks = [each for each in leaks if each.kind == "id"]  # a request precedes its decision

    flags = (log.columns, *(run.manifest.columns for run in runs))
    named = log.table.matches(
        name for each in flags for name in (*(each.features or ()), *each.bound_columns)
    )
    read = {name for run in runs for name in run.manifest.features}
    findings = [each.finding(each.name in named, each.name in read) for each in leaks]
    out = [each for each in leaks if each.leaves_out and each.name not in named]
    unasked = {each.name: log.features[each.name] for each in out if not each.is_certain}
    if out:
        log = log.without_features({each.name for each in out})
        kept = [each for each in evidence.features if each.name in log.features]
        evidence = replace(evidence, features=kept)
        misfit = misfit and check_propensities(evidence, log)
    if misfit:
        column = misfit.finding.column
        findings = [misfit.finding, *(x for x in findings if x and x.column != column)]
    fixed = fixed_rule(evidence, {*(each.name for each in leaks), *spared}, log)
    log = log.with_findings(*filter(None, findings), *(Finding("fixed_rule", x) for x in fixed))
    if log.has_propensities:  # they are believed, so the old rule went by nothing else
        return log, evidence
    others = suspects(evidence, steady)
    log = log.with_cells({each.name: each.reading for each in others})
    unasked |= {each.name: each.kind for each in others}
    return replace(log, diagnosis=replace(log.diagnosis, unasked=unasked)), evidence


def _only_names_units(feature: Feature, log: Log) -> bool:
    """Whether a feature is the unit that was found, and an id, as --unit would have taken it."""
    many = feature.distinct >= MANY_UNITS and not feature.ordered and log.size.longest == 1
    return feature.name == log.unit and (many or feature.is_named_id)
