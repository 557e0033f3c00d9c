"""Logs whose plain means point to the wrong action, and rewards that are awkward."""

import numpy as np
import polars as pl
import pytest

import nextbest
from nextbest.learners.confounding import balanced
from nextbest.learners.dataset import prepare
from tests.learners.test_direct import learned

DIRECT = pytest.mark.parametrize("name", ["blend", "trees", "table"])


def ramped(rows=8000):
    """The new page always loses 4 points, but most people got it once sales had risen."""
    random = np.random.default_rng(0)
    day, x = random.integers(28, size=rows), random.integers(4, size=rows)
    share = np.where(day < 14, 0.1, 0.5)
    new = random.random(rows) < share
    reward = 0.1 + 0.3 * day / 27 - 0.04 * new + 0.1 * random.normal(size=rows)
    columns = {"day": day, "x": x, "action": np.where(new, "new", "old"), "reward": reward}
    return columns | {"p": np.where(new, share, 1 - share)}


@DIRECT
@pytest.mark.parametrize(
    "roles",
    [
        {"time": "day", "ignore": "p"},
        {"confounders": "day", "ignore": "p"},
        {"propensity": "p", "ignore": "day"},
    ],
    ids=lambda roles: next(iter(roles)),
)
def test_a_page_that_was_ramped_up_while_sales_rose_is_not_kept(name, roles):
    policy = learned(name, ramped(), settings={"pessimism": 0}, **roles)
    for x in range(4):
        scores = policy.decide({"x": x}).scores
        assert scores["new"] - scores["old"] == pytest.approx(-0.04, abs=0.025)


def test_the_ramp_does_mislead_a_learner_that_is_told_nothing_of_it():
    assert learned("blend", ramped(), ignore="day,p").decide({"x": 0}).action == "new"


@DIRECT
def test_logged_propensities_undo_what_no_column_shows_among_three_actions(name):
    random = np.random.default_rng(0)
    keen, x = random.integers(2, size=(2, 4000))
    chances = np.array([[0.6, 0.3, 0.1], [0.1, 0.3, 0.6]])[keen]
    action = (chances.cumsum(axis=1) > random.random((4000, 1))).argmax(axis=1)
    reward = 3.0 * keen - 0.5 * action + 0.3 * random.normal(size=4000)
    columns = {"x": x, "action": action, "reward": reward, "p": chances[np.arange(4000), action]}
    scores = learned(name, columns, propensity="p").decide({"x": 1}).scores
    assert scores[2] - scores[0] == pytest.approx(-1, abs=0.4)


@pytest.mark.parametrize("name", ["auto", "blend", "trees", "single"])
def test_a_mailing_that_does_not_pay_is_not_sent_although_buyers_were_kept_more_often(name):
    random = np.random.default_rng(0)
    mail = random.integers(2, size=100_000)
    bought = random.random(len(mail)) < 0.02 + 0.01 * mail
    kept = bought | (random.random(len(mail)) < 1 / 20)
    columns = {"x": random.normal(size=len(mail)), "action": mail, "reward": 20 * bought - mail / 2}
    columns = {name: each[kept] for name, each in (columns | {"w": 20 - 19 * bought}).items()}
    policy = learned(name, columns, weight="w")
    assert policy.predict(pl.DataFrame({"x": np.linspace(-2, 2, 100)}))["action"].mean() < 0.03


def test_a_price_that_rose_with_demand_is_not_raised_further():
    random = np.random.default_rng(0)
    day = random.uniform(size=3000)
    price = 10 + 4 * day + random.uniform(-3, 3, 3000)
    reward = 20 * day - 0.2 * (price - 11) ** 2 + 0.3 * random.normal(size=3000)
    columns = {"day": day, "action": price, "reward": reward}
    policy = learned("blend", columns, time="day", continuous=True)
    assert policy.decide({}).action == pytest.approx(11, abs=0.5)


@pytest.mark.parametrize("name", ["auto", "trees", "table", "lspi", "single"])
def test_an_action_that_was_seen_once_is_not_given_to_everyone(name):
    random = np.random.default_rng(0)
    action, reward = [*"ab" * 300, "c"], [*random.integers(2, size=600), 50]
    policy = learned(name, {"x": random.normal(size=601), "action": action, "reward": reward})
    assert "c" not in policy.predict(pl.DataFrame({"x": np.linspace(-2, 2, 50)}))["action"]
    assert policy.decide({"x": 0}, available=["c"]).action == "c"


@pytest.mark.parametrize("name", ["blend", "trees", "table", "lspi"])
def test_a_huge_constant_in_every_reward_changes_no_decision(name):
    random = np.random.default_rng(0)
    x, action = random.integers(-3, 3, 600), random.integers(2, size=600)
    reward = (x + 0.5) * action + 0.1 * random.normal(size=600)
    policy = learned(name, {"x": x, "action": action, "reward": reward + 1e8})
    assert policy.predict(pl.DataFrame({"x": range(-3, 3)}))["action"].to_list() == [
        0,
        0,
        0,
        1,
        1,
        1,
    ]
    scores = policy.decide({"x": 2}).scores
    assert scores[1] - scores[0] == pytest.approx(2.5, abs=0.2)


def test_weights_free_an_amount_of_a_trend_for_learners_that_see_only_the_state():
    random = np.random.default_rng(0)
    day = random.uniform(size=3000)
    price = 1.5 * day + random.normal(size=3000)
    table = pl.DataFrame({"day": day, "price": price, "reward": 10 * day - price})
    log = nextbest.read_log(table, action="price", reward="reward", time="day", continuous=True)
    batch = balanced(prepare(log, 0.9), 0).transitions()
    plain, weighed = (
        np.polyfit(batch.action[:, 0], batch.reward, 1, w=root)[0]
        for root in (None, batch.weight**0.5)
    )
    assert plain > -0.2
    assert weighed == pytest.approx(-1, abs=0.4)
