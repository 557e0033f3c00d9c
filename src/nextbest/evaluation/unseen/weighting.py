"""Outcomes that were seen stand in for those that were lost (Robins, Rotnitzky and Zhao, 1994).

Each seen reward's weight is divided by its chance of being seen, so learners and the verdict both
meet the whole population. A metric has blanks of its own, so its cells take the augmented form,
m + seen (y - m) / chance. Both are right if, given the features and the action, being lost says
nothing of the outcome. Where the log itself speaks against that, the rows also get a slack.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import polars as pl

from nextbest.arrays import Floats
from nextbest.data.kinds import Kind
from nextbest.data.layout import (
    ACTION,
    EPISODE,
    LOST,
    METRIC,
    PROPENSITY,
    REWARD,
    ROW,
    TERMINAL,
    WEIGHT,
)
from nextbest.data.log import Log
from nextbest.data.outcomes import UNKNOWN
from nextbest.errors import Finding, InputError, counted
from nextbest.evaluation.unseen.bounds import trimming_shifts, with_slack
from nextbest.evaluation.unseen.chances import Losses
from nextbest.policy.learned import journal_start
from nextbest.significance import CHEAP_FALSE_ALARMS, FEWEST_EFFECTIVE, critical_z

MOST_WEIGHT = 20  # rows that one may stand for; the rest of a class is bounded
MOST_LOST_STEPS = 0.01  # of the decisions in longer episodes; so few only cut their episodes off
IF_ZERO = "If a blank means that nothing was earned, pass --default-reward 0 with --reward-wait."


def weighted(log: Log) -> Log:
    """Return the log with its seen rewards weighted for the lost ones, and with what was done."""
    assert log.lost is not None
    kinds, censored = _known_before(log), log.columns.censored
    names = [*dict.fromkeys([ROW, ACTION, REWARD, WEIGHT, PROPENSITY, *kinds])]
    lost = log.lost.filter(pl.col(WEIGHT) > 0).select(*names, pl.lit(True).alias(LOST))

    def frames() -> Iterator[pl.DataFrame]:
        for part in log.parts:
            yield part.drop_nulls(ACTION).select(*names, pl.lit(False).alias(LOST))
        yield from filter(len, log.table.batches(lost, "Weighting"))

    losses = Losses(frames, kinds, pl.col(REWARD) * log.sign if censored else None)
    if not (count := int(losses.lost.sum())):
        return log
    excess = _excess_blanks(losses)
    if log.size.longest > 1:
        return _in_longer_episodes(log, losses, excess)
    if not (censored or excess.any() or losses.goes_by_features):
        return log  # the rows that are left are a fair sample

    seen, arm = ~losses.lost, losses.arm
    weight = seen * losses.weight / losses.chance.clip(1 / MOST_WEIGHT)
    covered = np.bincount(arm, weight) / np.bincount(arm, losses.weight).clip(1e-300)
    slack = _slack(log, losses, weight, excess, (1 - covered).round(9))
    rows, weight = losses.rows[ROW].filter(seen), weight[seen] / covered[arm[seen]]
    new = pl.col(ROW).replace_strict(rows, weight, default=pl.col(WEIGHT)).alias(WEIGHT)
    log = with_slack(log.with_parts(lambda part: part.with_columns(new)), rows, slack[arm[seen]])
    if censored:
        said = (
            f"{counted(count, 'row')} left view before the horizon. Like rows with the same action "
            "that were followed for longer stand in for them."
        )
        return replace(log, notes=(*log.notes, said))
    said = (
        f"{counted(count, 'reward')} of {len(seen):,} are blank, and not evenly. Each known one is "
        "weighted by its chance of being seen, given the features and the action."
    )
    if slack.any():
        said += " The interval also allows for blanks that hide the best or the worst outcomes."
    return log.with_findings(Finding("unseen", f"{said} {IF_ZERO}", log.columns.reward, "decided"))


def _known_before(log: Log) -> dict[str, Kind]:
    """Return the columns that a chance may go by.

    Under censoring, dates are not among them: late entrants are all cut short by the export, and
    only earlier ones can stand in for them.
    """
    kinds = log.features | log.confounders
    dated = [name for name, kind in kinds.items() if kind == "date" and log.columns.censored]
    return {name: kind for name, kind in kinds.items() if name not in dated}


def _excess_blanks(losses: Losses) -> Floats:
    """Return each arm's share of blanks beyond the best-seen arm's, if the arms clearly differ.

    Any propensities take out what only comes from the rows that each action was given to.
    """
    propensity, arm = losses.rows[PROPENSITY], losses.arm
    weight = losses.weight / (1 if propensity.has_nulls() else propensity.to_numpy())
    known = np.isfinite(losses.rows["time"].to_numpy())
    totals = np.bincount(arm, weight).clip(1e-300)
    sizes = (totals**2 / np.bincount(arm, weight**2).clip(1e-300)).clip(1)
    shares = np.bincount(arm, weight * known) / totals
    pooled = shares @ sizes / sizes.sum()
    error = np.sqrt(pooled * (1 - pooled) * (1 / sizes - 1 / sizes.sum()).clip(0))
    # With a correction for continuity, lest one blank in a rare action count as a pattern.
    gaps = np.abs(shares - pooled) - 0.5 / sizes
    uneven = gaps > critical_z(len(shares), CHEAP_FALSE_ALARMS) * error
    return np.asarray((1 - shares / shares.max()) * uneven.any())


def _slack(log: Log, losses: Losses, weight: Floats, excess: Floats, uncovered: Floats) -> Floats:
    """Return each arm's slack, as [arm, (down, up)].

    Its `excess` blanks may come from either end of its rewards, whose shape is its own or that of
    the best-seen arm (Lee, 2009). The `uncovered` share, which no seen row stands for, may have
    earned anything that the log saw (Manski, 1990).
    """
    reward, seen = losses.rows[REWARD].to_numpy(), ~losses.lost
    possible = [reward[seen].min(), reward[seen].max()]
    if log.columns.censored:
        possible.append(log.sign * (log.columns.horizon or 0))
    # A journal's silence may be a reward of 0 that was never sent.
    silent = not (log.columns.missing_reward or log.columns.censored)
    slack, best = np.zeros((len(excess), 2)), seen & (losses.arm == excess.argmin())
    for arm in np.unique(losses.arm[seen]):
        own = seen & (losses.arm == arm)
        mean = np.average(reward[own], weights=weight[own])
        if share := excess[arm]:
            shifts = [trimming_shifts(reward[rows], weight[rows], share) for rows in (own, best)]
            slack[arm] = np.max([*shifts, silent * share * np.array([mean, -mean])], axis=0)
        slack[arm] += uncovered[arm] * np.array([mean - min(possible), max(possible) - mean])
    return slack


def _in_longer_episodes(log: Log, losses: Losses, excess: Floats) -> Log:
    """Keep the episodes that have no blank, each weighted by its chance of having none."""
    if name := log.columns.censored:
        raise InputError(
            f'{log.table.name}: --censored "{name}" is for single decisions, but episodes here '
            "have several. Mark those that were cut off with --truncated."
        )
    if losses.lost.sum() < max(MOST_LOST_STEPS * len(losses.lost), FEWEST_EFFECTIVE):
        return log
    whole = log.where(~pl.col(EPISODE).is_in(pl.concat(log.gapped).implode()))
    rows, inverse = losses.rows[ROW], -np.log(losses.chance.clip(1e-9))
    decision = pl.col(ROW).replace_strict(rows, inverse, default=0.0) * pl.col(ACTION).is_not_null()
    stands_for = decision.sum().over(EPISODE).exp()
    blank = f"{losses.lost.mean():.0%} of the rewards are blank"
    is_scarce = whole.size.decisions * MOST_WEIGHT < len(rows)
    if excess.any() or is_scarce or whole.parts.extremes(stands_for)[1] > MOST_WEIGHT**2:
        why = "more often for some actions than for others" if excess.any() else "in most episodes"
        said = f"{blank}, {why}. The episodes that remain are no fair sample. Fill them in."
        return log.with_findings(
            Finding("unseen", f"{said} {IF_ZERO}", log.columns.reward, "doubt")
        )
    said = f"{blank}. Only whole episodes count, each weighted by its chance of having no blank."
    whole = whole.with_parts(lambda part: part.with_columns(pl.col(WEIGHT) * stands_for))
    return whole.with_findings(
        Finding("unseen", f"{said} {IF_ZERO}", log.columns.reward, "decided")
    )


def with_metric_filled(log: Log, name: str) -> Log:
    """Return the log with the known cells of this metric standing in for the unknown ones."""
    cell, unknown = pl.col(METRIC + name), pl.col(UNKNOWN + name)

    def frames() -> Iterator[pl.DataFrame]:
        own = cell.alias(REWARD), unknown.alias(LOST)
        return (part.drop_nulls(ACTION).with_columns(own) for part in log.parts)

    losses = Losses(frames, _known_before(log))
    # Callers need not send what a table held, and a metric may be written only at the end.
    keys = [pl.Series(losses.classes).alias("class"), TERMINAL, pl.col(ROW) < journal_start(log)]
    known, weight = ~pl.col(LOST) * pl.col(WEIGHT), pl.col(WEIGHT)
    rows = losses.rows.with_columns(group=pl.struct(keys).rank("dense"))
    overall = ((known * pl.col(REWARD)).sum() / known.sum()).fill_nan(0)
    mean = ((known * pl.col(REWARD)).sum() / known.sum()).over("group").fill_nan(overall)
    chance = (known.sum() / weight.sum()).over("group")
    augmented = mean + pl.when(known > 0).then((pl.col(REWARD) - mean) / chance).otherwise(0)
    places, cells = rows.select(ROW, augmented.alias("cell"))
    filled = pl.col(ROW).replace_strict(places, cells, default=0.0).alias(METRIC + name)
    return log.with_parts(lambda part: part.with_columns(filled))
