"""Several levers at once."""

import numpy as np
import polars as pl
import pytest

import nextbest
from harness.service import Server

ROLES = {"action": "sms,coupon", "reward": "paid"}


def either_helps(rows=2000):
    """An sms earns 1 and a coupon 1.5, but both together lose 1."""
    random = np.random.default_rng(0)
    sms, coupon = random.random((2, rows)) < 0.5
    paid = np.where(sms & coupon, -1, sms + 1.5 * coupon) + random.normal(0, 0.5, rows)
    levers = {"sms": np.where(sms, "yes", "no"), "coupon": 10 * coupon}
    return pl.DataFrame({"x": random.random(rows), **levers, "paid": paid})


def test_one_lever_is_pulled_where_both_together_hurt(tmp_path):
    run = nextbest.train(either_helps(), tmp_path, **ROLES)
    assert run.policy.decide({"x": 0.5}).action == {"sms": "no", "coupon": 10}
    assert run.policy.predict(either_helps(1))["action"].to_list() == [{"sms": "no", "coupon": 10}]
    assert run.evaluation.lift.low < 1.5 - 0.375 < run.evaluation.lift.high
    both = nextbest.evaluate(either_helps(), always={"sms": "yes", "coupon": 10}, **ROLES)
    assert both.policy.value == pytest.approx(-1, abs=0.1)


def test_each_lever_has_its_own_cost_limit_and_cap(tmp_path):
    terms = {"costs": "sms=0.25,coupon:10=0.5", "limit": "coupon=0.3", "holdout": 0}
    run = nextbest.train(either_helps(), tmp_path, learner="trees", **terms, **ROLES)
    listed = run.policy.predict(either_helps(100), allocate=True, scores=True).unnest("action")
    assert listed.group_by("sms", "coupon").len().sort("sms").rows() == [
        ("no", 10, 30),
        ("yes", 0, 70),
    ]
    assert listed["score.sms:yes+coupon:10"].mean() == pytest.approx(-1.75, abs=0.1)
    with Server(tmp_path, "--cap", "sms=2/1w", "--cap", "coupon=1/1w") as server:
        answers = [server.decide({"x": 0.5}) for _ in range(4)]
        answers.append(server.decide({"x": 0.5}, available=[{"sms": False, "coupon": 0}]))
        for answer in answers:
            server.reward(answer, 1.0)
    served = sorted(tuple(answer["action"].values()) for answer in answers)
    assert served == [("no", 0), ("no", 0), ("no", 10), ("yes", 0), ("yes", 0)]
    summary = nextbest.read_log(tmp_path / "journal.sqlite").summary()
    assert summary["actions"] == {
        "sms:no+coupon:0": 2,
        "sms:no+coupon:10": 1,
        "sms:yes+coupon:0": 2,
    }
    assert nextbest.evaluate(tmp_path / "journal.sqlite", tmp_path).episodes == 5
    both = nextbest.read_log([either_helps(95), tmp_path / "journal.sqlite"], **ROLES).summary()
    assert (both["rows"], len(both["actions"]), both["features"]) == (100, 4, {"x": "number"})


@pytest.mark.parametrize("learner", ["trees", "blend"])
def test_levers_share_what_each_teaches(tmp_path, learner):
    """Six levers make 64 actions with 25 rows each, too few to tell any apart from the rest."""
    random = np.random.default_rng(0)
    pulled, effects = random.integers(2, size=(1600, 6)), np.array([1, -1, 1, 1, -1, 1]) * 0.25
    log = pl.DataFrame(pulled, list("abcdef")).with_columns(
        x=random.random(1600), paid=pulled @ effects + random.normal(size=1600)
    )
    run = nextbest.train(
        log, tmp_path, action="a,b,c,d,e,f", reward="paid", learner=learner, holdout=0
    )
    chosen = run.policy.predict(log)["action"].struct.unnest().to_numpy()
    assert (chosen @ effects).mean() > 0.95


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"action": "sms,cupon"}, 'Did you mean "coupon"'),
        ({"action": "sms,paid"}, "cannot be both"),
        ({"costs": "coupon:5=1"}, '"coupon:0", "coupon:10"'),
        ({"limit": "mms=0.1"}, 'not a lever. Did you mean "sms"'),
    ],
)
def test_bad_levers_are_refused(tmp_path, asked, message):
    with pytest.raises(nextbest.InputError, match=message):
        nextbest.train(either_helps(40), tmp_path, **ROLES | asked)
