"""The lift and the actions in each group of --segments and --protected."""

from collections.abc import Collection
from typing import Any

import numpy as np
import polars as pl

from nextbest.evaluation.contrast import action_shares
from nextbest.evaluation.result import Segment
from nextbest.evaluation.scores import Scores
from nextbest.evaluation.targets.target import Target
from nextbest.logs.groups import groups_of
from nextbest.logs.log import Log
from nextbest.logs.privacy import customers_of, shared_values
from nextbest.tables.layout import GROUP

MANY_GROUPS = (
    "Do not read much into one group of many: by chance alone, about 1 interval in 20 misses its "
    "true figure. Test a surprise on new data before acting on it."
)


def seen_protected(log: Log, target: Target) -> list[str]:
    """Warnings, for a run that was trained before these columns were named as protected."""
    used = {name for _, policy in target.policies for name in policy.manifest.features}
    return [
        f'The policy uses the protected column "{name}". Train it again with --protected.'
        for name in log.grouped("protected")
        if name in used
    ]


def unnamed_groups(log: Log) -> list[str]:
    """Warnings, for columns whose labels are all too rare to be shown."""
    return [
        f'Results by "{name}" name no group, since too few of the judged customers share each of '
        "its labels. Group them into fewer, larger ones."
        for name in dict.fromkeys([*log.grouped("segments"), *log.grouped("protected")])
        if log.named_labels.get(GROUP + name) == frozenset()
    ]


def segments(scores: Scores) -> dict[str, dict[str, Segment]]:
    """An episode belongs to the group of its first row, which no action can have changed."""
    log, sides = scores.log, scores.sample
    if not (names := dict.fromkeys([*log.grouped("segments"), *log.grouped("protected")])):
        return {}
    seen = sides["policy"].table.seen
    first = seen.rows.select(GROUP + name for name in names).filter(seen.first)

    def common(column: str) -> Collection[Any]:
        if first.schema[column] == pl.String:
            return log.named_labels[column]
        return shared_values(first[column], customers_of(seen.rows.filter(seen.first)))

    groups = {
        (name, title): member
        for name in names
        for title, member in groups_of(first[GROUP + name], common=common(GROUP + name)).items()
    }
    served = sides.get("served", sides["policy"]).actions
    bars, old, new = action_shares(scores.scorer.ratios.bars, served)
    found: dict[str, dict[str, Segment]] = {name: {} for name in names}
    for (name, title), (share, effect) in scores.groups(groups).items():
        member = first.select(groups[name, title].fill_null(pl.lit(False))).to_series()
        weight = seen.weight * member.to_numpy()[seen.episode]
        if weight.any():
            logged, policy = (np.average(each, 0, weight).tolist() for each in (old, new))
            actions = {b: {"logged": logged[n], "policy": policy[n]} for n, b in enumerate(bars)}
            found[name][title] = Segment(share, effect.lift, actions)
    return found
