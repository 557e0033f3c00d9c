"""The two public logs of amounts, each to a verdict with default settings."""

import argparse
import tempfile

import polars as pl

import nextbest
from benchmarks.common import DATA, print_table

OFFERS = DATA / "karlan_zinman/offers.csv.gz"
KNOWN = (
    "wave,risk,dormancy,itcscore,appscore,lastterm,lastamount,trcount,dependants,married,female,"
    "edhi,age,province,rural,grossincome"
)
LOAN_COLUMNS = {"action": "offer4", "reward": "grossinterest", "features": KNOWN}
PENDULUM = DATA / "reagent/pendulum.jsonl.gz"
PENDULUM_COLUMNS = {
    "episode": "mdp_id",
    "time": "sequence_number",
    "action": "action",
    "reward": "reward",
    "features": "state_features",
    "max_steps": 200,
    "bounds": "-2,2",
}


def trained(path, columns, learner):
    with tempfile.TemporaryDirectory() as folder:
        log = nextbest.read_log(path, continuous=True, **columns)
        return nextbest.train(log, folder, learner=learner)


def strays(policy, path=OFFERS):
    """How many offers lie outside the logged range of their risk group and wave."""
    offers = pl.read_csv(path, columns=["risk", "wave", "offer4"])
    offers = offers.with_columns(policy.predict(path)["action"])
    rate = pl.col("offer4")
    inside = pl.col("action").is_between(rate.min() - 1e-5, rate.max() + 1e-5).over("risk", "wave")
    return len(offers.filter(~inside))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--learner", default="auto")
    learner = parser.parse_args().learner
    loans = trained(OFFERS, LOAN_COLUMNS, learner)
    pendulum = trained(PENDULUM, PENDULUM_COLUMNS, learner)
    played = nextbest.rollout(pendulum.policy, "Pendulum-v1", observation="0,1,2", episodes=100)
    checks = {
        "karlan_zinman": (loans, f"{strays(loans.policy)} offers outside their group's range"),
        "reagent/pendulum": (pendulum, f"returns {played.mean_return:,.0f} in Pendulum-v1"),
    }
    rows = [
        (name, run.evaluation.verdict, run.evaluation.reason, run.evaluation.lift, check)
        for name, (run, check) in checks.items()
    ]
    print_table(["log", "verdict", "why", "lift", "check"], rows)


if __name__ == "__main__":
    main()
