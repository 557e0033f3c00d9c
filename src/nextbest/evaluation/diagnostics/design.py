"""How the log was made: what was assigned as one, what changed, and whether the rule varied."""

import shlex
from collections import Counter

import numpy as np
import polars as pl

from nextbest import memory
from nextbest.arrays import Floats, Indices
from nextbest.data.layout import ACTION, AVAILABLE, EPISODE, EVERY_ACTION, STEP, TIME
from nextbest.data.log import Log
from nextbest.errors import Finding, listing
from nextbest.evaluation.diagnostics.evidence import (
    FEWEST_ROWS,
    MOST_COMPARED,
    NEARLY_ALL,
    Evidence,
    Feature,
    codes_of,
    group_means,
    standardised,
)
from nextbest.evaluation.diagnostics.leaks import copies_amount
from nextbest.models.behaviour import fit_choice_behaviour
from nextbest.models.decisions import Decisions
from nextbest.models.significance import critical_z

# A column is a unit if the action never varies within it. tests/evaluation/test_traps.py and
# tests/logs/test_suspects.py hold the logs on either side of these.
FEWEST_GROUPS = 6
FEWEST_PAIRS = 25  # that chance would have parted; all agree by luck about exp(-25) of the time
LEAST_SHARED = 0.2  # of the rows must share their value with another
FEW_RUNS = 0.15  # of its values; an action that changes so seldom along a number follows a rule

PERIODS = 4  # of the log, whose means are compared
LEAST_SHIFT = 0.15  # standard deviations of a row; a smaller drift is not worth a warning

SEARCHED_ROWS, MOST_CLASSES = 4_000, 16  # so that the search takes a fraction of a second
# A rule counts as fixed if this share of rows is foretold with this confidence, and few wrongly.
# The other rows lie beside its thresholds, which a sample cannot place exactly.
FORETOLD, CONFIDENT, WRONG = 0.85, 0.9, 0.01
LEAST_GAIN_SHARE = 0.03  # of a column that is named
EXPLORE = "Log some decisions made at random: `nextbest serve` does with --explore 0.1."


def groupings(evidence: Evidence) -> list[Feature]:
    """Return the columns within which the action never varies, with the likeliest unit first.

    Each of the log's own units, or episodes, counts once.
    """
    firsts = np.unique(evidence.unit, return_index=True)[1]
    taken = evidence.rows[ACTION].gather(firsts)
    action = codes_of(taken if evidence.labelled else taken.to_frame().hash_rows())
    parted = 1 - ((np.bincount(action) / len(action)) ** 2).sum()
    units = []
    for column in (*evidence.features, *evidence.context, *evidence.left_out):
        codes = column.codes[firsts]
        order = np.argsort(codes, kind="stable")[np.count_nonzero(codes == 0) :]
        pairs, changes = np.diff(codes[order]) == 0, np.diff(action[order]) != 0
        groups = 1 + int(np.count_nonzero(~pairs))
        if pairs.sum() < max(FEWEST_PAIRS / (parted or 1e-9), LEAST_SHARED * len(codes)):
            continue
        if groups < FEWEST_GROUPS or changes[pairs].mean() > 1 - NEARLY_ALL:
            continue
        if _is_the_action(column, groups, evidence):
            continue
        ruled = column in evidence.features and column.ordered and evidence.propensity is None
        if not (ruled and changes.sum() <= FEW_RUNS * groups):
            units.append((groups, _is_measured(column), column))
    # A coarser column holds the finer ones, and an id says more than a measure that goes with it.
    return [column for *_, column in sorted(units, key=lambda each: (each[1], each[0]))]


def _is_the_action(column: Feature, groups: int, evidence: Evidence) -> bool:
    if evidence.labelled:
        return groups <= len(np.unique(evidence.action))
    return copies_amount(column, evidence)


def _is_measured(column: Feature) -> bool:
    return column.cells.dtype.is_float() and bool((column.cells % 1 != 0).any())


def unit_advice(column: Feature) -> str:
    return (
        f'The action never varies within "{column.name}". If each of its {column.distinct:,} '
        "values was given an action as a whole, its rows are no separate evidence: pass "
        f"--unit {shlex.quote(column.name)}. Leaving the column out does not mend that. Until "
        "then, the verdict treats it as a unit all the same."
    )


def drifts(evidence: Evidence, log: Log) -> list[Finding]:
    """Find changes of the old rule and of the reward over the log's period.

    Only first rows count, since later ones also differ by how long an episode has run.
    """
    first = (evidence.rows[STEP] == 0).to_numpy()
    if not log.columns.time or not first.any():
        return []
    times = codes_of(evidence.rows[TIME].filter(first))
    period = np.searchsorted(np.quantile(times, np.arange(1, PERIODS) / PERIODS), times)
    weight, unit, action = evidence.weight[first], evidence.unit[first], evidence.action[first]
    when, findings = f'over "{log.columns.time}"', []
    actions = np.argsort(-np.bincount(action))[:MOST_COMPARED]
    critical = critical_z((len(actions) + 1) * PERIODS * (PERIODS - 1))

    for each in actions:
        if shift := _shift(1.0 * (action == each), period, weight, unit, critical):
            named = log.actions.is_labelled and f'"{log.actions.by_index(None)[each]}"'
            message = (
                f"The old rule changed {when}: the share of {named or 'some actions'} went from "
                f"{shift[0]:.0%} to {shift[1]:.0%}. The verdict allows for when a row was logged, "
                "and its lift is over the old rule as it was on average."
            )
            findings.append(Finding("rule_changed", message, log.columns.time))
            break
    if shift := _shift(
        log.sign * evidence.reward.cells.to_numpy()[first], period, weight, unit, critical
    ):
        message = (
            f'"{log.columns.reward}" drifted {when}: the mean of an episode\'s first row went from '
            f"{shift[0]:.3g} to {shift[1]:.3g}. The verdict allows for that, and is about the "
            "whole period. To judge on the latest episodes alone, train with --holdout-by time."
        )
        findings.append(Finding("reward_drifted", message, log.columns.reward))
    return findings


