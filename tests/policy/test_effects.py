"""Effects for each row, the reward at each amount, and amounts in steps."""

import numpy as np
import polars as pl
import pytest

import nextbest
from nextbest import InputError

ROLES = {"action": "offer", "reward": "paid"}
PRICES = {"action": "price", "reward": "paid", "continuous": True}


def mailing(count=2000):
    """A mail adds 1 + x. Nobody with z above 1 was ever mailed."""
    random = np.random.default_rng(0)
    x, z, noise = random.normal(size=(3, count))
    mailed = (random.random(count) < 0.5) & (z < 1)
    offers = np.where(mailed, "mail", "none")
    return pl.DataFrame({"x": x, "z": z, "offer": offers, "paid": z + mailed * (1 + x) + noise})


@pytest.mark.parametrize(
    ("settings", "sign"),
    [({"limit": "mail=0.1"}, 1), ({"learner": "rules"}, 1), ({"minimize": True}, -1)],
)
def test_effects_are_the_true_ones_whatever_decides(settings, sign):
    rows = mailing().with_columns(pl.col("paid") * sign)
    found = nextbest.train(rows, holdout=0, **settings, **ROLES).policy.predict(rows, effects=True)
    truth = sign * (1 + rows["x"])
    assert ((found["effect.mail"] - truth) ** 2).mean() < 0.25**2
    assert truth.is_between(found["effect.mail.low"], found["effect.mail.high"]).mean() > 0.9
    assert (found["effect.mail.high"] - found["effect.mail.low"]).median() < 1.5
    assert (found["effect.mail.untried"] == (rows["z"] > 1)).mean() > 0.95


@pytest.mark.parametrize("seed", [2, 8])
def test_a_few_rows_at_its_edge_do_not_open_a_region_that_was_never_tried(seed):
    random = np.random.default_rng(seed)
    x, z, luck = random.random((3, 3000))
    mailed, noise = (luck < 0.5) & (z < 0.7), random.normal(size=3000)
    rows = pl.DataFrame({"x": x, "z": z, "offer": mailed, "paid": mailed * (4 * x - 1) + noise})
    rows = rows.with_columns(p=np.where(z < 0.7, 0.5, 1))
    policy = nextbest.train(rows, holdout=0, propensity="p", **ROLES).policy
    beyond = policy.predict(rows.filter(z > 0.71), effects=True, drifting="*")
    assert beyond["effect.true.untried"].all()
    assert not beyond["action"].any()


def test_over_and_runs_without_effects(tmp_path, command):
    rows = mailing(400)
    policy = nextbest.train(rows, tmp_path / "run", holdout=0, **ROLES).policy
    usual, turned = (policy.predict(rows, effects=True, over=x) for x in (None, "mail"))
    assert usual["effect.mail"].equals(-turned["effect.none"])
    with pytest.raises(InputError, match='--over is "post", which is not an action'):
        policy.predict(rows, effects=True, over="post")
    (earlier := policy.revised(effects=None)).save(tmp_path / "earlier")
    assert earlier.id == policy.id
    rows.write_csv(tmp_path / "rows.csv")
    assert "effect.mail.low" in command("predict", "run", "rows.csv", "--effects").stdout
    assert "Retrain" in command("predict", "earlier", "rows.csv", "--effects", status=2).stderr


@pytest.fixture(scope="module")
def prices():
    """The best price is 10 + x."""
    random = np.random.default_rng(0)
    x, price = random.uniform(-2, 2, 2000), random.uniform(6, 14, 2000)
    floor = random.uniform(6, 10, 2000).round(2)
    paid = 20 - (price - 10 - x) ** 2 / 2 + random.normal(size=2000)
    return pl.DataFrame({"x": x, "least": floor, "most": floor + 3, "price": price, "paid": paid})


@pytest.fixture(scope="module")
def stepped(prices):
    return nextbest.train(prices, step=0.1, bounds="least,most", **PRICES)


def test_prices_come_in_steps_within_each_rows_bounds(prices, stepped):
    served = stepped.policy.predict(prices)["action"]
    assert served.is_between(prices["least"], prices["most"]).all()
    assert all(price == round(price, 1) for price in served)
    best = np.clip(10 + prices["x"].to_numpy(), prices["least"], prices["most"])
    assert np.abs(served - best).mean() < 0.2
    assert stepped.policy.decide(prices.row(0, named=True)).action == served[0]
    earned = (20 - (served - 10 - prices["x"]) ** 2 / 2).mean()
    assert stepped.evaluation.policy.low < earned < stepped.evaluation.policy.high


def test_exploring_keeps_to_the_steps_and_states_their_densities(stepped):
    """Five steps are open, so each has 0.5 / 5 of the draws, and the policy's own 0.5 more."""
    rows = pl.DataFrame({"x": [-2.0] * 4000, "least": 8.95, "most": 9.4})
    found = stepped.policy.exploring(0.5).predict(rows, drifting="*")
    steps = found.group_by("action").agg(pl.len() / 4000, pl.first("probability")).sort("action")
    assert steps["action"].to_list() == [9, 9.1, 9.2, 9.3, 9.4]
    assert steps["len"].to_list() == pytest.approx([0.6, 0.1, 0.1, 0.1, 0.1], abs=0.03)
    assert steps["probability"].to_list() == pytest.approx([6, 1, 1, 1, 1])


def test_a_journal_within_each_rows_bounds_is_monitored_and_judged(prices, stepped, tmp_path):
    stepped.save(tmp_path)
    rows = prices.select("x", "least", "most", who=pl.int_range(2000))
    named = {"id": "who", "campaign": "May"}
    served = nextbest.decide(tmp_path, rows, explore=0.5, seed=0, **named)["action"]
    nextbest.reward(
        tmp_path,
        rows.with_columns(paid=20 - (served - 10 - rows["x"]) ** 2 / 2),
        reward="paid",
        **named,
    )
    truth = (20 - (stepped.policy.predict(rows)["action"] - 10 - rows["x"]) ** 2 / 2).mean()
    assert nextbest.monitor(tmp_path).reward.value == pytest.approx(truth, abs=0.15)
    judged = nextbest.evaluate(tmp_path, stepped.policy).policy
    assert truth - 0.5 < judged.low < truth < judged.high < truth + 0.5


def test_the_reward_at_each_amount(prices, stepped):
    found = stepped.policy.predict(prices, amounts=[8, 11.5, 30])
    for amount in (8, 11.5):
        truth = 20 - (amount - 10 - prices["x"]) ** 2 / 2
        assert (found[f"score.{amount}"] - truth).abs().mean() < 0.3
    assert found["score.30"].is_null().all()


def test_a_floor_above_its_ceiling_is_refused_by_name(prices, stepped):
    with pytest.raises(InputError, match='floor "least" of 9 is above the ceiling "most" of 8'):
        stepped.policy.decide({"x": 0, "least": 9, "most": 8})
    with pytest.raises(InputError, match='row 1: the floor "most" is above the ceiling "least"'):
        nextbest.read_log(prices, bounds="most,least", **PRICES)
