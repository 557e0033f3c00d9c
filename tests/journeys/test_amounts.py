import json

import polars as pl

import nextbest
from nextbest.worlds import pricing

FLAGS = ["--action", "price", "--reward", "profit", "--propensity", "density", "--continuous"]
BRIEF = {"name": "ddpg", "hidden": [], "updates": 250, "learning_rate": 0.05}
LOAN_COLUMNS = {"action": "offer4", "reward": "grossinterest", "features": "risk,wave,age"}
PENDULUM_COLUMNS = {
    "episode": "mdp_id",
    "time": "sequence_number",
    "action": "action",
    "reward": "reward",
    "features": "state_features",
    "max_steps": 200,
    "bounds": "-2,2",
}


def strays(policy, path):
    """How many offers lie outside the logged range of their risk group and wave."""
    offers = pl.read_csv(path, columns=["risk", "wave", "offer4"])
    offers = offers.with_columns(policy.predict(path)["action"])
    rate = pl.col("offer4")
    inside = pl.col("action").is_between(rate.min() - 1e-5, rate.max() + 1e-5).over("risk", "wave")
    return len(offers.filter(~inside))


def test_a_price_is_learned_judged_and_served(command, tmp_path):
    command("simulate", "pricing", "--episodes", 12_000, "--out", "prices.csv")
    verdict = json.loads(command("train", "prices.csv", *FLAGS, "--out", "run", "--json").stdout)
    rule = pricing.rule_of(nextbest.load(tmp_path / "run"))
    assert pricing.gain(rule) > 0.85
    assert verdict["verdict"] == "better"
    lift = pricing.true_value(rule) - pricing.logged_value()
    assert verdict["lift"]["low"] < lift < verdict["lift"]["high"]
    quotes = pl.read_csv(command("predict", "run", "prices.csv").stdout.encode())
    assert quotes["action"].is_between(8, 96).all()
    assert quotes["probability"].is_null().all()


def test_offered_rates_stay_within_each_risk_groups_range(public_data, tmp_path):
    path = public_data / "karlan_zinman/offers.csv.gz"
    log = nextbest.read_log(path, continuous=True, **LOAN_COLUMNS)
    # A linear critic drives rates to an end.
    run = nextbest.train(log, tmp_path, learner=BRIEF, holdout=0.3)
    assert strays(run.policy, path) == 0
    assert run.evaluation.lift.low is not None


def test_a_struct_of_torques_runs_to_a_verdict(public_data, tmp_path):
    path = public_data / "reagent/pendulum.jsonl.gz"
    log = nextbest.read_log(path, continuous=True, **PENDULUM_COLUMNS)
    assert any(warning.startswith("1,650 rows") for warning in log.warnings)
    run = nextbest.train(log, tmp_path, learner=BRIEF)
    assert run.evaluation.verdict == "unclear"  # 30 episodes are too few
    assert run.policy.predict(path)["action"].struct["3"].is_between(-2, 2).all()
