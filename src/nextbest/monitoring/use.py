"""How much of each limit is really used, with exploration and caps as they were."""

import polars as pl

from nextbest.evaluation.result import Estimate, LimitUse, figure
from nextbest.journal.format import parsed
from nextbest.monitoring.recent import Recent, by_action
from nextbest.monitoring.result import ALARM, Alert
from nextbest.monitoring.rewards import (
    FEWEST_EPISODES,
    LEAST_SHORTFALL,
    WINDOWS,
    episode_totals,
    ratio_interval,
)
from nextbest.policies.limits import COST, Limit, cost_of

Metrics = list[dict[str, float]]  # of each decision
OVERDUE = 1_000  # rewards; a metric that is sent only when it happens should have come by then


def limits_use(recent: Recent) -> tuple[list[LimitUse], list[Alert]]:
    own, uses, alerts = recent.policy.manifest, [], []
    bounds = own.prices.bounds if own.prices else [limit.bound for limit in own.limits]
    metrics = [each or {} for each in parsed(recent.rows["metrics"])] if own.limits else []
    sent = {name for each in metrics for name in each} | {own.columns.reward}
    for limit, bound in zip(own.limits, bounds, strict=True):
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
    found = [ratio_interval(*episodes.tail(size).to_numpy().T) for size in WINDOWS]
    broken = [each for each in found if _is_broken(limit, bound, each)]
    used, holds = (broken[0], False) if broken else (found[0], None)
    if (worst := used.times(limit.sign).high) is not None and worst <= limit.sign * bound:
        holds = True
    at_most, at_least = (bound, None) if limit.sign > 0 else (None, bound)
    return LimitUse(limit.title, Estimate(), used, holds, at_most, at_least)


def _is_broken(limit: Limit, bound: float, used: Estimate) -> bool:
    if used.value is None or used.standard_error is None:
        return False
    beyond = limit.sign * (used.value - bound)
    return beyond > ALARM * used.standard_error + LEAST_SHORTFALL * abs(bound)


def _used(recent: Recent, limit: Limit, of: str | None, metrics: Metrics) -> pl.Expr:
    """How much each decision used of the quantity `of`. An outcome is null while it waits."""
    policy, own = recent.policy, recent.policy.manifest
    counted = by_action(policy, limit.counted(own.actions)) if limit.actions else pl.lit(1.0)
    if of is None:
        return counted
    if of == COST:
        return counted * by_action(policy, cost_of(own.actions, own.costs))
    if of == own.columns.reward:
        return counted * pl.col("reward")
    values = pl.lit(pl.Series([each.get(of) for each in metrics], dtype=pl.Float64))
    # As in a log, a metric that is ever sent as 0 is unknown where an episode ends without it.
    others = [name for name in limit.columns if name != of]
    moot = pl.Series([any(each.get(name) == 0 for name in others) for each in metrics])
    unknown = (values == 0).any() & pl.col("terminal") & ~pl.lit(moot)
    values = values.fill_null(pl.when(~unknown).then(0.0))
    return counted * pl.when(recent.reward().is_not_null()).then(values)
