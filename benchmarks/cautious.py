"""What --cautious proves on scripted logs, and where retraining on its own decisions leads.

python -m benchmarks.cautious --seeds 100 101 102 103
python -m benchmarks.cautious --seeds 100 --rounds 5
"""

import argparse
import json
import tempfile
from pathlib import Path

import polars as pl

import nextbest
from benchmarks.generated import World


def rounds(seed, count, episodes, learner):
    """The first round is a plain `train`. Later ones retrain on all that was logged since."""
    fixed = {"rule": "script", "straying": 0.25, "propensities": True, "useless": 4}
    world = World.draw(seed, horizon=12, **fixed)
    with tempfile.TemporaryDirectory() as folder:
        logs, live = [world.simulate(episodes)], Path(folder, "live")
        run = nextbest.train(
            logs[0], Path(folder, "run"), learner=learner, cautious=True, **world.columns
        )
        gain, lift = world.gain(run.policy), run.evaluation.lift
        found = {
            "verdict": run.evaluation.verdict,
            "gain": gain,
            "true lift": gain * world.usual_regret,
        }
        print(json.dumps({"seed": seed, **found, "interval": [lift.low, lift.high]}), flush=True)
        for done in range(1, count):
            if done == 1:
                nextbest.promote(run.folder, live, force=True)
            more = world.simulate(episodes, done, nextbest.load(live, done))
            logs.append(more.with_columns(pl.col("id") + done * episodes))
            promoted = nextbest.retrain(live, pl.concat(logs)).promoted
            found = {
                "round": done + 1,
                "promoted": promoted,
                "gain": world.gain(nextbest.load(live, 0)),
            }
            print(json.dumps({"seed": seed, **found}), flush=True)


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
