"""What the policy in service earns, against what its verdict promised."""

import numpy as np
import polars as pl

from nextbest.arrays import Floats
from nextbest.evaluation.intervals import plain_interval
from nextbest.evaluation.result import Estimate, figure
from nextbest.monitoring.change import largest_shift
from nextbest.monitoring.recent import Recent, stamp
from nextbest.monitoring.result import ALARM, Alert, Point

WINDOWS = (1_000, 250, 4_000, 16_000)  # the latest episodes
FEWEST_EPISODES = 50
LEAST_SHORTFALL = 0.03  # of the promise, or of a limit; less is not worth a person's time
POINTS = 26  # in a chart
CAPPED = "A --cap holds the policy below its promise: episodes earn {} each, and "
FREE = "those that begin while no cap is full earn {}."
FEW_FREE = "too few begin while no cap is full to judge the policy by them."


def against_promise(
    recent: Recent, promised: Estimate
) -> tuple[Estimate | None, list[Alert], list[str]]:
    """The reward of an episode, an alert if it is below the verdict's promise, and notes.

    The verdict judged the policy without --explore, so importance weights take exploring out. A
    shortfall that a full cap explains is only a note, since no retrain would mend it.
    """
    episodes = episode_totals(recent, recent.matured("delay", "revised"), value=_discounted(recent))
    episodes = episodes.filter("own", pl.col("weight") > 0)
    found, short = _shortfall(recent, episodes, promised)
    if short and len(free := episodes.filter(pl.col("capped") == 0)) < len(episodes):
        freely, still = _shortfall(recent, free, promised)
        if found and not still:
            free_ones = FREE.format(figure(freely.value)) if freely else FEW_FREE
            return found, [], [CAPPED.format(figure(found.value)) + free_ones]
    return found, short, []


def _shortfall(
    recent: Recent, episodes: pl.DataFrame, promised: Estimate
) -> tuple[Estimate | None, list[Alert]]:
    if len(episodes) < FEWEST_EPISODES:
        return None, []
    estimates = []
    for size in WINDOWS:
        values, weights = episodes.tail(size).select("value", "weight").to_numpy().T
        estimates.append(found := ratio_interval(values * weights, weights))
        if found.value is None or promised.value is None or promised.standard_error is None:
            continue
        error = np.hypot(found.standard_error or 0, promised.standard_error)
        short = (promised.value - found.value) * (-1 if recent.columns.minimize else 1)
        if short > max(ALARM * error, LEAST_SHORTFALL * abs(promised.value)):
            message = (
                f"The latest {len(values):,} episodes earned {figure(found.value, found)} each, "
                f"where the verdict promised {figure(promised.value, promised)}. Retrain, or roll "
                "back if this began with a promotion."
            )
            return found, [Alert("reward", None, message)]
    return estimates[0], []


def over_time(recent: Recent) -> list[Point]:
    """The mean reward of an episode over time, whichever policy or arm decided."""
    episodes = episode_totals(recent, recent.matured("delay"), value=_discounted(recent))
    count = min(POINTS, len(episodes) // FEWEST_EPISODES)
    parts = np.array_split(episodes.select("time", "value").to_numpy(), count) if count else []
    return [Point(stamp(part[-1, 0]), plain_interval(part[:, 1])) for part in parts]


def episode_totals(recent: Recent, matured: pl.Expr, **each: pl.Expr) -> pl.DataFrame:
    """Whole episodes in order, with the total of `each`, which is null if any decision's is."""
    rows = recent.rows.with_columns(matured=matured, ratio=_importance_ratio(), **each)
    episodes = rows.group_by("start", maintain_order=True).agg(
        *(pl.when(pl.col(name).null_count() == 0).then(pl.sum(name)).alias(name) for name in each),
        pl.col("own", "matured").all(),
        pl.col("time", "step", "capped").first(),
        ended=pl.col("terminal").last(),
        weight=pl.col("ratio").product(),
    )
    episodes = episodes.filter("matured", pl.col("step") == 0)
    # Leave out the latest episodes if only the short ones among them have ended.
    end, ended = len(episodes), episodes["ended"].to_numpy()
    while (shift := largest_shift(ended[:end])) and shift.z < -ALARM:
        end = shift.at
    return episodes.head(end).filter("ended").drop_nulls(list(each))


def ratio_interval(numerator: Floats, denominator: Floats) -> Estimate:
    """The ratio of two totals over episodes, with its interval by the delta method."""
    if not (mean := denominator.mean()):
        return Estimate()
    value = numerator.mean() / mean
    return plain_interval(value + (numerator - value * denominator) / mean)


def _importance_ratio() -> pl.Expr:
    """An action's probability without --explore, over the one that it was served with."""
    share = pl.col("explore")
    ratio = (1 - share * pl.col("at_random") / pl.col("probability")) / (1 - share)
    ratio = pl.when(share == 1).then(0).when(share > 0).then(ratio.round(9).clip(0))
    return ratio.fill_null(1)


def _discounted(recent: Recent) -> pl.Expr:
    return recent.reward() * recent.policy.manifest.gamma ** pl.col("step")
