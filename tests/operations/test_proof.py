"""The gate passes only what is proved, and a promotion stays open to later outcomes."""

import json

import polars as pl
import pytest

from harness.shop import COLUMNS, Shop, simulate, worth
from nextbest import evaluate, load, promote, retrain, train

pytestmark = pytest.mark.usefixtures("without_effects")
UNLOGGED = {"action": "offer", "reward": "paid", "learner": "trees", "holdout": 0.4}


@pytest.fixture
def assumed(tmp_path):
    run = train(simulate(900, seed=1), tmp_path / "run", **UNLOGGED)
    assert run.evaluation.headline == "better, on an assumption"
    return run.folder


@pytest.mark.parametrize(("sign", "verdict"), [(1, "better"), (-1, "worse")])
def test_a_live_test_against_the_callers_rule_settles_an_assumption(assumed, sign, verdict):
    refused = promote(assumed, live := assumed.with_name("live"))
    assert (refused.promoted, live.exists()) == (False, False)
    assert f"nextbest serve {assumed} --control caller --share 0.5" in refused.reason

    shop = Shop(assumed, explore=0, control="caller", share=0.5)
    shop.week(20, worth=lambda row, offer: sign * worth(row, offer), control="none")
    assert "at least 30 episodes" in promote(assumed, live).reason
    shop.week(300, worth=lambda row, offer: sign * worth(row, offer), control="none")
    result = promote(assumed, live)
    assert (result.promoted, result.verdict) == (sign > 0, verdict)
    assert result.lift.low < sign < result.lift.high


def test_beating_its_own_exploring_proves_nothing(assumed):
    Shop(assumed, explore=0.5).week(300)
    assert "assumption" in promote(assumed, assumed.with_name("live")).reason


def test_a_live_test_against_the_live_policy_settles_an_assumption(flat, tmp_path):
    run = train(simulate(900, seed=1), tmp_path / "run", against=flat, **UNLOGGED).folder
    refused = promote(run, flat)
    assert not refused.promoted
    assert f"nextbest serve {flat} --control {run} --share 0.5" in refused.reason
    Shop(flat, explore=0, control=run, share=0.5).week(300)
    result = promote(run, flat)
    assert (result.promoted, result.lift.low < 1 < result.lift.high) == (True, True)


def test_a_promotion_is_rolled_back_once_refunds_show_it_to_be_worse(flat):
    """Each sale that the new policy makes is refunded at a loss, so it earns -1 in place of 2."""
    first, shop = load(flat).id, Shop(flat, explore=1)
    rows = [{"member": bool(n % 2)} for n in range(600)]
    answers = shop.decide({"features": row} for row in rows)
    earned = {a["id"]: worth(row, a["action"]) for row, a in zip(rows, answers, strict=True)}
    shop.reward({"id": id, "reward": paid + shop.random.normal()} for id, paid in earned.items())
    promoted = retrain(flat, learner="table")
    assert promoted.promoted
    assert retrain(flat).policy == promoted.policy

    refund = {"reward": -3, "mode": "add", "event": "refund"}
    shop.reward({"id": id, **refund} for id, paid in earned.items() if paid == 2)
    result = retrain(flat)
    assert (result.promoted, result.verdict, result.policy) == (False, "worse", first)
    event = json.loads((flat / "history.json").read_text())["events"][-1]
    assert (event["event"], load(flat).id) == ("rolled back", first)
    assert "rolled back" in promote(flat / "policies" / promoted.policy, flat).reason


def test_a_run_is_never_judged_on_what_it_learned_from(tmp_path):
    """No offer does anything, so the true lift is 0."""
    log = simulate(600, worth=lambda *_: 0.0)
    run = train(log, learner="table", features="age,member", holdout=0, **COLUMNS).policy
    for rows in (log, log.reverse()):
        found = evaluate(rows, run, report=tmp_path / "page.html")
        assert (found.verdict, found.episodes) == ("unclear", 0)
        assert "own verdict" in found.reason
    assert evaluate(log, always="none", against=run).episodes == 0
    grown = evaluate(pl.concat([simulate(400, 1, lambda *_: 0.0), log]), run)
    assert (grown.episodes, grown.decided[0].kind) == (400, "learned")
    assert grown.lift.low < 0 < grown.lift.high
