"""How the log was made: what was assigned as one, what changed, and whether the rule varied."""

import shlex
from collections import Counter

import numpy as np
import polars as pl

from nextbest import memory
from nextbest.actions.choices import Choices
from nextbest.arrays import Floats, Indices
from nextbest.diagnostics.evidence import (
    FEWEST_ROWS,
    NEARLY_ALL,
    Evidence,
    Feature,
    codes_of,
    group_means,
    standardised,
)
from nextbest.diagnostics.leaks import copies_amount
from nextbest.errors import Finding
from nextbest.logs.log import Log
from nextbest.models.behaviour import fit_choice_behaviour
from nextbest.models.decisions import Decisions
from nextbest.tables.layout import ACTION, AVAILABLE, EPISODE, EVERY_ACTION, STEP, TIME

FEWEST_GROUPS = 6
FEWEST_LUCKY = 25  # pairs that chance would have parted; all of them agreeing is no luck
LEAST_SHARED = 0.2  # of the rows must share their value with another
FEW_RUNS = 0.15  # of its values; an action that changes so seldom along a number follows a rule

PERIODS = 4
DRIFT_ERRORS = 5.0  # standard errors
LEAST_SHIFT = 0.15  # standard deviations of a row
MOST_COMPARED = 8  # actions

SEARCHED_ROWS, MOST_CLASSES = 4_000, 16  # so that the search takes a fraction of a second
# A rule counts as fixed if this share of rows is foretold with this confidence, and few wrongly.
# The other rows lie beside its thresholds, which a sample cannot place exactly.
FORETOLD, CONFIDENT, WRONG = 0.85, 0.9, 0.01
LEAST_GAIN_SHARE = 0.03  # of a column that is named


def groupings(evidence: Evidence) -> list[Feature]:
    """The likeliest first. Each of the log's own units, or episodes, counts once."""
    firsts = np.unique(evidence.unit, return_index=True)[1]
    taken = evidence.rows[ACTION].gather(firsts)
    action = codes_of(taken if evidence.labelled else taken.to_frame().hash_rows())
    parted = 1 - ((np.bincount(action) / len(action)) ** 2).sum()
    found = []
    for column in (*evidence.features, *evidence.context, *evidence.left_out):
        codes = column.codes[firsts]
        order = np.argsort(codes, kind="stable")[np.count_nonzero(codes == 0) :]
        fellows, changes = np.diff(codes[order]) == 0, np.diff(action[order]) != 0
        groups = 1 + int(np.count_nonzero(~fellows))
        if fellows.sum() < max(FEWEST_LUCKY / (parted or 1e-9), LEAST_SHARED * len(codes)):
            continue
        if groups < FEWEST_GROUPS or changes[fellows].mean() > 1 - NEARLY_ALL:
            continue
        if _is_the_action(column, groups, evidence):
            continue
        ruled = column in evidence.features and column.ordered and evidence.propensity is None
        if not (ruled and changes.sum() <= FEW_RUNS * groups):
            found.append((groups, _is_measured(column), column))
    # A coarser column holds the finer ones, and an id says more than a measure that goes with it.
    return [column for *_, column in sorted(found, key=lambda each: (each[1], each[0]))]


def _is_the_action(column: Feature, groups: int, evidence: Evidence) -> bool:
    if evidence.labelled:
        return groups <= len(np.unique(evidence.action))
    return copies_amount(column, evidence)


def _is_measured(column: Feature) -> bool:
    return column.cells.dtype.is_float() and bool((column.cells % 1 != 0).any())


def advice(column: Feature) -> str:
    return (
        f'The action never varies within "{column.name}". If each of its {column.distinct:,} '
        "values was given an action as a whole, its rows are no separate evidence: pass "
        f"--unit {shlex.quote(column.name)}. Leaving the column out does not mend that. Until "
        "then, the verdict treats it as a unit all the same."
    )


