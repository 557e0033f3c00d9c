"""Amounts from logs: the share of the gain, and how often the interval holds the true lift.

A policy is trained with default settings on each of a few logs. Training is the slow part, so
the first policy is also judged on fresh logs of the held-out size, with the logged densities and
with estimated ones. A log that gets no interval counts as a miss.
"""

import argparse
import tempfile

import numpy as np

import nextbest
from benchmarks.common import print_table
from benchmarks.price_worlds import WORLDS
from nextbest.worlds.pricing import COLUMNS

HELD_OUT = 0.3


def holds(lift, truth):
    return lift.low is not None and lift.low <= truth <= lift.high


def measure(name, options):
    world = WORLDS[name]
    panel, value, logged, best = world.truth()
    runs = []
    for seed in range(options.seeds):
        log = nextbest.read_log(world.simulate(options.rows, seed), **COLUMNS)
        with tempfile.TemporaryDirectory() as folder:
            run = nextbest.train(log, folder, learner=options.learner, seed=seed)
        runs.append((run, value(run.policy.predict(panel)["action"].to_numpy()) - logged))
    gains = [lift / (best - logged) for _, lift in runs]
    row = [name, f"{np.median(gains):.3f}", f"{min(gains):.3f}"]
    row.append(f"{sum(holds(run.evaluation.lift, lift) for run, lift in runs)}/{len(runs)}")
    run, truth = runs[0]
    for columns in (COLUMNS, COLUMNS | {"propensity": None, "ignore": "density"}):
        tables = (
            world.simulate(int(HELD_OUT * options.rows), 1000 + n) for n in range(options.logs)
        )
        lifts = [
            nextbest.evaluate(nextbest.read_log(t, **columns), run.policy).lift for t in tables
        ]
        widths = [(lift.high - lift.low) / 2 / truth for lift in lifts if lift.low is not None]
        row.append(f"{sum(holds(lift, truth) for lift in lifts)}/{len(lifts)}")
        row.append(f"{np.median(widths):.0%}" if widths else "")
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--worlds", nargs="+", choices=WORLDS, default=list(WORLDS))
    parser.add_argument("--learner", default="auto")
    parser.add_argument("--rows", type=int, default=40_000)
    parser.add_argument("--seeds", type=int, default=3, help="logs to train on")
    parser.add_argument("--logs", type=int, default=40, help="fresh logs to judge on")
    options = parser.parse_args()
    header = ["world", "median gain", "lowest", "own interval held", "held, logged densities"]
    header += ["half-width over lift", "held, estimated densities", "half-width over lift"]
    print_table(header, (measure(name, options) for name in options.worlds))


if __name__ == "__main__":
    main()
