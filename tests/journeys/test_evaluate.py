import json
import shutil
from functools import partial

import numpy as np
import polars as pl
import pytest

import nextbest

FLAGS = ["--action", "offer", "--reward", "paid", "--propensity", "chance"]
ROLES = {"action": "offer", "reward": "paid", "propensity": "chance"}


def offers(count, seed, coarse=False):
    """Calls pay 1 more than e-mails above an age of 40, and 1 less below. The best lift is 0.5."""
    random = np.random.default_rng(seed)
    age = random.choice([30, 50], count) if coarse else random.uniform(20, 60, count)
    call = random.random(count) < 0.5
    paid = call * np.sign(age - 40) + (
        random.random(count) < 0.5 if coarse else random.random(count)
    )
    offer, note = np.where(call, "call", "email"), "unused"
    return pl.DataFrame({"age": age, "offer": offer, "chance": 0.5, "paid": paid, "note": note})


def trained(rows, folder, **settings):
    log = nextbest.read_log(rows, **ROLES, ignore="note")
    return nextbest.train(log, folder, learner="trees", **settings)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return trained(offers(1500, 0), tmp_path_factory.mktemp("run"), gamma=0.9, holdout=0.3)


def judging(rows, run):
    return nextbest.evaluate(nextbest.read_log(rows, **ROLES), run).episodes


def test_a_run_brings_its_columns_and_gamma(command, run, tmp_path):
    offers(1000, 1).drop("note").write_csv(tmp_path / "new.csv")
    printed = command("evaluate", "new.csv", "--run", run.folder, "--json", "--report", "r.html")
    found = json.loads(printed.stdout)
    assert (found["verdict"], found["gamma"], found["warnings"]) == ("better", 0.9, [])
    assert found["lift"]["low"] < 0.5 < found["lift"]["high"]
    assert list(found["estimates"]) == ["ips", "snips", "fqe", "dr", "wdr", "marginal_dr"]
    assert "The new policy is better than the old rule." in (tmp_path / "r.html").read_text()
    assert "Verdict: better." in command("evaluate", "new.csv", "--run", run.folder).stdout
    emptied = command("evaluate", "new.csv", "--run", run.folder, "--propensity", "", "--json")
    assert json.loads(emptied.stdout)["propensities"] == "estimated"


def test_against_takes_the_lift_over_another_run(command, run, tmp_path):
    offers(1000, 1).write_csv(tmp_path / "new.csv")
    against = ["--against", run.folder, "--json"]
    same = json.loads(command("evaluate", "new.csv", "--run", run.folder, *against).stdout)
    assert (same["verdict"], same["lift"]) == ("unclear", {"value": 0, "low": 0, "high": 0})
    calls = json.loads(command("evaluate", "new.csv", "--always", "call", *against).stdout)
    assert calls["verdict"] == "worse"
    assert calls["lift"]["low"] < -0.5 < calls["lift"]["high"]
    assert calls["logged"] == same["logged"]
    assert calls["against"] == same["policy"]


def test_the_policy_is_judged_with_its_sampler(run):
    log = nextbest.read_log(offers(1000, 1), **ROLES)
    lift = nextbest.evaluate(log, run.policy.exploring(0.5)).lift
    assert 0.15 < lift.low < 0.25 < lift.high < 0.35


def test_an_action_that_the_log_lacks_counts_as_untried(run):
    rows = offers(1000, 1).with_columns(pl.col("offer").replace("call", "letter"))
    found = nextbest.evaluate(nextbest.read_log(rows, **ROLES), run.policy)
    assert (found.verdict, found.unsupported) == ("unclear", pytest.approx(0.5, abs=0.06))


def test_learned_episodes_are_recognised_in_any_order_and_format(run, tmp_path):
    assert judging(offers(1500, 0), run.folder) == 450
    mixed = pl.concat([offers(1500, 0), offers(1500, 1)]).sample(fraction=1, shuffle=True, seed=0)
    mixed.write_csv(tmp_path / "mixed.csv")
    assert judging(tmp_path / "mixed.csv", run.folder) == 450 + 1500
    assert judging(offers(1500, 1), run.folder) == 1500


