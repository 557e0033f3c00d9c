"""The gate compares like with like."""

import json
import shutil

import numpy as np
import polars as pl
import pytest

import nextbest
from harness.shop import COLUMNS, Shop, simulate
from nextbest import InputError, load, promote, retrain

pytestmark = pytest.mark.usefixtures("without_effects")


def train(log, out, **settings):
    return nextbest.train(log, out, **{"learner": "trees", "holdout": 0.4} | COLUMNS | settings)


def serving(run, live):
    promote(run, live, force=True)
    return live


@pytest.fixture(scope="module")
def strict(runs):
    """Runs on the shop's log, each with terms that the good run lacks."""
    terms = {"costs": {"costs": "call=6"}, "limit": {"limit": "call=0.05"}}
    terms["protected"] = {"protected": "city"}
    return {n: train(runs / "log.parquet", runs / n, **each).folder for n, each in terms.items()}


def test_a_run_is_judged_on_the_live_policys_costs(runs, strict, tmp_path):
    """For the half who are no members, a call earns 2 - 6, where the live policy earns 1."""
    result = promote(runs / "good", serving(strict["costs"], tmp_path / "live"))
    assert (result.promoted, result.verdict) == (False, "worse")
    assert result.lift.low < -2.5 < result.lift.high


def test_costs_outlast_a_better_run_that_lacks_them(runs, tmp_path):
    log = runs / "log.parquet"
    live = serving(
        train(log, tmp_path / "a", learner="single", costs="call=0.1").folder, tmp_path / "live"
    )
    assert "live policy's costs" in promote(runs / "good", live).reason
    assert load(live).id == load(runs / "good").id
    Shop(live, explore=1).week(80)
    retrain(live, learner="single")
    assert "call = 0.1" in (live / "candidate/config.toml").read_text()
    (tmp_path / "cheap.toml").write_text("[costs]\ncall = 0")
    with pytest.raises(InputError, match="other costs"):
        retrain(live, config=tmp_path / "cheap.toml")


@pytest.mark.parametrize(
    ("term", "named"), [("limit", '"call" at most 0.05'), ("protected", "city")]
)
def test_a_run_must_keep_the_live_policys_terms(runs, strict, tmp_path, term, named):
    result = promote(runs / "good", live := serving(strict[term], tmp_path / "live"))
    assert (result.promoted, named in result.reason) == (False, True)
    assert promote(runs / "good", live, force=True).promoted


def test_a_limit_may_be_tightened_but_loosened_only_in_the_live_config(runs, strict, tmp_path):
    live, log = serving(strict["limit"], tmp_path / "live"), runs / "log.parquet"
    for bound, kept in ((0.04, True), (0.3, False)):
        load(live).with_limits(log, limit=f"call={bound}").save(tmp_path / "other")
        assert ("does not keep" not in promote(tmp_path / "other", live).reason) == kept
    config = live / "config.toml"
    config.write_text(config.read_text().replace("call=0.05", "call=0.3"))
    result = promote(tmp_path / "other", live)
    assert (result.promoted, result.lift.low < 0.25 < result.lift.high) == (True, True)
    assert json.loads((live / "history.json").read_text())["events"][-1]["episodes"] == 600
    config.write_text(config.read_text().replace("call=0.3", "call=0.05"))  # the edit is undone
    load(live).with_limits(log, limit="call=0.25").save(tmp_path / "other")
    assert "at most 0.05" in promote(tmp_path / "other", live).reason


def test_a_verdict_belongs_to_one_exact_policy(runs, tmp_path):
    run = shutil.copytree(runs / "good", tmp_path / "run")
    load(run).with_limits(runs / "log.parquet", limit="call=0").save(run)
    assert "no verdict" in promote(run, tmp_path / "live").reason
    for name in ("evaluation.json", "report.html"):  # as an earlier release left them
        shutil.copy(runs / "good" / name, run)
    for _ in range(2):
        assert "no verdict" in promote(run, tmp_path / "live").reason
        assert nextbest.open_run(run).evaluation.lift.value is None
        stored = json.loads((run / "evaluation.json").read_text())
        (run / "evaluation.json").write_text(json.dumps(stored | {"policy_id": None}))
    assert promote(run, tmp_path / "live", simulate(800, seed=5)).promoted


