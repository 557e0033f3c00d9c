"""An experiment's two arms as one behaviour policy, so that its journal is a sound log.

A control that never explores gives every other action a propensity of 0, and importance weights
would then miss that share of the episodes. But the arm was drawn at random, so together the arms
are one random rule. With the control's share s, an episode's actions up to step t have probability

    M_t = s prod_k control(a_k | s_k) + (1 - s) prod_k policy(a_k | s_k)

and the propensity of step t is M_t / M_t-1. It is above 0 wherever either arm explores.
"""

import polars as pl

from nextbest.journal.format import CONTROL

NEEDED = ("episode", "terminal", "probability", "arm", "control", "share", "other")


def propensities(rows: pl.DataFrame) -> pl.Series:
    """For stored rows in order. Null for a control that was certain and cannot be mixed in."""
    own, other, held = pl.col("probability"), pl.col("other"), pl.col("arm") == CONTROL
    episode = pl.col("episode")
    ends = pl.col("terminal").eq_missing(1).cum_sum().shift(1, fill_value=0)
    # In logarithms: the odds of the other arm, given the episode's earlier actions.
    prior = (pl.col("share") / (1 - pl.col("share"))).log() * pl.when(held).then(-1).otherwise(1)
    evidence = (other / own).log().fill_null(0).cum_sum().shift(1, fill_value=0)
    earlier = pl.when(episode.is_null()).then(0).otherwise(evidence.over(episode, "ends"))
    weight = 1 / (1 + (-prior - earlier).exp())
    certain = own.fill_null(1).eq(1).all().over("arm", "control")
    mixed = (
        pl.when(other.is_not_null())
        .then(own + weight * (other - own))
        .when(~(held & certain).fill_null(False))
        .then(own)
    )
    return rows.with_columns(ends=ends.over(episode)).select(probability=mixed).to_series()
