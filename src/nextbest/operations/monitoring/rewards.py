"""What the policy in service earns and uses, against what its verdict and its limits promised."""

import numpy as np
import polars as pl

from nextbest.arrays import Floats
from nextbest.evaluation.intervals import plain_interval
from nextbest.evaluation.result import Estimate, LimitUse, figure
from nextbest.journal.format import parsed
from nextbest.operations.monitoring.recent import Recent, by_action, largest_shift, stamp
from nextbest.operations.monitoring.result import Alert, Point
from nextbest.policy.limits import COST, Limit
from nextbest.significance import USUAL_ERRORS, critical_z

WINDOWS = (1_000, 250, 4_000, 16_000)  # the latest episodes
FEWEST_EPISODES = 50
LEAST_SHORTFALL = 0.03  # of the promise, or of a limit; less is not worth a person's time
POINTS = 26  # in a chart
CAPPED = "A --cap holds the policy below its promise: episodes earn {} each, and "
FREE = "those that begin while no cap is full earn {}."
FEW_FREE = "too few begin while no cap is full to judge the policy by them."

Metrics = list[dict[str, float]]  # of each decision
OVERDUE = 1_000  # rewards; a metric that is sent only when it happens should have come by then


def against_promise(
    recent: Recent, promised: Estimate
) -> tuple[Estimate | None, list[Alert], list[str]]:
    """Return the reward of an episode, an alert if it is below the verdict's promise, and notes.

    The verdict judged the policy without --explore, so importance weights take exploring out. A
    shortfall that a full cap explains is only a note, since no retrain would mend it.
    """
    episodes = episode_totals(recent, recent.matured("delay", "revised"), value=_discounted(recent))
    episodes = episodes.filter("own", pl.col("weight") > 0)
    earned, short = _shortfall(recent, episodes, promised)
    if short and len(free := episodes.filter(pl.col("capped") == 0)) < len(episodes):
        freely, still = _shortfall(recent, free, promised)
        if earned and not still:
            free_ones = FREE.format(figure(freely.value)) if freely else FEW_FREE
            return earned, [], [CAPPED.format(figure(earned.value)) + free_ones]
    return earned, short, []


def _shortfall(
    recent: Recent, episodes: pl.DataFrame, promised: Estimate
) -> tuple[Estimate | None, list[Alert]]:
    if len(episodes) < FEWEST_EPISODES:
        return None, []
    estimates = []
    for size in WINDOWS:
        values, weights = episodes.tail(size).select("value", "weight").to_numpy().T
        estimates.append(earned := ratio_interval(values * weights, weights))
        if earned.value is None or promised.value is None or promised.half_width is None:
            continue
        # The promise is uncertain by its allowances too, so its whole interval counts.
        error = np.hypot(earned.half_width or 0, promised.half_width) / USUAL_ERRORS
        short = (promised.value - earned.value) * (-1 if recent.columns.minimize else 1)
        if short > max(critical_z() * error, LEAST_SHORTFALL * abs(promised.value)):
            message = (
                f"The latest {len(values):,} episodes earned {figure(earned.value, earned)} each, "
                f"where the verdict promised {figure(promised.value, promised)}. Retrain, or roll "
                "back if this began with a promotion."
            )
            return earned, [Alert("reward", None, message)]
    return estimates[0], []


