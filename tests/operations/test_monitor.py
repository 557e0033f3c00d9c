import re
import sqlite3
from contextlib import closing

import numpy as np
import polars as pl
import pytest
from prometheus_client import generate_latest

from harness.shop import COLUMNS, Shop, customers, simulate, worth
from nextbest import load, monitor, train
from nextbest.operations.monitoring.recent import largest_shift
from nextbest.policy.limits import Limit
from nextbest.serving.metrics import Metrics


def alerts(live, **options):
    return [(each.kind, each.column) for each in monitor(live, **options).alerts]


def test_a_check_that_could_not_run_is_an_alert(good, command):
    assert "is not there" in command("monitor", good, "--report", "page.html").stdout
    shop = Shop(good)
    shop.decide({"features": row} for row in customers(200, shop.random).to_dicts())
    [unrewarded] = monitor(good).alerts
    assert (unrewarded.kind, "rewards" in unrewarded.message) == ("unchecked", True)
    shop.week(2000)
    assert alerts(good) == []
    [silent] = monitor(good).alerts
    assert (silent.kind, "No decision has come since" in silent.message) == ("unchecked", True)


def test_exploring_is_no_broken_promise(good):
    """Half of the decisions are random, so 1.5 is earned where 2 was promised."""
    Shop(good, explore=0.5).week(2000)
    found = monitor(good)
    assert found.alerts == []
    assert found.reward.low < 2 < found.reward.high
    assert np.mean([point.estimate.value for point in found.rewards]) == pytest.approx(2, abs=0.1)


def test_each_fault_is_named_by_its_column(good, tmp_path):
    def faulty(rows):
        city = pl.when(pl.col("spend") > 40).then(pl.lit("<i>Oslo")).otherwise("city")
        return rows.with_columns(pl.col("age") + 5, city=city).rename({"spend": "spend_eur"})

    shop = Shop(good)
    shop.week(1000)
    shop.week(400, change=faulty)
    found = monitor(good, report=tmp_path / "page.html")
    said = {(each.kind, each.column): each.message for each in found.alerts}
    assert set(said) == {("drift", "age"), ("drift", "city"), ("missing", "spend")}
    assert '"spend_eur"' in said["missing", "spend"]
    assert "Oslo" in said["drift", "city"]
    assert "<i>Oslo" not in (tmp_path / "page.html").read_text()
    shop.week(1, change=faulty)
    assert alerts(good, ignore="age,ci*") == [("missing", "spend")]

    shown = generate_latest(Metrics(good / "monitor.json").registry).decode()
    assert 'nextbest_alerts{kind="missing"} 1.0' in shown
    assert 1.5 < float(re.search(r'nextbest_reward{estimate="value"} (.*)', shown)[1]) < 2.5


def test_a_run_with_no_profile_is_compared_with_its_earlier_decisions(good):
    load(good).revised(profile=None).save(good)
    shop = Shop(good)
    shop.week(600)
    assert alerts(good) == []
    shop.week(400, change=lambda rows: rows.with_columns(pl.col("age") + 5))
    assert alerts(good) == [("drift", "age")]


def test_an_action_that_earns_less_is_named(good):
    shop = Shop(good)
    shop.week(1000)
    shop.week(600, worth=lambda row, offer: worth(row, offer) - 1.5 * (offer == "call"))
    promise, change = monitor(good).alerts
    assert (promise.kind, "promised" in promise.message) == ("reward", True)
    assert (change.kind, '"call"' in change.message) == ("reward", True)


def test_what_an_episodes_past_explains_is_no_change(tmp_path):
    """A repeated offer earns nothing. All the first steps come before all the second."""
    random = np.random.default_rng(0)
    rows = simulate(200).with_columns(customer=np.arange(200) // 2)
    train(rows, tmp_path, episode="customer", history=1, learner="table", holdout=0, **COLUMNS)
    shop, last = Shop(tmp_path, explore=1), [None] * 400
    for ending in (False, True):
        answers = shop.decide({"features": {}, "episode": n} for n in range(400))
        now = [each["action"] for each in answers]
        paid = 5.0 * (np.array(now) != np.array(last)) + random.normal(size=400)
        shop.reward(
            {"id": each["id"], "reward": reward, "terminal": ending}
            for each, reward in zip(answers, paid.tolist(), strict=True)
        )
        last = now
    assert ("reward", None) not in alerts(tmp_path)


def test_rewards_that_are_still_coming_in_raise_no_alert(good):
    """Each pays 0 at first, and the rest a while later. The last 500 have not had the rest."""
    shop, rows = Shop(good), customers(2000, np.random.default_rng(1)).to_dicts()
    answers = shop.decide({"features": row} for row in rows)
    shop.reward({"id": answer["id"], "reward": 0} for answer in answers)
    shop.reward(
        {"id": answer["id"], "reward": worth(row, answer["action"]), "mode": "add", "event": "rest"}
        for row, answer in zip(rows[:1500], answers, strict=False)
    )
    with closing(sqlite3.connect(good / "journal.sqlite")) as journal, journal:
        journal.execute("UPDATE revisions SET time = time + 3600 WHERE mode = 'add'")
    assert (found := monitor(good)).alerts == []
    assert found.reward.value == pytest.approx(2)


def test_the_real_use_of_limits(good):
    limits = (
        Limit(actions=["call"], at_most=0.3),
        Limit(actions=["none"], at_most=0.3),
        Limit(of="returned", per="sold", at_most=0.1),
    )
    load(good).revised(limits=limits).save(good)
    shop = Shop(good, explore=0)
    answers = shop.decide({"features": {"member": n % 2 == 0}} for n in range(800))
    shop.reward(
        {"id": each["id"], "reward": 2, "metrics": {"sold": n % 2 == 0, "returned": n % 8 == 0}}
        for n, each in enumerate(answers)
    )
    found = monitor(good, ignore="*")
    uses = [(use.policy.value, use.holds) for use in found.limits]
    assert uses == [(pytest.approx(0.5), False), (0, True), (pytest.approx(0.25), False)]
    assert [each.column for each in found.alerts if each.kind == "limit"] == [None, "returned"]


def test_a_shift_is_found_where_it_is():
    shift = largest_shift(np.r_[np.tile([0, 2], 100), np.tile([3, 5], 50)])
    assert (shift.at, shift.size) == (200, pytest.approx(3))
    assert shift.z == pytest.approx(3 / np.sqrt(1 / 200 + 1 / 100))
    assert largest_shift(np.ones(500)) is None


@pytest.mark.parametrize("cap", [300, 5])
def test_what_a_full_cap_costs_is_a_note_and_no_alert(good, cap):
    """The calls run out half way, and then half of the customers earn 1 in place of 2."""
    Shop(good, explore=0, caps=[f"call={cap}/1w"]).week(1200)
    found = monitor(good)
    assert (found.alerts, found.reward.high < 1.9) == ([], True)
    assert any("--cap" in note for note in found.notes)
    Shop(good, explore=0).week(600, worth=lambda *case: worth(*case) - 1)
    assert ("reward", None) in alerts(good)
