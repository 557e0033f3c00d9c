"""Does the interval of `train` hold the true lift of the policy that it saves?

Seeds below 3,000 guided the design. The default run takes several hours on two cores.
"""

import argparse
import tempfile
from functools import partial

import numpy as np
import polars as pl

import nextbest
from benchmarks.common import print_table
from benchmarks.verdict_worlds import FAMILIES

HEADER = ["family", "logs", "intervals given", "hold the truth", "`better`", "falsely"]
ROUNDING = 1e-9


def outcome(case, **settings):
    with tempfile.TemporaryDirectory() as folder:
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


def summary(outcomes):
    given = [(found.lift, truth) for found, truth in outcomes if found.lift.low is not None]
    held = sum(lift.low - ROUNDING <= truth <= lift.high + ROUNDING for lift, truth in given)
    better = [truth for found, truth in outcomes if found.verdict == "better"]
    return [len(outcomes), len(given), held, len(better), sum(each <= ROUNDING for each in better)]


def narrowing(outcomes, others):
    pairs = [(own.lift, other.lift) for (own, _), (other, _) in zip(outcomes, others, strict=True)]
    ratios = [(a.high - a.low) / (b.high - b.low) for a, b in pairs if a.low and b.low]
    return f"{np.median(ratios):.2f}" if ratios else "-"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--logs", type=int, default=200)
    parser.add_argument("--first", type=int, default=3000, help="seed")
    parser.add_argument("--rows", type=int, default=3000, help="roughly, in a log")
    parser.add_argument("--learner")
    parser.add_argument("--widths", action="store_true", help="also train with --holdout 0.3")
    parser.add_argument("--always", action="store_true", help="judge one action, in one step")
    options = parser.parse_args()

    def rows():
        for name in options.families:
            seeds = range(options.first, options.first + options.logs)
            cases = [FAMILIES[name](seed, options.rows) for seed in seeds]
            judged = fixed_outcome if options.always else partial(outcome, learner=options.learner)
            found = [judged(case) for case in cases]
            held_out = (outcome(case, learner=options.learner, holdout=0.3) for case in cases)
            yield [name, *summary(found), *([narrowing(found, held_out)] if options.widths else [])]

    print_table(HEADER + ["median width over the holdout's"] * options.widths, rows())


if __name__ == "__main__":
    main()