def over_time(recent: Recent, own: bool) -> list[Point]:
    """Return the mean reward of an episode over time, whichever policy or arm decided.

    Beside a promise it is the live policy's `own`, with exploring taken out as in that.
    """
    episodes = episode_totals(recent, recent.matured("delay"), value=_discounted(recent))
    episodes = episodes.filter("own") if own else episodes.with_columns(weight=1.0)
    rows = episodes.filter(pl.col("weight") > 0).select("time", "value", "weight").to_numpy()
    count = min(POINTS, len(rows) // FEWEST_EPISODES)
    parts = (part.T for part in np.array_split(rows, count)) if count else ()
    return [Point(stamp(time[-1]), ratio_interval(x * weight, weight)) for time, x, weight in parts]


def episode_totals(recent: Recent, matured: pl.Expr, **each: pl.Expr) -> pl.DataFrame:
    """Return whole episodes in order, with the total of `each`, or null if any part of it is."""
    rows = recent.rows.with_columns(matured=matured, **each)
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
    while (shift := largest_shift(ended[:end])) and shift.z < -critical_z():
        end = shift.at
    return episodes.head(end).filter("ended").drop_nulls(list(each))


def ratio_interval(numerator: Floats, denominator: Floats) -> Estimate:
    """Return the ratio of two totals over episodes, with its interval by the delta method."""
    if not (mean := denominator.mean()):
        return Estimate()
    value = numerator.mean() / mean
    return plain_interval(value + (numerator - value * denominator) / mean)


def _discounted(recent: Recent) -> pl.Expr:
    return recent.reward() * recent.policy.manifest.gamma ** pl.col("step")


def limits_use(recent: Recent) -> tuple[list[LimitUse], list[Alert]]:
    manifest, uses, alerts = recent.policy.manifest, [], []
    bounds = (
        manifest.prices.bounds if manifest.prices else [limit.bound for limit in manifest.limits]
    )
    metrics = [each or {} for each in parsed(recent.rows["metrics"])] if manifest.limits else []
    sent = {name for each in metrics for name in each} | {manifest.columns.reward}
    for limit, bound in zip(manifest.limits, bounds, strict=True):
        if lacking := [name for name in limit.columns if name not in sent]:
            if recent.rows["reward"].count() >= OVERDUE:
                message = (
                    f'No reward has come with the metric "{lacking[0]}", so the limit '
                    f'"{limit.title}" cannot be watched. Send it in "metrics".'
                )
                alerts.append(Alert("missing", lacking[0], message))
        elif bound is not None and (use := _use(recent, limit, bound, metrics)):
            uses.append(use)
            if use.holds is False:
                message = (
                    f"The limit {limit.worded(bound)} is not kept: the latest episodes are at "
                    f"{figure(use.policy.value, use.policy)}. Retrain, lower --explore, or set a "
                    "hard --cap."
                )
                alerts.append(Alert("limit", next(iter(limit.columns), None), message))
    return uses, alerts


def _use(recent: Recent, limit: Limit, bound: float, metrics: Metrics) -> LimitUse | None:
    matured = recent.matured("delay", "revised") if limit.columns else pl.lit(True)
    of, per = (_used(recent, limit, name, metrics) for name in (limit.of, limit.per))
    episodes = episode_totals(
        recent, matured, of=of, per=per if limit.per else pl.col("step").eq(0)
    )
    episodes = episodes.filter("own").select(pl.col("of", "per").cast(pl.Float64))
    if len(episodes) < FEWEST_EPISODES:
        return None
    estimates = [ratio_interval(*episodes.tail(size).to_numpy().T) for size in WINDOWS]
    broken = [each for each in estimates if _is_broken(limit, bound, each)]
    used, holds = (broken[0], False) if broken else (estimates[0], None)
    if (worst := used.times(limit.sign).high) is not None and worst <= limit.sign * bound:
        holds = True
    at_most, at_least = (bound, None) if limit.sign > 0 else (None, bound)
    return LimitUse(limit.title, Estimate(), used, holds, at_most, at_least)


def _is_broken(limit: Limit, bound: float, used: Estimate) -> bool:
    if used.value is None or used.half_width is None:
        return False
    beyond = limit.sign * (used.value - bound)
    return beyond > critical_z() * used.half_width / USUAL_ERRORS + LEAST_SHORTFALL * abs(bound)


def _used(recent: Recent, limit: Limit, of: str | None, metrics: Metrics) -> pl.Expr:
    """How much each decision used of the quantity `of`. An outcome is null while it waits."""
    policy, manifest = recent.policy, recent.policy.manifest
    counted = by_action(policy, limit.counted(manifest.actions)) if limit.actions else pl.lit(1.0)
    if of is None:
        return counted
    if of == COST:
        return counted * pl.col("cost")
    if of == manifest.columns.reward:
        return counted * pl.col("reward")
    values = pl.lit(pl.Series([each.get(of) for each in metrics], dtype=pl.Float64))
    # As in a log, a metric that is ever sent as 0 is unknown where an episode ends without it.
    others = [name for name in limit.columns if name != of]
    moot = pl.Series([any(each.get(name) == 0 for name in others) for each in metrics])
    unknown = (values == 0).any() & pl.col("terminal") & ~pl.lit(moot)
    values = values.fill_null(pl.when(~unknown).then(0.0))
    return counted * pl.when(recent.reward().is_not_null()).then(values)
