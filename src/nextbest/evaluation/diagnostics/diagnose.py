"""What seems to be wrong with a log: findings, each with its kind and the flag that mends it."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

import polars as pl

from nextbest import memory
from nextbest.data.layout import ACTION, EPISODE, TIME, UNIT
from nextbest.data.log import Diagnosis, Log
from nextbest.data.past import own_features
from nextbest.errors import Finding
from nextbest.evaluation.diagnostics.design import (
    drifts,
    fixed_rule,
    groupings,
    unit_advice,
)
from nextbest.evaluation.diagnostics.evidence import Evidence, Feature, codes_of
from nextbest.evaluation.diagnostics.leaks import leak
from nextbest.evaluation.diagnostics.propensities import check_propensities
from nextbest.evaluation.diagnostics.proxies import proxies
from nextbest.models.significance import FEWEST_EFFECTIVE
from nextbest.parallel import side_by_side

MOST_ROWS = 60_000  # enough to see a leak that touches one row in a hundred
MOST_UNUSED = 60  # columns that are read again, only to be checked
TEXTS = (pl.String, pl.Categorical, pl.Enum, pl.Boolean)
# Checks that depend on no other. A new one is a function, and its name here.
CHECKS: tuple[Callable[[Evidence, Log], list[Finding]], ...] = (drifts,)


def diagnosed(log: Log) -> Log:
    """Return the log with its diagnosis. A column that seems to be a unit counts as one."""
    log = replace(log, diagnosis=(diagnosis := diagnose(log)))
    unit = diagnosis.first("unit")
    return log.with_units(unit.column) if unit and unit.column and not log.has_units else log


def diagnose(log: Log) -> Diagnosis:
    """Run every check. They see a sample of bounded size, and take about a second on any log."""
    checked = replace(log, features=own_features(log))
    findings = list(log.diagnosis.findings)
    if evidence := _evidence(checked):
        if grouped := groupings(evidence):
            evidence = replace(evidence, unit=grouped[0].codes)
            findings.append(Finding("unit", unit_advice(grouped[0]), grouped[0].name))
        findings += _of_columns(evidence, checked, {each.name for each in grouped})
        findings += [finding for check in CHECKS for finding in check(evidence, checked)]
    return Diagnosis(tuple(dict.fromkeys(findings)), tuple(proxies(log)))


def _of_columns(evidence: Evidence, log: Log, units: set[str]) -> list[Finding]:
    """Find wrong propensities, leaks and a rule that never varied. Each can mimic another."""
    # What describes a whole unit goes with the action by the design, and not by a leak.
    clustered = bool(units or log.columns.unit)
    spared = units | {f.name for f in evidence.features if clustered and f.is_steady(evidence.unit)}
    misfit = check_propensities(evidence, log)
    explained, column = (misfit.explains, misfit.column) if misfit else (False, None)
    spared |= {column.name} if column and explained else set()
    suspects = [each for each in evidence.features if each.name not in spared]
    leaking = side_by_side(partial(leak, evidence, log, explained), suspects)
    leaks = {finding.column: finding for finding in leaking if finding and finding.column}
    findings = list(leaks.values())
    if misfit:
        kind = "wrong_propensities" if misfit.sure else "doubtful_propensities"
        findings.insert(0, Finding(kind, misfit.message, column.name if column else None))
    fixed = fixed_rule(evidence, {*leaks, *spared}, log)
    return [*findings, *(Finding("fixed_rule", message) for message in fixed)]


def _evidence(log: Log) -> Evidence | None:
    rows = log.sample(min(MOST_ROWS, max(300, memory.SMALL_SAMPLE // (len(log.features) + 10))))
    rows = rows.filter(pl.col(ACTION).is_not_null()).head(2 * MOST_ROWS)
    if len(rows) < FEWEST_EFFECTIVE:
        return None

    def varied(cells: Iterable[pl.Series]) -> list[Feature]:
        plain = (Feature(each) for each in cells if not each.dtype.is_nested())
        return [each for each in plain if each.distinct > 1]

    context = [rows[name] for name in log.confounders if name != log.columns.time]
    context += [rows[TIME].alias(log.columns.time)] if log.columns.time else []
    unused = _unused(log)
    return Evidence(
        rows=rows,
        features=varied(rows[name] for name in log.features),
        sequential=log.size.longest > 1,
        labelled=rows.schema[ACTION].is_integer(),
        unit=codes_of(rows[UNIT if log.columns.unit else EPISODE]),
        context=varied(context),
        left_out=varied(map(_typed, log.cells(unused, rows))) if unused else (),
    )


def _unused(log: Log) -> list[str]:
    """Return the source's columns that have no role, and that no model sees."""
    columns = log.columns
    roles = [value for value in vars(columns).values() if isinstance(value, str)]
    used = {
        *log.features,
        *log.confounders,
        *columns.metrics,
        *roles,
        *str(columns.action).split(","),
    }
    return [
        name
        for name, dtype in log.table.schema.items()
        if name not in used
        and not name.startswith("@journal ")  # a role of a table and a journal together
        and (dtype.is_numeric() or dtype.is_temporal() or dtype in TEXTS)
        and not (columns.next_prefix and name.startswith(columns.next_prefix))
    ][:MOST_UNUSED]


def _typed(cells: pl.Series) -> pl.Series:
    """Nobody has said what these hold, so they are numbers if all of them read as numbers."""
    if cells.dtype.is_temporal():
        return cells.to_physical()
    texts = cells if cells.dtype.is_numeric() else cells.cast(pl.String).replace("", None)
    numbers = texts.cast(pl.Float64, strict=False)
    return numbers.fill_nan(None) if numbers.null_count() == texts.null_count() else texts
