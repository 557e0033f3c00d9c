"""Features that stand in for a protected column: a policy can use them to the same effect.

A feature's strength is the share of the variance in belonging to a group that it accounts for,
less what chance would (Kelley's epsilon squared). Trees then look for features that do so together.
"""

from typing import Any

import numpy as np
import polars as pl
from scipy.special import fdtrc

from nextbest.arrays import Floats, Indices, Matrix
from nextbest.data.exclusions import memberships, one_row_an_episode, value_codes
from nextbest.data.groups import Proxy
from nextbest.data.kinds import KINDS
from nextbest.data.layout import GROUP
from nextbest.data.log import Log
from nextbest.models.boosting import BoostedTrees
from nextbest.models.decisions import Describer
from nextbest.significance import FALSE_ALARMS, critical_z

FEWEST_IN_GROUP, FEWEST_FOR_TREES = 20, 500  # episodes
STRONG = 0.08  # a correlation of nearly 0.3, or a yes/no column that agrees on two rows in three
BINS = 10  # of a number
MOST_JOINT = 3  # groups that trees try
MOST_TOGETHER = 0.8  # the share of the trees' gains whose columns are named


def proxies(log: Log) -> list[Proxy]:
    """Find them in one decision of each episode, since an episode's rows are not independent."""
    names = log.grouped("protected")
    if not names:
        return []
    rows = one_row_an_episode(log)
    single = {name: kind for name, kind in log.features.items() if not KINDS[kind].is_nested}
    codes, named = {name: value_codes(rows[name], BINS) for name in single}, []
    for name in names:
        if not len(members := _members(rows[GROUP + name])):
            continue
        level = FALSE_ALARMS / (len(members) * max(len(codes), 1))
        strengths = {column: _strength(codes[column], members, level) for column in codes}
        strong = sorted((c for c in codes if strengths[c] >= STRONG), key=lambda c: -strengths[c])
        named += [Proxy(name, [column], strengths[column]) for column in strong]
        rest = {column: kind for column, kind in log.features.items() if column not in strong}
        if rest and len(rows) >= FEWEST_FOR_TREES:
            named += _together(name, Describer(rows, rest, False), rows, members)
    return named


def _members(cells: pl.Series) -> Floats:
    """Return [group, row], the largest first. A column with an order also gives its ranks."""
    members = memberships(cells, FEWEST_IN_GROUP)
    if len(members) > 2 and cells.dtype != pl.String:
        members.insert(0, (cells.rank() / len(cells)).fill_null(0.5).to_numpy())
    return np.array(members)


def _strength(codes: Indices, members: Floats, level: float) -> float:
    """Return the strength for the group that the codes tell best, or 0 if it fails an F-test."""
    sizes, best = np.bincount(codes), 0.0
    between, within = len(sizes) - 1, len(codes) - len(sizes)
    for member in members - members.mean(axis=1, keepdims=True) if between and within else ():
        share = min((np.bincount(codes, member) ** 2 / sizes).sum() / (member @ member), 1 - 1e-12)
        if fdtrc(between, within, share / (1 - share) * within / between) < level:
            best = max(best, 1 - (1 - share) * (between + within) / within)
    return float(best)


def _together(name: str, describer: Describer, rows: pl.DataFrame, members: Floats) -> list[Proxy]:
    nothing: Matrix = np.empty((len(rows), 0), np.float32)
    decisions = describer(rows, nothing, nothing, 0)
    if not decisions.state.shape[1]:
        return []
    held, joint = np.arange(len(rows)) % 3 == 0, []
    owners = [slot.column for slot in describer.encoder.slots[: describer.encoder.plain]]
    for member in members[: 1 if len(members) == 2 else MOST_JOINT]:
        target = member - member.mean()
        settings: dict[str, Any] = {"num_leaves": 8, "learning_rate": 0.3, "max_bin": 31}
        trees = BoostedTrees.fit(
            decisions.state, target, 40, held, decisions.categorical, **settings
        )
        gained = target[held] ** 2 - (target[held] - trees(decisions.state[held])) ** 2
        strength = gained.mean() / target.var()
        if strength >= STRONG and gained.sum() > critical_z() * np.linalg.norm(gained):
            gains = pl.DataFrame({"column": owners, "gain": trees.gains(len(owners))})
            gains = gains.group_by("column").sum().sort("gain", "column", descending=True)
            before = (pl.col("gain").cum_sum() - pl.col("gain")) / pl.sum("gain")
            named = gains.filter(before < MOST_TOGETHER, pl.col("gain") > pl.max("gain") / 5)
            joint.append(Proxy(name, named["column"].to_list(), min(float(strength), 1.0)))
    return sorted(joint, key=lambda each: -each.strength)[:1]
