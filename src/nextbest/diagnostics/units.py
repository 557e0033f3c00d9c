"""A column within which the action never varies. It may be what was assigned as one."""

import shlex

import numpy as np

from nextbest.diagnostics.evidence import NEARLY_ALL, Evidence, Feature, codes_of
from nextbest.diagnostics.leaks import copies_amount
from nextbest.tables.layout import ACTION

FEWEST_GROUPS = 6
FEWEST_LUCKY = 25  # pairs that chance would have parted; all of them agreeing is no luck
LEAST_SHARED = 0.2  # of the rows must share their value with another
FEW_RUNS = 0.15  # of its values; an action that changes so seldom along a number follows a rule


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
