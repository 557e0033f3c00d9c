"""Mishaps that take a service or two commands to make, each with its clean twin."""

from functools import partial

import numpy as np
import polars as pl

import nextbest
from benchmarks.jobs import Case
from benchmarks.processes import DATA
from benchmarks.worlds import small


def _figures(evaluation, truth, unit):
    from benchmarks.calibration import figures  # which lists these cases

    return figures(evaluation.verdict, evaluation.lift, truth, unit)


def _shop(actions, job, folder):
    from harness.shop import Shop  # here, since earlier commits lack these and run other cases
    from nextbest.policy.export import parse_actions, random_policy

    random_policy(parse_actions(actions, None)).save(folder)
    return Shop(folder, explore=0, seed=job.seed)


def sales_only(clean, job, folder):
    """A cheap offer earns 2 on average and a dear one 1.2. Only the twin reports each 0."""
    shop, terms = _shop("cheap,dear", job, folder), {"cheap": (0.2, 10), "dear": (1.2 / 14, 14)}
    answers = [(a["id"], *terms[a["action"]]) for a in shop.decide([{"features": {}}] * job.size)]
    paid = {name: price * (shop.random.random() < chance) for name, chance, price in answers}
    shop.reward({"id": name, "reward": x} for name, x in paid.items() if x or clean)
    return _figures(nextbest.evaluate(folder, always="dear"), -0.4, 4 / job.size**0.5)


def refunds(clean, job, folder):
    """After a promotion, refunds turn its lift from 1 into -1. The twin has none."""
    from harness.shop import worth

    shop = _shop("call,email,none", job, folder)
    rows = [{"member": bool(n % 2)} for n in range(job.size)]
    answers = zip(rows, shop.decide({"features": row} for row in rows), strict=True)
    earned = {answer["id"]: worth(row, answer["action"]) for row, answer in answers}
    shop.reward({"id": name, "reward": x + shop.random.normal()} for name, x in earned.items())
    first = nextbest.retrain(folder, learner="table")
    refund = {"reward": 0 if clean else -3, "mode": "add", "event": "refund"}
    shop.reward({"id": name, **refund} for name, x in earned.items() if x == 2)
    stays = nextbest.retrain(folder).policy == first.policy
    return {"promoted": first.promoted, "rolled back": not stays, "false verdict": stays != clean}


def own_log(clean, job, folder):
    """`evaluate` of a run on its own log, where no action does anything. The twin's log is new."""
    world = small.Null(width=4, actions=3)
    logs = [
        nextbest.read_log(world.log(job.seed + n, job.size), **world.columns) for n in (0, 10**6)
    ]
    run = nextbest.train(logs[0], folder, learner="trees", holdout=0)
    return _figures(nextbest.evaluate(logs[clean], run.policy), 0.0, job.size**-0.5)


def colon(job, folder):
    """The colon trial's gain in mean lifetime within five years, beside Kaplan and Meier's."""
    rows = pl.read_csv(DATA / "trials/colon.csv").filter(etype=2)
    rows = rows.with_columns(censored=pl.col("status") == 0)
    flags = {"action": "rx", "reward": "time", "propensity": 1 / 3, "horizon": 1826}
    flags |= {"censored": "censored", "ignore": "id,study,status,etype"}
    lift = nextbest.evaluate(rows, always="Lev+5FU", against_always="Obs", **flags).lift

    def area(arm):
        days, died = rows.filter(rx=arm).select("time", "status").to_numpy().T
        hazard = [died[days == day].sum() / (days >= day).sum() for day in range(1826)]
        return np.cumprod(1 - np.array(hazard)).sum()

    plain = area("Lev+5FU") - area("Obs")
    return {"lift": lift.value, "half-width": lift.half_width, "plain lift": plain}


CASES = {
    f"mishaps/{name}{'-clean' * clean}": Case(partial(measure, clean), size, logs)
    for name, measure, size, logs in [
        ("sales-only", sales_only, 2000, 100),
        ("refunds", refunds, 600, 40),
        ("own-log", own_log, 1500, 40),
    ]
    for clean in (False, True)
} | {"trials/colon": Case(colon, needs=("trials/",))}
