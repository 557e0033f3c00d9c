"""Features that a policy must not learn from: ids, and columns recorded after the decision.

That a column predicts well is no sign of a leak. The signs are that it copies the reward or the
action, or differs by action in a way that the propensities rule out.
"""

import re
import shlex

import numpy as np
import polars as pl
from scipy.special import chdtri

from nextbest.arrays import Flags, Floats, Indices
from nextbest.data.layout import ACTION, EPISODE, ROW
from nextbest.data.log import Log
from nextbest.errors import Finding
from nextbest.evaluation.diagnostics.evidence import (
    FEWEST_ROWS,
    NEARLY_ALL,
    Evidence,
    Feature,
    codes_of,
    group_means,
    ranked,
    standardised,
)
from nextbest.models.significance import FALSE_ALARMS, FEWEST_EFFECTIVE, critical_z

COPY = 0.99  # the correlation from which a column may be a copy of the reward
ID_NAME = re.compile(r"(^|[\W_])(?i:id|uuid|guid|key|no|number|index)$|[a-z](Id|ID)$")


def leak(evidence: Evidence, log: Log, explained: bool, feature: Feature) -> Finding | None:
    """Return what is wrong with a feature, if anything is.

    `explained` says that wrong propensities account for what differs by action.
    """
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
    """Return "row" or "episode" if the column only tells those apart, and otherwise nothing."""
    rows = evidence.rows
    starts = rows[EPISODE].is_first_distinct().to_numpy()
    steady = evidence.sequential and not np.diff(feature.codes)[~starts[1:]].any()
    kept = starts if steady else np.ones(len(rows), bool)
    cells = feature.cells.filter(kept).gather(rows[ROW].filter(kept).arg_sort()).drop_nulls()
    distinct = (1 if feature.ordered else 0.95) * len(cells)
    if len(cells) < FEWEST_EFFECTIVE or cells.n_unique() < distinct:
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


def shows_reward(feature: Feature, evidence: Evidence) -> str:
    """Say how the column gives away the reward, or nothing if it does not."""
    reward = evidence.reward
    if reward.distinct < 2:
        return ""
    # In a process of several steps, a state may well fix the reward. Then the action does not.
    if evidence.sequential and not _varies_with_action(ranked(reward.codes), evidence):
        return ""
    usual = reward.codes == reward.counts.argmax()
    if usual.mean() >= 0.3 and any(_foretells(side, usual) for side in feature.sides()):
        value = reward.cells[int(usual.argmax())]
        return f"some of its values come only with a reward other than {value:g}"
    return "it is all but a copy of it" if _copies_reward(feature, evidence) else ""


def _foretells(side: Flags, usual: Flags) -> bool:
    """Whether these rows never have the usual reward, and the rest mostly do."""
    size = side.sum()
    if size < 10 or side.all() or (~usual[side]).mean() < NEARLY_ALL:
        return False
    rest = usual[~side].mean()
    if size >= FEWEST_ROWS:
        return bool(rest >= 0.5)
    return bool(rest >= NEARLY_ALL and len(side) >= FEWEST_ROWS)


def _copies_reward(feature: Feature, evidence: Evidence) -> bool:
    reward = standardised(evidence.reward.cells.to_numpy())
    if feature.ordered:
        numbers = feature.cells.fill_null(0).to_numpy()
        pairs = [(ranked(feature.codes), ranked(evidence.reward.codes))]
        if np.abs(numbers).max() < 1e100:
            pairs.append((standardised(numbers), reward))
    elif 10 * feature.distinct <= len(reward):
        pairs = [(standardised(group_means(feature.codes, reward)), reward)]
    else:
        return False
    for column, target in pairs:
        slope = float(column @ target) / len(target)
        # Beside a cause, however strong, the action still counts. Beside a copy it does not.
        if abs(slope) >= COPY:
            left = target - slope * column
            if left.std() < 1e-6 or not _action_matters(left, evidence):
                return True
    return False


