"""What seems to be wrong with a log: findings, each with its kind and the flag that mends it."""

import re
import shlex
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl

from nextbest import memory
from nextbest.diagnostics.design import advice, deciding_columns, drifts, groupings
from nextbest.diagnostics.evidence import Evidence, Feature, codes_of
from nextbest.diagnostics.leaks import follows_action, shows_action, shows_reward
from nextbest.diagnostics.propensities import check_propensities
from nextbest.diagnostics.proxies import proxies
from nextbest.errors import Finding, listing
from nextbest.logs.log import Diagnosis, Log
from nextbest.logs.past import own_features
from nextbest.parallel import side_by_side
from nextbest.tables.layout import ACTION, EPISODE, ROW, TIME, UNIT

MOST_ROWS = 60_000  # enough to see a leak that touches one row in a hundred
FEWEST_DECISIONS = 30
MOST_UNUSED = 60  # columns that are read again, only to be checked
TEXTS = (pl.String, pl.Categorical, pl.Enum, pl.Boolean)
ID_NAME = re.compile(r"(^|[\W_])(?i:id|uuid|guid|key|no|number|index)$|[a-z](Id|ID)$")
EXPLORE = "Log some decisions made at random: `nextbest serve` does with --explore 0.1."
# Checks that depend on no other. A new one is a function, and its name here.
CHECKS: tuple[Callable[[Evidence, Log], list[Finding]], ...] = (drifts,)


def diagnosed(log: Log) -> Log:
    """The log with its diagnosis, in which a column that seems to be a unit counts as one."""
    log = replace(log, diagnosis=(diagnosis := diagnose(log)))
    unit = diagnosis.first("unit")
    return log.with_units(unit.column) if unit and unit.column and not log.has_units else log


def diagnose(log: Log) -> Diagnosis:
    """From a sample of bounded size, so this takes about a second on any log."""
    own = replace(log, features=own_features(log))
    found: list[Finding] = []
    if evidence := _evidence(own):
        if grouped := groupings(evidence):
            evidence = replace(evidence, unit=grouped[0].codes)
            found.append(Finding("unit", advice(grouped[0]), grouped[0].name))
        found += _of_columns(evidence, own, {each.name for each in grouped})
        found += [finding for check in CHECKS for finding in check(evidence, own)]
    return Diagnosis(tuple(found), tuple(proxies(log)))


def _of_columns(evidence: Evidence, log: Log, units: set[str]) -> list[Finding]:
    """Wrong propensities, leaks and a rule that never varied, each of which can mimic another."""
    # What describes a whole unit goes with the action by the design, and not by a leak.
    clustered = bool(units or log.columns.unit)
    spared = units | {f.name for f in evidence.features if clustered and f.is_steady(evidence.unit)}
    misfit = check_propensities(evidence, log)
    explained, column = (misfit.explains, misfit.column) if misfit else (False, None)
    spared |= {column.name} if column and explained else set()
    suspects = [each for each in evidence.features if each.name not in spared]
    each = side_by_side(partial(_of_feature, evidence, log, explained), suspects)
    leaks = {finding.column: finding for finding in each if finding and finding.column}
    found = list(leaks.values())
    if misfit:
        kind = "wrong_propensities" if misfit.sure else "doubtful_propensities"
        found.insert(0, Finding(kind, misfit.message, column.name if column else None))
    fixed = _never_varied(evidence, {*leaks, *spared}, log)
    return [*found, *(Finding("fixed_rule", message) for message in fixed)]


