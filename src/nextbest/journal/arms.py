"""The propensities of the mixture that served: an experiment's arms, and a candidate on trial.

A control that never explores gives every other action a propensity of 0, and importance weights
would then miss that share of the episodes. But the arm was drawn at random, so together the arms
are one random rule. With the control's share s, an episode's actions up to step t have probability

    M_t = s prod_k control(a_k | s_k) + (1 - s) prod_k policy(a_k | s_k)

and the propensity of step t is M_t / M_t-1. It is above 0 wherever either arm explores.

A candidate on trial shares the policy's arm with the live policy, and the two mix in the same way.
"""

import polars as pl

from nextbest.journal.format import CONTROL
from nextbest.journal.rows import episode_starts

NEEDED = (
    *("episode", "terminal", "probability", "arm", "control", "share", "other"),
    *("trial_share", "live", "tried"),
)


def propensities(rows: pl.DataFrame) -> pl.Series:
    """The mixture's probability of each action, for stored rows in order.

    It is null for a control that never explored, if the other arm's probability is not known.
    """
    own, other, share = pl.col("probability"), pl.col("other"), pl.col("share")
    held = pl.col("arm").eq_missing(CONTROL)
    rows = rows.with_columns(start=episode_starts(rows["episode"], rows["terminal"]))
    if "tried" in rows.columns and rows["tried"].count():
        both = _mixed(pl.col("live"), pl.col("tried"), pl.col("trial_share"))
        # After an action that neither would take, their arm has no weight left.
        rows = rows.with_columns(both=both.fill_nan(0)).with_columns(
            probability=pl.coalesce(pl.when(~held).then("both"), own),
            other=pl.coalesce(pl.when(held).then("both"), other),
        )
    certain = own.fill_null(1).eq(1).all().over("arm", "control")
    mixed = (
        pl.when(other.is_not_null())
        .then(_mixed(own, other, pl.when(held).then(1 - share).otherwise(share)))
        .when(~(held & certain))
        .then(own)
    )
    return rows.select(probability=mixed).to_series()


def _mixed(own: pl.Expr, other: pl.Expr, share: pl.Expr) -> pl.Expr:
    """M_t / M_t-1 for two rules, of which `other` has this share of the episodes."""
    # The log likelihood ratio of the two rules, over the episode's earlier actions.
    evidence = (other / own).log().fill_null(0).cum_sum().shift(1, fill_value=0)
    # Decisions with no episode id share one group, which is quicker than a group for each.
    start = pl.when(pl.col("episode").is_not_null()).then("start")
    earlier = pl.when(start.is_null()).then(0).otherwise(evidence.over(start))
    return own + (other - own) / (1 + (-(share / (1 - share)).log() - earlier).exp())
