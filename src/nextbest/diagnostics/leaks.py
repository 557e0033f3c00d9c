"""Signs that a column was recorded after the decision. Predicting well is not one."""

import numpy as np
import polars as pl

from nextbest.arrays import Flags, Floats, Indices
from nextbest.diagnostics.evidence import (
    FEWEST_ROWS,
    NEARLY_ALL,
    Evidence,
    Feature,
    codes_of,
    group_means,
    ranked,
    standardised,
)
from nextbest.tables.layout import ACTION

COPY = 0.99  # a correlation
SURE = 6.0  # standard errors; many columns and actions are tried
MOST_COMPARED = 8  # actions


def shows_reward(feature: Feature, evidence: Evidence) -> str:
    """How the column gives away the reward, or nothing if it does not."""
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
    """By itself, or together with some column."""
    products = (left * ranked(other.codes) for other in evidence.features[:30])
    return _varies_with_action(left, evidence) or any(
        _varies_with_action(product, evidence, 0.04) for product in products
    )


def _varies_with_action(values: Floats, evidence: Evidence, share: float = 0) -> bool:
    """A chi-squared test, which chance seldom passes. The action must explain `share` too."""
    free = np.count_nonzero(np.bincount(evidence.action)) - 1
    explained = (group_means(evidence.action, standardised(values)) ** 2).sum()
    return bool(free and explained > max(free + 4 * np.sqrt(2 * free) + 4, share * len(values)))


def follows_action(feature: Feature, evidence: Evidence) -> bool:
    """Weighted by 1 / propensity, whatever came before the action is alike under each action."""
    propensity = evidence.propensity
    if propensity is None or (feature.distinct > len(feature.codes) / 10 and not feature.ordered):
        return False
    reward = ranked(evidence.reward.codes)
    values = ranked(feature.codes)
    if not feature.ordered:
        values = standardised(group_means(feature.codes, reward))
    if abs(values @ reward) < 0.15 * len(reward):
        return False
    for action in np.argsort(-np.bincount(evidence.action))[:MOST_COMPARED]:
        offered = evidence.offers(int(action))
        taken = (evidence.action == action)[offered]
        if taken.sum() < FEWEST_ROWS or propensity[offered][taken].min() < 0.02:
            continue
        weight = taken / propensity[offered]
        terms = (weight - 1) * (values[offered] - values[offered].mean())
        # Rows where the action had no chance would shift the mean too, but by a bounded amount.
        slack = 3 * abs(weight.mean() - 1) + 0.03
        if abs(terms.mean()) > max(SURE * terms.std() / np.sqrt(len(terms)), slack):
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
        len(own := action[side[open_rows]]) >= FEWEST_ROWS
        and np.bincount(own).max() >= NEARLY_ALL * len(own)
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
    return any(abs(column @ amount) >= 0.998 * len(column) for amount in amounts)
