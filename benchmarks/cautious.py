"""What --cautious proves on scripted logs, and where retraining on its own decisions leads.

python -m benchmarks.cautious --seeds 100 101 102 103
python -m benchmarks.cautious --seeds 100 --rounds 5
"""

import argparse
import json
import tempfile

import polars as pl

import nextbest
from benchmarks.generated import World


def rounds(seed, count, episodes, learner):
    """Each round learns from every log so far, and its policy makes the next log."""
    fixed = {"rule": "script", "straying": 0.25, "propensities": True, "useless": 4}
    world, policy, logs = World.draw(seed, horizon=12, **fixed), None, []
    for done in range(count):
        logs.append(
            world.simulate(episodes, done, policy).with_columns(pl.col("id") + done * episodes)
        )
        with tempfile.TemporaryDirectory() as folder:
            asked = {"learner": learner, "cautious": True, "overwrite": True}
            run = nextbest.train(pl.concat(logs), folder, **asked, **world.columns)
        policy, lift = run.policy, run.evaluation.lift
        found = {"seed": seed, "round": done + 1, "verdict": run.evaluation.verdict}
        found["gain"] = world.gain(policy)
        if not done:
            found |= {
                "true lift": found["gain"] * world.usual_regret,
                "interval": [lift.low, lift.high],
            }
        print(json.dumps(found), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(100, 110))
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--episodes", type=int, default=5000)
    parser.add_argument("--learner")
    asked = parser.parse_args()
    for seed in asked.seeds:
        rounds(seed, asked.rounds, asked.episodes, asked.learner)


if __name__ == "__main__":
    main()
