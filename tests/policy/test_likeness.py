"""A list keeps its limits, and rows that are not like the log are refused or named."""

import logging

import numpy as np
import polars as pl
import pytest

import nextbest
from nextbest import InputError


def people(count, seed=0):
    random = np.random.default_rng(seed)
    return pl.DataFrame(
        {
            "keen": random.normal(size=count),
            "income": random.lognormal(10.5, 0.8, count).round(),
            "share": random.random(count),
            "week": random.integers(1, 9, count),
            "region": random.choice(["north", "south", "west"], count),
            "batch": np.resize(["W01", "W02", "W03"], count),
            "open": random.choice(["none", "none|treat"], count, p=[0.1, 0.9]),
        }
    )


def trained(folder, **settings):
    rows, random = people(3000), np.random.default_rng(1)
    treated = (random.random(len(rows)) < 0.5) & (rows["open"] != "none").to_numpy()
    log = rows.with_columns(
        did=np.where(treated, "treat", "none"), paid=treated * (rows["keen"].to_numpy() + 1)
    )
    columns = {"action": "did", "reward": "paid", "available": "open"}
    return nextbest.train(log, folder, learner="trees", holdout=0, **columns, **settings).policy


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("run"), limit="treat=0.2")


def treated(answers):
    return (answers["action"] == "treat").sum()


def test_a_list_keeps_its_limits(policy):
    keener = people(1000, 2).with_columns(pl.col("keen") + 0.5)
    assert treated(policy.predict(keener, allocate=False)) > 280
    kept = policy.predict(keener, keep=["keen", "open"])
    assert treated(kept) == 200
    assert kept.filter(action="treat")["keen"].mean() > 1.6
    assert treated(kept.filter(open="none")) == 0


def test_a_list_within_its_limits_is_the_policys_own(policy):
    cooler = people(1000, 2).with_columns(pl.col("keen") - 0.5)
    own = policy.predict(cooler, allocate=False)["action"]
    assert (policy.predict(cooler)["action"] == own).mean() > 0.99  # but for ties, split at random


def test_a_list_that_explores_keeps_its_limits_on_average_and_repeats(tmp_path, command):
    trained(tmp_path / "run", limit="treat=0.2", sampler={"name": "epsilon", "epsilon": 0.2})
    people(4000, 2).with_columns(pl.col("keen") + 0.5).write_csv(tmp_path / "keener.csv")
    first, second = (command("predict", "run", "keener.csv").stdout for _ in range(2))
    assert first == second
    answers = pl.read_csv(first.encode())
    assert treated(answers) / 4000 == pytest.approx(0.2, abs=0.015)
    assert answers["probability"].min() == pytest.approx(0.1)


def test_open_actions_are_never_assumed(policy):
    renamed = people(200, 2).rename({"open": "opened"})
    with pytest.raises(InputError, match=r'lacks "open".*Did you mean "opened"'):
        policy.predict(renamed)
    named = policy.predict(renamed, keep=["opened"], available="opened")
    assert treated(named.filter(opened="none")) == 0
    assert len(policy.predict(renamed, available="")) == 200
    assert "all count as open" in policy.decide(renamed.row(0, named=True)).warnings[0]


@pytest.mark.parametrize(
    "change",
    [
        *(pl.col("income") * factor for factor in (1e-3, 1 / 12, 12, 100)),
        pl.col("share") * 100,
        pl.col("week") * 100,
        pl.col("region").str.head(1),
    ],
    ids=str,
)
def test_a_column_in_other_units_is_refused(policy, change):
    table, name = people(500, 2).with_columns(change), change.meta.output_name()
    with pytest.raises(InputError, match=f'"{name}" is not as it was'):
        policy.predict(table)
    assert len(policy.predict(table, drifting=name)) == 500


@pytest.mark.parametrize(
    "narrow",
    [
        pl.col("week") == 3,
        pl.col("region") == "west",
        pl.col("income") > 150_000,
        pl.col("income") < 12_000,
        pl.col("keen").abs() < 0.2,
        pl.int_range(pl.len()) < 1,
    ],
    ids=str,
)
def test_a_narrow_table_is_ordinary(policy, narrow, caplog):
    table = people(4000, 2).filter(narrow)
    with caplog.at_level(logging.INFO, "nextbest"):
        assert len(policy.predict(table)) == len(table)
    assert "not as it was" not in caplog.text


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("week", pl.lit(30)),
        ("share", pl.col("share") / 150),  # as the lowest rows of the log are
        ("keen", pl.lit(0.0)),
        ("batch", pl.format("W{}", pl.col("week") + 20)),
        ("income", pl.when(pl.col("week") < 3).then("income")),
        ("region", pl.lit("east")),
        ("income", pl.lit(None, pl.Float64)),
        ("income", pl.col("income") * pl.when(pl.col("week") < 3).then(1000).otherwise(1)),
    ],
)
def test_what_may_be_real_is_named(policy, name, cells, caplog):
    with caplog.at_level(logging.INFO, "nextbest"):
        policy.predict(people(500, 2).with_columns(cells.alias(name)))
    assert f'"{name}" is not as it was' in caplog.text


def test_a_request_that_is_unlike_the_log_is_named(policy):
    row = people(1, 2).row(0, named=True)
    assert policy.decide(row | {"customer": 7}).warnings == ()
    assert policy.decide(row | {"income": None}).warnings == ()
    [warning] = policy.decide({k.replace("income", "salary"): v for k, v in row.items()}).warnings
    assert ('"income"' in warning, '"salary"' in warning) == (True, True)
    for income in (35.0, 3.5e7):
        assert "other units" in policy.decide(row | {"income": income}).warnings[0]


def test_a_list_states_the_true_probability_of_each_action(policy):
    keen = people(3, 2).with_columns(keen=3.0, open=pl.lit("none|treat"))
    assert policy.predict(keen).rows() == [("none", 1.0)] * 3
