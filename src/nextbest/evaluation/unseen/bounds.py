"""Bounds on what weights cannot mend, and the allowance that they add to an interval.

Each action has a slack: how far the mean of its true rewards may lie below and above the mean that
was seen. The rows hold it, and a figure moves by their slack times the weight that it gives them.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from nextbest.arrays import Floats, Indices
from nextbest.data.layout import ROW, SLACK
from nextbest.data.log import Log
from nextbest.evaluation.result import Allowance

if TYPE_CHECKING:  # reading a log needs no estimator
    from nextbest.evaluation.estimators import DecisionTable

MOST_ARMS = 8  # the commonest actions; the others share one arm
FEWEST_IN_ARM = 15  # rows; with fewer, an action joins the others
AMOUNT_ARMS = 3


def arms_of(actions: pl.Series) -> Indices:
    """Number the actions from the commonest. Amounts go by thirds, and slates by first item."""
    listed = actions.arr.to_list() if actions.dtype == pl.Array else actions
    first = listed.list.first() if listed.dtype == pl.List else listed
    codes = first.fill_null(0).to_numpy()
    if first.dtype.is_float():
        codes = np.quantile(codes, np.arange(1, AMOUNT_ARMS) / AMOUNT_ARMS).searchsorted(codes)
    counts = np.bincount(codes)
    places = np.argsort(-counts, kind="stable").argsort()
    return np.asarray(places[codes].clip(max=min(MOST_ARMS, (counts >= FEWEST_IN_ARM).sum())))


def trimming_shifts(rewards: Floats, weight: Floats, share: float) -> Floats:
    """Return how far the mean rises without its lowest `share`, and falls without its highest.

    These give Lee's (2009) bounds. If that share went missing from one end, the seen mean is too
    high by the first, or too low by the second.
    """
    order, shifts = np.argsort(rewards), []
    for each in (order, order[::-1]):
        kept = np.diff((weight[each].cumsum() - share * weight.sum()).clip(0), prepend=0)
        shifts.append(np.average(rewards[each], weights=kept) - np.average(rewards, weights=weight))
    return np.abs(shifts)


def with_slack(log: Log, rows: pl.Series, slack: Floats) -> Log:
    """Add slack, as [row, (down, up)], to these rows of the log."""
    if not slack.any():
        return log

    def added(part: pl.DataFrame) -> pl.DataFrame:
        more = (pl.col(ROW).replace_strict(rows, side, default=0.0) for side in slack.T)
        return part.with_columns(
            (each + (pl.col(name) if name in part else 0)).alias(name)
            for name, each in zip(SLACK, more, strict=True)
        )

    return log.with_parts(added)


def unseen_allowance(tables: Mapping[str, "DecisionTable"], figure: str) -> Allowance:
    """Return the allowance of the "lift", or of one side's value, for the rows' slack."""
    decisions = tables["policy"].decisions
    if SLACK[0] not in decisions.rows:
        return Allowance()
    ratio = tables["policy" if figure == "lift" else figure].ratio
    if figure == "lift":
        ratio = ratio - (tables["against"].ratio if "against" in tables else 1)
    weight = decisions.weight / decisions.weight[decisions.first].sum()
    more, less = weight * ratio.clip(0), weight * (-ratio).clip(0)
    down, up = decisions.rows.select(SLACK).to_numpy().T
    return Allowance(float(more @ down + less @ up), float(more @ up + less @ down))
