import math
import sqlite3
from contextlib import closing

import numpy as np
import polars as pl
import pytest

from harness.shop import Shop, customers, worth
from nextbest import InputError, evaluate, load, monitor, read_log
from nextbest.evaluation.power import live_episodes, standard_errors
from nextbest.journal.rows import mixture_propensities
from tests.serving.runs import at_random


def test_an_episode_keeps_its_arm_across_restarts(good, runs):
    requests = [{"features": {"member": True}, "episode": n} for n in range(300)]
    first, again = (Shop(good, 0, runs / "flat", 0.2, seed).decide(requests) for seed in (0, 1))
    arms = [answer["arm"] for answer in first]
    assert arms == [answer["arm"] for answer in again]
    assert abs(arms.count("control") - 60) < 4 * math.sqrt(300 * 0.2 * 0.8)
    ids = {"policy": load(good).id, "control": load(runs / "flat").id}
    assert all(answer["policy"] == ids[answer["arm"]] for answer in first)


def test_the_callers_rule_as_the_control_leaves_a_sound_log(good):
    """It is certain of "none", so by its own probabilities nothing else could have happened."""
    answers = Shop(good, 0.3, "caller", 0.5, evenly=True).week(3000, control="none")
    held = [answer for answer in answers if answer["arm"] == "control"]
    assert {(answer["action"], answer["probability"]) for answer in held} == {("none", 1)}
    found = monitor(good)
    assert 0 < found.experiment.low < 0.7 < found.experiment.high  # 0.7 * 2 + 0.3 * 1, less 1
    assert found.arms["control"].episodes == len(held)

    rows = pl.concat(read_log(good).parts)
    assert set(rows["@propensity"].round(9)) == {0.5 * 0.1, 0.5 * 0.8, 0.5 * 0.1 + 0.5}
    weighted = evaluate(good, good).estimates["ips"]
    assert weighted.low < 2 < weighted.high


def test_a_customers_id_that_only_keeps_the_arm_needs_no_endings(good):
    shop = Shop(good, 0.3, "caller", 0.5)
    requests = ({"features": {"age": n}, "episode": n % 20, "control": "none"} for n in range(60))
    shop.reward({"id": answer["id"], "reward": 1} for answer in shop.decide(requests))
    log = read_log(good)
    assert (log.size.episodes, pl.concat(log.parts)["@terminal"].sum()) == (60, 60)


def test_the_arms_mix_by_what_the_episode_has_shown():
    """The control always takes a, and the policy takes a with 0.5. The episode takes a, a and b."""
    rows = {"episode": "e", "terminal": None, "arm": "policy", "control": "caller", "share": 0.2}
    rows = pl.DataFrame(rows | {"probability": [0.5] * 3, "other": [1.0, 1.0, 0.0]})
    totals = [1, 0.2 + 0.8 * 0.5, 0.2 + 0.8 * 0.25, 0.8 * 0.125]
    assert mixture_propensities(rows).to_list() == pytest.approx(np.divide(totals[1:], totals[:-1]))
    held = rows[:2].with_columns(arm=pl.lit("control"), probability=1.0, other=0.5)
    assert mixture_propensities(held).to_list() == pytest.approx([0.6, 0.4 / 0.6])


def test_a_certain_control_of_amounts_is_left_out_of_the_log(tmp_path):
    at_random("price", "10,30").save(tmp_path)
    shop = Shop(tmp_path, 0, "caller", 0.5)
    answers = shop.week(200, worth=lambda _, price: price, control=12)
    assert {each["action"] for each in answers if each["arm"] == "control"} == {12}
    rows = pl.concat(read_log(tmp_path).parts)
    assert rows["@propensity"].to_list() == pytest.approx(
        [1 / 20] * sum(each["arm"] == "policy" for each in answers)
    )
    with pytest.raises(InputError, match="from 10 to 30"):
        shop.decide([{"features": {}, "control": 99}])


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({}, '"control" is missing'),
        ({"control": "emial"}, 'Did you mean "email"'),
        ({"control": "call", "available": ["none"]}, "not available"),
    ],
)
def test_a_bad_control_is_refused_in_both_arms(good, fields, words):
    for share in (0.001, 0.999):
        with pytest.raises(InputError, match=words):
            Shop(good, 0, "caller", share).decide([{"features": {}, **fields}])


def test_serve_refuses_an_experiment_that_cannot_be(good, command, tmp_path):
    at_random("price", "10,30").save(tmp_path / "prices")
    for flags, words in (
        (["--share", 0.1], "Add --control"),
        (["--control", "caller", "--share", 1], "both arms"),
        (["--control", "prices"], "same kind of action"),
        (["--control", "nowhere"], "is not a folder"),
    ):
        assert words in command("serve", good, "--port", 0, *flags, status=2).stderr


def test_a_share_that_rises_with_the_rewards_is_no_effect(good):
    for share, level in ((0.1, 0.0), (0.5, 10.0)):
        shop = Shop(good, 0, "caller", share, seed=int(level))
        shop.week(800, worth=lambda *_, level=level: level, control="none")
    found = monitor(good).experiment
    assert -0.5 < found.low < 0 < found.high < 0.5


def test_episodes_are_compared_by_their_totals_in_the_latest_experiment(good, runs):
    Shop(good, 0, runs / "flat", 0.5).week(100, worth=lambda *_: 1000.0)
    shop, rows = Shop(good, 0, "caller", 0.5), customers(200, np.random.default_rng(0)).to_dicts()
    for _ in range(3):
        requests = (
            {"features": row, "episode": n, "control": "none"} for n, row in enumerate(rows)
        )
        answers = shop.decide(requests)
        pairs = zip(rows, answers, strict=True)
        shop.reward({"id": each["id"], "reward": worth(row, each["action"])} for row, each in pairs)
    found = monitor(good)
    assert (found.experiment.value, found.control) == (pytest.approx(2 - 1), "caller")
    assert found.decisions_per_id == 3
    assert sum(arm.episodes for arm in found.arms.values()) == 200
    with closing(sqlite3.connect(good / "journal.sqlite")) as journal, journal:
        journal.execute("DELETE FROM rewards WHERE number > 600 AND reward = 1")
    assert "wait for a reward" in monitor(good).notes[-1]


def test_looking_at_every_episode_seldom_finds_a_false_lead():
    sizes = np.arange(1, 5001)
    walks = np.random.default_rng(0).normal(size=(400, 5000)).cumsum(axis=1) / np.sqrt(sizes)
    bounds = np.array(list(map(standard_errors, sizes)))
    assert (np.abs(walks) > bounds).any(axis=1).mean() < 0.05
    assert (np.abs(walks) > 1.96).any(axis=1).mean() > 0.5


def test_a_test_of_the_stated_size_settles_four_times_in_five(runs):
    # Returns have a deviation of 10, so 400 episodes give a standard error of 0.5.
    needed = live_episodes(1.0, 0.5, 400)
    leads = np.random.default_rng(0).normal(1, 10 * 2 / math.sqrt(needed), 20_000)
    clear = leads > standard_errors(needed) * 10 * 2 / math.sqrt(needed)
    assert clear.mean() == pytest.approx(0.8, abs=0.02)
    assert evaluate(runs / "log.parquet", runs / "good").live_episodes < 1000
