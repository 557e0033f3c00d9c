"""Which episodes a run learns from, and which of them judge it."""

from dataclasses import dataclass
from itertools import pairwise

import polars as pl

from nextbest.evaluation.target import Stage
from nextbest.logs.log import Log
from nextbest.progress import note
from nextbest.runs.spec import Spec
from nextbest.tables.layout import REWARD

HOLDOUT = 0.3  # of a large log, or of one that is split by time
# A cautious step is proved for the very policy that is served, so it has no stages. Learning it and
# proving it need episodes alike.
CAUTIOUS_HOLDOUT = 0.5
# The shares of a log that the stages learn from. A third stage would cost a fit, and bring the
# judged policies little nearer to the served one.
STAGES = (0.25, 0.55)
# Beyond all three, what is held out is missed by neither the policy nor the interval.
LARGE_ROWS, LARGE_UNITS, LARGE_EARNING = 150_000, 20_000, 3_000
FEWEST_HELD = 10  # episodes; fewer would give no verdict, and are better learned from
WAY_OUT = "Judge the run on other episodes with nextbest evaluate."
TOO_SMALL = f"The log is too small to split, so all of it was learned from. {WAY_OUT}"


@dataclass(frozen=True)
class Split:
    whole: Log
    learned: Log  # by the policy that is served
    held: Log | None = None  # the episodes that judge
    reason: str = ""  # why none does
    stages: tuple[Stage, ...] = ()  # where the served policy learns from those too


def hold_out(
    log: Log, spec: Spec, fresh: pl.Expr | None = None, tried: tuple[Stage, ...] = ()
) -> Split:
    """Choose the episodes that the policy learns from, and those that judge it.

    With `spec.holdout`, or on a large log, a share is kept for judging alone. Otherwise the policy
    learns from all, and forward validation judges it. If `fresh` is given, only the episodes that
    it selects may judge. `tried` are stages that exist already, and replace the usual ones.
    """
    if tried:
        judged = pl.any_horizontal(stage.judged for stage in tried)
        return Split(log, log, log.where(judged), stages=tried)
    if spec.holdout == 0:
        return Split(log, log, reason=f"No episode was held out, since --holdout is 0. {WAY_OUT}")
    if spec.holdout_by == "time" and not log.columns.time:
        note("With no --time column, the latest episodes are the last in the file.")
    pool = log if fresh is None else log.where(fresh)
    holdout = spec.holdout or (CAUTIOUS_HOLDOUT if spec.cautious else None)
    in_stages = holdout is None and spec.holdout_by == "random" and not _is_large(pool)
    # Episodes that cannot judge come first, so that the stages learn from them.
    spent = 1 - pool.size.episodes / log.size.episodes
    share = min((1 - STAGES[0]) / (1 - spent or 1), 1) if in_stages else holdout or HOLDOUT
    if not FEWEST_HELD <= round(share * pool.size.episodes) < log.size.episodes:
        return Split(log, log, reason=TOO_SMALL)
    if log.units < 2:
        reason = f'"{log.columns.unit}" has only one unit, so nothing could judge. {WAY_OUT}'
        return Split(log, log, reason=reason)

    def last(part: float) -> pl.Expr:
        marked = pl.lit(True) if part == 1 else pool.last(part, spec.holdout_by, spec.seed)
        return marked if fresh is None else marked & fresh

    held = last(share)
    if not in_stages:
        return Split(log, log.where(~held), log.where(held))
    left = [(1 - each) / (1 - STAGES[0]) for each in STAGES]  # of the judged episodes
    ends = [(part, last(share * part)) for part in left] + [(0, pl.lit(False))]
    stages = tuple(
        Stage(~own, own & ~later, 1 - part * share * (1 - spent), part - rest)
        for (part, own), (rest, later) in pairwise(ends)
    )
    return Split(log, log, log.where(held), stages=stages)


def _is_large(log: Log) -> bool:
    if log.size.rows <= LARGE_ROWS or log.units < LARGE_UNITS:
        return False
    return bool(log.parts.select((pl.col(REWARD) != 0).sum()).sum().item() >= LARGE_EARNING)
