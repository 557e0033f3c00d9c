"""The default `train` from end to end: on Hillstrom, where actions change nothing, and at size."""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import nextbest
from benchmarks.common import DATA, measure, print_table
from benchmarks.worlds import Null
from nextbest.api.holdout import hold_out
from nextbest.evaluation.judge import Judge
from nextbest.evaluation.targets.kinds import always
from nextbest.runs.config import Config
from nextbest.worlds import lending


def hillstrom(folder, options):
    path = DATA / "hillstrom" / "hillstrom.csv.gz"
    roles = {"action": "segment", "reward": "visit", "propensity": 1 / 3}
    named = [said.split('"')[1] for said in nextbest.read_log(path, **roles).suspicions]
    yield "Hillstrom, other outcomes left in", "conversion, spend", ", ".join(named)
    log, better, within, values = nextbest.read_log(path, **roles, ignore=named), 0, 0, []
    for seed in range(options.seeds):
        found = nextbest.train(log, folder, seed=seed, overwrite=True).evaluation
        judge = Judge(hold_out(log, Config(seed=seed, holdout=0.3)).held, 0.99, seed)
        mens = judge.evaluate(always("Mens E-Mail", judge.log)).policy.value
        better += found.verdict == "better"
        within += found.policy.low <= mens <= found.policy.high
        values.append((found.policy.value, mens))
    yield "Hillstrom: better", "every seed", f"{better} of {options.seeds}"
    ours, mens = np.median(values, axis=0)
    figures = f"{within} of {options.seeds}; visits {ours:.4f} beside {mens:.4f}"
    yield "Hillstrom: the interval holds the men's e-mail", "every seed", figures


def null(folder, options):
    world, better = Null(1500, width=4, actions=3), 0
    for seed in range(options.logs):
        log = nextbest.read_log(world.simulate(seed), **world.columns)
        better += nextbest.train(log, folder, overwrite=True).evaluation.verdict == "better"
    yield "actions change nothing: better", "5% or fewer", f"{better} of {options.logs}"


def size(folder, options):
    path = folder / "loans.parquet"
    lending.simulate(60_000).write_parquet(path)
    flags = [each for role, name in lending.COLUMNS.items() for each in (f"--{role}", name)]
    runs = {
        "100,000 rows": ("120 s, 2,048 MB", ["train", path, *flags]),
        "demo": ("60 s", ["demo"]),
    }
    for name, (goal, arguments) in runs.items():
        used = measure("-m", "nextbest", *arguments, "--out", folder / "run", "--overwrite")
        yield name, goal, f"{used.seconds:.0f} s, {used.megabytes:,.0f} MB"


def main():
    checks = {check.__name__: check for check in (hillstrom, null, size)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", default=list(checks), help=", ".join(checks))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--logs", type=int, default=100, help="where actions change nothing")
    options = parser.parse_args()
    with TemporaryDirectory() as folder:
        rows = (row for name in options.checks for row in checks[name](Path(folder), options))
        print_table(["check", "goal", "measured"], rows)


if __name__ == "__main__":
    main()
