"""The old rule sets 20 + 5 z, with uniform noise of 4 each way, where z = (x - 100) / 10."""

import numpy as np
import polars as pl
import pytest
from scipy import integrate, stats

import nextbest
from tests.policy.tanh_run import tanh_policy

COLUMNS = {"action": "price", "reward": "profit", "continuous": True}


def logged(worth, rows=4000, lean=5, noise=0.3):
    random = np.random.default_rng(0)
    z = random.uniform(-1, 1, rows)
    price = 20 + lean * z + random.uniform(-4, 4, rows)
    profit = worth(z, price) + noise * random.normal(size=rows)
    return pl.DataFrame({"x": 100 + 10 * z, "price": price, "profit": profit})


def judged(table, policy=None, propensity=1 / 8, bounds=None, **subject):
    log = nextbest.read_log(table, **COLUMNS, propensity=propensity, bounds=bounds)
    return nextbest.evaluate(log, policy, **subject)


def assert_holds(estimate, truth, within):
    assert truth - within < estimate.low <= truth <= estimate.high < truth + within


def offset(by):
    return 20 + (pl.col("x") - 100) / 2 + by


def peak(z, price):
    return 10 * z - (price - 20 - 5 * z) ** 2


@pytest.mark.parametrize("propensity", [1 / 8, None])
def test_smoothing_does_not_lower_a_peak(propensity):
    table = logged(peak).with_columns(new=offset(0))
    evaluation = judged(table, propensity=propensity, choice="new")
    assert_holds(evaluation.lift, 16 / 3, within=0.6)  # the variance of the old rule's noise
    assert evaluation.verdict == "better"


@pytest.mark.parametrize("propensity", [1 / 8, None])
def test_the_edge_of_what_was_tried_is_judged_without_leaning(propensity):
    table = logged(lambda z, price: 30 * z - price).with_columns(new=offset(3.9))
    evaluation = judged(table, propensity=propensity, choice="new")
    assert_holds(evaluation.lift, -3.9, within=1.2)
    assert evaluation.verdict == "worse"


@pytest.mark.parametrize("propensity", [1 / 8, None])
def test_a_price_that_half_the_customers_never_saw_gets_no_verdict(propensity):
    evaluation = judged(logged(lambda z, price: price), propensity=propensity, always=24)
    assert evaluation.verdict == "unclear"
    assert f"In {evaluation.unsupported:.0%} of rows" in evaluation.reason
    assert evaluation.unsupported == pytest.approx(0.5, abs=0.08)


def test_a_gap_between_tried_prices_gets_no_verdict():
    table = logged(lambda z, price: price, lean=0).filter((pl.col("price") - 20).abs() > 3)
    assert judged(table, propensity=None, always=20).unsupported == 1


def test_a_price_list_is_judged_with_estimated_densities():
    table = logged(peak, lean=0).with_columns(pl.col("price").round())
    table = table.with_columns(profit=pl.col("price") + pl.col("x") / 10)
    assert_holds(judged(table, propensity=None, always=22).policy, 22 + table["x"].mean() / 10, 0.4)


def test_a_uniform_policy_is_spread_over_the_bounds():
    table = logged(lambda z, price: (price - 20) ** 2, lean=0)
    assert_holds(judged(table, bounds="18,22", uniform=True).policy, 4 / 3, within=0.3)
    wide = judged(table, bounds="12,28", uniform=True)
    assert wide.unsupported == pytest.approx(0.5, abs=0.03)


def test_a_random_policy_is_judged_as_it_is_served():
    table = logged(lambda z, price: (price - 20) ** 2, lean=0).with_columns(x=100.0)
    truth = integrate.quad(lambda u: (3 * np.tanh(u)) ** 2 * stats.norm.pdf(u), -9, 9)[0]
    assert_holds(judged(table, tanh_policy((17,), (23,), random=True)).policy, truth, within=0.4)


def test_several_amounts_are_matched_by_name():
    table = logged(peak, lean=0).with_columns(dose=np.random.default_rng(1).random(4000), x=105.0)
    table = table.with_columns(profit=(pl.col("price") - 20) * pl.col("dose"), term=12)
    log = nextbest.read_log(table, **COLUMNS | {"action": "price,dose,term"}, propensity=1 / 8)
    policy = tanh_policy((0, 12, 16), (1, 12, 24), ("dose", "term", "price"))
    truth = 4 * np.tanh(0.5) * (1 + np.tanh(0.5)) / 2
    assert_holds(nextbest.evaluate(log, policy).policy, truth, within=0.3)
    assert_holds(nextbest.evaluate(log, always="22, 0.5, 12").policy, 1, within=0.3)
    with pytest.raises(nextbest.InputError, match="but the run sets"):
        nextbest.evaluate(log, tanh_policy())


def test_a_price_that_costs_more_later_is_worse():
    """Each unit over 20 earns 1 now and costs 3 at the next step, and no column shows it."""
    table = logged(peak, rows=8000, lean=0).with_columns(id=pl.row_index() // 2)
    extra = pl.col("price") - 20
    table = table.with_columns(profit=extra - 3 * extra.shift(fill_value=0).over("id"))
    log = nextbest.read_log(table, **COLUMNS, episode="id", propensity=1 / 8)
    assert_holds(nextbest.evaluate(log, always=22, gamma=1).lift, 2 + 2 - 6, within=1)


@pytest.mark.parametrize("propensity", [1.0, 0.02])
def test_densities_that_do_not_fit_the_log_are_named(propensity):
    evaluation = judged(logged(peak, lean=0), propensity=propensity, always=20)
    assert evaluation.verdict == "unclear"
    assert "densities do not fit" in evaluation.warnings[0]


@pytest.mark.parametrize("rows", [1, 3, 40])
def test_a_tiny_log_is_unclear(rows):
    assert judged(logged(peak, rows), propensity=None, always=20).verdict == "unclear"


@pytest.mark.parametrize(
    ("subject", "message"),
    [
        ({"always": "cheap"}, "Give 1 number"),
        ({"always": "nan"}, "Give 1 number"),
        ({"always": "1,2"}, "Give 1 number"),
        ({"choice": "new"}, "row 2.*holds no number"),
    ],
)
def test_a_rule_that_is_no_amount_is_refused(subject, message):
    table = logged(peak, 3).with_columns(new=pl.Series([20.0, None, 21.0]))
    with pytest.raises(nextbest.InputError, match=message):
        judged(table, **subject)


def test_an_amount_at_the_edge_is_carried_into_the_next_state_without_leaning():
    """The first price becomes the second state, which alone pays."""
    table = logged(peak, rows=8000, lean=0).with_columns(id=pl.row_index() // 2)
    table = table.with_columns(x=(pl.col("price") - 20).shift(fill_value=0).over("id"))
    table = table.with_columns(profit=pl.col("x") ** 3, new=20 + 3.9 * (pl.col("x") == 0))
    log = nextbest.read_log(table, **COLUMNS, episode="id", propensity=1 / 8)
    assert_holds(nextbest.evaluate(log, choice="new", gamma=1).policy, 3.9**3, within=15)
