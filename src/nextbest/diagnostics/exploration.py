"""Whether the logging rule ever varied: a small tree tries to foretell each of its actions."""

from collections import Counter

import numpy as np

from nextbest.arrays import Floats, Indices
from nextbest.diagnostics.evidence import Evidence, Feature, group_means, standardised

MOST_ROWS, MOST_CELLS = 4_000, 200_000
MOST_CLASSES = 16
DEEPEST = 7
FEWEST_IN_LEAF = 10


def deciding_columns(evidence: Evidence, skipped: set[str], available: str) -> list[str] | None:
    """The columns that fix the action in nearly every row, or None if the rule varied."""
    features = [feature for feature in evidence.features if feature.name not in skipped]
    most = min(MOST_ROWS, max(500, MOST_CELLS // max(len(features), 1)))
    rows = np.random.default_rng(0).permutation(np.flatnonzero(evidence.free))[:most]
    if len(rows) < 100:
        return None
    kinds, action = np.unique(evidence.action[rows], return_inverse=True)
    if len(kinds) > MOST_CLASSES:
        return None
    columns = _inputs(features, rows, action)
    if available:
        columns += [([available], 1.0 * evidence.offers(int(kind))[rows]) for kind in kinds]
    used: Counter[str] = Counter()

    def foretold(learned: Indices, checked: Indices, depth: int) -> tuple[int, int]:
        """Of the checked rows: how many reach a leaf that is sure, and how many it gets wrong."""
        if not np.ptp(action[learned]):
            sure = checked[: len(checked) * (len(learned) >= FEWEST_IN_LEAF)]
            return len(sure), int((action[sure] != action[learned[0]]).sum())
        if depth == DEEPEST or len(learned) < 2 * FEWEST_IN_LEAF or not columns:
            return 0, 0
        cuts = [best_cut(values[learned], action[learned]) for _, values in columns]
        (gain, cut), (names, values) = max(zip(cuts, columns, strict=True), key=lambda x: x[0][0])
        strays = len(learned) - np.bincount(action[learned]).max()
        if gain < (4 if strays > FEWEST_IN_LEAF else 0.05):
            return 0, 0
        used.update(dict.fromkeys(names, int(gain)))
        low, high = (
            foretold(learned[side[learned]], checked[side[checked]], depth + 1)
            for side in (values <= cut, values > cut)
        )
        return low[0] + high[0], low[1] + high[1]

    checked, learned = np.split(np.arange(len(rows)), [len(rows) // 3])
    sure, wrong = foretold(learned, checked, 0)
    if sure < 0.85 * len(checked) or wrong > 0.01 * sure:
        return None
    return [name for name, gain in used.most_common(5) if gain >= 0.03 * used.total()]


def _inputs(
    features: list[Feature], rows: Indices, action: Indices
) -> list[tuple[list[str], Floats]]:
    """What the tree may split on, each with the columns that it is made from."""
    inputs: list[tuple[list[str], Floats]] = []
    for feature in features:
        codes = feature.codes[rows]
        if feature.ordered:
            inputs.append(([feature.name], codes.astype(float)))
        elif 10 * feature.distinct <= len(rows):  # labels that go with one action lie together
            inputs.append(([feature.name], group_means(codes, action.astype(float)) + codes / 1e9))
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


def best_cut(values: Floats, action: Indices) -> tuple[float, float]:
    """The largest fall in Gini impurity, in rows, and the threshold that gives it."""
    order = np.argsort(values, kind="stable")
    values, below = values[order], np.eye(action.max() + 1)[action[order]].cumsum(axis=0)
    places, total = np.flatnonzero(np.diff(values)), below[-1]
    if not len(places):
        return 0.0, 0.0
    low, count = below[places], places + 1
    purity = (low**2).sum(axis=1) / count + ((total - low) ** 2).sum(axis=1) / (len(values) - count)
    best = places[purity.argmax()]
    return float(purity.max() - total @ total / len(values)), float(values[best : best + 2].mean())
