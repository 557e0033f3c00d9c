"""Does the verdict's interval hold the true lift, and how narrow is it?

Widths and errors are in standard errors of the log's mean return, so that logs can be averaged.
The interval score (Gneiting and Raftery, 2007) is the width, plus 40 times any miss. Lower is
better, and no interval lowers its mean by claiming more or less than 95%.
"""

from functools import lru_cache

import polars as pl

import nextbest
from benchmarks import effects, studies
from benchmarks.families import FAMILIES, rows_of, trained, world_of
from benchmarks.worlds import ROUNDING, Rule

HEADLINE = (
    "gave an interval",
    "held the truth",
    "false verdict",
    "right verdict",
    "interval score",
)
Z, MISSES = 1.96, 0.05


def measure(job, folder):
    world, rows, judged = world_of(job), rows_of(job), FAMILIES[job.name].judged
    if judged:
        policy, value = fixed(world, judged)
        evaluation = evaluated(world, rows, policy)
    else:
        run, policy = trained(job, folder)
        evaluation, value = run.evaluation, world.value(policy)
    lift, least = evaluation.lift, world.least_error(policy, job.size)
    found = figures(evaluation.verdict, lift, value - world.old, unit_of(rows, world.columns))
    if least and lift.low is not None:
        found["half-width over the efficiency bound"] = (lift.high - lift.low) / 2 / (Z * least)
    found |= world.plain_figures(rows)
    return found | ({} if judged else {"gain": world.figures(policy, value)["gain"]})


@lru_cache(maxsize=32)
def fixed(world, judged):
    return (policy := judged(world)), world.value(policy)


def evaluated(world, rows, policy):
    asked = {"policy": policy}
    if isinstance(policy, Rule):
        rows, asked = rows.with_columns(pick=policy.predict(rows)["action"]), {"choice": "pick"}
    return nextbest.evaluate(nextbest.read_log(rows, **world.columns), gamma=world.gamma, **asked)


def unit_of(rows, columns):
    """The standard error of the mean return, without discounts, weights or clusters."""
    returns = rows[columns["reward"]]
    if episode := columns.get("episode"):
        returns = rows.group_by(episode).agg(pl.sum(returns.name))[returns.name]
    return returns.std() / len(returns) ** 0.5


def figures(verdict, lift, truth, unit):
    """Of one verdict, and its estimate of a lift whose true value is `truth`."""
    right = {"better": truth > ROUNDING, "worse": truth < -ROUNDING}.get(verdict)
    found = {"gave an interval": lift.low is not None}
    if lift.low is not None:
        miss = max(lift.low - truth, truth - lift.high, 0)
        found |= {
            "held the truth": bool(miss <= ROUNDING),
            "interval score": (lift.high - lift.low + 2 / MISSES * miss) / unit,
            "half-width": (lift.high - lift.low) / 2 / unit,
            "error": abs(lift.value - truth) / unit,
            "lower end": lift.low,
            "upper end": lift.high,
        }
    return found | {
        "false verdict": verdict != "unclear" and not right,
        "right verdict": bool(right),
        "better": verdict == "better",
        "falsely better": verdict == "better" and not right,
        "true lift": truth,
    }


CASES = (
    {
        name: family.case(measure, family.calibration)
        for name, family in FAMILIES.items()
        if family.calibration is not None
    }
    | studies.CALIBRATION
    | effects.CALIBRATION
)