def drifts(evidence: Evidence, log: Log) -> list[Finding]:
    """By episodes' first rows, since later ones also differ by how long an episode has run."""
    first = (evidence.rows[STEP] == 0).to_numpy()
    if not log.columns.time or not first.any():
        return []
    times = codes_of(evidence.rows[TIME].filter(first))
    period = np.searchsorted(np.quantile(times, np.arange(1, PERIODS) / PERIODS), times)
    weight, unit, action = evidence.weight[first], evidence.unit[first], evidence.action[first]
    when, found = f'over "{log.columns.time}"', []

    for each in np.argsort(-np.bincount(action))[:MOST_COMPARED]:
        if shift := _shift(1.0 * (action == each), period, weight, unit):
            named = isinstance(log.actions, Choices) and f'"{log.actions.labels[each]}"'
            message = (
                f"The old rule changed {when}: the share of {named or 'some actions'} went from "
                f"{shift[0]:.0%} to {shift[1]:.0%}. The verdict allows for when a row was logged, "
                "and its lift is over the old rule as it was on average."
            )
            found.append(Finding("rule_changed", message, log.columns.time))
            break
    if shift := _shift(log.sign * evidence.reward.cells.to_numpy()[first], period, weight, unit):
        message = (
            f'"{log.columns.reward}" drifted {when}: the mean of an episode\'s first row went from '
            f"{shift[0]:.3g} to {shift[1]:.3g}. The verdict allows for that, and is about the "
            "whole period. To judge on the latest episodes alone, train with --holdout-by time."
        )
        found.append(Finding("reward_drifted", message, log.columns.reward))
    return found


def _shift(
    values: Floats, period: Indices, weight: Floats, unit: Indices
) -> tuple[float, float] | None:
    """The means of the two periods that differ most, the earlier first, if they clearly do."""
    totals = np.bincount(period, weight)
    filled = np.flatnonzero(totals)
    if len(filled) < 2:
        return None
    means = np.bincount(period, weight * values) / np.maximum(totals, 1e-300)
    early, late = sorted(filled[[means[filled].argmin(), means[filled].argmax()]])
    missed = values - np.average(values, weights=weight)
    share = (period == late) / totals[late] - (period == early) / totals[early]
    error = np.linalg.norm(np.bincount(unit, share * weight * missed))
    least = max(DRIFT_ERRORS * error, LEAST_SHIFT * np.average(missed**2, weights=weight) ** 0.5)
    return (
        (float(means[early]), float(means[late]))
        if abs(means[late] - means[early]) > least > 0
        else None
    )


def deciding_columns(evidence: Evidence, skipped: set[str], available: str) -> list[str] | None:
    """The columns that fix the action in nearly every row, or None if the rule varied."""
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
    seen = Decisions(taken, np.column_stack([values for _, values in columns]).astype(np.float32))
    behaviour = fit_choice_behaviour(seen, len(kinds), rough=True)
    found = behaviour.probabilities(seen, np.ones((len(rows), len(kinds)), bool))
    surest = np.argsort(-found.max(axis=1))[: round(FORETOLD * len(rows))]
    wrong = found[surest].argmax(axis=1) != action[surest]
    if found[surest[-1]].max() < CONFIDENT or wrong.mean() > WRONG:
        return None
    used: Counter[str] = Counter()
    for (names, _), gain in zip(columns, behaviour.gains(len(columns)), strict=True):
        used.update(dict.fromkeys(names, int(gain)))
    named = {name for name, gain in used.most_common(5) if gain > LEAST_GAIN_SHARE * used.total()}
    return [name for name in used if name in named]


def _inputs(
    features: list[Feature], rows: Indices, action: Indices
) -> list[tuple[list[str], Floats]]:
    """What the trees may split on, each with the columns that it is made from."""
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
        for at, own in enumerate(scores.T):
            inputs.append((names, own - np.delete(scores, at, axis=1).max(axis=1)))
    return inputs
