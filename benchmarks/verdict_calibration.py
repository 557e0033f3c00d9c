"""Does the interval of `train` hold the true lift of the policy that it saves?

Seeds below 4,000 guided the design. A log takes a few seconds, and one of slates a minute. Results
are kept in a file as they come, so a run can be stopped, resumed or shared between processes.
"""

import argparse
import json
import tempfile
from pathlib import Path
from unittest.mock import DEFAULT, patch

import numpy as np
import polars as pl

import nextbest
from benchmarks.common import print_table
from benchmarks.verdict_worlds import FAMILIES

HEADER = ["family", "logs", "intervals given", "hold the truth", "`better`", "falsely"]
ROUNDING = 1e-9
# These take much of the time, and come after the verdict.
REPORT = dict.fromkeys(["Portrait", "write_report"], DEFAULT)


def outcome(case, **settings):
    with tempfile.TemporaryDirectory() as folder, patch.multiple("nextbest.api.judging", **REPORT):
        run = nextbest.train(case.rows, folder, **case.columns, **settings)
    return run.evaluation, case.lift(run.policy)


class Always:
    """Stands for a policy, where a case works out the truth."""

    def __init__(self, action):
        self.action = action

    def predict(self, rows):
        return pl.DataFrame({"action": np.full(len(rows), self.action)})


def fixed_outcome(case):
    action = 0.4 if case.columns.get("continuous") else 1
    return nextbest.evaluate(case.rows, always=action, **case.columns), case.lift(Always(action))


def summary(results):
    given = [each for each in results if each["low"] is not None]
    held = sum(each["low"] - ROUNDING <= each["truth"] <= each["high"] + ROUNDING for each in given)
    better = [each["truth"] for each in results if each["verdict"] == "better"]
    return [len(results), len(given), held, len(better), sum(each <= ROUNDING for each in better)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kept", type=Path, help="the file of results, one for each set of flags")
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--logs", type=int, default=200)
    parser.add_argument("--first", type=int, default=4000, help="seed")
    parser.add_argument("--rows", type=int, default=3000, help="roughly, in a log")
    parser.add_argument("--learner")
    parser.add_argument("--always", action="store_true", help="judge one action, in one step")
    options = parser.parse_args()
    options.kept.touch()

    def kept(family):
        results = map(json.loads, options.kept.read_text().splitlines())
        return {each["seed"]: each for each in results if each["family"] == family}

    for seed in range(options.first, options.first + options.logs):
        for family in (name for name in options.families if seed not in kept(name)):
            case = FAMILIES[family](seed, options.rows)
            found, truth = (
                fixed_outcome(case) if options.always else outcome(case, learner=options.learner)
            )
            result = {"family": family, "seed": seed, "verdict": found.verdict, "truth": truth}
            with options.kept.open("a") as file:
                print(
                    json.dumps(result | {"low": found.lift.low, "high": found.lift.high}), file=file
                )
    print_table(HEADER, ([name, *summary(kept(name).values())] for name in options.families))


if __name__ == "__main__":
    main()