def _action_matters(left: Floats, evidence: Evidence) -> bool:
    """Whether the action explains some of what is `left`, alone or together with a column."""
    products = (left * ranked(other.codes) for other in evidence.features[:30])
    return _varies_with_action(left, evidence) or any(
        _varies_with_action(product, evidence, 0.04) for product in products
    )


def _varies_with_action(values: Floats, evidence: Evidence, share: float = 0) -> bool:
    """Whether a chi-squared test finds means that differ by action, and explain this `share`."""
    free = np.count_nonzero(np.bincount(evidence.action)) - 1
    explained = (group_means(evidence.action, standardised(values)) ** 2).sum()
    return bool(free and explained > max(chdtri(free, FALSE_ALARMS), share * len(values)))


def follows_action(feature: Feature, evidence: Evidence) -> bool:
    """Whether a column that goes with the reward differs by action, after weighting.

    Weighted by 1 / propensity, whatever came before the action is alike under each action.
    """
    propensity = evidence.propensity
    if propensity is None or (feature.distinct > len(feature.codes) / 10 and not feature.ordered):
        return False
    reward = ranked(evidence.reward.codes)
    values = ranked(feature.codes)
    if not feature.ordered:
        values = standardised(group_means(feature.codes, reward))
    if abs(values @ reward) < 0.15 * len(reward):
        return False
    critical = critical_z(2 * len(evidence.features) * len(evidence.common_actions))
    for action in evidence.common_actions:
        offered = evidence.offers(action)
        taken = (evidence.action == action)[offered]
        if taken.sum() < FEWEST_ROWS or propensity[offered][taken].min() < 0.02:
            continue
        weight = taken / propensity[offered]
        terms = np.zeros(len(values))
        terms[offered] = (weight - 1) * (values[offered] - values[offered].mean())
        # Rows where the action had no chance would shift the mean too, but by a bounded amount.
        slack = 3 * abs(weight.mean() - 1) + 0.03
        if abs(terms[offered].mean()) > slack and abs(evidence.z_scores(terms)[0]) > critical:
            return True
    return False


def shows_action(feature: Feature, evidence: Evidence) -> bool:
    """Whether the column tells the action, in rows where nothing says that it was certain."""
    if not evidence.labelled:
        return copies_amount(feature, evidence)
    propensity = evidence.propensity
    open_rows = evidence.free if propensity is None else propensity < 0.9
    codes, action = feature.codes[open_rows], evidence.action[open_rows]
    if len(action) < FEWEST_ROWS / 2 or np.bincount(action).max() > 0.9 * len(action):
        return False
    if propensity is None:
        # Any other pattern may be the old rule at work, and is reported as that.
        kinds = len(np.unique(action))
        return len(np.unique(codes)) <= kinds and _looks_up(codes, action)
    if feature.ordered and feature.distinct > 10 * len(np.unique(action)):
        counts = np.bincount(codes)
        codes = ((counts.cumsum() - counts)[codes] * 400 // len(codes)).astype(np.int16)
    return _looks_up(codes, action, 0.98) or any(
        len(taken := action[side[open_rows]]) >= FEWEST_ROWS
        and np.bincount(taken).max() >= NEARLY_ALL * len(taken)
        and propensity[open_rows][side[open_rows]].mean() < 0.85
        for side in feature.sides()
    )


def _looks_up(codes: Indices, action: Indices, share: float = NEARLY_ALL) -> bool:
    """Whether rows with the same code have the same action, and most rows have such a fellow."""
    order = np.argsort(codes, kind="stable")
    fellows = np.diff(codes[order]) == 0
    return bool(fellows.mean() > 0.5 and (np.diff(action[order])[fellows] == 0).mean() >= share)


def copies_amount(feature: Feature, evidence: Evidence) -> bool:
    action = evidence.rows[ACTION]
    if not (feature.ordered and isinstance(action.dtype, pl.Array)):
        return False
    column = ranked(feature.codes)
    amounts = (ranked(codes_of(action.arr.get(at))) for at in range(action.dtype.size))
    return any(abs(column @ amount) >= NEARLY_ALL * len(column) for amount in amounts)
