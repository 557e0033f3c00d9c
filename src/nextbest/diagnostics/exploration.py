"""Whether the behaviour policy ever varied: its model tries to foretell each logged action."""

from collections import Counter

import numpy as np
import polars as pl

from nextbest import memory
from nextbest.arrays import Floats, Indices
from nextbest.diagnostics.evidence import FEWEST_ROWS, Evidence, Feature, group_means, standardised
from nextbest.models.behaviour.choices import fit_choice_behaviour
from nextbest.models.decisions import Decisions
from nextbest.tables.layout import ACTION, AVAILABLE, EPISODE, EVERY_ACTION

MOST_ROWS, MOST_CLASSES = 4_000, 16  # so that the search takes a fraction of a second
# A rule counts as fixed if this share of rows is foretold with this confidence, and few wrongly.
# The other rows lie beside its thresholds, which a sample cannot place exactly.
FORETOLD, CONFIDENT, WRONG = 0.85, 0.9, 0.01
LEAST_GAIN_SHARE = 0.03  # of a column that is named


def deciding_columns(evidence: Evidence, skipped: set[str], available: str) -> list[str] | None:
    """The columns that fix the action in nearly every row, or None if the rule varied."""
    features = [feature for feature in evidence.features if feature.name not in skipped]
    most = min(MOST_ROWS, max(500, memory.SMALL_SAMPLE // 10 // max(len(features), 1)))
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
