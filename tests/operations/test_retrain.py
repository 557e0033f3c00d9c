import json
import tomllib

import polars as pl
import pytest

from harness.shop import COLUMNS, Shop, simulate, worth
from nextbest import load, promote, retrain, train
from nextbest.files import locked


def offers(live):
    return [load(live).decide({"member": member}).action for member in (False, True)]


def last_event(live):
    return json.loads((live / "history.json").read_text())["events"][-1]


def test_from_a_random_start_to_the_best_policy_and_no_further(command, tmp_path):
    command("init", "--actions", "call,email,none", "--out", live := tmp_path / "live")
    assert "nothing to learn from yet" in retrain(live).reason
    shop = Shop(live)
    shop.week(600)
    result = json.loads(command("retrain", live, "--learner", "trees", "--json").stdout)
    assert (result["promoted"], offers(live)) == (True, ["call", "email"])
    assert "Only 0 episodes" in retrain(live).reason

    shop.week(400, change=lambda rows: rows.with_columns(gender=pl.lit("f"), luck=pl.col("age")))
    printed = command("retrain", live).stdout
    assert (printed.startswith("Not promoted."), printed.count("\n")) == (True, 1)
    assert last_event(live)["episodes"] == 400  # those that the live policy did not learn from
    candidate = load(live / "candidate").manifest
    assert (candidate.learner, candidate.features) == ("trees", load(live).manifest.features)


def test_an_older_log_and_the_settings_carry_on(runs, flat):
    Shop(flat, explore=0.5).week(500)
    settings = (flat / "config.toml").read_text().replace("gamma = 0.99", "gamma = 0.5")
    (flat / "config.toml").write_text(settings)
    assert retrain(flat, runs / "log.parquet", learner="trees").promoted
    kept = tomllib.loads((flat / "config.toml").read_text())
    assert (kept["gamma"], kept["holdout"], kept["columns"]["action"]) == (0.5, 0.4, "offer")
    assert last_event(flat)["episodes"] <= 0.4 * (500 + 600) + 1  # the rest, it had learned from
    assert "@journal" not in (flat / "evaluation.json").read_text()  # it is no column of the user's


@pytest.mark.usefixtures("without_effects")
def test_a_table_that_grew_judges_by_its_new_rows(runs, flat):
    grown = pl.concat([pl.read_parquet(runs / "log.parquet"), simulate(500, seed=5)])
    assert retrain(flat, grown, learner="trees").promoted
    assert last_event(flat)["episodes"] == 0.4 * (500 + 600)


@pytest.mark.usefixtures("without_effects")
def test_after_a_change_only_what_followed_is_learned_from(good):
    shop = Shop(good, explore=0.3)
    shop.week(2500)
    shop.week(900, worth=lambda row, offer: -0.5 if offer == "email" else worth(row, offer))
    assert not retrain(good, keep_old=True).promoted
    assert retrain(good).promoted
    assert offers(good) == ["call", "none"]


def test_a_second_retrain_at_once_steps_aside(good):
    with locked(good / "policies"):
        result = retrain(good)
    assert (result.promoted, "Another retrain" in result.reason) == (False, True)


@pytest.mark.usefixtures("without_effects")
def test_an_older_log_without_propensities_leaves_the_journals_in_use(tmp_path):
    old, live = simulate(400), tmp_path / "live"
    train(old, live, learner="single", action="offer", reward="paid", holdout=0.3)
    Shop(live, explore=0.5).week(500)
    result = retrain(live, old, learner="trees")
    verdict = json.loads((live / "evaluation.json").read_text())
    assert (result.promoted, verdict["propensities"], verdict["proviso"]) == (True, "logged", "")


@pytest.mark.usefixtures("without_effects")
@pytest.mark.parametrize("with_table", [False, True])
def test_the_column_of_available_actions_keeps_its_name(tmp_path, with_table):
    old, live = simulate(300).with_columns(open=pl.lit("call|email|none")), tmp_path / "live"
    train(old, live, learner="single", available="open", holdout=0, **COLUMNS)
    for _ in range(2):
        Shop(live, explore=0.5).week(100, available=["call", "email", "none"])
        retrain(live, old if with_table else None, learner="trees")
        promote(live / "candidate", live, force=True)
        row = {"member": True, "spend": 20, "age": 40, "city": "Faro", "open": "call"}
        assert load(live).decide(row).action == "call"
        assert load(live).predict(pl.DataFrame([row]))["action"].to_list() == ["call"]