def _shift(
    values: Floats, period: Indices, weight: Floats, unit: Indices, critical: float
) -> tuple[float, float] | None:
    """Return the means of the two periods that differ most, in order, if they clearly do."""
    totals = np.bincount(period, weight)
    filled = np.flatnonzero(totals)
    if len(filled) < 2:
        return None
    means = np.bincount(period, weight * values) / np.maximum(totals, 1e-300)
    early, late = sorted(filled[[means[filled].argmin(), means[filled].argmax()]])
    missed = values - np.average(values, weights=weight)
    share = (period == late) / totals[late] - (period == early) / totals[early]
    error = np.linalg.norm(np.bincount(unit, share * weight * missed))
    least = max(critical * error, LEAST_SHIFT * np.average(missed**2, weights=weight) ** 0.5)
    return (
        (float(means[early]), float(means[late]))
        if abs(means[late] - means[early]) > least > 0
        else None
    )


def fixed_rule(evidence: Evidence, accused: set[str], log: Log) -> list[str]:
    """Say if the old rule never varied. The `accused` columns cannot be what it went by."""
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
    if not (columns := _deciding_columns(evidence, accused, log.columns.available or "")):
        return []
    return [
        f'The logging rule seems never to have varied: "{action}" follows from {listing(columns)} '
        f"in nearly every row, {loss} {EXPLORE} Or, if a column was recorded after the decision, "
        "leave it out with --ignore."
    ]


def _deciding_columns(evidence: Evidence, skipped: set[str], available: str) -> list[str] | None:
    """Return the columns that fix the action in nearly every row, or None if the rule varied."""
    features = [feature for feature in evidence.features if feature.name not in skipped]
    most = min(SEARCHED_ROWS, max(500, memory.SMALL_SAMPLE // 10 // max(len(features), 1)))
    rows = np.random.default_rng(0).permutation(np.flatnonzero(evidence.free))[:most]
    kinds, action = np.unique(evidence.action[rows], return_inverse=True)
    if len(rows) < FEWEST_ROWS or len(kinds) > MOST_CLASSES:
        return None
    columns = _inputs(features, rows, action)
    if available:
        columns += [([available], 1.0 * evidence.offers(int(kind))[rows]) for kind in kinds]
    if not columns:
        return None
    taken = pl.DataFrame({EPISODE: rows, ACTION: action}).with_columns(
        EVERY_ACTION.alias(AVAILABLE)
    )
    decisions = Decisions(
        taken, np.column_stack([values for _, values in columns]).astype(np.float32)
    )
    behaviour = fit_choice_behaviour(decisions, len(kinds), rough=True)
    chances = behaviour.probabilities(decisions, np.ones((len(rows), len(kinds)), bool))
    surest = np.argsort(-chances.max(axis=1))[: round(FORETOLD * len(rows))]
    wrong = chances[surest].argmax(axis=1) != action[surest]
    if chances[surest[-1]].max() < CONFIDENT or wrong.mean() > WRONG:
        return None
    used: Counter[str] = Counter()
    for (names, _), gain in zip(columns, behaviour.gains(len(columns)), strict=True):
        used.update(dict.fromkeys(names, int(gain)))
    named = {name for name, gain in used.most_common(5) if gain > LEAST_GAIN_SHARE * used.total()}
    return [name for name in used if name in named]


def _inputs(
    features: list[Feature], rows: Indices, action: Indices
) -> list[tuple[list[str], Floats]]:
    """Return what the trees may split on, each with the columns that it is made from."""
    inputs: list[tuple[list[str], Floats]] = []
    for feature in features:
        codes = feature.codes[rows]
        if feature.ordered:
            inputs.append(([feature.name], codes.astype(float)))
        elif 10 * feature.distinct <= len(rows):  # labels that go with one action lie together
            inputs.append(([feature.name], group_means(codes, action.astype(float)) + codes / 1e5))
    numeric = [feature for feature in features if feature.ordered]
    if 2 <= len(numeric) <= len(rows) / 20 and np.ptp(action):
        # A rule may go by a weighted sum, which splits on single columns only approach.
        cells = [each.cells.fill_null(0).clip(-1e100, 1e100).to_numpy()[rows] for each in numeric]
        table = np.column_stack([np.ones(len(rows)), *map(standardised, cells)])
        weights = np.linalg.lstsq(table, np.eye(action.max() + 1)[action])[0]
        scores, sizes = table @ weights, np.abs(weights[1:]).max(axis=1)
        names = [numeric[at].name for at in np.flatnonzero(sizes >= 0.2 * sizes.max())]
        for at, score in enumerate(scores.T):
            inputs.append((names, score - np.delete(scores, at, axis=1).max(axis=1)))
    return inputs
