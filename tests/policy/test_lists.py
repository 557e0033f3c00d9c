"""Prices and exact allocations, against linear programmes and sums by hand."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from scipy import sparse
from scipy.optimize import LinearConstraint, milp

from nextbest import InputError, load
from nextbest.policy.allocation import allocate
from nextbest.policy.market import Market
from nextbest.policy.samplers import Sampler
from tests.serving.runs import offers, shop


def random_market(seed, rows, alike=False):
    """Some have tied rows, some have limits from below, and some cannot hold."""
    random = np.random.default_rng(seed)
    actions, limits = random.integers(2, 6), random.integers(1, 4)
    scores = random.normal(size=(rows, actions)) * 10.0 ** random.integers(-3, 3)
    scores = scores[random.integers(0, 3, rows)] if seed % 3 == 0 else scores
    available = (random.random(scores.shape) < 0.8) | (np.arange(actions) == 0)
    signs = random.choice([1, -1], (1, limits, 1), p=[0.8, 0.2])
    uses = random.random((1 if alike or seed % 2 else rows, limits, actions)) * signs
    market = Market(scores, available, uses, np.zeros(limits), np.ones(rows))
    usual = market.used(available / available.sum(axis=1, keepdims=True))
    return replace(market, rooms=usual - 0.08 * rows * random.random(limits))


def optimum(market, whole=False):
    rows, actions = market.scores.shape
    uses = np.broadcast_to(market.uses, (rows, len(market.rooms), actions))
    kept = LinearConstraint(np.hstack(uses), ub=market.rooms)
    once = LinearConstraint(sparse.kron(sparse.eye(rows), np.ones((1, actions))), 1, 1)
    bounds, exact = (0, market.available.ravel() * 1.0), {"mip_rel_gap": 0}
    found = milp(
        -market.scores.ravel(),
        constraints=[kept, once],
        bounds=bounds,
        integrality=whole,
        options=exact,
    )
    return None if found.status else -found.fun


@pytest.mark.parametrize("seed", range(30))
def test_prices_earn_what_a_linear_programme_does(seed):
    market, greedy = random_market(seed, 200), Sampler()
    best, prices = optimum(market), market.solve()
    assert market.holds(greedy) == (best is not None) != market.broken(prices, greedy).any()
    if best is not None:
        earned = (market.probabilities(prices, greedy) * market.scores).sum()
        assert earned == pytest.approx(best, abs=1e-6 * 200 * market.scores.std())


@pytest.mark.parametrize("seed", range(12))
def test_a_small_allocation_is_the_integer_optimum(seed):
    market = random_market(seed, 12, alike=True)
    best, chosen = optimum(market, whole=True), allocate(market)
    assert (chosen is None) == (best is None)
    if chosen is not None:
        assert market.scores[np.arange(12), chosen].sum() == pytest.approx(best, rel=1e-6)


def test_a_large_allocation_keeps_every_limit_and_nears_the_bound():
    scores = np.random.default_rng(0).normal(size=(3000, 4)) + np.arange(4)
    uses = np.array([[[0, 0.37, 0.9, 2.1], [0, 0, 0, 1], [0, -1, 0, 0]]])
    rooms = np.array([2500, 500, -900])
    market = Market(scores, np.ones(scores.shape, bool), uses, rooms, np.ones(3000))
    chosen = allocate(market)
    assert (uses[0][:, chosen].sum(axis=1) <= rooms + 1e-6).all()
    assert scores[np.arange(3000), chosen].sum() == pytest.approx(optimum(market), rel=1e-3)


# A call scores z = (x - 100) / 10, an email -z, and doing nothing 0.25.
CUSTOMERS = pl.DataFrame({"x": [130, 120, 110, 100, 80]}).with_columns(
    city=pl.lit("Faro"), member=True, joined=pl.lit("2025-01-31"), tags=["new"], likes=None
)


def test_scores_come_before_any_price_and_are_null_where_closed():
    rows = CUSTOMERS[:2].with_columns(open=pl.Series(["call|email|none", "email|none"]))
    answers = offers().predict(rows, scores=True, limit="call=0")
    assert answers.columns == ["action", "probability", "score.call", "score.email", "score.none"]
    assert answers.rows() == [("none", 1, 3, -3, 0.25), ("none", 1, None, -2, 0.25)]


def test_a_budget_goes_to_the_rows_that_gain_most_for_it(tmp_path, command):
    offers().revised(costs={"call": 2.0, "email": 1.0}).save(tmp_path / "run")
    CUSTOMERS.write_parquet(tmp_path / "rows.parquet")
    # The calls gain 2.75, 1.75 and 0.75, and the one good email 1.75. There is 5 to spend.
    found = command("predict", "run", "rows.parquet", "--allocate", "--budget", 1).stdout.split()
    assert found[1:] == ["call,1.0", "call,1.0", "none,1.0", "none,1.0", "email,1.0"]
    answers = load(tmp_path / "run").predict(CUSTOMERS, allocate=True, budget=0.7)
    assert answers["action"].to_list() == ["call", "none", "none", "none", "email"]


def test_a_total_that_is_given_as_a_limit_is_noted_with_the_way_to_write_it(tmp_path, command):
    offers().save(tmp_path / "run")
    CUSTOMERS.write_parquet(tmp_path / "rows.parquet")
    asked = "predict", "run", "rows.parquet", "--allocate", "--limit"
    said = " ".join(command(*asked, "call=2", "--limit", "email=0.9").stderr.split())
    assert '"call" at most 2 cannot bind' in said
    assert '"email" does not bind on this table' in said
    assert "write 2/5." in said
    fraction = command(*asked, "call=2/5")
    assert (fraction.stdout.count("call"), "bind" in fraction.stderr) == (2, False)


def test_rows_that_tie_are_split_with_their_true_probability():
    alike = pl.concat([CUSTOMERS[:1]] * 1000)
    policy = offers().with_limits(alike, limit="call=0.3")
    chances = {(d := policy.decide({"x": 130})).action: d.probability for _ in range(60)}
    assert chances == pytest.approx({"call": 0.3, "none": 0.7}, abs=1e-3)
    assert (policy.predict(alike, allocate=True)["action"] == "call").sum() == 300
    moved = policy.with_limits(alike, limit="call=0.55")
    assert (moved.predict(alike, allocate=True)["action"] == "call").sum() == 550


@pytest.mark.parametrize("rows", [CUSTOMERS[:0], CUSTOMERS[:1].with_columns(open=pl.lit(""))])
def test_nothing_to_allocate(rows):
    policy = offers().with_limits(CUSTOMERS, limit="call=0.2")
    assert policy.predict(rows, allocate=True)["action"].to_list() == [None] * len(rows)


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"allocate": True}, "needs a limit"),
        ({"budget": 1}, "no action has one"),
        ({"limit": "cal=0.1"}, 'Did you mean "call"'),
        ({"limit": "call=logged"}, "Give a number"),
        ({"limits": [{"of": "churn", "at_most": 1}]}, 'no model of "churn"'),
        (
            {"limit": ["call=0.2", "email=0.9", "email|none=0.5"]},
            '"call" at most 0.2 and "email|none" at most 0.5 cannot all hold. The nearest that '
            'could is "call" at most 0.5, or "email|none" at most 0.8.',
        ),
    ],
)
def test_bad_limits_are_refused(asked, message):
    with pytest.raises(InputError) as refused:
        offers().predict(CUSTOMERS, **asked)
    assert message in str(refused.value)


def test_a_catalogue_has_no_column_of_scores():
    with pytest.raises(InputError, match="--scores is for a few named actions"):
        shop().predict(pl.DataFrame({"x": [1]}), scores=True)
