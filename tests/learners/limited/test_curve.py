"""The curve of gain against budget, beside a linear programme and sums by hand."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest

import nextbest
from nextbest.data.layout import ROW
from nextbest.evaluation.result import Estimate
from nextbest.learners.limited.curve import OneStepLifts
from nextbest.policy.market import Market
from tests.policy.test_lists import CUSTOMERS, optimum
from tests.serving.runs import offers


def test_each_point_earns_what_a_linear_programme_does_on_the_same_scores(monkeypatch):
    random, rows = np.random.default_rng(0), 300
    z = random.normal(size=rows)
    log = pl.concat([CUSTOMERS[:1]] * rows).with_columns(
        x=100 + 10 * z,
        offer=random.choice(["call", "email", "none"], rows),
        open=pl.lit("call|email|none"),
        paid=random.normal(size=rows),
    )
    scores = np.column_stack([z, -z, 0.25 + 0 * z])

    def lift(lifts, chances):
        return Estimate((chances * scores[lifts.assessment.scores.sample.rows[ROW]]).sum())

    monkeypatch.setattr(OneStepLifts, "__call__", lift)
    policy = offers().revised(costs={"call": 2.0, "email": 1.0})
    policy = policy.with_limits(log, budget=0.4321, limit="email=0.2")
    curve = nextbest.evaluate(log, policy, propensity=1 / 3).curve
    uses = np.array([[[2, 1, 0], [0, 1, 0]]])
    market = Market(scores, np.ones(scores.shape, bool), uses, np.zeros(2), np.ones(rows))
    assert len(curve) == 12
    for point in (point for point in curve if point.spend != 0.4321):  # that one is the verdict's
        best = optimum(replace(market, rooms=rows * np.array([point.spend, 0.2])))
        assert point.lift.value / rows == pytest.approx(best / rows, abs=1e-6)


def test_where_levels_use_the_same_the_curve_shows_the_runs_own_lift(tmp_path):
    random = np.random.default_rng(0)
    dose = random.uniform(0, 10, 300)
    log = pl.DataFrame(
        {"x": random.normal(size=300), "dose": dose, "paid": -((dose - 5) ** 2), "harmed": 0}
    )
    roles = {"action": "dose", "reward": "paid", "continuous": True, "propensity": 0.1}
    limits = [{"of": "harmed", "at_most": 0.1}]
    found = nextbest.train(log, tmp_path, learner="blend", limits=limits, holdout=0.5, **roles)
    [point] = found.evaluation.curve  # nobody is harmed at any dose
    assert (point.spend, point.lift) == (0, found.evaluation.lift)