def test_withdrawn_items_stay_withdrawn(tmp_path, command):
    random, live = np.random.default_rng(0), tmp_path / "live"
    items = pl.DataFrame({"offer": list("abcd"), "size": [0.0, 1.0, 2.0, 3.0]})
    items.write_csv(tmp_path / "all.csv")
    items.head(2).write_csv(tmp_path / "few.csv")
    size = random.integers(4, size=300)
    member = random.random(300) < 0.5
    log = pl.DataFrame({"member": member, "offer": items["offer"][size], "paid": size})
    settings = {"action_features": tmp_path / "all.csv", "propensity": 0.25}
    settings["learner"] = {"name": "dqn", "hidden": [], "updates": 250, "learning_rate": 0.05}
    serving(train(log, tmp_path / "run", holdout=0, **settings).folder, live)

    def week(seed):
        Shop(live, explore=0.8, seed=seed).week(150, lambda _, item: 3.0 - "abcd".index(item))

    week(1)
    command("catalogue", live, "few.csv")
    week(2)
    assert retrain(live).promoted
    assert load(live).decide({"member": True}).scores.keys() == {"a", "b"}
    refused = promote(tmp_path / "run", live)
    assert (refused.promoted, '"c", "d"' in refused.reason) == (False, True)


def with_bad(count=1500):
    """A call goes badly for half of the customers, and nothing else ever does."""
    rows = simulate(count)
    unlucky = pl.Series(np.random.default_rng(1).random(count) < 0.5)
    return rows.with_columns(bad=((rows["offer"] == "call") & unlucky).cast(pl.Int64))


BAD = {"limits": [{"of": "bad", "at_most": 0.1}], "learner": "table", "features": "member"}


def test_an_outcome_that_callers_never_send_is_not_0(tmp_path):
    with_bad().write_csv(old := tmp_path / "old.csv")
    live = serving(train(old, tmp_path / "run", holdout=0, **BAD).folder, tmp_path / "live")
    Shop(live, explore=0.8).week(1000)
    result = retrain(live, old)
    assert (result.promoted, "could not be checked" in result.reason) == (False, True)


def test_blanks_among_0s_and_1s_are_not_0(tmp_path):
    log = with_bad().with_columns(pl.when(pl.int_range(pl.len()) < 900).then("bad"))
    run = train(log, tmp_path / "run", **BAD)
    assert run.evaluation.verdict == "unclear"
    assert "could not be checked" in promote(run.folder, tmp_path / "live").reason
    calls = (run.policy.predict(log, allocate=False)["action"] == "call").mean()
    assert calls * 0.5 < 0.12  # counted as 0, the blanks would allow 0.17


@pytest.mark.parametrize(
    ("bad", "other", "mean"),
    [
        ([1, None, None, None], [1, 1, 1, 1], 1 / 4),  # written only where it happened
        ([1, 0, None, None], [1, 1, 0, 0], 1 / 4),  # and only where the other did
        ([1, 0, None, None], [1, 1, 1, 1], 1 / 2),  # unknown
        ([8, None, None, None], [1, 1, 1, 1], 2),  # an amount, where there was one
        ([2, 4, 6, None], [1, 1, 1, 1], 4),  # a measure that is never 0
        ([1, None] * 32 + [None] * 56, [1, 1, 1, 1], 32 / 63),  # it stopped being written
    ],
)
def test_what_a_blank_metric_means(bad, other, mean):
    log = simulate(120).with_columns(
        offer=pl.Series(["call"] * 4 + ["email"] * 4).gather(np.arange(120) % 8),
        bad=pl.Series((bad * 30)[:120]),
        other=pl.Series(other * 30),
    )
    found = nextbest.evaluate(log, uniform=True, action="offer", reward="paid", metrics="bad,other")
    assert found.metrics["bad"].logged.value == pytest.approx(mean, rel=0.01)


def test_retraining_leaves_out_a_copy_of_what_has_become_protected(tmp_path):
    def titled(rows):
        return rows.with_columns(title=pl.when("member").then(pl.lit("Ms")).otherwise(pl.lit("Mr")))

    run = train(titled(simulate(200)), tmp_path / "run", holdout=0)
    live = serving(run.folder, tmp_path / "live")
    retrain(live, titled(simulate(200, seed=1)), protected="member")
    assert set(load(live / "candidate").manifest.features) == {"spend", "age", "city"}


def test_retraining_follows_an_edited_list_of_features(tmp_path):
    run = train(simulate(200), tmp_path / "run", holdout=0, features="member,age")
    config = serving(run.folder, tmp_path / "live") / "config.toml"
    config.write_text(config.read_text().replace('"age"', '"city"'))
    retrain(config.parent, simulate(200, seed=1))
    assert set(load(config.parent / "candidate").manifest.features) == {"member", "city"}


def test_the_share_that_is_unknown_is_one_of_episodes():
    step = pl.int_range(pl.len())
    log = simulate(400).with_columns(who=step // 10, bad=pl.when(step >= 40).then(step % 2))
    limits = [{"of": "bad", "at_most": 9}]
    found = nextbest.evaluate(log, uniform=True, episode="who", limits=limits, **COLUMNS)
    assert "unknown in 10% of the judged episodes" in found.limits[0].note
