"""Judge a policy on a log."""

import numpy as np
import polars as pl

from nextbest.evaluation.result import Estimate, Evaluation
from nextbest.logs.choices import availability
from nextbest.logs.layout import ACTION, AVAILABLE, EPISODE, PROPENSITY, REWARD, STEP
from nextbest.logs.log import Log
from nextbest.policies.choices import ChoicePolicy
from nextbest.policies.policy import Policy


def evaluate(log: Log, policy: Policy) -> Evaluation:
    if log.columns.propensity is None or not isinstance(policy, ChoicePolicy):
        return Evaluation(warnings=["This log cannot be judged without propensities."])
    rows = pl.concat(log.parts).filter(pl.col(ACTION).is_not_null())
    chances = policy.probabilities(rows, availability(rows[AVAILABLE], len(policy.labels)))
    ratio = pl.lit(chances[np.arange(len(rows)), rows[ACTION].to_numpy()]) / pl.col(PROPENSITY)
    worth = pl.col(REWARD) * policy.manifest.gamma ** pl.col(STEP)
    rows = rows.with_columns(ratio=ratio, worth=worth)
    each = rows.group_by(EPISODE).agg(
        logged=pl.col("worth").sum(), policy=(pl.col("ratio").cum_prod() * pl.col("worth")).sum()
    )
    logged, new = each["logged"].to_numpy(), each["policy"].to_numpy()
    lift = _mean(new - logged)
    verdict = "better" if lift.low > 0 else "worse" if lift.high < 0 else "unclear"
    return Evaluation(
        verdict, _mean(logged), _mean(new), lift, "ips", {"ips": _mean(new)}, len(each)
    )


def _mean(values: np.ndarray) -> Estimate:
    mean, half = float(values.mean()), float(1.96 * values.std() / len(values) ** 0.5)
    return Estimate(mean, mean - half, mean + half)
