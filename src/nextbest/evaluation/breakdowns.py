"""Functions of the scores that stand beside the verdict: other outcomes, segments, baselines.

To add one, write a function of an `Assessment`, and enter it in `BREAKDOWNS` under the name of a
new field of `Evaluation`. From `assessment.scores` it can take the scores of other outcomes, of
groups of episodes and of other policies, or sum anything else with `summed`.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import polars as pl

from nextbest.arrays import Floats, Indices
from nextbest.data.groups import OTHERS, groups_of
from nextbest.data.layout import GROUP, METRIC
from nextbest.data.log import Log
from nextbest.data.outcomes import unknown_share
from nextbest.data.privacy import customers_of, shared_values
from nextbest.evaluation import wording
from nextbest.evaluation.hidden_bias import HiddenBias
from nextbest.evaluation.result import Effect, OverSingle, Segment
from nextbest.evaluation.scores import Scores
from nextbest.evaluation.target import TargetActions, meets
from nextbest.evaluation.verdict import Assessment

MOST_BARS = 12  # actions that a reader can take in


def metrics(assessment: Assessment) -> dict[str, Effect]:
    """Return the effect on each of the log's --metrics, discounted as the reward is."""
    log = assessment.scores.log
    # Where most of a metric is unknown, its figures would be those of the rows that stand in.
    known = [name for name in log.columns.metrics if unknown_share(log, name) <= 0.5]
    sums = assessment.scores.outcomes({name: pl.col(METRIC + name) for name in known})
    return {name: assessment.effect(sums[name]) for name in known}


def segments(assessment: Assessment) -> dict[str, dict[str, Segment]]:
    """Return the lift and the actions in each group of --segments and --protected.

    An episode belongs to the group of its first row, which no action can have changed.
    """
    scores, sample, log = assessment.scores, assessment.scores.sample, assessment.scores.log
    if not (names := _grouped(log)):
        return {}
    first = sample.rows.filter(sample.first)

    def common(column: str) -> Collection[Any]:
        if first.schema[column] == pl.String:
            return log.named_labels[column]
        return shared_values(first[column], customers_of(first))

    groups = {
        (name, title): member
        for name in names
        for title, member in groups_of(first[GROUP + name], common=common(GROUP + name)).items()
    }
    bars, old, new = action_shares(scores.nuisances.ratios.bars, scores.served.actions)
    by_column: dict[str, dict[str, Segment]] = {name: {} for name in names}
    for (name, title), sums in scores.groups(groups).items():
        weight = sample.weight * meets(first, groups[name, title])[sample.episode]
        if weight.any():
            share = float(sums.logged.episodes.sum() / scores.totals.logged.episodes.sum())
            lift = assessment.effect(sums).lift.times(log.sign)
            logged, policy = (np.average(shares, 0, weight).tolist() for shares in (old, new))
            actions = {b: {"logged": logged[n], "policy": policy[n]} for n, b in enumerate(bars)}
            by_column[name][title] = Segment(share, lift, actions)
    return by_column


BREAKDOWNS: dict[str, Callable[[Assessment], Any]] = {"metrics": metrics, "segments": segments}


def over_single(scores: Scores, hidden_bias: float | None, units: str | None) -> OverSingle | None:
    """Set the policy against the best single action. If it does not win, no model is needed.

    The action is picked on the episodes that judge it, which errs on its side.
    """
    advantage = scores.tables["policy"].advantage
    if not np.isfinite(advantage).all():
        return None
    if (best := scores.nuisances.ratios.best_single(scores.log, scores.sample, advantage)) is None:
        return None
    action, target = best
    paired = HiddenBias(scores.against(target)).allowing(hidden_bias)
    return OverSingle(
        action, paired.lift, paired.verdict, wording.over_single(action, paired, units)
    )


def group_warnings(scores: Scores) -> list[str]:
    """Warn of protected columns that a run uses, and of columns with no label common enough."""
    log, run = scores.log, scores.target.policy
    used = [name for name in log.grouped("protected") if run and name in run.manifest.features]
    unnamed = [name for name in _grouped(log) if log.named_labels.get(GROUP + name) == frozenset()]
    return [
        f'The policy uses the protected column "{name}". Train it again with --protected.'
        for name in used
    ] + [
        f'Results by "{name}" name no group, since too few of the judged customers share each of '
        "its labels. Group them into fewer, larger ones."
        for name in unnamed
    ]


def _grouped(log: Log) -> list[str]:
    return list(dict.fromkeys([*log.grouped("segments"), *log.grouped("protected")]))


def action_shares(
    bars: Sequence[str], policy: TargetActions, other: TargetActions | None = None
) -> tuple[list[str], Floats, Floats]:
    """Return the commonest bars, and their chances in each decision: before, and by the policy."""
    count = len(policy.ratio)
    before = (np.arange(count), policy.taken_bar, np.ones(count))
    sides = (_options(other) if other else before), _options(policy)
    totals = sum(np.bincount(bar, np.abs(probability), len(bars)) for _, bar, probability in sides)
    shown = np.sort(np.argsort(-totals, kind="stable")[: min(MOST_BARS, np.count_nonzero(totals))])
    names = [bars[index] for index in shown] + [OTHERS] * int(np.count_nonzero(totals) > MOST_BARS)
    places = np.full(len(bars), len(names) - 1)
    places[shown] = np.arange(len(shown))
    old, new = (_shares(row, places[bar], p, count, len(names)) for row, bar, p in sides)
    return names, old, new


def _options(policy: TargetActions) -> tuple[Indices, Indices, Floats]:
    return policy.row, policy.bar, policy.probability


def _shares(row: Indices, place: Indices, probability: Floats, rows: int, bars: int) -> Floats:
    shares = np.bincount(row * bars + place, probability, rows * bars).reshape(rows, bars).clip(0)
    return np.asarray(shares / np.maximum(shares.sum(axis=1, keepdims=True), 1e-12))
