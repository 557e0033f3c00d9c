"""What --history recovers where a column is hidden, and what it costs where the past is idle.

python -m benchmarks.history --seeds 100 101 102 103
"""

import argparse
import json
import tempfile
from dataclasses import replace

import numpy as np

import nextbest
from benchmarks.generated import GAMMA, World
from nextbest.training.history import choose_history


def gain(world, episodes, **settings):
    with tempfile.TemporaryDirectory() as folder:
        log = nextbest.read_log(world.simulate(episodes), **world.columns)
        run = nextbest.train(log, folder, holdout=0, overwrite=True, **settings)
        return world.gain(run.policy), run


def measure(seed, episodes, learner):
    shown = World.draw(seed, horizon=(6, 12)[seed % 2], tiring=0.4, useless=4)
    hidden, idle = replace(shown, hidden=True), replace(shown, hidden=True, tiring=0.0)
    found = {"column": gain(shown, episodes, learner=learner)[0]}
    found["hidden"], plain = gain(hidden, episodes, learner=learner)
    found["history"], run = gain(hidden, episodes, learner=learner, history=True)
    found["idle"], quiet = gain(idle, episodes, learner=learner)
    found["idle, history"] = found["idle"]  # a policy that recalls nothing is the same policy
    if choose_history(nextbest.read_log(idle.simulate(episodes), **idle.columns), GAMMA).recalls:
        found["idle, history"] = gain(idle, episodes, learner=learner, history=True)[0]
    for name, each in (("hinted", plain), ("hinted, idle", quiet)):
        found[name] = any("--history" in warning for warning in each.evaluation.warnings)
    print(seed, json.dumps(found), *run.policy.manifest.history.kinds, sep="; ", flush=True)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(100, 108))
    parser.add_argument("--episodes", type=int, default=5000)
    parser.add_argument("--learner")
    asked = parser.parse_args()
    worlds = [measure(seed, asked.episodes, asked.learner) for seed in asked.seeds]
    print(json.dumps({name: np.mean([each[name] for each in worlds]) for name in worlds[0]}))


if __name__ == "__main__":
    main()
