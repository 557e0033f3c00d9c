"""Whether the old rule ever varied, by a quick model of it."""

from collections import Counter

import numpy as np
import polars as pl

from nextbest import memory
from nextbest.arrays import Floats, Indices
from nextbest.data.layout import ACTION, AVAILABLE, EPISODE, EVERY_ACTION
from nextbest.data.log import Log
from nextbest.errors import listing
from nextbest.evaluation.diagnostics.evidence import (
    FEWEST_ROWS,
    Evidence,
    Feature,
    group_means,
    standardised,
)
from nextbest.models.behaviour import fit_choice_behaviour
from nextbest.models.decisions import Decisions

Inputs = list[tuple[list[str], Floats]]  # each with the columns that it is made from

SEARCHED_ROWS, MOST_CLASSES = 4_000, 16  # so that the search takes a fraction of a second
# A rule counts as fixed if this share of rows is foretold with this confidence, and few wrongly.
# The other rows lie beside its thresholds, which a sample cannot place exactly.
FORETOLD, CONFIDENT, WRONG = 0.85, 0.9, 0.01
LEAST_GAIN_SHARE = 0.03  # of a column that is named
EXPLORE = "Log some decisions made at random: `nextbest plan` sizes such an experiment."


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
        "name it in --after."
    ]


def _deciding_columns(evidence: Evidence, skipped: set[str], available: str) -> list[str] | None:
    """Return the columns that fix the action in nearly every row, or None if the rule varied."""
    features = [feature for feature in evidence.features if feature.name not in skipped]
    most = min(SEARCHED_ROWS, max(500, memory.SMALL_SAMPLE // 10 // max(len(features), 1)))
    rows = np.random.default_rng(0).permutation(np.flatnonzero(evidence.free))[:most]
    kinds, action = np.unique(evidence.action[rows], return_inverse=True)
    if len(rows) < FEWEST_ROWS or len(kinds) > MOST_CLASSES:
        return None
    columns = rule_inputs(features, rows, action)
    if available:
        columns += [([available], 1.0 * evidence.offers(int(kind))[rows]) for kind in kinds]
    if not columns:
        return None
    chances, gains = fitted_rule(columns, action, rows)
    surest = np.argsort(-chances.max(axis=1))[: round(FORETOLD * len(rows))]
    wrong = chances[surest].argmax(axis=1) != action[surest]
    if chances[surest[-1]].max() < CONFIDENT or wrong.mean() > WRONG:
        return None
    used: Counter[str] = Counter()
    for (names, _), gain in zip(columns, gains, strict=True):
        used.update(dict.fromkeys(names, int(gain)))
    named = {name for name, gain in used.most_common(5) if gain > LEAST_GAIN_SHARE * used.total()}
    return [name for name in used if name in named]


def fitted_rule(inputs: Inputs, action: Indices, group: Indices) -> tuple[Floats, Floats]:
    """Return each row's chances, by trees that did not see its group, and each input's gain."""
    count = int(action.max()) + 1
    taken = pl.DataFrame({EPISODE: group, ACTION: action}).with_columns(
        EVERY_ACTION.alias(AVAILABLE)
    )
    state = np.column_stack([values for _, values in inputs]).astype(np.float32)
    behaviour = fit_choice_behaviour(decisions := Decisions(taken, state), count, rough=True)
    chances = behaviour.probabilities(decisions, np.ones((len(action), count), bool))
    return chances, behaviour.gains(len(inputs))


def rule_inputs(features: list[Feature], rows: Indices, action: Indices) -> Inputs:
    """Return what the trees may split on."""
    inputs: Inputs = []
    for feature in features:
        codes = feature.codes[rows]
        if feature.ordered:
            inputs.append(([feature.name], codes.astype(float)))
        elif 10 * feature.distinct <= len(rows):  # labels that go with one action lie together
            inputs.append(([feature.name], group_means(codes, action.astype(float)) + codes / 1e5))
    numeric = [feature for feature in features if feature.ordered]
    if 2 <= len(numeric) <= len(rows) / 20 and np.ptp(action):
        # A rule may go by a weighted sum, which splits on single columns only approach.
        cells = [each.numbers[rows] for each in numeric]
        table = np.column_stack([np.ones(len(rows)), *map(standardised, cells)])
        weights = np.linalg.lstsq(table, np.eye(action.max() + 1)[action])[0]
        scores, sizes = table @ weights, np.abs(weights[1:]).max(axis=1)
        names = [numeric[at].name for at in np.flatnonzero(sizes >= 0.2 * sizes.max())]
        for at, score in enumerate(scores.T):
            inputs.append((names, score - np.delete(scores, at, axis=1).max(axis=1)))
    return inputs