def _evidence(log: Log) -> Evidence | None:
    rows = log.sample(min(MOST_ROWS, max(300, memory.SMALL_SAMPLE // (len(log.features) + 10))))
    rows = rows.filter(pl.col(ACTION).is_not_null()).head(2 * MOST_ROWS)
    if len(rows) < FEWEST_DECISIONS:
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
    """The source's columns that have no role, and that no model sees."""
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


def _of_feature(evidence: Evidence, log: Log, explained: bool, feature: Feature) -> Finding | None:
    """`explained` says that wrong propensities account for what differs by action."""
    name, ignore = f'"{feature.name}"', f"--ignore {shlex.quote(feature.name)}"
    afterwards = f"If it was recorded after the decision, leave it out with {ignore}."
    if log.features[feature.name] != "date" and (unit := _identifies(feature, evidence)):
        # Ids that count up tell when a row was logged, and the verdict may need that.
        counts = feature.ordered and feature.cells.is_sorted() and not log.columns.time
        timing = "" if not counts else " If it counts up with time, make it --time instead."
        message = (
            f"{name} looks like an id: each {unit} has a value of its own, which says nothing "
            f"about new ones. Leave it out with {ignore}.{timing}"
        )
        return Finding("id", message, feature.name)
    if shows_action(feature, evidence):
        message = f"{name} gives away the action. {afterwards}"
        if evidence.propensity is None:
            message += " If the old rule went by it alone, that rule never varied."
        return Finding("leaks_action", message, feature.name)
    # A process with one column has no other state to go by.
    if evidence.sequential and len(evidence.features) == 1:
        return None
    if how := shows_reward(feature, evidence):
        message = f"{name} gives away the reward: {how}. {afterwards}"
        return Finding("leaks_reward", message, feature.name)
    if not explained and follows_action(feature, evidence):
        message = (
            f"{name} gives away part of the reward: it differs by action in a way that the "
            "propensities cannot explain. If it was known before the decision, they are wrong, and "
            f"leaving it out would only hide that: correct --propensity. {afterwards}"
        )
        return Finding("follows_action", message, feature.name)
    return None


def _identifies(feature: Feature, evidence: Evidence) -> str:
    """What the column only tells apart, if anything: each row, or each episode."""
    rows = evidence.rows
    starts = rows[EPISODE].is_first_distinct().to_numpy()
    steady = evidence.sequential and not np.diff(feature.codes)[~starts[1:]].any()
    kept = starts if steady else np.ones(len(rows), bool)
    cells = feature.cells.filter(kept).gather(rows[ROW].filter(kept).arg_sort()).drop_nulls()
    if len(cells) < FEWEST_DECISIONS or cells.n_unique() < (1 if feature.ordered else 0.95) * len(
        cells
    ):
        return ""
    if feature.ordered:
        numbers = cells.to_numpy()
        if (numbers % 1).any():
            return ""
        # Whole numbers this close together would not all differ by chance.
        crowded = len(numbers) ** 2 > 80 * np.ptp(np.quantile(numbers, [0.25, 0.75]))
        counting = (np.diff(numbers) > 0).all()
        if not (crowded or counting or ID_NAME.search(feature.name)):
            return ""
    return "episode" if steady else "row"


def _never_varied(evidence: Evidence, accused: set[str], log: Log) -> list[str]:
    action, propensity, free = log.columns.action, evidence.propensity, evidence.free
    loss = "so the log cannot show what another action would have earned."
    if evidence.rows[ACTION].n_unique() == 1:
        return [f'The logging rule never varied: "{action}" is always the same, {loss} {EXPLORE}']
    if not evidence.labelled or not free.any():
        return []
    if propensity is not None and (propensity[free] > 0.999).mean() > 0.95:
        given = log.columns.propensity
        where = f'"{given}"' if isinstance(given, str) else "--propensity"
        return [f"The logging rule never varied: {where} is 1 nearly throughout, {loss} {EXPLORE}"]
    if propensity is not None and propensity[free].mean() > 0.9:
        return []  # it seldom strayed, but its propensities say that it did
    if not (columns := deciding_columns(evidence, accused, log.columns.available or "")):
        return []
    return [
        f'The logging rule seems never to have varied: "{action}" follows from {listing(columns)} '
        f"in nearly every row, {loss} {EXPLORE} Or, if a column was recorded after the decision, "
        "leave it out with --ignore."
    ]