def test_rows_that_repeat_by_chance_are_not_taken_for_learned_ones(tmp_path):
    coarse = trained(offers(600, 0, coarse=True), tmp_path / "run")
    assert judging(offers(600, 0, coarse=True), coarse.folder) == 0
    assert judging(offers(600, 1, coarse=True), coarse.folder) == 600


def test_the_two_policy_files_are_enough(run, tmp_path):
    for name in ("policy.onnx", "policy.json"):
        shutil.copy(run.folder / name, tmp_path)
    log = nextbest.read_log(offers(500, 1), **ROLES)
    assert nextbest.evaluate(log, tmp_path, report=tmp_path / "r.html").verdict == "better"


def test_without_held_out_episodes_the_verdict_is_unclear_with_the_reason(tmp_path):
    found = trained(offers(200, 0), tmp_path, holdout=0).evaluation
    assert (found.verdict, found.lift.value) == ("unclear", None)
    assert "--holdout is 0" in found.warnings[0]
    assert "--holdout is 0" in (tmp_path / "report.html").read_text()


TABLE = "offer,paid,chance,open,pick\n1,1,0.5,1|2,2\n2,0,0.5,1|2|3,{}\n1,2,1,1,1\n"


@pytest.mark.parametrize(
    ("cell", "policy", "words"),
    [
        ("", ["--choice", "pick"], 'log.csv, row 3: "pick" is blank'),
        ("3", ["--choice", "pick"], 'row 3: "pick" is "3", which the log never took'),
        ("fax", ["--choice", "pick"], 'row 3: "pick" is "fax", which the log never took'),
        ("1", ["--choice", "pik"], 'no column "pik" (--choice). Did you mean "pick"?'),
        ("1", ["--always", "2"], 'row 4: --always is "2", which is not available'),
        ("1", ["--always", "9"], '--always is "9", which the log never took'),
        ("1", [], "Name one policy"),
        ("1", ["--uniform", "--always", "1"], "Name one policy"),
        ("1", ["--uniform", "--gamma", "2"], "gamma = 2.0"),
        ("1", ["--uniform", "--report", "log.csv"], "this command reads it"),
        ("1", ["--uniform", "--report", "."], "is a folder"),
        ("1", ["--run", "nowhere"], "nowhere is not a folder"),
    ],
)
def test_bad_input_names_the_place(command, tmp_path, cell, policy, words):
    (tmp_path / "log.csv").write_text(TABLE.format(cell))
    refused = command("evaluate", "log.csv", *FLAGS, "--available", "open", *policy, status=2)
    assert words in refused.stderr


def test_numbered_choices_match_however_they_are_written(command, tmp_path):
    (tmp_path / "log.csv").write_text(TABLE.format("2.0"))
    found = json.loads(command("evaluate", "log.csv", *FLAGS, "--choice", "pick", "--json").stdout)
    assert found["estimates"]["ips"]["value"] == pytest.approx((0 + 0 + 2) / 3)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda rows: rows.drop("age"), 'lacks "age"'),
        (lambda rows: rows.with_columns(age=pl.lit("old")), 'row 2: "age" is "old"'),
        (lambda rows: rows.with_columns(offer=pl.lit("fax")), '"offer" holds "fax"'),
        (lambda rows: rows.drop("paid"), 'no column "paid"'),
    ],
)
def test_a_log_that_does_not_fit_the_run_is_refused(command, run, tmp_path, change, words):
    change(offers(50, 1)).write_csv(tmp_path / "new.csv")
    assert words in command("evaluate", "new.csv", "--run", run.folder, status=2).stderr


def test_the_demo_sets_the_estimate_beside_the_truth(command, monkeypatch, tmp_path):
    monkeypatch.setattr("nextbest.cli.simulation.EPISODES", 2500)
    quick = partial(nextbest.train, learner="trees")
    monkeypatch.setattr("nextbest.api.train.train", quick)
    printed = command("demo", "--out", "run").stdout.split("the truth is known")[1]
    lift = next(line for line in printed.splitlines() if line.startswith("lift"))
    _, _, low, _, high, truth = lift.split()
    assert float(low) < float(truth) < float(high)
    assert (tmp_path / "run/report.html").exists()
